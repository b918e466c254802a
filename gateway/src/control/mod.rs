//! The task that owns all intent: commands and reports in, numbered snapshots out.

mod census;
mod disk;
mod event;
mod handle;
mod health;
mod holder;
mod membership;
mod memory;
mod readiness;
mod requests;
mod setup;
mod snapshot;
mod succession;
mod task;

use std::{net::SocketAddr, time::Duration};

pub use self::{
    census::{Census, KernelStatus, LATENCY_BOUNDS, Traffic, Usage},
    disk::{Intent, StateFile},
    event::{Event, Judgement},
    handle::{Announce, Control, DrainRequest, PendingDrain},
    health::{Probe, ProbeTarget},
    holder::{Attachment, Cue, Reporter},
    memory::Memory,
    readiness::Readiness,
    setup::{ListenerSetup, PoolSetup, Setup},
    snapshot::{ListenerEntry, PoolView, Snapshot},
    succession::{Frozen, Owed},
};
use crate::drain::{BelowMinimum, Name, Subject};

/// Why a command was refused, or did not finish.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no {0}; `ebbgate status` lists them")]
    UnknownSubject(Subject),
    #[error("there is no pool {0}; `ebbgate status` lists them")]
    UnknownPool(Name),
    #[error("{address} is not in pool {pool}")]
    NotAMember { pool: Name, address: SocketAddr },
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    BelowMinimum(#[from] BelowMinimum),
    #[error(
        "the change is in force but would not survive a restart, so repeat it once this is mended: {0}"
    )]
    NotRecorded(String),
    #[error("{address} is not {awaited} after {}: {cause}", humantime::format_duration(*.waited))]
    NotReady {
        address: SocketAddr,
        awaited: &'static str,
        waited: Duration,
        cause: String,
    },
    /// The fleet's store is away, or refuses.
    #[error("{0}")]
    Store(String),
    #[error("this process is stopping, or has been replaced; ask again")]
    Gone,
}
