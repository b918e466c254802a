//! One call, from the choice of a backend to its reply.

use std::{cell::LazyCell, net::SocketAddr, rc::Rc, time::Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::task::spawn_local;

use super::{
    caller::Caller,
    codec::{Header, Invocation, error_message, error_reply, never_ran, status},
    inbox::Body,
    line::Line,
    routes::version_of,
};
use crate::{
    drain::{Lease, Work},
    pool::{Attempts, Fate},
    proxy::{
        lanes::{Group, Wanted},
        pool::{Pool, Refusal},
        upstream::Upstream,
    },
};

/// Roughly what a call costs to keep, besides its body.
const OVERHEAD: usize = 256;

pub(super) struct Call {
    pub(super) caller: Rc<Caller>,
    /// As the consumer sent it.
    pub(super) header: Header,
    pub(super) body: Bytes,
    pub(super) since: Instant,
    /// When its present attempt began, after any hold or failure.
    pub(super) attempted: Instant,
    attempts: Attempts,
    key: usize,
}

/// Why a call has no backend.
enum Stray {
    Unrouted(String),
    Refused(Rc<Pool>, Refusal),
}

impl Call {
    pub(super) fn start(caller: &Rc<Caller>, header: Header, body: Bytes, now: Instant) {
        let key = caller.pending.borrow_mut().insert(header);
        caller
            .request_bytes
            .update(|bytes| bytes + body.len() + OVERHEAD);
        caller.update_meter();
        caller.last_work.set(now);
        Self {
            caller: caller.clone(),
            header,
            body,
            since: now,
            attempted: now,
            attempts: Attempts::default(),
            key,
        }
        .dispatch();
    }

    /// Delivers a provider's reply, unless it proves that another provider may be tried.
    pub(super) fn answer(
        mut self,
        backend: SocketAddr,
        reply: Header,
        body: Body<'_>,
        now: Instant,
    ) {
        if reply.status != status::OK
            && never_ran(&reply, &body)
            && self.may_resend(backend, Fate::Refused)
        {
            match self.lease() {
                Ok((upstream, lease)) => {
                    return self.resend(|call| Line::send(&upstream, call, lease));
                }
                Err(Stray::Refused(_, Refusal::Superseded)) => return self.give_back(),
                Err(_) => {}
            }
        }
        let serialization = self.header.serialization();
        // A provider writes failures in its own favourite serialization, which the consumer may lack.
        let foreign = reply.status != status::OK && reply.serialization() != serialization;
        match foreign.then(|| error_message(&reply, &body)).flatten() {
            Some(message) if !self.caller.is_gone() && self.caller.fits(message.len()) => {
                self.caller.outbox.push_bytes(&error_reply(
                    self.header.id,
                    serialization,
                    reply.status,
                    &message,
                ));
            }
            _ => self.caller.reply(self.header, reply, body),
        }
        self.end(Some(backend), reply.status, now);
    }

    /// Sends the call elsewhere if that is safe, and fails it otherwise.
    pub(super) fn recover(mut self, backend: SocketAddr, fate: Fate, cause: &str) {
        if self.may_resend(backend, fate) {
            self.resend(Self::dispatch);
        } else {
            self.fail(Some(backend), status::SERVER_ERROR, cause);
        }
    }

    pub(super) fn fail(self, backend: Option<SocketAddr>, status: u8, cause: &str) {
        self.caller.fail(self.header, status, cause);
        self.end(backend, status, Instant::now());
    }

    pub(super) fn end(self, backend: Option<SocketAddr>, status: u8, now: Instant) {
        self.caller.last_work.set(now);
        let name = std::fmt::from_fn(|f| {
            match Invocation::parse(self.header.serialization(), &self.body) {
                Ok(invocation) => write!(f, "{}.{}", invocation.service, invocation.method),
                Err(_) => f.write_str("-"),
            }
        });
        self.caller.listener.log_call(
            "dubbo",
            self.caller.origin.peer,
            backend,
            now - self.since,
            format_args!("{name} {status}"),
        );
    }

    fn dispatch(self) {
        match self.lease() {
            Ok((upstream, lease)) => Line::send(&upstream, self, lease),
            Err(Stray::Unrouted(cause)) => self.fail(None, status::SERVICE_ERROR, &cause),
            Err(Stray::Refused(_, Refusal::Superseded)) => self.give_back(),
            Err(Stray::Refused(pool, _)) => {
                // Polled here, so that the wait misses no change, and a refusal needs no task.
                let mut held = Box::pin(self.hold(pool));
                if held.as_mut().now_or_never().is_none() {
                    spawn_local(held);
                }
            }
        }
    }

    async fn hold(mut self, pool: Rc<Pool>) {
        match pool.hold(self.since, &mut self.attempts).await {
            Ok(()) if self.is_abandoned() => {}
            Ok(()) => {
                self.attempted = Instant::now();
                self.dispatch();
            }
            Err(refusal) => self.fail(None, status::SERVER_ERROR, &refusal.to_string()),
        }
    }

    fn lease(&self) -> Result<(Rc<Upstream>, Lease), Stray> {
        let plan = self.caller.listener.plan();
        let invocation =
            LazyCell::new(|| Invocation::parse(self.header.serialization(), &self.body));
        let group = LazyCell::new(|| {
            invocation
                .as_ref()
                .ok()
                .and_then(|call| call.group().ok().flatten())
                .unwrap_or_default()
        });
        let routed = (!plan.dubbo.is_empty())
            .then(|| plan.dubbo.find(invocation.as_ref().ok()?, || &group))
            .flatten();
        let pool = routed.or(plan.pool.as_ref()).ok_or_else(|| {
            Stray::Unrouted(match &*invocation {
                Ok(call) => format!(
                    "no route matches {}:{} {}",
                    call.service, call.version, call.method
                ),
                Err(error) => format!("cannot route this call: {error}"),
            })
        })?;
        let group = || &**group;
        let named = pool
            .lists_services()
            .then(|| invocation.as_ref().ok())
            .flatten();
        let wanted = named.map(|call| Wanted {
            service: &call.service,
            version: version_of(&call.version),
            group: Group::Buried(&group),
        });
        let work = Work {
            kind: "Dubbo call",
            detail: None,
            peer: self.caller.origin.peer,
            since: self.since,
        };
        pool.lease(wanted, &self.attempts, work)
            .map_err(|refusal| Stray::Refused(pool.clone(), refusal))
    }

    fn may_resend(&mut self, backend: SocketAddr, fate: Fate) -> bool {
        !self.is_abandoned() && self.attempts.may_resend(backend, fate)
    }

    /// A one-way call is complete once sent, so it is delivered even if its consumer has left.
    fn is_abandoned(&self) -> bool {
        self.caller.is_gone() && self.header.is_two_way()
    }

    fn resend(mut self, send: impl FnOnce(Self)) {
        self.caller.listener.traffic.borrow_mut().resends += 1;
        self.attempted = Instant::now();
        send(self);
    }

    fn give_back(self) {
        let caller = self.caller.clone();
        if !caller.is_gone() {
            caller.returned.borrow_mut().push(self);
            caller.outbox.wake();
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let caller = &self.caller;
        caller.pending.borrow_mut().remove(self.key);
        caller
            .request_bytes
            .update(|bytes| bytes - self.body.len() - OVERHEAD);
        caller.update_meter();
        caller.outbox.wake();
    }
}
