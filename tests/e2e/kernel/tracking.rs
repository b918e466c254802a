//! Counting connections, and naming those that hold a drain.

use ebbgate_tests::{Signal, eventually, send_signal, skip_unless_root};
use serde_json::Value;

use super::*;

/// Drains `backend` with a short deadline, and returns the blockers of the unconfirmed verdict.
async fn blockers(gateway: &Gateway, backend: SocketAddr) -> Vec<Value> {
    let response = gateway.drain(backend, "timeout=100ms&force=true").await;
    assert_eq!(response.status, 504, "{response:?}");
    response.verdict("unconfirmed")["blockers"]
        .as_array()
        .unwrap()
        .clone()
}

/// Checks that a drain waits for `clients`' connections, and ends when they close.
async fn drain_ends_with(gateway: &Gateway, backend: SocketAddr, clients: &mut Sockets) {
    let (verdict, ()) = tokio::join!(gateway.drain(backend, "timeout=60s&force=true"), async {
        gateway.await_backend(backend, "state", "draining").await;
        clients.close().await;
    });
    verdict.verdict("clean");
    gateway
        .await_backend(backend, "kernel_connections", 0)
        .await;
}

#[tokio::test]
async fn the_count_matches_the_backends_own_with_each_connection_once() {
    if skip_unless_root() {
        return;
    }
    let cgroup = Cgroup::new();
    let mut provider = Sockets::within(&cgroup);
    let [backend] = provider.servers().await;
    let front = free_address();
    let gateway = Gateway::start(&configure(front, &[backend], &watching(&cgroup))).await;
    let (mut watched, mut unwatched) = (Sockets::under_exec(&gateway), Sockets::unwatched());

    unwatched.hold(front).await;
    unwatched.hold(front).await;
    unwatched.hold(backend).await;
    watched.hold(backend).await;
    watched.hold(mapped(backend)).await;
    assert_eq!(provider.ask(format!("open {}", backend.port())).await, "5");
    gateway
        .await_backend(backend, "kernel_connections", 5)
        .await;

    watched.close().await;
    gateway
        .await_backend(backend, "kernel_connections", 3)
        .await;
    unwatched.close().await;
    gateway
        .await_backend(backend, "kernel_connections", 0)
        .await;
}

#[tokio::test]
async fn an_outside_connection_to_a_watched_provider_holds_the_verdict_and_is_named() {
    if skip_unless_root() {
        return;
    }
    let cgroup = Cgroup::new();
    let mut provider = Sockets::within(&cgroup);
    let [backend, other] = provider.servers().await;
    let gateway = start(&[backend, other], &watching(&cgroup)).await;
    let mut client = Sockets::unwatched();
    let held = client.hold(backend).await;

    let [blocker] = &blockers(&gateway, backend).await[..] else {
        panic!("not one blocker")
    };
    assert_eq!(blocker["peer"], held.local.to_string());
    assert_eq!(blocker["process"]["pid"], client.process.pid());
    assert_eq!(blocker["process"]["name"], "sockets");
    assert!(blocker["age_ms"].as_u64().unwrap() >= 100, "{blocker}");
    assert!(blocker["idle_ms"].as_u64().unwrap() >= 50, "{blocker}");
    assert_eq!(
        gateway.backend(backend).await["blockers"][0]["peer"],
        held.local.to_string()
    );
    // The deadline destroyed nothing.
    assert_eq!(provider.ask(format!("open {}", backend.port())).await, "1");

    drain_ends_with(&gateway, backend, &mut client).await;
}

#[tokio::test]
async fn the_gateways_own_links_and_probes_to_a_watched_provider_never_block() {
    if skip_unless_root() {
        return;
    }
    let cgroup = Cgroup::new();
    let mut provider = Sockets::within(&cgroup);
    let [backend, other] = provider.servers().await;
    let front = free_address();
    let gateway = Gateway::start(&configure(front, &[backend, other], &watching(&cgroup))).await;
    let mut client = Sockets::unwatched();
    while client.hold(front).await.port != backend.port() {}

    // A stopped provider closes nothing, so its ends of those links linger.
    provider.process.signal(Signal::STOP);
    let verdict = gateway
        .drain(backend, "timeout=200ms&force=true")
        .await
        .json;
    assert_ne!(verdict["verdict"], "unconfirmed");
    assert_eq!(verdict["blockers"], serde_json::json!([]));
}

#[tokio::test]
async fn sockets_older_than_the_gateway_are_found_and_followed() {
    if skip_unless_root() {
        return;
    }
    let (consumers, providers) = (Cgroup::new(), Cgroup::new());
    let (mut watched, mut unwatched) = (Sockets::within(&consumers), Sockets::unwatched());
    let (mut provider, mut hidden) = (Sockets::within(&providers), Sockets::unwatched());
    let ([seen], [unseen]) = (provider.servers().await, hidden.servers().await);
    let peers =
        [watched.hold(seen).await, unwatched.hold(seen).await].map(|held| held.local.to_string());
    watched.hold(mapped(unseen)).await;
    unwatched.hold(unseen).await;

    let settings = format!("kernel.cgroups = [{:?}, {:?}]", consumers.0, providers.0);
    let gateway = start(&[seen, unseen], &settings).await;
    gateway.await_backend(seen, "kernel_connections", 2).await;
    gateway.await_backend(unseen, "kernel_connections", 1).await;
    let named = blockers(&gateway, seen).await;
    assert_eq!(
        named
            .iter()
            .map(|blocker| &blocker["peer"])
            .collect::<Vec<_>>(),
        peers.each_ref()
    );

    drain_ends_with(&gateway, unseen, &mut watched).await;
    drain_ends_with(&gateway, seen, &mut unwatched).await;
}

#[tokio::test]
async fn a_connection_older_than_its_backends_joining_holds_the_drain() {
    if skip_unless_root() {
        return;
    }
    let mut provider = Sockets::unwatched();
    let [first, joiner] = provider.servers().await;
    let gateway = start(&[first], "").await;
    let mut client = Sockets::under_exec(&gateway);
    client.hold(joiner).await;

    gateway
        .send(
            http::Method::PUT,
            &format!("/v1/pools/back/backends/{joiner}"),
        )
        .await
        .ok();
    assert_eq!(blockers(&gateway, joiner).await.len(), 1);
    drain_ends_with(&gateway, joiner, &mut client).await;
}

#[tokio::test]
async fn a_provider_on_every_address_is_held_by_a_client_of_any() {
    if skip_unless_root() {
        return;
    }
    let cgroup = Cgroup::new();
    let mut provider = Sockets::within(&cgroup);
    let backend = free_address();
    provider.listen(format!("[::]:{}", backend.port())).await;
    let gateway = start(&[backend], &watching(&cgroup)).await;

    let mut client = Sockets::unwatched();
    client.hold(format!("127.0.0.2:{}", backend.port())).await;
    client.hold(format!("[::1]:{}", backend.port())).await;
    assert_eq!(blockers(&gateway, backend).await.len(), 2);
    drain_ends_with(&gateway, backend, &mut client).await;
}

#[tokio::test]
async fn a_watched_cgroup_that_is_made_anew_is_watched_again() {
    if skip_unless_root() {
        return;
    }
    let cgroup = Cgroup::new();
    let backend = free_address();
    let gateway = start(&[backend], &watching(&cgroup)).await;

    // As systemd does when it restarts a service.
    fs::remove_dir(&cgroup.0).unwrap();
    fs::create_dir(&cgroup.0).unwrap();
    let (mut provider, mut client) = (Sockets::within(&cgroup), Sockets::unwatched());
    provider.listen(backend).await;
    client.hold(backend).await;
    assert_eq!(blockers(&gateway, backend).await.len(), 1);
    drain_ends_with(&gateway, backend, &mut client).await;
}

#[tokio::test]
async fn a_full_table_loses_names_but_never_yields_clean() {
    if skip_unless_root() {
        return;
    }
    let mut provider = Sockets::unwatched();
    let [backend, other] = provider.servers().await;
    let gateway = start(&[backend, other], "kernel.table_size = 1").await;
    let (mut named, mut unnamed) = (Sockets::under_exec(&gateway), Sockets::under_exec(&gateway));
    named.hold(other).await;
    unnamed.hold(backend).await;

    let [blocker] = &blockers(&gateway, backend).await[..] else {
        panic!("not one blocker")
    };
    assert_eq!(blocker["what"], "connections or connects not listed: 1");
    drain_ends_with(&gateway, backend, &mut unnamed).await;
}

#[tokio::test]
async fn a_full_ring_loses_events_but_leaves_counts_and_verdicts_true() {
    /// Each raises two events, and the ring holds 4,095.
    const CALLS: usize = 4096;
    if skip_unless_root() {
        return;
    }
    let cgroup = Cgroup::new();
    let mut provider = Sockets::within(&cgroup);
    let backends @ [noisy, emptied, entered, _] = provider.servers().await;
    let mut gateway = start(&backends, &watching(&cgroup)).await;
    let (mut leaver, mut newcomer) = (Sockets::unwatched(), Sockets::unwatched());
    leaver.hold(emptied).await;
    for backend in [noisy, entered] {
        gateway.drain(backend, "").await.verdict("clean");
    }
    gateway.await_backend(entered, "state", "drained").await;
    let pid = gateway.process().pid();

    let (verdict, peer) = tokio::join!(gateway.drain(emptied, "timeout=60s"), async {
        gateway.await_backend(emptied, "state", "draining").await;
        // A stopped gateway reads no event, so those that follow the calls' are lost.
        send_signal(pid, Signal::STOP);
        for _ in 0..CALLS {
            newcomer.call(noisy).await;
        }
        leaver.close().await;
        let peer = newcomer.hold(entered).await.local;
        send_signal(pid, Signal::CONT);
        peer
    });
    verdict.verdict("clean");
    gateway.await_backend(entered, "state", "draining").await;
    for (backend, count) in [(noisy, 0), (emptied, 0), (entered, 1)] {
        gateway
            .await_backend(backend, "kernel_connections", count)
            .await;
    }
    assert_eq!(
        blockers(&gateway, entered).await[0]["peer"],
        peer.to_string()
    );
    drain_ends_with(&gateway, entered, &mut newcomer).await;
}

#[tokio::test]
async fn refused_connects_failed_connects_and_killed_clients_leak_nothing() {
    if skip_unless_root() {
        return;
    }
    let mut provider = Sockets::unwatched();
    let ([backend], dead) = (provider.servers().await, free_address());
    let gateway = start(&[backend, dead], "").await;
    let mut client = Sockets::under_exec(&gateway);

    assert_eq!(client.ask(format!("call {dead}")).await, REFUSED);
    assert_eq!(
        client.ask(format!("misdial {}", mapped(dead))).await,
        "NetworkUnreachable"
    );
    gateway.drain(dead, "force=true").await.verdict("clean");
    gateway.await_backend(dead, "kernel_connections", 0).await;

    client.hold(backend).await;
    client.ask(format!("churn 20 {backend}")).await;
    eventually("calls", async || provider.arrived(backend).await > 100).await;
    client.process.signal(Signal::KILL);
    gateway
        .await_backend(backend, "kernel_connections", 0)
        .await;
    gateway.drain(backend, "force=true").await.verdict("clean");
}

/// `EBBGATE_TEST_DRAINS` sets the number of drains.
#[tokio::test]
async fn no_direct_connection_arrives_after_a_clean_verdict() {
    if skip_unless_root() {
        return;
    }
    let drains = std::env::var("EBBGATE_TEST_DRAINS").map_or(500, |count| count.parse().unwrap());
    let mut provider = Sockets::unwatched();
    let backends: [_; 4] = provider.servers().await;
    let dialled = free_address();
    let gateway = start(&backends, &format!("pool.back.virtual = '{dialled}'")).await;
    let mut clients = Sockets::under_exec(&gateway);
    let [a, b, c, d] = backends;
    clients
        .ask(format!(
            "churn 200 {a} {b} {} {} {dialled}",
            mapped(c),
            mapped(d)
        ))
        .await;

    // Each stays drained during the next one's drain, so that a late arrival has time to show.
    let mut drained = None;
    for backend in backends.into_iter().cycle().take(drains) {
        let before = provider.arrived(backend).await;
        eventually("a direct call", async || {
            provider.arrived(backend).await > before
        })
        .await;
        gateway.drain(backend, "timeout=30s").await.verdict("clean");
        let arrived = provider.arrived(backend).await;
        if let Some((earlier, at_verdict)) = drained.replace((backend, arrived)) {
            assert_eq!(
                provider.arrived(earlier).await,
                at_verdict,
                "a client came after the verdict"
            );
            gateway.resume(earlier).await;
        }
    }

    assert_eq!(clients.ask("rest").await, "0", "calls failed");
    for backend in backends {
        gateway
            .await_backend(backend, "kernel_connections", 0)
            .await;
    }
}
