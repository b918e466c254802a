//! The ebbgate drain gateway.

pub mod proxy;
