//! The graceful stop.

use std::{fs, os::unix::net::UnixDatagram, time::Duration};

use ebbgate::demo::{Call, Protocol};
use ebbgate::proxy::dubbo::codec::Event;
use ebbgate_tests::{
    Gateway, Rig, Signal, config, dubbo::Link, eventually, for_protocols, free_address, soon,
};
use tokio::net::TcpStream;

for_protocols!(a_running_call_finishes_however_many_signals_come: dubbo, http1, grpc);
async fn a_running_call_finishes_however_many_signals_come(protocol: Protocol) {
    let mut rig = Rig::start(protocol, 1, "").await;
    let call = rig.begin(Call::lasting(Duration::from_millis(800))).await;
    for signal in [
        Signal::TERM,
        Signal::INT,
        Signal::TERM,
        Signal::HUP,
        Signal::USR2,
    ] {
        rig.gateway.process().signal(signal);
    }
    call.outcome().await.expect("the call is answered");
    assert!(rig.gateway.wait().await.success());
    assert_eq!(rig.gateway.log().matches("stopping").count(), 1);
}

#[tokio::test]
async fn ready_fails_then_the_notice_goes_out_then_links_close_in_order() {
    let mut rig = Rig::start(
        Protocol::Dubbo,
        1,
        "drain.announce = '2s'\ndrain.quiet = '1s'",
    )
    .await;
    rig.gateway.signal(Signal::TERM).await;
    eventually("/ready to fail", async || {
        rig.gateway.get("/ready").await.status == 503
    })
    .await;

    let mut link = Link::connect(rig.address).await;
    link.send(1, Call::quick()).await;
    link.expect().await.reply();
    assert_eq!(link.expect().await.event(), Some(Event::ReadOnly));
    assert!(
        TcpStream::connect(rig.address).await.is_err(),
        "it still accepts"
    );

    link.send(2, Call::quick()).await;
    assert_eq!(
        link.expect().await.header.id,
        2,
        "a call that crosses the notice is served"
    );
    let closed = soon(
        "the close",
        tokio::io::AsyncReadExt::read(&mut link.socket, &mut [0]),
    )
    .await;
    assert_eq!(closed.expect("no reset"), 0);
    assert!(rig.gateway.wait().await.success());
    eventually("the backend's links to close", async || {
        rig.providers[0].seen().connections == 0
    })
    .await;
}

for_protocols!(the_deadline_forces_it: dubbo, http1, tcp);
async fn the_deadline_forces_it(protocol: Protocol) {
    let mut rig = Rig::start(protocol, 1, "drain.timeout = '300ms'").await;
    let call = rig.begin(Call::lasting(Duration::from_secs(600))).await;
    assert!(rig.gateway.stop().await.success());
    call.outcome().await.expect_err("the call is cut");
}

#[tokio::test]
async fn a_running_call_finishes_though_the_state_file_cannot_be_written() {
    let mut rig = Rig::start(Protocol::Dubbo, 2, "").await;
    fs::create_dir(rig.gateway.state_dir().join("state.json.new")).unwrap();
    assert_eq!(rig.gateway.drain(rig.backend(1), "").await.status, 500);
    let call = rig.begin(Call::lasting(Duration::from_millis(800))).await;
    let status = rig.gateway.stop().await;
    call.outcome().await.expect("the call is answered");
    assert!(status.success());
}

#[tokio::test]
async fn a_stop_is_not_remembered_as_a_drain() {
    let mut rig = Rig::start(Protocol::Dubbo, 1, "").await;
    rig.gateway.stop().await;
    rig.gateway.launch().await;
    assert_eq!(rig.call().await, 0);
}

#[tokio::test]
async fn two_gateways_cannot_share_a_state_directory() {
    let first = Rig::start(Protocol::Tcp, 1, "").await;
    let shared = format!("state_dir = {:?}", first.gateway.state_dir());
    let mut second = Gateway::prepare(&config(Protocol::Tcp, free_address(), &[], &shared));
    second.spawn();
    assert!(!second.wait().await.success());
    assert!(
        second.log().contains(&format!(
            "another gateway (pid {})",
            first.gateway.pid().await
        )),
        "{}",
        second.log()
    );
}

#[tokio::test]
async fn systemd_hears_of_the_start_the_new_main_process_and_the_stop() {
    let mut gateway = Gateway::prepare(&config(Protocol::Tcp, free_address(), &[], ""));
    let systemd = UnixDatagram::bind(gateway.path("notify")).unwrap();
    gateway.env.push((
        "NOTIFY_SOCKET".into(),
        gateway.path("notify").display().to_string(),
    ));
    gateway.launch().await;
    gateway.post("/v1/upgrade").await.ok();
    let successor = gateway.pid().await;
    gateway.stop().await;

    systemd.set_nonblocking(true).unwrap();
    let mut buffer = [0; 256];
    let heard: Vec<_> = std::iter::from_fn(|| {
        systemd
            .recv(&mut buffer)
            .ok()
            .map(|length| String::from_utf8_lossy(&buffer[..length]).into_owned())
    })
    .collect();
    assert_eq!(
        heard,
        [
            "READY=1\n",
            &format!("MAINPID={successor}\nREADY=1\n"),
            "STOPPING=1\n"
        ]
    );
}
