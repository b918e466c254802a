//! Read-only notices: clients get one only when the gateway's own address stops serving.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use ebbgate::demo::{Call, Client, Load, Protocol};
use ebbgate_tests::{FOREVER, Rig, eventually, for_protocols, free_address, provider, soon};

const DRAIN: &str = "/v1/listeners/front/drain";
const RESUME: &str = "/v1/listeners/front/resume";

for_protocols!(a_listener_drain_moves_clients_to_another_address: http1, grpc, dubbo);
async fn a_listener_drain_moves_clients_to_another_address(protocol: Protocol) {
    let side = free_address();
    let settings = format!(
        "listener.side = {{ listen = '{side}', protocol = '{}', pool = 'back' }}
         drain.quiet = '20s'",
        protocol.listener()
    );
    let rig = Rig::start(protocol, 2, &settings).await;
    let load = with_alternative(&rig, side).start();
    eventually("every link", async || load.peek(|it| it.connects) == 4).await;
    assert!(load.advance(20).await);

    let verdict = rig.gateway.post(&format!("{DRAIN}?timeout=25s")).await;
    verdict.verdict("clean");
    assert!(load.advance(20).await);
    let report = rig.assert_unharmed(load).await;
    assert_eq!((report.notices, report.connects), (4, 8));
}

for_protocols!(a_drained_listener_closes_idle_links_after_quiet_and_resumes: http1, http2, dubbo);
async fn a_drained_listener_closes_idle_links_after_quiet_and_resumes(protocol: Protocol) {
    let rig = Rig::start(protocol, 1, "drain.quiet = '300ms'").await;
    let mut client = rig.client().await;
    let began = Instant::now();
    client.call(Call::quick()).await.unwrap();

    let close = async { (client.closed().await, began.elapsed()) };
    let (verdict, (closed, after)) = tokio::join!(rig.gateway.post(DRAIN), soon("a close", close));
    verdict.verdict("clean");
    closed.unwrap();
    // An HTTP/2 client with no stream answers GOAWAY by leaving.
    assert!(protocol == Protocol::Http2 || after >= Duration::from_millis(300));
    let expected = usize::from(protocol != Protocol::Http1);
    assert_eq!(client.notices().read_only, expected);

    rig.gateway.post(RESUME).await.ok();
    rig.call().await;
}

for_protocols!(a_listener_drain_waits_for_running_calls: tcp, http1, grpc, dubbo);
async fn a_listener_drain_waits_for_running_calls(protocol: Protocol) {
    let rig = Rig::start(protocol, 1, "").await;
    let call = rig.begin(Call::lasting(Duration::from_millis(400))).await;
    rig.gateway.post(DRAIN).await.verdict("clean");
    assert!(rig.providers[0].seen().last_reply.is_some());
    call.outcome().await.unwrap();
}

for_protocols!(a_listener_drain_is_forced_at_its_deadline: tcp, http1, grpc, dubbo);
async fn a_listener_drain_is_forced_at_its_deadline(protocol: Protocol) {
    let rig = Rig::start(protocol, 1, "").await;
    let call = rig.begin(Call::lasting(FOREVER)).await;
    let verdict = rig.gateway.post(&format!("{DRAIN}?timeout=200ms")).await;
    assert_eq!(verdict.verdict("forced")["cut"], 1);
    call.outcome().await.unwrap_err();
}

#[tokio::test]
async fn a_dubbo_link_is_served_after_readonly_and_told_writeable_on_resume() {
    let rig = Rig::start(Protocol::Dubbo, 1, "drain.quiet = '1h'").await;
    let mut client = rig.client().await;
    client.call(Call::quick()).await.unwrap();

    let path = format!("{DRAIN}?wait=false&timeout=1h");
    assert_eq!(rig.gateway.post(&path).await.status, 202);
    soon("READONLY", client.receive()).await;
    assert_eq!(client.notices().read_only, 1);
    client.call(Call::quick()).await.unwrap();

    rig.gateway.post(RESUME).await.ok();
    soon("WRITEABLE", client.receive()).await;
    client.call(Call::quick()).await.unwrap();
    let notices = client.notices();
    assert_eq!((notices.read_only, notices.writeable), (1, 1));
}

for_protocols!(a_drain_that_empties_the_pool_sends_clients_away_first: tcp, http1, grpc, dubbo);
async fn a_drain_that_empties_the_pool_sends_clients_away_first(protocol: Protocol) {
    let mut rig = Rig::start(protocol, 1, "drain.quiet = '20s'").await;
    let elsewhere = provider(protocol).await;
    let load = with_alternative(&rig, elsewhere.address()).start();
    eventually("every link", async || load.peek(|it| it.connects) >= 4).await;
    assert!(load.advance(20).await);

    let backend = rig.backend(0);
    assert_eq!(rig.gateway.drain(backend, "").await.status, 409);
    let verdict = rig.gateway.drain(backend, "force=true&timeout=25s").await;
    rig.providers[0].kill().await;
    verdict.verdict("clean");
    assert!(load.advance(20).await);
    let report = load.stop().await;
    report.audit([&rig.providers[0], &elsewhere]).assert_clean();
    assert_eq!(
        report.notices,
        if protocol == Protocol::Tcp { 0 } else { 4 }
    );

    rig.providers[0].restart().await.unwrap();
    rig.gateway.resume(backend).await;
    let reopened = async || Client::connect(protocol, rig.address).await.is_ok();
    eventually("the listener to reopen", reopened).await;
    rig.call().await;
}

for_protocols!(a_sole_backend_restarts_unnoticed_when_calls_are_held: tcp, http1, grpc, dubbo);
async fn a_sole_backend_restarts_unnoticed_when_calls_are_held(protocol: Protocol) {
    let mut rig = Rig::start(protocol, 1, "pool.back.when_empty = 'hold'").await;
    let (load, backend) = (rig.load().start(), rig.backend(0));
    for _ in 0..3 {
        rig.await_call(0).await;
        let verdict = rig.gateway.drain(backend, "force=true").await;
        rig.providers[0].kill().await;
        verdict.verdict("clean");
        // The restart's downtime, during which every client makes a call.
        tokio::time::sleep(Duration::from_millis(50)).await;
        rig.providers[0].restart().await.unwrap();
        rig.gateway.resume(backend).await;
    }
    let report = rig.assert_unharmed(load).await;
    assert_eq!((report.notices, report.disconnects), (0, 0));
}

for_protocols!(a_held_call_fails_after_the_queue_timeout: tcp, http1, dubbo);
async fn a_held_call_fails_after_the_queue_timeout(protocol: Protocol) {
    let settings = "pool.back = { when_empty = 'hold', queue_timeout = '200ms' }";
    let rig = Rig::start(protocol, 1, settings).await;
    let verdict = rig.gateway.drain(rig.backend(0), "force=true").await;
    verdict.verdict("clean");

    let began = Instant::now();
    let held = soon("a failure", rig.client().await.call(Call::quick())).await;
    held.unwrap_err();
    assert!(began.elapsed() >= Duration::from_millis(200));
    rig.gateway.resume(rig.backend(0)).await;
    rig.call().await;
    assert_eq!(rig.calls(), 1, "the failed call ran later");
}

fn with_alternative(rig: &Rig, address: SocketAddr) -> Load {
    Load {
        alternatives: vec![address],
        ..rig.load()
    }
}
