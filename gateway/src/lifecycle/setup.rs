//! Does everything about a configuration that can fail, before any of it takes effect.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result};
use rustls::{ClientConfig, ServerConfig};

use super::sockets::Sockets;
use crate::{
    config::{Config, Listener, Pool, Protocol},
    control::{ListenerSetup, PoolSetup, Setup, Snapshot},
    proxy::tls,
    store,
};

/// Reads every certificate that a start would, and binds nothing.
pub fn check_certificates(config: &Config) -> Result<()> {
    store::check(config)?;
    admin_tls(config)?;
    for (name, listener) in &config.listeners {
        listener_tls(name, listener)?;
    }
    for (name, pool) in &config.pools {
        pool_tls(name, pool)?;
    }
    Ok(())
}

/// Whatever is the same as in `running` keeps its identity, and so is not touched.
/// Certificates are always read again, since their files may have changed.
pub(super) fn prepare(config: Config, running: &Snapshot, sockets: &mut Sockets) -> Result<Setup> {
    store::check(&config)?;
    config.warnings().for_each(|it| tracing::warn!("{it}"));
    let mut listeners = BTreeMap::new();
    for (name, listener) in &config.listeners {
        let socket = sockets.claim(listener.listen.socket, &format!("listener {name}"))?;
        let tls = listener_tls(name, listener)?;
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
        let tls = pool_tls(name, pool)?;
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

pub(super) fn admin_tls(config: &Config) -> Result<Option<Arc<ServerConfig>>> {
    let load = |settings| tls::server_config(settings, &[b"http/1.1"]).context("admin.tls");
    config.admin.tls.as_ref().map(load).transpose()
}

fn listener_tls(name: &str, listener: &Listener) -> Result<Option<Arc<ServerConfig>>> {
    let alpn: &[&[u8]] = match listener.protocol {
        Protocol::Http => &[b"h2", b"http/1.1"],
        Protocol::Tcp | Protocol::Dubbo => &[],
    };
    let loaded = listener.tls.as_ref().map(|it| tls::server_config(it, alpn));
    loaded
        .transpose()
        .with_context(|| format!("listener {name}"))
}

fn pool_tls(name: &str, pool: &Pool) -> Result<Option<Arc<ClientConfig>>> {
    let loaded = pool.tls.as_ref().map(tls::client_config);
    loaded.transpose().with_context(|| format!("pool {name}"))
}
