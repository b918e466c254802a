//! Frames waiting for one link's next write.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    io::{self, IoSlice},
    mem,
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

use bytes::{Buf, Bytes};
use tokio::io::AsyncWrite;

use super::{codec::Header, inbox::Body};
use crate::proxy::stream::Stream;

/// A body this long is queued by reference rather than copied.
pub(super) const SHARED: usize = 8 << 10;
const FIRST_CAPACITY: usize = 4 << 10;
const BATCH: usize = 64 << 10;

/// Any task on the worker may push; the link's own task is woken once, and writes it all.
#[derive(Default)]
pub(super) struct Outbox {
    queue: RefCell<Queue>,
    /// Both count bytes since the link began.
    pushed: Cell<u64>,
    written: Cell<u64>,
    task: RefCell<Option<Waker>>,
    woken: Cell<bool>,
}

#[derive(Default)]
struct Queue {
    sealed: VecDeque<Bytes>,
    /// Small frames gather here, after everything that is sealed.
    open: Vec<u8>,
}

impl Outbox {
    /// Returns the stream position at which the frame ends.
    pub(super) fn push(&self, header: Header, body: Body<'_>) -> u64 {
        self.push_bytes(&header.to_bytes());
        match body {
            Body::Owned(bytes) if bytes.len() >= SHARED => self.push_shared(bytes),
            small => self.push_bytes(&small),
        }
        self.pushed.get()
    }

    pub(super) fn push_bytes(&self, bytes: &[u8]) {
        let mut queue = self.queue.borrow_mut();
        if queue.open.len() >= BATCH {
            queue.seal();
        }
        if queue.open.is_empty() {
            queue.open.reserve(FIRST_CAPACITY);
        }
        queue.open.extend_from_slice(bytes);
        self.count(bytes.len());
    }

    /// Writes what the stream will take. An outbox that is empty holds no memory.
    pub(super) fn poll_write(
        &self,
        cx: &mut Context<'_>,
        stream: &mut Stream,
    ) -> Poll<io::Result<()>> {
        let mut queue = self.queue.borrow_mut();
        while self.len() > 0 {
            let is_tls = matches!(stream, Stream::Tls(_));
            let stream = Pin::new(&mut *stream);
            let result =
                if queue.sealed.is_empty() {
                    ready!(stream.poll_write(cx, &queue.open))
                } else {
                    let parts = queue
                        .sealed
                        .iter()
                        .map(|bytes| &bytes[..])
                        .chain([&queue.open[..]]);
                    ready!(stream.poll_write_vectored(
                        cx,
                        &parts.take(64).map(IoSlice::new).collect::<Vec<_>>()
                    ))
                };
            // A TLS write can send some of its records before it fails, so any may have arrived.
            if result.is_err() && is_tls {
                self.written.set(self.pushed.get());
            }
            let written = result?;
            self.written.set(self.written.get() + written as u64);
            if self.len() == 0 {
                *queue = Queue::default()
            } else {
                queue.advance(written)
            }
        }
        Pin::new(stream).poll_flush(cx)
    }

    /// Takes back what has not been written.
    pub(super) fn take(&self) -> Bytes {
        let mut queue = self.queue.take();
        queue.seal();
        self.written.set(self.pushed.get());
        queue.sealed.make_contiguous().concat().into()
    }

    /// Drops what has not been written.
    pub(super) fn clear(&self) {
        self.queue.take();
        self.written.set(self.pushed.get());
    }

    pub(super) fn len(&self) -> usize {
        (self.pushed.get() - self.written.get()) as usize
    }

    pub(super) fn written(&self) -> u64 {
        self.written.get()
    }

    /// The link's task calls this before it reads, so that what it queues for itself does not wake it.
    pub(super) fn begin_poll(&self) {
        self.woken.set(true);
    }

    /// And this before it writes. Later pushes wake it.
    pub(super) fn listen(&self, cx: &Context<'_>) {
        self.task
            .borrow_mut()
            .get_or_insert_with(|| cx.waker().clone());
        self.woken.set(false);
    }

    pub(super) fn wake(&self) {
        if !self.woken.replace(true)
            && let Some(task) = &*self.task.borrow()
        {
            task.wake_by_ref();
        }
    }

    fn push_shared(&self, bytes: Bytes) {
        let mut queue = self.queue.borrow_mut();
        self.count(bytes.len());
        queue.seal();
        queue.sealed.push_back(bytes);
    }

    fn count(&self, bytes: usize) {
        self.pushed.set(self.pushed.get() + bytes as u64);
        self.wake();
    }
}

impl Queue {
    fn seal(&mut self) {
        if !self.open.is_empty() {
            self.sealed.push_back(mem::take(&mut self.open).into());
        }
    }

    fn advance(&mut self, mut written: usize) {
        while written > 0 {
            match self.sealed.front_mut() {
                None => self.seal(),
                Some(front) if written < front.len() => return front.advance(written),
                Some(front) => {
                    written -= front.len();
                    self.sealed.pop_front();
                }
            }
        }
    }
}
