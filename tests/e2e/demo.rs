//! `ebbgate demo` and `ebbgate bench drain`.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use ebbgate::demo::{Call, Protocol};
use ebbgate_tests::{Api, Process, Rig, Signal, binary, eventually, run, skip_unless_root};
use serde_json::Value;

const NOBODY: u32 = 65534;

#[tokio::test]
async fn without_root_the_demo_passes_and_says_how_to_see_the_rest() {
    let directory = tempfile::tempdir().unwrap();
    fs::set_permissions(&directory, Permissions::from_mode(0o755)).unwrap();
    let copy = directory.path().join("ebbgate");
    // A file that this process had open for writing could be busy in another test's child.
    let mut install = Command::new("install");
    install.arg(binary()).arg(&copy);
    run(install).await;
    let mut demo = Command::new(&copy);
    demo.arg("demo").current_dir("/");
    if rustix::process::geteuid().is_root() {
        demo.uid(NOBODY).gid(NOBODY);
    }

    let output = run(demo).await;
    assert_eq!(output.code, Some(0), "{output:#?}");
    let sudo = format!("sudo {} demo", copy.display());
    for expected in [" 0 failed calls", "8 clients got \"READONLY\"", &sudo] {
        assert!(output.stdout.contains(expected), "{}", output.stdout);
    }
}

#[tokio::test]
async fn as_root_the_demo_steers_and_holds_until_it_is_interrupted() {
    if skip_unless_root() {
        return;
    }
    let output = tempfile::NamedTempFile::new().unwrap();
    let mut command = Command::new(binary());
    command.args(["demo", "--hold"]).env("NO_COLOR", "1");
    let mut demo = Process::spawn(command.stdout(File::create(&output).unwrap()));
    let text = || fs::read_to_string(&output).unwrap();
    eventually("the link", async || {
        assert_eq!(demo.exit_status(), None, "{}", text());
        text().contains("#token=")
    })
    .await;
    let text = text();
    assert_eq!(text.matches("steered to :").count(), 9, "{text}");
    assert!(text.contains("steered 9 direct connects"), "{text}");

    let link = text
        .split_whitespace()
        .find_map(|word| word.strip_prefix("http://"));
    let (admin, token) = link.unwrap().split_once("/#token=").unwrap();
    let mut api = Api::new(admin.parse().unwrap());
    api.token = token.into();
    let backend = api.status().await["backends"][0]["address"].clone();
    let backend = backend.as_str().unwrap();
    eventually("load", async || {
        api.backend(backend).await["in_flight"] != 0
    })
    .await;

    demo.signal(Signal::INT);
    assert!(demo.wait().await.success());
    assert_eq!(demo.family(), [0; 0]);
    let gone = async || tokio::net::TcpStream::connect(backend).await.is_err();
    eventually("the providers to end", gone).await;
}

#[tokio::test]
async fn bench_drain_measures_a_backend_and_leaves_it_in_service() {
    let rig = Rig::start(Protocol::Dubbo, 2, "").await;
    let (load, backend) = (rig.load().start(), rig.backend(0).to_string());
    let args = [
        "bench",
        "drain",
        &backend,
        "--rounds=5",
        "--pause=20ms",
        "--json",
    ];
    let output = rig.gateway.cli(&args).await;
    assert_eq!(output.code, Some(0), "{output:?}");

    let summary: Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!(summary["rounds"].as_array().unwrap().len(), 5);
    assert!(summary["drain_ms"]["p50"].as_f64() > Some(0.0));
    assert_eq!(
        rig.gateway.metric("ebbgate_drains_total", "clean").await,
        5.0
    );
    rig.await_call(0).await;
    rig.assert_unharmed(load).await;
}

#[tokio::test]
async fn bench_drain_neither_cuts_a_call_nor_undoes_a_drain() {
    let rig = Rig::start(Protocol::Dubbo, 2, "").await;
    let call = rig.begin(Call::lasting(Duration::from_secs(3600))).await;
    let [busy, idle] = [call.provider, 1 - call.provider].map(|it| rig.backend(it).to_string());

    let output = rig
        .gateway
        .cli(&["bench", "drain", &busy, "--pause=0s", "--timeout=200ms"])
        .await;
    assert!(output.stderr.contains("still had work"), "{output:?}");
    let backend = rig.gateway.backend(&busy).await;
    assert_eq!(
        (&backend["state"], &backend["in_flight"]),
        (&"active".into(), &1.into())
    );

    rig.gateway.drain(&idle, "").await.verdict("clean");
    assert_eq!(
        rig.gateway.cli(&["bench", "drain", &idle]).await.code,
        Some(1)
    );
    assert_eq!(rig.gateway.backend(&idle).await["state"], "drained");
}
