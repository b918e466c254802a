//! An operator's drain ends only as the operator said, and is on disk before it is confirmed.

use std::fs;
use std::path::PathBuf;

use ebbgate::demo::Protocol;
use ebbgate_tests::{
    Gateway, Rig, config, for_protocols, free_address, provider, skip_unless_root, soon,
};

const QUICK_CHECKS: &str = "pool.back.check_interval = '30ms'";

for_protocols!(a_drain_outranks_health_and_an_empty_pool: tcp, http1, dubbo);
async fn a_drain_outranks_health_and_an_empty_pool(protocol: Protocol) {
    let mut rig = Rig::start(protocol, 2, QUICK_CHECKS).await;
    let (a, b) = (rig.backend(0), rig.backend(1));
    rig.gateway.drain(a, "").await.verdict("clean");
    rig.providers[0].kill().await;
    rig.gateway.await_backend(a, "healthy", false).await;
    rig.providers[0].restart().await.unwrap();
    rig.gateway.await_backend(a, "healthy", true).await;
    rig.providers[1].kill().await;
    rig.gateway.await_backend(b, "healthy", false).await;

    assert!(!rig.serves().await);
    assert_eq!(rig.providers[0].seen().calls, 0);
    assert_eq!(rig.gateway.backend(a).await["state"], "drained");

    rig.gateway.resume(a).await;
    assert_eq!(rig.call().await, 0);
}

#[tokio::test]
async fn a_drain_and_its_resume_each_survive_a_crash() {
    let mut rig = Rig::start(Protocol::Dubbo, 2, "").await;
    let a = rig.backend(0);
    rig.gateway.drain(a, "").await.verdict("clean");
    rig.gateway.kill().await;
    rig.gateway.launch().await;
    assert_eq!(rig.gateway.backend(a).await["state"], "drained");
    for _ in 0..20 {
        assert_eq!(rig.call().await, 1);
    }

    rig.gateway.resume(a).await;
    rig.gateway.kill().await;
    rig.gateway.launch().await;
    rig.gateway.await_backend(a, "state", "active").await;
}

#[tokio::test]
async fn a_damaged_state_file_stops_the_start_and_is_left_as_it_was() {
    let mut rig = Rig::start(Protocol::Dubbo, 2, "").await;
    rig.gateway.drain(rig.backend(0), "").await.verdict("clean");
    rig.gateway.stop().await;
    let path = file_that_names(&rig.gateway, &rig.backend(0).to_string());
    let whole = fs::read(&path).unwrap();

    for damaged in [&whole[..whole.len() / 2], b"", b"\xff\x00\xff"] {
        fs::write(&path, damaged).unwrap();
        let logged = rig.gateway.log().len();
        rig.gateway.spawn();
        assert_eq!(rig.gateway.wait().await.code(), Some(1));
        assert!(rig.gateway.log()[logged..].contains(path.to_str().unwrap()));
        assert_eq!(fs::read(&path).unwrap(), damaged);
    }
}

#[tokio::test]
async fn a_full_disk_fails_the_drain_and_says_so() {
    if skip_unless_root() {
        return;
    }
    let providers = [provider(Protocol::Tcp).await, provider(Protocol::Tcp).await];
    let backends = providers.each_ref().map(|provider| provider.address());
    let mut gateway = Gateway::prepare(&config(Protocol::Tcp, free_address(), &backends, ""));
    let state_dir = gateway.state_dir().display().to_string();
    fs::create_dir(&state_dir).unwrap();
    // The small disk exists only in the gateway's own mount namespace.
    let mount = r#"mount -t tmpfs -o size=64k,mode=700 tmpfs "$0" && exec "$@""#;
    let wrapper = ["unshare", "--mount", "sh", "-c", mount, &state_dir];
    gateway.wrapper = wrapper.map(String::from).into();
    gateway.launch().await;
    let filler = format!("/proc/{}/root{state_dir}/filler", gateway.pid().await);
    fs::write(&filler, [0; 128 << 10]).unwrap_err();

    let response = gateway.drain(backends[0], "timeout=1h");
    let response = soon("the drain to fail", response).await;
    assert!(response.status >= 500, "{response:?}");
    assert!(response.text.contains("No space left"), "{response:?}");

    fs::remove_file(&filler).unwrap();
    gateway.drain(backends[0], "").await.verdict("clean");
}

fn file_that_names(gateway: &Gateway, text: &str) -> PathBuf {
    let entries = fs::read_dir(gateway.state_dir()).unwrap();
    let mut paths = entries.map(|entry| entry.unwrap().path());
    paths
        .find(|path| fs::read_to_string(path).is_ok_and(|content| content.contains(text)))
        .expect("the drain is on disk")
}
