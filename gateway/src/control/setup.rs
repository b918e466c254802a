//! A configuration with everything that could fail already done: sockets bound, keys loaded.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    config::{self, Config, PoolProtocol},
    drain::Name,
};

#[derive(Clone, Debug)]
pub struct Setup {
    pub config: Arc<Config>,
    pub listeners: BTreeMap<Name, Arc<ListenerSetup>>,
    pub pools: BTreeMap<Name, Arc<PoolSetup>>,
}

#[derive(Debug)]
pub struct ListenerSetup {
    pub name: Name,
    pub config: config::Listener,
    /// Bound, and shared with earlier setups that had the same address.
    pub socket: Arc<socket2::Socket>,
    pub tls: Option<Arc<rustls::ServerConfig>>,
}

#[derive(Debug)]
pub struct PoolSetup {
    pub name: Name,
    pub config: config::Pool,
    pub protocol: PoolProtocol,
    /// With no ALPN protocols set.
    pub tls: Option<Arc<rustls::ClientConfig>>,
}
