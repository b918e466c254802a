//! The examples, the manual's samples, the dashboard and the alert rules, against the real gateway.

use std::{
    collections::BTreeMap,
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Command,
};

use ebbgate::demo::{Call, Client, Protocol, Provider};
use ebbgate_tests::{Gateway, Rig, free_address, run};
use serde_json::{Value, json};

fn shipped(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn read(path: &str) -> String {
    fs::read_to_string(shipped(path)).unwrap()
}

/// Moves every port of 127.0.0.1 to a free one, so that the test can run beside others.
fn on_free_ports(text: &str) -> toml::Table {
    let mut moved = BTreeMap::new();
    let words = text
        .split('"')
        .map(|word| match word.parse::<SocketAddr>() {
            Ok(_) if word.starts_with("127.0.0.1:") => {
                moved.entry(word).or_insert_with(free_address).to_string()
            }
            _ => word.to_owned(),
        });
    words.collect::<Vec<_>>().join("\"").parse().unwrap()
}

#[tokio::test]
async fn each_example_serves_a_call_and_drains_a_backend() {
    let examples = [
        ("packaging/ebbgate.toml", Protocol::Dubbo),
        ("examples/dubbo.toml", Protocol::Dubbo),
        ("examples/http.toml", Protocol::Http1),
        ("examples/tcp.toml", Protocol::Tcp),
    ];
    for (path, protocol) in examples {
        let mut table = on_free_ports(&read(path));
        table.retain(|key, _| key != "state_dir" && key != "admin");
        let config = ebbgate::config::Config::parse(&table.to_string()).unwrap();
        let listener = config.listeners.values().next().unwrap();
        let mut providers = Vec::new();
        for backend in &config.pools[listener.pool.as_ref().unwrap()].backends {
            providers.push(
                Provider::start(protocol, backend.address.socket)
                    .await
                    .unwrap(),
            );
        }
        let gateway = Gateway::start(&table.to_string()).await;

        gateway
            .drain(providers[0].address(), "")
            .await
            .verdict("clean");
        let mut client = Client::connect(protocol, listener.listen.socket)
            .await
            .unwrap();
        let reply = client.call(Call::quick()).await.expect(path);
        assert_eq!(reply.provider, providers[1].address().port(), "{path}");
    }
}

#[test]
fn every_example_is_a_valid_configuration() {
    for entry in fs::read_dir(shipped("examples")).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_some_and(|it| it == "toml") {
            ebbgate::config::Config::load(&path).unwrap();
        }
    }
    let manifest = read("examples/kubernetes.yaml");
    let (_, rest) = manifest.split_once("ebbgate.toml: |").unwrap();
    ebbgate::config::Config::parse(rest.split_once("\n---").unwrap().0).unwrap();
}

fn samples(page: &Path) -> Vec<toml::Table> {
    let text = fs::read_to_string(page).unwrap();
    let blocks = text.split("```toml\n").skip(1);
    blocks
        .map(|block| block.split_once("```").unwrap().0.parse().unwrap())
        .collect()
}

fn merge(into: &mut toml::Table, fragment: toml::Table) {
    for (key, value) in fragment {
        match (into.get_mut(&key), value) {
            (Some(toml::Value::Table(old)), toml::Value::Table(new)) => merge(old, new),
            (_, value) => drop(into.insert(key, value)),
        }
    }
}

#[test]
fn every_sample_in_the_manual_is_valid_when_added_to_the_first() {
    let first = samples(&shipped("docs/configuration.md")).remove(0);
    let files = fs::read_dir(shipped("docs")).unwrap();
    let files = files.map(|entry| entry.unwrap().path());
    for page in files.filter(|path| path.extension().is_some_and(|it| it == "md")) {
        for sample in samples(&page) {
            let mut file = first.clone();
            merge(&mut file, sample);
            if let Err(error) = ebbgate::config::Config::parse(&file.to_string()) {
                panic!("{}: {error}", page.display());
            }
        }
    }
}

async fn promtool(script: &str, file: &Path) {
    let mut command = Command::new("sh");
    command
        .args(["-c", &format!("promtool {script}")])
        .arg(file);
    let output = run(command).await;
    assert_eq!(output.code, Some(0), "promtool {script}: {output:?}");
}

#[tokio::test]
async fn metrics_count_what_happened_and_hold_all_that_the_dashboard_and_alerts_ask_for() {
    let rig = Rig::start(Protocol::Dubbo, 2, "").await;
    let gateway = &rig.gateway;
    rig.call().await;
    rig.call().await;
    gateway.drain(rig.backend(0), "").await.verdict("clean");
    let expected = [
        ("ebbgate_drains_total", r#"verdict="clean""#, 1),
        (
            "ebbgate_drain_duration_seconds_count",
            r#"verdict="clean""#,
            1,
        ),
        ("ebbgate_calls_total", r#"listener="front""#, 2),
        ("ebbgate_call_duration_seconds_bucket", r#"le="+Inf""#, 2),
        ("ebbgate_backend_state", r#"state="drained""#, 1),
        ("ebbgate_pool_available_backends", r#"pool="back""#, 1),
    ];
    for (name, label, value) in expected {
        assert_eq!(
            gateway.metric(name, label).await,
            f64::from(value),
            "{name}"
        );
    }

    let metrics = gateway.get("/metrics").await.text;
    let dashboard = read("packaging/monitoring/dashboard.json");
    let users = dashboard.clone() + &read("packaging/monitoring/alerts.yml") + &read("docs/api.md");
    let words = users.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    for name in words.filter(|word| word.starts_with("ebbgate_")) {
        assert!(metrics.contains(name), "nothing exports {name}");
    }

    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let rules: Vec<_> = panels
        .flat_map(|panel| panel["targets"].as_array().unwrap())
        .map(|target| json!({ "record": "query", "expr": target["expr"] }))
        .collect();
    let rules = json!({ "groups": [{ "name": "dashboard", "rules": rules }] }).to_string();
    let rules = rules
        .replace("$__rate_interval", "1m")
        .replace("$__range", "1h");
    fs::write(gateway.path("queries"), rules).unwrap();
    fs::write(gateway.path("metrics"), metrics).unwrap();

    promtool(r#"check metrics < "$0""#, &gateway.path("metrics")).await;
    promtool(r#"check rules --lint=none "$0""#, &gateway.path("queries")).await;
    promtool(
        r#"test rules "$0""#,
        &shipped("packaging/monitoring/alerts.test.yml"),
    )
    .await;
}
