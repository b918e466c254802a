//! Choosing a backend, and choosing again.

mod balance;
mod health;
mod resend;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

pub use self::{
    balance::{Balancer, Share},
    health::{CheckPace, Vigil},
    resend::{Attempts, Fate},
};
use crate::config;

/// A backend's place in one pool.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub address: SocketAddr,
    /// With 0 it gets only what no other member can take.
    pub weight: u32,
    /// The name that it was listed by, which TLS verifies.
    pub host: Option<Arc<str>>,
    /// Replaces the pool's.
    pub warmup: Option<Duration>,
    /// The Dubbo services that it provides. `None` means any.
    pub exports: Option<Arc<[Service]>>,
}

impl Member {
    pub fn new(address: SocketAddr, weight: u32) -> Self {
        Self {
            address,
            weight,
            host: None,
            warmup: None,
            exports: None,
        }
    }
}

impl From<&config::Backend> for Member {
    fn from(backend: &config::Backend) -> Self {
        Self {
            host: backend.address.host.as_deref().map(Arc::from),
            ..Self::new(backend.address.socket, backend.weight)
        }
    }
}

/// A Dubbo service. An absent version or group is empty.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Service {
    pub name: String,
    // An empty `String` points nowhere, and glibc takes a hundred times longer to compare one.
    pub version: Arc<str>,
    pub group: Arc<str>,
}

impl Service {
    pub fn has_version(&self, version: &str) -> bool {
        is_same(&self.version, version)
    }

    pub fn has_group(&self, group: &str) -> bool {
        is_same(&self.group, group)
    }
}

/// `==`, without that cost for an empty `wanted`.
fn is_same(own: &str, wanted: &str) -> bool {
    match wanted.is_empty() {
        true => own.is_empty(),
        false => own == wanted,
    }
}
