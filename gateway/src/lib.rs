//! The ebbgate drain gateway.
//!
//! Imports point one way: `cli` → `lifecycle` → `admin` → `proxy`, `discovery`, `fleet` and
//! `kernel` → `control` → `pool` → `drain`. Discovery and fleets share `store`.

pub mod admin;
mod cause;
pub mod cli;
pub mod config;
pub mod control;
pub mod demo;
pub mod discovery;
pub mod drain;
pub mod fleet;
#[cfg(feature = "fuzz")]
pub mod fuzz;
pub mod kernel;
pub mod lifecycle;
pub mod pool;
pub mod proxy;
pub mod store;
mod sys;
