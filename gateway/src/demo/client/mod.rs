//! One connection that makes sample calls, and never retries or reconnects.

mod framed;
mod http;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use ::http::{HeaderMap, Method};
use rustc_hash::FxHashMap;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use self::framed::{Dubbo, Tcp};
use self::http::{Http1, Http2};
use super::wire::Stream;
use super::{Call, Protocol, Reply};

/// The name that TLS clients ask for, and HTTP clients send as their host.
const HOST: &str = "localhost";

/// Where and how a client calls.
#[derive(Clone)]
pub struct Target {
    pub protocol: Protocol,
    pub address: SocketAddr,
    /// The server's certificate must be for `localhost`.
    pub tls: Option<Arc<ClientConfig>>,
    /// The Dubbo service, and the first segment of an HTTP path.
    pub service: String,
    /// For HTTP. The default is POST, which no proxy may send twice.
    pub method: Method,
    /// Added to every HTTP and gRPC request.
    pub headers: HeaderMap,
}

impl Target {
    pub fn new(protocol: Protocol, address: SocketAddr) -> Self {
        Self {
            protocol,
            address,
            tls: None,
            service: "demo.Sample".into(),
            method: Method::POST,
            headers: HeaderMap::new(),
        }
    }
}

/// The read-only notices that a client has received.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Notices {
    /// READONLY, `Connection: close` or GOAWAY.
    pub read_only: usize,
    /// WRITEABLE.
    pub writeable: usize,
}

/// How a call ended. A reply is whole and belongs to this call.
#[derive(Debug)]
pub struct Outcome {
    pub call: Call,
    pub result: Result<Reply, String>,
}

/// A sample client. Several calls may be in flight, except on HTTP/1.1.
///
/// It reads, and so answers heartbeats and sees notices, only within [`Self::receive`] or a
/// method that waits.
pub struct Client {
    transport: Transport,
    /// By request number. These start at 0 on every link, so Dubbo clients' ids collide.
    in_flight: FxHashMap<u64, Call>,
    sent: u64,
    notices: Notices,
    closed: Option<String>,
}

impl Client {
    pub async fn connect(protocol: Protocol, address: SocketAddr) -> io::Result<Self> {
        Self::connect_to(&Target::new(protocol, address)).await
    }

    pub async fn connect_to(target: &Target) -> io::Result<Self> {
        let socket = TcpStream::connect(target.address).await?;
        socket.set_nodelay(true)?;
        let stream: Box<dyn Stream> = match target.tls.clone() {
            Some(tls) => {
                let name = HOST.try_into().map_err(io::Error::other)?;
                Box::new(TlsConnector::from(tls).connect(name, socket).await?)
            }
            None => Box::new(socket),
        };
        let transport = match target.protocol {
            Protocol::Tcp => Transport::Tcp(Tcp::new(stream)),
            Protocol::Dubbo => Transport::Dubbo(Dubbo::new(stream, target)),
            Protocol::Http1 => Transport::Http1(Http1::new(stream, target).await?),
            Protocol::Http2 | Protocol::Grpc => Transport::Http2(Http2::new(stream, target).await?),
        };
        Ok(Self {
            transport,
            in_flight: FxHashMap::default(),
            sent: 0,
            notices: Notices::default(),
            closed: None,
        })
    }

    /// Makes one call, with no other in flight.
    pub async fn call(&mut self, call: Call) -> Result<Reply, String> {
        if self.send(call).await {
            while self.closed.is_none() || !self.in_flight.is_empty() {
                if let Some(outcome) = self.receive().await {
                    return outcome.result;
                }
            }
        }
        Err("the link takes no more calls".into())
    }

    /// Queues a call, to be written by the next [`Self::receive`]. Returns false, with nothing
    /// sent, if the link is known to take no more.
    pub async fn send(&mut self, call: Call) -> bool {
        let (number, notices) = (self.sent, &mut self.notices);
        let sent = self.closed.is_none()
            && match &mut self.transport {
                Transport::Tcp(tcp) => tcp.send(number, call),
                Transport::Dubbo(dubbo) => dubbo.send(number, call),
                Transport::Http1(http) => http.send(number, call).await,
                Transport::Http2(http) => http.send(number, call, notices).await,
            };
        if sent {
            self.in_flight.insert(number, call);
            self.sent += 1;
        }
        sent
    }

    /// Waits for a call to end. Returns `None` on a notice, and once the link has closed and
    /// every call has ended. Cancel-safe.
    pub async fn receive(&mut self) -> Option<Outcome> {
        while self.closed.is_none() {
            let notices = &mut self.notices;
            let received = match &mut self.transport {
                Transport::Tcp(tcp) => tcp.receive().await,
                Transport::Dubbo(dubbo) => dubbo.receive(notices).await,
                Transport::Http1(http) => http.receive(notices).await,
                Transport::Http2(http) => http.receive(notices).await,
            };
            match received {
                Ok(Received::Answer(number, result)) => match self.in_flight.remove(&number) {
                    Some(call) => return Some(Outcome::checked(call, result)),
                    None => self.closed = Some(format!("a reply to unknown request {number}")),
                },
                Ok(Received::Notice) => return None,
                Ok(Received::End) => self.closed = Some(ORDERLY_CLOSE.into()),
                Err(error) => self.closed = Some(error.to_string()),
            }
        }
        let number = *self.in_flight.keys().next()?;
        Some(Outcome {
            call: self.in_flight.remove(&number)?,
            result: Err(self.closed.clone()?),
        })
    }

    /// Waits for the peer to close the link. The error is the cause of a close that was not
    /// orderly, such as a reset.
    pub async fn closed(&mut self) -> Result<(), String> {
        loop {
            match self.closed.as_deref() {
                Some(ORDERLY_CLOSE) => return Ok(()),
                Some(cause) => return Err(cause.into()),
                None => drop(self.receive().await),
            }
        }
    }

    pub fn is_closed(&self) -> bool {
        self.closed.is_some()
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    pub fn notices(&self) -> Notices {
        self.notices
    }
}

const ORDERLY_CLOSE: &str = "the peer closed the link";

impl Outcome {
    fn checked(call: Call, result: Result<Reply, String>) -> Self {
        let result = result.and_then(|reply| match reply == call.reply(reply.provider) {
            true => Ok(reply),
            false => Err(format!("got another call's reply: {reply}")),
        });
        Self { call, result }
    }
}

enum Transport {
    Tcp(Tcp),
    Dubbo(Dubbo),
    Http1(Http1),
    Http2(Http2),
}

enum Received {
    /// The end of the request with this number.
    Answer(u64, Result<Reply, String>),
    Notice,
    End,
}

fn whole_reply(message: &[u8]) -> Result<Reply, String> {
    Reply::parse(message).ok_or_else(|| format!("a damaged reply of {} bytes", message.len()))
}
