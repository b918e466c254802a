//! One worker's count of its work for one subject.

use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    net::SocketAddr,
    ops::Deref,
    rc::Rc,
    task::{Context, Poll, Waker},
    time::Instant,
};

use slab::Slab;

use super::{Blocker, Closure, Report, Standing, Subject, Tally};

/// Hands out leases while its subject is open, and reports when the last hold is gone.
///
/// Holds count themselves out when dropped, so a cancelled task cannot leak one.
pub struct Gate {
    subject: Subject,
    closure: Cell<Option<Closure>>,
    slots: RefCell<Slab<Slot>>,
    leases: Cell<usize>,
    tally: Cell<Tally>,
    report: Box<dyn Fn(Report)>,
}

impl Gate {
    pub fn new(subject: Subject, report: impl Fn(Report) + 'static) -> Rc<Self> {
        Rc::new(Self {
            subject,
            closure: Cell::new(None),
            slots: RefCell::default(),
            leases: Cell::new(0),
            tally: Cell::default(),
            report: Box::new(report),
        })
    }

    /// Takes a lease for one unit of work, unless the subject is closed.
    pub fn lease(self: &Rc<Self>, work: Work) -> Option<Lease> {
        self.is_open().then(|| self.adopt(work))
    }

    /// Takes a lease for work that is already under way, even if the subject is closed.
    pub fn adopt(self: &Rc<Self>, work: Work) -> Lease {
        self.leases.set(self.leases.get() + 1);
        Lease(self.hold(Some(work)))
    }

    /// Counts a connection. The subject is not clear until it has closed.
    pub fn link(self: &Rc<Self>) -> Link {
        Link {
            hold: self.hold(None),
            idle: Cell::new(true),
        }
    }

    /// Holds the subject's drain without counting as anything.
    pub fn hold_open(self: &Rc<Self>) -> Hold {
        self.hold(None)
    }

    pub fn handle_closure(&self, closure: Option<Closure>) {
        let previous = self.closure.replace(closure);
        if previous == closure {
            return;
        }
        if previous.map(|closure| closure.round) != closure.map(|closure| closure.round) {
            self.tally.take();
            if self.slots.borrow().is_empty() {
                self.send(Standing::Clear);
            }
        }
        self.wake();
    }

    /// Makes every holder look again.
    pub fn wake(&self) {
        for (_, slot) in self.slots.borrow_mut().iter_mut() {
            if let Some(waker) = slot.waker.take() {
                waker.wake();
            }
        }
    }

    pub fn closure(&self) -> Option<Closure> {
        self.closure.get()
    }

    pub fn is_open(&self) -> bool {
        self.closure.get().is_none()
    }

    pub fn is_cut(&self) -> bool {
        self.closure.get().is_some_and(|closure| closure.cut)
    }

    /// Counts work that has just ended: as cut if the deadline has passed, as finished otherwise.
    pub fn count_ended(&self, units: u64) {
        self.count(|tally| {
            if self.is_cut() {
                tally.cut += units
            } else {
                tally.finished += units
            }
        });
    }

    pub fn leases(&self) -> usize {
        self.leases.get()
    }

    /// The holds that are not leases.
    pub fn links(&self) -> usize {
        self.slots.borrow().len() - self.leases.get()
    }

    /// The work that a drain is waiting for.
    pub fn blockers(&self, now: Instant) -> Vec<Blocker> {
        if self.is_open() {
            return Vec::new();
        }
        let slots = self.slots.borrow();
        let running = slots.iter().filter_map(|(_, slot)| slot.work.as_ref());
        running
            .take(Blocker::MOST)
            .map(|work| work.blocker(now))
            .collect()
    }

    fn hold(self: &Rc<Self>, work: Option<Work>) -> Hold {
        let key = self.slots.borrow_mut().insert(Slot { work, waker: None });
        if self.slots.borrow().len() == 1 {
            // Takes back a report of `Clear`, if the subject is closed.
            self.send(Standing::Busy);
        }
        Hold {
            gate: self.clone(),
            key,
        }
    }

    fn count(&self, change: impl FnOnce(&mut Tally)) {
        if !self.is_open() {
            let mut tally = self.tally.get();
            change(&mut tally);
            self.tally.set(tally);
        }
    }

    fn send(&self, standing: Standing) {
        if let Some(Closure { round, .. }) = self.closure.get() {
            (self.report)(Report {
                subject: self.subject.clone(),
                round,
                standing,
                tally: self.tally.get(),
            });
        }
    }
}

struct Slot {
    work: Option<Work>,
    waker: Option<Waker>,
}

/// What a lease is for, so that a waiting drain can name it.
#[derive(Clone, Debug)]
pub struct Work {
    /// Such as "Dubbo call".
    pub kind: &'static str,
    /// Such as a request's path, without its query.
    pub detail: Option<Rc<str>>,
    pub peer: SocketAddr,
    pub since: Instant,
}

impl Work {
    fn blocker(&self, now: Instant) -> Blocker {
        let what = match &self.detail {
            Some(detail) => format!("{} {detail}", self.kind),
            None => self.kind.to_owned(),
        };
        let age_ms = Some((now - self.since).as_millis() as u64);
        Blocker {
            peer: Some(self.peer),
            age_ms,
            ..Blocker::new("proxy", what)
        }
    }
}

/// Keeps a drain waiting, and hears of its progress. It wakes the one task that last watched it.
#[must_use]
pub struct Hold {
    gate: Rc<Gate>,
    key: usize,
}

impl Hold {
    pub fn gate(&self) -> &Rc<Gate> {
        &self.gate
    }

    /// The subject's closure now. The task is woken when that changes.
    pub fn watch(&self, cx: &Context<'_>) -> Option<Closure> {
        match &mut self.gate.slots.borrow_mut()[self.key].waker {
            Some(waker) => waker.clone_from(cx.waker()),
            empty => *empty = Some(cx.waker().clone()),
        }
        self.gate.closure()
    }

    /// Ready once the deadline has passed.
    pub fn poll_cut(&self, cx: &Context<'_>) -> Poll<()> {
        if self.watch(cx).is_some_and(|closure| closure.cut) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    pub async fn cut(&self) {
        poll_fn(|cx| self.poll_cut(cx)).await;
    }

    /// Waits until the subject is closed.
    pub async fn closing(&self) -> Closure {
        poll_fn(|cx| self.watch(cx).map_or(Poll::Pending, Poll::Ready)).await
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.gate.slots.borrow_mut().remove(self.key);
        if self.gate.slots.borrow().is_empty() {
            self.gate.send(Standing::Clear);
        }
    }
}

/// One unit of work: a TCP link, a request, a stream or a call, from before its connect until
/// the backend's whole answer has been read or a cancellation has been passed on.
#[must_use]
pub struct Lease(Hold);

impl Lease {
    /// Ends the lease of a TCP link that was closed for being idle.
    pub fn close_idle(self) {
        self.gate.slots.borrow_mut()[self.key].work = None;
    }
}

impl Deref for Lease {
    type Target = Hold;

    fn deref(&self) -> &Hold {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let gate = &self.gate;
        gate.leases.set(gate.leases.get() - 1);
        match gate.slots.borrow()[self.key].work {
            Some(_) => gate.count_ended(1),
            None => gate.count(|tally| tally.idle_closed += 1),
        }
    }
}

/// One connection that carries work. Drop it after its socket.
#[must_use]
pub struct Link {
    hold: Hold,
    idle: Cell<bool>,
}

impl Link {
    /// Says that it ends as one unit of work, finished or cut, and not as an idle link.
    pub fn count_as_work(&self) {
        self.idle.set(false);
    }
}

impl Deref for Link {
    type Target = Hold;

    fn deref(&self) -> &Hold {
        &self.hold
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        match self.idle.get() {
            true => self.gate.count(|tally| tally.idle_closed += 1),
            false => self.gate.count_ended(1),
        }
    }
}
