//! The calls under way on one link to a provider.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    rc::Rc,
    time::Instant,
};

use rustc_hash::FxHashMap;
use slab::Slab;
use tokio::task::spawn_local;

use super::{
    call::Call,
    caller::Caller,
    codec::{Header, error_reply, has_callback, status},
    inbox::Body,
    outbox::{Outbox, SHARED},
    provider,
};
use crate::{
    drain::{Lease, Work},
    proxy::upstream::Upstream,
};

/// A provider that has this much to read gets no answers from the gateway itself.
const BACKLOG: usize = 64 << 10;

/// The link that a worker's consumers share to one provider.
#[derive(Default)]
pub(in crate::proxy) struct Links(RefCell<Option<Rc<Line>>>);

pub(super) struct Line {
    pub(super) upstream: Rc<Upstream>,
    /// Set on a link for one consumer alone, which callbacks and the PROXY header need.
    pub(super) owner: Option<Rc<Caller>>,
    pub(super) outbox: Outbox,
    /// Two-way calls. The low half of the id that the provider sees is the key here.
    pub(super) awaited: RefCell<Slab<Sent>>,
    /// One-way calls, until they are written.
    pub(super) one_way: RefCell<VecDeque<Sent>>,
    /// The provider's calls to the owner, by the id that the owner sees.
    pub(super) callbacks: RefCell<FxHashMap<u64, Callback>>,
    /// The provider holds a callback that works only over this link.
    pub(super) subscribed: Cell<bool>,
    serial: Cell<u32>,
}

pub(super) struct Sent {
    pub(super) call: Call,
    pub(super) lease: Lease,
    id: u64,
    /// The stream position at which its frame ends. Short of that, it cannot have run.
    pub(super) end: u64,
}

pub(super) struct Callback {
    id: u64,
    pub(super) since: Instant,
    _lease: Lease,
}

impl Line {
    /// Queues a call on the right link to its backend, opening one if need be.
    pub(super) fn send(upstream: &Rc<Upstream>, call: Call, lease: Lease) {
        let subscribes = has_callback(&call.body);
        if subscribes || upstream.sends_proxy_header() {
            let caller = call.caller.clone();
            let existing = caller
                .own_lines
                .borrow()
                .iter()
                .find(|line| Rc::ptr_eq(&line.upstream, upstream))
                .cloned();
            let line = existing.unwrap_or_else(|| {
                caller
                    .own_lines
                    .borrow_mut()
                    .push_mut(Self::open(upstream, Some(caller.clone()), &call))
                    .clone()
            });
            line.subscribed.update(|already| already || subscribes);
            line.push(call, lease);
        } else {
            let mut shared = upstream.dubbo.0.borrow_mut();
            shared
                .get_or_insert_with(|| Self::open(upstream, None, &call))
                .push(call, lease);
        }
    }

    /// The call that a reply answers, unless it has expired or was never made.
    pub(super) fn take(&self, reply_id: u64) -> Option<Sent> {
        let mut awaited = self.awaited.borrow_mut();
        let key = reply_id as u32 as usize;
        awaited
            .get(key)
            .is_some_and(|sent| sent.id == reply_id)
            .then(|| awaited.remove(key))
    }

    pub(super) fn is_idle(&self) -> bool {
        self.awaited.borrow().is_empty()
            && self.one_way.borrow().is_empty()
            && self.callbacks.borrow().is_empty()
    }

    /// Queues the gateway's own answer to a provider's request.
    pub(super) fn answer(&self, frame: &[u8]) {
        if self.outbox.len() < BACKLOG {
            self.outbox.push_bytes(frame);
        }
    }

    /// Passes a provider's call to the one consumer that it can be meant for.
    pub(super) fn call_back(&self, header: Header, body: Body<'_>, now: Instant) {
        let gate = &self.upstream.gate;
        let most = self.upstream.worker.config().limits.calls_per_link as usize;
        // A draining provider may call back only while it is serving a call.
        let allowed = (gate.is_open() || !self.awaited.borrow().is_empty())
            && self.callbacks.borrow().len() < most;
        // Random, since older processes number their callbacks to the same consumer too.
        let id = fastrand::u64(..1 << 63);
        match self.owner.as_ref().filter(|owner| {
            allowed && !owner.is_gone() && owner.try_send(Header { id, ..header }, body)
        }) {
            _ if !header.is_two_way() => {}
            Some(owner) => {
                let lease = gate.adopt(Work {
                    kind: "Dubbo callback",
                    detail: None,
                    peer: owner.origin.peer,
                    since: now,
                });
                self.callbacks.borrow_mut().insert(
                    id,
                    Callback {
                        id: header.id,
                        since: now,
                        _lease: lease,
                    },
                );
            }
            None => {
                let cause = "ebbgate: no consumer can take this callback";
                self.answer(&error_reply(
                    header.id,
                    header.serialization(),
                    status::SERVER_ERROR,
                    cause,
                ));
            }
        }
    }

    /// Passes on the owner's reply to a callback, if the callback came over this link.
    /// It is dropped if the provider is too far behind in its reading.
    pub(super) fn answer_callback(&self, header: Header, body: &[u8]) -> bool {
        let Some(Callback { id, .. }) = self.callbacks.borrow_mut().remove(&header.id) else {
            return false;
        };
        let limit = self.upstream.worker.config().limits.buffered_per_link;
        if (self.outbox.len() as u64) < limit.as_u64() {
            self.outbox
                .push(Header { id, ..header }, Body::Borrowed(body));
        } else {
            // The link may be waiting for this callback's end to close.
            self.outbox.wake();
        }
        true
    }

    /// Makes later calls open another link.
    pub(super) fn withdraw(self: &Rc<Self>) {
        match &self.owner {
            Some(owner) => {
                owner
                    .own_lines
                    .borrow_mut()
                    .retain(|line| !Rc::ptr_eq(line, self));
                owner.outbox.wake();
            }
            None => drop(self.upstream.dubbo.0.take()),
        }
    }

    fn open(upstream: &Rc<Upstream>, owner: Option<Rc<Caller>>, first: &Call) -> Rc<Self> {
        let line = Rc::new(Self {
            upstream: upstream.clone(),
            owner,
            outbox: Outbox::default(),
            awaited: RefCell::default(),
            one_way: RefCell::default(),
            callbacks: RefCell::default(),
            subscribed: Cell::new(false),
            serial: Cell::new(0),
        });
        spawn_local(provider::drive(
            line.clone(),
            upstream.gate.link(),
            first.header.serialization(),
        ));
        line
    }

    fn push(&self, call: Call, lease: Lease) {
        // The serial number keeps a late reply from matching the next call to use its key.
        self.serial.update(|serial| (serial + 1) & (u32::MAX >> 1));
        let mut awaited = self.awaited.borrow_mut();
        let id = u64::from(self.serial.get()) << 32 | awaited.vacant_key() as u64;
        let body = if call.body.len() < SHARED {
            Body::Borrowed(&call.body)
        } else {
            Body::Owned(call.body.clone())
        };
        let end = self.outbox.push(Header { id, ..call.header }, body);
        let sent = Sent {
            call,
            lease,
            id,
            end,
        };
        if sent.call.header.is_two_way() {
            awaited.insert(sent);
        } else {
            self.one_way.borrow_mut().push_back(sent);
        }
    }
}
