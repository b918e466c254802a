//! A provider's own record of what reached it, which outlives a kill.

use std::io::{self, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use serde::{Deserialize, Serialize};

/// What a provider has seen so far, over all its restarts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Seen {
    /// Calls begun.
    pub calls: usize,
    /// Calls running now.
    pub running: usize,
    /// Connections accepted, health probes included.
    pub accepted: usize,
    /// Connections open now, health probes included.
    pub connections: usize,
    /// Connections open now that have carried a call.
    pub links: usize,
    /// Taken just before the reply is written.
    pub last_reply: Option<Instant>,
    /// The last close of a connection that had carried a call.
    pub last_close: Option<Instant>,
}

/// One execution of a call.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub id: u64,
    pub at: Instant,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Event {
    Listening,
    Accepted,
    FirstCall,
    Ran(u64),
    Replied,
    Ended,
    Closed { carried_calls: bool },
    Died,
}

/// Where a provider's events go.
pub(super) enum Witness {
    Record(Mutex<Record>),
    /// One JSON line each, written before the provider acts, for a parent process to record.
    Stdout,
    Nobody,
}

impl Witness {
    pub(super) fn note(&self, event: Event) {
        match self {
            Self::Record(record) => lock(record).apply(event),
            Self::Stdout => {
                // Fails only once the parent is gone, and then this process ends too.
                let _ = writeln!(io::stdout(), "{}", serde_json::json!(event));
            }
            Self::Nobody => {}
        }
    }

    pub(super) fn read<T: Default>(&self, read: impl FnOnce(&Record) -> T) -> T {
        match self {
            Self::Record(record) => read(&lock(record)),
            Self::Stdout | Self::Nobody => T::default(),
        }
    }
}

#[derive(Default)]
pub(super) struct Record {
    pub(super) seen: Seen,
    pub(super) runs: Vec<Run>,
}

impl Record {
    fn apply(&mut self, event: Event) {
        let seen = &mut self.seen;
        match event {
            Event::Listening => {}
            Event::Accepted => {
                seen.accepted += 1;
                seen.connections += 1;
            }
            Event::FirstCall => seen.links += 1,
            Event::Ran(id) => {
                let at = Instant::now();
                seen.calls += 1;
                seen.running += 1;
                self.runs.push(Run { id, at });
            }
            Event::Replied => seen.last_reply = Some(Instant::now()),
            Event::Ended => seen.running -= 1,
            Event::Closed { carried_calls } => {
                seen.connections -= 1;
                if carried_calls {
                    seen.links -= 1;
                    seen.last_close = Some(Instant::now());
                }
            }
            Event::Died => (seen.running, seen.connections, seen.links) = (0, 0, 0),
        }
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
