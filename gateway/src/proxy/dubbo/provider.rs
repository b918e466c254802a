//! The task that drives one link to a provider.

use std::{
    future::poll_fn,
    io::{self, ErrorKind},
    rc::Rc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use super::{
    codec::{Event, Header, Serialization, event_frame, heartbeat_reply, status},
    inbox::{Body, Inbox, Reader},
    line::{Line, Sent},
};
use crate::{
    drain::{Lease, Link},
    pool::Fate,
    proxy::{alarm::Alarm, dial::Greeting, stream::Stream},
};

/// How long a provider may ignore heartbeats: Dubbo's own limit, which outlasts any healthy pause.
const SILENCE: Duration = Duration::from_secs(180);
/// The longest between looks for expired calls.
const SWEEP: Duration = Duration::from_secs(1);

pub(super) async fn drive(line: Rc<Line>, link: Link, serialization: Serialization) {
    let address = line.upstream.address;
    let greeting = Greeting {
        origin: line.owner.as_ref().map(|owner| owner.origin),
        alpn: None,
    };
    let connected = tokio::select! {
        connected = line.upstream.connect(greeting) => connected,
        () = link.cut() => Err(ErrorKind::TimedOut.into()),
    };
    let (unsent, ended) = match connected {
        Ok(stream) => (
            Fate::Unsent,
            Provider::new(&line, stream, serialization).run(&link).await,
        ),
        Err(error) => (Fate::Unreachable, Err(error)),
    };
    line.withdraw();
    line.callbacks.take();
    let Err(error) = ended else { return };
    let cause = match error.kind() {
        _ if link.gate().is_cut() => format!(
            "backend {address} was drained, and the call outlasted the drain's timeout; it may have run"
        ),
        _ if unsent == Fate::Unreachable => format!("cannot connect to backend {address}: {error}"),
        ErrorKind::UnexpectedEof => {
            format!("backend {address} closed the link; the call may have run")
        }
        _ => format!("the link to backend {address} failed ({error}); the call may have run"),
    };
    let mut left: Vec<_> = line
        .awaited
        .take()
        .into_iter()
        .map(|(_, sent)| sent)
        .chain(line.one_way.take())
        .collect();
    left.sort_by_key(|sent| sent.end);
    for Sent {
        call, end, lease, ..
    } in left
    {
        call.recover(
            address,
            if end > line.outbox.written() {
                unsent
            } else {
                Fate::MayHaveRun
            },
            &cause,
        );
        drop(lease);
    }
}

struct Provider<'a> {
    line: &'a Line,
    stream: Stream,
    inbox: Inbox,
    /// That of the first call, which the provider must understand.
    serialization: Serialization,
    /// Stands for the one-way calls written lately, whose end cannot be seen.
    afterglow: Option<(Lease, Instant)>,
    last_heard: Instant,
    last_told: Instant,
    last_heartbeat: Instant,
    next_upkeep: Instant,
    alarm: Alarm,
}

impl<'a> Provider<'a> {
    fn new(line: &'a Line, stream: Stream, serialization: Serialization) -> Self {
        let now = Instant::now();
        Self {
            line,
            stream,
            inbox: Inbox::default(),
            serialization,
            afterglow: None,
            last_heard: now,
            last_told: now,
            last_heartbeat: now,
            next_upkeep: now,
            alarm: Alarm::default(),
        }
    }

    /// `Ok` if the link was closed with nothing on it.
    async fn run(mut self, link: &Link) -> io::Result<()> {
        let ended = poll_fn(|cx| self.poll(cx, link)).await;
        match ended {
            Ok(()) => self.stream.close_now(),
            // A reset discards what the kernel has yet to send, which may be about to be resent.
            Err(_) => self.stream.reset(),
        }
        ended
    }

    fn poll(&mut self, cx: &mut Context<'_>, link: &Link) -> Poll<io::Result<()>> {
        let (line, now) = (self.line, Instant::now());
        line.outbox.begin_poll();
        // Reading comes first: it finds a closed link while the new calls are still unsent.
        while self
            .inbox
            .poll_read(cx, &mut self.stream, &mut Replies { line, now })?
            .is_ready()
        {
            self.last_heard = now;
        }
        let cut = link.poll_cut(cx).is_ready();
        while self
            .alarm
            .poll(
                cx,
                self.afterglow
                    .as_ref()
                    .map_or(self.next_upkeep, |(_, until)| self.next_upkeep.min(*until)),
            )
            .is_ready()
        {
            self.upkeep(Instant::now())?;
        }
        line.outbox.listen(cx);
        if line.outbox.len() > 0 {
            self.last_told = now;
        }
        let flushed = !cut && line.outbox.poll_write(cx, &mut self.stream)?.is_ready();
        self.release_one_way(cx, now);
        if line.is_idle() && self.afterglow.is_none() && (flushed || cut) && self.is_unwanted() {
            Poll::Ready(Ok(()))
        } else if cut {
            Poll::Ready(Err(ErrorKind::TimedOut.into()))
        } else {
            Poll::Pending
        }
    }

    fn is_unwanted(&self) -> bool {
        let Line {
            upstream,
            owner,
            subscribed,
            ..
        } = self.line;
        // Only a drain ends a subscription; an upgrade or a reload lets it live.
        let closing = if subscribed.get() {
            !upstream.gate.is_open()
        } else {
            upstream.is_closing()
        };
        closing || owner.as_ref().is_some_and(|owner| owner.is_gone())
    }

    fn release_one_way(&mut self, cx: &Context<'_>, now: Instant) {
        let Line {
            one_way,
            outbox,
            upstream,
            ..
        } = self.line;
        let written = || {
            one_way
                .borrow_mut()
                .pop_front_if(|sent| sent.end <= outbox.written())
        };
        while let Some(Sent { call, lease, .. }) = written() {
            call.end(Some(upstream.address), status::OK, now);
            if self
                .afterglow
                .replace((lease, now + upstream.worker.config().drain.quiet))
                .is_none()
            {
                // The alarm has yet to learn of it.
                cx.waker().wake_by_ref();
            }
        }
    }

    /// Sends heartbeats, and expires what has waited too long.
    fn upkeep(&mut self, now: Instant) -> io::Result<()> {
        let line = self.line;
        let pool = line.upstream.pool();
        let (heartbeat, patience) = (pool.config.heartbeat, pool.config.response_timeout);
        self.afterglow.take_if(|(_, until)| *until <= now);
        self.next_upkeep = now + SWEEP.min(heartbeat / 2).min(patience / 4);
        if now - self.last_heard > SILENCE.max(heartbeat * 3) {
            return Err(io::Error::new(
                ErrorKind::TimedOut,
                "it answers no heartbeat",
            ));
        }
        // Calls alone may bring no word back: they can be one-way, or slow.
        let silent_since = self.last_heard.min(self.last_told);
        if now - silent_since.max(self.last_heartbeat) >= heartbeat {
            self.last_heartbeat = now;
            line.outbox
                .push_bytes(&event_frame(Event::Heartbeat, self.serialization, 0));
        }
        line.callbacks.borrow_mut().retain(|_, callback| {
            now - callback.since < patience
                && line.owner.as_ref().is_some_and(|owner| !owner.is_gone())
        });
        let expired: Vec<_> = line
            .awaited
            .borrow()
            .iter()
            .filter(|(_, sent)| now - sent.call.attempted >= patience)
            .map(|(key, sent)| (key, sent.end))
            .collect();
        // A call that is given up must not reach the provider later, so its link goes with it.
        if expired.iter().any(|(_, end)| *end > line.outbox.written()) {
            return Err(io::Error::new(
                ErrorKind::TimedOut,
                "it has stopped reading",
            ));
        }
        for (key, _) in expired {
            let sent = line.awaited.borrow_mut().remove(key);
            let address = line.upstream.address;
            let cause = format!(
                "backend {address} has not answered in {}; the call may have run",
                humantime::format_duration(patience)
            );
            sent.call
                .fail(Some(address), status::SERVER_TIMEOUT, &cause);
        }
        Ok(())
    }
}

struct Replies<'a> {
    line: &'a Line,
    now: Instant,
}

impl Reader for Replies<'_> {
    fn admit(&mut self, header: Header, _: usize) -> bool {
        let upstream = &self.line.upstream;
        let limit = upstream.worker.config().limits.payload;
        let fits = u64::from(header.len) <= limit.as_u64();
        if !fits
            && !header.is_request()
            && let Some(sent) = self.line.take(header.id)
        {
            let cause = format!(
                "the call ran, but its reply of {} bytes is over the payload limit of {limit}",
                header.len
            );
            sent.call
                .fail(Some(upstream.address), status::BAD_RESPONSE, &cause);
        }
        fits
    }

    fn frame(&mut self, header: Header, body: Body<'_>) {
        let Self { line, now } = *self;
        let upstream = &line.upstream;
        match (header.is_request(), header.is_event()) {
            (false, false) => {
                if let Some(sent) = line.take(header.id) {
                    sent.call.answer(upstream.address, header, body, now);
                }
            }
            (false, true) => {}
            (true, true) if Event::parse(&header, &body) == Event::ReadOnly => {
                upstream.hear_read_only()
            }
            (true, true) if header.is_two_way() => line.answer(&heartbeat_reply(&header, &body)),
            (true, true) => {}
            (true, false) => line.call_back(header, body, now),
        }
    }
}
