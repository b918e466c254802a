//! Where watched clients' connects land.

use std::collections::BTreeMap;

use ebbgate_tests::{
    eventually,
    java::{Java, Shape},
    skip_unless_root,
};

use super::*;

/// How many of `calls` to `address` each port answered.
async fn spread(client: &mut Sockets, address: SocketAddr, calls: usize) -> BTreeMap<u16, usize> {
    let mut answered = BTreeMap::new();
    for _ in 0..calls {
        *answered.entry(client.call(address).await).or_default() += 1;
    }
    answered
}

#[tokio::test]
async fn a_watched_client_of_a_drained_backend_reaches_an_open_one_and_others_are_unaffected() {
    if skip_unless_root() {
        return;
    }
    let mut provider = Sockets::unwatched();
    let [drained, open, stranger] = provider.servers().await;
    let gateway = start(
        &[drained, open],
        &format!("pool.another.backends = ['{stranger}']"),
    )
    .await;
    let (mut watched, mut unwatched) = (Sockets::under_exec(&gateway), Sockets::unwatched());
    assert_eq!(watched.call(drained).await, drained.port());

    unwatched.hold(drained).await;
    gateway.drain(drained, "").await.verdict("clean");
    for dialled in [
        drained.to_string(),
        mapped(drained),
        format!("0.0.0.0:{}", drained.port()),
    ] {
        let held = watched.hold(&dialled).await;
        assert_eq!(
            (held.port, held.peer),
            (open.port(), dialled.parse().unwrap())
        );
    }
    assert_eq!(unwatched.call(drained).await, drained.port());
    gateway.await_backend(open, "kernel_connections", 3).await;
    eventually("the metric", async || {
        gateway.metric("ebbgate_steered_connects_total", "").await == 3.0
    })
    .await;

    gateway.resume(drained).await;
    assert_eq!(watched.call(drained).await, drained.port());
}

#[tokio::test]
async fn ipv6_backends_are_steered_and_an_ipv4_client_is_never_sent_to_one() {
    if skip_unless_root() {
        return;
    }
    let mut provider = Sockets::unwatched();
    let [v4, dialled] = [provider.servers::<1>().await[0], free_address()];
    let [drained, open] =
        [(); 2].map(|()| format!("[::1]:{}", free_address().port()).parse().unwrap());
    provider.listen(drained).await;
    provider.listen(open).await;
    let gateway = start(
        &[drained, open, v4],
        &format!("pool.back.virtual = '{dialled}'"),
    )
    .await;
    let mut client = Sockets::under_exec(&gateway);

    gateway.drain(drained, "").await.verdict("clean");
    let held = client.hold(drained).await;
    assert_eq!((held.port, held.peer), (open.port(), drained));
    gateway.await_backend(open, "kernel_connections", 1).await;
    assert_eq!(
        spread(&mut client, dialled, 20).await,
        [(v4.port(), 20)].into()
    );
}

#[tokio::test]
async fn a_virtual_address_follows_weights_health_and_drains() {
    if skip_unless_root() {
        return;
    }
    let mut provider = Sockets::unwatched();
    let [light, heavy] = provider.servers().await;
    let (dead, dialled) = (
        free_address(),
        SocketAddr::from(([127, 9, 9, 9], free_address().port())),
    );
    let settings = format!(
        "pool.back.virtual = '{dialled}'
         pool.back.backends = ['{light}', {{ address = '{heavy}', weight = {} }}, '{dead}']",
        3 * ebbgate::config::Backend::default_weight()
    );
    let gateway = start(&[], &settings).await;
    let mut client = Sockets::under_exec(&gateway);

    // Six standard deviations either way.
    let share = spread(&mut client, dialled, 1000).await[&heavy.port()];
    assert!(
        (668..=832).contains(&share),
        "{share} of 1000 for three quarters of the weight"
    );
    assert_eq!(client.hold(dialled).await.peer, dialled);
    client.close().await;
    assert_eq!(
        Sockets::unwatched().ask(format!("call {dialled}")).await,
        REFUSED
    );

    gateway.drain(heavy, "").await.verdict("clean");
    assert_eq!(
        spread(&mut client, dialled, 50).await,
        [(light.port(), 50)].into()
    );
    gateway.drain(light, "force=true").await.verdict("clean");
    for address in [dialled.to_string(), mapped(dialled), light.to_string()] {
        assert_eq!(client.ask(format!("call {address}")).await, REFUSED);
    }
    gateway.resume(heavy).await;
    assert_eq!(client.call(dialled).await, heavy.port());
}

#[tokio::test]
async fn a_returning_backend_gets_a_small_share_of_a_virtual_address_until_it_is_warm() {
    if skip_unless_root() {
        return;
    }
    let mut provider = Sockets::unwatched();
    let backends = provider.servers::<2>().await;
    let dialled = free_address();
    let gateway = start(
        &backends,
        &format!("pool.back.virtual = '{dialled}'\npool.back.warmup = '1h'"),
    )
    .await;
    let mut client = Sockets::under_exec(&gateway);

    gateway.drain(backends[0], "").await.verdict("clean");
    gateway.resume(backends[0]).await;
    assert!(spread(&mut client, dialled, 300).await[&backends[1].port()] > 270);
}

#[tokio::test]
async fn clients_with_a_stale_list_are_steered_off_a_backend_that_left() {
    if skip_unless_root() {
        return;
    }
    let mut provider = Sockets::unwatched();
    let [stays, leaves] = provider.servers().await;
    let front = free_address();
    let gateway = Gateway::start(&configure(front, &[stays, leaves], "")).await;

    gateway.write_config(&configure(front, &[stays], ""));
    gateway.post("/v1/reload").await.ok();
    gateway.await_backend(leaves, "state", "drained").await;
    assert_eq!(
        Sockets::under_exec(&gateway).call(leaves).await,
        stays.port()
    );
}

#[tokio::test]
async fn the_same_address_in_another_network_namespace_is_neither_counted_nor_steered() {
    if skip_unless_root() {
        return;
    }
    let mut provider = Sockets::unwatched();
    let [backend, other] = provider.servers().await;
    let gateway = start(&[backend, other], "").await;
    let script = format!("ip link set lo up && exec {SOCKETS}");
    let mut apart =
        Sockets::spawn(gateway.command(&["exec", "--", "unshare", "--net", "sh", "-c", &script]));
    apart.listen(backend).await;

    apart.hold(backend).await;
    gateway.drain(backend, "").await.verdict("clean");
    assert_eq!(apart.call(backend).await, backend.port());
    assert_eq!(gateway.backend(backend).await["kernel_connections"], 0);
}

#[tokio::test]
async fn gateways_that_share_a_host_and_backends_steer_only_their_own_clients() {
    if skip_unless_root() {
        return;
    }
    let mut provider = Sockets::unwatched();
    let [a, b] = provider.servers().await;
    let (first, second) = (start(&[a, b], "").await, start(&[a, b], "").await);
    first.drain(a, "").await.verdict("clean");
    second.drain(b, "").await.verdict("clean");

    for (gateway, open) in [(&first, b), (&second, a)] {
        let mut client = Sockets::under_exec(gateway);
        assert_eq!(
            [client.call(a).await, client.call(b).await],
            [open.port(); 2]
        );
    }
}

#[tokio::test]
async fn a_java_consumer_that_knows_only_a_drained_provider_is_served_by_another() {
    if skip_unless_root() {
        return;
    }
    let [mut drained, mut open] = [(); 2].map(|()| Java::new().provider(free_address()));
    drained.ready().await;
    open.ready().await;
    let backends = [drained.address, open.address];
    let gateway = Gateway::start(&config(
        Protocol::Dubbo,
        free_address(),
        &backends,
        "kernel.mode = 'require'",
    ))
    .await;
    gateway.drain(drained.address, "").await.verdict("clean");

    let consumer = Java::new()
        .under(gateway.command(&["exec", "--"]))
        .consumer();
    let mut job = consumer
        .load(&format!("dubbo://{}", drained.address), Shape::Unary)
        .await;
    job.served_by(open.address).await;
    job.stop().await.assert_clean([&mut open]);

    let verdict = gateway
        .drain(open.address, "timeout=100ms&force=true")
        .await
        .verdict("unconfirmed");
    assert_eq!(
        verdict["blockers"][0]["process"]["name"], "java",
        "{verdict}"
    );
}
