//! What the kernel programs add to a connect, and what a virtual address saves over a proxy.

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ebbgate::demo::{Load, Protocol};
use ebbgate::kernel::{Hierarchy, join};
use ebbgate_tests::{Gateway, config, free_address};
use socket2::{Domain, Socket, Type};

use crate::bench::Bench;
use crate::cost::Turn;
use crate::proxy::{Peer, Site};
use crate::report::Target;

/// Connects of each kind in one round.
const CONNECTS: usize = 4000;
const LINKS: usize = 64;

pub(crate) async fn run(bench: &mut Bench) -> Result<()> {
    if bench.wants("kernel/connect") {
        connect(bench).await?;
    }
    if bench.wants("kernel/virtual") {
        virtual_address(bench).await?;
    }
    Ok(())
}

/// Times whole connections, from connect to close, by turns with and without the hooks. A steered
/// connect is their longest path.
async fn connect(bench: &mut Bench) -> Result<()> {
    let backend = free_address();
    let listener = TcpListener::bind(backend)?;
    let Some(plane) = Plane::start(bench, &[backend]).await else {
        return Ok(());
    };
    let time = |socket: Socket, address: SocketAddr| {
        let began = Instant::now();
        socket.connect(&address.into())?;
        let accepted = listener.accept()?;
        drop((socket, accepted));
        anyhow::Ok(began.elapsed().as_secs_f64() * 1e6)
    };
    for _ in 0..bench.options.rounds {
        let watched = plane.enter().and_then(|_inside| sockets())?;
        for (watched, plain) in watched.into_iter().zip(sockets()?) {
            let (with, without) = (time(watched, plane.dialled)?, time(plain, backend)?);
            let row = bench.row("kernel/connect", "µs");
            row.add(Peer::Ebbgate, [with]).add(Peer::Direct, [without]);
            let row = bench.row("kernel/connect/hooks", "µs");
            row.targets(&[Target::AtMost(2.0)])
                .add(Peer::Ebbgate, [with - without]);
        }
    }
    Ok(())
}

/// The CPU time of everything that a call involves: client, backend, and the proxy or the gateway.
async fn virtual_address(bench: &mut Bench) -> Result<()> {
    let (site, _providers) = Site::start(Protocol::Tcp, 2).await;
    let Some(mut plane) = Plane::start(bench, &site.backends).await else {
        return Ok(());
    };
    let mut paths = vec![
        (
            Peer::Ebbgate,
            plane.dialled,
            plane.gateway.process().family(),
        ),
        (Peer::Direct, site.backends[0], Vec::new()),
    ];
    let mut haproxy = bench.proxy(Peer::Haproxy, &site).await?;
    if let Some(proxy) = &mut haproxy {
        paths.push((
            Peer::Haproxy,
            proxy.target.address,
            proxy.process().family(),
        ));
    }
    for _ in 0..bench.options.rounds {
        for (peer, address, pids) in &paths {
            let _inside = (*peer == Peer::Ebbgate)
                .then(|| plane.enter())
                .transpose()?;
            let load = Load {
                links: LINKS,
                interval: Duration::ZERO,
                calls_per_link: None,
                delay: Duration::ZERO,
                ..Load::new(Protocol::Tcp, *address)
            };
            let pids = [pids, &[std::process::id()][..]].concat();
            let turn = Turn::take(load, &pids, bench.options.duration).await?;
            let row = bench.row("kernel/virtual", "µs/call");
            row.targets(&[Target::Share(1.0 / 1.8, Peer::Haproxy)])
                .add(*peer, [turn.micros_per_call]);
        }
    }
    Ok(())
}

/// Sockets that close with a reset, so that none lingers to slow the next.
fn sockets() -> Result<Vec<Socket>> {
    let socket = |_| {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.set_linger(Some(Duration::ZERO))?;
        Ok(socket)
    };
    (0..CONNECTS).map(socket).collect()
}

/// A gateway whose pool has a virtual address.
struct Plane {
    gateway: Gateway,
    dialled: SocketAddr,
    exec_cgroup: PathBuf,
}

impl Plane {
    /// `None`, which the report explains, where the programs cannot run.
    async fn start(bench: &mut Bench, backends: &[SocketAddr]) -> Option<Self> {
        let dialled = free_address();
        let settings = format!("workers = 1\npool.back.virtual = '{dialled}'");
        let mut gateway =
            Gateway::prepare(&config(Protocol::Tcp, free_address(), backends, &settings));
        gateway.wrapper = bench.machine.pin(1);
        gateway.launch().await;
        let kernel = &gateway.status().await["kernel"];
        let Some(exec_cgroup) = kernel["exec_cgroup"].as_str() else {
            bench
                .row("kernel", "")
                .note(Peer::Ebbgate, format!("off: {}", kernel["reason"]));
            return None;
        };
        Some(Self {
            gateway,
            dialled,
            exec_cgroup: exec_cgroup.into(),
        })
    }

    /// Until the result is dropped, the sockets that this process makes are watched for life.
    fn enter(&self) -> Result<Inside> {
        let outside = Hierarchy::find()?.current;
        join(&self.exec_cgroup).context("cannot enter the gateway's exec cgroup")?;
        Ok(Inside { outside })
    }
}

struct Inside {
    outside: PathBuf,
}

impl Drop for Inside {
    fn drop(&mut self) {
        join(&self.outside).expect("return to the benchmark's own cgroup");
    }
}
