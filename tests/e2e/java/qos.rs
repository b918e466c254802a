//! A real provider's QoS port, which only says anything of a provider that has a registry.

use ebbgate::demo::Protocol;
use ebbgate_tests::java::Java;
use ebbgate_tests::store::{self, Kind};
use ebbgate_tests::{Api, eventually, free_address};

use super::{front, providers};

#[tokio::test]
async fn health_follows_ready_and_a_drain_takes_the_provider_offline() {
    let Some(zookeeper) = store::Server::start(Kind::ZooKeeper).await else {
        return;
    };
    let qos = Api::new(free_address());
    let port = qos.address.port();
    // Nobody dials the address that it registers, so it needs no network namespace.
    let registry = format!("zookeeper://{}?timeout=30000", zookeeper.address);
    let java = Java::new()
        .qos(port)
        .property("dubbo.registry.address", registry)
        .property("dubbo.application.register-mode", "interface");
    let providers = providers::<1>(&java).await;
    let provider = providers[0].address;
    let settings = format!(
        "[pool.back]
         checks = [{{ kind = 'dubbo' }}, {{ kind = 'qos', port = {port} }}]
         check_interval = '100ms'
         qos = {{ port = {port} }}
         min_active = 0"
    );
    let (gateway, _) = front(Protocol::Dubbo, &providers, &settings).await;
    let registered = async || zookeeper.list("/dubbo/demo.Sample/providers").await.len();
    gateway.await_backend(provider, "healthy", true).await;

    // It answers heartbeats throughout, so only `ready` can tell.
    for (command, healthy) in [("/offline", false), ("/online", true)] {
        assert_eq!(qos.get(command).await.text, "OK");
        gateway.await_backend(provider, "healthy", healthy).await;
    }

    assert_eq!(registered().await, 1);
    gateway.drain(provider, "").await.verdict("clean");
    eventually("it to go offline", async || registered().await == 0).await;
    gateway.resume(provider).await;
    eventually("it to come online", async || registered().await == 1).await;
}
