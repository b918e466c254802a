//! What the end-to-end tests and the benchmark need to run the real binary.

mod api;
mod browser;
mod certificate;
mod directory;
pub mod dubbo;
mod etcd;
mod foreign;
mod gateway;
pub mod go;
mod island;
pub mod java;
mod ports;
mod process;
mod rig;
mod skip;
pub mod store;
mod wait;
mod zookeeper;

pub use api::{Api, Response, TOKEN};
pub use browser::Browser;
pub use certificate::Certificate;
pub use gateway::{Gateway, Output, binary, run};
pub use island::Island;
pub use ports::free_address;
pub use process::{Process, Signal, send_signal};
pub use rig::{Rig, config, provider};
pub use skip::{skip, skip_unless_root};
pub use wait::{FOREVER, PATIENCE, eventually, soon};
