//! The proxies under test, each set up as its own experts would for the same site.

mod ebbgate;
pub(crate) mod envoy;
mod haproxy;
pub(crate) mod nginx;

use std::fmt;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use ::ebbgate::demo::{Call, Client, Load, Protocol, Provider, Target};
use anyhow::{Result, bail};
use ebbgate_tests::{Certificate, Gateway, PATIENCE, Process, binary, free_address, provider};
use tempfile::TempDir;

use crate::machine::Machine;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub(crate) enum Peer {
    Ebbgate,
    Haproxy,
    Nginx,
    Envoy,
    /// No proxy at all: a column of the report, and nothing to start.
    #[value(skip)]
    Direct,
}

impl Peer {
    /// Every proxy.
    pub(crate) const ALL: [Self; 4] = [Self::Ebbgate, Self::Haproxy, Self::Nginx, Self::Envoy];

    /// Its executable: where `cargo xtask bench` installs it, or else on `PATH`.
    pub(crate) fn program(self) -> Option<PathBuf> {
        let (name, installed) = match self {
            Self::Ebbgate => return Some(binary()),
            Self::Direct => return None,
            Self::Haproxy => ("haproxy", "haproxy/bin"),
            Self::Nginx => ("nginx", "nginx/sbin"),
            Self::Envoy => ("envoy", "envoy/envoy/_bin"),
        };
        let installed = binary().ancestors().nth(2)?.join("peers").join(installed);
        let path = std::env::var_os("PATH").unwrap_or_default();
        // Debian leaves `sbin` out of an ordinary user's PATH.
        let directories = [installed]
            .into_iter()
            .chain(std::env::split_paths(&path))
            .chain(["/usr/sbin".into()]);
        let mut candidates = directories.map(|directory| directory.join(name));
        candidates.find(|candidate| candidate.is_file())
    }

    pub(crate) fn version(self) -> Option<String> {
        let flag = match self {
            Self::Haproxy | Self::Nginx => "-v",
            _ => "--version",
        };
        let output = Command::new(self.program()?).arg(flag).output().ok()?;
        let text = String::from_utf8([output.stdout, output.stderr].concat()).ok()?;
        let mut words = text.split([' ', '/', '\n']);
        let dotted = |word: &&str| word.starts_with(char::is_numeric) && word.contains('.');
        words.find(dotted).map(String::from)
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ebbgate => "ebbgate",
            Self::Haproxy => "HAProxy",
            Self::Nginx => "nginx",
            Self::Envoy => "Envoy",
            Self::Direct => "no proxy",
        })
    }
}

/// What a proxy is put in front of. HAProxy and nginx carry Dubbo as TCP.
#[derive(Clone)]
pub(crate) struct Site<'a> {
    pub(crate) protocol: Protocol,
    pub(crate) backends: Vec<SocketAddr>,
    pub(crate) workers: usize,
    /// Terminates TLS with this certificate.
    pub(crate) tls: Option<&'a Certificate>,
    /// HTTP routes for the path prefixes `/service0/`, `/service1/` and so on.
    pub(crate) routes: usize,
    /// Tunes the peers for large bodies.
    pub(crate) bulk: bool,
}

impl Site<'_> {
    /// Starts `count` providers, and describes a plain site of one worker in front of them.
    pub(crate) async fn start(protocol: Protocol, count: usize) -> (Self, Vec<Provider>) {
        let mut providers = Vec::new();
        for _ in 0..count {
            providers.push(provider(protocol).await);
        }
        let site = Self {
            protocol,
            backends: providers.iter().map(Provider::address).collect(),
            workers: 1,
            tls: None,
            routes: 0,
            bulk: false,
        };
        (site, providers)
    }

    fn is_http(&self) -> bool {
        self.protocol.listener() == "http"
    }

    fn is_http2(&self) -> bool {
        matches!(self.protocol, Protocol::Http2 | Protocol::Grpc)
    }

    fn prefixes(&self) -> impl Iterator<Item = String> {
        (0..self.routes).map(|route| format!("/service{route}/"))
    }
}

/// A running proxy. Dropping it stops it.
pub(crate) struct Proxy {
    pub(crate) peer: Peer,
    /// How to call through it.
    pub(crate) target: Target,
    /// The admin port of ebbgate or Envoy.
    pub(crate) admin: SocketAddr,
    /// From its launch to the first call that it carried.
    pub(crate) startup: Duration,
    running: Running,
    directory: TempDir,
}

impl Proxy {
    pub(crate) async fn start(peer: Peer, site: &Site<'_>, machine: &Machine) -> Result<Self> {
        let directory = TempDir::with_prefix("ebbgate-bench-")?;
        let (listen, mut admin) = (free_address(), free_address());
        let pin = machine.pin(site.workers);
        let spawn = |args: Vec<String>| {
            let log = File::create(directory.path().join("log"))?;
            let mut command = Command::new(&pin[0]);
            command.args(&pin[1..]).args(peer.program()).args(args);
            command.current_dir(&directory).stdin(Stdio::null());
            command.stdout(log.try_clone()?).stderr(log);
            anyhow::Ok(Running::Other(Process::spawn(&mut command)))
        };
        let running = match peer {
            Peer::Ebbgate => {
                let mut gateway = Gateway::prepare(&ebbgate::config(site, listen));
                gateway.wrapper = pin.clone();
                gateway.spawn();
                admin = gateway.address;
                Running::Ebbgate(gateway)
            }
            Peer::Haproxy => spawn(haproxy::prepare(site, listen, directory.path())?)?,
            Peer::Nginx => spawn(nginx::prepare(site, listen, directory.path())?)?,
            Peer::Envoy => spawn(envoy::prepare(site, listen, admin, directory.path())?)?,
            Peer::Direct => bail!("there is no proxy to start"),
        };
        let mut target = Target::new(site.protocol, listen);
        target.tls = site.tls.map(|tls| tls.client(site.protocol));
        if site.routes > 0 {
            target.service = format!("service{}", site.routes - 1);
        }
        let mut proxy = Self {
            peer,
            target,
            admin,
            startup: Duration::ZERO,
            running,
            directory,
        };
        proxy.startup = proxy.first_call().await?;
        Ok(proxy)
    }

    /// A load of small, instant calls on lasting links, made as fast as they are answered.
    pub(crate) fn load(&self, links: usize) -> Load {
        Load {
            target: self.target.clone(),
            links,
            interval: Duration::ZERO,
            calls_per_link: None,
            delay: Duration::ZERO,
            ..Load::new(self.target.protocol, self.target.address)
        }
    }

    pub(crate) fn gateway(&self) -> Option<&Gateway> {
        match &self.running {
            Running::Ebbgate(gateway) => Some(gateway),
            Running::Other(_) => None,
        }
    }

    pub(crate) fn process(&mut self) -> &mut Process {
        match &mut self.running {
            Running::Ebbgate(gateway) => gateway.process(),
            Running::Other(process) => process,
        }
    }

    /// A file in its working directory.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    async fn first_call(&mut self) -> Result<Duration> {
        let began = Instant::now();
        loop {
            let call = async {
                let client = Client::connect_to(&self.target).await;
                let mut client = client.map_err(|error| error.to_string())?;
                client.call(Call::quick()).await
            };
            let cause = match tokio::time::timeout(PATIENCE, call).await {
                Ok(Ok(_)) => return Ok(began.elapsed()),
                Ok(Err(cause)) => cause,
                Err(elapsed) => elapsed.to_string(),
            };
            if self.process().exit_status().is_some() || began.elapsed() > PATIENCE {
                let log = match self.gateway() {
                    Some(gateway) => gateway.log(),
                    None => fs::read_to_string(self.path("log"))?,
                };
                bail!("{} does not carry calls: {cause}\n{log}", self.peer);
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

enum Running {
    Ebbgate(Gateway),
    Other(Process),
}
