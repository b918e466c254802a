//! Asks a provider how it is: by heartbeat, or through its QoS port.

use std::{io, net::SocketAddr};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::codec::{Event, HEADER_LEN, Header, Serialization, event_frame};
use crate::{config::ProviderQos, control::ProbeTarget};

/// No event, and no QoS answer, is longer.
const LONGEST: u64 = 16 << 10;

pub(in crate::proxy) async fn check_heartbeat(target: &ProbeTarget) -> io::Result<()> {
    let mut stream = target.connect(None, None).await?;
    stream
        .write_all(&event_frame(Event::Heartbeat, Serialization::HESSIAN2, 0))
        .await?;
    stream.flush().await?;
    loop {
        let mut head = [0; HEADER_LEN];
        stream.read_exact(&mut head).await.map_err(|error| {
            io::Error::new(
                error.kind(),
                "it closed the link without answering a heartbeat",
            )
        })?;
        let header = Header::parse(&head).map_err(io::Error::other)?;
        // Closing with the body unread would reset the link, which providers log.
        tokio::io::copy(
            &mut (&mut stream).take(LONGEST.min(header.len.into())),
            &mut tokio::io::sink(),
        )
        .await?;
        if !header.is_request() {
            return Ok(());
        }
    }
}

pub(in crate::proxy) async fn check_ready(
    provider: SocketAddr,
    qos: ProviderQos,
) -> io::Result<()> {
    // Dubbo 2.7 says `false` with status 200, so only the body tells.
    match &*qos_command(provider, qos, "ready").await? {
        "true" => Ok(()),
        answer => Err(io::Error::other(format!("QoS ready says {answer:?}"))),
    }
}

/// Runs a QoS command at a provider, and returns the first line of its answer.
pub async fn qos_command(
    provider: SocketAddr,
    qos: ProviderQos,
    command: &str,
) -> io::Result<String> {
    let address = SocketAddr::new(provider.ip(), qos.port_beside(provider.port()));
    let mut stream = TcpStream::connect(address).await?;
    stream
        .write_all(
            format!("GET /{command} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n")
                .as_bytes(),
        )
        .await?;
    let mut answer = Vec::new();
    stream.take(LONGEST).read_to_end(&mut answer).await?;
    let answer = String::from_utf8_lossy(&answer);
    let (head, body) = answer
        .split_once("\r\n\r\n")
        .ok_or_else(|| io::Error::other("its QoS port does not answer HTTP"))?;
    Ok(body
        .lines()
        .chain(head.lines())
        .next()
        .unwrap_or_default()
        .trim()
        .chars()
        .take(200)
        .collect())
}
