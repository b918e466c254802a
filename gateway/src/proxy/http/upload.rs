//! A request's body, kept while it is small so that it can be sent again.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::HeaderMap;
use http_body::Body;
use hyper::body::Incoming;
use smallvec::SmallVec;

use super::{
    body::{Budget, Chunk, Inflow, Piece},
    failure::Failure,
    head::is_hop_by_hop,
};

pub(super) enum Source {
    Empty,
    Http1(Incoming),
    Http2(Inflow),
}

pub(super) struct Upload {
    source: Source,
    /// As the client declared it.
    pub(super) length: Option<u64>,
    pub(super) budget: Budget,
    kept: SmallVec<[Chunk; 2]>,
    /// How many of the kept chunks this attempt has had.
    replayed: usize,
    /// How much more may be kept. `None` once there can be no resend.
    room: Option<usize>,
    ending: Option<Ending>,
    /// How many pieces have come from the client.
    pub(super) pieces: u64,
}

enum Ending {
    Plain,
    Trailers(Box<HeaderMap>),
}

impl Upload {
    pub(super) fn new(source: Source, length: Option<u64>, budget: Budget, replay: usize) -> Self {
        let ending = matches!(source, Source::Empty).then_some(Ending::Plain);
        Self {
            source,
            length,
            budget,
            kept: SmallVec::new(),
            replayed: 0,
            room: Some(replay),
            ending,
            pieces: 0,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        matches!(self.source, Source::Empty)
    }

    /// Whether all of it has come from the client.
    pub(super) fn has_arrived(&self) -> bool {
        self.ending.is_some()
    }

    pub(super) fn can_rewind(&self) -> bool {
        self.room.is_some()
    }

    pub(super) fn rewind(&mut self) {
        self.replayed = 0;
    }

    /// Keeps no more: there will be no resend.
    pub(super) fn commit(&mut self) {
        self.room = None;
        self.kept.drain(..self.replayed);
        self.replayed = 0;
    }

    pub(super) fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece, Failure>> {
        if let Some(chunk) = self.kept.get(self.replayed) {
            self.replayed += 1;
            return Poll::Ready(Ok(Piece::Data(chunk.bytes.clone())));
        }
        let piece = match (&self.ending, &mut self.source) {
            (Some(Ending::Plain), _) | (_, Source::Empty) => return Poll::Ready(Ok(Piece::END)),
            (Some(Ending::Trailers(trailers)), _) => {
                return Poll::Ready(Ok(Piece::Trailers((**trailers).clone())));
            }
            (None, Source::Http1(body)) => ready!(poll_incoming(body, cx)).ok(),
            (None, Source::Http2(inflow)) => ready!(inflow.poll_piece(cx)).ok(),
        };
        let piece = piece.ok_or(Failure::BrokenBody)?;
        self.pieces += 1;
        self.keep(&piece);
        Poll::Ready(Ok(piece))
    }

    /// See [`Inflow::stall`].
    pub(super) fn stall(&mut self, cx: &mut Context<'_>) -> Result<(), Failure> {
        match (&self.ending, &mut self.source) {
            (None, Source::Http2(inflow)) => inflow.stall(cx, &self.budget),
            _ => Ok(()),
        }
    }

    fn keep(&mut self, piece: &Piece) {
        self.ending = match piece {
            Piece::Data(_) => None,
            Piece::Last(_) => Some(Ending::Plain),
            Piece::Trailers(trailers) => Some(Ending::Trailers(Box::new(trailers.clone()))),
        };
        let Some(bytes) = piece.bytes().filter(|bytes| !bytes.is_empty()) else {
            return;
        };
        self.room = self.room.and_then(|room| room.checked_sub(bytes.len()));
        if self.room.is_none() || self.budget.is_spent() {
            return self.commit();
        }
        self.kept.push(self.budget.hold(bytes.clone()));
        self.replayed += 1;
    }
}

fn poll_incoming(body: &mut Incoming, cx: &mut Context<'_>) -> Poll<hyper::Result<Piece>> {
    let Some(frame) = ready!(Pin::new(&mut *body).poll_frame(cx)?) else {
        return Poll::Ready(Ok(Piece::END));
    };
    Poll::Ready(Ok(match frame.into_data() {
        Ok(bytes) if body.is_end_stream() => Piece::Last(bytes),
        Ok(bytes) => Piece::Data(bytes),
        Err(frame) => frame.into_trailers().map_or(Piece::END, |mut trailers| {
            let private: Vec<_> = trailers
                .keys()
                .filter(|name| is_hop_by_hop(name))
                .cloned()
                .collect();
            private.iter().for_each(|name| _ = trailers.remove(name));
            Piece::Trailers(trailers)
        }),
    }))
}
