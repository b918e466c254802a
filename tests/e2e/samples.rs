//! The sample peers are the other tests' instruments, so they must be seen to find faults.

use std::time::Duration;

use ebbgate::demo::{Call, Client, Load, Protocol, Provider};
use ebbgate_tests::{Certificate, eventually, for_protocols, free_address, provider, soon};

for_protocols!(an_undisturbed_load_is_clean: tcp, http1, http2, grpc, dubbo);
async fn an_undisturbed_load_is_clean(protocol: Protocol) {
    let certificate = Certificate::generate();
    let provider = Provider::start_tls(protocol, free_address(), certificate.server(protocol));
    let provider = provider.await.unwrap();
    let mut load = Load {
        reply_size: 70_000,
        request_size: 70_000,
        ..Load::new(protocol, provider.address())
    };
    load.target.tls = Some(certificate.client(protocol));
    let load = load.start();
    assert!(load.advance(12).await);
    let report = load.stop().await;

    report.audit([&provider]).assert_clean();
    assert_eq!(provider.seen().calls, report.answers.len());
    assert_eq!(report.audit([]).lost.len(), report.answers.len());
    let twice = report.audit([&provider, &provider]);
    assert_eq!(twice.repeated.len(), report.answers.len());
}

for_protocols!(a_kill_fails_the_calls_in_flight: tcp, http1, http2, grpc, dubbo);
async fn a_kill_fails_the_calls_in_flight(protocol: Protocol) {
    let mut provider = provider(protocol).await;
    let load = Load {
        delay: Duration::from_secs(60),
        ..Load::new(protocol, provider.address())
    };
    let load = load.start();
    eventually("calls to run", async || provider.seen().running == 4).await;
    let (report, ()) = tokio::join!(biased; load.stop(), provider.kill());
    assert_eq!((report.answers.len(), report.failures.len()), (0, 4));

    provider.restart().await.unwrap();
    let mut client = Client::connect(protocol, provider.address()).await.unwrap();
    client.call(Call::quick()).await.unwrap();
    assert_eq!((provider.seen().calls, provider.seen().links), (5, 1));
}

#[tokio::test]
async fn a_stopping_dubbo_provider_says_readonly_and_waits_for_its_clients() {
    let mut provider = provider(Protocol::Dubbo).await;
    let client = Client::connect(Protocol::Dubbo, provider.address());
    let mut client = client.await.unwrap();
    client.call(Call::quick()).await.unwrap();
    let leave = async move {
        client.receive().await;
        assert_eq!(client.notices().read_only, 1);
        client.call(Call::quick()).await.unwrap();
    };
    soon("the stop", async { tokio::join!(provider.stop(), leave) }).await;
}
