//! Bodies in transit, and HTTP/2's flow control.

use std::{
    collections::VecDeque,
    rc::Rc,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use h2::{Reason, RecvStream, SendStream};
use http::HeaderMap;

use super::failure::Failure;
use crate::proxy::meter::Meter;

/// The most that h2 may have queued for a stream that still counts as having room.
pub(super) const SEND_BUFFER: usize = 64 << 10;
/// A stream may queue this much before it asks for room, so that most calls never ask.
const ALLOWANCE: usize = 16 << 10;
/// What a queued chunk costs beyond its bytes.
const OVERHEAD: usize = 256;

#[derive(Debug, PartialEq)]
pub(super) enum Piece {
    Data(Bytes),
    /// The final bytes, which may be none.
    Last(Bytes),
    Trailers(HeaderMap),
}

impl Piece {
    pub(super) const END: Self = Self::Last(Bytes::new());

    pub(super) fn is_final(&self) -> bool {
        !matches!(self, Self::Data(_))
    }

    pub(super) fn bytes(&self) -> Option<&Bytes> {
        match self {
            Self::Data(bytes) | Self::Last(bytes) => Some(bytes),
            Self::Trailers(_) => None,
        }
    }
}

/// The bytes that are held for one client's link.
#[derive(Clone)]
pub(super) struct Budget {
    meter: Rc<Meter>,
    limit: usize,
}

impl Budget {
    pub(super) fn new(meter: Meter, limit: usize) -> Self {
        Self {
            meter: Rc::new(meter),
            limit,
        }
    }

    pub(super) fn is_spent(&self) -> bool {
        self.meter.get() > self.limit || !self.meter.has_room(0)
    }

    /// For something that can still be refused.
    pub(super) fn admit(&self, cost: usize) -> Option<Charge> {
        (self.meter.get() + cost <= self.limit && self.meter.has_room(cost))
            .then(|| self.charge(cost))
    }

    pub(super) fn charge(&self, cost: usize) -> Charge {
        let mut charge = Charge {
            cost: 0,
            meter: self.meter.clone(),
        };
        charge.set(cost);
        charge
    }

    pub(super) fn hold(&self, bytes: Bytes) -> Chunk {
        Chunk {
            charge: self.charge(bytes.len() + OVERHEAD),
            bytes,
        }
    }
}

/// Memory that counts against a [`Budget`] until this is dropped.
pub(super) struct Charge {
    cost: usize,
    meter: Rc<Meter>,
}

impl Charge {
    pub(super) fn set(&mut self, cost: usize) {
        if cost != self.cost {
            self.meter.set(self.meter.get() + cost - self.cost);
            self.cost = cost;
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// Bytes that count against a [`Budget`] for as long as anything holds them, h2 included.
pub(super) struct Chunk {
    pub(super) bytes: Bytes,
    charge: Charge,
}

impl Buf for Chunk {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}

/// The receiving half of an HTTP/2 stream. Its window reopens as its bytes are passed on.
pub(super) struct Inflow {
    stream: RecvStream,
    backlog: VecDeque<Chunk>,
    broken: Option<Box<h2::Error>>,
}

impl Inflow {
    pub(super) fn new(stream: RecvStream) -> Self {
        Self {
            stream,
            backlog: VecDeque::new(),
            broken: None,
        }
    }

    pub(super) fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece, h2::Error>> {
        let bytes = match self.backlog.pop_front() {
            Some(chunk) => chunk.bytes,
            None => {
                if let Some(error) = self.broken.take() {
                    return Poll::Ready(Err(*error));
                }
                let Some(bytes) = ready!(self.stream.poll_data(cx)?) else {
                    let trailers = ready!(self.stream.poll_trailers(cx))?;
                    return Poll::Ready(Ok(trailers.map_or(Piece::END, Piece::Trailers)));
                };
                bytes
            }
        };
        if self.backlog.is_empty() && self.stream.is_end_stream() {
            return Poll::Ready(Ok(Piece::Last(bytes)));
        }
        // It fails only on a stream that is gone, which the next poll reports.
        _ = self.stream.flow_control().release_capacity(bytes.len());
        Poll::Ready(Ok(Piece::Data(bytes)))
    }

    /// While the other side takes nothing, puts what still arrives on the budget.
    pub(super) fn stall(&mut self, cx: &mut Context<'_>, budget: &Budget) -> Result<(), Failure> {
        while self.broken.is_none()
            && let Poll::Ready(Some(arrival)) = self.stream.poll_data(cx)
        {
            match arrival {
                Ok(bytes) => self.backlog.push_back(budget.hold(bytes)),
                Err(error) => self.broken = Some(Box::new(error)),
            }
        }
        if !self.backlog.is_empty() && budget.is_spent() {
            Err(Failure::Overflow)
        } else {
            Ok(())
        }
    }
}

/// The sending half of an HTTP/2 stream.
pub(super) struct Outflow {
    pub(super) stream: SendStream<Chunk>,
    /// Queued since it was last known to have room.
    queued: usize,
}

impl Outflow {
    pub(super) fn new(stream: SendStream<Chunk>) -> Self {
        Self { stream, queued: 0 }
    }

    /// Ready when the peer's window covers all that is queued.
    pub(super) fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), h2::Error>> {
        if self.queued >= ALLOWANCE {
            self.stream.reserve_capacity(1);
            while self.stream.capacity() == 0 {
                ready!(self.stream.poll_capacity(cx)).ok_or(Reason::STREAM_CLOSED)??;
            }
            self.stream.reserve_capacity(0);
            self.queued = 0;
        }
        Poll::Ready(Ok(()))
    }

    pub(super) fn send(&mut self, piece: Piece, budget: &Budget) -> Result<(), h2::Error> {
        let is_final = piece.is_final();
        match piece {
            Piece::Data(bytes) if bytes.is_empty() => Ok(()),
            Piece::Data(bytes) | Piece::Last(bytes) => {
                let chunk = budget.hold(bytes);
                self.queued += chunk.charge.cost;
                self.stream.send_data(chunk, is_final)
            }
            Piece::Trailers(trailers) => self.stream.send_trailers(trailers),
        }
    }
}
