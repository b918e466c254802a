//! Stopping a Java Dubbo provider under load: from the decision to its exit, by a drain and by
//! Dubbo's own means, which go through ZooKeeper with no gateway.

use std::net::SocketAddr;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ebbgate::config::ProviderQos;
use ebbgate::demo::{Protocol, millis};
use ebbgate::proxy::dubbo::qos_command;
use ebbgate_tests::java::{self, Java, Plan, Server, Shape};
use ebbgate_tests::store::{self, Kind};
use ebbgate_tests::{Gateway, Island, Signal, config, free_address};

use crate::bench::Bench;
use crate::proxy::Peer;
use crate::report::Target::{AtMost, Share};

/// A name, `dubbo.service.shutdown.wait`, and the length of a call, both in milliseconds. The
/// first wait is Dubbo's default. A short one is safe without a drain only while calls are shorter.
const SETTINGS: [(&str, u64, u64); 3] = [
    ("default-wait", 10_000, 20),
    ("short-wait", 100, 20),
    ("short-wait-500ms-calls", 100, 500),
];

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Drain,
    Term,
    Offline,
}

pub(crate) async fn run(bench: &mut Bench) -> Result<()> {
    if !bench.wants("shutdown/java") {
        return Ok(());
    }
    if !rustix::process::geteuid().is_root() || !store::is_installed(Kind::ZooKeeper) {
        let row = bench.row("shutdown/java", "ms");
        row.note(Peer::Direct, "needs root and ZooKeeper");
        return Ok(());
    }
    java::build();
    let island = Island::enter().await;
    let zookeeper = store::Server::start(Kind::ZooKeeper)
        .await
        .context("no ZooKeeper")?;
    let mut survivor = jvm(bench, zookeeper.address).provider(free_address());
    // Each stop takes seconds, so there is one round for every three of the other cases.
    for _ in 0..bench.options.rounds.div_ceil(3) {
        for (name, wait, call) in SETTINGS {
            for method in [Method::Drain, Method::Term, Method::Offline] {
                let stop = stop_one(
                    bench,
                    &island,
                    zookeeper.address,
                    &mut survivor,
                    (wait, call),
                    method,
                )
                .await?;
                record(bench, name, method, stop);
            }
        }
    }
    Ok(())
}

/// Returns the milliseconds to the provider's exit, and the calls that failed.
async fn stop_one(
    bench: &Bench,
    island: &Island,
    zookeeper: SocketAddr,
    survivor: &mut Server,
    (wait, call): (u64, u64),
    method: Method,
) -> Result<(f64, usize)> {
    let qos = free_address();
    let java = jvm(bench, zookeeper).property("dubbo.service.shutdown.wait", wait);
    let mut doomed = java.qos(qos.port()).provider(free_address());
    let consumer = jvm(bench, zookeeper).consumer();
    survivor.ready().await;
    doomed.ready().await;
    let (mut gateway, mut target) = (None, "registry".to_owned());
    if method == Method::Drain {
        // A consumer dials the host's own address when it is told 127.0.0.1.
        let listen = island.free_address();
        let backends = [survivor.address, doomed.address];
        let settings = "workers = 1\npool.back.check_timeout = '10s'";
        let mut prepared = Gateway::prepare(&config(Protocol::Dubbo, listen, &backends, settings));
        prepared.wrapper = bench.machine.pin(1);
        prepared.launch().await;
        (gateway, target) = (Some(prepared), format!("dubbo://{listen}"));
    }
    let plan = Plan {
        delay: Duration::from_millis(call),
        threads: 8,
        ..Plan::load(Shape::Unary)
    };
    let mut job = consumer.start(&target, plan);
    for _ in 0..5 {
        job.served_by(survivor.address).await;
        job.served_by(doomed.address).await;
    }

    let decided = Instant::now();
    if let Some(gateway) = &gateway {
        gateway.drain(doomed.address, "").await.verdict("clean");
    } else if method == Method::Offline {
        let at = ProviderQos {
            port: Some(qos.port()),
            port_offset: None,
        };
        let answer = qos_command(doomed.address, at, "offline").await?;
        ensure!(answer == "OK", "QoS offline said {answer:?}");
    }
    doomed.process().signal(Signal::TERM);
    doomed.process().wait().await;
    let took = millis(decided.elapsed());
    // Calls may go on failing until the consumer has caught up.
    tokio::time::sleep(Duration::from_millis(500)).await;
    Ok((took, job.stop().await.failures.len()))
}

fn record(bench: &mut Bench, wait: &str, method: Method, (took, failed): (f64, usize)) {
    let (peer, rows) = match method {
        Method::Drain => (Peer::Ebbgate, &["term", "offline-then-term"][..]),
        Method::Term => (Peer::Direct, &["term"][..]),
        Method::Offline => (Peer::Direct, &["offline-then-term"][..]),
    };
    for row in rows {
        let name = format!("shutdown/java/{wait}/{row}");
        bench.row(&name, "ms").add(peer, [took]);
        let failures = bench
            .row(&format!("{name}/failed"), "calls")
            .percentile(100.0);
        failures.targets(&[AtMost(0.0)]).add(peer, [failed as f64]);
    }
    if matches!(
        (method, wait),
        (Method::Drain, "short-wait") | (Method::Term, "default-wait")
    ) {
        let row = bench.row("shutdown/java/drain-and-short-wait-against-default", "ms");
        row.targets(&[Share(0.2, Peer::Direct)]).add(peer, [took]);
    }
}

fn jvm(bench: &Bench, zookeeper: SocketAddr) -> Java {
    let both_cores = bench.machine.pin(2);
    let mut wrapper = Command::new(&both_cores[0]);
    wrapper.args(&both_cores[1..]);
    Java::new()
        .under(wrapper)
        .registry(format!("zookeeper://{zookeeper}"))
        .property("dubbo.provider.warmup", 0)
}
