//! The fixed part of a frame.

use std::fmt;

pub const HEADER_LEN: usize = 16;
/// The longest body that Dubbo accepts by default.
pub const MAX_PAYLOAD: usize = 8 << 20;

const MAGIC: [u8; 2] = [0xda, 0xbb];
pub(super) const REQUEST: u8 = 0x80;
pub(super) const TWO_WAY: u8 = 0x40;
pub(super) const EVENT: u8 = 0x20;
const SERIALIZATION: u8 = 0x1f;

/// What precedes every body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub flags: u8,
    /// One of [`status`] in a reply; 0 in a request.
    pub status: u8,
    /// Chosen by the sender of a request, and repeated in its reply.
    pub id: u64,
    /// The length of the body.
    pub len: u32,
}

impl Header {
    /// Reads a header. The caller judges `len`, so that it can still answer an oversized call.
    pub fn parse(bytes: &[u8; HEADER_LEN]) -> Result<Self, BadMagic> {
        let [m0, m1, flags, status, id @ .., l0, l1, l2, l3] = *bytes;
        if [m0, m1] != MAGIC {
            return Err(BadMagic([m0, m1]));
        }
        Ok(Self {
            flags,
            status,
            id: u64::from_be_bytes(id),
            len: u32::from_be_bytes([l0, l1, l2, l3]),
        })
    }

    pub fn to_bytes(self) -> [u8; HEADER_LEN] {
        let mut bytes = [0; HEADER_LEN];
        bytes[..2].copy_from_slice(&MAGIC);
        bytes[2] = self.flags;
        bytes[3] = self.status;
        bytes[4..12].copy_from_slice(&self.id.to_be_bytes());
        bytes[12..].copy_from_slice(&self.len.to_be_bytes());
        bytes
    }

    pub fn is_request(self) -> bool {
        self.flags & REQUEST != 0
    }

    /// Whether a request expects a reply. A one-way call gets none, even if it fails.
    pub fn is_two_way(self) -> bool {
        self.flags & TWO_WAY != 0
    }

    pub fn is_event(self) -> bool {
        self.flags & EVENT != 0
    }

    pub fn serialization(self) -> Serialization {
        Serialization(self.flags & SERIALIZATION)
    }
}

/// The peer does not speak Dubbo, or the stream has lost its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("not a Dubbo frame: it starts with {0:02x?}, not [da, bb]")]
pub struct BadMagic([u8; 2]);

/// How a body is encoded: the low five bits of the flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Serialization(pub u8);

impl Serialization {
    pub const HESSIAN2: Self = Self(2);
    pub const FASTJSON2: Self = Self(23);
}

impl Default for Serialization {
    fn default() -> Self {
        Self::HESSIAN2
    }
}

impl fmt::Display for Serialization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::HESSIAN2 => f.write_str("hessian2"),
            Self::FASTJSON2 => f.write_str("fastjson2"),
            Self(id) => write!(f, "serialization {id}"),
        }
    }
}

/// The statuses that a provider sends, named as in Dubbo's `Response`.
pub mod status {
    /// The call ran. The body holds its value or the exception that it threw.
    pub const OK: u8 = 20;
    pub const SERIALIZATION_ERROR: u8 = 25;
    pub const SERVER_TIMEOUT: u8 = 31;
    pub const BAD_REQUEST: u8 = 40;
    pub const BAD_RESPONSE: u8 = 50;
    pub const SERVICE_ERROR: u8 = 70;
    pub const SERVER_ERROR: u8 = 80;
    pub const THREADPOOL_EXHAUSTED: u8 = 100;
}
