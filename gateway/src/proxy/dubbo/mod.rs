//! The Dubbo proxy.
//!
//! Each consumer link and each provider link is one task. A call read by the first is queued on
//! the second under a new id, and its reply comes back the same way, so that all the frames that
//! arrive in one turn of the event loop leave in one write per link.

mod call;
mod caller;
mod check;
pub mod codec;
mod consumer;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod inbox;
mod line;
mod outbox;
mod provider;
mod routes;
mod tail;

pub use self::check::qos_command;
pub use self::tail::Moved;
pub(super) use self::{
    check::{check_heartbeat, check_ready},
    consumer::{adopt, serve},
    line::Links,
    routes::Routes,
};
