//! A client's HTTP/2 link. All its streams run in its one task.

use std::{
    future::poll_fn,
    pin::pin,
    rc::Rc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::{StreamExt, stream::FuturesUnordered};
use h2::{
    Reason,
    server::{Builder, Connection, SendResponse},
};
use http::{Method, Response};
use tokio::time::timeout;

use super::{abort, deliver, quiet_due};
use crate::proxy::{
    alarm::Alarm,
    http::{
        body::{Budget, Chunk, Inflow, Outflow, Piece, SEND_BUFFER},
        call::Call,
        caller::Caller,
        failure::Failure,
        grpc::Messages,
        head::Traits,
        upload::Source,
        wire::Wire,
    },
    stream::Stream,
};

/// A GOAWAY with NO_ERROR that refuses no stream.
const FIRST_GOAWAY: &[u8] = &[
    0, 0, 8, 7, 0, 0, 0, 0, 0, 0x7f, 0xff, 0xff, 0xff, 0, 0, 0, 0,
];
const STREAM_WINDOW: u32 = 256 << 10;
/// The memory that h2 takes for a link.
const FOOTPRINT: usize = 36 << 10;
const IDLE_TIMEOUT: Duration = Duration::from_hours(1);
/// A link ends when it cancels more calls than this in one second, and more than `limits.calls_per_link`.
const CANCELS_PER_SECOND: u64 = 1000;

pub(super) async fn serve(caller: Rc<Caller>, stream: Stream, unread: Bytes) {
    let client = &caller.client;
    let Some(_charge) = caller.budget.admit(FOOTPRINT) else {
        client.listener.traffic.borrow_mut().rejected += 1;
        return stream.reset();
    };
    let wire = Wire::new(stream, unread);
    // Both are boxed, so that a link does not keep room for three copies of h2's state.
    if let Some(mut session) = Box::pin(Session::greet(&caller, &wire)).await {
        let mut streams = None;
        let is_whole = poll_fn(|cx| {
            let running = streams.get_or_insert_with(FuturesUnordered::new);
            let polled = session.poll(cx, running, answer);
            // Even an empty set has room for one call.
            streams.take_if(|running| running.is_empty());
            polled
        });
        let is_whole = is_whole.await;
        drop((streams, session));
        if !is_whole {
            return abort(wire);
        }
    }
    if let Some((stream, _)) = deliver(client, wire).await {
        stream.close();
    }
}

struct Session<'a> {
    caller: &'a Rc<Caller>,
    connection: Connection<Wire, Chunk>,
    wire: &'a Wire,
    audience: Audience,
    stage: Stage,
    /// When the current second began, and the count of cancels then.
    cancels_at: (Instant, u64),
    alarm: Alarm,
    clock: Alarm,
}

/// What the calls so far say of how the client takes a GOAWAY.
#[derive(Clone, Copy, PartialEq)]
enum Audience {
    /// It came while the listener was draining, perhaps for one call that is on its way.
    Late,
    Unknown,
    Ordinary,
    /// A Triple consumer drops its link at once, and fails its calls for the second that it waits to reconnect.
    Triple,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Serving,
    /// The PING waits until then. A client may acknowledge it ahead of streams that it had already
    /// queued, and the final GOAWAY would refuse those.
    Warned(Instant),
    Notified,
    Closing,
}

impl<'a> Session<'a> {
    async fn greet(caller: &'a Rc<Caller>, wire: &'a Wire) -> Option<Box<Self>> {
        let client = &caller.client;
        let limits = client.worker().config().limits;
        let clamp = |size: u64| size.clamp(STREAM_WINDOW.into(), 1 << 30) as u32;
        let handshake = Builder::new()
            .max_concurrent_streams(limits.calls_per_link)
            .max_header_list_size(u32::try_from(limits.header.as_u64()).unwrap_or(u32::MAX))
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(clamp(limits.buffered_per_link.as_u64() / 2))
            .max_send_buffer_size(SEND_BUFFER)
            .max_pending_accept_reset_streams(CANCELS_PER_SECOND as usize)
            .handshake(wire.clone());
        let patience = client.listener.plan().setup.config.head_timeout;
        let connection = tokio::select! {
            biased;
            greeted = timeout(patience, handshake) => greeted.ok()?.ok()?,
            () = client.link.cut() => return None,
        };
        Some(Box::new(Self {
            audience: if client.link.gate().is_open() {
                Audience::Unknown
            } else {
                Audience::Late
            },
            cancels_at: (caller.last_work.get(), 0),
            caller,
            connection,
            wire,
            stage: Stage::Serving,
            alarm: Alarm::default(),
            clock: Alarm::default(),
        }))
    }

    /// Ready when the link is over, with whether it may be closed in order.
    fn poll<F: Future>(
        &mut self,
        cx: &mut Context<'_>,
        streams: &mut FuturesUnordered<F>,
        answer: impl Fn(Box<Call>, SendResponse<Chunk>, Budget) -> F,
    ) -> Poll<bool> {
        let is_cut = self.caller.client.link.poll_cut(cx).is_ready();
        let had_calls = !streams.is_empty();
        if is_cut {
            self.caller.wake_calls();
        }
        loop {
            while let Poll::Ready(Some(_)) = streams.poll_next_unpin(cx) {}
            let running = streams.len();
            while let Poll::Ready(accepted) = self.connection.poll_accept(cx) {
                let Some(Ok((request, respond))) = accepted else {
                    return Poll::Ready(!self.wire.is_blocked());
                };
                let (parts, body) = request.into_parts();
                let source = if body.is_end_stream() {
                    Source::Empty
                } else {
                    Source::Http2(Inflow::new(body))
                };
                let call = Box::new(Call::new(self.caller, parts, source));
                self.audience = self.audience.after(call.head.traits);
                streams.push(answer(call, respond, self.caller.budget.clone()));
            }
            if streams.len() == running && !self.steer(cx, running == 0) {
                break;
            }
        }
        let delivered = self.wire.poll_deliver(cx);
        if matches!(delivered, Poll::Ready(Err(_))) {
            return Poll::Ready(false);
        }
        if is_cut && streams.is_empty() || self.stage == Stage::Closing && delivered.is_pending() {
            if is_cut && !had_calls {
                self.caller.client.link.count_as_work();
            }
            return Poll::Ready(false);
        }
        self.caller.keep_time(cx, &mut self.clock);
        Poll::Pending
    }

    /// Sends the notice or closes the link, when it is time. Says whether it did.
    fn steer(&mut self, cx: &mut Context<'_>, has_no_calls: bool) -> bool {
        let client = &self.caller.client;
        let closure = client.link.gate().closure();
        if self.stage == Stage::Closing {
            return false;
        } else if self.is_flooding() {
            client.listener.traffic.borrow_mut().rejected += 1;
            return self.close(Reason::ENHANCE_YOUR_CALM);
        }
        let is_leaving = match self.audience {
            Audience::Late => false,
            Audience::Ordinary => closure.is_some() || client.worker().is_superseded(),
            Audience::Unknown | Audience::Triple => closure.is_some(),
        };
        match self.stage {
            Stage::Serving if is_leaving && self.wire.interject(FIRST_GOAWAY) => {
                client.listener.traffic.borrow_mut().notices += 1;
                self.stage =
                    Stage::Warned(Instant::now() + client.worker().config().drain.quiet / 2);
                return true;
            }
            Stage::Warned(due) if self.alarm.poll(cx, due).is_ready() => {
                self.stage = Stage::Notified;
                self.connection.graceful_shutdown();
                return true;
            }
            _ => {}
        }
        // A stream outlives its call while the end of its response waits for the client's window.
        if !has_no_calls || self.connection.has_streams() {
            return false;
        }
        let idle_timeout = client
            .listener
            .plan()
            .setup
            .config
            .idle_timeout
            .or((self.audience != Audience::Triple).then_some(IDLE_TIMEOUT));
        let idle_due = idle_timeout.map(|timeout| self.caller.last_work.get() + timeout);
        let due = closure
            .map(|closure| quiet_due(self.caller, &closure))
            .into_iter()
            .chain(idle_due)
            .min();
        let is_over = closure.is_some_and(|closure| closure.cut)
            || due.is_some_and(|due| self.alarm.poll(cx, due).is_ready());
        is_over && self.close(Reason::NO_ERROR)
    }

    /// The GOAWAY names the last stream that was accepted, so the client knows that later ones did not run.
    fn close(&mut self, reason: Reason) -> bool {
        self.stage = Stage::Closing;
        self.connection.abrupt_shutdown(reason);
        true
    }

    /// Resets free a stream's place at once, so the stream limit does not bound the work that they start.
    fn is_flooding(&mut self) -> bool {
        let (cancels, now) = (self.caller.cancels.get(), self.caller.last_work.get());
        let (since, before) = self.cancels_at;
        if now - since > Duration::from_secs(1) {
            self.cancels_at = (now, cancels);
            return false;
        }
        cancels - before > CANCELS_PER_SECOND
            && cancels - before
                > self
                    .caller
                    .client
                    .worker()
                    .config()
                    .limits
                    .calls_per_link
                    .into()
    }
}

impl Audience {
    fn after(self, call: Traits) -> Self {
        if self == Self::Triple || call.triple && !call.relayed {
            Self::Triple
        } else {
            Self::Ordinary
        }
    }
}

/// Runs one call. It ends early, and so cancels the call, if the client resets the stream.
async fn answer(
    mut call: Box<Call>,
    mut respond: SendResponse<Chunk>,
    budget: Budget,
) -> Option<()> {
    if call.head.traits.expects_continue {
        let mut proceed = Response::new(());
        *proceed.status_mut() = http::StatusCode::CONTINUE;
        respond.send_informational(proceed).ok()?;
    }
    let (head, whole) = {
        let mut response = pin!(call.respond());
        poll_fn(|cx| match respond.poll_reset(cx) {
            Poll::Ready(_) => Poll::Ready(None),
            Poll::Pending => response.as_mut().poll(cx).map(Some),
        })
        .await?
    };
    let is_over = whole
        .as_ref()
        .is_some_and(|body| body.is_empty() || call.head.method == Method::HEAD);
    let stream = respond
        .send_response(Response::from_parts(head, ()), is_over)
        .ok()
        .filter(|_| !is_over)?;
    let mut outflow = Outflow::new(stream);
    if let Some(body) = whole {
        return outflow.send(Piece::Last(body), &budget).ok();
    }
    let mut messages = call.head.traits.grpc.then(Messages::default);
    let failure =
        poll_fn(|cx| poll_body(cx, &mut call, &mut outflow, &mut messages, &budget)).await?;
    if messages.is_some_and(|messages| messages.is_between())
        && !matches!(failure, Failure::Overflow)
    {
        return outflow
            .send(Piece::Trailers(failure.trailers()), &budget)
            .ok();
    }
    outflow.stream.send_reset(failure.reason());
    None
}

/// Passes the response's body on. Ready with a failure if the client must be told of one.
fn poll_body(
    cx: &mut Context<'_>,
    call: &mut Call,
    outflow: &mut Outflow,
    messages: &mut Option<Messages>,
    budget: &Budget,
) -> Poll<Option<Failure>> {
    loop {
        let next = match outflow.poll_room(cx) {
            Poll::Ready(Ok(())) => call.poll_piece(cx),
            Poll::Ready(Err(_)) => return Poll::Ready(None),
            Poll::Pending if budget.is_spent() => Poll::Ready(Err(call.fail(Failure::Overflow))),
            Poll::Pending => call
                .stall(cx)
                .err()
                .map_or(Poll::Pending, |failure| Poll::Ready(Err(failure))),
        };
        let piece = match next {
            Poll::Ready(Ok(piece)) => piece,
            Poll::Ready(Err(failure)) => return Poll::Ready(Some(failure)),
            Poll::Pending => {
                _ = ready!(outflow.stream.poll_reset(cx));
                return Poll::Ready(None);
            }
        };
        if let Some((messages, bytes)) = messages.as_mut().zip(piece.bytes()) {
            messages.pass(bytes);
        }
        let is_final = piece.is_final();
        if outflow.send(piece, budget).is_err() || is_final {
            return Poll::Ready(None);
        }
    }
}
