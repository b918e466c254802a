//! What is inside Java's frames: routes, errors and callbacks.

use std::time::Duration;

use ebbgate::demo::{Call, Protocol};
use ebbgate::proxy::dubbo::codec::{self, Serialization};
use ebbgate_tests::dubbo::Link;
use ebbgate_tests::java::{Java, Plan, Release, Shape};
use ebbgate_tests::{Gateway, Rig, eventually, free_address};

use super::{SERIALIZATIONS, front, providers};

#[tokio::test]
async fn a_provider_accepts_the_frames_that_the_codec_writes() {
    let [provider] = providers(&Java::new().export("蓝色", "1.0")).await;
    let mut link = Link::connect(provider.address).await;
    for (_, id) in SERIALIZATIONS {
        let sample = Call::quick();
        // Long enough for several chunks, with every width of character.
        let argument = sample.message() + &"aé订😀".repeat(20_000);
        let call = codec::Call {
            service: "demo.Sample",
            version: "1.0",
            group: Some("蓝色"),
            method: "call",
            argument: &argument,
            two_way: true,
        };
        link.write(&codec::request_frame(1, Serialization(id), &call))
            .await;
        assert_eq!(link.expect().await.reply().id, sample.id);
    }
}

#[tokio::test]
async fn calls_are_routed_by_service_version_method_and_group() {
    let consumer = Java::new().consumer();
    let java = Java::new()
        .export("", "")
        .export("", "2.0")
        .export("blue", "")
        .export("green", "");
    let providers = providers::<2>(&java).await;
    let [usual, special] = providers.each_ref().map(|it| it.address);
    let address = free_address();
    let _gateway = Gateway::start(&format!(
        "pool.usual.backends = ['{usual}']
         pool.special.backends = ['{special}']
         [listener.rpc]
         listen = '{address}'
         protocol = 'dubbo'
         pool = 'usual'
         routes = [
           {{ service = 'demo.Other', pool = 'special' }},
           {{ service = 'demo.Sample', version = '2.0', pool = 'special' }},
           {{ group = 'decoy', pool = 'special' }},
           {{ group = 'blue', pool = 'special' }},
           {{ group = 'green', method = 'place', pool = 'special' }},
         ]"
    ))
    .await;

    for (name, id) in SERIALIZATIONS {
        for (query, shape, expected) in [
            ("", Shape::Unary, usual),
            ("", Shape::Complex, usual),
            ("&version=2.0", Shape::Unary, special),
            ("&group=blue", Shape::Unary, special),
            ("&group=blue", Shape::Complex, special),
            ("&group=green", Shape::Unary, usual),
            ("&group=green", Shape::Complex, special),
        ] {
            let target = format!("dubbo://{address}?prefer.serialization={name}{query}");
            let answer = consumer.call(&target, shape).await.unwrap();
            let found = (answer.provider, answer.serialization);
            assert_eq!(found, (expected.port(), id), "{target} {shape:?}");
        }
    }
}

#[tokio::test]
async fn a_providers_error_is_readable_by_a_consumer_that_lacks_its_serialization() {
    const ERROR: &str = "Not found exported service";
    let consumer = Java::new().consumer_on(Release::V2_7);
    let java = Java::new().property("dubbo.protocol.prefer-serialization", "fastjson2,hessian2");
    let providers = providers::<1>(&java).await;
    let (_gateway, address) = front(Protocol::Dubbo, &providers, "").await;

    let error_from = async |address| {
        let target = format!("dubbo://{address}?group=absent");
        consumer.call(&target, Shape::Unary).await.unwrap_err()
    };
    let direct = error_from(providers[0].address).await;
    assert!(!direct.contains(ERROR), "{direct}");
    let proxied = error_from(address).await;
    assert!(proxied.contains(ERROR), "{proxied}");
}

#[tokio::test]
async fn a_call_cut_at_the_deadline_says_why_in_either_serialization() {
    let consumer = Java::new().consumer();
    let rig = Rig::start(Protocol::Dubbo, 1, "pool.back.when_empty = 'hold'").await;
    let jobs = SERIALIZATIONS.map(|(name, _)| {
        let target = format!("dubbo://{}?prefer.serialization={name}", rig.address);
        consumer.start(&target, Plan::once(Shape::Unary, Duration::from_secs(60)))
    });
    let running = || rig.providers[0].seen().running;
    eventually("both calls to run", async || running() == 2).await;

    let drain = rig.gateway.drain(rig.backend(0), "timeout=10ms&force=true");
    assert_eq!(drain.await.verdict("forced")["cut"], 2);
    for job in jobs {
        let error = job.finish().await.failures.concat();
        assert!(error.contains("ebbgate"), "{error}");
    }
}

#[tokio::test]
async fn callbacks_reach_the_consumer_that_passed_them_even_across_upgrades() {
    // With one worker and one provider, every consumer would otherwise share one link.
    let consumers = [Java::new().consumer(), Java::new().consumer()];
    let mut providers = providers::<1>(&Java::new()).await;
    let (gateway, address) = front(Protocol::Dubbo, &providers, "workers = 1").await;

    let mut loads = Vec::new();
    for (consumer, (name, _)) in consumers.iter().zip(SERIALIZATIONS) {
        let target = format!("dubbo://{address}?prefer.serialization={name}");
        for shape in [Shape::Callback, Shape::Unary] {
            loads.push(consumer.load(&target, shape).await);
        }
    }
    // Each upgrade falls between some subscription and its callbacks.
    for _ in 0..3 {
        gateway.upgrade().await;
        for load in &mut loads {
            load.next_answer(|_| true).await;
        }
    }
    for load in loads {
        load.stop().await.assert_clean(&mut providers);
    }
}
