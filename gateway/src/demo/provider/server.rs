//! A provider's listener and connections, whatever their protocol.

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustls::ServerConfig;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use super::{framed, http};
use crate::demo::wire::Stream;
use crate::demo::witness::{Event, Witness};
use crate::demo::{Call, Protocol, Reply};

const BACKLOG: u32 = 4096;
/// Spares the CPU while there is no descriptor to accept with.
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Serving,
    Stopping,
    Killed,
}

pub(super) struct Server {
    listener: TcpListener,
    address: SocketAddr,
    protocol: Protocol,
    tls: Option<TlsAcceptor>,
    witness: Arc<Witness>,
}

impl Server {
    pub(super) fn bind(
        protocol: Protocol,
        address: SocketAddr,
        tls: Option<Arc<ServerConfig>>,
        witness: Arc<Witness>,
    ) -> io::Result<Self> {
        let socket = match address {
            SocketAddr::V4(_) => TcpSocket::new_v4()?,
            SocketAddr::V6(_) => TcpSocket::new_v6()?,
        };
        socket.set_reuseaddr(true)?;
        socket.set_nodelay(true)?;
        socket.bind(address)?;
        let listener = socket.listen(BACKLOG)?;
        witness.note(Event::Listening);
        Ok(Self {
            address: listener.local_addr()?,
            listener,
            protocol,
            tls: tls.map(TlsAcceptor::from),
            witness,
        })
    }

    pub(super) fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until killed, or until the last client leaves during a stop.
    pub(super) async fn run(self, mut watcher: watch::Receiver<Phase>) {
        let mut links = JoinSet::new();
        let mut phase = Phase::Serving;
        while phase == Phase::Serving || (phase == Phase::Stopping && !links.is_empty()) {
            tokio::select! {
                biased;
                changed = watcher.changed() => {
                    phase = changed.map_or(Phase::Killed, |()| *watcher.borrow());
                }
                Some(_) = links.join_next() => {}
                accepted = self.listener.accept() => match accepted {
                    Ok((socket, _)) if phase == Phase::Serving => {
                        links.spawn(self.serve(socket, watcher.clone()));
                    }
                    Ok(_) => {}
                    Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
                },
            }
        }
        // Closing is not enough while a child of this process, not yet past exec, shares the socket.
        let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
        links.shutdown().await;
    }

    fn serve(
        &self,
        socket: TcpStream,
        phase: watch::Receiver<Phase>,
    ) -> impl Future<Output = io::Result<()>> + use<> {
        self.witness.note(Event::Accepted);
        let link = Link {
            port: self.address.port(),
            phase,
            witness: self.witness.clone(),
            carried_calls: AtomicBool::new(false),
        };
        let (protocol, tls) = (self.protocol, self.tls.clone());
        async move {
            let mut socket = ResetIfAborted(socket, true);
            let served = match tls {
                Some(tls) => link.serve(protocol, tls.accept(&mut socket.0).await?).await,
                None => link.serve(protocol, &mut socket.0).await,
            };
            socket.1 = false;
            served
        }
    }
}

/// One accepted connection, as its protocol sees it.
pub(super) struct Link {
    port: u16,
    pub(super) phase: watch::Receiver<Phase>,
    witness: Arc<Witness>,
    carried_calls: AtomicBool,
}

impl Link {
    async fn serve(&self, protocol: Protocol, stream: impl Stream) -> io::Result<()> {
        match protocol {
            Protocol::Tcp => framed::serve_tcp(self, stream).await,
            Protocol::Dubbo => framed::serve_dubbo(self, stream).await,
            Protocol::Http1 => Box::pin(http::serve_http1(self, stream)).await,
            Protocol::Http2 | Protocol::Grpc => Box::pin(http::serve_http2(self, stream)).await,
        }
    }

    /// Records that `call` has begun.
    pub(super) fn begin(&self, call: Call) -> Running<'_> {
        if !self.carried_calls.swap(true, Ordering::Relaxed) {
            self.witness.note(Event::FirstCall);
        }
        self.witness.note(Event::Ran(call.id));
        Running { link: self, call }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let carried_calls = *self.carried_calls.get_mut();
        self.witness.note(Event::Closed { carried_calls });
    }
}

/// A call that has begun. Dropping it abandons the call.
pub(super) struct Running<'a> {
    link: &'a Link,
    call: Call,
}

impl Running<'_> {
    pub(super) async fn work(self) -> Reply {
        if !self.call.delay.is_zero() {
            tokio::time::sleep(self.call.delay).await;
        }
        self.finish()
    }

    pub(super) fn finish(self) -> Reply {
        self.link.witness.note(Event::Replied);
        self.call.reply(self.link.port)
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.link.witness.note(Event::Ended);
    }
}

/// A socket, and whether dropping it now is a kill.
struct ResetIfAborted(TcpStream, bool);

impl Drop for ResetIfAborted {
    fn drop(&mut self) {
        if self.1 {
            let _ = SockRef::from(&self.0).set_linger(Some(Duration::ZERO));
        }
    }
}
