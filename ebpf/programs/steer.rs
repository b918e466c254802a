//! Decides where a connect goes, and hides the decision from `getpeername`.

use aya_ebpf::{
    EbpfContext,
    helpers::{bpf_get_current_cgroup_id, bpf_get_prandom_u32},
    macros::cgroup_sock_addr,
    programs::SockAddrContext,
};
use ebbgate_ebpf::{CHUNK_LEN, ChunkKey, Endpoint, Gate};

use crate::{
    PROCEED,
    ledger::{Record, Role, count_steered},
    load,
    maps::{IDENTITY, Slot, TABLES, in_our_namespace},
};

const IPPROTO_TCP: u32 = 6;
const LOOPBACK_V4: u32 = 0x7f00_0001_u32.to_be();

/// A pick fails only if the table changes under it, so a few tries are plenty.
const PICKS: usize = 4;

#[cgroup_sock_addr(connect4)]
fn connect4(context: SockAddrContext) -> i32 {
    let dialled = Endpoint::v4(load!((*context.sock_addr).user_ip4), port(&context));
    if let Some(target) = redirect(&context, &dialled) {
        store_v4(&context, &target);
    }
    PROCEED
}

/// Also runs for IPv4-mapped addresses, which never reach `connect4`.
#[cgroup_sock_addr(connect6)]
fn connect6(context: SockAddrContext) -> i32 {
    let address = context.sock_addr;
    let ip = [
        load!((*address).user_ip6[0]),
        load!((*address).user_ip6[1]),
        load!((*address).user_ip6[2]),
        load!((*address).user_ip6[3]),
    ];
    if let Some(target) = redirect(
        &context,
        &Endpoint {
            ip,
            port: port(&context),
        },
    ) {
        store_v6(&context, &target);
    }
    PROCEED
}

#[cgroup_sock_addr(getpeername4)]
fn getpeername4(context: SockAddrContext) -> i32 {
    if let Some(dialled) = steered_from(&context) {
        store_v4(&context, &dialled);
    }
    PROCEED
}

#[cgroup_sock_addr(getpeername6)]
fn getpeername6(context: SockAddrContext) -> i32 {
    if let Some(dialled) = steered_from(&context) {
        store_v6(&context, &dialled);
    }
    PROCEED
}

/// Counts the connect, and says where it must go instead, if anywhere.
#[inline(always)]
fn redirect(context: &SockAddrContext, dialled: &Endpoint) -> Option<Endpoint> {
    if load!((*context.sock_addr).protocol) != IPPROTO_TCP || !in_our_namespace(context.as_ptr()) {
        return None;
    }
    let socket = load!((*context.sock_addr).__bindgen_anon_1.sk);
    // A socket may connect again after a failure.
    if let Some(earlier) = Record::find(socket) {
        earlier.release();
        earlier.dialled.port = 0;
    }

    let mut meant = *dialled;
    if meant.is_v4() && meant.ip[3] == 0 {
        meant.ip[3] = LOOPBACK_V4;
    }
    let slot = Slot::of(&meant)?;
    // A connect that cannot be counted could arrive after a clean verdict.
    let Some(record) = Record::find_or_create(socket) else {
        return Some(refusal(dialled));
    };

    // SAFETY: the helper takes no arguments.
    if IDENTITY.get(0)?.cgroup == unsafe { bpf_get_current_cgroup_id() } {
        // The gateway's main thread makes its probes, and its workers make its links.
        let role = if context.pid() == context.tgid() {
            Role::Probe
        } else {
            Role::Link
        };
        if role == Role::Link && slot.gate() == Gate::FENCED {
            return Some(refusal(dialled));
        }
        record.hold(slot, role);
        return None;
    }

    if reserve(record, slot) {
        return None;
    }
    for _ in 0..PICKS {
        if let Some(other) = pick(slot.table())
            && reserve(record, other)
        {
            record.dialled = *dialled;
            count_steered();
            return Some(other.endpoint());
        }
    }
    Some(refusal(dialled))
}

/// Takes a place in an open backend's count.
///
/// This counts and then reads the gate; a drain shuts the gate and then reads the count. So
/// either the drain sees this connect, or this connect sees the drain.
#[inline(always)]
fn reserve(record: &mut Record, slot: Slot) -> bool {
    if slot.gate() != Gate::OPEN {
        return false;
    }
    record.hold(slot, Role::Client);
    if slot.gate() != Gate::OPEN {
        record.release();
        return false;
    }
    true
}

#[inline(always)]
fn pick(table: u16) -> Option<Slot> {
    // SAFETY: the helper takes no arguments.
    let (column, draw) = unsafe { (bpf_get_prandom_u32(), bpf_get_prandom_u32() as u16) };
    let first = TABLES.get_ptr(ChunkKey { table, index: 0 })?;
    let column = ((u64::from(column) * load!((*first).len)) >> 32) as usize;
    let chunk = TABLES.get_ptr(ChunkKey {
        table,
        index: (column / CHUNK_LEN) as u16,
    })?;
    let choice = load!((*chunk).choices[column % CHUNK_LEN]);
    Slot::at(choice.pick(table, draw)?.into())
}

/// Nothing can listen on port 0, so a connect to it ends in a real `ECONNREFUSED`. Rejecting the
/// call would give `EPERM`, which clients do not take for a server that is away.
#[inline(always)]
fn refusal(dialled: &Endpoint) -> Endpoint {
    if dialled.is_v4() {
        Endpoint::v4(LOOPBACK_V4, 0)
    } else {
        Endpoint {
            ip: [0, 0, 0, 1_u32.to_be()],
            port: 0,
        }
    }
}

#[inline(always)]
fn steered_from(context: &SockAddrContext) -> Option<Endpoint> {
    let record = Record::find(load!((*context.sock_addr).__bindgen_anon_1.sk))?;
    (record.dialled.port != 0).then_some(record.dialled)
}

#[inline(always)]
fn port(context: &SockAddrContext) -> u32 {
    u16::from_be(load!((*context.sock_addr).user_port) as u16).into()
}

#[inline(always)]
fn store_v4(context: &SockAddrContext, endpoint: &Endpoint) {
    let address = context.sock_addr;
    // SAFETY: these hooks may write the address, a word at a time.
    unsafe {
        (&raw mut (*address).user_ip4).write_volatile(endpoint.ip[3]);
        (&raw mut (*address).user_port).write_volatile((endpoint.port as u16).to_be().into());
    }
}

#[inline(always)]
fn store_v6(context: &SockAddrContext, endpoint: &Endpoint) {
    let address = context.sock_addr;
    // SAFETY: these hooks may write the address, a word at a time.
    unsafe {
        (&raw mut (*address).user_ip6[0]).write_volatile(endpoint.ip[0]);
        (&raw mut (*address).user_ip6[1]).write_volatile(endpoint.ip[1]);
        (&raw mut (*address).user_ip6[2]).write_volatile(endpoint.ip[2]);
        (&raw mut (*address).user_ip6[3]).write_volatile(endpoint.ip[3]);
        (&raw mut (*address).user_port).write_volatile((endpoint.port as u16).to_be().into());
    }
}
