//! Rules that span more than one setting.

use std::{collections::HashSet, net::SocketAddr};

use super::{
    Check, Config, IdleClose, Listener, Pool, PoolProtocol, Protocol, Route, ServerTls,
    error::{Fault, did_you_mean},
};

/// Fails with a message about the setting at a path.
macro_rules! bail {
    ([$($key:expr),*], $($message:tt)*) => {
        return Err(Fault { path: vec![$($key.to_string()),*], message: format!($($message)*) })
    };
}

macro_rules! ensure {
    ($holds:expr, $($fault:tt)*) => {
        if !$holds {
            bail!($($fault)*);
        }
    };
}

impl Config {
    pub(super) fn validate(&self) -> Result<(), Fault> {
        ensure!(
            !self.listeners.is_empty() || !self.pools.is_empty(),
            [],
            "there is nothing to serve; add a [listener.NAME] and a [pool.NAME]"
        );
        ensure!(
            self.workers.is_none_or(|workers| workers.get() <= 1024),
            ["workers"],
            "more than 1024 workers; use at most one for each CPU"
        );
        let admin = &self.admin;
        ensure!(
            admin.listen.socket.ip().is_loopback() || admin.tls.is_some() || admin.allow_plaintext,
            ["admin", "listen"],
            "the API's token would cross the network in clear text; set admin.tls, or allow_plaintext = true"
        );
        ensure!(
            admin.tls.as_ref().is_none_or(has_certificate),
            ["admin", "tls"],
            "list at least one certificate"
        );
        let limits = &self.limits;
        ensure!(
            limits.connections > 0 && limits.calls_per_link > 0,
            ["limits"],
            "a limit of 0 would refuse everything"
        );
        ensure!(
            limits.header.as_u64() >= 8192,
            ["limits", "header"],
            "the least is \"8KiB\""
        );
        ensure!(
            limits.payload < limits.buffered_per_link,
            ["limits"],
            "buffered_per_link must be more than payload"
        );
        ensure!(
            limits.payload < limits.buffered,
            ["limits"],
            "buffered ({}) must be more than payload ({})",
            limits.buffered,
            limits.payload
        );

        self.validate_addresses()?;
        for (name, listener) in &self.listeners {
            self.validate_listener(name, listener)?;
            self.validate_publish(name, listener)?;
        }
        let mut virtuals = HashSet::new();
        for (name, pool) in &self.pools {
            self.validate_pool(name, pool)?;
            if let Some(address) = &pool.virtual_address {
                ensure!(
                    virtuals.insert(address.socket),
                    ["pool", name, "virtual"],
                    "another pool has the virtual address {address}; choose another"
                );
            }
        }
        Ok(())
    }

    /// The settings that are valid, but have no effect.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let carries_bytes = |pool| {
            let mut listeners = self.listeners.values();
            listeners
                .any(|it| it.protocol != Protocol::Dubbo && it.pools().any(|name| name == pool))
        };
        let pools = self.pools.iter().filter(move |(name, pool)| {
            pool.idle_close != IdleClose::default() && !carries_bytes(*name)
        });
        pools.map(|(name, _)| {
            format!("pool.{name}.idle_close has no effect: no tcp or http listener uses this pool")
        })
    }

    /// The listener of this gateway that would send a pool's own traffic back to it.
    pub fn looping_listener(&self, pool: &str, backend: SocketAddr) -> Option<&str> {
        let reaches = |listen: SocketAddr| {
            listen == backend || covers(listen, backend) && backend.ip().is_loopback()
        };
        let mut listeners = self.listeners.iter();
        let (name, _) = listeners.find(|(_, listener)| {
            reaches(listener.listen.socket) && listener.pools().any(|name| **name == *pool)
        })?;
        Some(name)
    }

    /// No two sockets may claim the same address.
    fn validate_addresses(&self) -> Result<(), Fault> {
        let services = [
            ("admin", "listen", Some(&self.admin.listen)),
            ("admin", "probes", self.admin.probes.as_ref()),
            ("qos", "listen", self.qos.as_ref().map(|qos| &qos.listen)),
        ];
        let services = services.into_iter().filter_map(|(table, key, address)| {
            Some((format!("{table}.{key}"), vec![table, key], address?.socket))
        });
        let listeners = self.listeners.iter().map(|(name, listener)| {
            let path = vec!["listener", name, "listen"];
            (format!("listener {name}"), path, listener.listen.socket)
        });
        let mut taken = Vec::new();
        for (user, path, address) in services.chain(listeners) {
            let clashes = |other| covers(address, other) || covers(other, address);
            if let Some((other, _)) = taken.iter().find(|(_, other)| clashes(*other)) {
                return Err(Fault {
                    path: path.into_iter().map(str::to_owned).collect(),
                    message: format!("{address} is also used by {other}; choose another port"),
                });
            }
            taken.push((user, address));
        }
        Ok(())
    }

    fn validate_listener(&self, name: &str, listener: &Listener) -> Result<(), Fault> {
        ensure!(
            is_plain_name(name),
            ["listener", name],
            "a name may hold only letters, digits, `-`, `_` and `.`"
        );
        ensure!(
            listener.pools().next().is_some(),
            ["listener", name],
            "listener {name} leads nowhere; add pool = \"NAME\""
        );
        ensure!(
            listener.tls.as_ref().is_none_or(has_certificate),
            ["listener", name, "tls"],
            "list at least one certificate"
        );
        ensure!(
            !listener.head_timeout.is_zero(),
            ["listener", name, "head_timeout"],
            "must be more than 0"
        );
        ensure!(
            matches!(listener.websocket_close_code, 1000..=1003 | 1007..=1014 | 3000..=4999),
            ["listener", name, "websocket_close_code"],
            "this code may not be sent in a close frame; use 1001, 1012, or one from 3000 to 4999"
        );
        if let Some(problem) = listener
            .pool
            .as_ref()
            .and_then(|pool| self.unfit_pool(pool, listener.protocol))
        {
            bail!(["listener", name, "pool"], "{problem}");
        }
        for (index, route) in listener.routes.iter().enumerate() {
            if let Some(problem) = self.unfit_pool(&route.pool, listener.protocol) {
                bail!(["listener", name, "routes", index, "pool"], "{problem}");
            }
            if let Some(problem) = unfit_route(route, listener.protocol) {
                bail!(["listener", name, "routes", index], "{problem}");
            }
        }
        Ok(())
    }

    fn unfit_pool(&self, pool: &str, protocol: Protocol) -> Option<String> {
        if !self.pools.contains_key(pool) {
            return Some(format!(
                "there is no pool `{pool}`: add [pool.{pool}]{}",
                did_you_mean(pool, self.pools.keys().map(|name| &**name))
            ));
        }
        match (protocol, self.protocol_of(pool)) {
            (Protocol::Tcp, _)
            | (Protocol::Http, PoolProtocol::Http | PoolProtocol::Http2)
            | (Protocol::Dubbo, PoolProtocol::Dubbo) => None,
            _ => Some(format!(
                "pool {pool} does not speak {}; give each protocol a pool of its own",
                protocol.as_str()
            )),
        }
    }

    fn validate_pool(&self, name: &str, pool: &Pool) -> Result<(), Fault> {
        ensure!(
            is_plain_name(name),
            ["pool", name],
            "a name may hold only letters, digits, `-`, `_` and `.`"
        );
        let mut seen = HashSet::new();
        for (index, backend) in pool.backends.iter().enumerate() {
            let address = backend.address.socket;
            ensure!(
                address.port() != 0 && !address.ip().is_unspecified(),
                ["pool", name, "backends", index],
                "{address} cannot be dialled; give the backend's own address and port"
            );
            ensure!(
                seen.insert(address),
                ["pool", name, "backends", index],
                "{address} is listed twice in pool {name}; remove the duplicate, or give it a weight"
            );
            if let Some(listener) = self.looping_listener(name, address) {
                bail!(
                    ["pool", name, "backends", index],
                    "{address} is this gateway's own listener {listener}, so calls would loop; list the provider's address"
                );
            }
        }
        if let Some(address) = &pool.virtual_address {
            ensure!(
                !seen.contains(&address.socket),
                ["pool", name, "virtual"],
                "{address} is a backend; choose an address that nothing listens on"
            );
        }
        let periods = [
            ("check_interval", pool.check_interval),
            ("check_timeout", pool.check_timeout),
            ("connect_timeout", pool.connect_timeout),
            ("response_timeout", pool.response_timeout),
            ("heartbeat", pool.heartbeat),
        ];
        for (key, period) in periods {
            ensure!(
                !period.is_zero(),
                ["pool", name, key],
                "{key} must be more than 0"
            );
        }
        for (index, check) in pool.checks.iter().enumerate() {
            if let Check::Http { path, .. } = check {
                ensure!(
                    path.starts_with('/') && path.parse::<http::Uri>().is_ok(),
                    ["pool", name, "checks", index],
                    "{path:?} is not a path; write one like \"/health\""
                );
            }
        }
        Ok(())
    }
}

fn unfit_route(route: &Route, protocol: Protocol) -> Option<&'static str> {
    let for_http = route.host.is_some() || route.path.is_some();
    let for_dubbo = [&route.service, &route.version, &route.method, &route.group]
        .iter()
        .any(|key| key.is_some());
    match protocol {
        Protocol::Tcp => Some("a tcp listener cannot route; use pool"),
        Protocol::Http if for_dubbo => Some("an http listener routes by host and path"),
        Protocol::Dubbo if for_http => {
            Some("a dubbo listener routes by service, version, method and group")
        }
        _ if route
            .path
            .as_ref()
            .is_some_and(|path| !path.starts_with('/')) =>
        {
            Some("a path starts with `/`")
        }
        _ => None,
    }
}

fn has_certificate(tls: &ServerTls) -> bool {
    !tls.certificates.is_empty()
}

/// Names appear in URLs, labels and logs.
fn is_plain_name(name: &str) -> bool {
    !name.is_empty()
        && name
            .chars()
            .all(|c| c.is_alphanumeric() || "-_.".contains(c))
}

/// Whether a socket that listens on `bound` takes the connections to `other`. `[::]` takes IPv4 too.
fn covers(bound: SocketAddr, other: SocketAddr) -> bool {
    let is_wildcard = bound.ip().is_unspecified() && (bound.is_ipv6() || other.is_ipv4());
    bound.port() == other.port() && bound.port() != 0 && (is_wildcard || bound.ip() == other.ip())
}
