//! Drain lag: from a backend's last reply, by its own clock, to the operator knowing.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ebbgate::demo::{Answer, Load, Protocol, Provider, millis, percentile};
use tokio::time::sleep;

use crate::bench::Bench;
use crate::memory::idle_links;
use crate::operator::{DEADLINE, Operator};
use crate::plot::{self, Timeline};
use crate::proxy::{Peer, Proxy, Site};
use crate::report::Target::{AtMost, Share};

const CLIENTS: usize = 16;
const CALL: Duration = Duration::from_millis(20);
/// How long after a drain its backend's links may take to close before they count as left open.
const CLOSE_WAIT: Duration = Duration::from_millis(5);
/// How long the timeline runs before, during and after its drain.
const ACT: Duration = Duration::from_millis(300);
const CROWD: usize = 10_000;
/// Drains in a crowd between two calm spells.
const TURN: usize = 10;

pub(crate) async fn run(bench: &mut Bench) -> Result<()> {
    for (name, protocol) in [
        ("dubbo", Protocol::Dubbo),
        ("http1", Protocol::Http1),
        ("http2", Protocol::Http2),
        ("grpc", Protocol::Grpc),
        ("tcp", Protocol::Tcp),
    ] {
        if bench.wants(&format!("drain/{name}")) {
            compare(bench, name, protocol).await?;
        }
    }
    if bench.wants("drain/timeline") {
        timeline(bench).await?;
    }
    if bench.wants("drain/10000-links") {
        in_a_crowd(bench).await?;
    }
    Ok(())
}

/// What a number of drains came to.
#[derive(Default)]
struct Drains {
    /// From each request to its verdict.
    spans: Vec<Range<Instant>>,
    lags: Vec<f64>,
    /// From the last reply to the last close, for the drains that left no link open.
    closes: Vec<f64>,
    links_left: Vec<f64>,
    failed: usize,
    cut: bool,
}

async fn compare(bench: &mut Bench, name: &str, protocol: Protocol) -> Result<()> {
    // Each proxy has backends of its own, so that the links that they count are its links.
    let mut stands = Vec::new();
    for peer in Peer::ALL {
        let (site, providers) = Site::start(protocol, 3).await;
        if let Some(proxy) = bench.proxy(peer, &site).await? {
            stands.push((proxy, providers, Drains::default()));
        }
    }
    for _ in 0..bench.options.rounds {
        for (proxy, providers, drains) in stands.iter_mut().filter(|(.., drains)| !drains.cut) {
            let load = steady_load(proxy).start();
            load.advance(2 * CLIENTS).await;
            drains.take(proxy, providers, bench.options.drains).await?;
            let audit = load.stop().await.audit(&*providers);
            drains.failed += audit.failed.len() + audit.lost.len() + audit.repeated.len();
        }
    }
    let mut lags = BTreeMap::new();
    for (proxy, _, drains) in stands {
        drains.record(bench, &format!("drain/{name}"), proxy.peer);
        lags.insert(proxy.peer, drains.lags);
    }
    let path = bench.options.out.join(format!("drain-lag-{name}.svg"));
    plot::distribution(
        &path,
        &format!("{protocol}: last reply to the operator knowing"),
        &lags,
    )
}

impl Drains {
    /// Drains and resumes the first provider `count` times, each time while it is running a call.
    async fn take(
        &mut self,
        proxy: &mut Proxy,
        providers: &[Provider],
        count: usize,
    ) -> Result<()> {
        let backends: Vec<_> = providers.iter().map(Provider::address).collect();
        let mut operator = Operator::new(proxy, &backends).await?;
        let seen = || providers[0].seen();
        for _ in 0..count {
            let patience = Instant::now() + 10 * DEADLINE;
            while seen().running == 0 {
                ensure!(Instant::now() < patience, "the backend gets no calls");
                sleep(Duration::from_millis(1)).await;
            }
            let asked = Instant::now();
            let Some(known) = operator.drain().await? else {
                self.cut = true;
                break;
            };
            self.spans.push(asked..known);
            let last_reply = seen().last_reply.unwrap_or(known);
            self.lags.push(millis(known - last_reply));
            sleep(CLOSE_WAIT).await;
            self.links_left.push(seen().links as f64);
            if let (0, Some(close)) = (seen().links, seen().last_close) {
                self.closes.push(millis(close - last_reply));
            }
            operator.resume().await?;
        }
        Ok(())
    }

    fn record(&self, bench: &mut Bench, name: &str, peer: Peer) {
        let lags = || self.lags.iter().copied();
        let median = bench.row(&format!("{name}/lag"), "ms");
        median
            .targets(&[Share(1.0, Peer::Haproxy)])
            .add(peer, lags());
        if self.cut {
            median.note(peer, format!("cut at {DEADLINE:?}"));
        }
        let tail = bench.row(&format!("{name}/lag-p99"), "ms");
        tail.percentile(99.0)
            .targets(&[AtMost(1.0)])
            .add(peer, lags());
        let failed = bench.row(&format!("{name}/failed"), "calls");
        failed
            .targets(&[AtMost(0.0)])
            .add(peer, [self.failed as f64]);
        let left = bench.row(&format!("{name}/links-left"), "links");
        left.percentile(100.0).targets(&[AtMost(0.0)]);
        left.add(peer, self.links_left.iter().copied());
        let closed = bench.row(&format!("{name}/last-close"), "ms");
        closed.targets(&[AtMost(1.0)]);
        if self.closes.len() > self.lags.len() / 2 {
            closed.add(peer, self.closes.iter().copied());
        }
    }
}

/// Keep-alive clients that never pause or retry. TCP ones open a link for each call, since no
/// proxy can drain a TCP link that stays busy.
fn steady_load(proxy: &Proxy) -> Load {
    Load {
        delay: CALL,
        // No longer than a call takes, so it only staggers the clients.
        interval: CALL,
        calls_per_link: (proxy.target.protocol == Protocol::Tcp).then_some(1),
        ..proxy.load(CLIENTS)
    }
}

/// Plots the calls that each backend began around one Dubbo drain.
async fn timeline(bench: &mut Bench) -> Result<()> {
    let (site, providers) = Site::start(Protocol::Dubbo, 3).await;
    let mut timelines = Vec::new();
    for mut proxy in bench.proxies(&site).await? {
        let (peer, load) = (
            proxy.peer,
            Load {
                links: 48,
                ..steady_load(&proxy)
            }
            .start(),
        );
        let mut operator = Operator::new(&mut proxy, &site.backends).await?;
        sleep(ACT + 2 * CALL).await;
        let asked = Instant::now();
        let known = operator.drain().await?;
        let ended = known.unwrap_or_else(Instant::now);
        sleep(ACT).await;
        let (until, failed) = (Instant::now(), load.stop().await.failures.len());
        let since_asked = |at: Instant| millis(at - asked) - millis(asked - at);
        let calls = providers.iter().map(|provider| {
            let runs = provider.runs().into_iter();
            let shown = runs.filter(|run| (asked - ACT..until).contains(&run.at));
            shown.map(|run| since_asked(run.at)).collect()
        });
        let end = if known.is_some() { "drained" } else { "cut" };
        timelines.push(Timeline {
            title: format!(
                "{peer}: {end} after {:.0} ms, {failed} calls failed",
                since_asked(ended)
            ),
            calls: calls.collect(),
            ended: since_asked(ended),
            span: -millis(ACT)..since_asked(until),
        });
    }
    plot::timelines(&bench.options.out.join("drain-timeline.svg"), &timelines)
}

/// Drains with 10,000 idle client links open, and what they do to the latency of other calls.
async fn in_a_crowd(bench: &mut Bench) -> Result<()> {
    let (site, providers) = Site::start(Protocol::Dubbo, 3).await;
    let Some(mut proxy) = bench.proxy(Peer::Ebbgate, &site).await? else {
        return Ok(());
    };
    let _crowd = idle_links(&proxy.target, CROWD).await?;
    let bystanders = Load {
        interval: Duration::from_millis(4),
        ..proxy.load(CLIENTS)
    };
    let load = steady_load(&proxy).start();
    let mut drains = Drains::default();
    // Many short turns, so that a stall of the machine spoils one sample and not the median.
    for _ in 0..bench.options.rounds * bench.options.drains.div_ceil(TURN) {
        let (during, began) = (bystanders.clone().start(), Instant::now());
        drains.take(&mut proxy, &providers, TURN).await?;
        let (mut disturbed, length) = (during.stop().await.answers, began.elapsed());
        let between = bystanders.clone().start();
        sleep(length).await;
        let calm = tail(&between.stop().await.answers);
        let with_resumes = tail(&disturbed);
        disturbed.retain(|answer| drains.spans.iter().any(|span| span.contains(&answer.began)));
        let rise = |tail: f64| [(tail / calm - 1.0) * 100.0];
        let row = bench.row("drain/10000-links/others-p99", "ms");
        row.add(Peer::Ebbgate, [calm]);
        let row = bench.row("drain/10000-links/others-p99-rise", "%");
        row.targets(&[AtMost(10.0)])
            .add(Peer::Ebbgate, rise(tail(&disturbed)));
        let row = bench.row("drain/10000-links/others-p99-rise/with-resumes", "%");
        row.add(Peer::Ebbgate, rise(with_resumes));
    }
    let audit = load.stop().await.audit(&providers);
    ensure!(audit.is_clean() && !drains.cut, "a drain failed: {audit}");
    let lag = bench
        .row("drain/10000-links/lag-p99", "ms")
        .percentile(99.0);
    lag.targets(&[AtMost(2.0)]).add(Peer::Ebbgate, drains.lags);
    Ok(())
}

/// The p99 latency, in milliseconds.
fn tail(answers: &[Answer]) -> f64 {
    let latencies: Vec<_> = answers.iter().map(|it| millis(it.latency)).collect();
    percentile(&latencies, 99.0).unwrap_or(f64::NAN)
}
