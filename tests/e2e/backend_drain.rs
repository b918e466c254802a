//! What a backend drain promises, on every protocol.

use std::time::{Duration, Instant};

use ebbgate::demo::{Call, Load, Protocol, Provider};
use ebbgate_tests::{FOREVER, Rig, eventually, for_protocols, free_address, soon};

const WITHOUT_KERNEL: &str = "kernel.mode = 'off'";

for_protocols!(kill_9_at_the_verdict_fails_no_call: tcp, http1, http2, grpc, dubbo);
async fn kill_9_at_the_verdict_fails_no_call(protocol: Protocol) {
    drain_and_kill_in_turn(protocol, "").await;
}

for_protocols!(kill_9_at_the_verdict_fails_no_call_without_the_kernel: tcp, http1, http2, grpc, dubbo);
async fn kill_9_at_the_verdict_fails_no_call_without_the_kernel(protocol: Protocol) {
    drain_and_kill_in_turn(protocol, WITHOUT_KERNEL).await;
}

/// `EBBGATE_TEST_ROUNDS=1000` runs the long form.
async fn drain_and_kill_in_turn(protocol: Protocol, settings: &str) {
    let rounds = std::env::var("EBBGATE_TEST_ROUNDS").map_or(12, |n| n.parse().unwrap());
    let mut rig = Rig::spawn(protocol, 3, settings).await;
    let load = rig.load().start();
    for turn in (0..3).cycle().take(rounds) {
        rig.await_call(turn).await;
        let verdict = rig.gateway.drain(rig.backend(turn), "").await;
        rig.providers[turn].kill().await;
        verdict.verdict("clean");
        rig.providers[turn].restart().await.unwrap();
        rig.gateway.resume(rig.backend(turn)).await;
    }
    let report = load.stop().await;
    for provider in &mut rig.providers {
        provider.kill().await;
    }
    report.audit(&rig.providers).assert_clean();
    assert_eq!((report.disconnects, report.notices), (0, 0));
}

for_protocols!(nothing_reaches_a_backend_after_its_verdict: tcp, http1, grpc, dubbo);
async fn nothing_reaches_a_backend_after_its_verdict(protocol: Protocol) {
    // Without periodic probes, every connection that the backend accepts is work.
    let rig = Rig::start(protocol, 2, "pool.back.check_interval = '1h'").await;
    let load = rig.load().start();
    for _ in 0..8 {
        rig.await_call(0).await;
        rig.gateway.drain(rig.backend(0), "").await.verdict("clean");
        let at_verdict = rig.providers[0].seen();
        assert_eq!(at_verdict.running, 0);
        assert!(load.advance(12).await);
        let later = rig.providers[0].seen();
        assert_eq!(later.calls, at_verdict.calls);
        assert_eq!(later.accepted, at_verdict.accepted);
        rig.gateway.resume(rig.backend(0)).await;
    }
    rig.assert_unharmed(load).await;
}

for_protocols!(idle_links_close_at_once_and_clients_stay: http1, http2, dubbo);
async fn idle_links_close_at_once_and_clients_stay(protocol: Protocol) {
    let mut rig = Rig::start(protocol, 2, "").await;
    let mut client = rig.client().await;
    let used = rig.index_of(client.call(Call::quick()).await.unwrap().provider);
    assert_eq!(rig.providers[used].seen().links, 1);

    let verdict = rig.gateway.drain(rig.backend(used), "timeout=1h");
    let verdict = soon("the verdict", verdict).await.verdict("clean");
    assert!(verdict["idle_closed"].as_u64() >= Some(1), "{verdict}");
    soon("a stop that waits for links", rig.providers[used].stop()).await;

    let reply = client.call(Call::quick()).await.unwrap();
    assert_ne!(rig.index_of(reply.provider), used);
    assert_eq!(client.notices().read_only, 0);
}

for_protocols!(the_verdict_waits_for_a_long_call: tcp, http1, grpc, dubbo);
async fn the_verdict_waits_for_a_long_call(protocol: Protocol) {
    let rig = Rig::start(protocol, 2, "drain.timeout = '100ms'").await;
    let call = rig.begin(Call::lasting(Duration::from_millis(700))).await;
    let (provider, backend) = (&rig.providers[call.provider], rig.backend(call.provider));
    let drain = async {
        let response = rig.gateway.drain(backend, "timeout=50s").await;
        (response, provider.seen())
    };
    let ((response, at_verdict), outcome) = tokio::join!(drain, call.outcome());

    outcome.unwrap();
    assert_eq!(response.status, 200);
    assert_eq!(response.verdict("clean")["cut"], 0);
    assert!(at_verdict.last_reply.is_some(), "the verdict came too soon");
    assert_eq!(rig.gateway.backend(backend).await["state"], "drained");
}

for_protocols!(the_deadline_fails_a_call_visibly_and_counts_it: tcp, http1, http2, grpc, dubbo);
async fn the_deadline_fails_a_call_visibly_and_counts_it(protocol: Protocol) {
    let rig = Rig::start(protocol, 2, "").await;
    let call = rig.begin(Call::lasting(FOREVER)).await;
    let asked = Instant::now();
    let response = rig
        .gateway
        .drain(rig.backend(call.provider), "timeout=200ms");
    let response = response.await;

    assert!(asked.elapsed() >= Duration::from_millis(200));
    assert_eq!(response.status, 200);
    assert_eq!(response.verdict("forced")["cut"], 1);
    let error = call.outcome().await.unwrap_err();
    let expected = match protocol {
        Protocol::Tcp => "reset",
        Protocol::Http1 | Protocol::Http2 => "503",
        Protocol::Grpc => r#""grpc-status": "14""#,
        Protocol::Dubbo => "drain",
    };
    assert!(error.contains(expected), "{error}");
    assert_eq!(rig.calls(), 1, "the call was sent again");
}

#[tokio::test]
async fn a_resume_cancels_a_drain_and_spares_its_calls() {
    let rig = Rig::start(Protocol::Dubbo, 2, "").await;
    let call = rig.begin(Call::lasting(FOREVER)).await;
    let (gateway, backend) = (&rig.gateway, rig.backend(call.provider));
    let resume = async {
        gateway.await_backend(backend, "state", "draining").await;
        gateway.resume(backend).await;
    };
    let (response, ()) = tokio::join!(gateway.drain(backend, "timeout=1h"), resume);

    assert_eq!(response.status, 409);
    response.verdict("cancelled");
    let backend = gateway.backend(backend).await;
    assert_eq!(backend["state"], "active");
    assert_eq!(backend["in_flight"], 1);
}

#[tokio::test]
async fn a_second_request_joins_the_drain_and_its_deadline_applies() {
    let rig = Rig::start(Protocol::Dubbo, 2, "").await;
    let call = rig.begin(Call::lasting(FOREVER)).await;
    let (gateway, backend) = (&rig.gateway, rig.backend(call.provider));
    let second = async {
        gateway.await_backend(backend, "state", "draining").await;
        gateway.drain(backend, "timeout=100ms").await
    };
    let (first, second) = tokio::join!(gateway.drain(backend, "timeout=1h"), second);

    assert_eq!(first.verdict("forced")["cut"], 1);
    assert_eq!(second.verdict("forced")["cut"], 1);
    let afresh = gateway.drain(backend, "").await;
    assert_eq!(afresh.verdict("clean")["cut"], 0);
}

#[tokio::test]
async fn a_drain_outlives_the_request_that_asked_for_it() {
    let rig = Rig::start(Protocol::Dubbo, 2, "").await;
    let call = rig.begin(Call::lasting(FOREVER)).await;
    let (gateway, backend) = (&rig.gateway, rig.backend(call.provider));
    tokio::select! {
        _ = gateway.drain(backend, "timeout=400ms") => {}
        () = gateway.await_backend(backend, "state", "draining") => {}
    }
    call.outcome().await.unwrap_err();
    gateway.await_backend(backend, "state", "drained").await;
}

#[tokio::test]
async fn of_two_drains_racing_for_the_last_two_backends_one_is_refused() {
    let rig = Rig::start(Protocol::Dubbo, 2, "").await;
    let gateway = &rig.gateway;
    let load = rig.load().start();
    for _ in 0..20 {
        let (a, b) = (rig.backend(0), rig.backend(1));
        let (a, b) = tokio::join!(gateway.drain(a, ""), gateway.drain(b, ""));
        let (winner, won, refused) = if a.status == 200 {
            (0, a, b)
        } else {
            (1, b, a)
        };
        won.verdict("clean");
        assert_eq!(refused.status, 409, "{refused:?}");
        assert!(refused.json["error"].as_str().unwrap().contains("force"));
        gateway.resume(rig.backend(winner)).await;
    }
    assert!(load.advance(1).await);
    rig.assert_unharmed(load).await;
}

#[tokio::test]
async fn a_backend_in_two_pools_drains_from_both() {
    let (shared, spare) = (free_address(), free_address());
    let mut providers = Vec::new();
    for address in [shared, spare] {
        providers.push(Provider::start(Protocol::Dubbo, address).await.unwrap());
    }
    let side = free_address();
    let settings = format!(
        "listener.side = {{ listen = '{side}', protocol = 'dubbo', pool = 'other' }}
         pool.other = {{ backends = ['{shared}', '{spare}'], warmup = '0s' }}"
    );
    let rig = Rig::around(Protocol::Dubbo, providers, &[], &settings).await;
    let loads = [rig.load().start(), Load::new(Protocol::Dubbo, side).start()];
    eventually("calls", async || rig.providers[0].seen().calls > 10).await;

    rig.gateway.drain(shared, "").await.verdict("clean");
    let calls = rig.providers[0].seen().calls;
    for load in loads {
        assert!(load.advance(20).await);
        rig.assert_unharmed(load).await;
    }
    assert_eq!(rig.providers[0].seen().calls, calls);
}
