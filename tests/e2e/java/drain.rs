//! Providers come and go, and their consumers do not notice.

use std::time::Duration;

use ebbgate::demo::Protocol;
use ebbgate_tests::java::{Java, Job, Plan, Server, Shape};
use ebbgate_tests::{Gateway, Signal, free_address};

use super::{SERIALIZATIONS, front, providers};

/// Drains each provider, kills it at the verdict, and brings it back.
async fn roll(gateway: &Gateway, providers: &mut [Server], loads: &mut [Job]) {
    for provider in providers {
        let address = provider.address;
        gateway.drain(address, "timeout=30s").await.verdict("clean");
        provider.restart().await;
        gateway.resume(address).await;
        for load in &mut *loads {
            load.served_by(address).await;
        }
    }
}

#[tokio::test]
async fn killing_each_provider_at_its_verdict_fails_no_call() {
    let mut consumer = Java::new().consumer();
    let mut providers = providers::<3>(&Java::new()).await;
    let (gateway, address) = front(Protocol::Dubbo, &providers, "").await;
    let mut loads = Vec::new();
    for (name, _) in SERIALIZATIONS {
        let target = format!("dubbo://{address}?prefer.serialization={name}");
        loads.push(consumer.load(&target, Shape::Unary).await);
    }
    let links = consumer.links(address);
    assert!(!links.is_empty());

    roll(&gateway, &mut providers, &mut loads).await;

    assert_eq!(consumer.links(address), links, "the consumer reconnected");
    for (load, (_, id)) in loads.into_iter().zip(SERIALIZATIONS) {
        let report = load.stop().await;
        report.assert_clean(&mut providers);
        assert!(report.answers.iter().all(|it| it.serialization == id));
    }
}

#[tokio::test]
async fn killing_each_triple_provider_at_its_verdict_fails_no_call_or_stream() {
    let mut consumer = Java::new().consumer();
    let mut providers = providers::<2>(&Java::new().triple()).await;
    let (gateway, address) = front(Protocol::Grpc, &providers, "").await;
    let mut loads = Vec::new();
    for shape in [Shape::Unary, Shape::ServerStream, Shape::BidiStream] {
        loads.push(consumer.load(&format!("tri://{address}"), shape).await);
    }
    let links = consumer.links(address);
    assert!(!links.is_empty());

    roll(&gateway, &mut providers, &mut loads).await;

    assert_eq!(consumer.links(address), links, "the consumer reconnected");
    for load in loads {
        load.stop().await.assert_clean(&mut providers);
    }
}

#[tokio::test]
async fn a_provider_that_gets_a_plain_sigterm_leaves_and_returns_unnoticed() {
    let mut consumer = Java::new().consumer();
    let mut providers = providers::<2>(&Java::new()).await;
    let (gateway, address) = front(Protocol::Dubbo, &providers, "").await;
    let mut load = consumer
        .load(&format!("dubbo://{address}"), Shape::Unary)
        .await;
    let links = consumer.links(address);
    let leaving = &mut providers[0];
    load.served_by(leaving.address).await;

    leaving.process().signal(Signal::TERM);
    gateway
        .await_backend(leaving.address, "state", "drained")
        .await;
    assert_eq!(gateway.backend(leaving.address).await["connections"], 0);
    leaving.process().wait().await;
    leaving.restart().await;
    load.served_by(leaving.address).await;

    assert_eq!(consumer.links(address), links, "the consumer reconnected");
    load.stop().await.assert_clean(&mut providers);
}

#[tokio::test]
async fn calls_that_a_provider_refuses_unrun_go_to_another() {
    let consumer = Java::new().consumer();
    let one_thread = Java::new()
        .property("dubbo.protocol.threads", 1)
        .property("dubbo.application.dump-enable", false);
    let mut providers = [
        Java::new().provider(free_address()),
        one_thread.provider(free_address()),
        Java::new().export("other", "").provider(free_address()),
    ];
    for provider in &mut providers {
        provider.ready().await;
    }
    let settings = "pool.back.balance = 'round_robin'";
    let (gateway, address) = front(Protocol::Dubbo, &providers, settings).await;

    let plan = Plan {
        threads: 12,
        calls: 3,
        ..Plan::once(Shape::Unary, Duration::from_millis(200))
    };
    let job = consumer.start(&format!("dubbo://{address}"), plan);
    job.finish().await.assert_clean(&mut providers);
    let [_, exhausted, unexported] = &providers;
    assert!(exhausted.log().contains("Thread pool is EXHAUSTED"));
    let links = &gateway.backend(unexported.address).await["connections"];
    assert_ne!(links, 0, "no call was offered to it");
}
