//! Balancing, warm-up, health and failover.

use std::time::{Duration, Instant};

use ebbgate::demo::{Call, Load, Protocol, Provider};
use ebbgate_tests::{FOREVER, Rig, eventually, for_protocols, free_address, provider};

for_protocols!(round_robin_follows_weights: tcp, dubbo);
async fn round_robin_follows_weights(protocol: Protocol) {
    let rig = weighted_3_to_1(protocol, "round_robin").await;
    for _ in 0..40 {
        rig.call().await;
    }
    let light = rig.providers[1].seen().calls;
    assert!((9..=11).contains(&light), "{light} of 40");
}

for_protocols!(least_active_keeps_running_calls_in_proportion_to_weights: tcp, dubbo);
async fn least_active_keeps_running_calls_in_proportion_to_weights(protocol: Protocol) {
    let rig = weighted_3_to_1(protocol, "least_active").await;
    let mut calls = Vec::new();
    for _ in 0..40 {
        calls.push(rig.begin(Call::lasting(FOREVER)).await);
    }
    let light = rig.providers[1].seen().running;
    assert!((8..=12).contains(&light), "{light} of 40");
}

#[tokio::test]
async fn least_active_avoids_a_busy_backend() {
    let rig = Rig::start(Protocol::Dubbo, 2, "workers = 1").await;
    let busy = rig.begin(Call::lasting(FOREVER)).await;
    for _ in 0..20 {
        assert_ne!(rig.call().await, busy.provider);
    }
}

#[tokio::test]
async fn every_return_ramps_up_from_the_moment_of_readiness() {
    const WARMUP: Duration = Duration::from_millis(1200);
    let settings = "pool.back = { warmup = '1200ms', check_interval = '30ms' }";
    let mut rig = Rig::start(Protocol::Dubbo, 2, settings).await;
    let (a, b) = (rig.backend(0), rig.backend(1));
    rig.gateway.await_backend(b, "state", "active").await;

    rig.gateway.drain(a, "").await.verdict("clean");
    rig.providers[0].kill().await;
    let resume = format!("/v1/backends/{a}/resume");
    rig.gateway.post(&resume).await.ok();
    // A ramp that began at the resume would be over by the time the provider is up.
    tokio::time::sleep(WARMUP).await;
    for _ in ["after a resume", "after a crash"] {
        rig.providers[0].kill().await;
        rig.gateway.await_backend(a, "healthy", false).await;
        let load = Load {
            links: 8,
            delay: Duration::from_millis(10),
            ..rig.load()
        };
        let load = load.start();
        let restarted = Instant::now();
        rig.providers[0].restart().await.unwrap();
        rig.gateway.await_backend(a, "healthy", true).await;
        rig.gateway.await_backend(a, "state", "active").await;
        let warm = Instant::now();
        assert!(warm - restarted >= WARMUP);
        assert!(load.advance(200).await);
        rig.assert_unharmed(load).await;

        let calls = |from, to| {
            let within = |provider: &Provider| {
                let runs = provider.runs().into_iter();
                runs.filter(|run| (from..to).contains(&run.at)).count()
            };
            (within(&rig.providers[0]), within(&rig.providers[1]))
        };
        let (cold, other) = calls(restarted, restarted + WARMUP / 4);
        assert!(cold <= other / 3 + 4, "a herd: {cold} beside {other}");
        let (warmed, other) = calls(warm, Instant::now());
        assert!(warmed > other / 2, "starved: {warmed} beside {other}");
    }
}

for_protocols!(a_refused_connect_fails_over_and_ejects_the_backend: tcp, http1, grpc, dubbo);
async fn a_refused_connect_fails_over_and_ejects_the_backend(protocol: Protocol) {
    // No periodic check can be what notices.
    let mut rig = Rig::start(protocol, 2, "pool.back.check_interval = '1h'").await;
    rig.providers[0].kill().await;
    eventually("the backend to be ejected", async || {
        assert_eq!(rig.call().await, 1);
        rig.gateway.backend(rig.backend(0)).await["healthy"] == false
    })
    .await;
}

for_protocols!(a_backend_gets_no_call_until_its_first_check_passes: tcp, http1, dubbo);
async fn a_backend_gets_no_call_until_its_first_check_passes(protocol: Protocol) {
    let late = free_address();
    let providers = vec![provider(protocol).await];
    let settings = "pool.back.check_interval = '30ms'";
    let mut rig = Rig::around(protocol, providers, &[late], settings).await;
    let backend = rig.gateway.backend(late).await;
    assert_eq!(backend["state"], "starting");
    assert_eq!(backend["healthy"], false);

    let load = rig.load().start();
    assert!(load.advance(10).await);
    rig.providers
        .push(Provider::start(protocol, late).await.unwrap());
    rig.await_call(1).await;
    rig.assert_unharmed(load).await;
}

#[tokio::test]
async fn a_dubbo_backend_that_accepts_but_answers_no_heartbeat_is_unhealthy() {
    let mute = tokio::net::TcpListener::bind(free_address()).await.unwrap();
    let mute = mute.local_addr().unwrap();
    let providers = vec![provider(Protocol::Dubbo).await];
    let settings = "pool.back.check_timeout = '500ms'";
    let rig = Rig::around(Protocol::Dubbo, providers, &[mute], settings).await;
    assert_eq!(rig.gateway.backend(mute).await["healthy"], false);
    rig.gateway
        .await_backend(rig.backend(0), "healthy", true)
        .await;
    for _ in 0..10 {
        rig.call().await;
    }
}

#[tokio::test]
async fn a_backend_may_be_listed_and_drained_by_host_name() {
    let providers = vec![provider(Protocol::Tcp).await, provider(Protocol::Tcp).await];
    let named = format!("LocalHost:{}", providers[0].address().port());
    let settings = format!(
        "pool.back.backends = ['{named}', '{}']",
        providers[1].address()
    );
    let rig = Rig::around(Protocol::Tcp, providers, &[], &settings).await;
    eventually("a call by name", async || rig.call().await == 0).await;

    rig.gateway.drain(&named, "").await.verdict("clean");
    let backend = rig.gateway.backend(rig.backend(0)).await;
    assert_eq!(backend["state"], "drained");
}

for_protocols!(a_call_whose_backend_dies_fails_once_and_is_not_resent: tcp, http1, http2, grpc, dubbo);
async fn a_call_whose_backend_dies_fails_once_and_is_not_resent(protocol: Protocol) {
    let mut rig = Rig::start(protocol, 2, "workers = 1").await;
    // So that the doomed call goes over a reused link.
    eventually("both backends to be used", async || {
        rig.call().await;
        rig.providers.iter().all(|it| it.seen().calls > 0)
    })
    .await;
    let before = rig.calls();
    let call = rig.begin(Call::lasting(FOREVER)).await;
    rig.providers[call.provider].kill().await;

    call.outcome().await.unwrap_err();
    assert_eq!(rig.calls(), before + 1);
    rig.call().await;
}

async fn weighted_3_to_1(protocol: Protocol, balance: &str) -> Rig {
    let providers = vec![provider(protocol).await, provider(protocol).await];
    let (heavy, light) = (providers[0].address(), providers[1].address());
    let settings = format!(
        "workers = 1
         pool.back.balance = '{balance}'
         pool.back.backends = [{{ address = '{heavy}', weight = 3 }}, '{light}']"
    );
    Rig::around(protocol, providers, &[], &settings).await
}
