//! Pools that follow ZooKeeper, etcd and DNS.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use ebbgate::demo::{Call, Client, Protocol, Provider, Target};
use ebbgate::store::Store;
use ebbgate_tests::store::{Kind, Options, Server, dubbo_key};
use ebbgate_tests::{Certificate, Gateway, Rig, eventually, for_stores, free_address, provider};
use serde_json::json;
use tokio::net::UdpSocket;
use tokio::sync::watch;

pub(crate) const SERVICE: &str = "demo.Sample";

/// The setting that makes the pool `back` follow `/private`, through these store keys.
pub(crate) fn discovery(store: &Server, keys: &str) -> String {
    let place = match store.kind {
        Kind::ZooKeeper => "root",
        Kind::Etcd => "prefix",
    };
    format!("pool.back.discovery = {{ {keys}, {place} = '/private', session = '3s' }}\n")
}

/// The key that lists a provider under `/private`.
pub(crate) fn key(store: &Server, address: SocketAddr) -> String {
    match store.kind {
        Kind::ZooKeeper => dubbo_key("/private", SERVICE, address, "timeout=3000"),
        Kind::Etcd => format!("/private/{address}"),
    }
}

/// Starts a gateway with no backend of its own, and providers that it may come to know.
pub(crate) async fn rig(providers: usize, settings: &str) -> Rig {
    let mut rig = Rig::start(Protocol::Dubbo, 0, settings).await;
    for _ in 0..providers {
        rig.providers.push(provider(Protocol::Dubbo).await);
    }
    rig
}

pub(crate) async fn enlist(store: &Server, rig: &Rig, index: usize) {
    let backend = rig.backend(index);
    store.put(&key(store, backend), "").await;
    rig.gateway.await_backend(backend, "state", "active").await;
}

async fn warnings(gateway: &Gateway, backend: SocketAddr) -> String {
    gateway.backend(backend).await["warnings"].to_string()
}

for_stores!(a_provider_that_leaves_or_expires_is_drained);
async fn a_provider_that_leaves_or_expires_is_drained(store: Server) {
    let rig = rig(3, &discovery(&store, &store.keys())).await;
    enlist(&store, &rig, 0).await;
    let mut client = rig.client().await;
    let slow = client.call(Call::lasting(Duration::from_secs(1)));
    let (reply, ()) = tokio::join!(slow, async {
        eventually("the call", async || rig.providers[0].seen().calls == 1).await;
        enlist(&store, &rig, 1).await;
        store.delete(&key(&store, rig.backend(0))).await;
    });
    assert_eq!(rig.index_of(reply.unwrap().provider), 0);
    let gateway = &rig.gateway;
    gateway
        .await_backend(rig.backend(0), "state", "drained")
        .await;

    let load = rig.load().start();
    let owner = Store::open(&store.config(", session = '1s'"));
    let session = owner.session().await;
    assert!(
        session
            .claim(&key(&store, rig.backend(2)), b"")
            .await
            .unwrap()
    );
    rig.await_call(2).await;
    drop((owner, session));
    gateway
        .await_backend(rig.backend(2), "state", "drained")
        .await;
    rig.assert_unharmed(load).await;
    assert_eq!(rig.providers[0].seen().calls, 1);
}

for_stores!(an_outage_keeps_the_last_list_and_mends_itself);
async fn an_outage_keeps_the_last_list_and_mends_itself(mut store: Server) {
    let hasty = rig(
        0,
        &discovery(&store, &(store.keys() + ", linger = '100ms'")),
    )
    .await;
    let rig = rig(3, &discovery(&store, &store.keys())).await;
    let (gateway, first) = (&rig.gateway, rig.backend(0));
    enlist(&store, &rig, 0).await;
    let load = rig.load().start();

    store.kill();
    eventually("a warning", async || {
        warnings(gateway, first)
            .await
            .contains("keeps its last list")
    })
    .await;
    gateway.post("/v1/upgrade").await.ok();
    assert!(load.advance(20).await);
    store.restart().await;
    enlist(&store, &rig, 1).await;
    assert_eq!(warnings(gateway, first).await, "[]");
    hasty.gateway.await_backend(first, "state", "active").await;

    // A registry that has lost its data is not believed until `linger` has passed.
    store.wipe();
    store.restart().await;
    enlist(&store, &rig, 2).await;
    hasty.gateway.await_backend(first, "state", "drained").await;
    rig.await_call(0).await;
    rig.assert_unharmed(load).await;
}

for_stores!(a_reload_changes_the_source);
async fn a_reload_changes_the_source(store: Server) {
    let mut rig = rig(2, "").await;
    let reload = async |rig: &mut Rig, backends: &[SocketAddr], settings: &str| {
        let config = ebbgate_tests::config(rig.protocol, rig.address, backends, settings);
        rig.gateway.write_config(&config);
        rig.gateway.post("/v1/reload").await.ok();
    };
    reload(&mut rig, &[], &discovery(&store, &store.keys())).await;
    enlist(&store, &rig, 0).await;
    let fixed = rig.backend(1);
    reload(&mut rig, &[fixed], "").await;
    rig.gateway
        .await_backend(rig.backend(0), "state", "drained")
        .await;
    rig.gateway.await_backend(fixed, "state", "active").await;
}

#[tokio::test]
async fn each_call_goes_to_a_provider_that_exports_its_service() {
    let Some(store) = Server::start(Kind::ZooKeeper).await else {
        return;
    };
    let rig = rig(5, &discovery(&store, &store.keys())).await;
    for (index, service, query) in [
        (4, SERVICE, "enabled=false"),
        (3, SERVICE, "version=2.0"),
        (2, SERVICE, "group=blue"),
        (1, "demo.Other", "weight=7"),
        (0, "demo.Third", ""),
        (0, SERVICE, "version=0.0.0"),
    ] {
        let key = dubbo_key("/private", service, rig.backend(index), query);
        store.put(&key, "").await;
    }
    store
        .put("/private/demo.Sample/providers/nonsense", "")
        .await;
    store
        .put(&dubbo_key("/private", SERVICE, rig.address, ""), "")
        .await;
    let last = free_address();
    store
        .put(&dubbo_key("/private", "demo.Last", last, ""), "")
        .await;
    rig.gateway.await_backend(last, "state", "starting").await;
    for index in 0..4 {
        rig.gateway
            .await_backend(rig.backend(index), "state", "active")
            .await;
    }

    let pools = rig.gateway.get("/v1/pools").await.ok();
    let members = pools[0]["backends"].as_array().unwrap();
    let weights: BTreeSet<_> = members.iter().map(|it| it["weight"].as_u64()).collect();
    assert_eq!((members.len(), weights), (5, [Some(7), Some(100)].into()));
    for (service, expected) in [(SERVICE, 0), ("demo.Other", 1), ("demo.Third", 0)] {
        let mut target = Target::new(rig.protocol, rig.address);
        target.service = service.into();
        let mut client = Client::connect_to(&target).await.unwrap();
        for _ in 0..20 {
            let reply = client.call(Call::quick()).await.unwrap();
            assert_eq!(rig.index_of(reply.provider), expected, "{service}");
        }
    }
}

#[tokio::test]
async fn a_provider_that_consumers_can_find_directly_is_never_clean() {
    let Some(store) = Server::start(Kind::ZooKeeper).await else {
        return;
    };
    let rig = rig(2, &discovery(&store, &store.keys())).await;
    let (gateway, backend) = (&rig.gateway, rig.backend(0));
    enlist(&store, &rig, 0).await;
    enlist(&store, &rig, 1).await;
    let endpoints = json!([{ "port": backend.port(), "protocol": "dubbo" }]).to_string();
    let instance = json!({ "payload": { "metadata": { "dubbo.endpoints": endpoints } } });
    for (key, cure) in [
        (
            dubbo_key("/dubbo", SERVICE, backend, ""),
            "dubbo.registry.group",
        ),
        (
            format!("/services/app/{}", free_address()),
            "register-mode=interface",
        ),
    ] {
        store.put(&key, &instance.to_string()).await;
        eventually(cure, async || {
            warnings(gateway, backend).await.contains(cure)
        })
        .await;
        let verdict = gateway.drain(backend, "timeout=200ms").await;
        assert_eq!(
            verdict.verdict("unconfirmed")["blockers"][0]["holder"],
            "registry"
        );
        let (verdict, ()) = tokio::join!(gateway.drain(backend, ""), store.delete(&key));
        verdict.verdict("clean");
        gateway.resume(backend).await;
    }

    let with_token = dubbo_key("/private", SERVICE, backend, "token=own");
    store.put(&with_token, "").await;
    eventually("a warning of tokens", async || {
        warnings(gateway, backend)
            .await
            .contains("dubbo.provider.token")
    })
    .await;
}

#[tokio::test]
async fn both_stores_are_reached_over_mutual_tls() {
    for kind in [Kind::Etcd, Kind::ZooKeeper] {
        let options = Options {
            tls: Some(Certificate::generate()),
            ..Options::default()
        };
        let Some(store) = Server::start_with(kind, options).await else {
            return;
        };
        let rig = rig(1, &discovery(&store, &store.keys())).await;
        enlist(&store, &rig, 0).await;
    }
}

for_stores!(credentials_open_a_private_registry);
async fn credentials_open_a_private_registry(store: Server) {
    if store.kind == Kind::Etcd {
        let http = ebbgate_tests::Api::new(store.address).http;
        for (method, body) in [
            ("user/add", json!({ "name": "root", "password": "right" })),
            ("user/grant", json!({ "user": "root", "role": "root" })),
            ("enable", json!({})),
        ] {
            let request = http.post(format!("http://{}/v3/auth/{method}", store.address));
            request
                .json(&body)
                .send()
                .await
                .unwrap()
                .error_for_status()
                .unwrap();
        }
    }
    let login = |password| format!(", username = 'root', password = '{password}'");
    let provider = provider(Protocol::Dubbo).await;
    let owner = Store::open(&store.config(&login("right")));
    let key = key(&store, provider.address());
    owner.session().await.put(&key, b"").await.unwrap();

    let settings = |password| discovery(&store, &(store.keys() + &login(password)));
    let config =
        |password| ebbgate_tests::config(Protocol::Dubbo, free_address(), &[], &settings(password));
    let mut refused = Gateway::prepare(&config("wrong"));
    refused.spawn();
    let admitted = Gateway::start(&config("right")).await;
    assert_eq!(
        admitted.backend(provider.address()).await["state"],
        "active"
    );
    eventually("the refusal to be logged", async || {
        refused.log().to_lowercase().contains("auth")
    })
    .await;
    assert!(!refused.log().contains("wrong"));
}

/// Answers every A query with the given addresses, or with SERVFAIL while there are none.
async fn serve_dns(socket: UdpSocket, records: watch::Receiver<Option<Vec<Ipv4Addr>>>) {
    let mut query = [0; 512];
    while let Ok((length, client)) = socket.recv_from(&mut query).await {
        let name_end = 12
            + query[12..length]
                .iter()
                .position(|byte| *byte == 0)
                .unwrap();
        let is_for_a = query[name_end + 2] == 1;
        let records = records.borrow().clone();
        let code = if records.is_some() { 0 } else { 2 };
        let answers = records.filter(|_| is_for_a).unwrap_or_default();
        let mut reply = vec![query[0], query[1], 0x85, 0x80 | code];
        reply.extend([0, 1, 0, answers.len() as u8, 0, 0, 0, 0]);
        reply.extend(&query[12..name_end + 5]);
        for address in answers {
            // The question's name, type A, class IN, an hour to live, and four bytes.
            reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0x0e, 0x10, 0, 4]);
            reply.extend(address.octets());
        }
        socket.send_to(&reply, client).await.unwrap();
    }
}

#[tokio::test]
async fn a_pool_follows_every_record_of_a_name() {
    let [a, b, c] = [1, 2, 3].map(|host| Ipv4Addr::new(127, 0, 0, host));
    let (nameserver, port) = (free_address(), free_address().port());
    let records = watch::Sender::new(Some(vec![a, b]));
    let socket = UdpSocket::bind(nameserver).await.unwrap();
    tokio::spawn(serve_dns(socket, records.subscribe()));
    let mut providers = Vec::new();
    for ip in [a, b, c] {
        let provider = Provider::start(Protocol::Dubbo, (ip, port).into());
        providers.push(provider.await.unwrap());
    }
    let settings = format!(
        "pool.back.discovery = {{ dns = 'orders.test:{port}', nameservers = ['{nameserver}'], \
         refresh = '100ms' }}"
    );
    let rig = Rig {
        providers,
        ..rig(0, &settings).await
    };
    let await_states = async |states: &[&str]| {
        for (index, state) in states.iter().enumerate() {
            rig.gateway
                .await_backend(rig.backend(index), "state", *state)
                .await;
        }
    };
    await_states(&["active", "active"]).await;
    let load = rig.load().start();

    records.send_replace(Some(vec![c, b]));
    await_states(&["drained", "active", "active"]).await;
    records.send_replace(None);
    eventually("a warning", async || {
        warnings(&rig.gateway, rig.backend(1))
            .await
            .contains("cannot resolve")
    })
    .await;
    rig.await_call(2).await;
    rig.assert_unharmed(load).await;
    records.send_replace(Some(Vec::new()));
    await_states(&["drained"; 3]).await;
}
