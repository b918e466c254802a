//! Counts each backend's connections, and names those that hold a drain.

use std::{
    cmp::Reverse,
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::Result;
use ebbgate_ebpf::Tuple;
use procfs::process::{FDTarget, all_processes};
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::time::{ClockId, clock_gettime};

use super::{
    diag::Diag,
    ledger::{Ledger, Slot},
    scan::{Adopted, End},
};
use crate::drain::{Blocker, Holder, Process};

/// How long the search for sockets' processes may take. A verdict waits for it.
const NAMING: Duration = Duration::from_millis(400);

/// What to ask about one backend.
pub(super) struct Question {
    pub(super) address: SocketAddr,
    pub(super) slot: Slot,
    pub(super) adopted: Vec<Adopted>,
    /// Only a closed backend has blockers.
    pub(super) closed: bool,
}

#[derive(Default)]
pub(super) struct Survey {
    pub(super) answers: Vec<Answer>,
    /// The cookies of the adopted sockets that have closed.
    pub(super) gone: FxHashSet<u64>,
}

pub(super) struct Answer {
    pub(super) address: SocketAddr,
    pub(super) connections: u64,
    pub(super) blockers: Vec<Blocker>,
}

/// A socket that holds a drain.
struct Holdout {
    tuple: Tuple,
    accepted: bool,
    age: Duration,
}

impl Holdout {
    fn as_client_sees_it(&self) -> Tuple {
        if self.accepted {
            self.tuple.reversed()
        } else {
            self.tuple
        }
    }
}

impl Survey {
    /// Blocks. It reads `/proc` only if a local process holds a drain.
    pub(super) fn take(ledger: &Ledger, questions: Vec<Question>) -> Result<Self> {
        let mut diag = Diag::open()?;
        let mut survey = Self::default();
        let mut followed = None;
        // The inode of each blocker's socket, and where that blocker is.
        let mut inodes = FxHashMap::default();

        for Question {
            address,
            slot,
            adopted,
            closed,
        } in questions
        {
            let counts = ledger.counts(slot)?;
            let mut connections = counts.connections.into();
            let mut holdouts = Vec::new();
            let mut unnamed = 0;
            if closed && counts.outside > 0 {
                let named = followed
                    .get_or_insert_with(|| followed_by_slot(ledger))
                    .remove(&slot.into());
                holdouts = named.unwrap_or_default();
                let outside = counts.outside.min(ledger.counts(slot)?.outside);
                unnamed = (outside as usize).saturating_sub(holdouts.len());
            }
            for Adopted { socket, end, since } in adopted {
                if diag.refresh(&socket)?.is_none() {
                    survey.gone.insert(socket.cookie);
                    continue;
                }
                connections += u64::from(end != End::Second);
                if closed && end != End::Own {
                    holdouts.push(Holdout {
                        tuple: socket.tuple,
                        accepted: end != End::Client,
                        age: since.elapsed(),
                    });
                }
            }

            // Where both ends are watched, the client's stands for the connection.
            holdouts.sort_by_key(|holdout| (holdout.accepted, Reverse(holdout.age)));
            let mut seen = FxHashSet::default();
            holdouts.retain(|holdout| seen.insert(holdout.as_client_sees_it()));
            let listed = holdouts.len().min(Blocker::MOST - 1);
            let mut blockers = Vec::new();
            for holdout in &holdouts[..listed] {
                let client = diag.connection(holdout.as_client_sees_it())?;
                let socket = if holdout.accepted {
                    diag.connection(holdout.tuple)?
                } else {
                    client
                };
                if let Some(client) = client.filter(|client| client.inode != 0) {
                    inodes.insert(client.inode.into(), (survey.answers.len(), blockers.len()));
                }
                blockers.push(Blocker {
                    peer: Some(holdout.as_client_sees_it().local.into()),
                    age_ms: Some(holdout.age.as_millis() as u64),
                    idle_ms: socket.map(|socket| socket.idle.min(holdout.age).as_millis() as u64),
                    ..Blocker::new(Holder::Kernel, "a connection that bypasses the gateway")
                });
            }
            let others = holdouts.len() - listed + unnamed;
            if others > 0 {
                blockers.push(Blocker::new(
                    Holder::Kernel,
                    format!("connections or connects not listed: {others}"),
                ));
            }
            survey.answers.push(Answer {
                address,
                connections,
                blockers,
            });
        }

        name_processes(inodes, |(answer, blocker), process| {
            survey.answers[answer].blockers[blocker].process = Some(process);
        });
        Ok(survey)
    }
}

fn followed_by_slot(ledger: &Ledger) -> FxHashMap<u32, Vec<Holdout>> {
    let outsiders = ledger.outsiders();
    let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
    let mut slots = FxHashMap::<_, Vec<_>>::default();
    for (tuple, outsider) in outsiders {
        let age = now.saturating_sub(Duration::from_nanos(outsider.since));
        slots.entry(outsider.slot).or_default().push(Holdout {
            tuple,
            accepted: outsider.accepted != 0,
            age,
        });
    }
    slots
}

/// Finds the process that has each socket, among those whose descriptors this one may read.
fn name_processes<T>(mut inodes: FxHashMap<u64, T>, mut found: impl FnMut(T, Process)) {
    if inodes.is_empty() {
        return;
    }
    let began = Instant::now();
    for process in all_processes().into_iter().flatten().flatten() {
        for descriptor in process.fd().into_iter().flatten().flatten() {
            if let FDTarget::Socket(inode) = descriptor.target
                && let Some(place) = inodes.remove(&inode)
                && let Ok(stat) = process.stat()
            {
                // A process chooses its own name, and this one is bound for terminals.
                let name = stat.comm.replace(char::is_control, "?");
                found(
                    place,
                    Process {
                        pid: stat.pid.cast_unsigned(),
                        name,
                    },
                );
            }
            if inodes.is_empty() || began.elapsed() > NAMING {
                return;
            }
        }
    }
}
