//! The client's side of HTTP/1.1, HTTP/2 and gRPC.

use std::future::poll_fn;
use std::io;

use anyhow::{bail, ensure};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use http::header::{CONNECTION, CONTENT_TYPE, HOST, TE};
use http::{HeaderValue, Method, Request, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio_util::task::AbortOnDropHandle;

use super::{Notices, Received, Target, whole_reply};
use crate::demo::wire::{GRPC_PREFIX, H2_WINDOW, Stream, grpc_frame, read_h2_body};
use crate::demo::{Call, Protocol};

pub(super) struct Http1 {
    sender: http1::SendRequest<Full<Bytes>>,
    target: Target,
    exchanges: Exchanges,
}

impl Http1 {
    pub(super) async fn new(stream: Box<dyn Stream>, target: &Target) -> io::Result<Self> {
        let (sender, connection) =
            (http1::handshake(TokioIo::new(stream)).await).map_err(io::Error::other)?;
        let mut target = target.clone();
        let host = HeaderValue::from_static(super::HOST);
        target.headers.entry(HOST).or_insert(host);
        Ok(Self {
            sender,
            target,
            exchanges: Exchanges::new(connection),
        })
    }

    pub(super) async fn send(&mut self, number: u64, call: Call) -> bool {
        if self.sender.ready().await.is_err() {
            return false;
        }
        let uri = format!("/{}/call?{call}", self.target.service);
        let Some(request) = request(&self.target, uri, Full::new(padding(call))) else {
            return false;
        };
        let response = self.sender.send_request(request);
        self.exchanges.push(number, async move {
            let (head, body) = response.await?.into_parts();
            let body = body.collect().await?.to_bytes();
            expect_ok(head.status, &body)?;
            let last = (head.headers.get(CONNECTION)).is_some_and(|value| value == "close");
            Ok(Response { body, last })
        });
        true
    }

    pub(super) async fn receive(&mut self, notices: &mut Notices) -> io::Result<Received> {
        self.exchanges.next(notices).await
    }
}

pub(super) struct Http2 {
    sender: h2::client::SendRequest<Bytes>,
    target: Target,
    exchanges: Exchanges,
}

impl Http2 {
    pub(super) async fn new(stream: Box<dyn Stream>, target: &Target) -> io::Result<Self> {
        let (sender, connection) = h2::client::Builder::new()
            .initial_window_size(H2_WINDOW)
            .initial_connection_window_size(H2_WINDOW)
            .enable_push(false)
            .handshake(stream)
            .await
            .map_err(io::Error::other)?;
        let mut target = target.clone();
        if target.protocol == Protocol::Grpc {
            target.method = Method::POST;
            for (name, value) in [(CONTENT_TYPE, "application/grpc"), (TE, "trailers")] {
                target.headers.insert(name, HeaderValue::from_static(value));
            }
        }
        Ok(Self {
            sender,
            target,
            exchanges: Exchanges::new(connection),
        })
    }

    pub(super) async fn send(&mut self, number: u64, call: Call, notices: &mut Notices) -> bool {
        if !self.takes_streams(notices).await {
            return false;
        }
        let grpc = self.target.protocol == Protocol::Grpc;
        let scheme = self.target.tls.as_ref().map_or("http", |_| "https");
        let uri = format!("{scheme}://{}/{}/call", super::HOST, self.target.service);
        let (uri, body) = match grpc {
            true => (uri, grpc_frame(call.message().as_bytes())),
            false => (format!("{uri}?{call}"), padding(call)),
        };
        let Some((response, mut upload)) = request(&self.target, uri, ())
            .and_then(|request| self.sender.send_request(request, body.is_empty()).ok())
        else {
            return false;
        };
        if !body.is_empty() {
            // A failure here shows in the response.
            let _ = upload.send_data(body, true);
        }
        self.exchanges.push(number, async move {
            let (head, mut stream) = response.await?.into_parts();
            let mut body = Bytes::from(read_h2_body(&mut stream).await?);
            expect_ok(head.status, &body)?;
            if grpc {
                let trailers = stream.trailers().await?.unwrap_or(head.headers);
                if trailers
                    .get("grpc-status")
                    .is_none_or(|status| status != "0")
                {
                    bail!("gRPC failure: {trailers:?}");
                }
                body = body.split_off(GRPC_PREFIX.min(body.len()));
            }
            Ok(Response { body, last: false })
        });
        true
    }

    pub(super) async fn receive(&mut self, notices: &mut Notices) -> io::Result<Received> {
        let received = self.exchanges.next(notices).await;
        if !matches!(received, Ok(Received::Answer(..))) {
            self.takes_streams(notices).now_or_never();
        }
        received
    }

    /// h2 shows a GOAWAY only as its reason for refusing a new stream.
    async fn takes_streams(&mut self, notices: &mut Notices) -> bool {
        poll_fn(|cx| self.sender.poll_ready(cx))
            .await
            .inspect_err(|error| notices.read_only = usize::from(error.is_go_away()))
            .is_ok()
    }
}

struct Response {
    body: Bytes,
    /// It said `Connection: close`.
    last: bool,
}

/// The responses awaited on a connection, and the task that drives it.
struct Exchanges {
    responses: FuturesUnordered<BoxFuture<'static, (u64, anyhow::Result<Response>)>>,
    connection: AbortOnDropHandle<io::Result<()>>,
}

impl Exchanges {
    fn new<E: std::error::Error + Send + Sync + 'static>(
        connection: impl Future<Output = Result<(), E>> + Send + 'static,
    ) -> Self {
        let task = tokio::spawn(connection.map(|result| result.map_err(io::Error::other)));
        Self {
            responses: FuturesUnordered::new(),
            connection: AbortOnDropHandle::new(task),
        }
    }

    fn push(
        &mut self,
        number: u64,
        response: impl Future<Output = anyhow::Result<Response>> + Send + 'static,
    ) {
        let numbered = response.map(move |response| (number, response));
        self.responses.push(numbered.boxed());
    }

    async fn next(&mut self, notices: &mut Notices) -> io::Result<Received> {
        let Some((number, response)) = self.responses.next().await else {
            return (&mut self.connection).await?.map(|()| Received::End);
        };
        let result = response.map_err(|error| format!("{error:#}"));
        let result = result.and_then(|response| {
            notices.read_only += usize::from(response.last);
            whole_reply(&response.body)
        });
        Ok(Received::Answer(number, result))
    }
}

fn request<B>(target: &Target, uri: String, body: B) -> Option<Request<B>> {
    let mut request = Request::new(body);
    *request.method_mut() = target.method.clone();
    *request.uri_mut() = uri.try_into().ok()?;
    *request.headers_mut() = target.headers.clone();
    Some(request)
}

fn padding(call: Call) -> Bytes {
    vec![b'.'; call.request_size].into()
}

fn expect_ok(status: StatusCode, body: &[u8]) -> anyhow::Result<()> {
    let text = || String::from_utf8_lossy(body);
    ensure!(status == StatusCode::OK, "{status}: {}", text().trim_end());
    Ok(())
}
