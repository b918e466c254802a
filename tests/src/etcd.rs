//! How to start a real etcd.

use std::net::SocketAddr;
use std::process::Command;

use crate::directory::Directory;
use crate::free_address;
use crate::store::Options;

pub(crate) fn is_installed() -> bool {
    Command::new("etcd").arg("--version").output().is_ok()
}

pub(crate) fn command(address: SocketAddr, directory: &Directory, options: &Options) -> Command {
    let mut etcd = Command::new("etcd");
    let mut scheme = "http";
    if let Some(certificate) = &options.tls {
        scheme = "https";
        etcd.arg("--cert-file").arg(certificate.cert_path());
        etcd.arg("--key-file").arg(certificate.key_path());
        etcd.arg("--trusted-ca-file").arg(certificate.cert_path());
    }
    let (clients, peers) = (
        format!("{scheme}://{address}"),
        format!("http://{}", free_address()),
    );
    etcd.arg("--data-dir")
        .arg(directory.path("data"))
        .args(["--listen-client-urls", &clients])
        .args(["--advertise-client-urls", &clients])
        .args(["--listen-peer-urls", &peers])
        .args(["--initial-advertise-peer-urls", &peers])
        .args(["--initial-cluster", &format!("default={peers}")])
        .args(["--heartbeat-interval", "25", "--election-timeout", "250"])
        .args(["--bcrypt-cost", "4"])
        .args((!options.flushes).then_some("--unsafe-no-fsync"));
    etcd
}
