//! What a fleet adds to a drain, and what one change costs among thousands of backends.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ebbgate::demo::{Load, Protocol, millis};
use ebbgate_tests::store::{self, Kind, Options, Server, dubbo_key};
use ebbgate_tests::{Gateway, config, free_address, provider};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::Method;
use serde_json::json;

use crate::bench::Bench;
use crate::operator::Admin;
use crate::proxy::Peer;
use crate::report::Target;

const PROTOCOL: Protocol = Protocol::Dubbo;
const BACKENDS: u32 = 5000;
/// Lets a JVM compile its hot paths, and every member open its links.
const WARM_UP: usize = 20;

pub(crate) async fn run(bench: &mut Bench) -> Result<()> {
    for (kind, store) in [(Kind::Etcd, "etcd"), (Kind::ZooKeeper, "zookeeper")] {
        if !store::is_installed(kind) || !bench.options.peers.contains(&Peer::Ebbgate) {
            continue;
        }
        for size in [3, 10] {
            let name = format!("fleet/{store}/lag/{size}-gateways");
            if bench.wants(&name) {
                lag(bench, &name, &start(kind).await?, size).await?;
            }
        }
        let name = format!("fleet/{store}/{BACKENDS}-backends");
        if bench.wants(&name) {
            change(bench, &name, &start(kind).await?).await?;
        }
    }
    Ok(())
}

async fn start(kind: Kind) -> Result<Server> {
    let options = Options {
        flushes: true,
        ..Options::default()
    };
    let server = Server::start_with(kind, options).await;
    server.context("the store is not installed")
}

/// From the request to the fleet's verdict on an idle backend, so that all of it is lag.
async fn lag(bench: &mut Bench, name: &str, store: &Server, size: usize) -> Result<()> {
    let providers = [provider(PROTOCOL).await, provider(PROTOCOL).await];
    let backends = providers.each_ref().map(|provider| provider.address());
    let mut gateways = Vec::new();
    for index in 0..size {
        let settings = format!(
            "workers = 1\nfleet = {{ {}, name = 'gw-{index}' }}",
            store.keys()
        );
        let mut gateway = Gateway::prepare(&config(PROTOCOL, free_address(), &backends, &settings));
        gateway.wrapper = bench.machine.pin(1);
        gateway.launch().await;
        gateways.push(gateway);
    }
    let mut admin = Admin::connect(gateways[0].address).await?;
    let drain = format!("/v1/backends/{}/drain", backends[0]);
    for turn in 0..WARM_UP + bench.options.drains * bench.options.rounds {
        let began = Instant::now();
        admin.send(Method::POST, &drain).await?;
        let lag = (turn >= WARM_UP).then(|| millis(began.elapsed()));
        let row = bench.row(name, "ms").targets(&[Target::AtMost(20.0)]);
        row.add(Peer::Ebbgate, lag);
        gateways[0].resume(backends[0]).await;
        for gateway in &gateways {
            gateway.await_backend(backends[0], "state", "active").await;
        }
    }
    Ok(())
}

/// From sending a deletion to the registry until the gateway's event for that backend. One backend
/// takes the calls; the others are healthy sockets of weight 0, checked only at the start.
async fn change(bench: &mut Bench, name: &str, store: &Server) -> Result<()> {
    let place = match store.kind {
        Kind::ZooKeeper => "root",
        Kind::Etcd => "prefix",
    };
    let key = |address, weight| match store.kind {
        Kind::ZooKeeper => dubbo_key(
            "/private",
            "demo.Sample",
            address,
            &format!("weight={weight}"),
        ),
        Kind::Etcd => format!("/private/{address}"),
    };
    let port = free_address().port();
    let crowd = |index| SocketAddr::from((Ipv4Addr::from_bits(0x7f01_0001 + index), port));
    let provider = provider(PROTOCOL).await;
    let session = store.session().await;
    let sockets = (1..BACKENDS).map(|index| TcpListener::bind(crowd(index)));
    let _sockets = sockets.collect::<Result<Vec<_>, _>>()?;
    let all = (1..BACKENDS).map(|index| (crowd(index), 0));
    let puts = stream::iter(all.chain([(provider.address(), 1)])).map(async |(address, weight)| {
        let value = json!({ "address": address, "weight": weight }).to_string();
        session.put(&key(address, weight), value.as_bytes()).await
    });
    puts.buffer_unordered(64).try_collect::<()>().await?;

    let settings = format!(
        "workers = 1\npool.back.check_interval = '1h'\npool.back.checks = [{{ kind = 'tcp' }}]\n\
         pool.back.discovery = {{ {}, {place} = '/private' }}",
        store.keys()
    );
    let listener = free_address();
    let mut gateway = Gateway::prepare(&config(PROTOCOL, listener, &[], &settings));
    gateway.wrapper = bench.machine.pin(1);
    gateway.launch().await;
    gateway
        .await_backend(provider.address(), "state", "active")
        .await;
    let load = Load {
        links: 1,
        depth: 1,
        delay: Duration::ZERO,
        interval: Duration::from_millis(1),
        ..Load::new(PROTOCOL, listener)
    };
    let load = load.start();
    ensure!(load.advance(100).await, "no call is answered");

    let mut events = gateway.request(Method::GET, "/v1/events").send().await?;
    for index in 1..=(bench.options.drains * bench.options.rounds) as u32 {
        let (address, mut seen) = (crowd(index), Vec::new());
        let began = Instant::now();
        session.delete(&key(address, 0)).await?;
        let written = millis(began.elapsed());
        while !String::from_utf8_lossy(&seen).contains(&format!("\"{address}\"")) {
            seen.extend(events.chunk().await?.context("the events ended")?);
        }
        let row = bench.row(&format!("{name}/one-change"), "ms");
        row.targets(&[Target::AtMost(10.0)]);
        row.add(Peer::Ebbgate, [millis(began.elapsed())]);
        let row = bench.row(&format!("{name}/of-which-the-store"), "ms");
        row.add(Peer::Ebbgate, [written]);
        load.advance(20).await;
    }
    let report = load.stop().await;
    ensure!(
        report.failures.is_empty(),
        "calls failed: {:?}",
        report.failures
    );
    let latencies = report.answers.iter().map(|answer| millis(answer.latency));
    let row = bench.row(&format!("{name}/slowest-call"), "ms");
    row.percentile(100.0).add(Peer::Ebbgate, latencies);
    Ok(())
}
