//! The command line, as a person or a deploy script meets it.

use std::{fs, os::unix::fs::PermissionsExt, process::Command, time::Duration};

use ebbgate::demo::{Call, Protocol};
use ebbgate_tests::{
    Gateway, Output, Process, Rig, Signal, binary, config, eventually, free_address, provider, run,
    send_signal,
};
use serde_json::Value;
use tempfile::TempDir;

const FOREVER: Duration = Duration::from_secs(600);

#[track_caller]
fn expect(output: Output, code: i32, text: &str) -> String {
    let all = format!("{}{}", output.stdout, output.stderr);
    assert!(
        output.code == Some(code) && all.contains(text),
        "{output:?}"
    );
    assert!(!all.contains('\x1b'), "colour in {output:?}");
    output.stdout
}

/// Runs a program for a user who has set nothing up.
fn as_newcomer(home: &TempDir, program: impl AsRef<std::ffi::OsStr>, args: &[&str]) -> Command {
    let mut command = Command::new(program);
    command.args(args).env_clear().env("HOME", home.path());
    command.env("PATH", std::env::var_os("PATH").unwrap());
    command
}

#[tokio::test]
async fn with_no_file_and_no_token_the_printed_curl_and_the_commands_just_work() {
    let home = TempDir::new().unwrap();
    let providers = [provider(Protocol::Tcp).await, provider(Protocol::Tcp).await];
    let [first, second] = providers.each_ref().map(|it| it.address().to_string());
    let [listen, admin] = [(); 2].map(|()| free_address().to_string());
    let (state, printed) = (home.path().join("it's état"), home.path().join("printed"));
    let flags = [
        "run",
        "--listen",
        &listen,
        "--protocol",
        "tcp",
        "--backend",
        &first,
        &second,
    ];
    let mut command = as_newcomer(&home, binary(), &flags);
    command.args(["--admin", &admin, "--state-dir"]).arg(&state);
    command.stdout(fs::File::create(&printed).unwrap());
    let mut gateway = Process::spawn(command.stderr(std::process::Stdio::null()));
    let welcome = || fs::read_to_string(&printed).unwrap();
    eventually("the welcome", async || welcome().contains("/drain")).await;

    let token = state.join("token");
    assert_eq!(
        fs::metadata(&token).unwrap().permissions().mode() & 0o777,
        0o600
    );
    let welcome = welcome();
    assert!(!welcome.contains(fs::read_to_string(&token).unwrap().trim()));
    let curl = welcome.lines().find(|line| line.contains("curl")).unwrap();
    let drained = run(as_newcomer(&home, "sh", &["-c", curl])).await;
    expect(drained, 0, r#""verdict":"clean""#);

    let resume = ["resume", &first, "--admin", &admin];
    expect(
        run(as_newcomer(&home, binary(), &resume)).await,
        0,
        "is warming",
    );
    let stranger = TempDir::new().unwrap();
    let mut command = as_newcomer(&stranger, binary(), &resume);
    expect(
        run(as_newcomer(&stranger, binary(), &resume)).await,
        1,
        "--token-file",
    );
    command.arg("--token-file").arg(token);
    expect(run(command).await, 0, &first);

    gateway.signal(Signal::INT);
    assert!(gateway.wait().await.success());
    expect(
        run(as_newcomer(&home, binary(), &resume)).await,
        1,
        "is it running?",
    );
}

#[tokio::test]
async fn the_token_is_found_after_an_upgrade_has_moved_the_api() {
    let (home, listen) = (TempDir::new().unwrap(), free_address());
    let mut gateway = Gateway::prepare(&config(Protocol::Tcp, listen, &[], ""));
    let state_home = home.path().join(".local/state").display().to_string();
    gateway.env.push(("XDG_STATE_HOME".into(), state_home));
    gateway.env.push(("EBBGATE_TOKEN".into(), String::new()));
    gateway.launch().await;

    let moved = free_address().to_string();
    let settings = format!("admin.listen = '{moved}'");
    gateway.write_config(&config(Protocol::Tcp, listen, &[], &settings));
    let old = gateway.address.to_string();
    let ebbgate = async |args: &[&str]| run(as_newcomer(&home, binary(), args)).await;
    expect(
        ebbgate(&["upgrade", "--admin", &old]).await,
        0,
        "serves now",
    );
    let is_found = async || ebbgate(&["status", "--admin", &moved]).await.code == Some(0);
    eventually("the token to be found", is_found).await;
}

#[tokio::test]
async fn a_replaced_token_file_counts_at_once_and_an_upgrade_ends_the_old_token() {
    let mut gateway = Gateway::prepare(&config(Protocol::Tcp, free_address(), &[], ""));
    let home = gateway.path("home").display().to_string();
    gateway.env.push(("XDG_STATE_HOME".into(), home));
    gateway.env.push(("EBBGATE_TOKEN".into(), String::new()));
    gateway.launch().await;
    let (file, old) = (gateway.state_dir().join("token"), gateway.path("old"));
    fs::rename(&file, &old).unwrap();
    let [new, old] = [&file, &old].map(|path| format!("--token-file={}", path.display()));
    fs::write(&file, "the-next-token\n").unwrap();

    expect(gateway.cli(&["status"]).await, 1, "another token");
    expect(gateway.cli(&["status", &old]).await, 0, "front");
    expect(gateway.cli(&["upgrade", &new]).await, 0, "serves now");
    expect(gateway.cli(&["status", &old]).await, 1, "another token");
}

#[tokio::test]
async fn a_mistake_with_tls_is_explained() {
    let mut gateway = Gateway::prepare("");
    let (chain, key) = (gateway.path("cert.pem"), gateway.path("key.pem"));
    let mut params = rcgen::CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    let pair = rcgen::KeyPair::generate().unwrap();
    fs::write(&chain, params.self_signed(&pair).unwrap().pem()).unwrap();
    fs::write(&key, pair.serialize_pem()).unwrap();
    let tls = format!("admin.tls.certificates = [{{ certificate = {chain:?}, key = {key:?} }}]");
    gateway.write_config(&config(Protocol::Tcp, free_address(), &[], &tls));
    gateway.spawn();
    eventually("the start", async || gateway.log().contains("is ready")).await;

    expect(gateway.cli(&["status"]).await, 1, "pass --ca");
    let trust = format!("--ca={}", chain.display());
    expect(gateway.cli(&["status", &trust]).await, 1, "CA:FALSE");
}

#[tokio::test]
async fn a_setting_with_no_effect_is_pointed_out_by_check_and_at_the_start() {
    for (protocol, is_useless) in [(Protocol::Dubbo, true), (Protocol::Http1, false)] {
        let rig = Rig::start(protocol, 1, "pool.back.idle_close = '1s'").await;
        let mut gateway = rig.gateway;
        let file = gateway.config_path().display().to_string();
        let checked = gateway.cli(&["check", &file]).await;
        assert_eq!(checked.code, Some(0));
        gateway.stop().await;
        for said in [checked.stderr, gateway.log()] {
            assert_eq!(said.contains("pool.back.idle_close"), is_useless, "{said}");
        }
    }
}

#[tokio::test]
async fn the_file_may_be_a_pipe() {
    let mut gateway = Gateway::prepare(&config(Protocol::Tcp, free_address(), &[], ""));
    let script = r#"cat "$3" | "$0" run --config /dev/stdin"#;
    gateway.wrapper = ["sh", "-c", script].map(String::from).into();
    gateway.launch().await;
    assert_eq!(gateway.status().await["pools"][0]["name"], "back");
    gateway.stop().await;
}

#[tokio::test]
async fn a_drain_exits_by_its_verdict() {
    let rig = Rig::start(Protocol::Dubbo, 2, "").await;
    let gateway = &rig.gateway;
    let call = rig.begin(Call::lasting(FOREVER)).await;
    let [busy, idle] = [call.provider, 1 - call.provider].map(|it| rig.backend(it).to_string());

    expect(gateway.cli(&["drain", &idle]).await, 0, "safe to stop");
    expect(gateway.cli(&["drain", &busy]).await, 1, "force");
    expect(
        gateway.cli(&["resume", &idle, "--wait", "active"]).await,
        0,
        "is active",
    );

    let resume = async {
        gateway.await_backend(&busy, "state", "draining").await;
        let status = expect(gateway.cli(&["status"]).await, 0, "to the deadline");
        assert!(
            status.contains(&format!("{busy} is waiting for")),
            "{status}"
        );
        gateway.resume(&busy).await;
    };
    let patient = ["drain", &busy, "--timeout", "5m"];
    let (cancelled, ()) = tokio::join!(gateway.cli(&patient), resume);
    expect(cancelled, 1, "cancelled");

    let forced = gateway
        .cli(&["drain", &busy, "--timeout=0s", "--json"])
        .await;
    let verdict: Value = serde_json::from_str(&expect(forced, 3, "forced")).unwrap();
    assert_eq!(verdict["cut"], 1);

    expect(
        gateway
            .cli(&["drain", "--listener", "front", "--no-wait"])
            .await,
        0,
        "is draining",
    );
    expect(
        gateway.cli(&["resume", "--listener", "front"]).await,
        0,
        "is active",
    );
    expect(
        gateway.cli(&["drain", &idle, "--timeout", "10"]).await,
        2,
        "has no unit",
    );
    expect(gateway.cli(&["drain", "a/../b"]).await, 1, "not an address");
}

#[tokio::test]
async fn with_several_gateways_the_worst_verdict_wins() {
    let rig = Rig::start(Protocol::Dubbo, 2, "").await;
    let backends = [rig.backend(0), rig.backend(1)];
    let other = Gateway::start(&config(Protocol::Dubbo, free_address(), &backends, "")).await;
    let call = rig.begin(Call::lasting(FOREVER)).await;
    let busy = rig.backend(call.provider).to_string();
    let both = format!(
        "--admin={},localhost:{}",
        other.address,
        rig.gateway.address.port()
    );

    let forced = other.cli(&["drain", &busy, "--timeout=0s", &both]).await;
    expect(forced, 3, &format!("{}: clean", other.address));
    let resumed = expect(other.cli(&["resume", &busy, "--json", &both]).await, 0, "");
    let resumed: Value = serde_json::from_str(&resumed).unwrap();
    for gateway in [&other, &rig.gateway] {
        assert_eq!(resumed[gateway.address.to_string()]["state"], "active");
    }

    let paused = other.pid().await;
    send_signal(paused, Signal::STOP);
    let unconfirmed = other.cli(&["drain", &busy, &both]).await;
    send_signal(paused, Signal::CONT);
    expect(
        unconfirmed,
        4,
        &format!("{} has stopped answering", other.address),
    );
}

#[tokio::test]
async fn status_lines_up_and_follows_joins_and_leaves() {
    let rig = Rig::start(Protocol::Tcp, 1, "").await;
    let gateway = &rig.gateway;
    let absent = free_address().to_string();
    expect(
        gateway.cli(&["join", "back", &absent, "--weight=7"]).await,
        0,
        "refused",
    );

    let status = expect(gateway.cli(&["status"]).await, 0, "kernel programs");
    let column = |row: &str, cell: &str| status.lines().find(|it| it.contains(row))?.find(cell);
    assert!(column("POOL", "STATE").is_some(), "{status}");
    assert_eq!(
        column("POOL", "STATE"),
        column(&absent, "starting"),
        "{status}"
    );

    let watched = gateway.path("watched");
    let mut watch = gateway.command(&["status", "--watch", "--json"]);
    let _watch = Process::spawn(watch.stdout(fs::File::create(&watched).unwrap()));
    let counted = async |count: usize| {
        let lines = fs::read_to_string(&watched).unwrap();
        let last = lines
            .lines()
            .last()
            .and_then(|it| serde_json::from_str::<Value>(it).ok());
        last.is_some_and(|status| status["backends"].as_array().unwrap().len() == count)
    };
    eventually("two backends", async || counted(2).await).await;
    expect(gateway.cli(&["leave", "back", &absent]).await, 0, "clean");
    eventually("one backend", async || counted(1).await).await;
}

#[tokio::test]
async fn a_bad_file_is_explained_by_check_by_reload_and_by_upgrade() {
    let rig = Rig::start(Protocol::Tcp, 1, "").await;
    let gateway = &rig.gateway;
    let file = gateway.config_path().display().to_string();
    expect(
        gateway.cli(&["check", &file]).await,
        0,
        "1 listener, 1 pool, 1 backend",
    );
    expect(gateway.cli(&["reload"]).await, 0, "reloaded");
    expect(gateway.cli(&["upgrade"]).await, 0, "serves now");

    let with = |settings| config(Protocol::Tcp, rig.address, &[rig.backend(0)], settings);
    gateway.write_config(&with("pool.back.warmpu = '1s'"));
    for command in [&["check", &file][..], &["reload"], &["upgrade"]] {
        expect(gateway.cli(command).await, 1, "did you mean `warmup`?");
    }
    gateway.write_config(&with("pool.back.tls.ca = 'absent.pem'"));
    expect(gateway.cli(&["check", &file]).await, 1, "absent.pem");
    rig.call().await;
}

#[tokio::test]
async fn json_logs_say_who_asked_for_a_drain_and_how_it_ended() {
    let rig = Rig::start(
        Protocol::Dubbo,
        2,
        "log = { format = 'json', access = true }",
    )
    .await;
    let mut gateway = rig.gateway;
    let mut drain = gateway.command(&["drain", &rig.providers[0].address().to_string()]);
    drain.env_remove("SUDO_USER").env("USER", "deploy");
    expect(run(drain).await, 0, "clean");
    gateway.stop().await;

    let log = gateway.log();
    let lines = log
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).expect(line));
    let drains: Vec<_> = lines
        .filter(|line| line["by"] == "deploy from 127.0.0.1")
        .collect();
    assert!(
        drains.len() == 1 && drains[0]["verdict"] == "clean",
        "{log}"
    );
}

#[tokio::test]
async fn a_log_that_nobody_reads_stalls_nothing() {
    let (provider, listen) = (provider(Protocol::Dubbo).await, free_address());
    let backends = [provider.address()];
    let mut gateway = Gateway::prepare(&config(
        Protocol::Dubbo,
        listen,
        &backends,
        "log.access = true",
    ));
    gateway.wrapper = ["sh", "-c", r#""$0" "$@" 2>&1 | sleep 600"#]
        .map(String::from)
        .into();
    gateway.launch().await;
    let mut load = ebbgate::demo::Load::new(Protocol::Dubbo, listen);
    (load.interval, load.delay, load.depth) = (Duration::ZERO, Duration::ZERO, 32);
    let load = load.start();
    // More lines than the pipe and the backlog hold together.
    assert!(load.advance(12_000).await);
    load.stop().await.audit([&provider]).assert_clean();
    gateway.kill().await;
}

#[tokio::test]
async fn it_describes_itself() {
    let home = TempDir::new().unwrap();
    let ebbgate = async |args: &[&str]| run(as_newcomer(&home, binary(), args)).await;
    expect(ebbgate(&["completions", "bash"]).await, 0, "--until");
    expect(ebbgate(&["openapi"]).await, 0, "/v1/backends/{addr}/drain");
    expect(
        ebbgate(&["man", home.path().to_str().unwrap()]).await,
        0,
        "",
    );
    assert!(home.path().join("ebbgate-drain.1").exists());
    let own = [
        "run",
        "--listen=127.0.0.1:1",
        "--protocol=tcp",
        "--backend=127.0.0.1:1",
    ];
    expect(ebbgate(&own).await, 1, "calls would loop");
}
