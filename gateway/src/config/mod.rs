//! The configuration file: its shape, its defaults, and errors that name the line.

mod error;
mod listener;
mod pool;
pub mod registry;
#[cfg(test)]
mod tests;
mod validate;
mod value;

use std::{
    collections::BTreeMap,
    fs,
    net::{Ipv4Addr, SocketAddr},
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::LazyLock,
    time::Duration,
};

use anyhow::Context;
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessesToUpdate, System};

pub use self::{
    error::Error,
    listener::{ClientAuth, Identity, Listener, Protocol, Route, ServerTls},
    pool::{
        Backend, Balance, Check, ClientTls, IdleClose, Pool, PoolProtocol, ProviderQos,
        ProxyVersion, WhenEmpty,
    },
    value::{Address, File, duration, parse_duration},
};
use crate::drain::Name;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub workers: Option<NonZeroUsize>,
    pub state_dir: Option<File>,
    pub admin: Admin,
    #[serde(rename = "listener")]
    pub listeners: BTreeMap<Name, Listener>,
    #[serde(rename = "pool")]
    pub pools: BTreeMap<Name, Pool>,
    pub drain: Drain,
    pub kernel: Kernel,
    pub limits: Limits,
    pub log: Log,
    pub qos: Option<Qos>,
    pub fleet: Option<registry::Fleet>,
}

impl Config {
    /// Reads and checks a file, resolving host names. Paths in it are relative to its directory.
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let text =
            fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        let directory = std::path::absolute(path)?.with_file_name("");
        value::relative_to(directory, || Self::parse(&text))
            .with_context(|| path.display().to_string())
    }

    pub fn parse(text: &str) -> Result<Self, Error> {
        let config: Self = toml::from_str(text).map_err(|error| Error::from_toml(text, &error))?;
        config
            .validate()
            .map_err(|fault| Error::from_fault(text, fault))?;
        Ok(config)
    }

    pub fn state_dir(&self) -> anyhow::Result<PathBuf> {
        self.state_dir
            .as_deref()
            .map_or_else(default_state_dir, |dir| Ok(dir.to_owned()))
    }

    /// What a pool's backends speak: its own `protocol`, or else that of its listeners.
    pub fn protocol_of(&self, pool: &str) -> PoolProtocol {
        let users = self
            .listeners
            .values()
            .filter(|listener| listener.pools().any(|name| **name == *pool));
        let inherited = users
            .map(|listener| listener.protocol)
            .find(|protocol| *protocol != Protocol::Tcp);
        self.pools
            .get(pool)
            .and_then(|pool| pool.protocol)
            .unwrap_or(match inherited {
                Some(Protocol::Http) => PoolProtocol::Http,
                Some(Protocol::Dubbo) => PoolProtocol::Dubbo,
                Some(Protocol::Tcp) | None => PoolProtocol::Tcp,
            })
    }
}

/// Where state goes when the file names no `state_dir`.
pub fn default_state_dir() -> anyhow::Result<PathBuf> {
    directories::ProjectDirs::from("", "", "ebbgate")
        .and_then(|dirs| dirs.state_dir().map(Path::to_owned))
        .context("this user has no home directory; set state_dir")
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Admin {
    pub listen: Address,
    /// Serves only `/ready`, `/live` and `/metrics`.
    pub probes: Option<Address>,
    pub tls: Option<ServerTls>,
    /// Allows the API beyond loopback without TLS.
    pub allow_plaintext: bool,
}

impl Admin {
    pub const DEFAULT_ADDRESS: SocketAddr =
        SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 9900);
}

impl Default for Admin {
    fn default() -> Self {
        Self {
            listen: Self::DEFAULT_ADDRESS.into(),
            probes: None,
            tls: None,
            allow_plaintext: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Drain {
    #[serde(deserialize_with = "duration")]
    pub timeout: Duration,
    /// How long a link must have had no work before it is closed.
    #[serde(deserialize_with = "duration")]
    pub quiet: Duration,
    /// How long a stop keeps serving after `/ready` fails, for outside balancers to notice.
    #[serde(deserialize_with = "duration")]
    pub announce: Duration,
}

impl Default for Drain {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(10),
            quiet: Duration::from_millis(500),
            announce: Duration::ZERO,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Kernel {
    pub mode: KernelMode,
    /// Watched, besides the gateway's own and that of `exec`.
    pub cgroups: Vec<PathBuf>,
    /// How many connections the kernel can keep track of.
    pub table_size: u32,
}

impl Default for Kernel {
    fn default() -> Self {
        Self {
            mode: KernelMode::default(),
            cgroups: Vec::new(),
            table_size: 1 << 17,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum KernelMode {
    #[default]
    Auto,
    Require,
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// Client connections, over all listeners.
    pub connections: usize,
    /// Dubbo calls or HTTP/2 streams in flight on one client link.
    pub calls_per_link: u32,
    /// A Dubbo frame's body.
    pub payload: ByteSize,
    /// An HTTP request's or response's head.
    pub header: ByteSize,
    /// The longest HTTP request body that is kept so that it can be resent.
    pub replay: ByteSize,
    /// Bytes held for one client link.
    pub buffered_per_link: ByteSize,
    /// Bytes held for all links.
    pub buffered: ByteSize,
    /// Calls waiting for an empty pool, in each worker.
    pub queued: usize,
}

/// The bytes of memory that this process may use: its cgroup's limit, or else the machine's.
static MEMORY: LazyLock<Option<u64>> = LazyLock::new(|| {
    let (mut system, pid) = (System::new().ok()?, Pid::from_u32(std::process::id()));
    system.refresh_memory();
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[pid]),
        false,
        ProcessRefreshKind::nothing(),
    );
    Some(
        system
            .process(pid)
            .and_then(Process::cgroup_limits)
            .map_or(system.total_memory(), |limits| limits.total_memory),
    )
});

impl Default for Limits {
    fn default() -> Self {
        let memory = MEMORY.unwrap_or(u64::MAX);
        Self {
            connections: (memory / (16 << 10)).min(100_000) as usize,
            calls_per_link: 10_000,
            payload: ByteSize::mib(8),
            header: ByteSize::kib(64),
            replay: ByteSize::kib(64),
            buffered_per_link: ByteSize::mib(64),
            // The rest is for links, the allocator's slack and the kernel's socket buffers.
            buffered: ByteSize::b(memory / 4).min(ByteSize::gib(2)),
            queued: 10_000,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    pub format: LogFormat,
    /// Logs a line for every call.
    pub access: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// Dubbo's QoS commands, served by the gateway itself.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Qos {
    pub listen: Address,
}

impl Default for Qos {
    fn default() -> Self {
        Self {
            listen: SocketAddr::from((Ipv4Addr::LOCALHOST, pool::QOS_PORT)).into(),
        }
    }
}
