//! Clients that share no code with the gateway: grpc-go, h2load, curl and h2spec.

use std::process::Command;
use std::time::Duration;

use ebbgate::demo::Protocol;
use ebbgate_tests::go::{self, Plan, Shape};
use ebbgate_tests::{Output, Rig, Signal, eventually, free_address, run};

use super::tls::{Secured, curl};

#[tokio::test]
async fn grpc_go_loses_no_call_of_any_shape_in_a_rolling_kill() {
    let mut servers = [
        go::server(free_address()).await,
        go::server(free_address()).await,
    ];
    let settings = "pool.back.checks = [{ kind = 'grpc', service = 'demo.Sample' }]";
    let rig = Rig::around(
        Protocol::Grpc,
        Vec::new(),
        &servers.each_ref().map(|it| it.address),
        settings,
    )
    .await;
    let mut client = go::client(None);
    let mut jobs = Vec::new();
    for shape in [
        Shape::Unary,
        Shape::ServerStream,
        Shape::ClientStream,
        Shape::BidiStream,
    ] {
        jobs.push(client.load(&rig.address.to_string(), shape).await);
    }
    let links = client.links(rig.address);
    for server in &mut servers {
        rig.gateway.drain(server.address, "").await.verdict("clean");
        server.restart().await;
        rig.gateway.resume(server.address).await;
        for job in &mut jobs {
            job.served_by(server.address).await;
        }
    }
    // With no drain: its GOAWAY is absorbed.
    servers[0].process().signal(Signal::TERM);
    servers[0].process().wait().await;
    for job in jobs {
        job.stop().await.assert_clean(&mut servers);
    }
    assert_eq!(client.links(rig.address), links);
}

#[tokio::test]
async fn grpc_go_hears_of_a_deadline_and_is_checked_by_its_health_service() {
    let mut server = go::server(free_address()).await;
    let settings = "pool.back = { checks = [{ kind = 'grpc' }], check_interval = '50ms' }";
    let rig = Rig::around(Protocol::Grpc, Vec::new(), &[server.address], settings).await;
    let (client, target) = (go::client(None), format!("{}?timeout=1000", rig.address));
    let report = client
        .start(&target, Plan::once(Shape::Unary, Duration::from_secs(60)))
        .finish()
        .await;
    assert!(
        report.failures[0].contains("DeadlineExceeded"),
        "{report:?}"
    );
    eventually("the server to hear of it", async || {
        server.cancelled().len() == 1
    })
    .await;

    server.process().signal(Signal::USR1);
    rig.gateway
        .await_backend(server.address, "healthy", false)
        .await;
    let error = client.call(&target, Shape::Unary).await.unwrap_err();
    assert!(
        error.contains("Unavailable") && error.contains("no healthy"),
        "{error}"
    );
    server.process().signal(Signal::USR2);
    rig.gateway
        .await_backend(server.address, "healthy", true)
        .await;
}

/// Runs a client again and again while each provider is drained, killed and brought back.
async fn roll_under(rig: &mut Rig, client: impl Fn() -> Command) -> Vec<Output> {
    let rolled = std::cell::Cell::new(false);
    let calls = async {
        let mut outputs = Vec::new();
        while !rolled.get() {
            outputs.push(run(client()).await);
        }
        outputs
    };
    let roll = async {
        for index in 0..rig.providers.len() {
            rig.await_call(index).await;
            rig.gateway
                .drain(rig.backend(index), "")
                .await
                .verdict("clean");
            rig.providers[index].restart().await.unwrap();
            rig.gateway.resume(rig.backend(index)).await;
            rig.await_call(index).await;
        }
        rolled.set(true);
    };
    tokio::join!(calls, roll).0
}

#[tokio::test]
async fn h2load_loses_no_request_in_a_rolling_kill() {
    let mut rig = Rig::spawn(Protocol::Http2, 2, "").await;
    let url = format!("http://{}/?id=1&delay_ms=20&size=2000", rig.address);
    let outputs = roll_under(&mut rig, || {
        let mut h2load = Command::new("h2load");
        h2load.args(["-n", "800", "-c", "4", "-m", "8", &url]);
        h2load
    })
    .await;
    for output in &outputs {
        assert!(
            output.stdout.contains("800 succeeded, 0 failed, 0 errored")
                && output.stdout.contains("800 2xx"),
            "{output:?}"
        );
    }
    eventually("each request to have run once", async || {
        rig.calls() == 800 * outputs.len()
    })
    .await;
}

#[tokio::test]
async fn curl_over_tls_loses_no_request_in_a_rolling_kill() {
    let Secured {
        mut rig,
        certificate,
    } = Secured::start(Protocol::Http1, 2).await;
    let url = format!("https://{}/?delay_ms=10&id=[1-20]", rig.address);
    for (option, version) in [("--http1.1", "1.1"), ("--http2", "2")] {
        let outputs = roll_under(&mut rig, || {
            let mut curl = curl(&certificate.cert_path());
            curl.args([
                option,
                "--data",
                "posted",
                "--write-out",
                "%{http_code} over %{http_version}\n",
                &url,
            ]);
            curl
        })
        .await;
        for output in outputs {
            assert_eq!(
                output
                    .stdout
                    .matches(&format!("200 over {version}\n"))
                    .count(),
                20,
                "{output:?}"
            );
        }
    }
}

#[tokio::test]
async fn h2spec_passes() {
    let secured = Secured::start(Protocol::Http1, 1).await;
    let mut h2spec = go::h2spec();
    h2spec.args([
        "--tls",
        "--insecure",
        "--timeout",
        "5",
        "--host",
        "127.0.0.1",
        "--port",
        &secured.rig.address.port().to_string(),
    ]);
    let output = run(h2spec).await;
    let summary = output
        .stdout
        .split("Failures:")
        .nth(1)
        .unwrap_or(&output.stdout);
    assert!(
        output.code == Some(0) && summary.contains(", 0 failed"),
        "{summary}"
    );
}
