//! The gateway's own registration.

use std::time::Duration;

use ebbgate::store::{Scope, Watch};
use ebbgate_tests::store::{Cable, Kind, Server};
use ebbgate_tests::{Rig, config, eventually, for_stores, soon};
use tokio::time::sleep;

use crate::discovery::{SERVICE, discovery, enlist, key, rig};

/// Longer than a registration outlives its owner.
const EXPIRY: Duration = Duration::from_secs(4);

fn settings(store: &Server, keys: &str) -> String {
    let place = match store.kind {
        Kind::ZooKeeper => "",
        Kind::Etcd => ", prefix = '/public'",
    };
    let publish = format!("listener.front.publish = {{ {keys}{place}, session = '3s' }}");
    discovery(store, &store.keys()) + &publish
}

/// Where consumers look.
fn public(store: &Server) -> String {
    match store.kind {
        Kind::ZooKeeper => format!("/dubbo/{SERVICE}/providers"),
        Kind::Etcd => "/public".to_owned(),
    }
}

async fn await_published(store: &Server, count: usize) -> Vec<String> {
    let public = public(store);
    let what = format!("{count} keys under {public}");
    eventually(&what, async || store.list(&public).await.len() == count).await;
    store.list(&public).await
}

async fn reload(rig: &Rig, settings: &str) {
    let config = config(rig.protocol, rig.address, &[], settings);
    rig.gateway.write_config(&config);
    rig.gateway.post("/v1/reload").await.ok();
}

/// Asserts that up to now the watch has shown no other key, and never its absence.
async fn assert_steady(store: &Server, mut watch: Watch, published: &str) {
    let end = format!("{}/~end", public(store));
    store.put(&end, "").await;
    loop {
        for (key, value) in soon("the last change", watch.next()).await.unwrap() {
            if key == end {
                return store.delete(&end).await;
            }
            assert_eq!((&*key, value.is_some()), (published, true));
        }
    }
}

for_stores!(the_registration_never_flaps);
async fn the_registration_never_flaps(store: Server) {
    let settings = settings(&store, &store.keys());
    let mut rig = rig(2, &settings).await;
    enlist(&store, &rig, 0).await;
    let published = await_published(&store, 1).await.remove(0);
    assert!(published.contains(&rig.address.port().to_string()));
    assert!(store.kind == Kind::Etcd || published.contains("timeout%3D3000"));
    let session = store.session().await;
    let (_, watch) = session
        .watch(&Scope::children(public(&store)))
        .await
        .unwrap();

    store.delete(&key(&store, rig.backend(0))).await;
    let gateway = &rig.gateway;
    gateway
        .await_backend(rig.backend(0), "state", "drained")
        .await;
    gateway.post("/v1/upgrade").await.ok();
    reload(&rig, &settings.replace("'3s'", "'3100ms'")).await;
    sleep(EXPIRY).await;
    enlist(&store, &rig, 1).await;
    assert_steady(&store, watch, &published).await;

    assert!(rig.gateway.stop().await.success());
    assert_eq!(store.list(&public(&store)).await, [""; 0]);
}

for_stores!(the_registration_follows_the_listener);
async fn the_registration_follows_the_listener(store: Server) {
    let rig = rig(1, &settings(&store, &store.keys())).await;
    enlist(&store, &rig, 0).await;
    let published = await_published(&store, 1).await;
    let drained = rig.gateway.post("/v1/listeners/front/drain").await;
    drained.verdict("clean");
    await_published(&store, 0).await;
    rig.gateway.post("/v1/listeners/front/resume").await.ok();
    assert_eq!(await_published(&store, 1).await, published);
    reload(&rig, &discovery(&store, &store.keys())).await;
    await_published(&store, 0).await;
}

for_stores!(a_registration_that_expired_or_was_deleted_returns);
async fn a_registration_that_expired_or_was_deleted_returns(store: Server) {
    let cable = Cable::to(store.address).await;
    let rig = rig(1, &settings(&store, &store.keys_through(cable.address))).await;
    enlist(&store, &rig, 0).await;
    let published = await_published(&store, 1).await;
    cable.cut();
    await_published(&store, 0).await;
    cable.mend();
    assert_eq!(await_published(&store, 1).await, published);
    store.delete(&published[0]).await;
    assert_eq!(await_published(&store, 1).await, published);
}

#[tokio::test]
async fn gateways_that_share_the_public_root_never_discover_each_other() {
    let Some(store) = Server::start(Kind::ZooKeeper).await else {
        return;
    };
    let settings = settings(&store, &store.keys()).replace("/private", "/dubbo");
    let (first, second) = (rig(2, &settings).await, rig(0, &settings).await);
    for (index, count) in [(0, 3), (1, 4)] {
        let backend = first.backend(index);
        store
            .put(&key(&store, backend).replace("/private", "/dubbo"), "")
            .await;
        await_published(&store, count).await;
        second
            .gateway
            .await_backend(backend, "state", "active")
            .await;
    }
    let backends = second.gateway.get("/v1/backends").await.ok();
    assert_eq!(backends.as_array().unwrap().len(), 2, "{backends}");
}
