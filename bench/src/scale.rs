//! Whether cost grows faster than the number of links: the same rate of calls over few and many.

use std::time::Duration;

use anyhow::Result;
use ebbgate::demo::{Load, Protocol};

use crate::bench::Bench;
use crate::cost::Turn;
use crate::machine::private_memory;
use crate::proxy::{Peer, Site};

const CALLS_PER_SECOND: u32 = 10_000;

pub(crate) async fn run(bench: &mut Bench) -> Result<()> {
    for (name, protocol, many) in [
        ("scale/dubbo", Protocol::Dubbo, 10_000),
        ("scale/http1", Protocol::Http1, 10_000),
        ("scale/http2", Protocol::Http2, 10_000),
        // A TCP link takes two descriptors, here and in the gateway.
        ("scale/tcp", Protocol::Tcp, 9_000),
    ] {
        if bench.wants(name) {
            for links in [1_000, many] {
                measure(bench, &format!("{name}/{links}-links"), protocol, links).await?;
            }
        }
    }
    Ok(())
}

async fn measure(bench: &mut Bench, name: &str, protocol: Protocol, links: u32) -> Result<()> {
    let (site, _providers) = Site::start(protocol, 1).await;
    let Some(mut proxy) = bench.proxy(Peer::Ebbgate, &site).await? else {
        return Ok(());
    };
    let pids = proxy.process().family();
    let before = private_memory(&pids);
    let load = Load {
        interval: Duration::from_secs(1) * links / CALLS_PER_SECOND,
        ..proxy.load(links as usize)
    };
    let turn = Turn::take(
        load,
        &pids,
        bench.options.duration.max(Duration::from_secs(1)),
    )
    .await?;
    let cost = bench.row(&format!("{name}/cost"), "µs/call");
    cost.add(Peer::Ebbgate, [turn.micros_per_call]);
    if turn.failed > 0 {
        cost.note(Peer::Ebbgate, format!("{} failed", turn.failed));
    }
    let grown = turn.memory.saturating_sub(before) as f64;
    let memory = bench.row(&format!("{name}/memory"), "KiB/link");
    memory.add(Peer::Ebbgate, [grown / 1024.0 / f64::from(links)]);
    Ok(())
}
