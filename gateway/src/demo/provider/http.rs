//! The provider's side of HTTP/1.1, HTTP/2 and gRPC.
//!
//! A request that carries no call, such as a health check, gets 200 and is not recorded.

use std::future::poll_fn;
use std::io;

use bytes::{Bytes, BytesMut};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use h2::RecvStream;
use h2::server::SendResponse;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Request, Response, Uri};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;

use super::server::Link;
use crate::demo::Call;
use crate::demo::wire::{GRPC_PREFIX, H2_WINDOW, Stream, grpc_frame, read_h2_body};

/// `grpc.health.v1.HealthCheckResponse { status: SERVING }`.
const GRPC_SERVING: &[u8] = &[0x08, 0x01];

pub(super) async fn serve_http1(link: &Link, stream: impl Stream) -> io::Result<()> {
    let service = service_fn(|request: Request<Incoming>| async move {
        let call = call_in(request.uri());
        request.into_body().collect().await?;
        let body = answer(link, call, b"ok\n").await;
        Ok::<_, hyper::Error>(Response::new(Full::new(body)))
    });
    hyper::server::conn::http1::Builder::new()
        .serve_connection(TokioIo::new(stream), service)
        .await
        .map_err(io::Error::other)
}

pub(super) async fn serve_http2(link: &Link, stream: impl Stream) -> io::Result<()> {
    let mut connection = h2::server::Builder::new()
        .initial_window_size(H2_WINDOW)
        .initial_connection_window_size(H2_WINDOW)
        .handshake(stream)
        .await
        .map_err(io::Error::other)?;
    let mut streams = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            Some(_) = streams.next() => {}
            accepted = connection.accept() => {
                let Some(accepted) = accepted else { return Ok(()) };
                let (request, respond) = accepted.map_err(io::Error::other)?;
                streams.push(serve_stream(link, request, respond));
            }
        }
    }
}

async fn serve_stream(
    link: &Link,
    mut request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
) -> Result<(), h2::Error> {
    let grpc = (request.headers().get(CONTENT_TYPE))
        .is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"));
    let body = read_h2_body(request.body_mut()).await?;
    let (call, otherwise) = match grpc {
        true => (body.get(GRPC_PREFIX..).and_then(Call::parse), GRPC_SERVING),
        false => (call_in(request.uri()), &b"ok\n"[..]),
    };
    let reply = tokio::select! {
        biased;
        reply = answer(link, call, otherwise) => reply,
        _ = poll_fn(|cx| respond.poll_reset(cx)) => return Ok(()),
    };
    let mut head = Response::new(());
    if !grpc {
        head.headers_mut()
            .insert(CONTENT_LENGTH, reply.len().into());
        return respond.send_response(head, false)?.send_data(reply, true);
    }
    let content_type = HeaderValue::from_static("application/grpc");
    head.headers_mut().insert(CONTENT_TYPE, content_type);
    let mut body = respond.send_response(head, false)?;
    body.send_data(grpc_frame(&reply), false)?;
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", HeaderValue::from_static("0"));
    body.send_trailers(trailers)
}

fn call_in(uri: &Uri) -> Option<Call> {
    Call::parse(uri.query()?.as_bytes())
}

async fn answer(link: &Link, call: Option<Call>, otherwise: &'static [u8]) -> Bytes {
    let Some(call) = call else {
        return Bytes::from_static(otherwise);
    };
    let mut body = BytesMut::with_capacity(64 + call.reply_size);
    link.begin(call).work().await.encode(&mut body);
    body.freeze()
}
