//! Unmodified Java Dubbo providers and consumers, which know only ZooKeeper's address.

use ebbgate::demo::Protocol;
use ebbgate_tests::java::{self, Java, Shape};
use ebbgate_tests::store::{Kind, Server};
use ebbgate_tests::{Gateway, Island, Signal, config, skip_unless_root};

#[tokio::test]
async fn rolling_every_provider_and_then_each_gateway_fails_no_call() {
    if skip_unless_root() {
        return;
    }
    java::build();
    let island = Island::enter().await;
    let Some(zookeeper) = Server::start(Kind::ZooKeeper).await else {
        return;
    };
    let registry = format!("zookeeper://{}", zookeeper.address);
    let java = Java::new()
        .registry(format!("{registry}?group=private"))
        .property("dubbo.application.register-mode", "interface")
        .property("dubbo.service.shutdown.wait", 1000)
        .export("blue", "1.0");
    let mut providers = [(); 3].map(|()| java.provider(island.free_address()));
    let keys = zookeeper.keys();
    let listeners = [(); 2].map(|()| island.free_address());
    let mut gateways = Vec::new();
    for (index, listener) in listeners.into_iter().enumerate() {
        let settings = format!(
            "pool.back.discovery = {{ {keys}, root = 'private' }}
             listener.front.publish = {{ {keys} }}
             fleet = {{ {keys}, name = 'gw-{index}' }}
             drain.quiet = '500ms'"
        );
        gateways.push(Gateway::start(&config(Protocol::Dubbo, listener, &[], &settings)).await);
    }
    for provider in &mut providers {
        provider.ready().await;
        for gateway in &gateways {
            gateway
                .await_backend(provider.address, "state", "active")
                .await;
        }
    }
    let consumer = Java::new().registry(&registry).consumer();
    let mut job = consumer
        .load("registry?group=blue&version=1.0", Shape::Unary)
        .await;

    for (index, provider) in providers.iter_mut().enumerate() {
        let gateway = &gateways[index % 2];
        gateway
            .drain(provider.address, "until=restart")
            .await
            .verdict("clean");
        provider.process().signal(Signal::TERM);
        provider.process().wait().await;
        provider.restart().await;
        gateway.resume(provider.address).await;
        job.served_by(provider.address).await;
    }
    for (gateway, listener) in gateways.iter_mut().zip(listeners) {
        assert!(gateway.stop().await.success());
        gateway.launch().await;
        job.next_answer(|answer| answer.via == listener.port())
            .await;
        gateway.post("/v1/upgrade").await.ok();
    }

    let report = job.stop().await;
    report.assert_clean(&mut providers);
    let ports = listeners.map(|listener| listener.port());
    assert!(report.answers.iter().all(|it| ports.contains(&it.via)));
}
