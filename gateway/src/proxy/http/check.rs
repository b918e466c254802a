//! Health checks by HTTP path and by gRPC's health service.

use std::io;

use bytes::{BufMut, Bytes};
use http::{
    Request, Response,
    header::{CONNECTION, CONTENT_TYPE, HOST, TE, USER_AGENT},
    request::Builder,
};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{body::Incoming, client::conn};
use hyper_util::rt::{TokioExecutor, TokioIo};

use super::grpc;
use crate::{config::PoolProtocol, control::ProbeTarget};

/// How much of an answer is read.
const LONGEST_BODY: usize = 64 << 10;
/// `HealthCheckResponse { status: SERVING }`
const SERVING: &[u8] = &[0x08, 0x01];

pub(in crate::proxy) async fn check_path(
    target: &ProbeTarget,
    port: Option<u16>,
    host: Option<&str>,
    path: &str,
) -> io::Result<()> {
    let judge = async |response: Response<Incoming>| {
        let status = response.status();
        // Read, so that the backend does not log a broken connection for every check.
        _ = Limited::new(response.into_body(), LONGEST_BODY)
            .collect()
            .await;
        match status.is_success() || status.is_redirection() {
            true => Ok(()),
            false => Err(io::Error::other(format!("GET {path} answered {status}"))),
        }
    };
    let host = host.map_or_else(|| authority(target, port), str::to_owned);
    // Another port is a management server's, and those speak HTTP/1.1.
    if target.pool.protocol == PoolProtocol::Http2 && port.is_none() {
        return judge(
            send_http2(
                target,
                port,
                request(absolute(target, &host, path)),
                Bytes::new(),
            )
            .await?,
        )
        .await;
    }
    let request = request(path.to_owned())
        .header(HOST, host)
        .header(CONNECTION, "close");
    let request = request
        .body(Full::<Bytes>::default())
        .map_err(io::Error::other)?;
    let stream = target.connect(port, Some(b"http/1.1")).await?;
    let (mut sender, connection) = conn::http1::handshake(TokioIo::new(stream))
        .await
        .map_err(io::Error::other)?;
    let ask = async move {
        judge(
            sender
                .send_request(request)
                .await
                .map_err(io::Error::other)?,
        )
        .await
    };
    tokio::join!(ask, connection).0
}

pub(in crate::proxy) async fn check_grpc(
    target: &ProbeTarget,
    port: Option<u16>,
    service: &str,
) -> io::Result<()> {
    let uri = absolute(
        target,
        &authority(target, port),
        "/grpc.health.v1.Health/Check",
    );
    let request = request(uri)
        .method("POST")
        .header(CONTENT_TYPE, grpc::CONTENT_TYPE)
        .header(TE, "trailers");
    let (head, body) = send_http2(target, port, request, health_request(service))
        .await?
        .into_parts();
    let body = Limited::new(body, LONGEST_BODY)
        .collect()
        .await
        .map_err(io::Error::other)?;
    let status = body
        .trailers()
        .unwrap_or(&head.headers)
        .get(&grpc::STATUS)
        .cloned();
    let cause = match status {
        None => format!("answered {} with no grpc-status", head.status),
        Some(status) if status != "0" => format!("answered grpc-status {status:?}"),
        Some(_) if body.to_bytes().get(grpc::PREFIX..) == Some(SERVING) => return Ok(()),
        Some(_) => "says that it is not serving".to_owned(),
    };
    Err(io::Error::other(format!("the gRPC health service {cause}")))
}

/// The link closes when the response is dropped.
async fn send_http2(
    target: &ProbeTarget,
    port: Option<u16>,
    request: Builder,
    body: Bytes,
) -> io::Result<Response<Incoming>> {
    let request = request.body(Full::new(body)).map_err(io::Error::other)?;
    let stream = target.connect(port, Some(b"h2")).await?;
    let (mut sender, connection) =
        conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream))
            .await
            .map_err(io::Error::other)?;
    let ask = async move { sender.send_request(request).await.map_err(io::Error::other) };
    tokio::join!(ask, connection).0
}

fn request(uri: String) -> Builder {
    Request::builder()
        .uri(uri)
        .header(USER_AGENT, "ebbgate-check")
}

fn authority(target: &ProbeTarget, port: Option<u16>) -> String {
    let mut address = target.member.address;
    address.set_port(port.unwrap_or(address.port()));
    target.member.host.as_ref().map_or_else(
        || address.to_string(),
        |host| format!("{host}:{}", address.port()),
    )
}

fn absolute(target: &ProbeTarget, host: &str, path: &str) -> String {
    let scheme = if target.pool.tls.is_some() {
        "https"
    } else {
        "http"
    };
    format!("{scheme}://{host}{path}")
}

/// `HealthCheckRequest { service }`, framed.
fn health_request(service: &str) -> Bytes {
    let mut message = vec![0x0a];
    let mut length = service.len();
    while length >= 0x80 {
        message.push(length as u8 | 0x80);
        length >>= 7;
    }
    message.push(length as u8);
    message.put_slice(service.as_bytes());
    [&[0][..], &(message.len() as u32).to_be_bytes(), &message]
        .concat()
        .into()
}
