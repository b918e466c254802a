//! WebSockets, and other upgrades.

use std::time::{Duration, Instant};

use ebbgate::demo::Protocol::Http1;
use futures_util::future::join_all;

use super::peers::{Raw, Stage};

const FROM_BACKEND: &[u8] = b"\x81\x04down";
const FROM_CLIENT: &[u8] = b"\x81\x82\0\0\0\0up";
const GOING_AWAY: &[u8] = b"\x88\x02\x03\xf4";
const SOLE_BACKEND: &str = "pool.back.when_empty = 'hold'";

/// The client's end and the backend's.
async fn open(stage: &mut Stage, protocol: &str) -> (Raw, Raw) {
    let mut client = stage
        .ask(&format!(
            "GET /chat HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: {protocol}\r\n\r\n"
        ))
        .await;
    let mut backend = stage.link().await;
    let head = backend.head().await;
    assert!(
        head.contains(&format!("upgrade: {protocol}\r\n"))
            && head.contains("connection: upgrade\r\n"),
        "{head}"
    );
    let accept = format!(
        "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: {protocol}\r\n\r\n"
    );
    backend
        .send([accept.as_bytes(), FROM_BACKEND].concat())
        .await;
    let head = client.expect(101).await;
    assert!(
        head.contains(&format!("upgrade: {protocol}\r\n"))
            && head.contains("connection: upgrade\r\n"),
        "{head}"
    );
    assert_eq!(client.take(FROM_BACKEND.len()).await, FROM_BACKEND);
    (client, backend)
}

async fn close_code(backend: &mut Raw) -> u16 {
    let frame = backend.take(8).await;
    assert_eq!(frame[..2], [0x88, 0x82], "a masked close frame");
    u16::from_be_bytes([frame[6] ^ frame[2], frame[7] ^ frame[3]])
}

#[tokio::test]
async fn a_drain_sends_both_ends_close_frames_between_frames_and_spread_over_time() {
    let count =
        std::env::var("EBBGATE_TEST_WEBSOCKETS").map_or(200, |count| count.parse().unwrap());
    let mut stage = Stage::start(Http1, 1, SOLE_BACKEND).await;
    let mut sockets = Vec::new();
    for number in 0..count {
        let (mut client, mut backend) = open(&mut stage, "websocket").await;
        // Every other one is left in the middle of a frame each way.
        let split = if number % 2 == 0 { 0 } else { number % 5 + 1 };
        client.send(&FROM_CLIENT[..split]).await;
        backend.send(&FROM_BACKEND[..split]).await;
        assert_eq!(
            (
                client.take(split).await.len(),
                backend.take(split).await.len()
            ),
            (split, split)
        );
        sockets.push((client, backend, split));
    }
    let began = Instant::now();
    let ends = sockets
        .into_iter()
        .map(async |(mut client, mut backend, split)| {
            if split > 0 {
                tokio::time::sleep(Duration::from_secs(1)).await;
                backend.send(&FROM_BACKEND[split..]).await;
                assert_eq!(
                    client.take(FROM_BACKEND.len() - split).await,
                    FROM_BACKEND[split..]
                );
            }
            assert_eq!(client.take(4).await, GOING_AWAY);
            let told = began.elapsed();
            if split > 0 {
                client
                    .send([&FROM_CLIENT[split..], b"\x88\x80\0\0\0\0"].concat())
                    .await;
                assert_eq!(
                    backend.take(FROM_CLIENT.len() - split).await,
                    FROM_CLIENT[split..]
                );
            }
            assert_eq!(close_code(&mut backend).await, 1012);
            backend.send(GOING_AWAY).await;
            drop(backend);
            assert_eq!(client.rest().await.unwrap(), b"");
            told
        });
    let (verdict, mut told) = tokio::join!(
        stage.drain(stage.backends[0], "timeout=5s&force=true"),
        join_all(ends)
    );
    assert_eq!(verdict.verdict("clean")["finished"], count);
    told.sort();
    assert!(
        told[count - 1] - told[0] > Duration::from_secs(1),
        "from {:?} to {:?}",
        told[0],
        told[count - 1]
    );
}

#[tokio::test]
async fn a_websocket_that_stays_inside_a_frame_is_cut() {
    let mut stage = Stage::start(Http1, 1, SOLE_BACKEND).await;
    let (mut client, mut backend) = open(&mut stage, "websocket").await;
    backend.send(&FROM_BACKEND[..3]).await;
    client.take(3).await;
    let verdict = stage
        .drain(stage.backends[0], "timeout=200ms&force=true")
        .await;
    assert_eq!(verdict.verdict("forced")["cut"], 1);
    client.rest().await.unwrap_err();
}

#[tokio::test]
async fn tunnels_move_at_an_upgrade_and_a_websocket_keeps_its_place_in_a_frame() {
    let mut stage = Stage::start(Http1, 1, "listener.front.websocket_close_code = 4000").await;
    let (mut client, mut backend) = open(&mut stage, "websocket").await;
    let (mut near, mut far) = open(&mut stage, "opaque").await;
    backend.send(&FROM_BACKEND[..3]).await;
    client.take(3).await;
    stage.upgrade().await;
    stage.rig.gateway.await_processes(1).await;

    near.send("any bytes").await;
    drop(near);
    assert_eq!(far.rest().await.unwrap(), b"any bytes");
    drop(far);
    let ends = async {
        backend.send(&FROM_BACKEND[3..]).await;
        assert_eq!(client.take(7).await, b"own\x88\x02\x0f\xa0");
        assert_eq!(close_code(&mut backend).await, 4000);
    };
    tokio::join!(stage.post("/v1/listeners/front/drain?timeout=3s"), ends)
        .0
        .verdict("clean");
}
