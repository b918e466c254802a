//! One request, from its route through its attempts to the end of its response.

use std::{
    future::poll_fn,
    net::SocketAddr,
    rc::Rc,
    task::{Context, Poll, ready},
    time::Instant,
};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{StatusCode, Version, request, response};

use super::{
    back::{Exchange, Far, Leg},
    body::{Charge, Piece},
    caller::{Caller, Watch},
    failure::{Failure, Miss},
    front::idle_timeout,
    grpc,
    head::{Head, Upgrade},
    upload::{Source, Upload},
};
use crate::{
    config::PoolProtocol,
    drain::{Lease, Work},
    pool::{Attempts, Fate},
    proxy::{
        lanes::{Group, Wanted},
        pool::{Pool, Refusal},
        tcp::Tunnel,
    },
};

/// How much of a path goes into a drain's blockers and the access log.
const LONGEST_DETAIL: usize = 256;

/// The memory that a call takes besides its head and its bodies.
const FOOTPRINT: usize = 3 << 10;

/// Dropping it cancels what is left of it, and counts it.
pub(super) struct Call {
    pub(super) head: Head,
    pub(super) upload: Upload,
    /// The current attempt, until its response has been read.
    leg: Option<Leg>,
    watch: Watch,
    pool: Option<Rc<Pool>>,
    work: Work,
    backend: Option<SocketAddr>,
    status: Option<StatusCode>,
    outcome: Outcome,
    /// `None` if there was no room for it.
    charge: Option<Charge>,
}

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    /// So far; if it is dropped like this, its client gave up.
    Unfinished,
    Whole,
    Failed,
}

impl Call {
    pub(super) fn new(caller: &Rc<Caller>, parts: request::Parts, source: Source) -> Self {
        let client = &caller.client;
        let (since, plan) = (Instant::now(), client.listener.plan());
        let trusted = &plan.setup.config.trusted_peers;
        let trusted = trusted
            .iter()
            .any(|network| network.contains(&client.origin.peer.ip()));
        let head = Head::new(parts, !matches!(source, Source::Empty), caller, trusted);
        let path = head.uri.path();
        let routed = (!plan.http.is_empty())
            .then(|| plan.http.find(head.authority().unwrap_or_default(), path));
        let replay = client.worker().config().limits.replay.as_u64() as usize;
        Self {
            upload: Upload::new(source, head.traits.length, caller.budget.clone(), replay),
            leg: None,
            watch: Watch::new(
                caller,
                head.traits
                    .timeout
                    .and_then(|timeout| since.checked_add(timeout)),
            ),
            pool: routed.flatten().or(plan.pool.as_ref()).cloned(),
            work: Work {
                kind: match head.traits.upgrade {
                    Some(Upgrade::WebSocket) => "WebSocket",
                    Some(Upgrade::Opaque) => "HTTP tunnel",
                    None if head.traits.grpc => "gRPC call",
                    None => "HTTP request",
                },
                detail: Some(path[..path.floor_char_boundary(LONGEST_DETAIL)].into()),
                peer: client.origin.peer,
                since,
            },
            // The head is held as it came, and as it is sent.
            charge: caller.budget.admit(FOOTPRINT + 2 * head.traits.size),
            head,
            backend: None,
            status: None,
            outcome: Outcome::Unfinished,
        }
    }

    /// The head for the client, with the whole body unless that is to come from [`Self::poll_piece`].
    pub(super) async fn respond(&mut self) -> (response::Parts, Option<Bytes>) {
        let (head, body) = match self.send().await {
            Ok(head) => (head, (self.outcome == Outcome::Whole).then(Bytes::new)),
            Err(failure) => {
                let (head, body) = self.fail(failure).response(self.head.traits.grpc);
                (head, Some(body))
            }
        };
        self.upload.commit();
        self.watch.set_timeout(None);
        self.status = Some(head.status);
        (head, body)
    }

    pub(super) fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece, Failure>> {
        let Some(leg) = &mut self.leg else {
            return Poll::Ready(Ok(Piece::END));
        };
        let tended = self
            .watch
            .check(cx)
            .and_then(|()| leg.tend(cx, &mut self.upload));
        let piece = match tended {
            Ok(()) => ready!(leg.poll_piece(cx)),
            Err(failure) => Err(failure),
        };
        if piece.as_ref().is_ok_and(Piece::is_final) {
            self.finish();
        }
        Poll::Ready(piece.map_err(|failure| self.fail(failure)))
    }

    /// Takes the place of [`Self::poll_piece`] while the client reads nothing: the upload and the deadlines go on.
    pub(super) fn stall(&mut self, cx: &mut Context<'_>) -> Result<(), Failure> {
        let Some(leg) = &mut self.leg else {
            return Ok(());
        };
        self.watch
            .check(cx)
            .and_then(|()| leg.tend(cx, &mut self.upload))
            .and_then(|()| leg.stall(cx, &self.upload.budget))
            .map_err(|failure| self.fail(failure))
    }

    /// After a 101 response, the link to the backend.
    pub(super) fn take_tunnel(&mut self) -> Option<Tunnel> {
        self.outcome = Outcome::Whole;
        let is_websocket = self.head.traits.upgrade == Some(Upgrade::WebSocket);
        self.leg
            .take()?
            .take_tunnel(self.pool.clone()?, is_websocket)
    }

    async fn send(&mut self) -> Result<response::Parts, Failure> {
        if let Some((status, cause)) = self.head.fault {
            return Err(Failure::Request(status, cause));
        }
        self.charge.as_ref().ok_or(Failure::Overflow)?;
        let pool = self.pool.clone().ok_or(Failure::NoRoute)?;
        let mut attempts = Attempts::default();
        // What the client gets if no other backend can be tried.
        let mut last = None;
        loop {
            let (far, lease) = match self.lease(&pool, &attempts) {
                Ok(leased) => leased,
                Err(_) => {
                    let held = Box::pin(pool.hold(self.work.since, &mut attempts));
                    match (
                        guard(held, &self.watch, &mut self.upload).await?,
                        last.take(),
                    ) {
                        (Ok(()), kept) => last = kept,
                        (Err(refusal), kept) => return kept.unwrap_or(Err(refusal.into())),
                    }
                    self.shorten_timeout();
                    continue;
                }
            };
            self.backend = far.address();
            let (fate, result) = match self.attempt(far, lease).await {
                Ok(head) if self.is_declined(&head) => (Fate::Refused, Ok(head)),
                Ok(head) => return Ok(head),
                Err(Miss {
                    fate: Fate::StaleLink,
                    failure,
                }) if !self.head.is_safe() => (Fate::MayHaveRun, Err(failure)),
                Err(Miss { fate, failure }) => (fate, Err(failure)),
            };
            let client = &self.watch.caller.client;
            if !attempts.may_resend(self.backend.unwrap_or(client.origin.local), fate) {
                return result;
            }
            if !self.upload.can_rewind() {
                return result.map_err(|failure| {
                    if fate == Fate::StaleLink {
                        failure
                    } else {
                        Failure::TooLongToResend
                    }
                });
            }
            client.listener.traffic.borrow_mut().resends += 1;
            (self.leg, last) = (None, Some(result));
            self.upload.rewind();
            self.shorten_timeout();
        }
    }

    fn lease(&self, pool: &Pool, attempts: &Attempts) -> Result<(Far, Option<Lease>), Refusal> {
        let header = |name| {
            self.head
                .headers
                .get(name)
                .and_then(|value| value.to_str().ok())
        };
        let lease = |version| {
            let service = self.head.uri.path().split('/').nth(1).unwrap_or_default();
            let wanted = Option::map(version, |version| Wanted {
                service,
                version,
                group: Group::Known(header("tri-service-group").unwrap_or_default()),
            });
            pool.lease(wanted, attempts, self.work.clone())
        };
        let leased = match pool.lists_services().then(|| header("tri-service-version")) {
            None => lease(None),
            Some(Some(version)) => lease(Some(version)),
            // Triple leaves out both an empty version and 1.0.0.
            Some(None) => lease(Some("")).or_else(|_| lease(Some("1.0.0"))),
        };
        let is_plain_http =
            pool.lists_services() && !self.head.traits.grpc && !self.head.traits.triple;
        // Its path may be a REST mapping, and name no service.
        let leased = leased.or_else(|refusal| {
            if is_plain_http {
                lease(None)
            } else {
                Err(refusal)
            }
        });
        let caller = &self.watch.caller;
        match leased {
            Ok((upstream, lease)) => Ok((Far::backend(upstream, caller, &self.head), Some(lease))),
            Err(Refusal::Superseded) => Ok((Far::successor(caller), None)),
            Err(refusal) => Err(refusal),
        }
    }

    async fn attempt(&mut self, far: Far, lease: Option<Lease>) -> Result<response::Parts, Miss> {
        self.outcome = Outcome::Unfinished;
        let (protocol, mut timeout) = far
            .pool()
            .map(|pool| (pool.protocol, pool.config.response_timeout))
            .unzip();
        let is_http2 = match protocol {
            _ if self.head.traits.upgrade.is_some() => false,
            Some(protocol) => protocol == PoolProtocol::Http2 || self.head.traits.grpc,
            None => self.head.version == Version::HTTP_2,
        };
        let channel = match far.reuse(is_http2, &self.head, self.work.since) {
            Some(channel) => channel,
            None => {
                let connect = far.connect(is_http2, &self.watch.caller.client, lease.as_ref());
                let connected = guard(Box::pin(connect), &self.watch, &mut self.upload).await?;
                connected.map_err(|failure| failure.with(Fate::Unreachable))?
            }
        };
        let leg = self.leg.insert(Leg::new(
            Exchange::begin(channel, far, &self.head, &self.upload)?,
            lease,
        ));
        let (watch, upload, is_grpc) = (&self.watch, &mut self.upload, self.head.traits.grpc);
        let mut timed = None;
        let (head, is_whole) = poll_fn(|cx| {
            watch.check(cx).map_err(|failure| match failure {
                Failure::Timeout if !upload.has_arrived() => Failure::Request(
                    StatusCode::REQUEST_TIMEOUT,
                    "the request's body has stalled",
                ),
                failure => failure,
            })?;
            leg.tend(cx, upload)?;
            // The backend's time starts when it has the whole request, so a long upload is not cut.
            // Until then each piece restarts the clock, but a gRPC stream may be silent for ever.
            let limit = match upload.has_arrived() {
                true => timeout.take(),
                false if is_grpc || timed.replace(upload.pieces) == Some(upload.pieces) => None,
                false => timeout.map(|_| idle_timeout(&watch.caller.client)),
            };
            if let Some(limit) = limit {
                watch.set_timeout(Instant::now().checked_add(limit));
            }
            leg.poll_head(cx)
        })
        .await?;
        if is_whole {
            self.finish();
        }
        Ok(head)
    }

    fn is_declined(&self, head: &response::Parts) -> bool {
        self.outcome == Outcome::Whole
            && self.head.traits.grpc
            && self.backend.is_some()
            && grpc::is_unexported(&head.headers)
    }

    /// After a wait, tells the next backend how much time is really left.
    fn shorten_timeout(&mut self) {
        self.watch.set_timeout(None);
        let left = self
            .watch
            .deadline
            .map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if let Some(value) = left.and_then(grpc::format_timeout) {
            self.head.headers.insert(&grpc::TIMEOUT, value);
        }
    }

    fn finish(&mut self) {
        self.outcome = Outcome::Whole;
        if let Some(mut leg) = self.leg.take() {
            leg.finish();
        }
    }

    pub(super) fn fail(&mut self, failure: Failure) -> Failure {
        (self.leg, self.outcome) = (None, Outcome::Failed);
        let listener = &self.watch.caller.client.listener;
        listener.traffic.borrow_mut().errors += 1;
        let backend = self.backend.map(tracing::field::display);
        tracing::debug!(listener = %listener.name, peer = %self.work.peer, backend, %failure, "a call failed");
        failure
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let (caller, now) = (&self.watch.caller, Instant::now());
        let remark = match self.outcome {
            Outcome::Whole => "",
            Outcome::Failed => " failed",
            Outcome::Unfinished => {
                caller.cancels.update(|cancels| cancels + 1);
                " cancelled"
            }
        };
        let protocol = match self.head.version {
            _ if self.head.traits.grpc => "grpc",
            Version::HTTP_2 => "http2",
            _ => "http",
        };
        let (method, path) = (
            &self.head.method,
            self.work.detail.as_deref().unwrap_or_default(),
        );
        let status = self.status.as_ref().map_or("-", StatusCode::as_str);
        let took = now - self.work.since;
        caller.client.log_call(
            protocol,
            self.backend,
            took,
            format_args!("{method} {path} {status}{remark}"),
        );
        caller.client.link.gate().count_ended(1);
        caller.last_work.set(now);
    }
}

/// Waits for something before the request is sent, unless a deadline comes first.
async fn guard<T>(
    mut wait: impl Future<Output = T> + Unpin,
    watch: &Watch,
    upload: &mut Upload,
) -> Result<T, Failure> {
    poll_fn(|cx| {
        watch.check(cx)?;
        upload.stall(cx)?;
        wait.poll_unpin(cx).map(Ok)
    })
    .await
}
