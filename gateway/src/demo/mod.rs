//! Sample providers and clients for every protocol, used by `ebbgate demo`, the tests and the
//! benchmark.
//!
//! Every [`Call`] carries an id and clients never retry. Each [`Provider`] witnesses the ids that
//! it ran, so an [`Audit`] finds calls that were lost as well as calls that ran twice.

mod audit;
mod call;
mod client;
mod figures;
mod load;
mod provider;
mod wire;
mod witness;

pub use audit::Audit;
pub use call::{Call, Protocol, Reply};
pub use client::{Client, Notices, Outcome, Target};
pub use figures::{millis, percentile};
pub use load::{Answer, Failure, Load, Report, RunningLoad};
pub use provider::{Provider, serve_until_terminated};
pub use wire::split_frame;
pub use witness::{Run, Seen};
