//! One verdict across several gateways, on each store.

use std::net::SocketAddr;
use std::time::Duration;

use ebbgate::demo::{Call, Client, Load, Protocol, Provider, RunningLoad};
use ebbgate::store::Scope;
use ebbgate_tests::store::{Cable, Server};
use ebbgate_tests::{
    Gateway, Signal, config, eventually, for_stores, free_address, provider, soon,
};
use futures_util::future::join_all;
use http::Method;
use serde_json::{Value, json};

use crate::discovery::{discovery, enlist, key, rig};

const PROTOCOL: Protocol = Protocol::Dubbo;
/// Ends a drain that is expected to wait in vain, but leaves a busy machine time to report.
const BRIEFLY: &str = "timeout=1s";

/// Gateways `gw-0`, `gw-1`... that share three providers.
struct Fleet {
    gateways: Vec<Gateway>,
    listeners: Vec<SocketAddr>,
    providers: Vec<Provider>,
    backends: [SocketAddr; 3],
}

impl Fleet {
    async fn start(store: &Server, size: usize) -> Self {
        let providers = join_all((0..3).map(|_| provider(PROTOCOL))).await;
        let mut fleet = Self {
            gateways: Vec::new(),
            listeners: Vec::new(),
            backends: [0, 1, 2].map(|index| providers[index].address()),
            providers,
        };
        for index in 0..size {
            fleet.add(&store.keys(), &format!("gw-{index}")).await;
        }
        fleet
    }

    async fn add(&mut self, store: &str, name: &str) {
        let settings = format!(
            "workers = 1
             pool.back.check_interval = '100ms'
             fleet = {{ {store}, name = '{name}', session = '3s' }}"
        );
        let listener = free_address();
        let config = config(PROTOCOL, listener, &self.backends, &settings);
        self.gateways.push(Gateway::start(&config).await);
        self.listeners.push(listener);
    }

    fn load(&self) -> Vec<RunningLoad> {
        let load = |listener: &SocketAddr| Load::new(PROTOCOL, *listener).start();
        self.listeners.iter().map(load).collect()
    }

    async fn assert_unharmed(&self, loads: Vec<RunningLoad>) {
        for load in loads {
            assert!(load.advance(10).await);
            load.stop().await.audit(&self.providers).assert_clean();
        }
    }

    async fn await_all(&self, backend: SocketAddr, state: &str) {
        for gateway in &self.gateways {
            gateway.await_backend(backend, "state", state).await;
        }
    }

    async fn await_members(&self, members: Value) {
        eventually(&format!("the members {members}"), async || {
            self.gateways[0].get("/v1/fleet").await.json["members"] == members
        })
        .await;
    }
}

/// Such as `gw-0:clean gw-1:forced`.
fn parts(verdict: &Value) -> String {
    let members = verdict["members"].as_array().expect("it lists members");
    let part = |part: &Value| format!("{}:{}", part["name"], part["verdict"]).replace('"', "");
    members.iter().map(part).collect::<Vec<_>>().join(" ")
}

fn members(present: &[bool]) -> Value {
    let member = |(index, present)| json!({ "name": format!("gw-{index}"), "present": present });
    present.iter().enumerate().map(member).collect()
}

for_stores!(a_roll_through_any_member_fails_no_call);
async fn a_roll_through_any_member_fails_no_call(store: Server) {
    let mut fleet = Fleet::start(&store, 3).await;
    let loads = fleet.load();
    for (index, backend) in fleet.backends.into_iter().enumerate() {
        let drained = fleet.gateways[index].drain(backend, "").await;
        let verdict = drained.verdict("clean");
        assert_eq!(parts(&verdict), "gw-0:clean gw-1:clean gw-2:clean");
        assert_eq!(fleet.providers[index].seen().running, 0);
        fleet.providers[index].kill().await;
        fleet.providers[index].restart().await.unwrap();
        fleet.gateways[(index + 1) % 3].resume(backend).await;
    }
    fleet.await_all(fleet.backends[2], "active").await;
    fleet.assert_unharmed(loads).await;
    let counted = fleet.gateways[0].metric("ebbgate_drains_total", "clean");
    assert_eq!(counted.await, 1.0);
}

for_stores!(the_verdict_is_the_worst_of_the_members);
async fn the_verdict_is_the_worst_of_the_members(store: Server) {
    let fleet = Fleet::start(&store, 2).await;
    let mut client = Client::connect(PROTOCOL, fleet.listeners[1]).await.unwrap();
    let call =
        tokio::spawn(async move { client.call(Call::lasting(Duration::from_secs(60))).await });
    let busy = || fleet.providers.iter().find(|it| it.seen().running == 1);
    eventually("the call to run", async || busy().is_some()).await;
    let backend = busy().unwrap().address();

    let resume = async {
        let [_, other] = &fleet.gateways[..] else {
            unreachable!()
        };
        other.await_backend(backend, "state", "draining").await;
        other.resume(backend).await;
    };
    let (cancelled, ()) = tokio::join!(fleet.gateways[0].drain(backend, "timeout=60s"), resume);
    assert_eq!(cancelled.status, 409);
    cancelled.verdict("cancelled");

    let verdict = fleet.gateways[0].drain(backend, BRIEFLY).await;
    let verdict = verdict.verdict("forced");
    assert_eq!(parts(&verdict), "gw-0:clean gw-1:forced");
    assert_eq!(verdict["cut"], 1);
    assert!(call.await.unwrap().is_err());
}

for_stores!(a_paused_or_vanished_member_is_named_until_it_returns_or_is_forgotten);
async fn a_paused_or_vanished_member_is_named_until_it_returns_or_is_forgotten(store: Server) {
    let mut fleet = Fleet::start(&store, 3).await;
    let backend = fleet.backends[0];
    fleet.gateways[2].process().signal(Signal::STOP);
    let response = fleet.gateways[0].drain(backend, BRIEFLY).await;
    assert_eq!(response.status, 504);
    let verdict = response.verdict("unconfirmed");
    assert_eq!(parts(&verdict), "gw-0:clean gw-1:clean gw-2:unconfirmed");
    assert_eq!(verdict["blockers"][0]["holder"], "gw-2");

    fleet.gateways[2].process().signal(Signal::CONT);
    fleet.gateways[0].drain(backend, "").await.verdict("clean");

    fleet.gateways[2].kill().await;
    assert!(fleet.gateways[1].stop().await.success());
    let gw_2 = json!({ "name": "gw-2", "present": false });
    let gw_0 = json!({ "name": "gw-0", "present": true });
    fleet.await_members(json!([gw_0, gw_2])).await;
    let survivor = &fleet.gateways[0];
    let drained = survivor
        .cli(&["drain", &backend.to_string(), "--timeout", "100ms"])
        .await;
    assert_eq!(drained.code, Some(4), "{drained:?}");
    assert!(format!("{drained:?}").contains("ebbgate fleet forget gw-2"));
    let listed = survivor.cli(&["fleet", "status"]).await.stdout;
    assert!(listed.contains("vanished") && listed.contains(&backend.to_string()));

    assert_eq!(
        survivor.cli(&["fleet", "forget", "gw-0"]).await.code,
        Some(1)
    );
    assert_eq!(
        survivor.cli(&["fleet", "forget", "gw-9"]).await.code,
        Some(1)
    );
    assert_eq!(
        survivor.cli(&["fleet", "forget", "gw-2"]).await.code,
        Some(0)
    );
    let verdict = survivor.drain(backend, "").await.verdict("clean");
    assert_eq!(parts(&verdict), "gw-0:clean");
}

for_stores!(a_member_is_forgotten_only_once_it_has_stopped);
async fn a_member_is_forgotten_only_once_it_has_stopped(store: Server) {
    let mut fleet = Fleet::start(&store, 2).await;
    let forget = ["fleet", "forget", "gw-1"];
    let refused = fleet.gateways[0].cli(&forget).await;
    assert!(
        refused.code == Some(1) && refused.stderr.contains("gw-1 is still running"),
        "{refused:?}"
    );
    let drained = fleet.gateways[0].drain(fleet.backends[0], "").await;
    assert_eq!(parts(&drained.verdict("clean")), "gw-0:clean gw-1:clean");

    // Its session outlives it, which the command waits out.
    fleet.gateways[1].kill().await;
    let forgotten = fleet.gateways[0].cli(&forget).await;
    assert_eq!(forgotten.code, Some(0), "{forgotten:?}");
    fleet.await_members(members(&[true])).await;
}

for_stores!(min_active_holds_against_drains_sent_to_different_members);
async fn min_active_holds_against_drains_sent_to_different_members(store: Server) {
    let fleet = Fleet::start(&store, 3).await;
    for _ in 0..5 {
        let pairs = fleet.gateways.iter().zip(fleet.backends);
        let responses = join_all(pairs.map(|(gateway, backend)| gateway.drain(backend, ""))).await;
        let mut statuses: Vec<_> = responses.iter().map(|it| it.status).collect();
        statuses.sort_unstable();
        assert_eq!(statuses, [200, 200, 409], "{responses:?}");
        for backend in fleet.backends {
            fleet.gateways[0].resume(backend).await;
            fleet.await_all(backend, "active").await;
        }
    }
}

for_stores!(a_member_obeys_what_was_ordered_while_it_was_away);
async fn a_member_obeys_what_was_ordered_while_it_was_away(store: Server) {
    let mut fleet = Fleet::start(&store, 2).await;
    let [resumed, drained, left] = fleet.backends;
    let joined = provider(PROTOCOL).await;
    let place = |backend| format!("/v1/pools/back/backends/{backend}");
    fleet.gateways[0].drain(resumed, "").await.verdict("clean");
    fleet.gateways[1].stop().await;

    let first = &fleet.gateways[0];
    first.resume(resumed).await;
    first.send(Method::PUT, &place(joined.address())).await.ok();
    first.drain(drained, "").await.verdict("clean");
    first
        .send(Method::DELETE, &place(left))
        .await
        .verdict("clean");

    fleet.gateways[1].launch().await;
    fleet.add(&store.keys(), "gw-2").await;
    fleet.providers.push(joined);
    let loads = fleet.load();
    for backend in [resumed, fleet.providers[3].address()] {
        fleet.await_all(backend, "active").await;
    }
    fleet.assert_unharmed(loads).await;
    let calls = |index: usize| fleet.providers[index].seen().calls;
    assert_eq!((calls(1), calls(2)), (0, 0));

    fleet.gateways[2].send(Method::PUT, &place(left)).await.ok();
    fleet.await_all(left, "active").await;
}

for_stores!(a_drain_until_restart_ends_everywhere_by_itself);
async fn a_drain_until_restart_ends_everywhere_by_itself(store: Server) {
    let mut fleet = Fleet::start(&store, 2).await;
    let backend = fleet.backends[0];
    let drained = fleet.gateways[0].drain(backend, "until=restart").await;
    drained.verdict("clean");
    fleet.providers[0].kill().await;
    let watcher = &fleet.gateways[1];
    watcher.await_backend(backend, "healthy", false).await;
    fleet.providers[0].restart().await.unwrap();
    fleet.await_all(backend, "active").await;
    eventually("the order to go", async || {
        watcher.get("/v1/fleet").await.ok()["drains"] == json!([])
    })
    .await;
}

for_stores!(a_drain_until_gone_spares_the_next_owner_of_the_address);
async fn a_drain_until_gone_spares_the_next_owner_of_the_address(store: Server) {
    let settings = |name| {
        let fleet = format!("fleet = {{ {}, name = '{name}' }}", store.keys());
        discovery(&store, &store.keys()) + &fleet
    };
    let (asker, other) = (rig(2, &settings("a")).await, rig(0, &settings("b")).await);
    let backend = asker.backend(0);
    for index in 0..2 {
        enlist(&store, &asker, index).await;
        other
            .gateway
            .await_backend(asker.backend(index), "state", "active")
            .await;
    }
    let drained = asker.gateway.drain(backend, "until=gone&timeout=1s").await;
    assert_eq!(parts(&drained.verdict("clean")), "a:clean b:clean");

    store.delete(&key(&store, backend)).await;
    eventually("the order to go", async || {
        other.gateway.get("/v1/fleet").await.ok()["drains"] == json!([])
    })
    .await;
    enlist(&store, &asker, 0).await;
    other
        .gateway
        .await_backend(backend, "state", "active")
        .await;

    // An address that has its next owner is not listed as drained until the deadline.
    let drained = asker.gateway.drain(backend, "until=gone&timeout=1h").await;
    drained.verdict("clean");
    store.delete(&key(&store, backend)).await;
    eventually("the backend to leave", async || {
        let listed = asker.gateway.get("/v1/pools").await.text;
        !listed.contains(&backend.to_string())
    })
    .await;
    enlist(&store, &asker, 0).await;
    eventually("the order to go", async || {
        asker.gateway.get("/v1/fleet").await.ok()["drains"] == json!([])
    })
    .await;
}

for_stores!(a_member_that_is_cut_off_serves_on_and_catches_up);
async fn a_member_that_is_cut_off_serves_on_and_catches_up(store: Server) {
    let mut fleet = Fleet::start(&store, 1).await;
    let cable = Cable::to(store.address).await;
    fleet.add(&store.keys_through(cable.address), "gw-1").await;
    let [first, second, _] = fleet.backends;
    let loads = fleet.load();

    cable.cut();
    let verdict = fleet.gateways[0].drain(first, BRIEFLY).await;
    let verdict = verdict.verdict("unconfirmed");
    assert_eq!(parts(&verdict), "gw-0:clean gw-1:unconfirmed");
    fleet.await_members(members(&[true, false])).await;
    let verdict = fleet.gateways[1].drain(second, "").await;
    let verdict = verdict.verdict("unconfirmed");
    assert_eq!(parts(&verdict), "gw-1:clean store:unconfirmed");
    assert_eq!(fleet.gateways[1].backend(first).await["state"], "active");

    cable.mend();
    fleet.await_all(first, "drained").await;
    fleet.await_members(members(&[true, true])).await;
    fleet.gateways[0].drain(first, "").await.verdict("clean");
    fleet.gateways[0].resume(second).await;
    fleet.await_all(second, "active").await;
    fleet.assert_unharmed(loads).await;
}

for_stores!(drains_outlast_a_store_that_restarts_or_loses_its_data);
async fn drains_outlast_a_store_that_restarts_or_loses_its_data(mut store: Server) {
    let mut fleet = Fleet::start(&store, 2).await;
    let [drained, other, _] = fleet.backends;
    fleet.gateways[0].drain(drained, "").await.verdict("clean");
    let loads = fleet.load();

    store.kill();
    let path = format!("/v1/backends/{drained}/resume");
    assert_eq!(fleet.gateways[0].post(&path).await.status, 503);
    store.restart().await;
    fleet.await_members(members(&[true, true])).await;

    store.wipe();
    store.restart().await;
    fleet.await_members(members(&[true, true])).await;
    let verdict = fleet.gateways[1].drain(other, "").await.verdict("clean");
    assert_eq!(parts(&verdict), "gw-0:clean gw-1:clean");
    fleet.add(&store.keys(), "gw-2").await;
    fleet.await_all(drained, "drained").await;
    fleet.assert_unharmed(loads).await;
    assert_eq!(fleet.providers[0].seen().calls, 0);
}

for_stores!(a_gateway_serves_nothing_until_it_has_joined);
async fn a_gateway_serves_nothing_until_it_has_joined(mut store: Server) {
    let mut fleet = Fleet::start(&store, 1).await;
    let gateway = &mut fleet.gateways[0];
    gateway.stop().await;
    store.kill();
    gateway.spawn();
    eventually("the gateway to give up waiting", async || {
        gateway.log().contains("serving nothing")
    })
    .await;
    let mut client = Client::connect(PROTOCOL, fleet.listeners[0]).await.unwrap();
    let call = tokio::spawn(async move { client.call(Call::quick()).await });
    assert_eq!(gateway.get("/ready").await.status, 503);
    assert_eq!(gateway.status().await["listeners"][0]["connections"], 0);
    store.restart().await;
    soon("the queued call", call).await.unwrap().unwrap();
}

for_stores!(membership_and_verdicts_pass_through_upgrades);
async fn membership_and_verdicts_pass_through_upgrades(store: Server) {
    let fleet = Fleet::start(&store, 2).await;
    let [asker, upgraded] = &fleet.gateways[..] else {
        unreachable!()
    };
    let loads = fleet.load();
    for backend in fleet.backends {
        let (upgrade, drain) = tokio::join!(upgraded.post("/v1/upgrade"), async {
            asker.drain(backend, "").await.verdict("clean");
            asker.drain(backend, "").await.verdict("clean")
        });
        upgrade.ok();
        assert_eq!(parts(&drain), "gw-0:clean gw-1:clean");
        let roll = asker.get("/v1/fleet").await.ok();
        assert_eq!(roll["members"], members(&[true, true]));
        upgraded.resume(backend).await;
    }
    fleet.assert_unharmed(loads).await;
}

for_stores!(two_gateways_with_one_name_are_both_counted);
async fn two_gateways_with_one_name_are_both_counted(store: Server) {
    let mut fleet = Fleet::start(&store, 1).await;
    fleet.add(&store.keys(), "gw-0").await;
    let verdict = fleet.gateways[0].drain(fleet.backends[0], "").await;
    let parts = parts(&verdict.verdict("clean"));
    assert!(parts.starts_with("gw-0:clean gw-0~"), "{parts}");

    // The second now takes the name, and a verdict must find it at every moment.
    let (session, scope) = (
        store.session().await,
        Scope::children("/ebbgate/fleet/members"),
    );
    let (mut listed, mut watch) = session.watch(&scope).await.unwrap();
    fleet.gateways.remove(0).stop().await;
    while listed.keys().any(|key| key.contains('~')) {
        for (key, value) in soon("a change of members", watch.next()).await.unwrap() {
            match value {
                Some(value) => listed.insert(key, value),
                None => listed.remove(&key),
            };
        }
        assert!(!listed.is_empty(), "a serving gateway is no member");
    }
    fleet.await_members(members(&[true])).await;
}
