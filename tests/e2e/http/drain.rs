//! What HTTP clients see of a drain.

use std::time::Duration;

use ebbgate::demo::{Call, Protocol, Protocol::Http1, Protocol::Http2};
use ebbgate_tests::{Rig, for_protocols, soon};

use super::peers::{Frame, GET, OK, Raw, Stage, Streams, head_of};

const DRAIN_LISTENER: &str = "/v1/listeners/front/drain";

#[tokio::test]
async fn a_request_is_held_until_its_last_byte_and_then_its_link_closes() {
    let mut stage = Stage::start(Http1, 2, "").await;
    let mut client = stage.ask(GET).await;
    let mut backend = stage.link().await;
    backend.head().await;
    backend.send(&OK[..OK.len() - 1]).await;
    let (api, address) = (stage.api.clone(), backend.local());
    let drain = tokio::spawn(async move { api.drain(address, "timeout=1h").await });
    stage.await_backend(address, "state", "draining").await;
    assert_eq!(stage.backend(address).await["in_flight"], 1);

    backend.send("k").await;
    assert!(!client.expect(200).await.contains("connection"));
    assert_eq!(backend.rest().await.unwrap(), b"");
    drop(backend);
    let verdict = drain.await.unwrap().verdict("clean");
    assert_eq!(
        (&verdict["finished"], &verdict["idle_closed"]),
        (&1.into(), &0.into())
    );
}

#[tokio::test]
async fn the_deadline_answers_503_or_aborts_even_for_a_client_that_does_not_read() {
    let mut stage = Stage::start(Http1, 1, "pool.back.when_empty = 'hold'").await;
    let mut waiting = stage.ask(GET).await;
    let _silent = stage.link().await;
    let mut stalled = stage.ask(GET).await;
    let mut firehose = stage.link().await;
    firehose.send("HTTP/1.1 200 OK\r\n\r\n").await;
    tokio::spawn(
        async move { tokio::io::copy(&mut tokio::io::repeat(b'.'), &mut firehose.0).await },
    );
    stalled.head().await;

    let verdict = stage
        .drain(stage.backends[0], "timeout=500ms&force=true")
        .await;
    assert_eq!(verdict.verdict("forced")["cut"], 2);
    assert!(waiting.expect(503).await.contains("deadline"));
    stalled.rest().await.unwrap_err();
}

#[tokio::test]
async fn a_listeners_drain_closes_a_link_with_its_next_response_or_when_it_is_quiet() {
    let mut stage = Stage::start(Http1, 1, "").await;
    let mut idle = stage.ask(GET).await;
    let mut backend = stage.link().await;
    backend.answer().await;
    idle.expect(200).await;
    let mut busy = stage.ask(GET).await;
    backend.head().await;

    let clients = async {
        assert_eq!(idle.rest().await.unwrap(), b"");
        backend.send(OK).await;
        assert!(busy.expect(200).await.contains("connection: close"));
        assert_eq!(busy.rest().await.unwrap(), b"");
    };
    let verdict = tokio::join!(stage.post(DRAIN_LISTENER), clients)
        .0
        .verdict("clean");
    assert_eq!(verdict["finished"], 1);
    assert_eq!(stage.metric("ebbgate_notices_total", "").await, 1.0);
}

#[tokio::test]
async fn a_listeners_deadline_answers_every_stream() {
    let mut stage = Stage::start(Http2, 1, "").await;
    let client = Streams::connect(stage.rig.address).await;
    let responses = [(); 2].map(|()| client.post("/", &[], ""));
    let mut running = [stage.stream().await, stage.stream().await];
    let verdict = stage.post(&format!("{DRAIN_LISTENER}?timeout=200ms")).await;
    assert_eq!(verdict.verdict("forced")["cut"], 2);
    for (response, served) in responses.into_iter().zip(&mut running) {
        assert_eq!(head_of(response).await.status(), 503);
        served.reset().await;
    }
}

#[tokio::test]
async fn a_client_that_never_acknowledges_the_goaway_is_closed_when_quiet() {
    let rig = Rig::start(Http2, 1, "").await;
    let mut client = Raw::connect_http2(rig.address).await;
    client.send(Frame::get(1, "/")).await;
    client.frame(|frame| frame.kind == Frame::DATA).await;
    rig.gateway.post(DRAIN_LISTENER).await.verdict("clean");
    for last in [u32::MAX >> 1, 1] {
        client
            .frame(|frame| frame.kind == Frame::GOAWAY && frame.words() == [last, 0])
            .await;
    }
    assert_eq!(client.rest().await.unwrap(), b"");
}

for_protocols!(a_large_upload_is_held_while_a_sole_backend_restarts: http1, http2, grpc);
async fn a_large_upload_is_held_while_a_sole_backend_restarts(protocol: Protocol) {
    let mut rig = Rig::start(protocol, 1, "pool.back.when_empty = 'hold'").await;
    let load = rig.load().start();
    assert!(load.advance(8).await);
    rig.gateway
        .drain(rig.backend(0), "force=true")
        .await
        .verdict("clean");
    rig.providers[0].kill().await;

    let mut client = rig.client().await;
    let mut held = Box::pin(client.call(Call {
        request_size: 300_000,
        ..Call::quick()
    }));
    tokio::time::timeout(Duration::from_millis(100), &mut held)
        .await
        .unwrap_err();
    rig.providers[0].restart().await.unwrap();
    rig.gateway.resume(rig.backend(0)).await;
    soon("the held call", held).await.unwrap();
    assert!(load.advance(8).await);
    let report = rig.assert_unharmed(load).await;
    assert_eq!((report.disconnects, report.notices), (0, 0));
}
