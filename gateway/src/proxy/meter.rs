//! Counts buffered bytes against `limits.buffered`.

use std::{
    cell::Cell,
    rc::Rc,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::worker::Worker;

/// A worker tells the others only of changes this large, so that small calls touch no shared memory.
const STEP: usize = 256 << 10;
/// What any link may hold, however full the others have made the gateway.
const ALWAYS_ALLOWED: usize = 4 << 10;
/// Only links that hold no more than this may use the last eighth of the limit, so that a few
/// greedy ones cannot crowd out the rest.
const MODEST: usize = 64 << 10;

static ALL_WORKERS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static HELD: Cell<usize> = const { Cell::new(0) };
    /// This worker's part of [`ALL_WORKERS`].
    static TOLD: Cell<usize> = const { Cell::new(0) };
}

/// The bytes that one link holds.
pub(super) struct Meter {
    worker: Rc<Worker>,
    bytes: Cell<usize>,
}

impl Meter {
    pub(super) fn new(worker: &Rc<Worker>) -> Self {
        Self {
            worker: worker.clone(),
            bytes: Cell::new(0),
        }
    }

    pub(super) fn get(&self) -> usize {
        self.bytes.get()
    }

    pub(super) fn set(&self, bytes: usize) {
        let held = HELD.get() + bytes - self.bytes.replace(bytes);
        HELD.set(held);
        if held.abs_diff(TOLD.get()) >= STEP {
            ALL_WORKERS.fetch_add(held.wrapping_sub(TOLD.replace(held)), Relaxed);
        }
    }

    /// Whether the gateway can hold this many more bytes for this link.
    pub(super) fn has_room(&self, bytes: usize) -> bool {
        let held = ALL_WORKERS.load(Relaxed) - TOLD.get() + HELD.get();
        let limit = || self.worker.config().limits.buffered.as_u64() as usize;
        match self.get() + bytes {
            ..=ALWAYS_ALLOWED => true,
            own if own <= MODEST => held + bytes <= limit(),
            _ => held + bytes <= limit() - limit() / 8,
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.set(0);
    }
}
