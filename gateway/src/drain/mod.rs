//! The drain core: who may take work, and when nobody holds any.
//!
//! Nothing here owns a socket or a clock. [`Core`] holds the intent and judges; each worker
//! counts its own work in one [`Gate`] per subject. The two talk through [`Closure`]s going out
//! and [`Report`]s coming back, and both may arrive late without making a verdict false.

mod backend;
mod core;
mod gate;
mod layout;
mod ledger;
mod reason;
#[cfg(test)]
mod tests;
mod verdict;

use std::{fmt, net::SocketAddr, sync::Arc};

use serde::{Deserialize, Serialize};

pub use self::{
    backend::{BackendView, Check, Serving, State},
    core::{BelowMinimum, Core, ListenerView, Order},
    gate::{Gate, Hold, Lease, Link, Work},
    layout::{Layout, PoolLayout},
    ledger::{Closure, Holder, Report, Round, Standing},
    reason::{Reason, Reasons, Term, Until},
    verdict::{Blocker, Outcome, Part, Process, Tally, Verdict},
};

/// The name of a pool or a listener.
pub type Name = Arc<str>;

/// Something that can be drained.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Backend(SocketAddr),
    Listener(Name),
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Backend(address) => write!(f, "backend {address}"),
            Self::Listener(name) => write!(f, "listener {name}"),
        }
    }
}

/// The one spelling of an address: IPv4-mapped IPv6 becomes IPv4.
pub fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}
