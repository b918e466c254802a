//! A client's HTTP/1.1 link, while hyper serves it.

use std::{
    cell::{Cell, RefCell},
    convert::Infallible,
    future::poll_fn,
    io,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{
    HeaderValue, Request, Response, StatusCode, Version,
    header::{CONNECTION, CONTENT_LENGTH},
};
use http_body::{Body, Frame};
use hyper::{body::Incoming, server::conn::http1::Builder, service::service_fn};
use hyper_util::rt::TokioIo;

use super::{abort, can_move, deliver};
use crate::proxy::{
    alarm::Alarm,
    http::{
        body::Piece,
        call::Call,
        caller::Caller,
        head::parse_number,
        upload::Source,
        wire::{Wire, joined},
    },
    stream::Stream,
    tcp::Tunnel,
};

/// How long hyper waits for another request before the link is put to rest.
const LINGER: Duration = Duration::from_millis(50);

/// The memory that hyper takes for a link.
pub(super) const FOOTPRINT: usize = 20 << 10;
/// What hyper, the wire and a call hold between them for a client that has fallen behind.
const BACKLOG: usize = 160 << 10;

pub(super) enum End {
    Closed,
    /// With the start of the next head, if any.
    Resting(Stream, Bytes),
    Switched(Stream, Bytes, Box<Tunnel>),
}

pub(super) async fn serve(
    caller: &Rc<Caller>,
    stream: Stream,
    unread: Bytes,
    alarm: &mut Alarm,
) -> End {
    let client = &caller.client;
    let is_plain = matches!(stream, Stream::Plain(_));
    let session = Rc::new(Session {
        caller: caller.clone(),
        is_plain,
        is_busy: Cell::new(false),
        closer: Cell::new(None),
        streaming: RefCell::default(),
        tunnel: Cell::new(None),
    });
    let wire = Wire::new(stream, unread);
    let header_limit = client.worker().config().limits.header.as_u64() as usize;
    let mut connection = Builder::new()
        .header_read_timeout(None)
        .max_header_size(header_limit)
        .max_buf_size(header_limit)
        .writev(true)
        .serve_connection(
            TokioIo::new(wire.clone()),
            service_fn(|request| session.accept(request)),
        );
    let began = Instant::now();
    let mut backlog = caller.budget.charge(0);
    let stop = poll_fn(|cx| {
        let served = connection.poll_unpin(cx);
        let delivered = wire.poll_deliver(cx);
        backlog.set(if delivered.is_pending() { BACKLOG } else { 0 });
        match served {
            // hyper has answered a request that it could not parse.
            Poll::Ready(Err(error)) if error.is_parse() => return Poll::Ready(Stop::Done),
            Poll::Ready(Err(_)) => return Poll::Ready(Stop::Broken),
            Poll::Ready(Ok(())) => return Poll::Ready(Stop::Done),
            Poll::Pending if matches!(delivered, Poll::Ready(Err(_))) => {
                return Poll::Ready(Stop::Broken);
            }
            Poll::Pending => {}
        }
        let is_cut = client.link.poll_cut(cx).is_ready();
        if let Some(call) = session
            .streaming
            .borrow_mut()
            .as_mut()
            .filter(|_| wire.is_blocked())
            && call.stall(cx).is_err()
        {
            return Poll::Ready(Stop::Broken);
        }
        if session.is_busy.get() {
            caller.keep_time(cx, alarm);
        }
        if session.is_busy.get() || delivered.is_pending() || session.closer.get().is_some() {
            return if is_cut && delivered.is_pending() {
                Poll::Ready(Stop::Broken)
            } else {
                Poll::Pending
            };
        }
        if !(is_cut || can_move(client, is_plain)) {
            ready!(alarm.poll(cx, caller.last_work.get().max(began) + LINGER));
        }
        Poll::Ready(Stop::Idle)
    })
    .await;

    if stop == Stop::Broken && !session.is_busy.get() && client.link.gate().is_cut() {
        client.link.count_as_work();
    }
    let buffered = connection.into_parts().read_buf;
    if stop == Stop::Broken {
        abort(wire);
        return End::Closed;
    }
    let is_silent = wire.peer_has_closed() || session.closer.get() == Some(Closer::Client);
    let Some((stream, unread)) = deliver(client, wire).await else {
        return End::Closed;
    };
    // A copy, since a slice would keep hyper's whole buffer.
    let unread = joined(Bytes::copy_from_slice(&buffered), &unread);
    match session.tunnel.take() {
        Some(tunnel) => return End::Switched(stream, unread, tunnel),
        None if stop == Stop::Idle => return End::Resting(stream, unread),
        None if is_silent && unread.is_empty() => stream.close_now(),
        None => stream.close(),
    }
    End::Closed
}

#[derive(PartialEq)]
enum Stop {
    Idle,
    Done,
    Broken,
}

/// What the link's task shares with the service and the bodies that hyper holds.
struct Session {
    caller: Rc<Caller>,
    is_plain: bool,
    /// From a request's head until hyper has its whole response.
    is_busy: Cell<bool>,
    /// Who has said that this request is the last.
    closer: Cell<Option<Closer>>,
    /// Here and not in the body, because hyper does not poll a body whose client has stalled.
    streaming: RefCell<Option<Box<Call>>>,
    tunnel: Cell<Option<Box<Tunnel>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Closer {
    Client,
    Gateway,
}

impl Session {
    fn accept(
        self: &Rc<Self>,
        request: Request<Incoming>,
    ) -> impl Future<Output = Result<Response<Reply>, Infallible>> + use<> {
        self.is_busy.set(true);
        let (parts, body) = request.into_parts();
        let source = if body.is_end_stream() {
            Source::Empty
        } else {
            Source::Http1(body)
        };
        let mut call = Box::new(Call::new(&self.caller, parts, source));
        let session = self.clone();
        async move {
            let (mut head, whole) = call.respond().await;
            head.version = Version::HTTP_11;
            if head.status == StatusCode::SWITCHING_PROTOCOLS {
                session.tunnel.set(call.take_tunnel().map(Box::new));
                session.closer.set(Some(Closer::Gateway));
                head.headers
                    .insert(CONNECTION, HeaderValue::from_static("upgrade"));
            } else if let Some(closer) = session.closer_after(&call) {
                session.closer.set(Some(closer));
                head.headers
                    .insert(CONNECTION, HeaderValue::from_static("close"));
            }
            let is_streamed = whole.is_none() && head.status != StatusCode::SWITCHING_PROTOCOLS;
            session.streaming.replace(is_streamed.then_some(call));
            let length = head
                .headers
                .get(CONTENT_LENGTH)
                .and_then(|length| parse_number(length.as_bytes()));
            Ok(Response::from_parts(
                head,
                Reply {
                    session,
                    last: whole.unwrap_or_default(),
                    left: length.unwrap_or(u64::MAX),
                },
            ))
        }
    }

    fn closer_after(&self, call: &Call) -> Option<Closer> {
        let client = &self.caller.client;
        // The rest of a body that was answered early must never be read as a request.
        if !call.upload.has_arrived() || call.head.fault.is_some() {
            Some(Closer::Gateway)
        } else if call.head.traits.last {
            Some(Closer::Client)
        } else if !client.link.gate().is_open() || client.worker().is_superseded() && !self.is_plain
        {
            client.listener.traffic.borrow_mut().notices += 1;
            Some(Closer::Gateway)
        } else {
            None
        }
    }
}

/// A response's body: that of the session's streaming call, if it has one, and then `last`.
struct Reply {
    session: Rc<Session>,
    last: Bytes,
    /// Of the declared length.
    left: u64,
}

impl Body for Reply {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Self {
            session,
            last,
            left,
        } = self.get_mut();
        let mut streaming = session.streaming.borrow_mut();
        while let Some(call) = streaming.as_mut() {
            let piece =
                ready!(call.poll_piece(cx)).map_err(|_| io::ErrorKind::ConnectionAborted)?;
            if piece.is_final() {
                *streaming = None;
            }
            let bytes = match piece {
                Piece::Data(bytes) | Piece::Last(bytes) => bytes,
                Piece::Trailers(_) if !last.is_empty() => break,
                Piece::Trailers(trailers) => {
                    return Poll::Ready(Some(Ok(Frame::trailers(trailers))));
                }
            };
            *left = left.saturating_sub(bytes.len() as u64);
            if *left > 0 && !bytes.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(bytes))));
            } else if !bytes.is_empty() {
                // With these hyper would drop the body, and so cancel a stream that has yet to end.
                *last = bytes;
            }
        }
        Poll::Ready((!last.is_empty()).then(|| Ok(Frame::data(std::mem::take(last)))))
    }

    fn is_end_stream(&self) -> bool {
        self.last.is_empty() && self.session.streaming.borrow().is_none()
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.session.streaming.take();
        self.session.is_busy.set(false);
    }
}
