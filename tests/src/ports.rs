//! Loopback ports that no other test can take, even while nothing listens on them.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};
use std::sync::{Mutex, PoisonError};

use socket2::{Domain, Socket, Type};

const BLOCK: u16 = 64;
/// Below the ephemeral range, so that an outgoing connection never borrows the port of a backend
/// that is down, and below the well-known ports of Dubbo.
const BLOCKS: Range<u16> = 10_240 / BLOCK..20_480 / BLOCK;

/// An address on 127.0.0.1 that is this process's until it exits.
pub fn free_address() -> SocketAddr {
    static UNUSED: Mutex<Range<u16>> = Mutex::new(0..0);
    let mut unused = UNUSED.lock().unwrap_or_else(PoisonError::into_inner);
    loop {
        let mut addresses = unused
            .by_ref()
            .map(|port| (Ipv4Addr::LOCALHOST, port).into());
        match addresses.find(|address| can_bind(*address)) {
            Some(address) => return address,
            None => *unused = claim_block(),
        }
    }
}

/// The claim is an abstract socket, which the kernel releases however this process ends.
fn claim_block() -> Range<u16> {
    let mut blocks: Vec<u16> = BLOCKS.collect();
    fastrand::shuffle(&mut blocks);
    for block in blocks {
        let name = net::SocketAddr::from_abstract_name(format!("ebbgate-test-ports-{block}"));
        if let Ok(claim) = name.and_then(|name| UnixDatagram::bind_addr(&name)) {
            std::mem::forget(claim);
            return block * BLOCK..(block + 1) * BLOCK;
        }
    }
    panic!("every block of test ports is taken");
}

fn can_bind(address: SocketAddr) -> bool {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).expect("create a socket");
    socket.set_reuse_address(true).expect("set SO_REUSEADDR");
    socket.bind(&address.into()).is_ok()
}
