//! How to start a real ZooKeeper.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use crate::directory::Directory;
use crate::store::Options;

const JAR: &str = "/usr/share/java/zookeeper.jar";
/// Debian's jar names its other libraries itself.
const TLS_JARS: &str = "/usr/share/java/netty-codec.jar:/usr/share/java/netty-resolver.jar:\
                        /usr/share/java/netty-transport-native-unix-common.jar";

pub(crate) fn is_installed() -> bool {
    Path::new(JAR).exists()
}

pub(crate) fn command(address: SocketAddr, directory: &Directory, options: &Options) -> Command {
    let (ip, port, data) = (address.ip(), address.port(), directory.path("data"));
    let mut config = format!(
        "dataDir={}\ntickTime=250\nmaxSessionTimeout=60000\nmaxClientCnxns=0\n\
         admin.enableServer=false\nforceSync={}\npreAllocSize=1024\n",
        data.display(),
        if options.flushes { "yes" } else { "no" },
    );
    if let Some(certificate) = &options.tls {
        let pem = [certificate.key_path(), certificate.cert_path()].map(fs::read_to_string);
        let identity = directory.path("identity.pem");
        let pem = pem.map(|text| text.expect("read the certificate")).concat();
        fs::write(&identity, pem).expect("write the identity");
        config += &format!(
            "secureClientPortAddress={ip}\nsecureClientPort={port}\n\
             serverCnxnFactory=org.apache.zookeeper.server.NettyServerCnxnFactory\n\
             ssl.keyStore.location={}\nssl.trustStore.location={}\n\
             ssl.hostnameVerification=false\n",
            identity.display(),
            certificate.cert_path().display(),
        );
    } else {
        config += &format!("clientPortAddress={ip}\nclientPort={port}\n");
    }
    let file = directory.path("zoo.cfg");
    fs::write(&file, config).expect("write ZooKeeper's config");
    let mut java = Command::new("java");
    java.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx128m"])
        .args(["-XX:-UsePerfData", "-Dzookeeper.jmx.log4j.disable=true"])
        .args(["-cp", &format!("{JAR}:{TLS_JARS}")])
        .arg("org.apache.zookeeper.server.ZooKeeperServerMain")
        .arg(file);
    java
}
