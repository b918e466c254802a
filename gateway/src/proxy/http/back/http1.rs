//! One exchange over an HTTP/1.1 link, driven by the call that it is for.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{Method, StatusCode, response::Parts};
use tokio::io::AsyncWrite;

use super::{
    Far,
    codec::{self, Decoder, Encoding},
    idle::Link,
};
use crate::{
    pool::Fate,
    proxy::{
        http::{
            body::{Charge, Piece},
            failure::{Failure, Miss},
            head::Head,
            upload::Upload,
            wire::poll_append,
        },
        stream::Stream,
    },
};

/// No more of the request is taken from the client while this much is unwritten.
const BATCH: usize = 32 << 10;

pub(in crate::proxy::http) struct Exchange {
    /// `None` once the exchange is over.
    link: Option<Link>,
    far: Far,
    method: Method,
    may_switch: bool,
    output: Vec<u8>,
    /// For the output, and the client's next bytes, while the backend does not read.
    backlog: Option<Charge>,
    sending: Sending,
    has_written: bool,
    input: Bytes,
    has_read: bool,
    /// For a head, a chunk's size line, or trailers.
    input_limit: usize,
    body: Decoder,
    keeps_alive: bool,
}

#[derive(PartialEq)]
enum Sending {
    Body(Encoding),
    /// The rest is in the output.
    Ending,
    Done,
    /// The backend stopped reading. It may still have answered.
    Refused,
}

impl Exchange {
    pub(super) fn begin(link: Link, far: Far, head: &Head, upload: &Upload) -> Self {
        let encoding = match upload.length {
            Some(length) => Encoding::Length(length),
            None if !upload.is_empty() => Encoding::Chunked,
            // Some servers answer 411 to a POST with no length.
            None if head.method == Method::POST => Encoding::Length(0),
            None => Encoding::Absent,
        };
        Self {
            link: Some(link),
            method: head.method.clone(),
            may_switch: head.traits.upgrade.is_some(),
            output: codec::encode_head(head, encoding, far.address()),
            sending: if upload.is_empty() {
                Sending::Ending
            } else {
                Sending::Body(encoding)
            },
            backlog: None,
            has_written: false,
            input: Bytes::new(),
            has_read: false,
            input_limit: far.header_limit(),
            body: Decoder::Length(0),
            keeps_alive: false,
            far,
        }
    }

    pub(super) fn send(
        &mut self,
        cx: &mut Context<'_>,
        upload: &mut Upload,
    ) -> Result<(), Failure> {
        while !matches!(self.sending, Sending::Done | Sending::Refused) {
            while let Sending::Body(encoding) = &mut self.sending
                && self.output.len() < BATCH
                && let Poll::Ready(piece) = upload.poll_piece(cx)?
            {
                encoding
                    .encode(&piece, &mut self.output)
                    .ok_or(Failure::BrokenBody)?;
                if piece.is_final() {
                    self.sending = Sending::Ending;
                }
            }
            let is_starved = self.output.len() < BATCH;
            let written = self.poll_write_out(cx);
            self.backlog = written
                .is_pending()
                .then(|| upload.budget.charge(2 * self.output.capacity()));
            match written {
                Poll::Pending => return upload.stall(cx),
                Poll::Ready(Err(_)) => self.sending = Sending::Refused,
                Poll::Ready(Ok(())) if self.sending == Sending::Ending => {
                    (self.sending, self.output) = (Sending::Done, Vec::new())
                }
                Poll::Ready(Ok(())) if is_starved => break,
                Poll::Ready(Ok(())) => {}
            }
        }
        Ok(())
    }

    pub(super) fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<(Parts, bool), Miss>> {
        loop {
            let waiting = self.input.len();
            if waiting > 0
                && let Some(head) =
                    codec::decode_head(&mut self.input, &self.method).map_err(Failure::backend)?
            {
                let is_switching = head.parts.status == StatusCode::SWITCHING_PROTOCOLS;
                if waiting - self.input.len() > self.input_limit {
                    return Poll::Ready(Err(Failure::backend(TOO_LONG).into()));
                } else if is_switching && !self.may_switch {
                    return Poll::Ready(Err(
                        Failure::backend("it switched protocols unasked").into()
                    ));
                } else if is_switching || !head.parts.status.is_informational() {
                    (self.body, self.keeps_alive) = (head.body, head.keeps_alive);
                    return Poll::Ready(Ok((
                        head.parts,
                        !is_switching && head.body == Decoder::Length(0),
                    )));
                }
                continue;
            }
            match ready!(self.poll_read(cx)) {
                Ok(1..) => self.has_read = true,
                Ok(0) => return Poll::Ready(Err(Failure::backend(CLOSED).with(self.fate()))),
                Err(failure) => return Poll::Ready(Err(failure.with(self.fate()))),
            }
        }
    }

    pub(super) fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece, Failure>> {
        loop {
            if let Some(piece) = self
                .body
                .decode(&mut self.input)
                .map_err(Failure::backend)?
            {
                return Poll::Ready(Ok(piece));
            }
            if ready!(self.poll_read(cx))? == 0 {
                return Poll::Ready(match self.body {
                    Decoder::UntilClose => Ok(Piece::END),
                    _ => Err(Failure::backend(CLOSED)),
                });
            }
        }
    }

    pub(super) fn finish(&mut self) {
        let Some(link) = self.link.take_if(|_| self.sending == Sending::Done) else {
            return;
        };
        match self
            .far
            .upstream()
            .filter(|_| self.keeps_alive && self.input.is_empty())
        {
            Some(upstream) => self.far.links().http1.put(link, upstream),
            None => link.close(),
        }
    }

    /// A reset, since that also discards what the kernel has yet to send.
    pub(super) fn cancel(&mut self) {
        if let Some(link) = self.link.take() {
            link.stream.reset();
        }
    }

    /// The stream, what has been read beyond the head, and the backend.
    pub(super) fn take_link(&mut self) -> Option<(Stream, Bytes, Option<SocketAddr>)> {
        Some((
            self.link.take()?.stream,
            std::mem::take(&mut self.input),
            self.far.address(),
        ))
    }

    /// What is known of the request, now that its link has ended with no head.
    fn fate(&self) -> Fate {
        if !self.has_written {
            Fate::Unsent
        } else if !self.has_read && self.link.as_ref().is_some_and(Link::is_reused) {
            Fate::StaleLink
        } else {
            Fate::MayHaveRun
        }
    }

    fn poll_write_out(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let stream = &mut self
            .link
            .as_mut()
            .ok_or(io::ErrorKind::NotConnected)?
            .stream;
        while !self.output.is_empty() {
            let written = ready!(Pin::new(&mut *stream).poll_write(cx, &self.output))?;
            self.has_written = true;
            self.output.drain(..written);
        }
        Pin::new(stream).poll_flush(cx)
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<usize, Failure>> {
        match &mut self.link {
            _ if self.input.len() > self.input_limit => {
                Poll::Ready(Err(Failure::backend(TOO_LONG)))
            }
            Some(link) => {
                poll_append(&mut link.stream, cx, &mut self.input).map_err(Failure::backend)
            }
            None => Poll::Ready(Ok(0)),
        }
    }
}

const CLOSED: &str = "it closed the connection";
const TOO_LONG: &str = "its headers are longer than limits.header";
