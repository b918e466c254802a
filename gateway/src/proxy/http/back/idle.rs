//! HTTP/1.1 links to a backend, between exchanges.

use std::{
    cell::RefCell,
    future::poll_fn,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use tokio::{
    io::{AsyncRead, Interest, ReadBuf},
    task::{coop::unconstrained, spawn_local},
};

use crate::{
    drain::Hold,
    proxy::{alarm::Alarm, http::caller::remember, stream::Stream, upstream::Upstream},
};

/// A request that cannot be resent takes no link that has been idle for longer. Servers close idle
/// links after as little as two seconds, and a request that crossed such a close would be lost.
const FRESH: Duration = Duration::from_secs(1);

pub(in crate::proxy::http) struct Link {
    pub(super) stream: Stream,
    hold: Option<Hold>,
    /// `None` until its first exchange has ended.
    idle_since: Option<Instant>,
}

impl Link {
    pub(super) fn new(stream: Stream, hold: Option<Hold>) -> Self {
        Self {
            stream,
            hold,
            idle_since: None,
        }
    }

    pub(super) fn is_reused(&self) -> bool {
        self.idle_since.is_some()
    }

    pub(super) fn close(self) {
        self.stream.close_now();
    }

    /// Whether the backend has neither closed it nor spoken out of turn. The task is woken if it does, and by a drain.
    fn watch(&mut self, cx: &mut Context<'_>) -> bool {
        self.hold.iter().for_each(|hold| _ = hold.watch(cx));
        Pin::new(&mut self.stream)
            .poll_read(cx, &mut ReadBuf::new(&mut [0]))
            .is_pending()
    }
}

/// The most recently used link is last. A keeper task runs while there are any.
#[derive(Default)]
pub(super) struct Idle(RefCell<State>);

#[derive(Default)]
struct State {
    links: Vec<Link>,
    is_kept: bool,
    /// `None` before the keeper's first poll.
    keeper: Option<Waker>,
}

impl Idle {
    pub(super) fn take(&self, may_resend: bool, now: Instant) -> Option<Link> {
        let links = &mut self.0.borrow_mut().links;
        loop {
            let link = links.pop()?;
            if !may_resend && link.idle_since.is_some_and(|since| now - since > FRESH) {
                link.close();
                return None;
            }
            // The keeper may not have run since it became readable. This makes no system call.
            if link
                .stream
                .socket()
                .try_io(Interest::READABLE, || Ok(()))
                .is_err()
            {
                return Some(link);
            }
        }
    }

    pub(super) fn put(self: &Rc<Self>, mut link: Link, upstream: &Rc<Upstream>) {
        let state = &mut *self.0.borrow_mut();
        let is_fit = |keeper| link.watch(&mut Context::from_waker(keeper));
        if upstream.is_closing() || !state.keeper.as_ref().is_none_or(is_fit) {
            return link.close();
        }
        link.idle_since = Some(Instant::now());
        state.links.push(link);
        if !std::mem::replace(&mut state.is_kept, true) {
            let (idle, upstream, mut alarm) = (self.clone(), upstream.clone(), Alarm::default());
            // Out of budget, a read would be pending on a link that has closed.
            spawn_local(unconstrained(poll_fn(move |cx| {
                idle.keep(cx, &upstream, &mut alarm)
            })));
        }
    }

    pub(super) fn close(&self) {
        let state = &mut *self.0.borrow_mut();
        state.links.drain(..).for_each(Link::close);
        state.keeper.iter().for_each(Waker::wake_by_ref);
    }

    fn keep(&self, cx: &mut Context<'_>, upstream: &Upstream, alarm: &mut Alarm) -> Poll<()> {
        let state = &mut *self.0.borrow_mut();
        let timeout = upstream.pool().config.idle_timeout;
        loop {
            let now = Instant::now();
            let is_done = |link: &mut Link| {
                upstream.is_closing()
                    || link.idle_since.is_some_and(|since| now - since >= timeout)
                    || !link.watch(cx)
            };
            for link in state.links.extract_if(.., is_done) {
                // A drain tallies this one as an idle link that it closed.
                let _tallied = upstream.gate.link();
                link.close();
            }
            let Some(oldest) = state.links.first().and_then(|link| link.idle_since) else {
                *state = State::default();
                return Poll::Ready(());
            };
            if alarm.poll(cx, oldest + timeout).is_pending() {
                remember(&mut state.keeper, cx);
                return Poll::Pending;
            }
        }
    }
}
