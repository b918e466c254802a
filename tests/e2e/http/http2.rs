//! HTTP/2 on either side.

use bytes::Bytes;
use ebbgate::demo::{Load, Protocol, Protocol::Http1, Protocol::Http2};
use ebbgate_tests::{Rig, for_protocols};
use h2::Reason;

use super::peers::{Frame, GET, Stage, Streams, head_of, read, text_of};

for_protocols!(large_bodies_pass_from_either_version_to_a_backend_of: http1, http2);
async fn large_bodies_pass_from_either_version_to_a_backend_of(protocol: Protocol) {
    let rig = Rig::start(protocol, 1, "").await;
    for (client, depth) in [(Http1, 1), (Http2, 3)] {
        let load = Load {
            links: 1,
            depth,
            request_size: 700_000,
            reply_size: 700_000,
            ..Load::new(client, rig.address)
        }
        .start();
        assert!(load.advance(6).await);
        rig.assert_unharmed(load).await;
    }
}

#[tokio::test]
async fn a_request_is_framed_anew_for_an_http1_backend() {
    let mut stage = Stage::start(Http1, 1, "").await;
    let client = Streams::connect(stage.rig.address).await;
    let response = client.post("/a", &[("cookie", "a=1"), ("cookie", "b=2")], "hi");
    let mut backend = stage.link().await;
    let head = backend.head().await;
    assert!(
        head.starts_with("POST /a HTTP/1.1\r\nhost: front\r\ncookie: a=1; b=2\r\n"),
        "{head}"
    );
    assert_eq!(backend.head().await, "2\r\nhi\r\n0\r\n\r\n");
    backend.send("HTTP/1.0 200 OK\r\n\r\nuntil the close").await;
    drop(backend);
    assert_eq!(text_of(response).await, "until the close");
}

#[tokio::test]
async fn a_body_of_known_length_is_whole_for_an_http1_client_only_when_its_stream_has_ended() {
    let mut stage = Stage::start(Http2, 1, "").await;
    for ends in [true, false] {
        let mut client = stage.ask(GET).await;
        let head = http::Response::builder()
            .header("content-length", 2)
            .body(());
        let mut body = stage
            .stream()
            .await
            .respond
            .send_response(head.unwrap(), false)
            .unwrap();
        body.send_data(Bytes::from("ok"), false).unwrap();
        client.head().await;
        if ends {
            body.send_data(Bytes::new(), true).unwrap();
            assert_eq!(client.take(2).await, b"ok");
        } else {
            body.send_reset(Reason::INTERNAL_ERROR);
            client.rest().await.unwrap_err();
        }
    }
}

#[tokio::test]
async fn a_stream_above_a_backends_goaway_is_replayed_if_its_body_was_kept() {
    let mut stage = Stage::start(Http2, 2, "limits.replay = '1KiB'").await;
    let client = Streams::connect(stage.rig.address).await;
    let turn_away = async |stage: &mut Stage| {
        let mut link = stage.link().await;
        link.accept_http2().await;
        link.frame(|frame| frame.kind == Frame::DATA && frame.flags & Frame::END_STREAM != 0)
            .await;
        link.send(Frame::encode(Frame::GOAWAY, 0, 0, &[0; 8])).await;
        link
    };

    let response = client.post("/", &[], vec![0; 1025]);
    let _link = turn_away(&mut stage).await;
    let mut response = head_of(response).await;
    assert_eq!(response.status(), 503);
    assert!(
        read(response.body_mut())
            .await
            .unwrap()
            .0
            .ends_with(b"too long to send again\n")
    );

    let response = client.post("/", &[], vec![7; 1024]);
    let link = turn_away(&mut stage).await;
    let mut served = stage.stream().await;
    assert_ne!(served.backend, link.local());
    assert_eq!(read(served.request.body_mut()).await.unwrap().0, [7; 1024]);
    served.reply("done");
    assert_eq!(text_of(response).await, "done");
}

#[tokio::test]
async fn a_stream_that_a_backends_goaway_covers_is_never_replayed() {
    let mut stage = Stage::start(Http2, 2, "").await;
    let response = Streams::connect(stage.rig.address)
        .await
        .post("/", &[], "once");
    let mut link = stage.link().await;
    link.accept_http2().await;
    link.frame(|frame| frame.kind == Frame::DATA).await;
    link.send(Frame::encode(
        Frame::GOAWAY,
        0,
        0,
        &[0, 0, 0, 1, 0, 0, 0, 2],
    ))
    .await;
    drop(link);
    assert_eq!(head_of(response).await.status(), 502);
    stage.assert_no_link();
}

#[tokio::test]
async fn only_a_refused_stream_is_sent_elsewhere() {
    let mut stage = Stage::start(Http2, 2, "").await;
    let response = Streams::connect(stage.rig.address)
        .await
        .post("/", &[], "body");
    let mut first = stage.stream().await;
    first.respond.send_reset(Reason::REFUSED_STREAM);
    let mut second = stage.stream().await;
    assert_ne!(first.backend, second.backend);
    second.respond.send_reset(Reason::INTERNAL_ERROR);
    assert_eq!(head_of(response).await.status(), 502);
}

#[tokio::test]
async fn another_link_opens_at_a_backends_stream_limit() {
    let mut stage = Stage::start(Http2, 1, "").await;
    stage.server.max_concurrent_streams(2);
    let client = Streams::connect(stage.rig.address).await;
    let mut links = std::collections::BTreeSet::new();
    for _ in 0..2 {
        let responses = [(); 5].map(|()| client.post("/", &[], ""));
        let mut running = Vec::new();
        for _ in &responses {
            running.push(stage.stream().await);
        }
        links.extend(running.iter().map(|served| served.peer));
        running.iter_mut().for_each(|served| served.reply("ok"));
        for response in responses {
            assert_eq!(text_of(response).await, "ok");
        }
        assert_eq!(links.len(), 3);
    }
}

#[tokio::test]
async fn a_reset_passes_both_ways_and_never_ends_a_body() {
    let mut stage = Stage::start(Http2, 1, "").await;
    let client = Streams::connect(stage.rig.address).await;
    let (_response, mut upload) = client.open("/", &[]);
    let mut served = stage.stream().await;
    upload.send_reset(Reason::NO_ERROR);
    assert_eq!(served.reset().await, Reason::CANCEL);
    stage.await_backend(stage.backends[0], "in_flight", 0).await;

    let response = client.post("/", &[], "");
    let mut body = stage.stream().await.begin();
    body.send_data(Bytes::from("part"), false).unwrap();
    let mut response = head_of(response).await;
    body.send_reset(Reason::NO_ERROR);
    assert_eq!(
        read(response.body_mut()).await.unwrap_err().reason(),
        Some(Reason::INTERNAL_ERROR)
    );
}
