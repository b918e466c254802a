//! Timeouts, limits and bad clients.

use std::time::Duration;

use ebbgate::demo::Protocol::{Http1, Http2};
use ebbgate_tests::{Rig, eventually};
use h2::Reason;
use tokio::io::AsyncWriteExt;
use tokio::time::sleep;

use super::peers::{Frame, GET, Raw, Stage, Streams, head_of, read, text_of};

#[tokio::test]
async fn a_slow_head_and_idle_links_are_closed() {
    let settings = "listener.front = { head_timeout = '400ms', idle_timeout = '400ms' }\npool.back.idle_timeout = '200ms'";
    let mut stage = Stage::start(Http1, 1, settings).await;
    let mut idle = stage.ask(GET).await;
    let mut backend = stage.link().await;
    backend.answer().await;
    idle.expect(200).await;
    let mut mute = stage.ask("").await;
    let mut http2 = Raw::connect_http2(stage.rig.address).await;
    let mut trickle = stage.ask("GET / HTTP/1.1\r\nX: ").await;
    eventually("the trickle to be cut off", async || {
        trickle.0.write_all(b"x").await.is_err()
    })
    .await;
    for link in [&mut idle, &mut backend, &mut mute] {
        assert_eq!(link.rest().await.unwrap(), b"");
    }
    assert_eq!(
        http2
            .frame(|frame| frame.kind == Frame::GOAWAY)
            .await
            .words(),
        [0, 0]
    );
}

#[tokio::test]
async fn the_response_timeout_cuts_neither_a_slow_upload_nor_a_slow_body() {
    let mut stage = Stage::start(Http1, 1, "pool.back.response_timeout = '400ms'").await;
    let mut client = stage
        .ask("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n.")
        .await;
    let mut backend = stage.link().await;
    sleep(Duration::from_millis(500)).await;
    client.send(".").await;
    backend.message().await;
    backend
        .send("HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n")
        .await;
    sleep(Duration::from_millis(500)).await;
    backend.send(".").await;
    client.expect(200).await;

    client.send(GET).await;
    client.expect(504).await;
    backend.rest().await.unwrap_err();
}

#[tokio::test]
async fn an_upload_that_stalls_is_cut_at_the_idle_timeout() {
    let mut stage = Stage::start(Http1, 1, "listener.front.idle_timeout = '300ms'").await;
    let mut client = stage
        .ask("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n.")
        .await;
    let _backend = stage.link().await;
    client.expect(408).await;
}

#[tokio::test]
async fn heads_over_the_limit_are_refused_both_ways() {
    let mut stage = Stage::start(Http1, 1, "limits.header = '16KiB'").await;
    let header = |size| format!("X: {}\r\n\r\n", "x".repeat(size));
    stage
        .ask(&format!("GET / HTTP/1.1\r\nHost: a\r\n{}", header(17_000)))
        .await
        .expect(431)
        .await;
    let response =
        Streams::connect(stage.rig.address)
            .await
            .post("/", &[("x", &"x".repeat(17_000))], "");
    assert_eq!(head_of(response).await.status(), 431);
    stage.assert_no_link();

    let mut client = stage
        .ask(&format!("GET / HTTP/1.1\r\nHost: a\r\n{}", header(16_000)))
        .await;
    let mut backend = stage.link().await;
    backend.head().await;
    backend
        .send(format!("HTTP/1.1 200 OK\r\n{}", header(17_000)))
        .await;
    assert!(client.expect(502).await.contains("limits.header"));
}

#[tokio::test]
async fn stalled_readers_starve_nobody_and_are_bounded() {
    let settings = "limits = { payload = '1MiB', buffered_per_link = '2MiB' }";
    let mut stage = Stage::start(Http2, 1, settings).await;
    let (stalled, healthy) = (
        Streams::connect(stage.rig.address).await,
        Streams::connect(stage.rig.address).await,
    );
    let (body, mut unread, mut peer) = (bytes::Bytes::from(vec![0; 500_000]), Vec::new(), None);
    for _ in 0..30 {
        let response = stalled.post("/", &[], "");
        let mut served = stage.stream().await;
        served.reply(body.clone());
        unread.push(response);
        peer = Some(served.peer);
    }
    let response = healthy.post("/", &[], "");
    let mut served = stage.stream().await;
    served.reply(body.clone());
    assert_eq!(
        (text_of(response).await.len(), Some(served.peer)),
        (body.len(), peer)
    );

    eventually("streams to be refused", async || {
        stage.metric("ebbgate_call_errors_total", "").await > 0.0
    })
    .await;
    let mut whole = 0;
    for response in unread {
        match async { read(response.await?.body_mut()).await }.await {
            Ok((bytes, _)) => whole += usize::from(bytes == body),
            Err(error) => assert_eq!(error.reason(), Some(Reason::ENHANCE_YOUR_CALM)),
        }
    }
    assert!((5..30).contains(&whole), "{whole} bodies were whole");
}

#[tokio::test]
async fn a_client_that_keeps_cancelling_or_sends_a_large_head_is_kept_off_the_shared_link() {
    let mut stage = Stage::start(Http2, 1, "").await;
    let client = Streams::connect(stage.rig.address).await;
    let mut links = Vec::new();
    for _ in 0..40 {
        let call = client.open("/", &[]);
        let mut served = stage.stream().await;
        drop(call);
        served.reset().await;
        links.push(served.peer);
    }
    let _other = Streams::connect(stage.rig.address).await.post("/", &[], "");
    assert_eq!(stage.stream().await.peer, links[0]);
    assert_ne!(links[39], links[0]);
    let _large =
        Streams::connect(stage.rig.address)
            .await
            .post("/", &[("x", &"x".repeat(9000))], "");
    assert_ne!(stage.stream().await.peer, links[0]);
}

#[tokio::test]
async fn a_flood_of_resets_ends_only_its_own_link() {
    let rig = Rig::start(Http2, 1, "limits.calls_per_link = 100").await;
    let load = rig.load().start();
    assert!(load.advance(4).await);
    let mut flooder = Raw::connect_http2(rig.address).await;
    let pair = |stream| {
        [
            Frame::get(stream, "/"),
            Frame::encode(Frame::RESET, 0, stream, &[0, 0, 0, 8]),
        ]
        .concat()
    };
    flooder
        .send(
            (0..5000)
                .flat_map(|count| pair(2 * count + 1))
                .collect::<Vec<_>>(),
        )
        .await;
    let goaway = flooder.frame(|frame| frame.kind == Frame::GOAWAY).await;
    assert_eq!(goaway.words()[1], u32::from(Reason::ENHANCE_YOUR_CALM));
    assert!(load.advance(4).await);
    rig.assert_unharmed(load).await;
}
