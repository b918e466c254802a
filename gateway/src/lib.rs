//! The ebbgate drain gateway.

pub mod demo;
pub mod proxy;
