//! The counts. A socket's record says what it added, so that exactly that is taken away, once.

use core::{
    intrinsics::{AtomicOrdering, atomic_xadd},
    ptr,
};

use aya_ebpf::{
    bindings::{BPF_SK_STORAGE_GET_F_CREATE, bpf_sock},
    helpers::{bpf_ktime_get_ns, bpf_sk_storage_get},
};
use ebbgate_ebpf::{Endpoint, Gate, Outsider, Tuple};

use crate::maps::{CHANGES, COUNTS, OUTSIDERS, OWN, RECORDS, STEERED, Slot};

/// What a socket is to its backend.
#[repr(u32)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// Nothing, or nothing any longer. A new record starts so.
    Released = 0,
    /// The gateway's health check.
    Probe,
    /// The gateway's link.
    Link,
    /// A watched client's end.
    Client,
    /// The backend's end, for a client that is not watched.
    Accepted,
    /// The backend's end, for a watched client: the connection is counted already.
    SecondEnd,
}

impl Role {
    #[inline(always)]
    fn is_own(self) -> bool {
        matches!(self, Self::Probe | Self::Link)
    }
}

#[repr(C)]
pub(crate) struct Record {
    role: Role,
    slot: u32,
    /// Its port is 0 until the socket has addresses.
    tuple: Tuple,
    /// The address that the client asked for. Its port is 0 unless the connect was steered.
    pub(crate) dialled: Endpoint,
}

impl Record {
    #[inline(always)]
    pub(crate) fn find<'a>(socket: *mut bpf_sock) -> Option<&'a mut Self> {
        Self::get(socket, 0)
    }

    /// Fails only when the kernel is out of memory.
    #[inline(always)]
    pub(crate) fn find_or_create<'a>(socket: *mut bpf_sock) -> Option<&'a mut Self> {
        Self::get(socket, BPF_SK_STORAGE_GET_F_CREATE)
    }

    #[inline(always)]
    fn get<'a>(socket: *mut bpf_sock, flags: u32) -> Option<&'a mut Self> {
        if socket.is_null() {
            return None;
        }
        let map = ptr::from_ref(&RECORDS).cast_mut().cast();
        // SAFETY: the map holds records, zeroes make a valid one, and the hooks that change a
        // socket's record never run at the same time.
        unsafe {
            bpf_sk_storage_get(map, socket.cast(), ptr::null_mut(), flags.into())
                .cast::<Self>()
                .as_mut()
        }
    }

    #[inline(always)]
    pub(crate) fn is_held(&self) -> bool {
        self.role != Role::Released
    }

    /// Counts the socket. This is a full barrier: a gate read after it was read after the count.
    #[inline(always)]
    pub(crate) fn hold(&mut self, slot: Slot, role: Role) {
        self.role = role;
        self.slot = slot.index;
        count(slot.index, role, 1);
    }

    /// Lists the socket under its addresses.
    #[inline(always)]
    pub(crate) fn name(&mut self, tuple: &Tuple) {
        self.tuple = *tuple;
        // A failure here errs towards more blockers, or blockers without names: never fewer.
        let _ = if self.role.is_own() {
            OWN.insert(tuple, self.slot, 0)
        } else {
            let outsider = Outsider {
                // SAFETY: the helper takes no arguments.
                since: unsafe { bpf_ktime_get_ns() },
                slot: self.slot,
                accepted: (self.role != Role::Client).into(),
            };
            OUTSIDERS.insert(tuple, outsider, 0)
        };
    }

    /// Undoes `hold` and `name`, if they are not undone yet.
    #[inline(always)]
    pub(crate) fn release(&mut self) {
        if !self.is_held() {
            return;
        }
        if self.tuple.local.port != 0 {
            let tuple = &self.tuple;
            let _ = if self.role.is_own() {
                OWN.remove(tuple)
            } else {
                OUTSIDERS.remove(tuple)
            };
            self.tuple.local.port = 0;
        }
        count(self.slot, self.role, -1);
        self.role = Role::Released;
    }
}

/// Asks the gateway to look for a socket that the programs cannot follow.
#[inline(always)]
pub(crate) fn miss(slot: Slot) {
    if let Some(counts) = COUNTS.get_ptr_mut(slot.index) {
        // SAFETY: a field of a map's value.
        unsafe { add(&raw mut (*counts).missed, 1) };
        wake(slot.index);
    }
}

#[inline(always)]
pub(crate) fn count_steered() {
    if let Some(steered) = STEERED.get_ptr_mut(0) {
        // SAFETY: a map's value.
        unsafe { add(steered, 1) };
    }
}

#[inline(always)]
fn count(slot: u32, role: Role, change: i32) {
    let Some(counts) = COUNTS.get_ptr_mut(slot) else {
        return;
    };
    if !matches!(role, Role::Probe | Role::SecondEnd) {
        // SAFETY: a field of a map's value.
        unsafe { add(&raw mut (*counts).connections, change) };
    }
    if !role.is_own() {
        // SAFETY: a field of a map's value.
        let before = unsafe { add(&raw mut (*counts).outside, change) };
        if before == 0 || before.wrapping_add_signed(change) == 0 {
            wake(slot);
        }
    }
}

#[inline(always)]
fn wake(slot: u32) {
    if Slot::at(slot).is_some_and(|slot| slot.gate() != Gate::OPEN) {
        // The gateway notices a full ring, and then reads every count.
        let _ = CHANGES.output(slot, 0);
    }
}

/// Adds atomically, and returns the value before.
///
/// # Safety
///
/// `counter` must point into a map.
#[inline(always)]
unsafe fn add(counter: *mut u32, change: i32) -> u32 {
    // SAFETY: a map's values are aligned, and outlive the program.
    unsafe { atomic_xadd::<_, _, { AtomicOrdering::SeqCst }>(counter, change.cast_unsigned()) }
}
