//! One direction of a TCP relay: small messages are copied, and bulk is spliced.

use std::{
    cell::RefCell,
    io::{self, ErrorKind, Read},
    os::fd::OwnedFd,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::TcpStream,
};

use super::websocket::{Frames, Toward};
use crate::proxy::{
    stream::{SCRATCH, Stream},
    worker::Worker,
};

/// Below this, a copy is cheaper than a splice.
const BULK: usize = 16 << 10;
const PIPE_SIZE: usize = 1 << 20;
const SPARE_PIPES: usize = 8;

thread_local! {
    static PIPES: RefCell<Vec<Pipe>> = RefCell::default();
}

/// Reads only when everything read before has been written, so a slow reader slows only its sender.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Flow {
    unwritten: Bytes,
    stage: Stage,
    /// On a WebSocket.
    pub(super) frames: Option<Box<Frames>>,
    #[serde(skip)]
    piped: Option<Pipe>,
    #[serde(skip)]
    bulk: bool,
    /// Bytes have passed since this was last cleared.
    #[serde(skip)]
    pub(super) moved: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
enum Stage {
    #[default]
    Open,
    /// The sender has finished, which the receiver has yet to be told.
    Ending,
    Ended,
}

impl Flow {
    pub(super) fn starting_with(unwritten: Bytes) -> Self {
        Self {
            unwritten,
            ..Self::default()
        }
    }

    pub(super) fn follow_frames(&mut self) {
        self.frames.insert(Box::default()).pass(&self.unwritten);
    }

    /// Ready once the sender's end has been passed on.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut Stream,
        to: &mut Stream,
        toward: Toward,
        worker: &Worker,
    ) -> Poll<io::Result<()>> {
        loop {
            while !self.unwritten.is_empty() {
                let written = ready!(Pin::new(&mut *to).poll_write(cx, &self.unwritten))?;
                self.unwritten = if written < self.unwritten.len() {
                    self.unwritten.slice(written..)
                } else {
                    Bytes::new()
                };
                self.moved = true;
            }
            ready!(self.poll_empty_pipe(cx, to.socket()))?;
            match self.stage {
                Stage::Open => {}
                Stage::Ending => {
                    ready!(Pin::new(&mut *to).poll_shutdown(cx))?;
                    self.stage = Stage::Ended;
                    continue;
                }
                Stage::Ended => return Poll::Ready(Ok(())),
            }
            if let Some(close) = self
                .frames
                .as_mut()
                .and_then(|frames| frames.take_close(toward))
            {
                self.unwritten = close;
                // The backend is then read to its end, which is passed on to the client.
                if toward == Toward::Backend {
                    self.stage = Stage::Ending;
                }
                continue;
            }
            ready!(Pin::new(&mut *to).poll_flush(cx))?;
            let read = match (&*from, &*to) {
                (Stream::Plain(socket), Stream::Plain(_)) if self.bulk && self.frames.is_none() => {
                    ready!(self.poll_fill_pipe(cx, socket, worker))?
                }
                _ => Some(ready!(self.poll_copy(cx, from, to))?),
            };
            self.bulk = read.is_some_and(|read| read >= BULK);
            match read {
                Some(0) => self.stage = Stage::Ending,
                Some(_) => self.moved = true,
                None => {}
            }
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.unwritten.is_empty() && self.piped.is_none()
    }

    /// Takes back what is in the pipe, so that the flow is plain data.
    pub(super) fn unpipe(&mut self) -> io::Result<()> {
        if let Some(Pipe { out, held, .. }) = self.piped.take() {
            let mut bytes = vec![0; held];
            std::fs::File::from(out).read_exact(&mut bytes)?;
            self.unwritten = bytes.into();
        }
        Ok(())
    }

    fn poll_copy(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut Stream,
        to: &mut Stream,
    ) -> Poll<io::Result<usize>> {
        SCRATCH.with_borrow_mut(|scratch| {
            let mut buffer = ReadBuf::new(scratch);
            ready!(Pin::new(from).poll_read(cx, &mut buffer))?;
            let mut rest = buffer.filled();
            if let Some(frames) = &mut self.frames {
                rest = &rest[..frames.pass(rest)];
            }
            if !rest.is_empty()
                && let Poll::Ready(written) = Pin::new(to).poll_write(cx, rest)?
            {
                rest.advance(written);
            }
            self.unwritten = Bytes::copy_from_slice(rest);
            Poll::Ready(Ok(buffer.filled().len()))
        })
    }

    /// `None` if no pipe can be had; copying needs none.
    fn poll_fill_pipe(
        &mut self,
        cx: &mut Context<'_>,
        from: &TcpStream,
        worker: &Worker,
    ) -> Poll<io::Result<Option<usize>>> {
        loop {
            ready!(from.poll_read_ready(cx))?;
            let Ok(mut pipe) = Pipe::take(worker) else {
                return Poll::Ready(Ok(None));
            };
            match from.try_io(Interest::READABLE, || {
                Ok(splice(
                    from,
                    None,
                    &pipe.into,
                    None,
                    PIPE_SIZE,
                    SpliceFlags::NONBLOCK,
                )?)
            }) {
                Ok(read) => {
                    pipe.held = read;
                    self.piped = Some(pipe);
                    return Poll::Ready(Ok(Some(read)));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => pipe.give_back(),
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
    }

    fn poll_empty_pipe(&mut self, cx: &mut Context<'_>, to: &TcpStream) -> Poll<io::Result<()>> {
        while let Some(pipe) = self.piped.as_mut().filter(|pipe| pipe.held > 0) {
            ready!(to.poll_write_ready(cx))?;
            match to.try_io(Interest::WRITABLE, || {
                Ok(splice(
                    &pipe.out,
                    None,
                    to,
                    None,
                    pipe.held,
                    SpliceFlags::NONBLOCK,
                )?)
            }) {
                Ok(written) => (pipe.held, self.moved) = (pipe.held - written, true),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
        if let Some(pipe) = self.piped.take() {
            pipe.give_back();
        }
        Poll::Ready(Ok(()))
    }
}

/// Borrowed by a flow only while it holds bytes.
#[derive(Debug)]
struct Pipe {
    out: OwnedFd,
    into: OwnedFd,
    held: usize,
}

impl Pipe {
    fn take(worker: &Worker) -> io::Result<Self> {
        if let Some(spare) = PIPES.with_borrow_mut(Vec::pop) {
            return Ok(spare);
        }
        let (out, into) = pipe_with(PipeFlags::NONBLOCK | PipeFlags::CLOEXEC)?;
        worker.afford(&into)?;
        // Past the user's quota of pipe memory a pipe stays tiny, and a copy is better.
        fcntl_setpipe_size(&into, PIPE_SIZE)?;
        Ok(Self { out, into, held: 0 })
    }

    fn give_back(self) {
        PIPES.with_borrow_mut(|spares| {
            if spares.len() < SPARE_PIPES {
                spares.push(self);
            }
        });
    }
}
