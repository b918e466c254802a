//! Peers in other languages. The Java and Go programs take the same commands and keep the same
//! journals, so one [`Server`] and one [`Caller`] drive both.

mod build;
mod caller;
mod journal;
mod program;
mod server;

pub(crate) use build::build_once;
pub use caller::{Answer, Caller, Job, Plan, Report, Shape};
pub(crate) use program::Program;
pub use server::Server;
