//! Does everything about a configuration that can fail, before any of it takes effect.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result};

use super::sockets::Sockets;
use crate::{
    config::{Config, Protocol},
    control::{ListenerSetup, PoolSetup, Setup, Snapshot},
    proxy::tls,
};

/// Whatever is the same as in `running` keeps its identity, and so is not touched.
/// Certificates are always read again, since their files may have changed.
pub(super) fn prepare(config: Config, running: &Snapshot, sockets: &mut Sockets) -> Result<Setup> {
    crate::store::check(&config)?;
    let mut listeners = BTreeMap::new();
    for (name, listener) in &config.listeners {
        let socket = sockets.claim(listener.listen.socket, &format!("listener {name}"))?;
        let alpn: &[&[u8]] = if listener.protocol == Protocol::Http {
            &[b"h2", b"http/1.1"]
        } else {
            &[]
        };
        let tls = listener
            .tls
            .as_ref()
            .map(|tls| tls::server_config(tls, alpn))
            .transpose()
            .with_context(|| format!("listener {name}"))?;
        let old = running.listeners.get(name).map(|entry| &entry.setup);
        let same = old
            .filter(|old| old.config == *listener && tls.is_none())
            .cloned();
        let new = || {
            Arc::new(ListenerSetup {
                name: name.clone(),
                config: listener.clone(),
                socket,
                tls,
            })
        };
        listeners.insert(name.clone(), same.unwrap_or_else(new));
    }
    let mut pools = BTreeMap::new();
    for (name, pool) in &config.pools {
        let protocol = config.protocol_of(name);
        let tls = pool
            .tls
            .as_ref()
            .map(tls::client_config)
            .transpose()
            .with_context(|| format!("pool {name}"))?;
        let old = running.pools.get(name).map(|view| &view.setup);
        let same = old
            .filter(|old| old.config == *pool && old.protocol == protocol && tls.is_none())
            .cloned();
        let new = || {
            Arc::new(PoolSetup {
                name: name.clone(),
                config: pool.clone(),
                protocol,
                tls,
            })
        };
        pools.insert(name.clone(), same.unwrap_or_else(new));
    }
    Ok(Setup {
        config: Arc::new(config),
        listeners,
        pools,
    })
}

pub(super) fn admin_tls(config: &Config) -> Result<Option<Arc<rustls::ServerConfig>>> {
    config
        .admin
        .tls
        .as_ref()
        .map(|tls| tls::server_config(tls, &[b"http/1.1"]))
        .transpose()
        .context("admin.tls")
}
