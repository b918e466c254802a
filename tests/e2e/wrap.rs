//! `ebbgate wrap`

use std::{
    fs::{self, File},
    net::SocketAddr,
    os::unix::net::UnixDatagram,
    process::Command,
    time::Duration,
};

use ebbgate::demo::{Call, Client, Protocol};
use ebbgate_tests::{
    Gateway, Process, Rig, Signal, config, eventually, free_address, run, soon,
    store::{Kind, Server},
};

/// The sample provider, in a script of [`wrap`].
const PROVIDER: &str = r#""$EBBGATE" demo provider --protocol dubbo --listen "$ADDRESS""#;

/// Wraps a shell script, which runs in the gateway's directory.
fn wrap(gateway: &Gateway, address: SocketAddr, flags: &[&str], script: &str) -> Command {
    let mut command = gateway.command(&["wrap", "--pool", "back", "--address"]);
    command
        .arg(address.to_string())
        .args(flags)
        .args(["--", "sh", "-c", script]);
    command
        .env("EBBGATE", &gateway.binary)
        .env("ADDRESS", address.to_string());
    let log = File::options()
        .create(true)
        .append(true)
        .open(gateway.path("log"));
    command.current_dir(gateway.path("")).stderr(log.unwrap());
    command
}

async fn start(gateway: &Gateway, address: SocketAddr, flags: &[&str], script: &str) -> Process {
    let wrapped = Process::spawn(&mut wrap(gateway, address, flags, script));
    gateway.await_backend(address, "state", "active").await;
    wrapped
}

fn notes(gateway: &Gateway) -> String {
    fs::read_to_string(gateway.path("notes")).unwrap_or_default()
}

async fn is_listed(gateway: &Gateway, address: SocketAddr) -> bool {
    (gateway.get("/v1/backends").await.text).contains(&address.to_string())
}

#[tokio::test]
async fn a_provider_that_dies_on_term_is_replaced_under_load_with_no_failed_call() {
    let rig = Rig::start(Protocol::Dubbo, 1, "").await;
    let (address, load) = (free_address(), rig.load().start());
    let abrupt = format!("trap 'kill -9 $!; exit 7' TERM; {PROVIDER} & wait");
    for signal in [Signal::TERM, Signal::INT, Signal::USR2] {
        let mut wrapped = start(&rig.gateway, address, &[], &abrupt).await;
        let before = load.peek(|report| report.answers.len());
        let has_served = |report: &ebbgate::demo::Report| {
            (report.answers[before..].iter()).any(|answer| answer.provider == address.port())
        };
        eventually("it to serve", async || load.peek(has_served)).await;
        wrapped.signal(signal);
        assert_eq!(wrapped.wait().await.code(), Some(7));
        assert!(!is_listed(&rig.gateway, address).await);
    }
    let report = load.stop().await;
    assert!(report.failures.is_empty(), "{:?}", report.failures);
    assert_eq!(report.disconnects, 0);
}

#[tokio::test]
async fn the_call_finishes_then_the_commands_run_in_order_then_term_is_sent() {
    let rig = Rig::start(Protocol::Dubbo, 0, "").await;
    let (gateway, address) = (&rig.gateway, free_address());
    let flags = [
        r#"--on-drain="$EBBGATE" status --json | grep -m1 '"verdict"' >> notes; exit 1"#,
        "--on-drain=echo second >> notes",
    ];
    // The script ends at once on TERM, and leaves its child to finish.
    let script = format!(
        "(trap 'sleep 0.2; echo term >> notes; exit' TERM; {PROVIDER} & wait) & \
         trap 'echo hup >> notes' HUP; wait; wait"
    );
    let mut wrapped = start(gateway, address, &flags, &script).await;
    wrapped.signal(Signal::HUP);
    eventually("the HUP", async || notes(gateway) == "hup\n").await;

    let mut client = rig.client().await;
    let call =
        tokio::spawn(async move { client.call(Call::lasting(Duration::from_secs(2))).await });
    gateway.await_backend(address, "in_flight", 1).await;
    wrapped.signal(Signal::TERM);
    wrapped.signal(Signal::INT);
    soon("the reply", call).await.unwrap().unwrap();
    assert_eq!(wrapped.wait().await.code(), Some(128 + 15));
    let notes = notes(gateway);
    let order: Vec<_> = notes.lines().map(str::trim).collect();
    assert_eq!(order, ["hup", r#""verdict": "clean","#, "second", "term"]);
}

#[tokio::test]
async fn what_hangs_is_killed() {
    let rig = Rig::start(Protocol::Dubbo, 1, "").await;
    let address = free_address();
    let flags = [
        "--on-drain=sleep 600",
        "--command-timeout=50ms",
        "--kill-after=50ms",
    ];
    let deaf = format!("trap '' TERM; {PROVIDER} & sleep 600");
    let mut wrapped = start(&rig.gateway, address, &flags, &deaf).await;
    wrapped.signal(Signal::TERM);
    assert_eq!(wrapped.wait().await.code(), Some(128 + 9));
    assert!(Client::connect(Protocol::Dubbo, address).await.is_err());
}

#[tokio::test]
async fn a_provider_that_dies_leaves_the_pool_and_gives_its_status() {
    let rig = Rig::start(Protocol::Dubbo, 1, "").await;
    let (gateway, address) = (&rig.gateway, free_address());
    let never_ready = run(wrap(gateway, address, &[], "exit 42")).await;
    assert_eq!(never_ready.code, Some(42));

    let script = format!("{PROVIDER} & until [ -e crash ]; do sleep 0.05; done; exit 9");
    let mut wrapped = start(gateway, address, &["--on-drain=echo ran > notes"], &script).await;
    fs::write(gateway.path("crash"), "").unwrap();
    assert_eq!(wrapped.wait().await.code(), Some(9));
    assert!(!is_listed(gateway, address).await);
    assert_eq!(notes(gateway), "");
    assert!(Client::connect(Protocol::Dubbo, address).await.is_err());
}

#[tokio::test]
async fn it_waits_for_readiness_and_for_a_gateway_that_is_away_and_then_tells_systemd() {
    let mut rig = Rig::start(Protocol::Dubbo, 1, "").await;
    let (gateway, address) = (&mut rig.gateway, free_address());
    gateway.stop().await;
    let systemd = UnixDatagram::bind(gateway.path("notify")).unwrap();
    systemd.set_nonblocking(true).unwrap();
    let flags = ["--ready=echo asked >> notes; test -e warm"];
    let mut command = wrap(gateway, address, &flags, &format!("exec {PROVIDER}"));
    let mut wrapped = Process::spawn(command.env("NOTIFY_SOCKET", gateway.path("notify")));

    eventually("two tries", async || notes(gateway).lines().count() > 1).await;
    assert!(!gateway.log().contains("will keep trying"));
    fs::write(gateway.path("warm"), "").unwrap();
    eventually("a try", async || gateway.log().contains("will keep trying")).await;
    let mut message = [0; 64];
    assert!(systemd.recv(&mut message).is_err());

    gateway.launch().await;
    eventually("READY", async || systemd.recv(&mut message).is_ok()).await;
    assert!(message.starts_with(b"READY=1"));
    assert_eq!(gateway.backend(address).await["state"], "active");

    gateway.kill().await;
    wrapped.signal(Signal::TERM);
    assert_eq!(wrapped.wait().await.code(), Some(0));
}

#[tokio::test]
async fn an_operators_drain_outlasts_a_restart() {
    let rig = Rig::start(Protocol::Dubbo, 1, "").await;
    let (gateway, address) = (&rig.gateway, free_address());
    let script = format!("exec {PROVIDER}");
    let mut wrapped = start(gateway, address, &[], &script).await;
    gateway.drain(address, "").await.verdict("clean");
    wrapped.signal(Signal::TERM);
    wrapped.wait().await;

    let _again = Process::spawn(&mut wrap(gateway, address, &[], &script));
    gateway.await_backend(address, "pools", vec!["back"]).await;
    assert_eq!(gateway.backend(address).await["state"], "drained");
}

#[tokio::test]
async fn it_still_drains_after_the_token_has_been_changed() {
    let mut gateway = Gateway::prepare(&config(Protocol::Dubbo, free_address(), &[], ""));
    let home = gateway.path("home").display().to_string();
    gateway.env.push(("XDG_STATE_HOME".into(), home.clone()));
    gateway.env.push(("EBBGATE_TOKEN".into(), String::new()));
    gateway.launch().await;
    let file = gateway.state_dir().join("token");
    gateway.api.token = fs::read_to_string(&file).unwrap().trim().to_owned();
    let address = free_address();
    let mut command = wrap(&gateway, address, &[], &format!("exec {PROVIDER}"));
    let mut wrapped = Process::spawn(command.env("XDG_STATE_HOME", home));
    gateway.await_backend(address, "state", "active").await;

    fs::write(&file, "the-next-token\n").unwrap();
    gateway.post("/v1/upgrade").await.ok();
    gateway.api.token = "the-next-token".into();
    wrapped.signal(Signal::TERM);
    wrapped.wait().await;
    assert_eq!(gateway.metric("ebbgate_drains_total", "clean").await, 1.0);
}

#[tokio::test]
async fn with_etcd_it_registers_and_is_drained_before_it_withdraws() {
    let Some(etcd) = Server::start(Kind::Etcd).await else {
        return;
    };
    let discovery = format!(
        "pool.back.discovery = {{ {}, prefix = '/orders' }}",
        etcd.keys()
    );
    let rig = Rig::start(Protocol::Dubbo, 1, &discovery).await;
    let (gateway, address) = (&rig.gateway, free_address());
    let registry = format!("--etcd=http://{}", etcd.address);
    let listen = address.to_string();
    let mut command = gateway.command(&[
        "wrap",
        "--address",
        &listen,
        &registry,
        "--etcd-prefix=/orders",
        "--",
    ]);
    command.arg(&gateway.binary).args([
        "demo",
        "provider",
        "--protocol=dubbo",
        "--listen",
        &listen,
    ]);
    command.stderr(std::process::Stdio::null());

    // The second round shows that the first left no drain behind.
    for round in 1..=2 {
        let mut wrapped = Process::spawn(&mut command);
        gateway.await_backend(address, "state", "active").await;
        wrapped.signal(Signal::TERM);
        assert!(wrapped.wait().await.success());
        assert_eq!(
            gateway.metric("ebbgate_drains_total", "clean").await,
            f64::from(round)
        );
        assert_eq!(etcd.list("/orders").await, [""; 0]);
        eventually("it to leave", async || !is_listed(gateway, address).await).await;
    }
}

#[tokio::test]
async fn a_mistake_is_refused_before_the_provider_starts() {
    let rig = Rig::start(Protocol::Dubbo, 1, "").await;
    let gateway = &rig.gateway;
    let (taken, free) = (rig.backend(0).to_string(), free_address().to_string());
    let cases = [
        ("back", &taken, &*gateway.token, "echo", "already listens"),
        ("bakc", &free, &gateway.token, "echo", "no pool bakc"),
        ("back", &free, "wrong", "echo", "token"),
        (
            "back",
            &free,
            &gateway.token,
            "no-such-program",
            "cannot run no-such-program",
        ),
    ];
    for (pool, address, token, program, cause) in cases {
        let mut command =
            gateway.command(&["wrap", "--pool", pool, "--address", address, "--", program]);
        command.env("EBBGATE_TOKEN", token);
        let output = run(command).await;
        assert!(
            output.code == Some(1) && output.stderr.contains(cause),
            "{output:?}"
        );
        assert_eq!(output.stdout, "");
    }
}
