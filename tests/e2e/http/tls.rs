//! TLS toward clients and backends, on every protocol.

use std::fs;
use std::path::Path;
use std::process::Command;

use ebbgate::demo::{Call, Client, Load, Protocol, Protocol::Http1, Provider, Target};
use ebbgate_tests::{Certificate, Rig, for_protocols, free_address, run};
use tempfile::TempDir;

/// A rig whose listener speaks TLS.
pub(super) struct Secured {
    pub(super) rig: Rig,
    pub(super) certificate: Certificate,
}

impl Secured {
    pub(super) async fn start(protocol: Protocol, providers: usize) -> Self {
        let certificate = Certificate::generate();
        let rig = Rig::start(protocol, providers, &listener_with(&certificate)).await;
        Self { rig, certificate }
    }

    pub(super) fn target(&self) -> Target {
        target(&self.rig, &self.certificate)
    }
}

fn target(rig: &Rig, trusted: &Certificate) -> Target {
    Target {
        tls: Some(trusted.client(rig.protocol)),
        ..Target::new(rig.protocol, rig.address)
    }
}

fn listener_with(certificate: &Certificate) -> String {
    format!(
        "listener.front.tls.certificates = [{}]",
        identity(&certificate.cert_path(), &certificate.key_path())
    )
}

fn identity(certificate: &Path, key: &Path) -> String {
    format!("{{ certificate = {certificate:?}, key = {key:?} }}")
}

for_protocols!(a_drain_and_a_kill_fail_no_call_with_tls_on_both_sides: tcp, http1, http2, grpc, dubbo);
async fn a_drain_and_a_kill_fail_no_call_with_tls_on_both_sides(protocol: Protocol) {
    let (front, back) = (Certificate::generate(), Certificate::generate());
    let start = async || {
        Provider::start_tls(protocol, free_address(), back.server(protocol))
            .await
            .unwrap()
    };
    let settings = format!(
        "{}\npool.back.tls.ca = {:?}",
        listener_with(&front),
        back.cert_path()
    );
    let mut rig = Rig::around(protocol, vec![start().await, start().await], &[], &settings).await;
    let load = Load {
        target: target(&rig, &front),
        request_size: 100_000,
        reply_size: 100_000,
        ..rig.load()
    }
    .start();
    rig.await_call(0).await;
    rig.gateway.drain(rig.backend(0), "").await.verdict("clean");
    rig.providers[0].kill().await;
    assert!(load.advance(12).await);
    rig.assert_unharmed(load).await;
}

#[tokio::test]
async fn a_backend_that_cannot_prove_its_name_gets_no_call() {
    let (real, other) = (Certificate::generate(), Certificate::generate());
    for tls in [
        format!("{{ ca = {:?} }}", other.cert_path()),
        format!(
            "{{ ca = {:?}, server_name = 'other.test' }}",
            real.cert_path()
        ),
    ] {
        let provider = Provider::start_tls(Http1, free_address(), real.server(Http1))
            .await
            .unwrap();
        let rig = Rig::around(
            Http1,
            vec![provider],
            &[],
            &format!("pool.back.tls = {tls}"),
        )
        .await;
        rig.client().await.call(Call::quick()).await.unwrap_err();
        assert_eq!(
            (
                rig.calls(),
                &rig.gateway.backend(rig.backend(0)).await["healthy"]
            ),
            (0, &false.into())
        );
    }
}

#[tokio::test]
async fn a_reload_changes_the_certificate_and_drops_no_link() {
    let secured = Secured::start(Http1, 1).await;
    let mut old = Client::connect_to(&secured.target()).await.unwrap();
    old.call(Call::quick()).await.unwrap();
    let renewed = Certificate::generate();
    fs::copy(renewed.cert_path(), secured.certificate.cert_path()).unwrap();
    assert!(
        secured
            .rig
            .gateway
            .post("/v1/reload")
            .await
            .text
            .contains("cannot use the key")
    );
    fs::copy(renewed.key_path(), secured.certificate.key_path()).unwrap();
    secured.rig.gateway.post("/v1/reload").await.ok();

    old.call(Call::quick()).await.unwrap();
    let mut new = Client::connect_to(&target(&secured.rig, &renewed))
        .await
        .unwrap();
    new.call(Call::quick()).await.unwrap();
    assert!(Client::connect_to(&secured.target()).await.is_err());
}

#[tokio::test]
async fn the_name_asked_for_picks_the_certificate_and_clients_must_show_theirs() {
    let directory = TempDir::with_prefix("ebbgate-test-").unwrap();
    let [default, shop, client, stranger] =
        ["localhost", "*.shop.test", "client", "stranger"].map(|name| {
            let mut params = rcgen::CertificateParams::new([name.to_owned()]).unwrap();
            params
                .distinguished_name
                .push(rcgen::DnType::CommonName, name);
            let key = rcgen::KeyPair::generate().unwrap();
            let path = directory.path().join(name.replace('*', "any"));
            fs::write(
                &path,
                params.self_signed(&key).unwrap().pem() + &key.serialize_pem(),
            )
            .unwrap();
            path
        });
    let (first, second) = (identity(&default, &default), identity(&shop, &shop));
    let rig = Rig::start(
        Http1,
        1,
        &format!(
            "listener.front.tls = {{ certificates = [{first}, {second}], client_ca = {client:?} }}"
        ),
    )
    .await;
    for (name, trusted, shown, succeeds) in [
        ("localhost", &default, Some(&client), true),
        ("eu.shop.test", &shop, Some(&client), true),
        ("localhost", &default, Some(&stranger), false),
        ("localhost", &default, None, false),
    ] {
        let mut curl = curl(trusted);
        curl.args([
            "--connect-to",
            &format!("::{}", rig.address),
            &format!("https://{name}/"),
        ]);
        curl.args(shown.iter().flat_map(|shown| [Path::new("--cert"), shown]));
        let output = run(curl).await;
        assert_eq!(
            output.stdout == "ok\n",
            succeeds,
            "{name} {shown:?}: {output:?}"
        );
    }
}

pub(super) fn curl(trusted: &Path) -> Command {
    let mut curl = Command::new("curl");
    curl.args([
        "--disable",
        "--silent",
        "--show-error",
        "--fail",
        "--noproxy",
        "*",
        "--cacert",
    ])
    .arg(trusted);
    curl
}
