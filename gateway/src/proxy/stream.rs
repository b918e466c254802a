//! A TCP connection, with or without TLS, and the ways to end one.

use std::{
    cell::RefCell,
    io::{self, IoSlice},
    net::Ipv4Addr,
    os::fd::{AsFd, OwnedFd},
    pin::Pin,
    rc::Rc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::FutureExt;
use socket2::{SockRef, Socket, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf},
    net::{TcpListener, TcpStream},
    task::spawn_local,
    time::timeout,
};
use tokio_rustls::TlsStream;

use super::{tcp, worker::Worker};

/// How long a closed link is still read, so that late bytes do not turn the close into a reset.
const LINGER: Duration = Duration::from_secs(2);

thread_local! {
    /// Every read lands here first, so that an idle link owns no buffer.
    pub(super) static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; 64 << 10].into());
}

pub(super) enum Stream {
    Plain(TcpStream),
    Tls(Box<TlsStream<TcpStream>>),
}

impl Stream {
    pub(super) fn socket(&self) -> &TcpStream {
        match self {
            Self::Plain(socket) => socket,
            Self::Tls(tls) => tls.get_ref().0,
        }
    }

    /// Closes in order, in the background: everything written is still delivered.
    pub(super) fn close(mut self) {
        spawn_local(timeout(LINGER, async move {
            self.shutdown().await?;
            while self.read(&mut [0; 256]).await? > 0 {}
            io::Result::Ok(())
        }));
    }

    /// Closes in order and at once, for a link with nothing unsent or unread.
    pub(super) fn close_now(mut self) {
        // Only TLS has anything to say, and an idle socket takes it without waiting.
        if let Self::Tls(tls) = &mut self {
            _ = tls.shutdown().now_or_never();
        }
    }

    /// Closes so that the peer cannot take what it has received for the whole.
    pub(super) fn reset(self) {
        reset_on_close(self.socket());
    }

    /// A plain socket that another process can use in this stream's place.
    ///
    /// A TLS session cannot move, so it stays here and its clear text is pumped to that socket.
    pub(super) async fn into_portable(self, worker: &Rc<Worker>) -> io::Result<OwnedFd> {
        let mut stream = self;
        loop {
            if let Self::Plain(socket) = stream {
                return Ok(socket.into_std()?.into());
            }
            let (ours, theirs) = pair().await?;
            spawn_local(tcp::pump(
                stream,
                ours,
                worker.clone(),
                worker.workers.seat_with(worker.index),
            ));
            stream = theirs;
        }
    }
}

macro_rules! delegate {
    ($this:ident.$method:ident($($argument:expr),*)) => {
        match $this.get_mut() {
            Self::Plain(socket) => Pin::new(socket).$method($($argument),*),
            Self::Tls(tls) => Pin::new(tls).$method($($argument),*),
        }
    };
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        delegate!(self.poll_read(cx, buf))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        delegate!(self.poll_write(cx, buf))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        delegate!(self.poll_write_vectored(cx, bufs))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        delegate!(self.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        delegate!(self.poll_shutdown(cx))
    }
}

/// The options of every proxied socket. Keep-alive finds peers that vanished from an idle link.
pub(super) fn tune(socket: &Socket) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60)))
}

pub(super) fn reset_on_close(socket: &impl AsFd) {
    _ = SockRef::from(socket).set_linger(Some(Duration::ZERO));
}

/// Two ends of a loopback connection. Unlike a Unix socket pair, it can carry a reset.
pub(super) async fn pair() -> io::Result<(Stream, Stream)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let near = TcpStream::connect(listener.local_addr()?).await?;
    loop {
        let (far, peer) = listener.accept().await?;
        if peer == near.local_addr()? {
            near.set_nodelay(true)?;
            far.set_nodelay(true)?;
            return Ok((Stream::Plain(near), Stream::Plain(far)));
        }
    }
}
