//! Accepts admin connections on sockets that an upgrade may share with another process.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::{AsFd, OwnedFd},
    pin::pin,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use axum::Router;
use futures_util::FutureExt;
use hyper::{
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{Context, Host, metrics, routes};

/// On each socket. One more is closed at once.
const MOST_CONNECTIONS: usize = 1024;
const LONGEST_HEAD: usize = 16 << 10;
/// For a handshake or a request's head, and so also for an idle connection.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
/// For a client to take what is sent to it.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// Descriptors kept back, so that the API answers while clients hold all the others.
const SPARE_DESCRIPTORS: usize = 4;
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);
/// How long a replaced process waits for a request that may be on its way over an idle connection.
const LINGER: Duration = Duration::from_millis(500);
/// How long a stopping process waits for requests in progress.
const STOPPING: Duration = Duration::from_secs(2);
/// The same in a replaced process, where a request may be a long drain that the successor judges.
const RELAYING: Duration = Duration::from_hours(24);

type Tls = watch::Receiver<Arc<rustls::ServerConfig>>;

pub struct Server {
    context: Arc<Context>,
    tasks: TaskTracker,
}

impl Server {
    /// Serves the API on `api`, with TLS if it is given, and only probes and metrics on `probes`.
    pub fn start(
        host: Host,
        api: std::net::TcpListener,
        probes: Option<std::net::TcpListener>,
        tls: Option<Tls>,
    ) -> io::Result<Self> {
        let scheme = if tls.is_some() { "https" } else { "http" };
        let server = Self {
            context: Arc::new(Context {
                host,
                url: format!("{scheme}://{}", dialable(api.local_addr()?)),
                closed: CancellationToken::new(),
            }),
            tasks: TaskTracker::new(),
        };
        server.open(api, routes::api(&server.context), tls)?;
        if let Some(probes) = probes {
            server.open(probes, routes::probes(&server.context), None)?;
        }
        server.spawn_until_closed(metrics::keep_compact());
        Ok(server)
    }

    /// Stops accepting at once, and leaves the sockets listening for whoever shares them.
    /// The future ends with the last request in progress.
    pub fn close(self) -> impl Future<Output = ()> + Send + 'static {
        self.context.closed.cancel();
        self.tasks.close();
        let is_replaced = self.context.host.control.snapshot().standby;
        let limit = if is_replaced { RELAYING } else { STOPPING };
        async move { _ = timeout(limit, self.tasks.wait()).await }
    }

    fn open(
        &self,
        socket: std::net::TcpListener,
        router: Router,
        tls: Option<Tls>,
    ) -> io::Result<()> {
        socket.set_nonblocking(true)?;
        let door = Door {
            spares: Spares::new()?,
            context: self.context.clone(),
            tasks: self.tasks.clone(),
            router,
            tls,
        };
        self.spawn_until_closed(Arc::new(door).accept(TcpListener::from_std(socket)?));
        Ok(())
    }

    fn spawn_until_closed(&self, work: impl Future<Output = ()> + Send + 'static) {
        let closed = self.context.closed.clone();
        self.tasks.spawn(async move {
            tokio::select! {
                biased;
                () = closed.cancelled() => {}
                () = work => {}
            }
        });
    }
}

/// The address to connect to on this host, for a socket that may be bound to all of them.
pub fn dialable(bound: SocketAddr) -> SocketAddr {
    match bound {
        _ if !bound.ip().is_unspecified() => bound,
        SocketAddr::V4(_) => (Ipv4Addr::LOCALHOST, bound.port()).into(),
        SocketAddr::V6(_) => (Ipv6Addr::LOCALHOST, bound.port()).into(),
    }
}

/// What one socket's connections share.
struct Door {
    context: Arc<Context>,
    tasks: TaskTracker,
    router: Router,
    tls: Option<Tls>,
    spares: Spares,
}

impl Door {
    async fn accept(self: Arc<Self>, listener: TcpListener) {
        let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
        loop {
            let retry = |_| self.spares.lend(|| listener.accept().now_or_never()?.ok());
            let Some((stream, peer)) = listener.accept().await.map_or_else(retry, Some) else {
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let Ok(place) = places.clone().try_acquire_owned() else {
                continue;
            };
            let door = self.clone();
            self.tasks.spawn(async move {
                if let Err(error) = door.greet(stream, peer).await {
                    tracing::debug!(%peer, %error, "admin connection failed");
                }
                door.spares.refill();
                drop(place);
            });
        }
    }

    async fn greet(&self, stream: TcpStream, peer: SocketAddr) -> anyhow::Result<()> {
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_tcp_user_timeout(Some(STALL_TIMEOUT))?;
        let Some(tls) = self.tls.as_ref().map(|tls| tls.borrow().clone()) else {
            return Ok(self.serve(stream, peer).await?);
        };
        let stream = timeout(HEAD_TIMEOUT, TlsAcceptor::from(tls).accept(stream)).await??;
        Ok(self.serve(stream, peer).await?)
    }

    async fn serve(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        peer: SocketAddr,
    ) -> hyper::Result<()> {
        let router = TowerToHyperService::new(self.router.clone());
        let service = service_fn(move |mut request: http::Request<_>| {
            request.extensions_mut().insert(peer);
            router.call(request)
        });
        let mut connection = pin!(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(HEAD_TIMEOUT)
                .max_buf_size(LONGEST_HEAD)
                .serve_connection(TokioIo::new(stream), service)
        );
        let closing = async {
            self.context.closed.cancelled().await;
            if self.context.host.control.snapshot().standby {
                sleep(LINGER).await;
            }
        };
        tokio::select! {
            biased;
            ended = &mut connection => return ended,
            () = closing => connection.as_mut().graceful_shutdown(),
        }
        connection.await
    }
}

struct Spares {
    original: std::fs::File,
    copies: Mutex<Vec<OwnedFd>>,
}

impl Spares {
    fn new() -> io::Result<Self> {
        let spares = Self {
            original: std::fs::File::open("/dev/null")?,
            copies: Mutex::default(),
        };
        spares.refill();
        Ok(spares)
    }

    /// Frees a descriptor for `open`, and takes it back if that leaves it unused.
    fn lend<T>(&self, open: impl FnOnce() -> T) -> T {
        drop(self.copies().pop());
        let opened = open();
        self.refill();
        opened
    }

    fn refill(&self) {
        let mut copies = self.copies();
        let missing = SPARE_DESCRIPTORS - copies.len();
        copies.extend((0..missing).map_while(|_| self.original.as_fd().try_clone_to_owned().ok()));
    }

    fn copies(&self) -> std::sync::MutexGuard<'_, Vec<OwnedFd>> {
        self.copies.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
