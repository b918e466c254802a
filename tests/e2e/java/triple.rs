//! Triple calls in a pool that a registry fills.

use ebbgate::demo::Protocol;
use ebbgate_tests::java::{Java, Shape};
use ebbgate_tests::store::{self, Kind, dubbo_key};

use super::{front, providers};

#[tokio::test]
async fn a_call_goes_only_to_providers_of_its_service_version_and_group() {
    let Some(zookeeper) = store::Server::start(Kind::ZooKeeper).await else {
        return;
    };
    // This one sends no header for version 1.0.0, as for no version.
    let consumer = Java::new()
        .property("dubbo.rpc.tri.ignore-1.0.0-version", true)
        .consumer();
    // Both can run any call, so no resend hides a wrong choice. Only their entries differ.
    let providers = providers::<2>(&Java::new().triple()).await;
    let [first, second] = providers.each_ref().map(|it| it.address);
    let entries = [
        ("demo.Sample", Shape::Unary, "", first),
        ("demo.Streams", Shape::ServerStream, "", second),
        ("demo.Sample", Shape::Unary, "version=2.0", second),
        ("demo.Sample", Shape::Unary, "group=blue", second),
        ("demo.Sample", Shape::Unary, "group=blue&version=2.0", first),
        (
            "demo.Sample",
            Shape::Unary,
            "group=green&version=1.0.0",
            second,
        ),
    ];
    for (service, _, query, provider) in entries {
        let key = dubbo_key("/private", service, provider, query);
        zookeeper
            .put(&key.replace("/dubbo%3A", "/tri%3A"), "")
            .await;
    }
    let settings = format!(
        "workers = 1
         pool.back.balance = 'round_robin'
         pool.back.discovery = {{ {}, root = 'private' }}",
        zookeeper.keys()
    );
    let (gateway, address) = front(Protocol::Grpc, &[], &settings).await;
    for provider in [first, second] {
        gateway.await_backend(provider, "state", "active").await;
    }

    for (service, shape, query, provider) in entries {
        // Taking turns, the second call would reach the other provider.
        for _ in 0..2 {
            let answer = consumer
                .call(&format!("tri://{address}?{query}"), shape)
                .await;
            assert_eq!(
                answer.unwrap().provider,
                provider.port(),
                "{service} {query}"
            );
        }
    }
    for (query, shape) in [
        ("version=3.0", Shape::Unary),
        ("group=red", Shape::Unary),
        // No export of this one has a group, and the provider would run the call all the same.
        ("group=red", Shape::ServerStream),
    ] {
        let refused = consumer
            .call(&format!("tri://{address}?{query}"), shape)
            .await;
        let error = refused.unwrap_err();
        assert!(
            error.contains("no healthy, open backend"),
            "{query}: {error}"
        );
    }
}
