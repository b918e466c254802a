//! The memory that an idle client link takes, after it has carried one call.

use anyhow::{Result, anyhow};
use ebbgate::demo::{Call, Client, Protocol, Target as Address};

use crate::bench::Bench;
use crate::machine::private_memory;
use crate::proxy::{Peer, Site};
use crate::report::Target;

const LINKS: usize = 4000;
/// Opened first, so that what a proxy allocates only once is left out.
const FIRST_LINKS: usize = 200;

pub(crate) async fn run(bench: &mut Bench) -> Result<()> {
    let half = Target::Share(0.5, Peer::Envoy);
    for (name, protocol, targets) in [
        (
            "memory/dubbo",
            Protocol::Dubbo,
            &[half, Target::AtMost(4.0)][..],
        ),
        ("memory/tcp", Protocol::Tcp, &[half, Target::AtMost(4.0)]),
        ("memory/http1", Protocol::Http1, &[half]),
        ("memory/http2", Protocol::Http2, &[half]),
    ] {
        if !bench.wants(name) {
            continue;
        }
        let (site, _providers) = Site::start(protocol, 1).await;
        for mut proxy in bench.proxies(&site).await? {
            let pids = proxy.process().family();
            let _first = idle_links(&proxy.target, FIRST_LINKS).await?;
            let before = private_memory(&pids);
            let _links = idle_links(&proxy.target, LINKS).await?;
            let grown = private_memory(&pids).saturating_sub(before);
            let row = bench.row(name, "KiB/link").targets(targets);
            row.add(proxy.peer, [grown as f64 / 1024.0 / LINKS as f64]);
        }
    }
    Ok(())
}

/// Opens links that have each carried one call.
pub(crate) async fn idle_links(target: &Address, count: usize) -> Result<Vec<Client>> {
    let mut links = Vec::new();
    for _ in 0..count {
        let mut client = Client::connect_to(target).await?;
        client
            .call(Call::quick())
            .await
            .map_err(|cause| anyhow!(cause))?;
        links.push(client);
    }
    Ok(links)
}
