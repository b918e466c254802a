//! The links to backends, and one attempt's exchange over one of them.

mod codec;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod http1;
mod http2;
mod idle;
mod shared;

use std::{
    io,
    net::SocketAddr,
    rc::Rc,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use futures_util::future::OptionFuture;
use http::response::Parts;

use super::{
    body::{Budget, Piece},
    caller::Caller,
    failure::{Failure, Miss},
    head::Head,
    upload::Upload,
};
use crate::{
    config::PoolProtocol,
    control::PoolSetup,
    drain::{Hold, Lease},
    proxy::{client::Client, dial::Greeting, pool::Pool, stream::Stream, tcp, upstream::Upstream},
};

/// An HTTP/2 server may close the whole link on a larger head, so one goes over a link of its client's own.
const COMMON_HEAD_LIMIT: usize = 8 << 10;

/// The open links to one backend. Dropping it closes each once it is empty.
#[derive(Default)]
pub(in crate::proxy) struct Links {
    http1: Rc<idle::Idle>,
    http2: shared::Shared,
}

impl Drop for Links {
    fn drop(&mut self) {
        self.http1.close();
        self.http2.retire();
    }
}

/// Where an attempt goes.
pub(super) enum Far {
    Backend {
        upstream: Rc<Upstream>,
        pool: Arc<PoolSetup>,
        /// In place of the links that all clients share.
        own: Option<Rc<Links>>,
    },
    /// The process that has replaced this one. It serves the request as the client's own.
    Successor(Rc<Links>),
}

/// A place for one exchange.
pub(super) enum Channel {
    Http1(idle::Link),
    Http2(shared::Seat),
}

impl Far {
    pub(super) fn backend(upstream: Rc<Upstream>, caller: &Caller, head: &Head) -> Self {
        let pool = upstream.pool();
        let is_risky = head.traits.size > COMMON_HEAD_LIMIT
            && (head.traits.grpc || pool.protocol == PoolProtocol::Http2);
        let alone = pool.config.proxy_protocol.is_some() || caller.is_rowdy() || is_risky;
        Self::Backend {
            own: alone.then(|| caller.own_links(&upstream)),
            upstream,
            pool,
        }
    }

    pub(super) fn successor(caller: &Caller) -> Self {
        Self::Successor(caller.relay_links())
    }

    pub(super) fn address(&self) -> Option<SocketAddr> {
        self.upstream().map(|upstream| upstream.address)
    }

    pub(super) fn pool(&self) -> Option<&PoolSetup> {
        match self {
            Self::Backend { pool, .. } => Some(pool),
            Self::Successor(_) => None,
        }
    }

    pub(super) fn reuse(&self, is_http2: bool, head: &Head, now: Instant) -> Option<Channel> {
        match is_http2 {
            true => self.links().http2.seat().map(Channel::Http2),
            false => self
                .links()
                .http1
                .take(head.is_safe(), now)
                .map(Channel::Http1),
        }
    }

    pub(super) async fn connect(
        &self,
        is_http2: bool,
        client: &Client,
        lease: Option<&Lease>,
    ) -> Result<Channel, Failure> {
        let connect = async {
            if is_http2 {
                self.links()
                    .http2
                    .connect(self, client)
                    .await
                    .map(Channel::Http2)
            } else {
                let (stream, hold) = self.dial(client, b"http/1.1").await?;
                Ok(Channel::Http1(idle::Link::new(stream, hold)))
            }
        };
        let cut = OptionFuture::from(lease.map(|lease| lease.cut()));
        tokio::select! {
            biased;
            Some(()) = cut => Err(Failure::Cut),
            connected = connect => connected.map_err(Failure::Unreachable),
        }
    }

    fn upstream(&self) -> Option<&Rc<Upstream>> {
        match self {
            Self::Backend { upstream, .. } => Some(upstream),
            Self::Successor(_) => None,
        }
    }

    /// A newer process has applied its own.
    fn header_limit(&self) -> usize {
        self.upstream().map_or(u32::MAX as usize, |upstream| {
            upstream.worker.config().limits.header.as_u64() as usize
        })
    }

    fn links(&self) -> &Links {
        match self {
            Self::Backend {
                own: Some(links), ..
            }
            | Self::Successor(links) => links,
            Self::Backend { upstream, .. } => &upstream.http,
        }
    }

    /// The hold counts the link among the backend's connections. Drop it after the stream.
    async fn dial(
        &self,
        client: &Client,
        alpn: &'static [u8],
    ) -> io::Result<(Stream, Option<Hold>)> {
        let Some(upstream) = self.upstream() else {
            return Ok((client.relay().await?, None));
        };
        let stream = upstream
            .connect(Greeting {
                origin: Some(client.origin),
                alpn: Some(alpn),
            })
            .await?;
        Ok((stream, Some(upstream.gate.hold_open())))
    }
}

pub(super) enum Exchange {
    Http1(http1::Exchange),
    Http2(http2::Exchange),
}

impl Exchange {
    pub(super) fn begin(
        channel: Channel,
        far: Far,
        head: &Head,
        upload: &Upload,
    ) -> Result<Self, Miss> {
        Ok(match channel {
            Channel::Http1(link) => Self::Http1(http1::Exchange::begin(link, far, head, upload)),
            Channel::Http2(seat) => Self::Http2(http2::Exchange::begin(seat, &far, head, upload)?),
        })
    }
}

/// An exchange and its lease. Dropped unfinished, it passes on a cancellation before the lease ends.
pub(super) struct Leg {
    exchange: Exchange,
    lease: Option<Lease>,
}

impl Leg {
    pub(super) fn new(exchange: Exchange, lease: Option<Lease>) -> Self {
        Self { exchange, lease }
    }

    /// Sends what it can of the request, and fails at a drain's deadline.
    pub(super) fn tend(
        &mut self,
        cx: &mut Context<'_>,
        upload: &mut Upload,
    ) -> Result<(), Failure> {
        if self
            .lease
            .as_ref()
            .is_some_and(|lease| lease.poll_cut(cx).is_ready())
        {
            return Err(Failure::Cut);
        }
        match &mut self.exchange {
            Exchange::Http1(exchange) => exchange.send(cx, upload),
            Exchange::Http2(exchange) => exchange.send(cx, upload),
        }
    }

    /// The response's head, and whether that is all of it.
    pub(super) fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<(Parts, bool), Miss>> {
        match &mut self.exchange {
            Exchange::Http1(exchange) => exchange.poll_head(cx),
            Exchange::Http2(exchange) => exchange.poll_head(cx),
        }
    }

    pub(super) fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece, Failure>> {
        match &mut self.exchange {
            Exchange::Http1(exchange) => exchange.poll_piece(cx),
            Exchange::Http2(exchange) => exchange.poll_piece(cx),
        }
    }

    pub(super) fn stall(&mut self, cx: &mut Context<'_>, budget: &Budget) -> Result<(), Failure> {
        match &mut self.exchange {
            Exchange::Http1(_) => Ok(()),
            Exchange::Http2(exchange) => exchange.stall(cx, budget),
        }
    }

    /// The whole response has been read.
    pub(super) fn finish(&mut self) {
        match &mut self.exchange {
            Exchange::Http1(exchange) => exchange.finish(),
            Exchange::Http2(exchange) => exchange.finish(),
        }
    }

    pub(super) fn take_tunnel(
        &mut self,
        pool: Rc<Pool>,
        is_websocket: bool,
    ) -> Option<tcp::Tunnel> {
        let Exchange::Http1(exchange) = &mut self.exchange else {
            return None;
        };
        let (backend, unread, address) = exchange.take_link()?;
        Some(tcp::Tunnel {
            backend,
            unread,
            lease: self.lease.take().zip(address),
            pool,
            is_websocket,
        })
    }
}

impl Drop for Leg {
    fn drop(&mut self) {
        match &mut self.exchange {
            Exchange::Http1(exchange) => exchange.cancel(),
            Exchange::Http2(exchange) => exchange.cancel(self.lease.take()),
        }
    }
}
