//! The latency of calls that arrive at a fixed rate, well short of any proxy's limit.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use ebbgate::demo::{Load, Protocol, millis, percentile};

use crate::bench::Bench;
use crate::plot;
use crate::proxy::{Peer, Site};

const LINKS: usize = 16;
/// With 16 links, 4,000 calls a second.
const INTERVAL: Duration = Duration::from_millis(4);

pub(crate) async fn run(bench: &mut Bench) -> Result<()> {
    for (name, protocol) in [("dubbo", Protocol::Dubbo), ("http1", Protocol::Http1)] {
        if bench.wants(&format!("latency/{name}")) {
            measure(bench, name, protocol).await?;
        }
    }
    Ok(())
}

async fn measure(bench: &mut Bench, name: &str, protocol: Protocol) -> Result<()> {
    let (site, _providers) = Site::start(protocol, 1).await;
    let proxies = bench.proxies(&site).await?;
    let direct = site.backends[0];
    let targets = proxies
        .iter()
        .map(|proxy| (proxy.peer, proxy.target.address));
    let targets: Vec<_> = targets.chain([(Peer::Direct, direct)]).collect();
    let mut all = BTreeMap::<_, Vec<f64>>::new();
    for _ in 0..bench.options.rounds {
        for &(peer, address) in &targets {
            let load = Load {
                interval: INTERVAL,
                links: LINKS,
                delay: Duration::ZERO,
                ..Load::new(protocol, address)
            };
            let load = load.start();
            load.advance(8 * LINKS).await;
            let settled = load.peek(|report| report.answers.len());
            tokio::time::sleep(bench.options.duration).await;
            let report = load.stop().await;
            let latencies = report.answers[settled..].iter();
            let latencies: Vec<_> = latencies.map(|answer| millis(answer.latency)).collect();
            for percent in [50.0, 99.0] {
                let row = bench.row(&format!("latency/{name}/p{percent}"), "ms");
                row.add(peer, percentile(&latencies, percent));
                if !report.failures.is_empty() {
                    row.note(peer, format!("{} failed", report.failures.len()));
                }
            }
            all.entry(peer).or_default().extend(latencies);
        }
    }
    let path = bench.options.out.join(format!("latency-{name}.svg"));
    plot::distribution(
        &path,
        &format!("{protocol} latency at 4,000 calls a second"),
        &all,
    )
}
