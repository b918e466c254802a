//! What the calls on one client's link share.

use std::{
    cell::{Cell, OnceCell, RefCell},
    rc::{Rc, Weak},
    task::{Context, Waker},
    time::Instant,
};

use http::HeaderValue;
use slab::Slab;

use super::{back::Links, body::Budget, failure::Failure};
use crate::proxy::{alarm::Alarm, client::Client, meter::Meter, upstream::Upstream};

/// A client that has cancelled more calls than this gets links of its own. Servers close a link
/// that carries many resets, and that must not fail the calls of others.
const CANCELS_ON_SHARED_LINKS: u64 = 32;

pub(super) struct Caller {
    pub(super) client: Client,
    /// The client's IP address.
    pub(super) peer: HeaderValue,
    pub(super) budget: Budget,
    /// When the link opened, or its latest call ended.
    pub(super) last_work: Cell<Instant>,
    /// Calls that the client gave up before their end.
    pub(super) cancels: Cell<u64>,
    own_links: RefCell<Vec<(Weak<Upstream>, Rc<Links>)>>,
    relay_links: OnceCell<Rc<Links>>,
    watchers: RefCell<Slab<Watcher>>,
    /// No watcher is due before this.
    next_due: Cell<Option<Instant>>,
}

#[derive(Default)]
struct Watcher {
    waker: Option<Waker>,
    due: Option<Instant>,
    is_late: bool,
}

impl Caller {
    pub(super) fn new(client: Client) -> Rc<Self> {
        let limit = client.worker().config().limits.buffered_per_link.as_u64() as usize;
        let peer = HeaderValue::try_from(client.origin.peer.ip().to_string());
        Rc::new(Self {
            peer: peer.expect("an IP address is printable"),
            budget: Budget::new(Meter::new(client.worker()), limit),
            client,
            last_work: Cell::new(Instant::now()),
            cancels: Cell::new(0),
            own_links: RefCell::default(),
            relay_links: OnceCell::new(),
            watchers: RefCell::default(),
            next_due: Cell::new(None),
        })
    }

    pub(super) fn is_rowdy(&self) -> bool {
        self.cancels.get() > CANCELS_ON_SHARED_LINKS
    }

    /// Links to a backend that carry no other client's calls.
    pub(super) fn own_links(&self, upstream: &Rc<Upstream>) -> Rc<Links> {
        let mut all = self.own_links.borrow_mut();
        if let Some((_, links)) = all
            .iter()
            .find(|(to, _)| to.as_ptr() == Rc::as_ptr(upstream))
        {
            return links.clone();
        }
        all.retain(|(to, _)| to.strong_count() > 0);
        all.push_mut((Rc::downgrade(upstream), Rc::default()))
            .1
            .clone()
    }

    /// Links to the process that has replaced this one.
    pub(super) fn relay_links(&self) -> Rc<Links> {
        self.relay_links.get_or_init(Rc::default).clone()
    }

    /// Wakes the calls whose time is up, so that a link needs one timer and not one for each call.
    /// The link's task calls this after it has polled them.
    pub(super) fn keep_time(&self, cx: &mut Context<'_>, alarm: &mut Alarm) {
        while let Some(due) = self.next_due.get()
            && alarm.poll(cx, due).is_ready()
        {
            let now = Instant::now().max(due);
            let mut watchers = self.watchers.borrow_mut();
            for (_, watcher) in watchers.iter_mut() {
                if watcher.due.take_if(|due| *due <= now).is_some() {
                    watcher.is_late = true;
                    watcher.waker.iter().for_each(Waker::wake_by_ref);
                }
            }
            self.next_due
                .set(watchers.iter().filter_map(|(_, watcher)| watcher.due).min());
        }
    }

    pub(super) fn wake_calls(&self) {
        for (_, watcher) in self.watchers.borrow().iter() {
            watcher.waker.iter().for_each(Waker::wake_by_ref);
        }
    }
}

/// Tells one call that its time is up, or that its listener's is.
pub(super) struct Watch {
    pub(super) caller: Rc<Caller>,
    key: usize,
    /// The call's own, from `grpc-timeout`.
    pub(super) deadline: Option<Instant>,
}

impl Watch {
    pub(super) fn new(caller: &Rc<Caller>, deadline: Option<Instant>) -> Self {
        let key = caller.watchers.borrow_mut().insert(Watcher::default());
        let watch = Self {
            caller: caller.clone(),
            key,
            deadline,
        };
        watch.set_timeout(None);
        watch
    }

    /// Sets or lifts a limit besides the deadline.
    pub(super) fn set_timeout(&self, timeout: Option<Instant>) {
        let due = timeout.into_iter().chain(self.deadline).min();
        let watcher = &mut self.caller.watchers.borrow_mut()[self.key];
        (watcher.due, watcher.is_late) = (due, false);
        let next = &self.caller.next_due;
        next.set(next.get().into_iter().chain(due).min());
    }

    /// The task is woken when the answer changes.
    pub(super) fn check(&self, cx: &Context<'_>) -> Result<(), Failure> {
        if self.caller.client.link.gate().is_cut() {
            return Err(Failure::Cut);
        }
        let watcher = &mut self.caller.watchers.borrow_mut()[self.key];
        if watcher.is_late {
            let expired = self
                .deadline
                .is_some_and(|deadline| deadline <= Instant::now());
            return Err(if expired {
                Failure::Deadline
            } else {
                Failure::Timeout
            });
        }
        remember(&mut watcher.waker, cx);
        Ok(())
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.caller.watchers.borrow_mut().remove(self.key);
    }
}

pub(super) fn remember(waker: &mut Option<Waker>, cx: &Context<'_>) {
    match waker {
        Some(waker) => waker.clone_from(cx.waker()),
        None => *waker = Some(cx.waker().clone()),
    }
}
