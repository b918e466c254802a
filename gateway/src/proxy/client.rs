//! A client's link, from its first byte to its protocol's proxy.

use std::{fmt, io, net::SocketAddr, os::fd::OwnedFd, rc::Rc, task::Context, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::{net::TcpStream, sync::oneshot, task::spawn_local, time::timeout};
use tokio_rustls::TlsAcceptor;

use super::{
    Cargo, Consignment, Parcel, dubbo, http,
    listener::Listener,
    proxy_header,
    stream::{self, Stream},
    tcp,
    worker::{Tables, Worker},
    workers::Seat,
};
use crate::{
    config::Protocol,
    drain::{Closure, Link, canonical},
};

/// Keeps its listener's drain waiting until it is dropped.
pub(super) struct Client {
    pub(super) listener: Rc<Listener>,
    pub(super) origin: Origin,
    pub(super) link: Link,
    /// An older process handed it over, so it may have had work before.
    pub(super) moved: bool,
    _seat: Seat,
}

/// Where a link really comes from, whatever proxies and upgrades it has been through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Origin {
    pub(super) peer: SocketAddr,
    /// The address that the client dialled.
    pub(super) local: SocketAddr,
    /// It arrived over TLS.
    pub(super) secure: bool,
}

impl Client {
    pub(super) fn worker(&self) -> &Rc<Worker> {
        &self.listener.worker
    }

    /// The listener's closure. The task is woken when that changes, and when the process is superseded.
    pub(super) fn watch(&self, cx: &Context<'_>) -> Option<Closure> {
        self.link.watch(cx)
    }

    /// [`Listener::log_call`] for this client.
    pub(super) fn log_call(
        &self,
        protocol: &'static str,
        backend: Option<SocketAddr>,
        took: Duration,
        call: fmt::Arguments<'_>,
    ) {
        self.listener
            .log_call(protocol, self.origin.peer, backend, took, call);
    }

    /// Gives sockets to the current process, and returns once it counts them. The client's is first.
    pub(super) async fn hand_over(&self, cargo: Cargo, sockets: Vec<OwnedFd>) -> io::Result<()> {
        let parcel = Parcel {
            listener: self.listener.name.clone(),
            origin: self.origin,
            cargo,
            sockets,
        };
        let (receipt, delivered) = oneshot::channel();
        self.worker()
            .courier
            .send(Consignment { parcel, receipt })
            .map_err(|_| io::ErrorKind::BrokenPipe)?;
        let delivered = delivered.await.map_err(io::Error::other).flatten();
        delivered.inspect_err(|error| tracing::warn!(peer = %self.origin.peer, %error, "cannot move a link to the new process"))
    }

    /// Moves a link that is between requests to the current process.
    pub(super) async fn move_idle(&self, stream: Stream, unread: Bytes) -> io::Result<()> {
        self.hand_over(
            Cargo::Idle { unread },
            vec![stream.into_portable(self.worker()).await?],
        )
        .await
    }

    /// A new link to the current process, which serves it as if this client had dialled it.
    pub(super) async fn relay(&self) -> io::Result<Stream> {
        let (ours, theirs) = stream::pair().await?;
        self.move_idle(theirs, Bytes::new()).await?;
        Ok(ours)
    }

    fn new(listener: &Rc<Listener>, origin: Origin, seat: Seat) -> Self {
        Self {
            listener: listener.clone(),
            origin,
            link: listener.gate.link(),
            moved: false,
            _seat: seat,
        }
    }

    /// Each protocol gets a task of its own size, so that an idle link costs little.
    fn serve(self, stream: Stream, unread: Bytes) {
        match self.listener.plan().setup.config.protocol {
            Protocol::Tcp => drop(spawn_local(tcp::serve(self, stream, unread))),
            Protocol::Http => drop(spawn_local(http::serve(self, stream, unread))),
            Protocol::Dubbo => dubbo::serve(self, stream, unread),
        }
    }

    async fn handshake(&mut self, mut socket: TcpStream) -> io::Result<Stream> {
        let setup = self.listener.plan().setup.clone();
        if setup.config.proxy_protocol {
            let trusted = &setup.config.trusted_peers;
            if !trusted.is_empty()
                && !trusted
                    .iter()
                    .any(|network| network.contains(&self.origin.peer.ip()))
            {
                return Err(io::Error::other(
                    "it is not among the trusted_peers, who alone may send a PROXY header",
                ));
            }
            if let Some((peer, local)) = proxy_header::read(&mut socket).await? {
                self.origin = Origin {
                    peer: canonical(peer),
                    local: canonical(local),
                    ..self.origin
                };
            }
        }
        let Some(tls) = setup.tls.clone() else {
            return Ok(Stream::Plain(socket));
        };
        self.origin.secure = true;
        Ok(Stream::Tls(Box::new(
            TlsAcceptor::from(tls).accept(socket).await?.into(),
        )))
    }
}

/// Serves a connection that was just accepted.
pub(super) fn welcome(
    listener: &Rc<Listener>,
    socket: std::net::TcpStream,
    peer: SocketAddr,
    seat: Seat,
) {
    let Ok(socket) = TcpStream::from_std(socket) else {
        listener.traffic.borrow_mut().rejected += 1;
        return;
    };
    listener.traffic.borrow_mut().accepted += 1;
    let setup = listener.plan().setup.clone();
    let listen = setup.config.listen.socket;
    let local = if listen.ip().is_unspecified() {
        socket.local_addr().map_or(listen, canonical)
    } else {
        listen
    };

    let mut client = Client::new(
        listener,
        Origin {
            peer,
            local,
            secure: false,
        },
        seat,
    );
    if setup.tls.is_none() && !setup.config.proxy_protocol {
        return client.serve(Stream::Plain(socket), Bytes::new());
    }
    spawn_local(async move {
        let deadline = client.listener.gate.hold_open();
        let greeted = tokio::select! {
            greeted = timeout(setup.config.head_timeout, client.handshake(socket)) => greeted.map_err(io::Error::from).flatten(),
            () = deadline.cut() => return,
        };
        match greeted {
            Ok(stream) => client.serve(stream, Bytes::new()),
            Err(error) => {
                client.listener.traffic.borrow_mut().rejected += 1;
                tracing::debug!(listener = %setup.name, %peer, %error, "handshake failed");
            }
        }
    });
}

/// Serves a link that an older process has handed over. Its holds are taken before this returns.
pub(super) fn adopt(
    listener: &Rc<Listener>,
    parcel: Parcel,
    seat: Seat,
    tables: &Tables,
) -> io::Result<()> {
    let mut client = Client::new(listener, parcel.origin, seat);
    client.moved = true;
    let streams = parcel
        .sockets
        .into_iter()
        .map(|socket| TcpStream::from_std(socket.into()).map(Stream::Plain));
    let mut streams = streams.collect::<io::Result<Vec<_>>>()?.into_iter();
    let missing = || io::Error::other("a socket is missing");
    let stream = streams.next().ok_or_else(missing)?;
    match parcel.cargo {
        Cargo::Idle { unread } => client.serve(stream, unread),
        Cargo::Tcp(moved) => tcp::adopt(
            client,
            stream,
            streams.next().ok_or_else(missing)?,
            moved,
            tables,
        )?,
        Cargo::Dubbo(moved) => dubbo::adopt(client, stream, streams, moved),
    }
    Ok(())
}
