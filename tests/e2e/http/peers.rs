//! Clients and backends that a test drives by hand.

use std::io;
use std::net::SocketAddr;
use std::ops::Deref;

use bytes::Bytes;
use ebbgate::demo::Protocol;
use ebbgate_tests::{Gateway, Rig, free_address, soon};
use h2::client::{ResponseFuture, SendRequest};
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::{HeaderMap, Request, Response};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;

/// A gateway, and backends that do only what the test tells them. It dereferences to the gateway.
pub(super) struct Stage {
    pub(super) rig: Rig,
    pub(super) backends: Vec<SocketAddr>,
    links: mpsc::UnboundedReceiver<Raw>,
    streams: (
        mpsc::UnboundedSender<Served>,
        mpsc::UnboundedReceiver<Served>,
    ),
    /// What the backends tell the gateway in their HTTP/2 settings.
    pub(super) server: h2::server::Builder,
}

impl Stage {
    pub(super) async fn start(protocol: Protocol, count: usize, settings: &str) -> Self {
        let (arrivals, links) = mpsc::unbounded_channel();
        let backends: Vec<_> = (0..count).map(|_| free_address()).collect();
        for address in &backends {
            let (listener, arrivals) =
                (TcpListener::bind(address).await.unwrap(), arrivals.clone());
            tokio::spawn(async move {
                while let Ok((socket, _)) = listener.accept().await {
                    let arrivals = arrivals.clone();
                    // A health check closes without a word.
                    tokio::spawn(async move {
                        if let Ok(1) = socket.peek(&mut [0]).await {
                            _ = arrivals.send(Raw::new(socket));
                        }
                    });
                }
            });
        }
        let rig = Rig::around(
            protocol,
            Vec::new(),
            &backends,
            &format!("workers = 1\n{settings}"),
        )
        .await;
        Self {
            rig,
            backends,
            links,
            streams: mpsc::unbounded_channel(),
            server: h2::server::Builder::new(),
        }
    }

    /// A client that has sent this.
    pub(super) async fn ask(&self, request: &str) -> Raw {
        let mut client = Raw::connect(self.rig.address).await;
        client.send(request).await;
        client
    }

    /// The next link that the gateway opens.
    pub(super) async fn link(&mut self) -> Raw {
        soon("a link to a backend", self.links.recv())
            .await
            .unwrap()
    }

    pub(super) fn assert_no_link(&mut self) {
        assert!(self.links.try_recv().is_err(), "a backend was reached");
    }

    /// The next stream that the gateway opens, with every new link served as HTTP/2.
    pub(super) async fn stream(&mut self) -> Served {
        let next = async {
            loop {
                tokio::select! {
                    Some(served) = self.streams.1.recv() => return served,
                    Some(link) = self.links.recv() => {
                        tokio::spawn(serve(self.server.clone(), link, self.streams.0.clone()));
                    }
                }
            }
        };
        soon("a stream to a backend", next).await
    }
}

impl Deref for Stage {
    type Target = Gateway;

    fn deref(&self) -> &Gateway {
        &self.rig.gateway
    }
}

async fn serve(
    server: h2::server::Builder,
    link: Raw,
    streams: mpsc::UnboundedSender<Served>,
) -> Option<()> {
    let (backend, peer) = (link.local(), link.0.get_ref().peer_addr().ok()?);
    let mut connection = server.handshake(link.0).await.ok()?;
    loop {
        let (request, respond) = connection.accept().await?.ok()?;
        streams
            .send(Served {
                backend,
                peer,
                request,
                respond,
            })
            .ok()?;
    }
}

/// A backend's end of an HTTP/2 stream.
pub(super) struct Served {
    pub(super) backend: SocketAddr,
    /// Tells one link from another.
    pub(super) peer: SocketAddr,
    pub(super) request: Request<RecvStream>,
    pub(super) respond: SendResponse<Bytes>,
}

impl Served {
    pub(super) fn begin(&mut self) -> SendStream<Bytes> {
        self.respond
            .send_response(Response::new(()), false)
            .unwrap()
    }

    pub(super) fn reply(&mut self, body: impl Into<Bytes>) {
        self.begin().send_data(body.into(), true).unwrap();
    }

    pub(super) async fn reset(&mut self) -> h2::Reason {
        let reset = std::future::poll_fn(|cx| self.respond.poll_reset(cx));
        soon("the stream's reset", reset).await.unwrap()
    }
}

/// An HTTP/2 client.
pub(super) struct Streams(SendRequest<Bytes>);

impl Streams {
    pub(super) async fn connect(address: SocketAddr) -> Self {
        let mut builder = h2::client::Builder::new();
        builder
            .initial_connection_window_size(1 << 30)
            .max_concurrent_reset_streams(10_000);
        let (sender, connection) = builder
            .handshake(Raw::connect(address).await.0)
            .await
            .unwrap();
        tokio::spawn(connection);
        Self(sender)
    }

    /// A POST that is left open.
    pub(super) fn open(
        &self,
        path: &str,
        headers: &[(&str, &str)],
    ) -> (ResponseFuture, SendStream<Bytes>) {
        let request = Request::post(format!("http://front{path}"));
        let request = headers.iter().fold(request, |request, (name, value)| {
            request.header(*name, *value)
        });
        self.0
            .clone()
            .send_request(request.body(()).unwrap(), false)
            .unwrap()
    }

    pub(super) fn post(
        &self,
        path: &str,
        headers: &[(&str, &str)],
        body: impl Into<Bytes>,
    ) -> ResponseFuture {
        let (response, mut upload) = self.open(path, headers);
        upload.send_data(body.into(), true).unwrap();
        response
    }
}

pub(super) const GRPC: (&str, &str) = ("content-type", "application/grpc");

pub(super) async fn head_of(response: ResponseFuture) -> Response<RecvStream> {
    soon("a response", response).await.unwrap()
}

/// A body to its end, and its trailers.
pub(super) async fn read(body: &mut RecvStream) -> Result<(Vec<u8>, HeaderMap), h2::Error> {
    let mut bytes = Vec::new();
    while let Some(data) = soon("more of a body", body.data()).await.transpose()? {
        _ = body.flow_control().release_capacity(data.len());
        bytes.extend(data);
    }
    Ok((bytes, body.trailers().await?.unwrap_or_default()))
}

pub(super) async fn text_of(response: ResponseFuture) -> String {
    let (bytes, _) = read(head_of(response).await.body_mut()).await.unwrap();
    String::from_utf8(bytes).unwrap()
}

pub(super) const GET: &str = "GET / HTTP/1.1\r\nHost: front\r\n\r\n";
pub(super) const POST: &str = "POST / HTTP/1.1\r\nHost: front\r\nContent-Length: 2\r\n\r\nhi";
pub(super) const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

/// Either end of a link, byte by byte.
pub(super) struct Raw(pub(super) BufReader<TcpStream>);

impl Raw {
    fn new(socket: TcpStream) -> Self {
        socket.set_nodelay(true).unwrap();
        Self(BufReader::new(socket))
    }

    pub(super) async fn connect(address: SocketAddr) -> Self {
        Self::new(TcpStream::connect(address).await.unwrap())
    }

    pub(super) fn local(&self) -> SocketAddr {
        self.0.get_ref().local_addr().unwrap()
    }

    pub(super) async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        soon("a write", self.0.write_all(bytes.as_ref()))
            .await
            .unwrap();
    }

    pub(super) async fn take(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        soon("more bytes", self.0.read_exact(&mut bytes))
            .await
            .unwrap();
        bytes
    }

    /// Everything up to and including this text.
    pub(super) async fn until(&mut self, end: &str) -> String {
        let mut text = Vec::new();
        while !text.ends_with(end.as_bytes()) {
            let read = soon(
                end,
                self.0.read_until(end.as_bytes()[end.len() - 1], &mut text),
            )
            .await;
            assert!(
                matches!(read, Ok(1..)),
                "{read:?} after {:?}",
                String::from_utf8_lossy(&text)
            );
        }
        String::from_utf8(text).unwrap()
    }

    pub(super) async fn head(&mut self) -> String {
        self.until("\r\n\r\n").await
    }

    /// A head, and as much body as its `content-length` says.
    pub(super) async fn message(&mut self) -> String {
        let head = self.head().await;
        let length = head
            .lines()
            .find_map(|line| line.strip_prefix("content-length: "));
        let body = self
            .take(length.map_or(0, |length| length.parse().unwrap()))
            .await;
        head + str::from_utf8(&body).unwrap()
    }

    pub(super) async fn expect(&mut self, status: u16) -> String {
        let response = self.message().await;
        assert!(response[9..].starts_with(&status.to_string()), "{response}");
        response
    }

    /// Reads a request, and says [`OK`].
    pub(super) async fn answer(&mut self) -> String {
        let request = self.message().await;
        self.send(OK).await;
        request
    }

    /// What comes before the link's end, which is an error if it is a reset.
    pub(super) async fn rest(&mut self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        soon("the link's end", self.0.read_to_end(&mut bytes)).await?;
        Ok(bytes)
    }
}

/// An HTTP/2 frame, for what no library would send.
#[derive(Debug)]
pub(super) struct Frame {
    pub(super) kind: u8,
    pub(super) flags: u8,
    pub(super) stream: u32,
    pub(super) payload: Vec<u8>,
}

impl Frame {
    pub(super) const PREFACE: &str = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
    pub(super) const DATA: u8 = 0;
    pub(super) const HEADERS: u8 = 1;
    pub(super) const RESET: u8 = 3;
    pub(super) const SETTINGS: u8 = 4;
    pub(super) const PING: u8 = 6;
    pub(super) const GOAWAY: u8 = 7;
    pub(super) const END_STREAM: u8 = 1;
    pub(super) const ACK: u8 = 1;
    const END_HEADERS: u8 = 4;

    pub(super) fn encode(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
        let length = (payload.len() as u32).to_be_bytes();
        [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
    }

    /// A GET of a short path.
    pub(super) fn get(stream: u32, path: &str) -> Vec<u8> {
        let block = [
            b"\x82\x86\x01\x05front\x04",
            &[path.len() as u8][..],
            path.as_bytes(),
        ]
        .concat();
        Self::encode(
            Self::HEADERS,
            Self::END_HEADERS | Self::END_STREAM,
            stream,
            &block,
        )
    }

    /// Of a GOAWAY: the last stream, and the error.
    pub(super) fn words(&self) -> [u32; 2] {
        [0, 4].map(|at| u32::from_be_bytes(self.payload[at..at + 4].try_into().unwrap()))
    }
}

impl Raw {
    pub(super) async fn connect_http2(address: SocketAddr) -> Self {
        let mut client = Self::connect(address).await;
        client.send(Frame::PREFACE).await;
        client.exchange_settings().await;
        client
    }

    pub(super) async fn accept_http2(&mut self) {
        self.take(Frame::PREFACE.len()).await;
        self.exchange_settings().await;
    }

    /// Skips frames until one is `wanted`.
    pub(super) async fn frame(&mut self, wanted: impl Fn(&Frame) -> bool) -> Frame {
        loop {
            let head = self.take(9).await;
            let payload = self
                .take(u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize)
                .await;
            let frame = Frame {
                kind: head[3],
                flags: head[4],
                stream: u32::from_be_bytes(head[5..].try_into().unwrap()),
                payload,
            };
            if wanted(&frame) {
                return frame;
            }
        }
    }

    async fn exchange_settings(&mut self) {
        self.send(Frame::encode(Frame::SETTINGS, 0, 0, b"")).await;
        self.frame(|frame| frame.kind == Frame::SETTINGS).await;
        self.send(Frame::encode(Frame::SETTINGS, Frame::ACK, 0, b""))
            .await;
    }
}
