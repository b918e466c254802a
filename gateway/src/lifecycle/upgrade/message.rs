//! What the processes of one gateway say to each other.

use std::{
    net::SocketAddr,
    path::PathBuf,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use crate::{
    control::{Census, Memory},
    drain::{Closure, Name, Report, Round, Subject},
    proxy::Parcel,
};

/// Raised when an older process could no longer understand a newer one. Adding a field is no such change.
pub(super) const VERSION: u32 = 1;

/// From an older process to a newer one.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Upward {
    /// With the state directory's lock.
    Offer {
        version: u32,
        state_dir: PathBuf,
        listeners: Vec<Name>,
        sockets: usize,
    },
    /// With the socket.
    Socket(SocketAddr),
    /// With the channel to that process.
    Elder(Identity),
    Intent {
        memory: Box<Memory>,
        offline: bool,
        sender: Identity,
    },
    Report {
        worker: usize,
        report: Report,
    },
    ReadOnly(SocketAddr),
    Census(Census),
    /// With the link's sockets.
    Parcel(Box<Parcel>),
}

/// From a newer process to an older one.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Downward {
    Ready,
    Failed(String),
    Commit,
    Closures(Vec<(Subject, Closed)>),
    Census,
    /// Answers the oldest parcel that has had no receipt.
    Receipt(Result<(), String>),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Identity {
    pub(super) pid: u32,
    pub(super) workers: usize,
}

/// A [`Closure`] in a form that means the same in another process.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Closed {
    round: Round,
    age: Duration,
    timeout: Option<Duration>,
    cut: bool,
}

impl From<Closure> for Closed {
    fn from(
        Closure {
            round,
            since,
            timeout,
            cut,
        }: Closure,
    ) -> Self {
        Self {
            round,
            age: since.elapsed(),
            timeout,
            cut,
        }
    }
}

impl From<Closed> for Closure {
    fn from(
        Closed {
            round,
            age,
            timeout,
            cut,
        }: Closed,
    ) -> Self {
        let now = Instant::now();
        Self {
            round,
            since: now.checked_sub(age).unwrap_or(now),
            timeout,
            cut,
        }
    }
}
