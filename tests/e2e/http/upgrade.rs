//! HTTP links across an upgrade.

use ebbgate::demo::{Load, Protocol, Protocol::Grpc, Protocol::Http1, Protocol::Http2};
use ebbgate_tests::for_protocols;

use super::peers::{Frame, GRPC, OK, POST, Raw, Stage, Streams, text_of};
use super::tls::Secured;

#[tokio::test]
async fn a_keep_alive_client_is_answered_wherever_the_upgrade_finds_its_post() {
    let mut stage = Stage::start(Http1, 1, "").await;
    let splits = [0, 10, POST.len() - 1, POST.len()];
    let mut clients = Vec::new();
    for split in splits {
        clients.push(stage.ask(&POST[..split]).await);
    }
    let mut backends = vec![stage.link().await, stage.link().await];
    stage.upgrade().await;
    for (client, split) in clients.iter_mut().zip(splits) {
        client.send(&POST[split..]).await;
    }
    backends.extend([stage.link().await, stage.link().await]);
    for backend in &mut backends {
        assert!(backend.message().await.ends_with("hi"));
        backend
            .send(OK.replace("OK", "OK\r\nConnection: close"))
            .await;
    }
    for client in &mut clients {
        assert!(!client.expect(200).await.contains("connection"));
    }
    stage.rig.gateway.await_processes(1).await;
    for client in &mut clients {
        client.send(POST).await;
        let mut backend = stage.link().await;
        backend.message().await;
        backend
            .send(OK.replace("OK", "OK\r\nConnection: close"))
            .await;
        client.expect(200).await;
    }
}

#[tokio::test]
async fn a_client_may_acknowledge_a_ping_ahead_of_a_stream_that_it_had_queued() {
    let mut stage = Stage::start(Http2, 1, "drain.quiet = '1m'").await;
    let mut client = Raw::connect_http2(stage.rig.address).await;
    client.send(Frame::get(1, "/silent")).await;
    let _silent = stage.stream().await;
    stage.upgrade().await;
    client.frame(|frame| frame.kind == Frame::GOAWAY).await;
    // The gateway's own PING would come before the answer to this one.
    client
        .send(Frame::encode(Frame::PING, 0, 0, b"the test"))
        .await;
    let ping = client.frame(|frame| frame.kind == Frame::PING).await;
    assert_eq!(ping.payload, &b"the test"[..]);
    client.send(Frame::get(3, "/queued")).await;
    assert_eq!(stage.stream().await.request.uri().path(), "/queued");
}

#[tokio::test]
async fn streams_that_cross_the_goaway_complete_and_a_silent_streams_client_is_told() {
    let mut stage = Stage::start(Http2, 1, "").await;
    let mut client = Raw::connect_http2(stage.rig.address).await;
    client.send(Frame::get(1, "/silent")).await;
    let mut silent = stage.stream().await;
    stage.upgrade().await;
    assert_eq!(
        client
            .frame(|frame| frame.kind == Frame::GOAWAY)
            .await
            .words(),
        [u32::MAX >> 1, 0]
    );
    let ping = client.frame(|frame| frame.kind == Frame::PING).await;

    // As on a slow link: sent before the client heard of the GOAWAY.
    client
        .send(
            [
                Frame::get(3, "/crossing"),
                Frame::encode(Frame::PING, Frame::ACK, 0, &ping.payload),
            ]
            .concat(),
        )
        .await;
    assert_eq!(
        client
            .frame(|frame| frame.kind == Frame::GOAWAY)
            .await
            .words(),
        [3, 0]
    );
    let mut crossing = stage.stream().await;
    assert_ne!(
        crossing.peer, silent.peer,
        "the old process picked a backend"
    );
    let headers = crossing.request.headers();
    assert_eq!(
        (headers.len(), headers["x-forwarded-for"].as_bytes()),
        (2, &b"127.0.0.1"[..])
    );
    for (served, stream) in [(&mut crossing, 3), (&mut silent, 1)] {
        served.reply("ok");
        let data = client.frame(|frame| frame.kind == Frame::DATA).await;
        assert_eq!((data.stream, &*data.payload), (stream, &b"ok"[..]));
    }
    client.rest().await.unwrap();
    stage.rig.gateway.await_processes(1).await;
}

#[tokio::test]
async fn a_triple_link_gets_no_notice_and_keeps_only_its_own_process_alive() {
    let mut stage = Stage::start(Grpc, 1, "").await;
    let client = Streams::connect(stage.rig.address).await;
    for round in 0..4 {
        let response = client.post("/a/B", &[GRPC, ("tri-consumer-appname", "shop")], "call");
        let mut served = stage.stream().await;
        stage.upgrade().await;
        served.reply(format!("round {round}"));
        assert_eq!(text_of(response).await, format!("round {round}"));
    }
    stage.rig.gateway.await_processes(2).await;
    drop(client);
    stage.rig.gateway.await_processes(1).await;
}

for_protocols!(tls_links_are_told_to_reconnect_and_lose_no_call: http1, grpc);
async fn tls_links_are_told_to_reconnect_and_lose_no_call(protocol: Protocol) {
    let mut secured = Secured::start(protocol, 2).await;
    let load = Load {
        target: secured.target(),
        request_size: 100,
        ..secured.rig.load()
    }
    .start();
    for _ in 0..2 {
        assert!(load.advance(12).await);
        secured.rig.gateway.upgrade().await;
        secured.rig.gateway.await_processes(1).await;
    }
    assert!(secured.rig.assert_unharmed(load).await.connects > 4);
}
