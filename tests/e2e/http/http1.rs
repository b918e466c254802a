//! HTTP/1.1 on the wire.

use std::time::Duration;

use ebbgate::demo::Protocol::Http1;
use ebbgate_tests::{Rig, free_address, provider};
use tokio::time::sleep;

use super::peers::{GET, OK, POST, Raw, Stage};

#[tokio::test]
async fn hop_by_hop_and_forged_forwarding_headers_end_here() {
    let mut stage = Stage::start(Http1, 1, "").await;
    let mut client = stage
        .ask("GET http://named/a?b=%20 HTTP/1.1\r\nHost: other\r\nConnection: keep-alive, X-Hop, Upgrade\r\nX-Hop: 1\r\n\
              Upgrade: h2c\r\nX-Kept: 1\r\nX-Forwarded-For: 127.6.6.6\r\nForwarded: for=x\r\nX-Forwarded-Proto: https\r\n\r\n")
        .await;
    let mut backend = stage.link().await;
    assert_eq!(
        backend.head().await,
        "GET /a?b=%20 HTTP/1.1\r\nhost: named\r\nx-kept: 1\r\nx-forwarded-for: 127.0.0.1\r\nx-forwarded-proto: http\r\n\r\n"
    );
    backend
        .send("HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\nConnection: close, X-Hop\r\nX-Hop: 1\r\nKeep-Alive: timeout=5\r\n\
               Set-Cookie: a\r\nSet-Cookie: b\r\nDate: now\r\nContent-Length: 0\r\n\r\n")
        .await;
    assert_eq!(
        client.head().await,
        "HTTP/1.1 200 OK\r\nset-cookie: a\r\nset-cookie: b\r\ndate: now\r\ncontent-length: 0\r\n\r\n"
    );
    assert_eq!(backend.rest().await.unwrap(), b"");
    client.send(GET).await;
    stage.link().await.answer().await;
    client.expect(200).await;
}

#[tokio::test]
async fn a_trusted_peer_is_believed() {
    let mut stage = Stage::start(Http1, 1, "listener.front.trusted_peers = ['127.0.0.1']").await;
    let _client = stage.ask("GET / HTTP/1.1\r\nHost: a\r\nX-Forwarded-For: 127.6.6.6\r\nX-Forwarded-Proto: https\r\n\r\n").await;
    let head = stage.link().await.head().await;
    assert!(
        head.ends_with(
            "host: a\r\nx-forwarded-for: 127.6.6.6, 127.0.0.1\r\nx-forwarded-proto: https\r\n\r\n"
        ),
        "{head}"
    );
}

#[tokio::test]
async fn ambiguous_framing_is_refused_or_normalised() {
    let mut stage = Stage::start(Http1, 1, "").await;
    for (rest, status) in [
        (
            "Host: a\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
            400,
        ),
        ("Host: a\r\nContent-Length: +1\r\n\r\na", 400),
        ("Host: a\r\nContent-Length : 1\r\n\r\na", 400),
        (
            "Host: a\r\nTransfer-Encoding: chunked, identity\r\n\r\n0\r\n\r\n",
            400,
        ),
        (
            "Host: a\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
            501,
        ),
        (
            "Host: a\r\nTransfer-Encoding:\r\n chunked\r\n\r\n0\r\n\r\n",
            400,
        ),
        ("Host: a\r\nHost: b\r\n\r\n", 400),
        ("Host: a/b\r\n\r\n", 400),
        ("Host: a\r\nConnection: host\r\n\r\n", 400),
        ("\r\n", 400),
    ] {
        let mut client = stage.ask(&format!("POST / HTTP/1.1\r\n{rest}{GET}")).await;
        client.expect(status).await;
        assert_eq!(client.rest().await.unwrap(), b"", "{rest}");
    }
    stage
        .ask("CONNECT a:1 HTTP/1.1\r\nHost: a:1\r\n\r\n")
        .await
        .expect(501)
        .await;
    stage.assert_no_link();

    let _client = stage.ask("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n01;x\r\nz\r\n0\r\n\r\n").await;
    let mut backend = stage.link().await;
    let head = backend.head().await;
    assert!(
        head.ends_with("transfer-encoding: chunked\r\n\r\n") && !head.contains("length"),
        "{head}"
    );
    assert_eq!(backend.head().await, "1\r\nz\r\n0\r\n\r\n");
}

#[tokio::test]
async fn both_bodies_stream_at_once_with_their_trailers() {
    let mut stage = Stage::start(Http1, 1, "").await;
    let mut client = stage.ask("POST / HTTP/1.1\r\nHost: a\r\nTE: trailers\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n").await;
    client.expect(100).await;
    let mut backend = stage.link().await;
    backend.head().await;
    backend
        .send("HTTP/1.1 200 OK\r\nTrailer: sum\r\nTransfer-Encoding: chunked\r\n\r\n")
        .await;
    client.expect(200).await;
    for piece in ["3\r\none\r\n", "3\r\ntwo\r\n", "0\r\nsum: 2\r\n\r\n"] {
        client.send(piece).await;
        assert_eq!(backend.take(piece.len()).await, piece.as_bytes());
        backend.send(piece).await;
        assert_eq!(client.take(piece.len()).await, piece.as_bytes());
    }
}

#[tokio::test]
async fn pipelined_and_trickled_requests_share_one_link_to_the_backend() {
    let mut stage = Stage::start(Http1, 1, "").await;
    let mut client = stage
        .ask(&format!(
            "{POST}HEAD / HTTP/1.1\r\nHost: a\r\n\r\nGET /slow HT"
        ))
        .await;
    let mut backend = stage.link().await;
    assert!(
        backend
            .answer()
            .await
            .ends_with("content-length: 2\r\n\r\nhi")
    );
    backend.head().await;
    backend
        .send("HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n")
        .await;
    client.expect(200).await;
    assert!(client.head().await.contains("content-length: 99"));
    // Long enough for the link to be put to rest with half a head.
    sleep(Duration::from_millis(150)).await;
    client.send("TP/1.0\r\n\r\n").await;
    assert!(backend.answer().await.starts_with(&format!(
        "GET /slow HTTP/1.1\r\nhost: {}",
        stage.backends[0]
    )));
    assert!(client.rest().await.unwrap().ends_with(b"\r\n\r\nok"));
}

#[tokio::test]
async fn a_response_that_breaks_off_never_looks_whole() {
    let mut stage = Stage::start(Http1, 1, "").await;
    for framing in [
        "Content-Length: 9\r\n\r\npart",
        "Transfer-Encoding: chunked\r\n\r\n4\r\npart\r\n",
    ] {
        // To an HTTP/1.0 client, an orderly close would end the body.
        let mut client = stage.ask("GET / HTTP/1.0\r\n\r\n").await;
        let mut backend = stage.link().await;
        backend.head().await;
        backend.send(format!("HTTP/1.1 200 OK\r\n{framing}")).await;
        client.until("part").await;
        drop(backend);
        client.rest().await.unwrap_err();
    }
    for garbage in [
        "nonsense\r\n\r\n",
        "HTTP/1.1 200 OK\r\nContent-Le",
        "HTTP/1.1 101 Switching\r\n\r\n",
    ] {
        let mut client = stage.ask(GET).await;
        let mut backend = stage.link().await;
        backend.head().await;
        backend.send(garbage).await;
        drop(backend);
        client.expect(502).await;
    }
}

#[tokio::test]
async fn a_slow_reader_gets_all_of_a_last_response() {
    let rig = Rig::start(Http1, 1, "").await;
    let mut client = Raw::connect(rig.address).await;
    client
        .send("GET /?id=1&size=12000000 HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n")
        .await;
    sleep(Duration::from_millis(200)).await;
    client.expect(200).await;
    assert_eq!(client.rest().await.unwrap(), b"");
}

#[tokio::test]
async fn only_a_safe_request_is_resent_when_a_reused_link_closes_under_it() {
    let mut stage = Stage::start(Http1, 1, "").await;
    let mut client = stage.ask(GET).await;
    let mut first = stage.link().await;
    first.answer().await;
    client.expect(200).await;

    client.send(GET).await;
    first.head().await;
    drop(first);
    let mut second = stage.link().await;
    second.answer().await;
    client.expect(200).await;

    client.send(POST).await;
    tokio::select! {
        _ = async move { second.message().await } => {}
        // On a slow machine the link may have idled too long for a POST.
        mut fresh = stage.link() => drop(fresh.message().await),
    }
    client.expect(502).await;
    stage.assert_no_link();
}

#[tokio::test]
async fn an_early_answer_ends_both_links_so_that_the_rest_of_the_body_is_no_request() {
    let mut stage = Stage::start(Http1, 1, "").await;
    let mut client = stage
        .ask(&format!(
            "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: {}\r\n\r\n",
            GET.len()
        ))
        .await;
    let mut backend = stage.link().await;
    backend.head().await;
    backend.send(OK).await;
    assert!(client.expect(200).await.contains("connection: close"));
    client.send(GET).await;
    assert_eq!(client.rest().await.unwrap(), b"");
    backend.rest().await.unwrap_err();
    stage.assert_no_link();
}

#[tokio::test]
async fn a_client_that_leaves_cancels_its_request() {
    let mut stage = Stage::start(Http1, 1, "").await;
    let client = stage.ask(GET).await;
    let mut backend = stage.link().await;
    backend.head().await;
    drop(client);
    backend.rest().await.unwrap_err();
    stage.await_backend(stage.backends[0], "in_flight", 0).await;
}

#[tokio::test]
async fn routes_choose_the_pool() {
    let (other, bare) = (provider(Http1).await, free_address());
    let settings = format!(
        "pool.other = {{ backends = ['{}'], warmup = '0s' }}
         listener.front.routes = [{{ host = '*.example', path = '/api', pool = 'other' }}]
         listener.bare = {{ listen = '{bare}', protocol = 'http', routes = [{{ path = '/api', pool = 'other' }}] }}",
        other.address()
    );
    let rig = Rig::start(Http1, 1, &settings).await;
    let mut client = Raw::connect(rig.address).await;
    for (host, path, backend) in [
        ("A.example:80", "/api/x", other.address()),
        ("a.example", "/apiary", rig.backend(0)),
        ("a.test", "/api", rig.backend(0)),
    ] {
        client
            .send(format!("GET {path}?id=1 HTTP/1.1\r\nHost: {host}\r\n\r\n"))
            .await;
        assert!(
            client
                .expect(200)
                .await
                .contains(&format!("provider={}", backend.port())),
            "{host}{path}"
        );
    }
    let mut client = Raw::connect(bare).await;
    client.send(GET).await;
    assert!(client.expect(404).await.contains("no route"));
}

#[tokio::test]
async fn a_link_with_a_proxy_header_carries_one_client_alone() {
    let settings = "pool.back = { proxy_protocol = 'v1', check_interval = '1h' }\nlistener.front.proxy_protocol = true";
    let mut stage = Stage::start(Http1, 1, settings).await;
    assert!(
        stage
            .link()
            .await
            .until("\r\n")
            .await
            .starts_with("PROXY UNKNOWN")
    );
    let mut pairs = Vec::new();
    for peer in ["127.7.7.1", "127.7.7.2"] {
        let header = format!("PROXY TCP4 {peer} 127.7.7.9 1000 80\r\n");
        let mut client = stage.ask(&format!("{header}{GET}{GET}")).await;
        let mut backend = stage.link().await;
        assert_eq!(backend.until("\r\n").await, header);
        for _ in 0..2 {
            assert!(
                backend
                    .answer()
                    .await
                    .contains(&format!("x-forwarded-for: {peer}\r\n"))
            );
            client.expect(200).await;
        }
        pairs.push((client, backend));
    }
    for (client, mut backend) in pairs {
        drop(client);
        assert_eq!(backend.rest().await.unwrap(), b"");
    }
}

#[tokio::test]
async fn a_backend_takes_work_only_while_its_path_check_passes() {
    let settings = "pool.back = { checks = [{ kind = 'http', path = '/up', host = 'probe' }], check_interval = '20ms', check_timeout = '500ms' }";
    let mut stage = Stage::start(Http1, 1, settings).await;
    for (status, healthy) in [(204, true), (503, false)] {
        while stage.backend(stage.backends[0]).await["healthy"] != healthy {
            let mut check = stage.link().await;
            let head = check.head().await;
            assert!(
                head.starts_with("GET /up HTTP/1.1\r\n") && head.contains("host: probe\r\n"),
                "{head}"
            );
            check
                .send(format!("HTTP/1.1 {status} X\r\nContent-Length: 0\r\n\r\n"))
                .await;
        }
    }
    stage.ask(GET).await.expect(503).await;
}
