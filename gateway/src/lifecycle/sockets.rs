//! The listening sockets, which outlast reloads and upgrades.

use std::{
    collections::BTreeMap,
    net::{Shutdown, SocketAddr, TcpListener},
    sync::Arc,
};

use anyhow::{Context, Result};
use socket2::Socket;

use crate::{
    config::{Address, Config},
    control::Snapshot,
    proxy,
};

/// Listening sockets by the address that the configuration gives them.
#[derive(Clone, Default)]
pub(super) struct Sockets(pub(super) BTreeMap<SocketAddr, Arc<Socket>>);

impl Sockets {
    pub(super) fn of_listeners(snapshot: &Snapshot) -> Self {
        Self(
            snapshot
                .listeners
                .values()
                .map(|entry| (entry.setup.config.listen.socket, entry.setup.socket.clone()))
                .collect(),
        )
    }

    /// Unlike a close, this holds for every process that shares them.
    pub(super) fn stop_listening(self) {
        for socket in self.0.into_values() {
            _ = socket.shutdown(Shutdown::Read);
        }
    }

    /// Takes the socket for an address, or binds a new one.
    pub(super) fn claim(&mut self, address: SocketAddr, user: &str) -> Result<Arc<Socket>> {
        match self.0.remove(&address) {
            Some(socket) => Ok(socket),
            None => Ok(proxy::bind(address)
                .with_context(|| format!("{user} cannot listen on {address}"))?
                .into()),
        }
    }
}

/// The sockets that the main thread serves.
pub(super) struct Services {
    pub(super) admin: TcpListener,
    pub(super) probes: Option<TcpListener>,
    pub(super) qos: Option<TcpListener>,
    /// The same again, kept for a successor.
    pub(super) sockets: Sockets,
}

impl Services {
    pub(super) fn bind(config: &Config, inherited: &mut Sockets) -> Result<Self> {
        let mut sockets = Sockets::default();
        let mut bind = |address: &Address, user| -> Result<TcpListener> {
            let socket = inherited.claim(address.socket, user)?;
            sockets.0.insert(address.socket, socket.clone());
            Ok(socket.try_clone()?.into())
        };
        let (probes, qos) = (config.admin.probes.as_ref(), config.qos.as_ref());
        Ok(Self {
            admin: bind(&config.admin.listen, "the admin API")?,
            probes: probes.map(|it| bind(it, "admin.probes")).transpose()?,
            qos: qos.map(|it| bind(&it.listen, "QoS")).transpose()?,
            sockets,
        })
    }
}
