//! The Dubbo proxy, with peers that misbehave or go past a limit. Only the link at fault suffers.

use std::collections::BTreeSet;

use ebbgate::demo::{Call, Protocol};
use ebbgate::proxy::dubbo::codec::{self, Event, HEADER_LEN, MAX_PAYLOAD, Serialization, status};
use ebbgate_tests::dubbo::{Link, Puppet, call_header, request};
use ebbgate_tests::{FOREVER, Rig, eventually, soon};
use tokio::io::AsyncWriteExt;

const HESSIAN2: Serialization = Serialization::HESSIAN2;

#[tokio::test]
async fn garbage_and_truncated_frames_end_only_their_own_link() {
    let settings = "workers = 1\nlistener.front.head_timeout = '1s'";
    let rig = Rig::start(Protocol::Dubbo, 1, settings).await;
    let load = rig.load().start();
    let whole = request(1, HESSIAN2, Call::quick(), true);
    let truncated = &whole[..whole.len() - 1];

    let mut stalled = Link::connect(rig.address).await;
    stalled.write(truncated).await;
    let mut garbage = Link::connect(rig.address).await;
    garbage
        .write(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        .await;
    garbage.until_closed().await;
    for length in [1, HEADER_LEN, truncated.len()] {
        let mut cut = Link::connect(rig.address).await;
        cut.write(&whole[..length]).await;
        cut.socket.shutdown().await.unwrap();
        assert!(cut.until_closed().await.is_empty());
    }
    stalled.until_closed().await;

    let report = rig.assert_unharmed(load).await;
    assert_eq!(report.disconnects, 0);
    assert_eq!(rig.calls(), report.answers.len());
    assert!(rig.providers[0].seen().last_close.is_none());
}

#[tokio::test]
async fn a_payload_at_the_limit_passes_and_a_larger_one_is_refused() {
    let (rig, mut puppet) = Puppet::behind_gateway("").await;
    let mut consumer = Link::connect(rig.address).await;
    let largest = [&call_header(1, MAX_PAYLOAD)[..], &vec![7; MAX_PAYLOAD]].concat();
    let ((), (mut upstream, call)) = tokio::join!(consumer.write(&largest), puppet.called());
    assert!(call.body == largest[HEADER_LEN..]);

    let mut greedy = Link::connect(rig.address).await;
    greedy.write(&call_header(2, MAX_PAYLOAD + 1)).await;
    let refusal = greedy.expect().await;
    assert_eq!(refusal.header.id, 2);
    assert!(refusal.error().contains("limit"), "{}", refusal.error());

    upstream
        .write(&codec::string_reply(call.header.id, HESSIAN2, "ok"))
        .await;
    assert_eq!(consumer.expect().await.header.id, 1);
}

#[tokio::test]
async fn an_oversized_reply_fails_its_call_visibly() {
    let rig = Rig::start(Protocol::Dubbo, 1, "limits.payload = '64KiB'").await;
    let mut client = rig.client().await;
    let oversized = Call {
        reply_size: 100_000,
        ..Call::quick()
    };
    let error = soon("an error", client.call(oversized)).await.unwrap_err();
    assert!(error.starts_with("status"), "{error}");
    client.call(Call::quick()).await.unwrap();
}

#[tokio::test]
async fn a_declared_length_takes_no_memory_until_its_bytes_arrive() {
    let rig = Rig::start(Protocol::Dubbo, 1, "workers = 1").await;
    rig.call().await;
    let process = procfs::process::Process::new(rig.gateway.pid().await as i32).unwrap();
    let reserved_kib = || process.status().unwrap().vmdata.unwrap();
    let before = reserved_kib();
    let mut links = Vec::new();
    for id in 0..300 {
        links.push(Link::connect(rig.address).await);
        links[id].write(&call_header(1, MAX_PAYLOAD)).await;
    }
    rig.call().await;
    // Reserving what they declared would take 2.3 GiB.
    let grown = reserved_kib().saturating_sub(before);
    assert!(grown < 256 << 10, "grew by {grown} KiB");
}

#[tokio::test]
async fn a_reply_with_an_unknown_id_reaches_nobody() {
    let (rig, mut puppet) = Puppet::behind_gateway("").await;
    let mut consumer = Link::connect(rig.address).await;
    let call = Call::quick();
    consumer.send(1, call).await;
    let (mut upstream, request) = puppet.called().await;
    let id = request.header.id;
    for stray in [id.wrapping_add(1), id ^ (1 << 40), u64::MAX] {
        upstream
            .write(&codec::string_reply(stray, HESSIAN2, "stray"))
            .await;
    }
    upstream.answer(&request).await;
    assert_eq!(consumer.expect().await.reply().id, call.id);

    // A repeated reply must not be taken for that of the next call.
    let next = Call::quick();
    consumer.send(2, next).await;
    let second = upstream.expect().await;
    upstream.answer(&request).await;
    upstream.answer(&second).await;
    assert_eq!(consumer.expect().await.reply().id, next.id);
}

#[tokio::test]
async fn a_backend_that_breaks_mid_reply_yields_an_error_and_the_consumer_stays() {
    let (rig, mut puppet) = Puppet::behind_gateway("").await;
    let mut consumer = Link::connect(rig.address).await;
    for (id, fault) in (1..).zip(["close", "reset", "garbage"]) {
        consumer.send(id, Call::quick()).await;
        let (mut upstream, call) = puppet.called().await;
        let reply = codec::string_reply(call.header.id, HESSIAN2, "a reply that is cut short");
        match fault {
            "garbage" => upstream.write(b"this is not a Dubbo frame").await,
            _ => upstream.write(&reply[..reply.len() - 5]).await,
        }
        match fault {
            "reset" => upstream.socket.set_zero_linger().unwrap(),
            "garbage" => drop(upstream.until_closed().await),
            _ => {}
        }
        drop(upstream);

        let failure = consumer.expect().await;
        assert_eq!(failure.header.id, id, "{fault}");
        assert!(!failure.error().is_empty());
        rig.gateway.resume(puppet.address).await;
    }
}

#[tokio::test]
async fn a_consumer_that_stops_reading_stalls_neither_the_shared_link_nor_a_drain() {
    let settings = "workers = 1\npool.back.when_empty = 'hold'";
    let rig = Rig::start(Protocol::Dubbo, 1, settings).await;
    let mut slow = Link::connect(rig.address).await;
    let large = |_| Call {
        reply_size: 500_000,
        ..Call::quick()
    };
    let calls: Vec<_> = (0..32).map(large).collect();
    let frames = calls
        .iter()
        .map(|call| request(call.id, HESSIAN2, *call, true));
    slow.write(&frames.collect::<Vec<_>>().concat()).await;
    eventually("every call to run", async || rig.calls() == calls.len()).await;

    rig.call().await;
    let verdict = rig.gateway.drain(rig.backend(0), "force=true&timeout=20s");
    verdict.await.verdict("clean");
    for call in calls {
        assert_eq!(slow.expect().await.reply().id, call.id);
    }
}

#[tokio::test]
async fn replies_past_the_buffer_limit_of_a_consumer_that_does_not_read_become_errors() {
    const CALLS: u64 = 400;
    let text = "x".repeat(60_000);
    // A result, and an error that the gateway must write anew.
    for status in [status::OK, status::SERVICE_ERROR] {
        let settings = "limits = { payload = '1MiB', buffered_per_link = '2MiB' }";
        let (rig, mut puppet) = Puppet::behind_gateway(settings).await;
        let mut deaf = Link::connect(rig.address).await;
        let calls = (0..CALLS).flat_map(|id| call_header(id, 0));
        deaf.write(&calls.collect::<Vec<_>>()).await;
        let (mut upstream, first) = puppet.called().await;
        let mut ids = vec![first.header.id];
        for _ in 1..CALLS {
            ids.push(upstream.expect().await.header.id);
        }
        for id in ids {
            let reply = codec::error_reply(id, Serialization::FASTJSON2, status, &text);
            upstream.write(&reply).await;
        }
        rig.gateway
            .await_backend(puppet.address, "in_flight", 0)
            .await;

        let mut statuses = BTreeSet::new();
        for _ in 0..CALLS {
            statuses.insert(deaf.expect().await.header.status);
        }
        assert_eq!(statuses, [status, status::BAD_RESPONSE].into());
    }
}

#[tokio::test]
async fn a_listeners_deadline_counts_every_reply_that_it_cuts_short() {
    let rig = Rig::start(Protocol::Dubbo, 1, "").await;
    // Whatever the sockets take, some of these leave little in the gateway, and some much.
    let mut consumers = Vec::new();
    for reply_size in (1..=16).map(|step| step * 500_000) {
        let mut slow = Link::connect(rig.address).await;
        let call = Call {
            reply_size,
            ..Call::quick()
        };
        slow.send(1, call).await;
        soon("the reply to begin", slow.socket.readable())
            .await
            .unwrap();
        consumers.push(slow);
    }
    let verdict = rig.gateway.post("/v1/listeners/front/drain?timeout=50ms");
    let verdict = verdict.await.verdict("forced");

    let mut lost = 0;
    for slow in &mut consumers {
        let frames = slow.until_closed().await;
        lost += u64::from(frames.iter().all(|frame| frame.header.is_request()));
    }
    assert!(
        verdict["cut"].as_u64() >= Some(lost),
        "{lost} lost: {verdict}"
    );
}

#[tokio::test]
async fn a_provider_that_does_not_read_is_not_answered_without_bound() {
    const BEATS: usize = 32;
    let (rig, mut puppet) = Puppet::behind_gateway("").await;
    let mut consumer = Link::connect(rig.address).await;
    // A callback gives the consumer a link of its own, which closes when it leaves.
    let body = b"sys_callback_arg-0";
    consumer
        .write(&[&call_header(1, body.len())[..], body].concat())
        .await;
    let (mut upstream, call) = puppet.called().await;
    let mut heartbeat = [&call_header(7, 1 << 20)[..], &vec![0; 1 << 20]].concat();
    heartbeat[2] = codec::event_frame(Event::Heartbeat, HESSIAN2, 7)[2];
    upstream.write(&heartbeat.repeat(BEATS)).await;
    upstream
        .write(&codec::string_reply(call.header.id, HESSIAN2, "ok"))
        .await;
    assert_eq!(consumer.expect().await.header.id, 1);

    drop(consumer);
    let answered = upstream.until_closed().await.len();
    assert!((1..BEATS).contains(&answered), "{answered} answers");
}

#[tokio::test]
async fn calls_past_the_limit_for_a_link_are_refused_at_once() {
    let rig = Rig::start(Protocol::Dubbo, 1, "limits.calls_per_link = 4").await;
    let mut consumer = Link::connect(rig.address).await;
    for id in 1..=5 {
        consumer.send(id, Call::lasting(FOREVER)).await;
    }
    let refusal = consumer.expect().await;
    assert_eq!(refusal.header.id, 5);
    assert!(refusal.error().contains("limit"), "{}", refusal.error());
    rig.call().await;
}
