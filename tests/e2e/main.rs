//! End-to-end tests of the real binary.

mod kernel;
mod qos;
mod reload;
mod samples;
mod stop;
mod upgrade;
