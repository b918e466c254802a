//! What a consumer's calls share. It outlives the link, since a call counts until its reply.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Instant,
};

use slab::Slab;

use super::{
    call::Call,
    codec::{Header, error_reply, status},
    inbox::Body,
    line::Line,
    outbox::Outbox,
};
use crate::proxy::{client::Origin, listener::Listener, meter::Meter};

/// Failing a reply this short would save nothing.
const SHORT: usize = 1 << 10;

pub(super) struct Caller {
    pub(super) listener: Rc<Listener>,
    pub(super) origin: Origin,
    pub(super) outbox: Outbox,
    /// The header of every call that has not ended.
    pub(super) pending: RefCell<Slab<Header>>,
    /// The bodies of those calls, kept for a resend, and of the frame being read.
    pub(super) request_bytes: Cell<usize>,
    pub(super) last_work: Cell<Instant>,
    /// Links to providers that are this consumer's alone.
    pub(super) own_lines: RefCell<Vec<Rc<Line>>>,
    /// Calls that need a backend, now that only a newer process may pick one.
    pub(super) returned: RefCell<Vec<Call>>,
    gone: Cell<bool>,
    meter: Meter,
}

impl Caller {
    pub(super) fn new(listener: &Rc<Listener>, origin: Origin) -> Rc<Self> {
        Rc::new(Self {
            listener: listener.clone(),
            origin,
            outbox: Outbox::default(),
            pending: RefCell::default(),
            request_bytes: Cell::new(0),
            last_work: Cell::new(Instant::now()),
            own_lines: RefCell::default(),
            returned: RefCell::default(),
            gone: Cell::new(false),
            meter: Meter::new(&listener.worker),
        })
    }

    /// Queues a frame, if it fits.
    pub(super) fn try_send(&self, header: Header, body: Body<'_>) -> bool {
        let fits = self.fits(body.len());
        if fits && !self.gone.get() {
            self.outbox.push(header, body);
            self.update_meter();
        }
        fits
    }

    /// Whether a body may be queued, or the consumer is too far behind in its reading.
    pub(super) fn fits(&self, len: usize) -> bool {
        let limit = self
            .listener
            .worker
            .config()
            .limits
            .buffered_per_link
            .as_u64();
        // With nothing queued it is keeping up, so only the limit on all links applies.
        let keeps_up = self.outbox.len() == 0;
        keeps_up && len <= SHORT
            || (keeps_up || (self.outbox.len() + len) as u64 <= limit) && self.has_room(len)
    }

    /// Tells the consumer why the gateway failed its call.
    pub(super) fn fail(&self, call: Header, status: u8, cause: &str) {
        self.listener.traffic.borrow_mut().errors += 1;
        if call.is_two_way() && !self.gone.get() {
            self.outbox.push_bytes(&error_reply(
                call.id,
                call.serialization(),
                status,
                &format!("ebbgate: {cause}"),
            ));
        }
    }

    /// Passes on a reply, or a failure in its place if it cannot be queued.
    pub(super) fn reply(&self, call: Header, reply: Header, body: Body<'_>) {
        if !self.try_send(
            Header {
                id: call.id,
                ..reply
            },
            body,
        ) {
            self.fail(
                call,
                status::BAD_RESPONSE,
                "the call ran, but its reply is past the limit of bytes waiting for consumers to read",
            );
        }
    }

    pub(super) fn has_room(&self, bytes: usize) -> bool {
        self.meter.has_room(bytes)
    }

    pub(super) fn update_meter(&self) {
        self.meter.set(self.request_bytes.get() + self.outbox.len());
    }

    pub(super) fn is_gone(&self) -> bool {
        self.gone.get()
    }

    pub(super) fn leave(&self) {
        self.gone.set(true);
        self.outbox.clear();
        self.returned.take();
        self.update_meter();
        self.own_lines
            .borrow()
            .iter()
            .for_each(|line| line.outbox.wake());
    }
}
