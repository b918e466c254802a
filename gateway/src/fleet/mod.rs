//! One verdict across many gateways.
//!
//! The store holds, under the fleet's prefix:
//!
//! - `orders/all`: every standing drain and join, changed only by compare-and-swap;
//! - `members/NAME`: a member's latest verdicts. It stays until the member leaves or is forgotten;
//! - `present/NAME`: lasts as long as the member's session.
//!
//! A member registers and then reads the orders. Whoever asks for a drain writes the order and
//! then reads the members. So either the asker waits for a newcomer, or the newcomer has the order
//! before it serves.

mod attendance;
mod obedience;
mod operator;
mod orders;
mod poll;
mod seat;

pub use self::{
    operator::{Operator, PendingVerdict},
    seat::{Roll, RollEntry},
};
