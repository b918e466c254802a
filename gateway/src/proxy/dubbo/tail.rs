//! After an upgrade: the line from the process that had a consumer's link to the one that has it now.
//!
//! It carries plain Dubbo frames: replies that were still due, callbacks and their answers, and
//! calls that turned out to need another backend.

use std::{
    collections::BTreeMap,
    rc::Rc,
    task::{Context, Poll},
    time::Instant,
};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    call::Call,
    caller::Caller,
    codec::{Header, status},
    inbox::{Body, Inbox, Reader},
    outbox::Outbox,
};
use crate::proxy::stream::Stream;

/// Marks a call that is given back, in the status byte that requests leave unused.
const RETURNED: u8 = 0xff;
/// Answers to callbacks are dropped once this much is waiting.
const BACKLOG: usize = 16 << 20;

/// A consumer's link between two processes.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Moved {
    pub(super) inbox: Inbox,
    pub(super) unwritten: Bytes,
    pub(super) serialization: Option<u8>,
    /// It has been sent READONLY.
    pub(super) told: bool,
    /// One for each socket after the consumer's own.
    pub(super) tails: Vec<State>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct State {
    inbox: Inbox,
    unwritten: Bytes,
    /// The flags of each call that the older process will answer, by id.
    due: BTreeMap<u64, u8>,
}

impl State {
    pub(super) fn owing(calls: impl Iterator<Item = Header>) -> Self {
        Self {
            due: calls
                .filter(|call| call.is_two_way())
                .map(|call| (call.id, call.flags))
                .collect(),
            ..Self::default()
        }
    }
}

/// The newer process's end.
pub(super) struct Tail {
    stream: Stream,
    inbox: Inbox,
    outbox: Outbox,
    due: BTreeMap<u64, u8>,
}

impl Tail {
    pub(super) fn new(stream: Stream, state: State) -> Self {
        let outbox = Outbox::default();
        outbox.push_bytes(&state.unwritten);
        Self {
            stream,
            inbox: state.inbox,
            outbox,
            due: state.due,
        }
    }

    /// Ready when the older process has closed it. Calls that it left unanswered are failed.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        caller: &Rc<Caller>,
        now: Instant,
    ) -> Poll<()> {
        // Reading goes on after a failed write: replies may be waiting.
        _ = self.outbox.poll_write(cx, &mut self.stream);
        let mut owed = Owed {
            caller,
            due: &mut self.due,
            now,
        };
        while std::task::ready!(self.inbox.poll_read(cx, &mut self.stream, &mut owed)).is_ok() {}
        for call in headers(std::mem::take(&mut self.due)) {
            caller.fail(
                call,
                status::SERVER_ERROR,
                "the gateway process that was serving this call has died; the call may have run",
            );
        }
        Poll::Ready(())
    }

    pub(super) fn answer_callback(&self, header: Header, body: &[u8]) {
        if self.outbox.len() < BACKLOG {
            self.outbox.push(header, Body::Borrowed(body));
        }
    }

    pub(super) fn is_settled(&self) -> bool {
        self.due.is_empty()
    }

    pub(super) fn into_due(self) -> impl Iterator<Item = Header> {
        headers(self.due)
    }

    pub(super) fn into_parts(self) -> (Stream, State) {
        (
            self.stream,
            State {
                inbox: self.inbox,
                unwritten: self.outbox.take(),
                due: self.due,
            },
        )
    }
}

/// In the older process, passes on a call for which it may no longer pick a backend.
pub(super) fn give_back(call: Call) {
    call.caller.outbox.push(
        Header {
            status: RETURNED,
            ..call.header
        },
        Body::Owned(call.body.clone()),
    );
}

fn headers(due: BTreeMap<u64, u8>) -> impl Iterator<Item = Header> {
    due.into_iter().map(|(id, flags)| Header {
        flags,
        status: 0,
        id,
        len: 0,
    })
}

struct Owed<'a> {
    caller: &'a Rc<Caller>,
    due: &'a mut BTreeMap<u64, u8>,
    now: Instant,
}

impl Reader for Owed<'_> {
    /// The older process has applied the limits.
    fn admit(&mut self, _: Header, _: usize) -> bool {
        true
    }

    fn frame(&mut self, header: Header, body: Body<'_>) {
        self.caller.last_work.set(self.now);
        if !header.is_request() {
            let flags = self.due.remove(&header.id).unwrap_or(header.flags);
            self.caller.reply(Header { flags, ..header }, header, body);
        } else if header.status == RETURNED {
            self.due.remove(&header.id);
            Call::start(
                self.caller,
                Header {
                    status: 0,
                    ..header
                },
                body.into_owned(),
                self.now,
            );
        } else {
            self.caller.try_send(
                Header {
                    status: 0,
                    ..header
                },
                body,
            );
        }
    }
}
