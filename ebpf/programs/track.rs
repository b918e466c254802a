//! Follows each counted socket to its end, and counts those that a watched backend accepts.

use aya_ebpf::{
    EbpfContext,
    bindings::{
        BPF_SOCK_OPS_PASSIVE_ESTABLISHED_CB, BPF_SOCK_OPS_STATE_CB, BPF_SOCK_OPS_STATE_CB_FLAG,
        BPF_SOCK_OPS_TCP_CONNECT_CB, BPF_TCP_CLOSE, bpf_sock,
    },
    macros::{cgroup_sock, sock_ops},
    programs::{SockContext, SockOpsContext},
};
use ebbgate_ebpf::{Endpoint, Tuple};

use crate::{
    PROCEED,
    ledger::{Record, Role, miss},
    load,
    maps::{OUTSIDERS, OWN, Slot, in_our_namespace},
};

const AF_INET: u32 = 2;

#[sock_ops]
fn track(context: SockOpsContext) -> u32 {
    match context.op() {
        BPF_SOCK_OPS_TCP_CONNECT_CB => connecting(&context),
        BPF_SOCK_OPS_PASSIVE_ESTABLISHED_CB => accepted(&context),
        // Not before CLOSE: a half-closed socket still carries replies.
        BPF_SOCK_OPS_STATE_CB if context.arg(1) == BPF_TCP_CLOSE => release(socket(&context)),
        _ => {}
    }
    PROCEED as u32
}

/// A connect that fails before its SYN is built, for want of a route or a port, never reaches
/// `track`.
#[cgroup_sock(sock_release)]
fn sock_release(context: SockContext) -> i32 {
    if load!((*context.sock).state) == BPF_TCP_CLOSE {
        release(context.sock);
    }
    PROCEED
}

#[inline(always)]
fn connecting(context: &SockOpsContext) {
    let tuple = tuple(context);
    if let Some(record) = Record::find(socket(context))
        && record.is_held()
    {
        follow(context, record, &tuple);
    } else if let Some(slot) = Slot::of(&tuple.remote)
        && in_our_namespace(context.as_ptr())
    {
        // The address became a backend's after the connect hook had let it by.
        miss(slot);
    }
}

#[inline(always)]
fn accepted(context: &SockOpsContext) {
    let tuple = tuple(context);
    let Some(slot) =
        Slot::of(&tuple.local).or_else(|| Slot::of(&Endpoint::wildcard(tuple.local.port)))
    else {
        return;
    };
    let client = tuple.reversed();
    if !in_our_namespace(context.as_ptr()) || OWN.get_ptr(client).is_some() {
        return;
    }
    let Some(record) = Record::find_or_create(socket(context)) else {
        return miss(slot);
    };
    let watched = OUTSIDERS.get_ptr(client).is_some();
    record.hold(
        slot,
        if watched {
            Role::SecondEnd
        } else {
            Role::Accepted
        },
    );
    follow(context, record, &tuple);
}

#[inline(always)]
fn follow(context: &SockOpsContext, record: &mut Record, tuple: &Tuple) {
    // The setter replaces all flags, other programs' too. It fails only for a socket that is not
    // yet whole, which these callbacks never see.
    let _ = context.set_cb_flags((context.cb_flags() | BPF_SOCK_OPS_STATE_CB_FLAG).cast_signed());
    record.name(tuple);
}

#[inline(always)]
fn release(socket: *mut bpf_sock) {
    if let Some(record) = Record::find(socket) {
        record.release();
    }
}

#[inline(always)]
fn socket(context: &SockOpsContext) -> *mut bpf_sock {
    load!((*context.ops).__bindgen_anon_2.sk)
}

#[inline(always)]
fn tuple(context: &SockOpsContext) -> Tuple {
    let ops = context.ops;
    let local_port = load!((*ops).local_port);
    let remote_port = u32::from_be(load!((*ops).remote_port));
    let v4 = Tuple {
        local: Endpoint::v4(load!((*ops).local_ip4), local_port),
        remote: Endpoint::v4(load!((*ops).remote_ip4), remote_port),
    };
    let local = [
        load!((*ops).local_ip6[0]),
        load!((*ops).local_ip6[1]),
        load!((*ops).local_ip6[2]),
        load!((*ops).local_ip6[3]),
    ];
    let remote = [
        load!((*ops).remote_ip6[0]),
        load!((*ops).remote_ip6[1]),
        load!((*ops).remote_ip6[2]),
        load!((*ops).remote_ip6[3]),
    ];
    let v6 = Tuple {
        local: Endpoint {
            ip: local,
            port: local_port,
        },
        remote: Endpoint {
            ip: remote,
            port: remote_port,
        },
    };
    // While a mapped connect is under way, only the IPv4 fields are sure to be filled in.
    if context.family() == AF_INET || v6.remote.is_v4() {
        v4
    } else {
        v6
    }
}
