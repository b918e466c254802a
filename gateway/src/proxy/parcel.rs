//! A live link on its way to a newer process: its sockets, plus the bytes that were in hand.

use std::{io, os::fd::OwnedFd};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::{client::Origin, dubbo, tcp};
use crate::drain::Name;

#[derive(Debug, Serialize, Deserialize)]
pub struct Parcel {
    pub(super) listener: Name,
    pub(super) origin: Origin,
    pub(super) cargo: Cargo,
    #[serde(skip)]
    pub sockets: Vec<OwnedFd>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Cargo {
    /// A link of any protocol on which no work has started.
    Idle {
        unread: Bytes,
    },
    Tcp(tcp::Moved),
    Dubbo(dubbo::Moved),
}

/// A parcel to deliver. The sender keeps its leases until it has the receipt.
pub struct Consignment {
    pub parcel: Parcel,
    pub receipt: oneshot::Sender<io::Result<()>>,
}
