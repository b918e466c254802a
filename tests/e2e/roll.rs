//! `ebbgate roll`

use std::{fs, time::Duration};

use ebbgate::demo::{Call, Protocol};
use ebbgate_tests::{Output, Process, Rig, Signal, eventually, run};
use serde_json::Value;

/// Asks the test to restart a provider, by a file named for it, and waits until that is gone.
const ASK: &str = r#"touch "$0"; while [ -e "$0" ]; do sleep 0.02; done"#;

fn roll(rig: &Rig, flags: &[&str], words: &[&str]) -> impl Future<Output = Output> + use<> {
    let mut command = rig.gateway.command(&["roll", "back"]);
    command
        .args(flags)
        .arg("--")
        .args(words)
        .current_dir(rig.gateway.path(""));
    run(command)
}

/// Waits until `roll` has asked for all of these at once, and restarts them with `kill -9`.
async fn restart(rig: &mut Rig, providers: &[usize]) {
    let request = |provider: &usize| rig.gateway.path(&rig.backend(*provider).to_string());
    let requests: Vec<_> = providers.iter().map(request).collect();
    eventually("the command", async || {
        requests.iter().all(|it| it.exists())
    })
    .await;
    for provider in providers {
        rig.providers[*provider].restart().await.unwrap();
    }
    requests.iter().for_each(|it| fs::remove_file(it).unwrap());
}

/// A rig whose providers are in the order in which they are rolled.
async fn rig(providers: usize) -> Rig {
    let mut rig = Rig::start(Protocol::Dubbo, providers, "").await;
    rig.providers.sort_by_key(|provider| provider.address());
    rig
}

async fn states(rig: &Rig) -> Vec<Value> {
    let backends = rig.gateway.get("/v1/backends").await.ok();
    let backends = backends.as_array().unwrap().iter();
    backends.map(|backend| backend["state"].clone()).collect()
}

#[tokio::test]
async fn a_pool_is_restarted_in_batches_under_load_and_a_drained_backend_is_skipped() {
    let mut rig = rig(4).await;
    rig.gateway.drain(rig.backend(3), "").await.verdict("clean");
    let load = rig.load().start();
    let rolling = roll(
        &rig,
        &["--batch=2", "--json"],
        &["sh", "-c", ASK, "{address}"],
    );
    let restarts = async {
        restart(&mut rig, &[0, 1]).await;
        restart(&mut rig, &[2]).await;
    };
    let (output, ()) = tokio::join!(rolling, restarts);

    assert_eq!(output.code, Some(0), "{output:?}");
    let steps = output
        .stdout
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    let rolled: Vec<_> = steps.map(|step| step["rolled"].clone()).collect();
    assert_eq!(rolled, [true; 3]);
    assert_eq!(
        states(&rig).await,
        ["active", "active", "active", "drained"]
    );
    rig.assert_unharmed(load).await;
}

#[tokio::test]
async fn placeholders_are_arguments_and_no_shell_reads_them() {
    let rig = rig(1).await;
    let words = [
        "printf",
        "<%s>",
        "{host} {port}; $(touch ran)",
        "--at={address}",
    ];
    let output = roll(&rig, &["--force"], &words).await;
    let (address, port) = (rig.backend(0), rig.backend(0).port());
    let expected = format!("<127.0.0.1 {port}; $(touch ran)><--at={address}>");
    assert!(
        output.code == Some(0) && output.stdout.contains(&expected),
        "{output:?}"
    );
    assert!(!rig.gateway.path("ran").exists());
}

#[tokio::test]
async fn a_failed_command_stops_it_with_the_rest_untouched() {
    let rig = rig(3).await;
    let second = rig.backend(1).to_string();
    let output = roll(&rig, &[], &["test", "{address}", "!=", &second]).await;
    assert_eq!(output.code, Some(1), "{output:?}");
    assert!(
        output.stderr.contains("after 1 of 3 backends"),
        "{output:?}"
    );
    assert!(
        output.stderr.contains(&format!("ebbgate resume {second}")),
        "{output:?}"
    );
    assert_eq!(states(&rig).await, ["active", "drained", "active"]);
}

#[tokio::test]
async fn a_backend_that_does_not_come_back_goes_first_and_stays_drained() {
    let mut rig = rig(3).await;
    rig.providers[2].kill().await;
    rig.gateway
        .await_backend(rig.backend(2), "healthy", false)
        .await;
    let output = roll(&rig, &["--ready-timeout=200ms"], &["true"]).await;
    assert!(
        output.code == Some(1) && output.stderr.contains("is not healthy"),
        "{output:?}"
    );
    assert!(
        output.stderr.contains("after 0 of 3 backends"),
        "{output:?}"
    );
    rig.gateway
        .await_backend(rig.backend(2), "state", "drained")
        .await;
}

#[tokio::test]
async fn an_interrupt_leaves_drained_a_backend_that_is_not_back_yet() {
    let mut rig = rig(2).await;
    rig.providers[0].kill().await;
    let (gateway, backend) = (&rig.gateway, rig.backend(0));
    let mut command = gateway.command(&["roll", "back", "--json", "--", "true"]);
    let mut rolling = Process::spawn(command.stderr(std::process::Stdio::null()));
    eventually("the resume", async || gateway.log().contains("resumed")).await;
    rolling.signal(Signal::INT);
    assert_eq!(rolling.wait().await.code(), Some(1));
    assert_eq!(gateway.backend(backend).await["reasons"][0], "operator");
}

#[tokio::test]
async fn nothing_is_restarted_after_a_drain_that_is_refused_or_not_clean() {
    let rig = rig(2).await;
    let refused = roll(&rig, &["--batch=2"], &["touch", "ran"]).await;
    assert!(
        refused.code == Some(1) && refused.stderr.contains("min_active"),
        "{refused:?}"
    );
    assert_eq!(states(&rig).await, ["active"; 2]);

    let call = rig.begin(Call::lasting(Duration::from_secs(600))).await;
    let port = rig.backend(call.provider).port().to_string();
    let forced = roll(&rig, &["--timeout=500ms"], &["touch", "{port}"]).await;
    assert!(
        forced.code == Some(3) && forced.stderr.contains("--allow-forced"),
        "{forced:?}"
    );
    assert!(!rig.gateway.path("ran").exists() && !rig.gateway.path(&port).exists());
    assert_eq!(states(&rig).await, ["active"; 2]);
}
