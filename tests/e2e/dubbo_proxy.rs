//! The Dubbo proxy, with well-behaved peers.

use std::time::{Duration, Instant};

use ebbgate::demo::{Call, Load, Protocol};
use ebbgate::proxy::dubbo::codec::{self, Event, Serialization, status};
use ebbgate_tests::dubbo::{Link, Puppet, request};
use ebbgate_tests::{FOREVER, Rig, eventually, provider, soon};

const HESSIAN2: Serialization = Serialization::HESSIAN2;
const FASTJSON2: Serialization = Serialization::FASTJSON2;

#[tokio::test]
async fn consumers_that_use_the_same_ids_share_a_link_and_get_their_own_replies() {
    let (rig, mut puppet) = Puppet::behind_gateway("").await;
    let mut consumers = [
        Link::connect(rig.address).await,
        Link::connect(rig.address).await,
    ];
    let calls = [Call::quick(), Call::quick()];
    consumers[0].send(7, calls[0]).await;
    let (mut upstream, first) = puppet.called().await;
    consumers[1].send(7, calls[1]).await;
    let second = upstream.expect().await;
    assert_ne!(first.header.id, second.header.id);

    upstream.answer(&second).await;
    upstream.answer(&first).await;
    for (consumer, call) in consumers.iter_mut().zip(calls) {
        let reply = consumer.expect().await;
        assert_eq!((reply.header.id, reply.reply().id), (7, call.id));
    }
}

#[tokio::test]
async fn a_frame_passes_undecoded_however_it_is_split() {
    let (rig, mut puppet) = Puppet::behind_gateway("").await;
    let mut consumer = Link::connect(rig.address).await;
    // Kryo, which the gateway cannot read.
    let frame = b"\xda\xbb\xc8\0\xff\xff\xff\xff\xff\xff\xff\xfe\0\0\0\x06opaque";
    for byte in frame {
        consumer.write(&[*byte]).await;
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    let (mut upstream, call) = puppet.called().await;
    assert_eq!((call.header.flags, &call.body[..]), (0xc8, &b"opaque"[..]));

    let id = call.header.id.to_be_bytes();
    let reply = [b"\xda\xbb\x08\x14", &id[..], b"\0\0\0\x04done"].concat();
    upstream.write(&reply).await;
    let reply = consumer.expect().await;
    assert_eq!(
        (reply.header.id, &reply.body[..]),
        (u64::MAX - 1, &b"done"[..])
    );
}

#[tokio::test]
async fn deep_pipelines_of_large_frames_stay_intact() {
    let rig = Rig::start(Protocol::Dubbo, 2, "").await;
    let load = Load {
        depth: 8,
        interval: Duration::ZERO,
        request_size: 70_000,
        reply_size: 90_000,
        ..rig.load()
    };
    let load = load.start();
    assert!(load.advance(64).await);
    rig.assert_unharmed(load).await;
}

#[tokio::test]
async fn a_consumers_heartbeat_is_answered_in_its_serialization() {
    let rig = Rig::start(Protocol::Dubbo, 1, "").await;
    let mut consumer = Link::connect(rig.address).await;
    for serialization in [HESSIAN2, FASTJSON2] {
        let heartbeat = codec::event_frame(Event::Heartbeat, serialization, 41);
        consumer.write(&heartbeat).await;
        let reply = consumer.expect().await;
        assert_eq!(reply.event(), Some(Event::Heartbeat));
        assert_eq!((reply.header.id, reply.header.status), (41, status::OK));
        assert_eq!(reply.header.serialization(), serialization);
    }
}

#[tokio::test]
async fn heartbeats_keep_an_upstream_link_alive_while_its_consumer_is_silent() {
    let (rig, mut puppet) = Puppet::behind_gateway("pool.back.heartbeat = '200ms'").await;
    let mut consumer = Link::connect(rig.address).await;
    consumer.send(1, Call::quick()).await;
    let (mut upstream, call) = puppet.called().await;
    upstream.answer(&call).await;
    consumer.expect().await.reply();

    for _ in 0..3 {
        let beat = soon("a heartbeat", upstream.read()).await.unwrap();
        assert_eq!(beat.event(), Some(Event::Heartbeat));
        upstream
            .write(&codec::heartbeat_reply(&beat.header, &beat.body))
            .await;
    }
    upstream
        .write(&codec::event_frame(Event::Heartbeat, HESSIAN2, 99))
        .await;
    assert_eq!(upstream.expect().await.header.id, 99);

    consumer.send(2, Call::quick()).await;
    let call = upstream.expect().await;
    upstream.answer(&call).await;
    assert_eq!(consumer.expect().await.header.id, 2);
}

#[tokio::test]
async fn a_link_that_is_busy_with_one_way_calls_still_asks_for_heartbeats() {
    // Nothing else makes its provider speak, and a provider that stays silent loses the link.
    let (rig, mut puppet) = Puppet::behind_gateway("pool.back.heartbeat = '1s'").await;
    let mut consumer = Link::connect(rig.address).await;
    let call = request(1, HESSIAN2, Call::quick(), false);
    consumer.write(&call).await;
    let (mut upstream, _) = puppet.called().await;
    eventually("a heartbeat among the calls", async || {
        consumer.write(&call).await;
        upstream.read().await.unwrap().event() == Some(Event::Heartbeat)
    })
    .await;
}

#[tokio::test]
async fn a_one_way_call_is_delivered_and_holds_a_drain_for_quiet() {
    let rig = Rig::start(Protocol::Dubbo, 2, "drain.quiet = '400ms'").await;
    let mut consumer = Link::connect(rig.address).await;
    let (call, sent) = (Call::quick(), Instant::now());
    consumer.write(&request(1, HESSIAN2, call, false)).await;
    let backend = rig.backend(rig.await_run(call).await);

    rig.gateway.drain(backend, "").await.verdict("clean");
    assert!(sent.elapsed() >= Duration::from_millis(400));
    consumer.send(2, Call::quick()).await;
    assert_eq!(consumer.expect().await.header.id, 2);
}

#[tokio::test]
async fn a_vanished_consumers_call_counts_until_its_reply() {
    let (rig, mut puppet) = Puppet::behind_gateway("pool.back.when_empty = 'hold'").await;
    let mut consumer = Link::connect(rig.address).await;
    consumer.send(1, Call::quick()).await;
    let (mut upstream, abandoned) = puppet.called().await;
    drop(consumer);

    // The shared link serves on, and this round trip shows that the gateway has seen the close.
    let mut other = Link::connect(rig.address).await;
    other.send(1, Call::quick()).await;
    let call = upstream.expect().await;
    upstream.answer(&call).await;
    other.expect().await.reply();

    let (gateway, backend) = (&rig.gateway, puppet.address);
    let finish = async {
        gateway.await_backend(backend, "state", "draining").await;
        assert_eq!(gateway.backend(backend).await["in_flight"], 1);
        upstream.answer(&abandoned).await;
    };
    let (verdict, ()) = tokio::join!(gateway.drain(backend, "force=true&timeout=1m"), finish);
    assert_eq!(verdict.verdict("clean")["finished"], 1);
}

#[tokio::test]
async fn a_call_that_is_never_answered_expires() {
    let (rig, mut puppet) = Puppet::behind_gateway("pool.back.response_timeout = '300ms'").await;
    let mut consumer = Link::connect(rig.address).await;
    let sent = Instant::now();
    consumer.send(5, Call::quick()).await;
    let _unanswered = puppet.called().await;

    let reply = consumer.expect().await;
    assert!(sent.elapsed() >= Duration::from_millis(300));
    assert_eq!(
        (reply.header.id, reply.header.status),
        (5, status::SERVER_TIMEOUT)
    );
    rig.gateway
        .await_backend(puppet.address, "in_flight", 0)
        .await;
}

#[tokio::test]
async fn the_time_that_a_call_is_held_is_not_taken_from_its_response_timeout() {
    const TIMEOUT: Duration = Duration::from_millis(400);
    let settings = "pool.back = { response_timeout = '400ms', when_empty = 'hold' }";
    let (rig, mut puppet) = Puppet::behind_gateway(settings).await;
    let verdict = rig.gateway.drain(puppet.address, "force=true").await;
    verdict.verdict("clean");
    let mut consumer = Link::connect(rig.address).await;
    consumer.send(5, Call::quick()).await;
    tokio::time::sleep(TIMEOUT).await;

    let resumed = Instant::now();
    rig.gateway.resume(puppet.address).await;
    let _unanswered = puppet.called().await;
    let reply = consumer.expect().await;
    assert_eq!(reply.header.status, status::SERVER_TIMEOUT);
    assert!(resumed.elapsed() >= TIMEOUT);
}

#[tokio::test]
async fn the_gateways_own_errors_are_in_each_callers_serialization() {
    let rig = Rig::start(Protocol::Dubbo, 1, "pool.back.when_empty = 'hold'").await;
    let mut consumer = Link::connect(rig.address).await;
    for serialization in [HESSIAN2, FASTJSON2] {
        let call = Call::lasting(FOREVER);
        let id = serialization.0.into();
        consumer
            .write(&request(id, serialization, call, true))
            .await;
        rig.await_run(call).await;
    }
    let verdict = rig.gateway.drain(rig.backend(0), "force=true&timeout=50ms");
    assert_eq!(verdict.await.verdict("forced")["cut"], 2);
    for _ in 0..2 {
        let reply = consumer.expect().await;
        assert_eq!(u64::from(reply.header.serialization().0), reply.header.id);
        assert!(reply.error().contains("drain"), "{}", reply.error());
    }
}

#[tokio::test]
async fn a_providers_error_is_re_encoded_for_the_caller() {
    let (rig, mut puppet) = Puppet::behind_gateway("").await;
    let mut consumer = Link::connect(rig.address).await;
    consumer.send(3, Call::quick()).await;
    let (mut upstream, call) = puppet.called().await;
    let error = codec::error_reply(call.header.id, FASTJSON2, status::SERVICE_ERROR, "boom");
    upstream.write(&error).await;

    let reply = consumer.expect().await;
    assert_eq!(reply.header.serialization(), HESSIAN2);
    assert_eq!(reply.header.status, status::SERVICE_ERROR);
    assert_eq!(reply.error(), "boom");
}

#[tokio::test]
async fn a_call_is_resent_only_when_the_reply_proves_that_it_did_not_run() {
    const UNEXPORTED: &str =
        "org.apache.dubbo.remoting.RemotingException: Not found exported service: demo.Sample";
    for (status, message, resent) in [
        (status::THREADPOOL_EXHAUSTED, "pool is exhausted", true),
        (status::BAD_REQUEST, "Service demo.Sample not found", true),
        (status::SERVICE_ERROR, UNEXPORTED, true),
        (
            status::SERVICE_ERROR,
            "java.lang.IllegalStateException",
            false,
        ),
        (status::BAD_RESPONSE, "Failed to send response", false),
    ] {
        let puppet = Puppet::start().await;
        let providers = vec![provider(Protocol::Dubbo).await];
        let settings = "workers = 1\npool.back.balance = 'round_robin'";
        let rig = Rig::around(Protocol::Dubbo, providers, &[puppet.address], settings).await;
        let mut client = rig.client().await;
        let mut refusals = 0;
        let mut failures = 0;
        let calls = async {
            for _ in 0..4 {
                failures += usize::from(client.call(Call::quick()).await.is_err());
            }
        };
        tokio::select! {
            () = soon("four calls", calls) => {}
            () = refuse(puppet, status, message, &mut refusals) => {}
        }
        assert!(refusals > 0);
        assert_eq!(failures, if resent { 0 } else { refusals }, "{message}");
        assert_eq!(rig.calls(), 4 - failures, "{message}");
    }
}

#[tokio::test]
async fn a_call_that_every_backend_refuses_fails_with_the_providers_reason() {
    let (rig, puppet) = Puppet::behind_gateway("").await;
    let mut client = rig.client().await;
    let mut refusals = 0;
    let result = tokio::select! {
        result = soon("a refusal", client.call(Call::quick())) => result,
        () = refuse(puppet, status::THREADPOOL_EXHAUSTED, "no thread", &mut refusals) => panic!(),
    };
    assert_eq!(result.unwrap_err(), "status 100: no thread");
    assert!(refusals <= 5, "{refusals} attempts");
}

#[tokio::test]
async fn a_providers_readonly_is_absorbed_as_a_drain_until_it_restarts() {
    let mut rig = Rig::spawn(Protocol::Dubbo, 2, "").await;
    let load = rig.load().start();
    for _ in 0..3 {
        // A provider drops connections that come after its READONLY, so each worker must have one.
        let linked = async || rig.providers[0].seen().links >= 2;
        eventually("a link from each worker", linked).await;
        soon("a stop that waits for links", rig.providers[0].stop()).await;
        assert!(load.advance(40).await);
        rig.providers[0].restart().await.unwrap();
        rig.await_call(0).await;
    }
    let report = load.stop().await;
    for provider in &mut rig.providers {
        provider.kill().await;
    }
    report.audit(&rig.providers).assert_clean();
    assert_eq!((report.notices, report.disconnects), (0, 0));
}

/// Answers every call with an error, for ever.
async fn refuse(mut puppet: Puppet, status: u8, message: &str, refusals: &mut usize) {
    loop {
        let (mut upstream, first) = puppet.called().await;
        let mut next = Some(first);
        while let Some(call) = next {
            *refusals += 1;
            let error = codec::error_reply(call.header.id, HESSIAN2, status, message);
            upstream.write(&error).await;
            next = upstream.read_past_heartbeats().await;
        }
    }
}
