//! The Dubbo protocol.

pub mod codec;
