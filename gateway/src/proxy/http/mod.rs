//! The HTTP proxy: HTTP/1.1 and HTTP/2 on both sides, in any pairing.
//!
//! `front` serves a client's link and `back` holds the links to backends. Between them, a `Call`
//! takes one request through its attempts, and is the only owner of a lease. A call runs in the
//! task of its client's link, so it costs no task and no channel of its own.

mod back;
mod body;
mod call;
mod caller;
mod check;
mod failure;
mod front;
mod grpc;
mod head;
mod routes;
mod upload;
mod wire;

#[cfg(feature = "fuzz")]
pub(crate) use self::back::fuzz;
pub(super) use self::{
    back::Links,
    check::{check_grpc, check_path},
    front::serve,
    routes::Routes,
};
