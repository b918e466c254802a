//! The maps, and lookups that stay right while the gateway rewrites them.

use core::ffi::c_void;

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    btf_maps::{Array, HashMap, RingBuf, SkStorage},
    helpers::bpf_get_netns_cookie,
    macros::btf_map,
};
use ebbgate_ebpf::{
    Chunk, ChunkKey, Counts, Endpoint, Gate, Identity, Outsider, RING_BYTES, Route, SLOTS, Tuple,
};

use crate::{ledger::Record, load};

const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;
const SIZED_AT_LOAD: usize = 1;

#[btf_map]
pub(crate) static IDENTITY: Array<Identity, 1> = Array::new();

/// The index of each address in `ROUTES` and `COUNTS`. A slot may also have a wildcard key.
#[btf_map]
static ADDRESSES: HashMap<Endpoint, u32, { 2 * SLOTS }, ON_DEMAND> = HashMap::new();

#[btf_map]
static ROUTES: Array<Route, SLOTS> = Array::new();

#[btf_map]
pub(crate) static TABLES: HashMap<ChunkKey, Chunk, { 2 * SLOTS }, ON_DEMAND> = HashMap::new();

#[btf_map]
pub(crate) static COUNTS: Array<Counts, SLOTS> = Array::new();

/// How many connects were steered.
#[btf_map]
pub(crate) static STEERED: Array<u32, 1> = Array::new();

/// What each socket added to the counts. It lives in the socket, so it cannot fill up.
#[btf_map]
pub(crate) static RECORDS: SkStorage<Record> = SkStorage::new();

/// The gateway's links and their slots. A watched backend's end of one is no outsider.
#[btf_map]
pub(crate) static OWN: HashMap<Tuple, u32, SIZED_AT_LOAD, ON_DEMAND> = HashMap::new();

/// Names what `Counts::outside` counts. When it is full, names are lost and counts are not.
#[btf_map]
pub(crate) static OUTSIDERS: HashMap<Tuple, Outsider, SIZED_AT_LOAD, ON_DEMAND> = HashMap::new();

/// Closed slots whose counts are worth reading again.
#[btf_map]
pub(crate) static CHANGES: RingBuf<u32, RING_BYTES> = RingBuf::new();

/// Whether the context's socket is in the gateway's network namespace.
#[inline(always)]
pub(crate) fn in_our_namespace(context: *mut c_void) -> bool {
    // SAFETY: `context` is the running program's own.
    let netns = unsafe { bpf_get_netns_cookie(context) };
    IDENTITY
        .get(0)
        .is_some_and(|gateway| gateway.netns == netns)
}

/// An address that the gateway has told the kernel of.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub(crate) index: u32,
    route: *const Route,
}

impl Slot {
    #[inline(always)]
    pub(crate) fn of(endpoint: &Endpoint) -> Option<Self> {
        let index = ADDRESSES.get_ptr(endpoint)?;
        // A deleted entry's memory is reused at once, so check whose index was read.
        Self::at(load!(*index)).filter(|slot| {
            let found = slot.endpoint();
            found.port == endpoint.port
                && (same_ip(&found.ip, &endpoint.ip) || same_ip(&[0; 4], &endpoint.ip))
        })
    }

    #[inline(always)]
    pub(crate) fn at(index: u32) -> Option<Self> {
        ROUTES.get_ptr(index).map(|route| Self { index, route })
    }

    #[inline(always)]
    pub(crate) fn endpoint(self) -> Endpoint {
        load!((*self.route).endpoint)
    }

    /// Reads the gate afresh at each call.
    #[inline(always)]
    pub(crate) fn gate(self) -> Gate {
        load!((*self.route).gate)
    }

    #[inline(always)]
    pub(crate) fn table(self) -> u16 {
        load!((*self.route).table)
    }
}

/// `==` on arrays would compare a byte at a time.
#[inline(always)]
fn same_ip(a: &[u32; 4], b: &[u32; 4]) -> bool {
    (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]) == 0
}
