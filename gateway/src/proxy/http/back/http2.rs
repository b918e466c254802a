//! One exchange on an HTTP/2 stream.

use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::FutureExt;
use h2::{Reason, client::ResponseFuture};
use http::{
    HeaderMap, HeaderValue, Request, StatusCode, Uri, Version,
    header::{CONTENT_LENGTH, HOST, TE},
    response::Parts,
    uri::{Authority, Scheme},
};

use super::{Far, shared::Seat};
use crate::{
    drain::Lease,
    pool::Fate,
    proxy::http::{
        body::{Budget, Inflow, Outflow, Piece},
        failure::{Failure, Miss},
        head::{FORWARDED_FOR, FORWARDED_PROTO, Head, RELAYED},
        upload::Upload,
    },
};

pub(in crate::proxy::http) struct Exchange {
    response: Response,
    outflow: Outflow,
    is_sending: bool,
    seat: Seat,
}

enum Response {
    Awaited(ResponseFuture),
    Body(Inflow),
    Over,
}

impl Exchange {
    pub(super) fn begin(seat: Seat, far: &Far, head: &Head, upload: &Upload) -> Result<Self, Miss> {
        let request = request(head, far).ok_or(Failure::Request(
            StatusCode::BAD_REQUEST,
            "the head cannot be sent as HTTP/2",
        ))?;
        let opened = seat.open(request, upload.is_empty());
        let (response, outflow) =
            opened.map_err(|error| Failure::backend(error).with(Fate::Unsent))?;
        Ok(Self {
            response: Response::Awaited(response),
            outflow,
            is_sending: !upload.is_empty(),
            seat,
        })
    }

    /// When the stream takes no more, its response says why.
    pub(super) fn send(
        &mut self,
        cx: &mut Context<'_>,
        upload: &mut Upload,
    ) -> Result<(), Failure> {
        while self.is_sending {
            self.is_sending = match self.outflow.poll_room(cx) {
                Poll::Pending => return upload.stall(cx),
                Poll::Ready(Err(_)) => false,
                Poll::Ready(Ok(())) => {
                    let Poll::Ready(piece) = upload.poll_piece(cx)? else {
                        break;
                    };
                    let has_more = !piece.is_final();
                    self.outflow.send(piece, &upload.budget).is_ok() && has_more
                }
            };
        }
        Ok(())
    }

    pub(super) fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<(Parts, bool), Miss>> {
        let Response::Awaited(response) = &mut self.response else {
            return Poll::Pending;
        };
        let (head, body) = ready!(response.poll_unpin(cx))
            .map_err(|error| self.miss(error))?
            .into_parts();
        self.seat.note_answer();
        let is_whole = body.is_end_stream();
        self.response = Response::Body(Inflow::new(body));
        Poll::Ready(Ok((head, is_whole)))
    }

    pub(super) fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece, Failure>> {
        match &mut self.response {
            Response::Body(inflow) => inflow.poll_piece(cx).map_err(failure),
            _ => Poll::Pending,
        }
    }

    pub(super) fn stall(&mut self, cx: &mut Context<'_>, budget: &Budget) -> Result<(), Failure> {
        match &mut self.response {
            Response::Body(inflow) => inflow.stall(cx, budget),
            _ => Ok(()),
        }
    }

    /// A request that is still being sent is cancelled all the same.
    pub(super) fn finish(&mut self) {
        if !self.is_sending {
            self.response = Response::Over;
        }
    }

    pub(super) fn cancel(&mut self, lease: Option<Lease>) {
        if !matches!(self.response, Response::Over) {
            self.outflow.stream.send_reset(Reason::CANCEL);
            lease
                .into_iter()
                .for_each(|lease| self.seat.release_after_flush(lease));
        }
    }

    fn miss(&self, error: h2::Error) -> Miss {
        // h2 gives a peer's GOAWAY as the error only to the streams above the last one that it names.
        let fate = if error.is_go_away() && error.is_remote() || self.seat.is_unwritten() {
            Fate::Unsent
        } else if error.is_remote() && error.reason() == Some(Reason::REFUSED_STREAM) {
            Fate::Refused
        } else if error.is_io() && self.seat.is_reused() {
            Fate::StaleLink
        } else {
            Fate::MayHaveRun
        };
        failure(error).with(fate)
    }
}

fn failure(error: h2::Error) -> Failure {
    match error
        .reason()
        .filter(|_| error.is_reset() && error.is_remote())
    {
        Some(reason) => Failure::Reset(reason),
        None => Failure::backend(error),
    }
}

/// A newer process adds the forwarding headers itself.
fn request(head: &Head, far: &Far) -> Option<Request<()>> {
    let mut headers = HeaderMap::try_with_capacity(head.headers.keys_len() + 4).ok()?;
    for (name, value) in head.headers.iter().filter(|(name, _)| *name != HOST) {
        headers.append(name, value.clone());
    }
    if far.upstream().is_some() {
        headers.insert(&FORWARDED_FOR, head.forwarded_for.clone());
        headers.insert(&FORWARDED_PROTO, head.forwarded_proto.clone());
    } else {
        headers.insert(&RELAYED, HeaderValue::from_static("1"));
    }
    if head.traits.takes_trailers || head.traits.grpc {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    if let Some(length) = head.traits.length {
        headers.insert(CONTENT_LENGTH, length.into());
    }
    let mut request = Request::new(());
    *request.uri_mut() = uri(head, far)?;
    *request.method_mut() = head.method.clone();
    *request.version_mut() = Version::HTTP_2;
    *request.headers_mut() = headers;
    Some(request)
}

fn uri(head: &Head, far: &Far) -> Option<Uri> {
    let is_secure = far.pool().is_some_and(|pool| pool.tls.is_some());
    let mut parts = head.uri.clone().into_parts();
    parts.scheme = Some(if is_secure {
        Scheme::HTTPS
    } else {
        Scheme::HTTP
    });
    if parts.authority.is_none() {
        let host = match head.authority().filter(|host| !host.is_empty()) {
            Some(host) => Bytes::copy_from_slice(host),
            None => far
                .address()
                .map_or("localhost".into(), |address| address.to_string().into()),
        };
        parts.authority = Some(Authority::from_maybe_shared(host).ok()?);
    }
    Uri::from_parts(parts).ok()
}
