//! The task that drives one consumer's link.

use std::{
    future::poll_fn,
    io::{self, ErrorKind},
    rc::Rc,
    task::{Context, Poll},
    time::Instant,
};

use bytes::Bytes;
use tokio::task::spawn_local;

use super::{
    call::Call,
    caller::Caller,
    codec::{Event, Header, Serialization, event_frame, heartbeat_reply, status},
    inbox::{Body, Inbox, Reader},
    tail::{self, Moved, Tail},
};
use crate::{
    drain::Closure,
    proxy::{
        Cargo,
        alarm::Alarm,
        client::Client,
        stream::{self, Stream},
    },
};

/// A consumer that has this much to read is not read from.
const BACKLOG: usize = 1 << 20;

pub(in crate::proxy) fn serve(client: Client, stream: Stream, unread: Bytes) {
    let mut consumer = Consumer::new(client, Moved::default(), Vec::new());
    let mut requests = Requests {
        caller: &consumer.caller,
        tails: &[],
        serialization: &mut consumer.serialization,
        now: Instant::now(),
    };
    if consumer.inbox.feed(&unread, &mut requests).is_ok() {
        spawn_local(consumer.run(stream));
    }
}

/// Continues a link that an older process began.
pub(in crate::proxy) fn adopt(
    client: Client,
    stream: Stream,
    tail_streams: impl Iterator<Item = Stream>,
    mut moved: Moved,
) {
    let tails = moved
        .tails
        .drain(..)
        .zip(tail_streams)
        .map(|(state, stream)| Tail::new(stream, state))
        .collect();
    spawn_local(Consumer::new(client, moved, tails).run(stream));
}

struct Consumer {
    client: Client,
    caller: Rc<Caller>,
    inbox: Inbox,
    /// The share of the caller's `request_bytes` that is the inbox's.
    counted: usize,
    tails: Vec<Tail>,
    /// That of its last frame, for notices.
    serialization: Serialization,
    /// When it was told READONLY, if that still stands.
    told: Option<Instant>,
    /// The link is with a newer process, and the stream is a tail to it.
    has_moved: bool,
    last_progress: Instant,
    alarm: Alarm,
}

enum End {
    Close,
    Superseded,
}

impl Consumer {
    fn new(client: Client, moved: Moved, tails: Vec<Tail>) -> Self {
        let (caller, now) = (Caller::new(&client.listener, client.origin), Instant::now());
        if !moved.unwritten.is_empty() {
            caller.outbox.push_bytes(&moved.unwritten);
        }
        Self {
            client,
            caller,
            inbox: moved.inbox,
            counted: 0,
            tails,
            serialization: moved.serialization.map(Serialization).unwrap_or_default(),
            told: moved.told.then_some(now),
            has_moved: false,
            last_progress: now,
            alarm: Alarm::default(),
        }
    }

    async fn run(mut self, mut stream: Stream) {
        loop {
            match poll_fn(|cx| self.poll(cx, &mut stream)).await {
                Ok(End::Superseded) => match Box::pin(self.hand_over(stream)).await {
                    Ok(Some(tail)) => stream = tail,
                    Ok(None) | Err(_) => return,
                },
                Ok(End::Close) => return stream.close(),
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => return,
                Err(error) => {
                    return tracing::debug!(peer = %self.client.origin.peer, %error, "Dubbo link ended");
                }
            }
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>, stream: &mut Stream) -> Poll<io::Result<End>> {
        let closure = self.client.watch(cx);
        if self.client.worker().is_superseded() && !self.has_moved {
            return Poll::Ready(Ok(End::Superseded));
        }
        let caller = self.caller.clone();
        let (now, written) = (Instant::now(), caller.outbox.written());
        caller.outbox.begin_poll();
        let read = self.read(cx, stream, now);
        self.tails
            .retain_mut(|tail| tail.poll(cx, &caller, now).is_pending());
        if self.has_moved {
            caller.returned.take().into_iter().for_each(tail::give_back);
        } else {
            self.notify(closure, now);
            if closure.is_some_and(|closure| closure.cut) {
                self.cut(cx, stream);
                return Poll::Ready(Ok(End::Close));
            }
        }
        let was_paused = self.is_paused();
        caller.outbox.listen(cx);
        let flushed = caller.outbox.poll_write(cx, stream)?.is_ready();
        caller.update_meter();
        read?;
        if caller.outbox.written() > written {
            self.last_progress = now;
        }
        if was_paused && !self.is_paused() {
            cx.waker().wake_by_ref();
        }
        self.poll_end(cx, flushed)
    }

    fn read(&mut self, cx: &mut Context<'_>, stream: &mut Stream, now: Instant) -> io::Result<()> {
        while !self.is_paused() {
            let mut requests = Requests {
                caller: &self.caller,
                tails: &self.tails,
                serialization: &mut self.serialization,
                now,
            };
            if self
                .inbox
                .poll_read(cx, stream, &mut requests)?
                .is_pending()
            {
                break;
            }
            self.last_progress = now;
            self.count_inbox(self.inbox.buffered());
        }
        Ok(())
    }

    /// A consumer that has too much under way slows only itself.
    fn is_paused(&self) -> bool {
        let limit = self
            .client
            .worker()
            .config()
            .limits
            .buffered_per_link
            .as_u64();
        self.caller.outbox.len() >= BACKLOG
            || self.caller.request_bytes.get() as u64 >= limit
                && !self.caller.pending.borrow().is_empty()
    }

    fn notify(&mut self, closure: Option<Closure>, now: Instant) {
        let event = match (closure, self.told) {
            (Some(_), None) => Event::ReadOnly,
            (None, Some(_)) => Event::Writeable,
            _ => return,
        };
        self.told = closure.map(|_| now);
        self.caller.listener.traffic.borrow_mut().notices += u64::from(event == Event::ReadOnly);
        self.caller
            .outbox
            .push_bytes(&event_frame(event, self.serialization, 0));
    }

    /// Fails every call that is still running, and writes what the stream will take at once.
    fn cut(&mut self, cx: &mut Context<'_>, stream: &mut Stream) {
        let own: Vec<_> = self
            .caller
            .pending
            .borrow()
            .iter()
            .map(|(_, header)| *header)
            .collect();
        let running: Vec<_> = own
            .into_iter()
            .chain(self.tails.drain(..).flat_map(Tail::into_due))
            .collect();
        for header in &running {
            self.caller.fail(*header, status::SERVER_ERROR, "this address was drained, and the call outlasted the drain's timeout; it may have run");
        }
        let is_stuck = self.caller.outbox.poll_write(cx, stream).is_pending();
        // A frame or a reply that is halfway across is lost too.
        let halfway = !self.inbox.is_between_frames() || running.is_empty() && is_stuck;
        self.client
            .link
            .gate()
            .count_ended(running.len() as u64 + u64::from(halfway));
    }

    /// Ends a link that has been quiet, or stuck, for long enough.
    fn poll_end(&mut self, cx: &mut Context<'_>, flushed: bool) -> Poll<io::Result<End>> {
        let caller = &self.caller;
        let at_rest = flushed
            && caller.pending.borrow().is_empty()
            && self.inbox.is_between_frames()
            && self.tails.iter().all(Tail::is_settled);
        if at_rest && self.has_moved {
            return if caller.own_lines.borrow().is_empty() {
                Poll::Ready(Ok(End::Close))
            } else {
                Poll::Pending
            };
        }
        if at_rest {
            // A call sent just before the notice was read gets `quiet` to arrive.
            let drained = self.told.map(|told| {
                told.max(caller.last_work.get()) + self.client.worker().config().drain.quiet
            });
            let unused = caller
                .listener
                .plan()
                .setup
                .config
                .idle_timeout
                .map(|limit| caller.last_work.get() + limit);
            let Some(due) = drained.into_iter().chain(unused).min() else {
                return Poll::Pending;
            };
            return self.alarm.poll(cx, due).map(|()| Ok(End::Close));
        }
        if caller.outbox.len() >= BACKLOG || !self.inbox.is_between_frames() && !self.is_paused() {
            let due = self.last_progress + caller.listener.plan().setup.config.head_timeout;
            return self.alarm.poll(cx, due).map(|()| {
                Err(io::Error::new(
                    ErrorKind::TimedOut,
                    "it is stuck in the middle of a frame",
                ))
            });
        }
        Poll::Pending
    }

    /// Gives the link to the current process. Returns the tail by which replies still due will follow.
    async fn hand_over(&mut self, stream: Stream) -> io::Result<Option<Stream>> {
        let worker = self.client.worker().clone();
        let owes =
            !self.caller.pending.borrow().is_empty() || !self.caller.own_lines.borrow().is_empty();
        let mut sockets = vec![stream.into_portable(&worker).await?];
        let mut tails = Vec::new();
        for tail in std::mem::take(&mut self.tails) {
            let (stream, state) = tail.into_parts();
            sockets.push(stream.into_portable(&worker).await?);
            tails.push(state);
        }
        let mut ours = None;
        if owes {
            let (near, far) = stream::pair().await?;
            sockets.push(far.into_portable(&worker).await?);
            tails.push(tail::State::owing(
                self.caller
                    .pending
                    .borrow()
                    .iter()
                    .map(|(_, header)| *header),
            ));
            ours = Some(near);
        }
        // No waiting since the list of what is owed: each reply is in `unwritten` or on that list.
        let moved = Moved {
            inbox: std::mem::take(&mut self.inbox),
            unwritten: self.caller.outbox.take(),
            serialization: Some(self.serialization.0),
            told: self.told.is_some(),
            tails,
        };
        self.count_inbox(0);
        self.has_moved = true;
        self.client.hand_over(Cargo::Dubbo(moved), sockets).await?;
        Ok(ours)
    }

    fn count_inbox(&mut self, buffered: usize) {
        self.caller
            .request_bytes
            .update(|bytes| bytes - self.counted + buffered);
        self.counted = buffered;
        self.caller.update_meter();
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.count_inbox(0);
        self.caller.leave();
    }
}

struct Requests<'a> {
    caller: &'a Rc<Caller>,
    tails: &'a [Tail],
    serialization: &'a mut Serialization,
    now: Instant,
}

impl Reader for Requests<'_> {
    fn admit(&mut self, header: Header, more: usize) -> bool {
        let limits = self.caller.listener.worker.config().limits;
        let is_call = header.is_request() && !header.is_event();
        // Status 100 tells the consumer that the call did not run.
        let (status, cause) = if u64::from(header.len) > limits.payload.as_u64() {
            (
                status::BAD_REQUEST,
                format!(
                    "the request of {} bytes is over the payload limit of {}",
                    header.len, limits.payload
                ),
            )
        } else if is_call && self.caller.pending.borrow().len() >= limits.calls_per_link as usize {
            (
                status::THREADPOOL_EXHAUSTED,
                format!(
                    "this link is at its limit of {} calls in flight",
                    limits.calls_per_link
                ),
            )
        } else if !self.caller.has_room(more) {
            (
                status::THREADPOOL_EXHAUSTED,
                format!(
                    "the gateway is at its limit of {} buffered",
                    limits.buffered
                ),
            )
        } else {
            return true;
        };
        if is_call {
            self.caller.fail(header, status, &cause);
        }
        false
    }

    fn frame(&mut self, header: Header, body: Body<'_>) {
        let caller = self.caller;
        match (header.is_request(), header.is_event()) {
            (true, false) => {
                *self.serialization = header.serialization();
                Call::start(caller, header, body.into_owned(), self.now);
            }
            (true, true) if header.is_two_way() => {
                *self.serialization = header.serialization();
                caller.outbox.push_bytes(&heartbeat_reply(&header, &body));
            }
            (_, true) => {}
            (false, false) => {
                if !caller
                    .own_lines
                    .borrow()
                    .iter()
                    .any(|line| line.answer_callback(header, &body))
                {
                    self.tails
                        .iter()
                        .for_each(|tail| tail.answer_callback(header, &body));
                }
            }
        }
    }
}
