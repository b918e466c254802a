//! The gateway between real Apache Dubbo consumers and providers. No consumer retries.

mod calls;
mod drain;
mod lifecycle;
mod notices;
mod qos;
mod triple;

use std::net::SocketAddr;

use ebbgate::demo::{Protocol, Provider};
use ebbgate_tests::java::{Java, Server};
use ebbgate_tests::{Gateway, Rig, free_address};

const SERIALIZATIONS: [(&str, u8); 2] = [("hessian2", 2), ("fastjson2", 23)];

/// Providers that start side by side, and are ready.
async fn providers<const N: usize>(java: &Java) -> [Server; N] {
    let mut providers = std::array::from_fn(|_| java.provider(free_address()));
    for provider in &mut providers {
        provider.ready().await;
    }
    providers
}

/// A gateway whose pool has these providers, and its listener's address.
async fn front(protocol: Protocol, providers: &[Server], settings: &str) -> (Gateway, SocketAddr) {
    let backends: Vec<_> = providers.iter().map(|provider| provider.address).collect();
    let rig = Rig::around(protocol, Vec::new(), &backends, settings).await;
    (rig.gateway, rig.address)
}

/// The settings of one more listener for the pool `back`.
fn listener(name: &str, address: SocketAddr) -> String {
    format!("listener.{name} = {{ listen = '{address}', protocol = 'dubbo', pool = 'back' }}\n")
}

/// The ids of the calls that a sample provider ran.
fn ran(provider: &Provider) -> impl Iterator<Item = u64> + use<> {
    provider.runs().into_iter().map(|run| run.id)
}
