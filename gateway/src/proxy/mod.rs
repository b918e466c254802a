//! The data path: single-threaded workers, each with its own links, pools and counts.

mod accept;
mod alarm;
mod client;
mod dial;
pub mod dubbo;
mod http;
mod lanes;
mod listener;
mod meter;
mod parcel;
mod pool;
mod probe;
mod proxy_header;
mod stream;
mod tcp;
pub mod tls;
mod upstream;
mod worker;
mod workers;

pub use self::{
    accept::bind,
    parcel::{Cargo, Consignment, Parcel},
    probe::probe,
    workers::Workers,
};
#[cfg(feature = "fuzz")]
pub(crate) use self::{http::fuzz as fuzz_http, tcp::fuzz as fuzz_tcp};
