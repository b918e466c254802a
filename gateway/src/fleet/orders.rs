//! The fleet's intent, as one document. No I/O.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

use crate::{
    control::Snapshot,
    drain::{BelowMinimum, Name, Reason, Until},
};

pub(super) const LIFTED_BY_RESUME: &[Reason] = &[Reason::Operator, Reason::Fleet, Reason::ReadOnly];
/// How many resumes, and how many leaves from each pool, are kept for members that were away.
const RESUMES_KEPT: usize = 64;
const LEAVES_KEPT: usize = 256;

/// Names one version of the orders. It only grows, even if the store loses its data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Serial(u64);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Orders {
    pub(super) serial: Serial,
    pub(super) drains: BTreeMap<SocketAddr, Drain>,
    pub(super) resumes: BTreeMap<SocketAddr, Serial>,
    pub(super) places: BTreeMap<Name, BTreeMap<SocketAddr, Place>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Drain {
    pub(super) serial: Serial,
    pub(super) until: Until,
    pub(super) timeout_ms: u64,
    pub(super) force: bool,
    /// Who asked, and through which member.
    pub(super) by: String,
    pub(super) through: String,
}

impl Drain {
    pub(super) fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_ms).min(Duration::from_hours(24 * 365))
    }
}

/// A backend's place in a pool.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Place {
    pub(super) serial: Serial,
    /// `None` once it has left.
    pub(super) weight: Option<u32>,
}

/// Orders that have run their course, as one member sees it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Spent {
    pub(super) drains: BTreeMap<SocketAddr, Serial>,
    pub(super) places: BTreeMap<(Name, SocketAddr), Serial>,
}

impl Orders {
    /// The fleet drains that a gateway remembers, for a store that has lost them.
    pub(super) fn remembered(snapshot: &Snapshot) -> Self {
        let drains = snapshot.backends.iter().filter_map(|(address, view)| {
            let (_, term) = view.reasons.iter().find(|(it, _)| *it == Reason::Fleet)?;
            let drain = Drain {
                until: term.until,
                timeout_ms: snapshot.config.drain.timeout.as_millis() as u64,
                force: true,
                ..Drain::default()
            };
            Some((*address, drain))
        });
        Self {
            drains: drains.collect(),
            ..Self::default()
        }
    }

    pub(super) fn next_serial(&self) -> Serial {
        let now = SystemTime::now().duration_since(UNIX_EPOCH);
        let now = now.unwrap_or_default().as_millis() as u64;
        Serial(now.max(self.serial.0.saturating_add(1)))
    }

    /// Checks `min_active` against every drain in the fleet, and not only those obeyed so far.
    pub(super) fn drain(
        &mut self,
        addresses: &[SocketAddr],
        drain: &Drain,
        snapshot: &Snapshot,
    ) -> Result<(), BelowMinimum> {
        for (name, pool) in snapshot.pools.iter().filter(|_| !drain.force) {
            let available = snapshot.serving(pool).map(|(member, _)| member.address);
            let available = available.filter(|address| {
                let view = snapshot.backends.get(address);
                view.is_some_and(|view| view.reasons.is_empty())
                    && !self.drains.contains_key(address)
            });
            let (lost, left): (Vec<_>, Vec<_>) = available.partition(|it| addresses.contains(it));
            let (left, min_active) = (left.len(), pool.setup.config.min_active);
            if !lost.is_empty() && left < min_active {
                let pool = name.clone();
                return Err(BelowMinimum {
                    pool,
                    left,
                    min_active,
                });
            }
        }
        for address in addresses {
            // A drain that only a resume may end is never weakened by a later one.
            let until = match self.drains.get(address) {
                Some(earlier) if earlier.until == Until::Resume => Until::Resume,
                _ => drain.until,
            };
            let drain = Drain {
                until,
                ..drain.clone()
            };
            self.drains.insert(*address, drain);
        }
        Ok(())
    }

    pub(super) fn resume(&mut self, address: SocketAddr, serial: Serial) {
        self.drains.remove(&address);
        self.resumes.insert(address, serial);
        keep_newest(&mut self.resumes, RESUMES_KEPT, |serial| Some(*serial));
    }

    pub(super) fn join(&mut self, pool: &Name, address: SocketAddr, weight: u32, serial: Serial) {
        let weight = Some(weight);
        let places = self.places.entry(pool.clone()).or_default();
        let earlier = places.insert(address, Place { serial, weight });
        // A member that never saw it leave is still waiting for it to be gone.
        let had_left = earlier.is_some_and(|place| place.weight.is_none());
        if had_left && !self.drains.contains_key(&address) {
            self.resume(address, serial);
        }
    }

    pub(super) fn leave(&mut self, pool: &Name, address: SocketAddr, serial: Serial) {
        let weight = None;
        let places = self.places.entry(pool.clone()).or_default();
        places.insert(address, Place { serial, weight });
        let left_at = |place: &Place| place.weight.is_none().then_some(place.serial);
        keep_newest(places, LEAVES_KEPT, left_at);
    }

    pub(super) fn discard(&mut self, spent: &Spent) {
        self.drains
            .retain(|address, drain| spent.drains.get(address) != Some(&drain.serial));
        self.places.retain(|pool, places| {
            places.retain(|address, place| {
                spent.places.get(&(pool.clone(), *address)) != Some(&place.serial)
            });
            !places.is_empty()
        });
    }
}

/// Drops the oldest of the entries that have an age, past `most`.
fn keep_newest<T>(
    entries: &mut BTreeMap<SocketAddr, T>,
    most: usize,
    age: impl Fn(&T) -> Option<Serial>,
) {
    let mut serials: Vec<_> = entries.values().filter_map(&age).collect();
    serials.sort_unstable_by(|a, b| b.cmp(a));
    if let Some(oldest_kept) = serials.get(most - 1) {
        entries.retain(|_, entry| age(entry).is_none_or(|serial| serial >= *oldest_kept));
    }
}
