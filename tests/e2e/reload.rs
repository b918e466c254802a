//! Reloading the file, and the intent that must outlast it.

use std::time::Duration;

use ebbgate::demo::{Call, Client, Protocol};
use ebbgate::proxy::dubbo::codec::Event;
use ebbgate_tests::{
    Rig, Signal, config, dubbo::Link, eventually, for_protocols, free_address, provider,
};
use http::Method;
use tokio::net::{TcpListener, TcpStream};

/// Rewrites the rig's file so that its pool lists these providers.
fn list(rig: &Rig, providers: &[usize], settings: &str) {
    let backends: Vec<_> = providers.iter().map(|index| rig.backend(*index)).collect();
    rig.gateway
        .write_config(&config(rig.protocol, rig.address, &backends, settings));
}

for_protocols!(a_removed_backend_drains_and_the_rest_is_untouched: dubbo, http1);
async fn a_removed_backend_drains_and_the_rest_is_untouched(protocol: Protocol) {
    let rig = Rig::start(protocol, 2, "workers = 1\npool.back.check_interval = '1h'").await;
    let slow = rig.begin(Call::lasting(Duration::from_secs(1))).await;
    let (removed, kept) = (slow.provider, 1 - slow.provider);
    let mut client = rig.client().await;
    client.call(Call::quick()).await.unwrap();
    let accepted = rig.providers[kept].seen().accepted;

    list(
        &rig,
        &[kept],
        "workers = 1\npool.back.check_interval = '1h'",
    );
    rig.gateway.post("/v1/reload").await.ok();
    for _ in 0..10 {
        assert_eq!(
            rig.index_of(client.call(Call::quick()).await.unwrap().provider),
            kept
        );
    }
    slow.outcome().await.expect("the running call finishes");
    eventually("its links to close", async || {
        rig.providers[removed].seen().links == 0
    })
    .await;
    assert_eq!(
        rig.providers[kept].seen().accepted,
        accepted,
        "the kept backend's link was replaced"
    );
}

#[tokio::test]
async fn a_bad_file_changes_nothing_and_its_error_reaches_the_caller() {
    let rig = Rig::start(Protocol::Dubbo, 2, "").await;
    let taken = TcpListener::bind(free_address()).await.unwrap();
    let (free, taken) = (free_address(), taken.local_addr().unwrap());
    let listeners = format!(
        "listener.a = {{ listen = '{free}', protocol = 'tcp', pool = 'back' }}
         listener.b = {{ listen = '{taken}', protocol = 'tcp', pool = 'back' }}"
    );
    for (settings, cause) in [
        ("pool.back.warmpu = '1s'", "did you mean `warmup`"),
        (&listeners, "listener b cannot listen"),
        ("workers = 3", "upgrade"),
    ] {
        list(&rig, &[0], settings);
        let output = rig.gateway.cli(&["reload"]).await;
        assert!(
            output.code != Some(0) && output.stderr.contains(cause),
            "{output:?}"
        );
        assert_eq!(rig.gateway.backend(rig.backend(1)).await["state"], "active");
        assert!(TcpStream::connect(free).await.is_err());
    }
}

#[tokio::test]
async fn a_removed_listener_drains_with_its_pool_while_hup_adds_another() {
    let rig = Rig::start(Protocol::Dubbo, 1, "drain.quiet = '1s'").await;
    let mut link = Link::connect(rig.address).await;
    link.send(1, Call::quick()).await;
    link.expect().await.reply();

    let (address, backend) = (free_address(), provider(Protocol::Dubbo).await);
    rig.gateway.write_config(&format!(
        "listener.new = {{ listen = '{address}', protocol = 'dubbo', pool = 'new' }}
         pool.new.backends = ['{}']
         drain.quiet = '1s'",
        backend.address()
    ));
    rig.gateway.signal(Signal::HUP).await;
    assert_eq!(link.expect().await.event(), Some(Event::ReadOnly));
    link.send(2, Call::quick()).await;
    link.expect().await.reply();
    assert!(link.until_closed().await.is_empty());
    eventually("the old pool's link to close", async || {
        rig.providers[0].seen().links == 0
    })
    .await;
    let reply = Client::connect(Protocol::Dubbo, address)
        .await
        .unwrap()
        .call(Call::quick())
        .await;
    assert_eq!(reply.unwrap().provider, backend.address().port());
}

#[tokio::test]
async fn a_renamed_listener_keeps_its_socket() {
    let rig = Rig::start(Protocol::Tcp, 1, "").await;
    let load = rig.load().start();
    for name in ["a", "z", "front"] {
        let renamed = config(rig.protocol, rig.address, &[rig.backend(0)], "")
            .replace("listener.front", &format!("listener.{name}"));
        rig.gateway.write_config(&renamed);
        rig.gateway.post("/v1/reload").await.ok();
        assert!(load.advance(30).await);
    }
    rig.assert_unharmed(load).await;
}

#[tokio::test]
async fn a_drain_and_a_changed_port_outlast_a_reload_an_upgrade_and_a_crash() {
    let mut rig = Rig::start(Protocol::Dubbo, 2, "").await;
    rig.providers.push(provider(Protocol::Dubbo).await);
    rig.gateway.drain(rig.backend(0), "").await.verdict("clean");
    list(&rig, &[0, 2], "");
    let only_the_new_port_serves = async |rig: &Rig| {
        rig.gateway
            .await_backend(rig.backend(2), "state", "active")
            .await;
        for _ in 0..10 {
            assert_eq!(rig.call().await, 2);
        }
    };
    for step in ["/v1/reload", "/v1/upgrade"] {
        rig.gateway.post(step).await.ok();
        only_the_new_port_serves(&rig).await;
    }
    rig.gateway.kill().await;
    rig.gateway.launch().await;
    only_the_new_port_serves(&rig).await;
}

#[tokio::test]
async fn joins_and_leaves_survive_a_crash() {
    let mut rig = Rig::start(Protocol::Dubbo, 1, "").await;
    rig.providers.push(provider(Protocol::Dubbo).await);
    let member = |index| format!("/v1/pools/back/backends/{}", rig.backend(index));
    rig.gateway.send(Method::PUT, &member(1)).await.ok();
    rig.gateway
        .send(Method::DELETE, &member(0))
        .await
        .verdict("clean");
    // The leave is recorded just after its verdict; any later command waits for the disk.
    rig.gateway.resume(rig.backend(1)).await;
    rig.gateway.kill().await;
    rig.gateway.launch().await;
    for _ in 0..10 {
        assert_eq!(rig.call().await, 1);
    }
}

#[tokio::test]
async fn until_restart_ends_with_a_restart_even_across_a_crash() {
    let mut rig = Rig::start(Protocol::Dubbo, 2, "").await;
    let backend = rig.backend(0);
    rig.gateway
        .drain(backend, "until=restart")
        .await
        .verdict("clean");
    rig.gateway.kill().await;
    rig.gateway.launch().await;
    assert_eq!(rig.gateway.backend(backend).await["state"], "drained");
    rig.providers[0].kill().await;
    rig.gateway.await_backend(backend, "healthy", false).await;
    rig.providers[0].restart().await.unwrap();
    rig.gateway.await_backend(backend, "state", "active").await;
}

#[tokio::test]
async fn only_until_gone_ends_when_the_address_leaves_and_is_reused() {
    let rig = Rig::start(Protocol::Dubbo, 3, "").await;
    rig.gateway
        .drain(rig.backend(0), "until=gone")
        .await
        .verdict("clean");
    rig.gateway.drain(rig.backend(1), "").await.verdict("clean");
    for providers in [&[2][..], &[0, 1, 2]] {
        list(&rig, providers, "");
        rig.gateway.post("/v1/reload").await.ok();
    }
    rig.gateway
        .await_backend(rig.backend(0), "state", "active")
        .await;
    assert_eq!(
        rig.gateway.backend(rig.backend(1)).await["state"],
        "drained"
    );
}
