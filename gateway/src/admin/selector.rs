//! What `{addr}` in a path stands for.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use tokio::{net::lookup_host, time::timeout};

use super::error::Error;
use crate::control::Snapshot;

const RESOLVING: Duration = Duration::from_secs(5);

/// A host, by name or address, and one of its ports or all of them.
pub(super) struct Selector {
    text: String,
    ips: Vec<IpAddr>,
    port: Option<u16>,
}

impl Selector {
    pub(super) async fn parse(text: &str, snapshot: &Snapshot) -> Result<Self, Error> {
        let (host, port) = split(text).ok_or_else(|| {
            Error::invalid(format!(
                "{text:?} is not an address; write one like 127.0.0.1:8080, [::1]:8080 or a bare host"
            ))
        })?;
        let ips = match host.parse::<IpAddr>() {
            Ok(ip) => vec![ip],
            Err(_) => resolve(host, snapshot).await?,
        };
        Ok(Self {
            text: text.to_owned(),
            ips: ips.iter().map(IpAddr::to_canonical).collect(),
            port,
        })
    }

    /// The one address that it means to a pool, chosen as the configuration file would.
    pub(super) fn address(&self) -> Result<SocketAddr, Error> {
        let address = self.ips.iter().min().zip(self.port);
        address
            .map(|(ip, port)| SocketAddr::new(*ip, port))
            .ok_or_else(|| Error::invalid(format!("{self} has no port; write host:port")))
    }

    /// The known backends that it names.
    pub(super) fn known(&self, snapshot: &Snapshot) -> Vec<SocketAddr> {
        let named = |address: &SocketAddr| {
            self.ips.contains(&address.ip()) && self.port.is_none_or(|port| port == address.port())
        };
        snapshot.backends.keys().copied().filter(named).collect()
    }

    /// As [`Self::known`], but never empty.
    pub(super) fn select(&self, snapshot: &Snapshot) -> Result<Vec<SocketAddr>, Error> {
        match self.known(snapshot) {
            known if known.is_empty() => Err(self.unknown()),
            known => Ok(known),
        }
    }

    pub(super) fn has_port(&self) -> bool {
        self.port.is_some()
    }

    pub(super) fn unknown(&self) -> Error {
        Error::not_found(format!(
            "there is no backend {self}; `ebbgate status` lists them"
        ))
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

fn split(text: &str) -> Option<(&str, Option<u16>)> {
    let is_name = |host: &str| {
        let plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        !host.is_empty() && host.chars().all(plain)
    };
    let as_host = |text| {
        let bare = str::trim_matches(text, ['[', ']']);
        (bare.parse::<IpAddr>().is_ok() || is_name(text)).then_some(bare)
    };
    if let Some(host) = as_host(text) {
        return Some((host, None));
    }
    let (host, port) = text.rsplit_once(':')?;
    Some((as_host(host)?, Some(port.parse().ok()?)))
}

/// A name that a pool lists means the address it had then: by now it may be gone from DNS.
async fn resolve(host: &str, snapshot: &Snapshot) -> Result<Vec<IpAddr>, Error> {
    let members = snapshot.pools.values().flat_map(|pool| &pool.members);
    let listed: Vec<_> = members
        .filter(|member| (member.host.as_deref()).is_some_and(|it| it.eq_ignore_ascii_case(host)))
        .map(|member| member.address.ip())
        .collect();
    if !listed.is_empty() {
        return Ok(listed);
    }
    let found = timeout(RESOLVING, lookup_host((host, 0))).await;
    match found.unwrap_or_else(|elapsed| Err(elapsed.into())) {
        Ok(found) => Ok(found.map(|address| address.ip()).collect()),
        Err(error) => Err(Error::not_found(format!("cannot resolve {host}: {error}"))),
    }
}
