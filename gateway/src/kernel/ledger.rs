//! Reads what the programs have counted.

use anyhow::Result;
use aya::maps::{Array, HashMap, MapData, MapError};
use ebbgate_ebpf::{Counts, Outsider, Tuple};
use rustc_hash::FxHashMap;

use super::programs::Programs;

/// An address's index in the kernel's tables.
pub(super) type Slot = u16;

/// The maps that only the programs write.
pub(super) struct Ledger {
    counts: Array<MapData, Counts>,
    steered: Array<MapData, u32>,
    own: HashMap<MapData, Tuple, u32>,
    outsiders: HashMap<MapData, Tuple, Outsider>,
}

impl Ledger {
    pub(super) fn new(programs: &mut Programs) -> Result<Self> {
        Ok(Self {
            counts: programs.take_map("COUNTS")?,
            steered: programs.take_map("STEERED")?,
            own: programs.take_map("OWN")?,
            outsiders: programs.take_map("OUTSIDERS")?,
        })
    }

    pub(super) fn counts(&self, slot: Slot) -> Result<Counts, MapError> {
        self.counts.get(&slot.into(), 0)
    }

    /// How many connects have been steered. It wraps.
    pub(super) fn steered(&self) -> Result<u32, MapError> {
        self.steered.get(&0, 0)
    }

    /// The sockets that hold drains, as far as the kernel had room to name them.
    pub(super) fn outsiders(&self) -> FxHashMap<Tuple, Outsider> {
        // The kernel starts the walk again whenever the current key is deleted, so bound it.
        const STEPS: usize = 200_000;
        self.outsiders.iter().take(STEPS).flatten().collect()
    }

    /// Whether the programs count this socket for `slot`, and will see it close.
    pub(super) fn follows(&self, tuple: &Tuple, slot: Slot) -> bool {
        let outsider = || self.outsiders.get(tuple, 0).map(|outsider| outsider.slot);
        self.own
            .get(tuple, 0)
            .or_else(|_| outsider())
            .is_ok_and(|found| found == u32::from(slot))
    }
}
