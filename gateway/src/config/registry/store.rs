//! How to reach a store: the keys that `discovery`, `publish` and `[fleet]` share.

use std::{fmt, time::Duration};

use serde::Deserialize;

use super::{ONE_STORE, host_and_port};
use crate::config::{File, Identity};

/// A ZooKeeper ensemble or an etcd cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct Store {
    pub kind: Kind,
    pub servers: Vec<String>,
    pub login: Option<Login>,
    pub tls: Option<Tls>,
    /// How long a registration outlives the last word from its owner.
    pub session: Duration,
}

impl Store {
    pub const SESSION: Duration = Duration::from_secs(10);

    pub fn checked(self) -> Result<Self, String> {
        if self.servers.is_empty() {
            return Err(ONE_STORE.to_owned());
        }
        if self.session < Duration::from_secs(1) || self.session > Duration::from_hours(1) {
            return Err("session must be between \"1s\" and \"1h\"".to_owned());
        }
        self.servers.iter().try_for_each(|server| match self.kind {
            Kind::ZooKeeper => host_and_port(server).map(drop),
            Kind::Etcd => self.check_url(server),
        })?;
        let lacks_ca = self.tls.as_ref().is_some_and(|tls| tls.ca.is_none());
        if self.kind == Kind::ZooKeeper && lacks_ca {
            return Err("TLS to ZooKeeper needs tls.ca".to_owned());
        }
        Ok(self)
    }

    fn check_url(&self, server: &str) -> Result<(), String> {
        let url = url::Url::parse(server).ok();
        match url.filter(|url| matches!(url.scheme(), "http" | "https")) {
            None => Err(format!(
                "{server:?} is not a URL; write one like \"http://127.0.0.1:2379\""
            )),
            Some(url) if !url.username().is_empty() => {
                Err("give credentials as username and password, not in the URL".to_owned())
            }
            Some(url) if self.tls.is_some() && url.scheme() == "http" => {
                Err(format!("tls is set, so {server} must start with https://"))
            }
            Some(_) => Ok(()),
        }
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            Kind::ZooKeeper => "ZooKeeper",
            Kind::Etcd => "etcd",
        };
        write!(f, "{kind} at {}", self.servers.join(","))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    ZooKeeper,
    Etcd,
}

#[derive(Clone, PartialEq)]
pub struct Login {
    pub username: String,
    pub password: String,
}

impl Login {
    pub fn new(username: Option<String>, password: Option<String>) -> Result<Option<Self>, String> {
        match (username, password) {
            (Some(username), Some(password)) => Ok(Some(Self { username, password })),
            (None, None) => Ok(None),
            _ => Err("give both a username and a password, or neither".to_owned()),
        }
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Login").field(&self.username).finish()
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// The authorities to trust. For etcd, the default is the system's.
    pub ca: Option<File>,
    pub identity: Option<Identity>,
}
