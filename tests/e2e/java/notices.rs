//! What consumers do when told that an address is read-only. The manual's table rests on these.

use ebbgate::demo::Protocol;
use ebbgate_tests::java::{Job, Release, Shape};
use ebbgate_tests::{Rig, eventually, free_address, java::Java};

use super::{listener, ran};

const RELEASES: [Release; 3] = [Release::V2_7, Release::V3_2, Release::V3_3];

/// Enough calls that a consumer choosing at random between two addresses would have used both.
const MANY: usize = 40;

/// Waits until the last [`MANY`] answers all came through `port`, and none is an old one.
async fn only_via(load: &mut Job, port: u16) {
    let seen = load.report().answers.len();
    eventually("the consumer to keep to one address", async || {
        let latest = load.report().answers[seen..].iter().rev();
        latest.take_while(|answer| answer.via == port).count() >= MANY
    })
    .await;
}

#[tokio::test]
async fn a_consumer_with_another_address_moves_to_it_and_fails_no_call() {
    let consumers = RELEASES.map(|release| Java::new().consumer_on(release));
    let other = free_address();
    // A JVM that is short of CPU may take a while to act on the notice.
    let settings = listener("other", other) + "drain.quiet = '1s'";
    let rig = Rig::start(Protocol::Dubbo, 1, &settings).await;
    let target = format!("dubbo://{};dubbo://{other}", rig.address);
    let mut loads = Vec::new();
    for consumer in &consumers {
        let mut load = consumer.load(&target, Shape::Unary).await;
        load.next_answer(|it| it.via == rig.address.port()).await;
        loads.push(load);
    }

    // The links close only once they are quiet, so a clean verdict shows that calls moved first.
    let drain = rig.gateway.post("/v1/listeners/front/drain?timeout=30s");
    assert_eq!(drain.await.verdict("clean")["idle_closed"], 3);

    for mut load in loads {
        only_via(&mut load, other.port()).await;
        let report = load.stop().await;
        report.assert_each_ran_once(ran(&rig.providers[0]));
    }
}

#[tokio::test]
async fn only_dubbo_3_minds_a_notice_from_its_sole_address_or_understands_its_end() {
    let (twin, other) = (free_address(), free_address());
    let settings = listener("twin", twin) + &listener("other", other) + "drain.quiet = '60s'";
    let rig = Rig::start(Protocol::Dubbo, 1, &settings).await;
    let tell = async |what: &str| {
        for listener in ["front", "twin"] {
            let path = format!("/v1/listeners/{listener}/{what}");
            rig.gateway.post(&path).await.ok();
        }
    };
    for release in RELEASES {
        let consumer = Java::new().consumer_on(release);
        let target = format!("dubbo://{}", rig.address);
        let mut sole = consumer.load(&target, Shape::Unary).await;
        let target = format!("dubbo://{twin};dubbo://{other}");
        let mut pair = consumer.load(&target, Shape::Unary).await;
        pair.next_answer(|it| it.via == twin.port()).await;

        tell("drain?timeout=60s&wait=false").await;
        only_via(&mut pair, other.port()).await;
        if release == Release::V2_7 {
            sole.next_answer(|_| true).await;
            tell("resume").await;
            only_via(&mut pair, other.port()).await;
        } else {
            eventually("a failure", async || !sole.report().failures.is_empty()).await;
            let failure = &sole.report().failures[0];
            assert!(failure.contains("No provider available"), "{failure}");
            tell("resume").await;
            pair.next_answer(|it| it.via == twin.port()).await;
        }
        pair.stop().await.assert_no_failure();
    }
}
