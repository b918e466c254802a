//! What only the gateway's side needs.

use core::net::{Ipv6Addr, SocketAddr};

use crate::{Chunk, ChunkKey, Counts, Endpoint, Identity, Outsider, Route, Tuple};

/// The compiled programs. `cargo xtask build-ebpf` rebuilds them.
pub static OBJECT: &[u8] = aya::include_bytes_aligned!("../programs.o");

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        let ip = match address {
            SocketAddr::V4(address) => address.ip().to_ipv6_mapped(),
            SocketAddr::V6(address) => *address.ip(),
        };
        Self {
            ip: [96, 64, 32, 0].map(|shift| ((ip.to_bits() >> shift) as u32).to_be()),
            port: address.port().into(),
        }
    }
}

impl From<Endpoint> for SocketAddr {
    fn from(Endpoint { ip, port }: Endpoint) -> Self {
        let bits = ip
            .iter()
            .fold(0, |bits, &word| bits << 32 | u128::from(u32::from_be(word)));
        Self::new(Ipv6Addr::from_bits(bits).to_canonical(), port as u16)
    }
}

macro_rules! plain_data {
    ($($layout:ty),*) => {$(
        #[expect(unsafe_code)]
        // SAFETY: `repr(C)`, made only of integers, with no padding.
        unsafe impl aya::Pod for $layout {}
    )*};
}

plain_data!(
    Chunk, ChunkKey, Counts, Endpoint, Identity, Outsider, Route, Tuple
);
