//! Installs the programs that a task needs and the machine lacks.

use std::env;
use std::path::Path;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

/// A program on `PATH` or an absolute path, and the Debian package that has it.
pub(crate) type Need = (&'static str, &'static str);

pub(crate) const TESTS: &[Need] = &[
    ("javac", "default-jdk-headless"),
    ("mvn", "maven"),
    ("go", "golang-go"),
    ("/usr/share/java/zookeeper.jar", "zookeeper"),
    ("etcd", "etcd-server"),
    ("h2load", "nghttp2-client"),
    ("curl", "curl"),
    ("ip", "iproute2"),
    ("bpftool", "bpftool"),
    ("chromedriver", "chromium-driver"),
    ("promtool", "prometheus"),
];

pub(crate) const LINTS: &[Need] = &[
    ("javac", "default-jdk-headless"),
    ("mvn", "maven"),
    ("go", "golang-go"),
    ("c++", "g++"),
    ("npx", "npm"),
    ("shellcheck", "shellcheck"),
];

pub(crate) const BENCHMARKS: &[Need] = &[
    ("haproxy", "haproxy"),
    ("etcd", "etcd-server"),
    ("javac", "default-jdk-headless"),
    ("mvn", "maven"),
    ("/usr/share/java/zookeeper.jar", "zookeeper"),
    ("ip", "iproute2"),
];

pub(crate) fn install(sh: &Shell, needs: &[Need]) -> Result<()> {
    let missing = needs.iter().filter(|(program, _)| !is_installed(program));
    let packages: Vec<_> = missing.map(|(_, package)| *package).collect();
    if packages.is_empty() {
        return Ok(());
    }
    ensure!(
        is_installed("apt-get"),
        "install your system's equivalents of these Debian packages: {}",
        packages.join(" ")
    );
    let apt = match cmd!(sh, "id -u").read()?.as_str() {
        "0" => "env",
        _ => "sudo",
    };
    let apt = || cmd!(sh, "{apt} DEBIAN_FRONTEND=noninteractive apt-get -qq");
    apt().arg("update").run()?;
    let install = apt().args(["install", "--yes", "--no-install-recommends"]);
    Ok(install.args(packages).run()?)
}

pub(crate) fn is_installed(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    // Debian leaves `sbin` out of an ordinary user's PATH.
    let mut directories = env::split_paths(&path).chain([Path::new("/usr/sbin").into()]);
    directories.any(|directory| directory.join(program).exists())
}
