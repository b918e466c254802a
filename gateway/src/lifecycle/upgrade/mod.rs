//! Replaces the process without closing a connection.
//!
//! The running process starts the new binary with one end of a socket pair as its standard input:
//!
//! ```text
//! old → new   Offer, then a Socket for each listening socket
//! new → old   Ready: it has read the configuration and loaded its kernel programs
//! old → new   an Elder for each still older process, then Intent
//! new → old   Commit: it is serving
//! ```
//!
//! Until `Commit`, any failure leaves the old process serving. After it, the old process is an
//! *elder*: it sends its live links over the same channel, obeys the current process's drains and
//! reports to it, and exits with its last link.

mod channel;
mod elder;
mod elders;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod message;
mod predecessor;
mod successor;

pub(super) use self::{elder::retire, elders::Elders, predecessor::Predecessor};

/// Set for a process whose standard input is the channel to its predecessor.
const MARKER: &str = "EBBGATE_UPGRADE";
