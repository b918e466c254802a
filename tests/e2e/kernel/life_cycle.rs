//! Starting, stopping, crashing and upgrading, and the commands that go with the kernel plane.

use std::os::unix::fs::chown;

use ebbgate_tests::{binary, eventually, run, skip_unless_root};

use super::*;

const NOBODY: u32 = 65_534;

/// A [`Gateway::wrapper`] that runs it as nobody, with only these capabilities.
fn as_nobody(capabilities: &str) -> Vec<String> {
    let ids = format!("setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups");
    let words = format!("{ids} --inh-caps={capabilities} --ambient-caps={capabilities}");
    words.split(' ').map(String::from).collect()
}

/// Lets nobody run `gateway` in `cgroup`, as `Delegate=yes` and `StateDirectory=` do.
fn delegate(gateway: &mut Gateway, cgroup: &Cgroup, capabilities: &str) {
    for path in [
        cgroup.0.clone(),
        cgroup.0.join("cgroup.procs"),
        gateway.path(""),
    ] {
        chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
    }
    // The build directory may be closed to other users. Another process makes the copy: a child
    // forked here meanwhile would hold it open for writing, and it could not be run.
    gateway.binary = gateway.path("ebbgate");
    let copied = Command::new("cp")
        .arg(binary())
        .arg(&gateway.binary)
        .status();
    assert!(copied.unwrap().success());
    gateway.wrapper = [cgroup.wrapper(), as_nobody(capabilities)].concat();
}

/// The ids of the programs that apply to sockets made in `cgroup`.
async fn programs_on(cgroup: &Cgroup) -> Vec<u64> {
    let mut command = Command::new("bpftool");
    command.args(["--json", "cgroup", "show"]).arg(&cgroup.0);
    let programs: Vec<serde_json::Value> =
        serde_json::from_str(&run(command).await.stdout).unwrap_or_default();
    programs
        .iter()
        .map(|program| program["id"].as_u64().unwrap())
        .collect()
}

#[tokio::test]
async fn neither_a_stop_nor_a_crash_lets_programs_or_cgroups_accumulate() {
    if skip_unless_root() {
        return;
    }
    let (parent, watched) = (Cgroup::new(), Cgroup::new());
    let launch = async || {
        let mut gateway = prepare(&[free_address()], &watching(&watched));
        gateway.wrapper = parent.wrapper();
        gateway.launch().await;
        gateway
    };

    let mut crashed = launch().await;
    assert_eq!(programs_on(&watched).await.len(), 6);
    crashed.kill().await;
    eventually("the programs to go", async || {
        programs_on(&watched).await.is_empty()
    })
    .await;
    let left_behind = children(&parent.0);

    let mut next = launch().await;
    assert_eq!(children(&parent.0).len(), 1);
    assert_ne!(children(&parent.0), left_behind);
    assert!(next.stop().await.success());
    assert_eq!(children(&parent.0), [] as [PathBuf; 0]);
    assert_eq!(programs_on(&watched).await, [0; 0]);
}

#[tokio::test]
async fn an_exec_client_stays_watched_across_a_crash_and_restart() {
    if skip_unless_root() {
        return;
    }
    let parent = Cgroup::new();
    let mut provider = Sockets::unwatched();
    let [drained, open] = provider.servers().await;
    let mut gateway = prepare(&[drained, open], "");
    gateway.wrapper = parent.wrapper();
    gateway.launch().await;
    let mut client = Sockets::under_exec(&gateway);
    gateway.drain(drained, "").await.verdict("clean");
    client.hold(drained).await;

    gateway.kill().await;
    gateway.launch().await;
    assert_eq!(client.call(drained).await, open.port());
    gateway.await_backend(open, "kernel_connections", 1).await;
    gateway
        .drain(open, "timeout=100ms&force=true")
        .await
        .verdict("unconfirmed");
}

#[tokio::test]
async fn upgrades_leave_no_gap_in_tracking_or_steering() {
    if skip_unless_root() {
        return;
    }
    let (parent, watched) = (Cgroup::new(), Cgroup::new());
    let mut provider = Sockets::within(&watched);
    let [drained, open, held] = provider.servers().await;
    let (front, dialled) = (free_address(), free_address());
    let settings = format!(
        "{}pool.back.virtual = '{dialled}'\npool.back.idle_close = '10ms'",
        watching(&watched)
    );
    let mut gateway = Gateway::prepare(&configure(front, &[drained, open, held], &settings));
    gateway.wrapper = parent.wrapper();
    gateway.launch().await;
    let (mut direct, mut proxied) = (Sockets::under_exec(&gateway), Sockets::unwatched());
    gateway.drain(drained, "").await.verdict("clean");
    while proxied.hold(front).await.port != held.port() {}
    let blocker = direct.hold(held).await.local;

    direct.ask(format!("churn 50 {drained} {dialled}")).await;
    for _ in 0..3 {
        gateway.post("/v1/upgrade").await.ok();
    }
    assert_eq!(direct.ask("rest").await, "0", "calls failed");
    assert_eq!(provider.arrived(drained).await, 0);

    // The link that the first process opened is the gateway's own, and so no blocker.
    let verdict = gateway
        .drain(held, "timeout=1s")
        .await
        .verdict("unconfirmed");
    let peers: Vec<_> = verdict["blockers"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| &it["peer"])
        .collect();
    assert_eq!(peers, [&blocker.to_string()]);
    direct.close().await;
    gateway.drain(held, "").await.verdict("clean");
    eventually("the old programs to go", async || {
        programs_on(&watched).await.len() == 6
    })
    .await;

    drop((direct, proxied));
    gateway.stop().await;
    assert_eq!(children(&parent.0), [] as [PathBuf; 0]);
}

#[tokio::test]
async fn two_capabilities_and_a_delegated_cgroup_are_enough() {
    if skip_unless_root() {
        return;
    }
    let (parent, watched) = (Cgroup::new(), Cgroup::new());
    let (mut provider, mut client) = (Sockets::unwatched(), Sockets::within(&watched));
    let [drained, open] = provider.servers().await;
    client.hold(drained).await;
    let mut gateway = prepare(&[drained, open], &watching(&watched));
    delegate(&mut gateway, &parent, "+bpf,+net_admin");
    gateway.launch().await;

    gateway
        .drain(drained, "timeout=100ms")
        .await
        .verdict("unconfirmed");
    client.close().await;
    gateway.drain(drained, "").await.verdict("clean");
    assert_eq!(client.call(drained).await, open.port());
}

#[tokio::test]
async fn without_privileges_auto_serves_on_and_require_names_the_cause() {
    if skip_unless_root() {
        return;
    }
    let parent = Cgroup::new();
    let mut provider = Sockets::unwatched();
    let backends = provider.servers::<2>().await;
    let mut gateway = prepare(&backends, "");
    delegate(&mut gateway, &parent, "+net_admin");
    gateway.spawn();
    assert!(!gateway.wait().await.success());
    assert!(gateway.log().contains("lacks CAP_BPF"), "{}", gateway.log());

    gateway.write_config(&config(
        Protocol::Tcp,
        free_address(),
        &backends,
        "kernel.mode = 'auto'",
    ));
    gateway.launch().await;
    assert_eq!(gateway.status().await["kernel"]["mode"], "off");
    assert!(gateway.backend(backends[0]).await["kernel_connections"].is_null());
    gateway.drain(backends[0], "").await.verdict("clean");
    assert_eq!(children(&parent.0), [] as [PathBuf; 0]);

    let exec = gateway.cli(&["exec", "--", "echo", "unwatched"]).await;
    assert_eq!((exec.code, exec.stdout.as_str()), (Some(1), ""));
    assert!(exec.stderr.contains("CAP_BPF"), "{exec:?}");
}

#[tokio::test]
async fn a_missing_cgroup_stops_a_start_that_requires_the_kernel() {
    if skip_unless_root() {
        return;
    }
    let parent = Cgroup::new();
    let mut gateway = prepare(
        &[free_address()],
        &format!("kernel.cgroups = [{:?}]", parent.0.join("absent")),
    );
    gateway.wrapper = parent.wrapper();
    gateway.spawn();
    assert!(!gateway.wait().await.success());
    assert!(
        gateway.log().contains("absent does not exist"),
        "{}",
        gateway.log()
    );
    assert_eq!(children(&parent.0), [] as [PathBuf; 0]);
}

#[tokio::test]
async fn exec_exits_as_its_command_does() {
    if skip_unless_root() {
        return;
    }
    let gateway = start(&[free_address()], "").await;
    assert_eq!(
        gateway
            .cli(&["exec", "--", "sh", "-c", "exit 7"])
            .await
            .code,
        Some(7)
    );
    assert_eq!(
        gateway
            .cli(&["exec", "--", "sh", "-c", "kill $$"])
            .await
            .code,
        None
    );
    let missing = gateway.cli(&["exec", "--", "no-such-command"]).await;
    assert_eq!(missing.code, Some(127));
    assert!(missing.stderr.contains("no-such-command"), "{missing:?}");
}

#[tokio::test]
async fn doctor_passes_with_privileges_and_says_how_to_get_them_without() {
    if skip_unless_root() {
        return;
    }
    let parent = Cgroup::new();
    let mut gateway = prepare(&[], "");
    for (capabilities, code, says) in [
        ("+bpf,+net_admin", 0, "can run here"),
        ("-all", 1, "AmbientCapabilities"),
    ] {
        delegate(&mut gateway, &parent, capabilities);
        let mut command = Command::new(&gateway.wrapper[0]);
        command
            .args(&gateway.wrapper[1..])
            .arg(&gateway.binary)
            .arg("doctor");
        let doctor = run(command).await;
        assert!(
            doctor.code == Some(code) && doctor.stdout.contains(says),
            "{doctor:?}"
        );
        assert_eq!(children(&parent.0), [] as [PathBuf; 0]);
    }
}
