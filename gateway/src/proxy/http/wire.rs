//! A stream on loan to hyper or h2, so that its owner decides when it is flushed and how it ends.

use std::{
    cell::{Cell, RefCell},
    io::{self, IoSlice},
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, Bytes, BytesMut};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::proxy::stream::{SCRATCH, Stream};

/// Writes are gathered up to this size. Left to itself, h2 makes a system call for each DATA frame.
const BATCH: usize = 72 << 10;

/// The kernel ends a link whose peer has taken no byte for this long.
const LONGEST_STALL: Duration = Duration::from_mins(15);

thread_local! {
    /// A link has a write buffer only until its next flush.
    static SPARE: Cell<Vec<u8>> = Cell::default();
}

#[derive(Clone)]
pub(super) struct Wire(Rc<RefCell<State>>);

struct State {
    stream: Stream,
    unread: Bytes,
    unwritten: Vec<u8>,
    /// The library holds bytes that were not taken from it.
    blocked: bool,
    has_stalled: bool,
    peer_closed: bool,
    writes: u64,
}

impl Wire {
    /// Reads begin with `unread`.
    pub(super) fn new(stream: Stream, unread: Bytes) -> Self {
        Self(Rc::new(RefCell::new(State {
            stream,
            unread,
            unwritten: Vec::new(),
            blocked: false,
            has_stalled: false,
            peer_closed: false,
            writes: 0,
        })))
    }

    /// Ready once the kernel has all that the library has tried to write. Call it after every poll of the library.
    pub(super) fn poll_deliver(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let state = &mut *self.0.borrow_mut();
        if state.poll_write_out(cx)?.is_ready()
            && Pin::new(&mut state.stream).poll_flush(cx)?.is_ready()
            && !state.blocked
        {
            return Poll::Ready(Ok(()));
        }
        if !std::mem::replace(&mut state.has_stalled, true) {
            SockRef::from(state.stream.socket()).set_tcp_user_timeout(Some(LONGEST_STALL))?;
        }
        Poll::Pending
    }

    /// Queues bytes of our own, unless the library may be in the middle of a frame.
    pub(super) fn interject(&self, bytes: &[u8]) -> bool {
        let state = &mut *self.0.borrow_mut();
        if !state.blocked {
            state.unwritten.extend_from_slice(bytes);
        }
        !state.blocked
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.0.borrow().blocked
    }

    pub(super) fn peer_has_closed(&self) -> bool {
        self.0.borrow().peer_closed
    }

    /// While this count stands still, nothing leaves for the peer.
    pub(super) fn writes(&self) -> u64 {
        self.0.borrow().writes
    }

    /// The stream and the bytes that the library never read, once the library has been dropped.
    pub(super) fn reclaim(self) -> Option<(Stream, Bytes)> {
        let state = Rc::into_inner(self.0)?.into_inner();
        Some((state.stream, state.unread))
    }
}

impl State {
    fn poll_write_out(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unwritten.is_empty() {
            let written = ready!(Pin::new(&mut self.stream).poll_write(cx, &self.unwritten))?;
            self.writes += 1;
            self.unwritten.drain(..written);
            if self.unwritten.is_empty() {
                SPARE.set(std::mem::take(&mut self.unwritten));
            }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_take(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let length = slices.iter().map(|slice| slice.len()).sum();
        if self.unwritten.len() + length > BATCH {
            ready!(self.poll_write_out(cx))?;
        }
        if length > BATCH / 2 && self.unwritten.is_empty() {
            self.writes += 1;
            return Pin::new(&mut self.stream).poll_write_vectored(cx, slices);
        }
        if self.unwritten.capacity() == 0 {
            self.unwritten = SPARE.take();
        }
        slices
            .iter()
            .for_each(|slice| self.unwritten.extend_from_slice(slice));
        Poll::Ready(Ok(length))
    }
}

impl AsyncRead for Wire {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let state = &mut *self.0.borrow_mut();
        let room = buffer.remaining();
        if state.unread.is_empty() {
            ready!(Pin::new(&mut state.stream).poll_read(cx, buffer))?;
            state.peer_closed = room > 0 && buffer.remaining() == room;
        } else {
            buffer.put_slice(&state.unread.copy_to_bytes(room.min(state.unread.len())));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Wire {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let state = &mut *self.0.borrow_mut();
        let taken = state.poll_take(cx, slices);
        state.blocked = taken.is_pending();
        taken
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

/// What was left over from one read, followed by the next.
pub(super) fn joined(first: Bytes, second: &[u8]) -> Bytes {
    if first.is_empty() {
        return Bytes::copy_from_slice(second);
    }
    let mut both = BytesMut::from(first);
    both.extend_from_slice(second);
    both.freeze()
}

/// Appends what has arrived to `input`, and says how much that was.
pub(super) fn poll_append(
    stream: &mut Stream,
    cx: &mut Context<'_>,
    input: &mut Bytes,
) -> Poll<io::Result<usize>> {
    SCRATCH.with_borrow_mut(|scratch| {
        let mut buffer = ReadBuf::new(scratch);
        ready!(Pin::new(stream).poll_read(cx, &mut buffer))?;
        *input = joined(std::mem::take(input), buffer.filled());
        Poll::Ready(Ok(buffer.filled().len()))
    })
}
