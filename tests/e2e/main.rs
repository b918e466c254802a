//! End-to-end tests of the real binary.

mod backend_drain;
mod demo;
mod discovery;
mod dubbo_faults;
mod dubbo_proxy;
mod fleet;
mod http;
mod intent;
mod java;
mod kernel;
mod notices;
mod overload;
mod pools;
mod qos;
mod registry;
mod registry_java;
mod reload;
mod samples;
mod soak;
mod stop;
mod tcp_proxy;
mod upgrade;
