//! One verdict across many gateways.

mod operator;

pub use self::operator::Operator;
