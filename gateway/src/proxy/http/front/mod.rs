//! A client's link. At rest it is a socket and a timer; hyper's buffers exist only while it is in use.

mod http1;
mod http2;

use std::{
    future::poll_fn,
    rc::Rc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::io::AsyncWriteExt;

use super::{
    body::Charge,
    caller::Caller,
    wire::{Wire, poll_append},
};
use crate::{
    drain::Closure,
    proxy::{alarm::Alarm, client::Client, stream::Stream, tcp},
};

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n";
const NO_ROOM: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\ncontent-length: 47\r\n\r\nebbgate: the gateway is holding too many bytes\n";
/// Longer than clients and balancers keep an idle link, so that they close first and no request crosses our close.
const IDLE_TIMEOUT: Duration = Duration::from_mins(15);

pub(in crate::proxy) async fn serve(client: Client, stream: Stream, unread: Bytes) {
    let mut link = Resting {
        head_since: (!client.moved || !unread.is_empty()).then(Instant::now),
        caller: Caller::new(client),
        is_parsed: unread.is_empty(),
        stream,
        unread,
        charge: None,
        alarm: Alarm::default(),
    };
    loop {
        match poll_fn(|cx| link.poll(cx)).await {
            Stir::Http1 => {}
            Stir::Http2 => {
                return Box::pin(http2::serve(link.caller, link.stream, link.unread)).await;
            }
            Stir::Superseded => {
                return drop(
                    Box::pin(link.caller.client.move_idle(link.stream, link.unread)).await,
                );
            }
            Stir::Gone => return,
            Stir::Expired => return link.stream.close(),
        }
        link.charge = None;
        let Some(_charge) = link
            .caller
            .budget
            .admit(http1::FOOTPRINT + 2 * link.unread.len())
        else {
            link.caller.client.listener.traffic.borrow_mut().rejected += 1;
            _ = link.stream.write_all(NO_ROOM).now_or_never();
            return link.stream.close();
        };
        let last_work = link.caller.last_work.get();
        let (stream, unread) = match Box::pin(http1::serve(
            &link.caller,
            link.stream,
            link.unread,
            &mut link.alarm,
        ))
        .await
        {
            http1::End::Closed => return,
            http1::End::Resting(stream, unread) => (stream, unread),
            http1::End::Switched(stream, unread, tunnel) => {
                if let Some(caller) = Rc::into_inner(link.caller) {
                    tcp::tunnel(caller.client, stream, unread, *tunnel);
                }
                return;
            }
        };
        // Some clients send an empty line after a body, which is not the start of a head.
        let unread = if unread.trim_ascii().is_empty() {
            Bytes::new()
        } else {
            unread
        };
        link.charge = Some(link.caller.budget.charge(unread.len()));
        if link.caller.last_work.get() > last_work {
            link.head_since = (!unread.is_empty()).then(|| link.caller.last_work.get());
        }
        (link.stream, link.unread, link.is_parsed) = (stream, unread, true);
    }
}

/// A link that is between requests.
struct Resting {
    caller: Rc<Caller>,
    stream: Stream,
    /// The start of a head.
    unread: Bytes,
    /// hyper has seen all of `unread`, and needs more.
    is_parsed: bool,
    /// Since when a head has been due.
    head_since: Option<Instant>,
    /// For `unread`.
    charge: Option<Charge>,
    alarm: Alarm,
}

enum Stir {
    Http1,
    Http2,
    Superseded,
    Gone,
    Expired,
}

impl Resting {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Stir> {
        let client = &self.caller.client;
        let closure = client.watch(cx);
        if can_move(client, matches!(self.stream, Stream::Plain(_))) {
            return Poll::Ready(Stir::Superseded);
        }
        let config = &client.listener.plan().setup.config;
        let head_due = self.head_since.map(|since| since + config.head_timeout);
        if head_due.is_some_and(|due| due <= Instant::now()) {
            return Poll::Ready(Stir::Expired);
        }
        loop {
            if self.unread.starts_with(HTTP2_PREFACE) || chose_http2(&self.stream) {
                return Poll::Ready(Stir::Http2);
            } else if !self.is_parsed && !HTTP2_PREFACE.starts_with(&self.unread) {
                self.head_since.get_or_insert_with(Instant::now);
                return Poll::Ready(Stir::Http1);
            }
            match poll_append(&mut self.stream, cx, &mut self.unread) {
                Poll::Ready(Ok(1..)) => self.is_parsed = false,
                Poll::Ready(_) => return Poll::Ready(Stir::Gone),
                Poll::Pending => break,
            }
        }
        let idle_due = self.caller.last_work.get() + idle_timeout(client);
        let quiet_due = closure
            .filter(|_| self.unread.is_empty())
            .map(|closure| quiet_due(&self.caller, &closure));
        let due = quiet_due
            .into_iter()
            .fold(head_due.unwrap_or(idle_due), Instant::min);
        if closure.is_some_and(|closure| closure.cut) {
            return Poll::Ready(Stir::Expired);
        }
        self.alarm.poll(cx, due).map(|()| Stir::Expired)
    }
}

fn chose_http2(stream: &Stream) -> bool {
    matches!(stream, Stream::Tls(tls) if tls.get_ref().1.alpn_protocol() == Some(b"h2"))
}

/// How long a client may be silent between requests, or inside a body.
pub(super) fn idle_timeout(client: &Client) -> Duration {
    client
        .listener
        .plan()
        .setup
        .config
        .idle_timeout
        .unwrap_or(IDLE_TIMEOUT)
}

/// A TLS session cannot move to a newer process.
fn can_move(client: &Client, is_plain: bool) -> bool {
    client.worker().is_superseded() && is_plain
}

/// When a draining listener closes a link that has no more work.
fn quiet_due(caller: &Caller, closure: &Closure) -> Instant {
    caller.last_work.get().max(closure.since) + caller.client.worker().config().drain.quiet
}

/// Writes what a library that has finished left on the wire, and gives the stream back.
/// If that cannot be done in time, the stream is reset.
async fn deliver(client: &Client, wire: Wire) -> Option<(Stream, Bytes)> {
    let delivered = poll_fn(|cx| match wire.poll_deliver(cx) {
        Poll::Pending if wire.is_blocked() || client.link.poll_cut(cx).is_ready() => {
            Poll::Ready(false)
        }
        delivered => delivered.map(|result| result.is_ok()),
    });
    if delivered.await {
        return wire.reclaim();
    }
    if client.link.gate().is_cut() {
        client.link.count_as_work();
    }
    abort(wire);
    None
}

fn abort(wire: Wire) {
    wire.reclaim()
        .into_iter()
        .for_each(|(stream, _)| stream.reset());
}
