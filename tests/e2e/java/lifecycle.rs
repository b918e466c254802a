//! The gateway stops and upgrades, and `wrap` replaces a provider, under Java's load.

use std::net::SocketAddr;

use ebbgate::demo::{Load, Protocol};
use ebbgate_tests::java::{Java, Shape};
use ebbgate_tests::{Certificate, Gateway, Rig, Signal, free_address, go, provider};

use super::{front, providers, ran};

const UPGRADES: usize = 20;

/// The settings of one more listener, with a pool of the same name that has one backend.
fn service(name: &str, protocol: Protocol, backend: SocketAddr) -> (SocketAddr, String) {
    let (address, protocol) = (free_address(), protocol.listener());
    let settings = format!(
        "listener.{name}.listen = '{address}'
         listener.{name}.protocol = '{protocol}'
         listener.{name}.pool = '{name}'
         pool.{name}.backends = ['{backend}']\n"
    );
    (address, settings)
}

/// Waits for the older processes to exit, and measures the one that is left: its descriptors, and
/// its resident memory in pages.
async fn footprint(gateway: &mut Gateway) -> (usize, u64) {
    gateway.await_processes(1).await;
    let process = procfs::process::Process::new(gateway.pid().await as i32).unwrap();
    (
        process.fd_count().unwrap(),
        process.statm().unwrap().resident,
    )
}

#[tokio::test]
async fn upgrades_in_a_row_fail_no_call_and_close_no_dubbo_or_tcp_link() {
    let (mut consumer, grpc_client) = (Java::new().consumer(), go::client(None));
    let mut dubbo_providers = providers::<1>(&Java::new()).await;
    let mut grpc_server = go::server(free_address()).await;
    let samples = [
        provider(Protocol::Http1).await,
        provider(Protocol::Tcp).await,
    ];
    let (grpc, grpc_settings) = service("grpc", Protocol::Grpc, grpc_server.address);
    let (http, http_settings) = service("http", Protocol::Http1, samples[0].address());
    let (tcp, tcp_settings) = service("tcp", Protocol::Tcp, samples[1].address());
    let settings = [grpc_settings, http_settings, tcp_settings].concat();
    let (mut gateway, address) = front(Protocol::Dubbo, &dubbo_providers, &settings).await;

    let target = format!("dubbo://{address}");
    let mut dubbo = consumer.load(&target, Shape::Unary).await;
    let mut grpc = grpc_client.load(&grpc.to_string(), Shape::BidiStream).await;
    let http = Load::new(Protocol::Http1, http).start();
    let tcp = Load {
        calls_per_link: None,
        ..Load::new(Protocol::Tcp, tcp)
    }
    .start();
    let links = consumer.links(address);

    let mut footprints = Vec::new();
    for round in 1..=UPGRADES {
        gateway.upgrade().await;
        dubbo.next_answer(|_| true).await;
        assert!(http.advance(4).await && tcp.advance(4).await);
        if [2, UPGRADES].contains(&round) {
            grpc.next_answer(|_| true).await;
            footprints.push(footprint(&mut gateway).await);
        }
    }

    assert_eq!(consumer.links(address), links, "the consumer reconnected");
    dubbo.stop().await.assert_clean(&mut dubbo_providers);
    grpc.stop().await.assert_clean([&mut grpc_server]);
    http.stop().await.audit(&samples).assert_clean();
    let tcp = tcp.stop().await;
    tcp.audit(&samples).assert_clean();
    assert_eq!((tcp.connects, tcp.disconnects), (4, 0));
    // Upstream links come and go, but one descriptor leaked in each upgrade would show.
    let (early, late) = (footprints[0], footprints[1]);
    assert!(late.0 < early.0 + UPGRADES - 2, "{footprints:?}");
    assert!(late.1 < early.1 * 3 / 2, "{footprints:?}");
}

#[tokio::test]
async fn links_that_cannot_move_are_served_across_upgrades_until_they_close() {
    let certificate = Certificate::generate();
    let mut consumers = [Java::new().tls(&certificate), Java::new()].map(|it| it.consumer());
    let mut triple_providers = providers::<1>(&Java::new().triple()).await;
    let sample = provider(Protocol::Dubbo).await;
    let (tls, settings) = service("tls", Protocol::Dubbo, sample.address());
    let (cert, key) = (certificate.cert_path(), certificate.key_path());
    let settings = format!(
        "{settings}listener.tls.tls.certificates = [{{ certificate = {cert:?}, key = {key:?} }}]"
    );
    let (mut gateway, triple) = front(Protocol::Grpc, &triple_providers, &settings).await;

    let [secure, plain] = &mut consumers;
    let target = format!("tri://{triple}");
    let mut loads = [
        secure.load(&format!("dubbo://{tls}"), Shape::Unary).await,
        plain.load(&target, Shape::Unary).await,
        plain.load(&target, Shape::BidiStream).await,
    ];
    let mut links = || (secure.links(tls), plain.links(triple));
    let before = links();

    for _ in 0..5 {
        gateway.upgrade().await;
        for load in &mut loads {
            load.next_answer(|_| true).await;
        }
    }

    assert_eq!(links(), before, "a consumer reconnected");
    for load in loads {
        let report = load.stop().await;
        let triple = triple_providers[0].ran().iter().copied();
        report.assert_each_ran_once(triple.chain(ran(&sample)));
    }
    drop(consumers);
    gateway.await_processes(1).await;
}

#[tokio::test]
async fn stopping_one_of_two_gateways_fails_no_call() {
    let consumer = Java::new().consumer();
    // A gateway that waited for its deadline would outlast the test's patience.
    let settings = "drain = { quiet = '500ms', timeout = '5m' }";
    let mut leaving = Rig::start(Protocol::Dubbo, 1, settings).await;
    let staying = Rig::start(Protocol::Dubbo, 1, settings).await;
    let target = format!("dubbo://{};dubbo://{}", leaving.address, staying.address);
    let mut load = consumer.load(&target, Shape::Unary).await;
    load.served_by(leaving.backend(0)).await;

    // Its link closes only once it is quiet, so the exit shows that the consumer obeyed.
    assert!(leaving.gateway.stop().await.success());

    load.served_by(staying.backend(0)).await;
    let report = load.stop().await;
    report.assert_each_ran_once(ran(&leaving.providers[0]).chain(ran(&staying.providers[0])));
}

#[tokio::test]
async fn a_spring_boot_provider_under_wrap_is_replaced_with_no_failed_call() {
    let mut consumer = Java::new().consumer();
    let (gateway, address) = front(Protocol::Dubbo, &[], "").await;
    let wrapped = || {
        let backend = free_address();
        let wrap = [
            "wrap",
            "--pool",
            "back",
            "--address",
            &backend.to_string(),
            "--",
        ];
        let java = Java::new().property("dubbo.service.shutdown.wait", 1000);
        java.under(gateway.command(&wrap)).spring_provider(backend)
    };
    let mut old = wrapped();
    old.ready().await;
    gateway.await_backend(old.address, "state", "active").await;
    let target = format!("dubbo://{address}");
    let mut load = consumer.load(&target, Shape::Unary).await;
    let links = consumer.links(address);

    let mut new = wrapped();
    new.ready().await;
    load.served_by(new.address).await;
    load.served_by(old.address).await;
    old.process().signal(Signal::TERM);
    // The JVM ran its shutdown hooks, and `wrap` passed its status on.
    assert_eq!(old.process().wait().await.code(), Some(143));
    load.served_by(new.address).await;

    assert_eq!(consumer.links(address), links, "the consumer reconnected");
    let report = load.stop().await;
    // The JVM has a process group of its own, so only `wrap` can end it.
    new.process().signal(Signal::TERM);
    assert_eq!(new.process().wait().await.code(), Some(143));
    report.assert_clean([&mut old, &mut new]);
}
