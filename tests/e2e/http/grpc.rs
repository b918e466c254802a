//! gRPC's and Triple's own rules.

use bytes::Bytes;
use ebbgate::demo::Protocol::Grpc;
use ebbgate_tests::{eventually, soon};
use h2::Reason;
use http::{HeaderMap, Response};

use super::peers::{GRPC, Stage, Streams, head_of, read};

const MESSAGE: &[u8] = b"\0\0\0\0\x02hi";

#[tokio::test]
async fn the_deadline_cuts_an_endless_stream_and_spares_its_siblings() {
    let mut stage = Stage::start(Grpc, 2, "").await;
    let client = Streams::connect(stage.rig.address).await;
    let mut calls = Vec::new();
    for path in ["/feed/Endless", "/feed/Sibling"] {
        let response = client.post(path, &[GRPC], MESSAGE);
        let mut served = stage.stream().await;
        let mut body = served.begin();
        body.send_data(Bytes::from(MESSAGE), false).unwrap();
        calls.push((served, body, head_of(response).await));
    }
    let [(endless, _, cut), (sibling, body, spared)] = &mut calls[..] else {
        unreachable!()
    };
    assert_ne!(endless.backend, sibling.backend);

    stage
        .drain(endless.backend, "timeout=1h&wait=false")
        .await
        .ok();
    eventually("status to name the stream", async || {
        stage.backend(endless.backend).await["blockers"]
            .to_string()
            .contains("gRPC call /feed/Endless")
    })
    .await;
    assert_eq!(
        stage
            .drain(endless.backend, "timeout=200ms")
            .await
            .verdict("forced")["cut"],
        1
    );
    let (messages, trailers) = read(cut.body_mut()).await.unwrap();
    assert_eq!(
        (&*messages, trailers["grpc-status"].as_bytes()),
        (MESSAGE, &b"14"[..])
    );

    let done = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
    body.send_trailers(done.clone()).unwrap();
    assert_eq!(
        read(spared.body_mut()).await.unwrap(),
        (MESSAGE.to_vec(), done)
    );
}

#[tokio::test]
async fn a_cut_inside_a_message_is_a_reset() {
    let mut stage = Stage::start(Grpc, 2, "").await;
    let response = Streams::connect(stage.rig.address)
        .await
        .post("/a/B", &[GRPC], MESSAGE);
    let mut served = stage.stream().await;
    let mut body = served.begin();
    body.send_data(Bytes::from(&MESSAGE[..6]), false).unwrap();
    let mut response = head_of(response).await;
    soon("half a message", response.body_mut().data())
        .await
        .unwrap()
        .unwrap();
    stage
        .drain(served.backend, "timeout=50ms")
        .await
        .verdict("forced");
    assert!(read(response.body_mut()).await.unwrap_err().is_reset());
}

#[tokio::test]
async fn grpc_timeout_is_passed_on_and_enforced() {
    let mut stage = Stage::start(Grpc, 1, "").await;
    let client = Streams::connect(stage.rig.address).await;
    let _patient = client.post(
        "/a/B",
        &[
            GRPC,
            ("grpc-timeout", "99999999H"),
            ("tri-service-group", "g"),
        ],
        MESSAGE,
    );
    let patient = stage.stream().await;
    let headers = patient.request.headers();
    assert_eq!(
        ["grpc-timeout", "te", "tri-service-group"].map(|name| &headers[name]),
        ["99999999H", "trailers", "g"]
    );

    let hasty = client.post("/a/B", &[GRPC, ("grpc-timeout", "300m")], MESSAGE);
    assert_eq!(stage.stream().await.reset().await, Reason::CANCEL);
    assert_eq!(head_of(hasty).await.headers()["grpc-status"], "4");
    stage.await_backend(stage.backends[0], "in_flight", 1).await;
}

#[tokio::test]
async fn a_call_that_no_provider_has_exported_tries_each_and_keeps_their_answer() {
    let mut stage = Stage::start(Grpc, 2, "").await;
    let response = Streams::connect(stage.rig.address)
        .await
        .post("/a/B", &[GRPC], MESSAGE);
    let mut tried = Vec::new();
    for _ in 0..2 {
        let mut served = stage.stream().await;
        assert_eq!(read(served.request.body_mut()).await.unwrap().0, MESSAGE);
        let head = Response::builder()
            .header("grpc-status", 12)
            .header("grpc-message", "Invoker%20for%20gRPC%20not%20found");
        served
            .respond
            .send_response(head.body(()).unwrap(), true)
            .unwrap();
        tried.push(served.backend);
    }
    assert_ne!(tried[0], tried[1]);
    assert_eq!(head_of(response).await.headers()["grpc-status"], "12");
}
