//! The admin API's surface, and what guards it.

use std::time::Duration;

use ebbgate::demo::{Call, Protocol};
use ebbgate_tests::{
    Api, Certificate, Gateway, Rig, TOKEN, config, eventually, free_address, provider, soon,
};
use http::Method;
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

const FOREVER: Duration = Duration::from_secs(600);

async fn rig(providers: usize, settings: &str) -> Rig {
    Rig::start(Protocol::Dubbo, providers, settings).await
}

/// Reads an event stream until an event of this name, and returns its data.
async fn next_event(stream: &mut reqwest::Response, unread: &mut String, name: &str) -> Value {
    loop {
        while let Some((event, rest)) = unread.clone().split_once("\n\n") {
            *unread = rest.to_owned();
            if let Some(data) = event.strip_prefix(&format!("event: {name}\ndata: ")) {
                return serde_json::from_str(data).unwrap();
            }
        }
        let chunk = soon(name, stream.chunk()).await.unwrap();
        *unread += str::from_utf8(&chunk.expect("the stream is open")).unwrap();
    }
}

#[tokio::test]
async fn every_documented_path_exists_and_those_under_v1_need_the_token() {
    let rig = rig(2, "").await;
    let document = rig.gateway.get("/v1/openapi.json").await.ok();
    let paths = document["paths"].as_object().unwrap();
    assert!(paths.contains_key("/v1/backends/{addr}/drain"), "{paths:?}");
    for token in ["wrong", &TOKEN[1..], &format!("{TOKEN}x")] {
        let stranger = Api {
            token: token.into(),
            ..rig.gateway.api.clone()
        };
        for (path, item) in paths {
            let path = path.replace("{addr}", &rig.backend(0).to_string());
            for method in item.as_object().unwrap().keys() {
                let method = method.to_uppercase().parse().unwrap();
                let response = stranger.send(method, &path).await;
                let expected = if path.starts_with("/v1") { 401 } else { 200 };
                assert_eq!(response.status, expected, "{path}: {response:?}");
                assert!(!response.text.contains(TOKEN));
            }
        }
    }
    assert_eq!(rig.gateway.backend(rig.backend(0)).await["state"], "active");
    assert!(!rig.gateway.log().contains(TOKEN));

    let operations = paths
        .values()
        .flat_map(|item| item.as_object().unwrap().values());
    for response in operations.flat_map(|it| it["responses"].as_object().unwrap().values()) {
        assert!(response["description"].is_string(), "{response}");
    }
    for reference in document.to_string().split("\"$ref\":\"#").skip(1) {
        let pointer = reference.split('"').next().unwrap();
        assert!(document.pointer(pointer).is_some(), "{pointer} dangles");
    }
}

#[tokio::test]
async fn another_origin_is_granted_nothing() {
    let rig = rig(2, "").await;
    let gateway = &rig.gateway;
    let url = format!(
        "http://{}/v1/backends/{}/drain",
        gateway.address,
        rig.backend(0)
    );
    for method in [Method::OPTIONS, Method::POST] {
        let request = (gateway.http.request(method, &url))
            .header("origin", "http://localhost:1")
            .header("access-control-request-method", "POST")
            .header("access-control-request-headers", "authorization");
        let response = request.send().await.unwrap();
        assert_eq!(response.status(), 401);
        assert!(
            !response
                .headers()
                .contains_key("access-control-allow-origin")
        );
    }
    let page = gateway.request(Method::GET, "/").send().await.unwrap();
    let policy = page.headers()["content-security-policy"].to_str().unwrap();
    assert!(policy.contains("frame-ancestors 'none'"), "{policy}");
}

#[tokio::test]
async fn a_bad_request_changes_nothing_and_hears_why() {
    let rig = rig(2, "").await;
    let (gateway, backend) = (&rig.gateway, rig.backend(0));
    let drain = format!("/v1/backends/{backend}/drain");
    let cases = [
        (
            Method::POST,
            format!("{drain}?timeout=10"),
            400,
            "has no unit",
        ),
        (
            Method::POST,
            format!("{drain}?timeout=-1s"),
            400,
            "not a duration",
        ),
        (Method::POST, format!("{drain}?timeuot=1s"), 400, "timeuot"),
        (Method::POST, format!("{drain}?until=later"), 400, "restart"),
        (Method::POST, format!("{drain}?force=maybe"), 400, "force"),
        (Method::GET, drain.clone(), 405, "does not take GET"),
        (
            Method::POST,
            format!("/v1/backends/{backend}/resume?wait=checked"),
            400,
            "healthy",
        ),
        (
            Method::POST,
            "/v1/backends/127.0.0.1:1/drain".into(),
            404,
            "no backend 127.0.0.1:1",
        ),
        (
            Method::POST,
            "/v1/backends/127.0.0.2/drain".into(),
            404,
            "no backend 127.0.0.2",
        ),
        (
            Method::GET,
            "/v1/backends/127.0.0.1:99999".into(),
            400,
            "not an address",
        ),
        (Method::GET, "/v1/backends/%FF".into(), 400, "UTF-8"),
        (
            Method::POST,
            "/v1/listeners/rear/drain".into(),
            404,
            "no listener rear",
        ),
        (
            Method::PUT,
            format!("/v1/pools/side/backends/{backend}"),
            404,
            "no pool side",
        ),
        (
            Method::PUT,
            "/v1/pools/back/backends/127.0.0.1".into(),
            400,
            "no port",
        ),
        (
            Method::PUT,
            format!("/v1/pools/back/backends/{}", rig.address),
            400,
            "loop",
        ),
        (
            Method::DELETE,
            "/v1/pools/back/backends/127.0.0.1:1".into(),
            404,
            "not in pool",
        ),
        (Method::GET, "/v1/nothing".into(), 404, "/v1/nothing"),
        (Method::GET, "/nothing".into(), 404, "/nothing"),
    ];
    for (method, path, status, cause) in cases {
        let response = gateway.send(method, &path).await;
        assert_eq!(response.status, status, "{path}: {response:?}");
        let error = response.json["error"].as_str().unwrap_or_default();
        assert!(error.contains(cause), "{path}: {response:?}");
    }

    let post = || gateway.request(Method::POST, &drain);
    let oversized = [
        (post().body(r#"{"timeout": "5m"}"#), 400),
        (post().body(vec![b' '; 5000]), 413),
        (post().header("padding", "x".repeat(17 << 10)), 431),
    ];
    for (request, status) in oversized {
        assert_eq!(request.send().await.unwrap().status(), status);
    }
    assert_eq!(gateway.backend(backend).await["state"], "active");
}

#[tokio::test]
async fn a_command_that_needs_no_parameter_refuses_an_unknown_one() {
    let rig = rig(1, "").await;
    for path in ["reload", "upgrade", "listeners/front/resume"] {
        let response = rig.gateway.post(&format!("/v1/{path}?dry_run=true")).await;
        assert!(
            response.status == 400 && response.text.contains("dry_run"),
            "{path}: {response:?}"
        );
    }
}

#[tokio::test]
async fn a_backend_is_named_by_address_by_name_or_by_its_host() {
    let rig = rig(2, "").await;
    let (gateway, backend) = (&rig.gateway, rig.backend(0));
    let port = backend.port();
    for name in [
        format!("LocalHost:{port}"),
        format!("[::ffff:127.0.0.1]:{port}"),
    ] {
        assert_eq!(gateway.backend(name).await["address"], backend.to_string());
    }

    let refused = gateway.drain("127.0.0.1", "").await;
    assert!(
        refused.status == 409 && refused.text.contains("force"),
        "{refused:?}"
    );
    let verdict = gateway
        .drain("127.0.0.1", "force=true")
        .await
        .verdict("clean");
    assert_eq!(verdict["members"].as_array().unwrap().len(), 2);

    // No `wait`, and yet they serve by the time that the answer comes.
    let resumed = gateway.post("/v1/backends/localhost/resume").await.ok();
    assert_eq!([&resumed[0]["state"], &resumed[1]["state"]], ["active"; 2]);
    rig.call().await;
}

#[tokio::test]
async fn a_resume_waits_for_an_address_to_be_listed_and_healthy() {
    let rig = rig(1, "").await;
    let mut late = provider(Protocol::Dubbo).await;
    late.kill().await;
    let resume = format!("/v1/backends/{}/resume?wait=healthy", late.address());
    let member = format!("/v1/pools/back/backends/{}", late.address());
    let unlisted = rig.gateway.post(&format!("{resume}&timeout=10ms")).await;
    assert!(
        unlisted.status == 504 && unlisted.text.contains("no pool"),
        "{unlisted:?}"
    );

    let arrive = async {
        let joined = rig
            .gateway
            .send(Method::PUT, &format!("{member}?weight=3"))
            .await;
        assert_eq!(joined.ok()["state"], "starting");
        late.restart().await.unwrap();
    };
    let (resumed, ()) = tokio::join!(rig.gateway.post(&resume), arrive);
    assert_eq!(resumed.ok()["healthy"], true);

    rig.gateway.send(Method::PUT, &member).await.ok();
    let pools = rig.gateway.get("/v1/pools").await.ok();
    assert_eq!(
        pools[0]["backends"][1]["weight"], 3,
        "a second join keeps it"
    );

    rig.gateway
        .send(Method::DELETE, &member)
        .await
        .verdict("clean");
    let backends = rig.gateway.get("/v1/backends").await.ok();
    assert_eq!(backends.as_array().unwrap().len(), 1, "{backends}");
}

#[tokio::test]
async fn a_drain_that_is_not_awaited_shows_its_blockers_and_ends_in_an_event() {
    let rig = rig(2, "").await;
    let gateway = &rig.gateway;
    let events = gateway.request(Method::GET, "/v1/events").send();
    let (mut events, mut unread) = (events.await.unwrap(), String::new());
    let call = rig.begin(Call::lasting(FOREVER)).await;
    let backend = rig.backend(call.provider);

    let begin = format!("/v1/backends/{backend}/drain?wait=false&timeout=1m");
    let begin = gateway
        .request(Method::POST, &begin)
        .header("ebbgate-caller", "deploy 7");
    assert_eq!(begin.send().await.unwrap().status(), 202);
    let began = next_event(&mut events, &mut unread, "drain").await;
    assert_eq!(began["by"], "deploy 7 from 127.0.0.1");
    let seen = gateway.backend(backend).await;
    assert_eq!(
        json!([seen["state"], seen["in_flight"]]),
        json!(["draining", 1])
    );
    assert!(seen["deadline_ms"].as_u64().unwrap() <= 60_000);
    assert!(seen["blockers"][0]["what"].is_string(), "{seen}");

    gateway.drain(backend, "timeout=0s").await.verdict("forced");
    let ended = next_event(&mut events, &mut unread, "verdict").await;
    assert_eq!(json!([ended["backend"], ended["cut"]]), json!([backend, 1]));
    assert_eq!(gateway.status().await["verdicts"][0]["verdict"], "forced");
}

#[tokio::test]
async fn requests_that_an_upgrade_overtakes_are_answered_by_the_successor() {
    let rig = rig(2, "").await;
    let gateway = &rig.gateway;
    let call = rig.begin(Call::lasting(FOREVER)).await;
    let backend = rig.backend(call.provider);
    let (waiting, upgrader) = (Api::new(gateway.address), Api::new(gateway.address));
    let upgrade = async {
        gateway.await_backend(backend, "state", "draining").await;
        for _ in 0..2 {
            let upgraded = upgrader.post("/v1/upgrade").await.ok();
            // Over a connection that the old process accepted.
            assert_eq!(upgraded["pid"], gateway.pid().await);
        }
        upgrader.drain(backend, "timeout=0s").await
    };
    let (overtaken, _) = tokio::join!(waiting.drain(backend, "timeout=5m"), upgrade);
    overtaken.verdict("forced");
}

#[tokio::test]
async fn the_probes_address_serves_nothing_else() {
    let probes = Api::new(free_address());
    let _rig = rig(1, &format!("admin.probes = '{}'", probes.address)).await;
    for (path, status) in [
        ("/ready", 200),
        ("/live", 200),
        ("/metrics", 200),
        ("/", 404),
        ("/v1/status", 404),
    ] {
        assert_eq!(probes.get(path).await.status, status, "{path}");
    }
}

#[tokio::test]
async fn over_tls_a_client_certificate_is_checked_and_an_upgrade_goes_unnoticed() {
    let (certificate, probes) = (Certificate::generate(), Api::new(free_address()));
    let (chain, key) = (certificate.cert_path(), certificate.key_path());
    let settings = format!(
        "admin.probes = '{}'
         admin.tls = {{ certificates = [{{ certificate = {chain:?}, key = {key:?} }}], client_ca = {chain:?} }}",
        probes.address
    );
    let backend = free_address();
    let mut gateway = Gateway::prepare(&config(
        Protocol::Tcp,
        free_address(),
        &[backend],
        &settings,
    ));
    gateway.spawn();
    eventually("the gateway to be ready", async || probes.is_ready().await).await;
    let identity = gateway.path("identity.pem");
    let pem = [&chain, &key].map(|path| std::fs::read(path).unwrap());
    std::fs::write(&identity, pem.concat()).unwrap();
    let trust = format!("--ca={}", chain.display());
    let prove = format!("--identity={}", identity.display());

    assert_eq!(gateway.cli(&["status"]).await.code, Some(1));
    assert_eq!(gateway.cli(&["status", &trust]).await.code, Some(1));
    let address = backend.to_string();
    let resume = ["resume", &address, "--wait=healthy", &trust, &prove];
    let upgrade = async {
        eventually("the resume", async || gateway.log().contains("resumed")).await;
        let upgraded = gateway.cli(&["upgrade", &trust, &prove]).await;
        assert_eq!(upgraded.code, Some(0), "{upgraded:?}");
        tokio::net::TcpListener::bind(backend).await.unwrap()
    };
    let (resumed, _listening) = tokio::join!(gateway.cli(&resume), upgrade);
    assert_eq!(resumed.code, Some(0), "{resumed:?}");
}

#[tokio::test]
async fn the_api_answers_while_clients_hold_every_descriptor() {
    let mut rig = rig(1, "").await;
    let pid = rig.gateway.process().pid();
    let open = std::fs::read_dir(format!("/proc/{pid}/fd"))
        .unwrap()
        .count() as u64;
    let (current, maximum) = (Some(open + 20), Some(open + 20));
    let lowered = Rlimit { current, maximum };
    prlimit(Pid::from_raw(pid as i32), Resource::Nofile, lowered).unwrap();
    let mut clients = Vec::new();
    for _ in 0..100 {
        clients.push(TcpStream::connect(rig.address).await);
    }
    let gateway = &rig.gateway;
    let is_full = async || gateway.log().contains("Too many open files");
    eventually("the descriptors to run out", is_full).await;

    for _ in 0..10 {
        let mut link = TcpStream::connect(gateway.address).await.unwrap();
        link.write_all(b"GET /live HTTP/1.0\r\n\r\n").await.unwrap();
        let mut answer = String::new();
        soon("an answer", link.read_to_string(&mut answer))
            .await
            .unwrap();
        assert!(answer.ends_with("live\n"), "{answer}");
    }
}
