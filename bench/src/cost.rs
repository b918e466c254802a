//! What forwarding costs: the proxy's time on its core for each call, and calls per second.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ebbgate::demo::Protocol::{self, Dubbo, Grpc, Http1, Http2, Tcp};
use ebbgate::demo::{Load, RunningLoad};
use ebbgate_tests::Certificate;
use http::{HeaderName, HeaderValue, Method};

use crate::bench::Bench;
use crate::machine::{cpu_time, private_memory};
use crate::proxy::Peer::{Envoy, Haproxy, Nginx};
use crate::proxy::{Proxy, Site};
use crate::report::Target::{self, BestPeer, Share};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const SETTLE: Duration = Duration::from_millis(100);

/// A name, a protocol, links × calls in flight on each, what else sets it apart, and targets.
type Case = (
    &'static str,
    Protocol,
    (usize, usize),
    &'static [Twist],
    &'static [Target],
);

#[rustfmt::skip]
const CASES: &[Case] = &[
    ("dubbo-64x1", Dubbo, (64, 1), &[], &[Share(0.5, Envoy), Share(2.0 / 3.0, Haproxy)]),
    ("dubbo-8x16", Dubbo, (8, 16), &[], &[Share(0.125, Envoy)]),
    ("dubbo-64KiB", Dubbo, (8, 1), &[Twist::Reply(64 * KIB)], &[]),
    ("dubbo-4MiB", Dubbo, (4, 1), &[Twist::Reply(4 * MIB)], &[]),
    ("http1-64x1", Http1, (64, 1), &[], &[Share(0.5, Envoy), Share(1.0, Nginx), Share(1.0, Haproxy)]),
    ("http1-50-headers", Http1, (64, 1), &[Twist::Headers(50)], &[]),
    ("http1-1000-routes", Http1, (64, 1), &[Twist::Routes(1000)], &[]),
    ("http1-1000-backends", Http1, (64, 1), &[Twist::Backends(1000)], &[]),
    ("http1-2-workers", Http1, (64, 1), &[Twist::Workers(2)], &[]),
    ("http1-link-per-call", Http1, (16, 1), &[Twist::LinkPerCall], &[BestPeer]),
    ("http2-8x16", Http2, (8, 16), &[], &[Share(0.5, Envoy), Share(1.0, Haproxy)]),
    ("grpc-8x16", Grpc, (8, 16), &[], &[Share(0.5, Envoy), Share(1.0, Haproxy)]),
    ("tcp-64x1", Tcp, (64, 1), &[], &[BestPeer]),
    ("tcp-1MiB", Tcp, (4, 1), &[Twist::Reply(MIB)], &[BestPeer]),
    ("tcp-link-per-call", Tcp, (16, 1), &[Twist::LinkPerCall], &[BestPeer]),
    ("tls-handshake", Http1, (16, 1), &[Twist::Tls, Twist::LinkPerCall], &[BestPeer]),
    ("tls-1MiB", Http1, (4, 1), &[Twist::Tls, Twist::Reply(MIB)], &[BestPeer]),
];

enum Twist {
    Reply(usize),
    Headers(usize),
    Routes(usize),
    Backends(usize),
    Workers(usize),
    LinkPerCall,
    Tls,
}

pub(crate) async fn run(bench: &mut Bench) -> Result<()> {
    for case in CASES {
        if bench.wants(&format!("cost/{}", case.0)) {
            measure(bench, case).await?;
        }
    }
    Ok(())
}

async fn measure(bench: &mut Bench, case: &Case) -> Result<()> {
    let &(name, protocol, _, twists, targets) = case;
    let backends = twists.iter().find_map(|twist| match twist {
        Twist::Backends(count) => Some(*count),
        _ => None,
    });
    let certificate = Certificate::generate();
    let (mut site, _providers) = Site::start(protocol, backends.unwrap_or(1)).await;
    for twist in twists {
        match *twist {
            Twist::Reply(_) => site.bulk = true,
            Twist::Routes(count) => site.routes = count,
            Twist::Workers(count) => site.workers = count,
            Twist::Tls => site.tls = Some(&certificate),
            Twist::Headers(_) | Twist::Backends(_) | Twist::LinkPerCall => {}
        }
    }
    let mut proxies = bench.proxies(&site).await?;
    for _ in 0..bench.options.rounds {
        for proxy in &mut proxies {
            let pids = proxy.process().family();
            let turn = Turn::take(load(proxy, case)?, &pids, bench.options.duration).await?;
            let row = bench.row(&format!("cost/{name}"), "µs/call");
            row.targets(targets).add(proxy.peer, [turn.micros_per_call]);
            if turn.failed > 0 {
                row.note(proxy.peer, format!("{} failed", turn.failed));
            }
            let row = bench.row(&format!("cost/{name}/rate"), "calls/s");
            row.add(proxy.peer, [turn.calls_per_second]);
        }
    }
    Ok(())
}

fn load(proxy: &Proxy, &(_, _, (links, depth), twists, _): &Case) -> Result<Load> {
    let mut load = proxy.load(links);
    load.depth = depth;
    load.target.method = Method::GET;
    for twist in twists {
        match *twist {
            Twist::Reply(size) => load.reply_size = size,
            Twist::LinkPerCall => load.calls_per_link = Some(1),
            Twist::Headers(count) => {
                for index in 0..count {
                    let name = HeaderName::try_from(format!("x-sample-{index}"))?;
                    let value = HeaderValue::from_static("a value of about the usual length");
                    load.target.headers.insert(name, value);
                }
            }
            Twist::Routes(_) | Twist::Backends(_) | Twist::Workers(_) | Twist::Tls => {}
        }
    }
    Ok(load)
}

/// One spell under load.
pub(crate) struct Turn {
    pub(crate) micros_per_call: f64,
    pub(crate) calls_per_second: f64,
    pub(crate) failed: usize,
    /// Private bytes at its end, with every link still open.
    pub(crate) memory: u64,
}

impl Turn {
    /// Runs `load` for `duration` once it has settled, and charges it the CPU time of `pids`.
    pub(crate) async fn take(load: Load, pids: &[u32], duration: Duration) -> Result<Self> {
        let links = load.links;
        let load = load.start();
        let mark = |load: &RunningLoad| {
            let calls = load.peek(|report| report.answers.len());
            (calls, cpu_time(pids), Instant::now())
        };
        load.advance(links).await;
        tokio::time::sleep(SETTLE).await;
        let before = mark(&load);
        tokio::time::sleep(duration).await;
        load.advance(1).await;
        let after = mark(&load);
        let memory = private_memory(pids);
        let report = load.stop().await;
        let calls = (after.0 - before.0) as f64;
        ensure!(
            calls > 0.0,
            "no call was answered: {:?}",
            report.failures.first()
        );
        Ok(Self {
            micros_per_call: (after.1 - before.1).as_secs_f64() * 1e6 / calls,
            calls_per_second: calls / (after.2 - before.2).as_secs_f64(),
            failed: report.failures.len(),
            memory,
        })
    }
}
