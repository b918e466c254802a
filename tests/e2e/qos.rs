//! Dubbo's QoS commands on the gateway's own port.

use std::net::SocketAddr;

use ebbgate::demo::Protocol;
use ebbgate_tests::{Rig, free_address, soon};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

async fn start() -> (Rig, SocketAddr) {
    let qos = free_address();
    (
        Rig::start(Protocol::Dubbo, 1, &format!("qos.listen = '{qos}'")).await,
        qos,
    )
}

#[tokio::test]
async fn http_commands_get_dubbos_replies_and_offline_outlasts_an_upgrade() {
    let (rig, qos) = start().await;
    let get = async |command: &str| {
        let response = rig
            .gateway
            .http
            .get(format!("http://{qos}/{command}"))
            .send()
            .await
            .unwrap();
        format!(
            "{} {}",
            response.status().as_u16(),
            response.text().await.unwrap()
        )
    };
    assert_eq!(get("ready").await, "200 true");
    assert_eq!(get("offline").await, "200 OK");
    rig.gateway.post("/v1/upgrade").await.ok();
    assert_eq!(
        [get("ready").await, get("live").await, get("startup").await],
        ["503 false", "200 true", "200 true"]
    );
    assert_eq!(rig.gateway.get("/ready").await.status, 503);
    assert_eq!(rig.call().await, 0, "offline only unregisters");
    assert_eq!(get("online").await, "200 OK");
    assert_eq!(get("ready").await, "200 true");
    assert!(get("shutdown").await.starts_with("404"));
}

#[tokio::test]
async fn telnet_takes_one_command_a_line() {
    let (_rig, qos) = start().await;
    let mut session = TcpStream::connect(qos).await.unwrap();
    session
        .write_all(b"offline\r\nready\r\nonline .*\nready\nquit\n")
        .await
        .unwrap();
    let mut answers = String::new();
    soon("the session to end", session.read_to_string(&mut answers))
        .await
        .unwrap();
    assert_eq!(
        answers.trim_start_matches("dubbo>"),
        "OK\r\ndubbo>false\r\ndubbo>OK\r\ndubbo>true\r\ndubbo>BYE!\n"
    );
}

#[tokio::test]
async fn a_web_page_cannot_take_the_gateway_offline() {
    let (rig, qos) = start().await;
    let heads = [
        "GET /offline HTTP/1.1\r\nSec-Fetch-Site: cross-site\r\n\r\n",
        "GET /offline HTTP/1.1\r\nUser-Agent: Mozilla/5.0\r\n\r\n",
        // What is read of a request whose URL fills the limit.
        "GET /offline HTTP/1.1\r\nHost: loc",
    ];
    for head in heads {
        let (mut link, mut answer) = (TcpStream::connect(qos).await.unwrap(), String::new());
        link.write_all(head.as_bytes()).await.unwrap();
        link.shutdown().await.unwrap();
        soon("an answer", link.read_to_string(&mut answer))
            .await
            .unwrap();
        assert!(answer.contains("HTTP/1.1 403"), "{head}: {answer}");
    }
    assert!(rig.gateway.is_ready().await);
}
