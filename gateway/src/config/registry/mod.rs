//! Where backends are discovered, where the gateway is published, and the fleet's store.

mod store;
#[cfg(test)]
mod tests;

use std::{net::SocketAddr, time::Duration};

use serde::Deserialize;

pub use self::store::{Kind, Login, Store, Tls};
use super::{Address, Config, Listener, Protocol, duration, error::Fault};

/// Declares a table that takes the keys of a [`Store`] besides its own. `flatten` would lose the
/// errors for unknown keys.
macro_rules! table_with_store {
    ($name:ident { $($own:tt)* }) => {
        #[derive(Default, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        struct $name {
            zookeeper: Option<Vec<String>>,
            etcd: Option<Vec<String>>,
            username: Option<String>,
            password: Option<String>,
            tls: Option<Tls>,
            #[serde(deserialize_with = "duration")]
            session: Option<Duration>,
            $($own)*
        }

        impl $name {
            fn take_store(&mut self) -> Result<Store, String> {
                let (kind, servers) = match (self.zookeeper.take(), self.etcd.take()) {
                    (Some(servers), None) => (Kind::ZooKeeper, servers),
                    (None, Some(servers)) => (Kind::Etcd, servers),
                    _ => return Err(ONE_STORE.to_owned()),
                };
                Store {
                    login: Login::new(self.username.take(), self.password.take())?,
                    tls: self.tls.take(),
                    session: self.session.take().unwrap_or(Store::SESSION),
                    kind,
                    servers,
                }
                .checked()
            }
        }
    };
}

/// Fails if any of these keys is set.
macro_rules! refuse {
    ($table:ident, [$($key:ident),*], $with:literal) => {
        $(if $table.$key.is_some() {
            return Err(format!("`{}` has no meaning with {}", stringify!($key), $with));
        })*
    };
}

const ONE_STORE: &str =
    "give one of zookeeper = [\"127.0.0.1:2181\"] and etcd = [\"http://127.0.0.1:2379\"]";
/// Where Dubbo's consumers look unless they are told otherwise.
const DUBBO_ROOT: &str = "/dubbo";

/// `[pool.NAME.discovery]`
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "DiscoveryTable")]
pub enum Discovery {
    Dubbo(DubboDiscovery),
    Etcd(EtcdDiscovery),
    Dns(DnsDiscovery),
}

#[derive(Clone, Debug, PartialEq)]
pub struct DubboDiscovery {
    pub store: Store,
    pub root: String,
    /// Where consumers look, and so where a provider must not be.
    pub public_root: String,
    /// The interfaces to take. Empty means all.
    pub services: Vec<String>,
    /// How long providers that went during an outage stay listed after it.
    pub linger: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct EtcdDiscovery {
    pub store: Store,
    pub prefix: String,
    pub linger: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DnsDiscovery {
    pub host: String,
    pub port: u16,
    /// Empty means the system's.
    pub nameservers: Vec<SocketAddr>,
    pub refresh: Duration,
}

table_with_store!(DiscoveryTable {
    root: Option<String>,
    public_root: Option<String>,
    services: Option<Vec<String>>,
    prefix: Option<String>,
    #[serde(deserialize_with = "duration")]
    linger: Option<Duration>,
    dns: Option<String>,
    nameservers: Option<Vec<Address>>,
    #[serde(deserialize_with = "duration")]
    refresh: Option<Duration>,
});

impl DiscoveryTable {
    fn into_dns(self, name: &str) -> Result<DnsDiscovery, String> {
        refuse!(
            self,
            [zookeeper, etcd, username, password, tls, linger],
            "dns"
        );
        refuse!(self, [session, root, public_root, services, prefix], "dns");
        let (host, port) = host_and_port(name)?;
        let refresh = self.refresh.unwrap_or(Duration::from_secs(5));
        if refresh < Duration::from_millis(100) {
            return Err("the least refresh is \"100ms\"".to_owned());
        }
        let nameservers = self.nameservers.into_iter().flatten();
        Ok(DnsDiscovery {
            host: host.to_ascii_lowercase(),
            port,
            nameservers: nameservers.map(|server| server.socket).collect(),
            refresh,
        })
    }
}

impl TryFrom<DiscoveryTable> for Discovery {
    type Error = String;

    fn try_from(mut table: DiscoveryTable) -> Result<Self, String> {
        if let Some(name) = table.dns.take() {
            return table.into_dns(&name).map(Self::Dns);
        }
        if table.zookeeper.is_none() && table.etcd.is_none() {
            return Err(format!("{ONE_STORE}, or dns = \"HOST:PORT\""));
        }
        refuse!(table, [nameservers, refresh], "a registry");
        let store = table.take_store()?;
        // As long as a Dubbo provider's session, after which it registers afresh.
        let linger = table.linger.unwrap_or(Duration::from_secs(60));
        if store.kind == Kind::Etcd {
            refuse!(table, [root, public_root, services], "etcd");
            let prefix = etcd_prefix(table.prefix)?;
            return Ok(Self::Etcd(EtcdDiscovery {
                store,
                prefix,
                linger,
            }));
        }
        refuse!(table, [prefix], "zookeeper; use `root`");
        let root = table
            .root
            .ok_or("add root = \"/NAME\", the registry group in which the providers register")?;
        Ok(Self::Dubbo(DubboDiscovery {
            store,
            root: absolute(&root)?,
            public_root: absolute(table.public_root.as_deref().unwrap_or(DUBBO_ROOT))?,
            services: table.services.unwrap_or_default(),
            linger,
        }))
    }
}

/// `[listener.NAME.publish]`
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "PublishTable")]
pub struct Publish {
    pub store: Store,
    /// Dubbo's root in ZooKeeper, or the prefix in etcd.
    pub root: String,
    address: Option<Address>,
    /// How long a Dubbo service stays published after its last provider has left.
    pub keep: Duration,
}

impl Publish {
    /// The address that clients are given.
    pub fn address(&self, listener: &Listener) -> SocketAddr {
        self.address.as_ref().unwrap_or(&listener.listen).socket
    }
}

table_with_store!(PublishTable {
    root: Option<String>,
    prefix: Option<String>,
    address: Option<Address>,
    #[serde(deserialize_with = "duration")]
    keep: Option<Duration>,
});

impl TryFrom<PublishTable> for Publish {
    type Error = String;

    fn try_from(mut table: PublishTable) -> Result<Self, String> {
        let store = table.take_store()?;
        let root = match store.kind {
            Kind::ZooKeeper => {
                refuse!(table, [prefix], "zookeeper; use `root`");
                absolute(table.root.as_deref().unwrap_or(DUBBO_ROOT))?
            }
            Kind::Etcd => {
                refuse!(table, [root, keep], "etcd");
                etcd_prefix(table.prefix)?
            }
        };
        Ok(Self {
            store,
            root,
            address: table.address,
            keep: table.keep.unwrap_or(Duration::from_hours(1)),
        })
    }
}

/// `[fleet]`
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "FleetTable")]
pub struct Fleet {
    pub store: Store,
    /// The default is the host name.
    pub name: Option<String>,
    /// Gateways with the same prefix are one fleet.
    pub prefix: String,
}

impl Fleet {
    /// Names become keys in the store.
    pub fn is_name(name: &str) -> bool {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.~".contains(c);
        name.len() <= 255 && name.chars().all(is_plain) && name.chars().any(|c| c != '.')
    }
}

table_with_store!(FleetTable {
    name: Option<String>,
    prefix: Option<String>,
});

impl TryFrom<FleetTable> for Fleet {
    type Error = String;

    fn try_from(mut table: FleetTable) -> Result<Self, String> {
        if !table.name.as_deref().is_none_or(Self::is_name) {
            return Err("a name may hold only letters, digits, `-`, `_` and `.`".to_owned());
        }
        Ok(Self {
            store: table.take_store()?,
            name: table.name,
            prefix: absolute(table.prefix.as_deref().unwrap_or("/ebbgate/fleet"))?,
        })
    }
}

impl Config {
    /// The rules that tie a listener's `publish` to its address and its pools.
    pub(super) fn validate_publish(&self, name: &str, listener: &Listener) -> Result<(), Fault> {
        let Some(publish) = &listener.publish else {
            return Ok(());
        };
        let pools = listener.pools().filter_map(|pool| self.pools.get(pool));
        let mut sources = pools.filter_map(|pool| pool.discovery.as_ref());
        let address = publish.address(listener);
        let message = match publish.store.kind {
            _ if address.ip().is_unspecified() || address.port() == 0 => {
                format!("clients cannot dial {address}; add address = \"HOST:PORT\"")
            }
            Kind::ZooKeeper if listener.protocol == Protocol::Tcp => {
                "only a dubbo or http listener can be published in ZooKeeper".to_owned()
            }
            Kind::ZooKeeper if !sources.any(|source| matches!(source, Discovery::Dubbo(_))) => {
                "there is no service to publish, since none of this listener's pools \
                 discovers providers in ZooKeeper"
                    .to_owned()
            }
            Kind::Etcd if sources.any(|source| source.would_find(publish)) => {
                "its own pool discovers this prefix, so gateways would call each other; \
                 choose another"
                    .to_owned()
            }
            _ => return Ok(()),
        };
        let path = ["listener", name, "publish"].map(str::to_owned).into();
        Err(Fault { path, message })
    }
}

impl Discovery {
    fn would_find(&self, publish: &Publish) -> bool {
        matches!(self, Self::Etcd(EtcdDiscovery { store, prefix, .. }) if store.servers == publish.store.servers
            && format!("{}/", publish.root).starts_with(&format!("{prefix}/")))
    }
}

pub fn etcd_prefix(prefix: Option<String>) -> Result<String, String> {
    match prefix.as_deref().map(|prefix| prefix.trim_end_matches('/')) {
        None | Some("") => Err("add a prefix, such as \"/services/orders\"".to_owned()),
        Some(prefix) => Ok(prefix.to_owned()),
    }
}

/// Dubbo's `group` may be written with or without its first slash.
fn absolute(path: &str) -> Result<String, String> {
    let inner = path.trim_matches('/');
    let is_odd = |part: &str| matches!(part, "" | "." | "..") || part.contains(char::is_control);
    if inner.split('/').any(is_odd) {
        return Err(format!("{path:?} is not a path; write one like \"/dubbo\""));
    }
    Ok(format!("/{inner}"))
}

fn host_and_port(text: &str) -> Result<(&str, u16), String> {
    text.rsplit_once(':')
        .filter(|(host, _)| !host.is_empty() && !host.contains(['/', ',', ' ']))
        .and_then(|(host, port)| Some((host, port.parse().ok().filter(|port| *port != 0)?)))
        .ok_or_else(|| format!("{text:?} is not a host and port; write it as \"HOST:PORT\""))
}
