//! Real Apache Dubbo providers and consumers, from `tests/java`.
//!
//! A JVM takes a second of CPU to start. Spawn all that a test needs before waiting for any, and
//! give one consumer several jobs.

use std::fmt::Display;
use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

pub use crate::foreign::{Answer, Caller, Job, Plan, Report, Server, Shape};
use crate::foreign::{Program, build_once};
use crate::{Certificate, free_address};

/// A quick start matters more here than speed.
const JVM_FLAGS: &[&str] = &[
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-XX:-UsePerfData",
    "-Xms96m",
    "-Xmx256m",
    "--add-opens=java.base/java.lang=ALL-UNNAMED",
    "--add-opens=java.base/java.math=ALL-UNNAMED",
];

const DEFAULTS: &[(&str, &str)] = &[
    ("dubbo.application.logger", "slf4j"),
    ("dubbo.application.qos-enable", "false"),
    ("dubbo.consumer.check", "false"),
    // The default, but for Dubbo 2.7.23 with several direct addresses, where that one crashes.
    ("dubbo.consumer.cluster", "failover"),
    ("dubbo.consumer.retries", "0"),
    ("dubbo.consumer.timeout", "20000"),
    // Keeps Dubbo from probing the host's interfaces for an address to register.
    ("dubbo.network.interface.ignored", ".*"),
    ("org.slf4j.simpleLogger.defaultLogLevel", "warn"),
    (
        "org.slf4j.simpleLogger.log.org.apache.dubbo.common.utils.NetUtils",
        "off",
    ),
    ("org.slf4j.simpleLogger.showDateTime", "true"),
];

const PROVIDER_DEFAULTS: &[(&str, &str)] = &[
    ("dubbo.application.name", "provider"),
    ("dubbo.protocol.name", "dubbo"),
    ("dubbo.registry.address", "N/A"),
];

/// The directory of the built programs. The first call builds them, if their sources changed.
pub fn build() -> &'static Path {
    static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
        build_once("java", |_| {
            let mut maven = Command::new("mvn");
            maven.args(["--batch-mode", "--quiet", "-Dmaven.test.skip", "package"]);
            maven
        })
    });
    &BUILT
}

/// The release of Dubbo that a consumer runs on. Providers always run on the newest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Release {
    V2_7,
    V3_2,
    #[default]
    V3_3,
}

/// How to start a JVM. One value can start many.
#[derive(Default)]
pub struct Java {
    wrapper: Option<Command>,
    properties: Vec<String>,
    exports: Vec<String>,
}

impl Java {
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs the JVM as the last arguments of a command, such as `ip netns exec NAME` or
    /// `gateway.command(&["exec", "--"])`.
    pub fn under(mut self, wrapper: Command) -> Self {
        self.wrapper = Some(wrapper);
        self
    }

    /// Sets a system property, and so any of Dubbo's settings, such as `dubbo.provider.weight`.
    pub fn property(mut self, name: &str, value: impl Display) -> Self {
        self.properties.push(format!("-D{name}={value}"));
        self
    }

    /// Providers speak Triple instead of the Dubbo protocol.
    pub fn triple(self) -> Self {
        self.property("dubbo.protocol.name", "tri")
    }

    /// Uses a registry, such as `zookeeper://10.0.0.1:2181?group=private`. Dubbo refuses to
    /// register a loopback address, so this needs a network namespace with an address of its own.
    pub fn registry(self, url: impl Display) -> Self {
        self.property("dubbo.registry.address", url)
            .property("dubbo.network.interface.ignored", "lo")
    }

    pub fn qos(self, port: u16) -> Self {
        self.property("dubbo.application.qos-enable", true)
            .property("dubbo.application.qos-port", port)
    }

    /// Consumers use TLS on all their links. They trust this certificate, and present it too,
    /// since Dubbo 3.3 has no TLS without a certificate of its own.
    pub fn tls(self, certificate: &Certificate) -> Self {
        self.property("demo.certificate", certificate.cert_path().display())
            .property("demo.key", certificate.key_path().display())
            // Dubbo gives Netty no host name to verify, so the check could never pass.
            .property(
                "io.netty.handler.ssl.defaultEndpointVerificationAlgorithm",
                "NONE",
            )
    }

    /// Providers export `demo.Sample` under this group and version; either may be empty. With no
    /// such call they export it once, with neither.
    pub fn export(mut self, group: &str, version: &str) -> Self {
        self.exports.push(format!("{group}/{version}"));
        self
    }

    /// Spawns a provider; await [`Server::ready`]. Dubbo listens on the port on every interface.
    pub fn provider(&self, address: SocketAddr) -> Server {
        let plain = ["/".to_owned()];
        let exports = if self.exports.is_empty() {
            &plain[..]
        } else {
            &self.exports
        };
        self.server(address, "peers", "demo.Provider", exports)
    }

    /// As [`Self::provider`], as a Spring Boot application.
    pub fn spring_provider(&self, address: SocketAddr) -> Server {
        self.server(address, "spring", "demo.spring.Application", &[])
    }

    /// Spawns a consumer. A job's target is `dubbo://ADDRESS` or `tri://ADDRESS`, several joined
    /// by `;`, or `registry`; then any parameters, such as
    /// `?group=blue&version=1.0&prefer.serialization=fastjson2`.
    pub fn consumer(&self) -> Caller {
        self.consumer_on(Release::default())
    }

    pub fn consumer_on(&self, release: Release) -> Caller {
        let module = match release {
            Release::V2_7 => "dubbo-2.7",
            Release::V3_2 => "dubbo-3.2",
            Release::V3_3 => "peers",
        };
        let mut program = self.jvm(module, &[("dubbo.application.name", "consumer")]);
        if release == Release::V3_2 {
            // Otherwise it serves its metadata on Dubbo's well-known port.
            let port = free_address().port();
            program.arg(format!("-Ddubbo.application.metadata-service-port={port}"));
        }
        program.arg("demo.Consumer");
        Caller::spawn(program)
    }

    fn server(&self, address: SocketAddr, module: &str, main: &str, args: &[String]) -> Server {
        let mut program = self.jvm(module, PROVIDER_DEFAULTS);
        let port = format!("-Ddubbo.protocol.port={}", address.port());
        program.arg(port).arg(main);
        Server::spawn(address, program, args)
    }

    fn jvm(&self, module: &str, role: &[(&str, &str)]) -> Program {
        let libraries = fs::read_to_string(build().join(module).join("classpath"));
        let libraries = libraries.expect("Maven wrote the class path");
        let built = build().display();
        let class_path = format!("{built}/peers/peers.jar:{built}/spring/spring.jar:{libraries}");
        let mut program = Program::under(self.wrapper.as_ref());
        // Dubbo keeps its caches in the home directory.
        let home = format!("-Duser.home={}", program.path("").display());
        program
            .arg("java")
            .args(JVM_FLAGS)
            .args(["-cp", &class_path, &home])
            .args(
                DEFAULTS
                    .iter()
                    .chain(role)
                    .map(|(name, it)| format!("-D{name}={it}")),
            )
            .args(&self.properties);
        program
    }
}
