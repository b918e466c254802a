//! The map layouts that the kernel programs and the gateway share.
//!
//! Each map has one writer. The gateway writes the routes and the steering tables; the programs
//! write the counts and the links.
#![no_std]

#[cfg(not(target_arch = "bpf"))]
mod host;

#[cfg(not(target_arch = "bpf"))]
pub use host::OBJECT;

/// How many addresses (backends and virtual ones) the kernel can know at once.
pub const SLOTS: usize = 32_768;

/// How many [`Choice`]s a [`Chunk`] holds.
pub const CHUNK_LEN: usize = 128;

/// The size of the ring through which the programs name the slots worth another look.
pub const RING_BYTES: usize = 64 * 1024;

/// An IP address and port. IPv4 is held in its IPv4-mapped form, so that both share one key.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Endpoint {
    /// In network byte order.
    pub ip: [u32; 4],
    /// In host byte order.
    pub port: u32,
}

impl Endpoint {
    /// The endpoint of an IPv4 address, given in network byte order.
    pub const fn v4(ip: u32, port: u32) -> Self {
        Self {
            ip: [0, 0, 0xffff_u32.to_be(), ip],
            port,
        }
    }

    /// The key that stands for every local address on `port`.
    pub const fn wildcard(port: u32) -> Self {
        Self { ip: [0; 4], port }
    }

    pub const fn is_v4(&self) -> bool {
        self.ip[0] == 0 && self.ip[1] == 0 && self.ip[2] == 0xffff_u32.to_be()
    }
}

/// A connection, as one of its two sockets sees it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tuple {
    pub local: Endpoint,
    pub remote: Endpoint,
}

impl Tuple {
    /// The same connection, as the other socket sees it.
    pub const fn reversed(&self) -> Self {
        Self {
            local: self.remote,
            remote: self.local,
        }
    }
}

/// What the programs must know of their gateway.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Identity {
    /// The cookie of its network namespace. In any other, an address means something else.
    pub netns: u64,
    /// The id of the cgroup that holds its processes.
    pub cgroup: u64,
}

/// What becomes of a connect to one address.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Route {
    pub endpoint: Endpoint,
    pub gate: Gate,
    /// The steering table that stands in while the gate is shut. 0 names none.
    pub table: u16,
}

/// Whose connects may pass.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gate(u16);

impl Gate {
    /// Everyone's.
    pub const OPEN: Self = Self(0);
    /// The gateway's own. Other clients are steered.
    pub const CLOSED: Self = Self(1);
    /// The gateway's probes. Its other connects are refused, and other clients are steered.
    pub const FENCED: Self = Self(2);
}

/// What the programs have counted for one address.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Live connections and connects under way, each once. Probes are left out.
    pub connections: u32,
    /// Live sockets that are not part of the gateway's own links. They hold a drain.
    pub outside: u32,
    /// Rises for each socket that the programs saw and could not follow.
    pub missed: u32,
}

/// A socket that holds a drain.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Outsider {
    /// When it connected, in nanoseconds of the monotonic clock.
    pub since: u64,
    pub slot: u32,
    /// 1 for the backend's end of a connection, 0 for the client's.
    pub accepted: u32,
}

/// Names one [`Chunk`] of a steering table.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ChunkKey {
    pub table: u16,
    pub index: u16,
}

/// Part of a steering table: an alias table, which makes a weighted choice in constant time.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunk {
    /// The number of choices in the whole table.
    pub len: u64,
    pub choices: [Choice; CHUNK_LEN],
}

/// One column of an alias table, in one word, so that it is read whole.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Choice(u64);

impl Choice {
    /// A column of `table` that picks slot `first` for `share` in 65,536 draws, or else `second`.
    pub const fn new(table: u16, share: u16, first: u16, second: u16) -> Self {
        Self((table as u64) << 48 | (share as u64) << 32 | (first as u64) << 16 | second as u64)
    }

    /// The slot that `draw` picks, unless the column is not of `table`.
    ///
    /// The kernel reuses a replaced chunk's memory at once, so a reader may find another's there.
    pub const fn pick(self, table: u16, draw: u16) -> Option<u16> {
        if (self.0 >> 48) as u16 != table {
            None
        } else if draw < (self.0 >> 32) as u16 {
            Some((self.0 >> 16) as u16)
        } else {
            Some(self.0 as u16)
        }
    }
}
