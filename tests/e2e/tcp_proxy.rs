//! The TCP proxy.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use ebbgate::demo::{Call, Protocol};
use ebbgate_tests::{Rig, free_address, soon};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

#[tokio::test]
async fn each_direction_outlives_a_half_close_of_the_other() {
    let (rig, backend) = raw_backend("").await;
    for client_first in [true, false] {
        let (client, server) = link(&rig, &backend).await;
        let (mut first, mut second) = if client_first {
            (client, server)
        } else {
            (server, client)
        };
        first.write_all(b"question").await.unwrap();
        first.shutdown().await.unwrap();
        assert_eq!(read_to_end(&mut second).await.unwrap(), b"question");
        second.write_all(b"answer").await.unwrap();
        drop(second);
        assert_eq!(read_to_end(&mut first).await.unwrap(), b"answer");
    }
}

#[tokio::test]
async fn a_slow_reader_gets_every_byte_and_slows_only_its_own_sender() {
    let (rig, backend) = raw_backend("workers = 1").await;
    let (mut client, mut server) = link(&rig, &backend).await;
    let mut pattern = vec![0; 1 << 16];
    fastrand::Rng::with_seed(1).fill(&mut pattern);
    let mut sent = Vec::new();
    let blocked = Duration::from_millis(200);
    while let Ok(written) = tokio::time::timeout(blocked, server.write(&pattern)).await {
        sent.extend_from_slice(&pattern[..written.unwrap()]);
        assert!(sent.len() < 64 << 20, "the gateway buffers without bound");
    }
    drop(server);

    link(&rig, &backend).await;
    assert!(read_to_end(&mut client).await.unwrap() == sent);
}

#[tokio::test]
async fn a_reset_on_either_side_reaches_the_other_as_a_reset() {
    let (rig, backend) = raw_backend("").await;
    for client_resets in [true, false] {
        let (client, server) = link(&rig, &backend).await;
        let (mut dying, mut other) = if client_resets {
            (client, server)
        } else {
            (server, client)
        };
        dying.write_all(b"half a mess").await.unwrap();
        dying.set_zero_linger().unwrap();
        drop(dying);
        assert_eq!(
            read_to_end(&mut other).await,
            Err(ErrorKind::ConnectionReset)
        );
    }
}

#[tokio::test]
async fn a_drain_closes_an_idle_link_in_order_after_idle_close() {
    let rig = Rig::start(Protocol::Tcp, 2, "pool.back.idle_close = '300ms'").await;
    let mut client = rig.client().await;
    let began = Instant::now();
    let used = rig.index_of(client.call(Call::quick()).await.unwrap().provider);

    let verdict = rig.gateway.drain(rig.backend(used), "timeout=1m").await;
    assert!(began.elapsed() >= Duration::from_millis(300));
    assert_eq!(verdict.verdict("clean")["idle_closed"], 1);
    soon("a close", client.closed()).await.unwrap();
}

#[tokio::test]
async fn a_link_whose_client_spoke_last_is_not_idle() {
    let rig = Rig::start(Protocol::Tcp, 2, "pool.back.idle_close = '50ms'").await;
    let call = rig.begin(Call::lasting(Duration::from_millis(500))).await;
    let verdict = rig.gateway.drain(rig.backend(call.provider), "").await;
    verdict.verdict("clean");
    call.outcome().await.unwrap();
}

#[tokio::test]
async fn by_default_a_link_that_is_silent_for_the_whole_drain_is_idle() {
    let rig = Rig::start(Protocol::Tcp, 2, "").await;
    let mut client = rig.client().await;
    let used = rig.index_of(client.call(Call::quick()).await.unwrap().provider);

    let verdict = rig.gateway.drain(rig.backend(used), "timeout=300ms").await;
    assert_eq!(verdict.verdict("clean")["idle_closed"], 1);
    soon("a close", client.closed()).await.unwrap();
}

#[tokio::test]
async fn with_idle_close_off_a_silent_link_is_reset_at_the_deadline() {
    let rig = Rig::start(Protocol::Tcp, 2, "pool.back.idle_close = 'off'").await;
    let mut client = rig.client().await;
    let used = rig.index_of(client.call(Call::quick()).await.unwrap().provider);

    let verdict = rig.gateway.drain(rig.backend(used), "timeout=200ms").await;
    assert_eq!(verdict.verdict("forced")["cut"], 1);
    let cause = soon("a reset", client.closed()).await.unwrap_err();
    assert!(cause.contains("reset"), "{cause}");
}

#[tokio::test]
async fn a_reply_that_waits_for_a_slow_reader_is_never_cut_as_idle() {
    let settings = "pool.back = { idle_close = '50ms', when_empty = 'hold' }";
    let rig = Rig::start(Protocol::Tcp, 1, settings).await;
    let mut client = TcpStream::connect(rig.address).await.unwrap();
    let call = Call {
        reply_size: 32 << 20,
        ..Call::quick()
    };
    client.write_all(call.message().as_bytes()).await.unwrap();
    rig.await_run(call).await;

    let verdict = rig
        .gateway
        .drain(rig.backend(0), "force=true&timeout=400ms");
    assert_eq!(verdict.await.verdict("forced")["cut"], 1);
    assert_eq!(
        read_to_end(&mut client).await,
        Err(ErrorKind::ConnectionReset)
    );
}

#[tokio::test]
async fn a_proxy_header_names_the_client_to_the_backend() {
    let (rig, backend) = raw_backend("pool.back.proxy_protocol = 'v1'").await;
    let mut client = TcpStream::connect(rig.address).await.unwrap();
    client.write_all(b"payload").await.unwrap();
    client.shutdown().await.unwrap();

    let (from, to) = (client.local_addr().unwrap().port(), rig.address.port());
    let expected = format!("PROXY TCP4 127.0.0.1 127.0.0.1 {from} {to}\r\npayload");
    assert_eq!(received_with_payload(&backend).await, expected.as_bytes());
}

#[tokio::test]
async fn a_proxy_header_from_the_client_is_passed_on_in_the_pools_version() {
    let settings = "listener.front.proxy_protocol = true\npool.back.proxy_protocol = 'v2'";
    let (rig, backend) = raw_backend(settings).await;
    let v1 = b"PROXY TCP4 127.1.2.3 127.4.5.6 258 772\r\npayload";
    let v2 = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\x7f\x01\x02\x03\x7f\x04\x05\x06\x01\x02\x03\x04payload";
    for sent in [&v1[..], v2] {
        let mut client = TcpStream::connect(rig.address).await.unwrap();
        client.write_all(sent).await.unwrap();
        client.shutdown().await.unwrap();
        assert_eq!(received_with_payload(&backend).await, v2);
    }
}

#[tokio::test]
async fn a_listener_that_expects_a_proxy_header_serves_only_links_that_bring_one() {
    for protocol in [Protocol::Tcp, Protocol::Dubbo] {
        let rig = Rig::start(protocol, 1, "listener.front.proxy_protocol = true").await;
        let bare = soon("a refusal", rig.client().await.call(Call::quick())).await;
        bare.unwrap_err();
        assert_eq!(rig.calls(), 0);

        let call = Call::quick();
        let hessian2 = ebbgate::proxy::dubbo::codec::Serialization::HESSIAN2;
        let payload = match protocol {
            Protocol::Dubbo => ebbgate_tests::dubbo::request(1, hessian2, call, true),
            _ => call.message().into(),
        };
        let header = b"PROXY TCP4 127.1.2.3 127.4.5.6 258 772\r\n";
        let mut client = TcpStream::connect(rig.address).await.unwrap();
        client
            .write_all(&[&header[..], &payload].concat())
            .await
            .unwrap();
        rig.await_run(call).await;
    }
}

/// A gateway whose only backend is a listener that the test serves by hand.
async fn raw_backend(settings: &str) -> (Rig, TcpListener) {
    let address = free_address();
    let backend = TcpListener::bind(address).await.unwrap();
    let rig = Rig::around(Protocol::Tcp, Vec::new(), &[address], settings).await;
    (rig, backend)
}

/// Both ends of a new link. The backend speaks first, which also tells the link from a probe.
async fn link(rig: &Rig, backend: &TcpListener) -> (TcpStream, TcpStream) {
    let mut client = TcpStream::connect(rig.address).await.unwrap();
    let mut greeted = Vec::new();
    let greet = async {
        loop {
            let (mut server, _) = backend.accept().await.unwrap();
            let _ = server.write_u8(greeted.len() as u8).await;
            greeted.push(server);
        }
    };
    let index = tokio::select! {
        index = soon("a greeting", client.read_u8()) => index.unwrap(),
        () = greet => unreachable!(),
    };
    (client, greeted.swap_remove(index.into()))
}

/// All the bytes of the next connection that is not a probe.
async fn received_with_payload(backend: &TcpListener) -> Vec<u8> {
    loop {
        let (mut server, _) = soon("a connection", backend.accept()).await.unwrap();
        match read_to_end(&mut server).await {
            Ok(bytes) if bytes.ends_with(b"payload") => return bytes,
            _ => {}
        }
    }
}

async fn read_to_end(stream: &mut TcpStream) -> Result<Vec<u8>, ErrorKind> {
    let mut bytes = Vec::new();
    let read = soon("the end of the stream", stream.read_to_end(&mut bytes)).await;
    read.map(|_| bytes).map_err(|error| error.kind())
}
