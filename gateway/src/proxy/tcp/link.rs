//! A relay under a lease: how it ends in a drain, and how it moves at an upgrade.

use std::{
    future::poll_fn,
    io,
    net::SocketAddr,
    rc::Rc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{flow::Flow, relay::Relay, websocket::Parting};
use crate::{
    config::IdleClose,
    drain::{Closure, Hold, Lease, Name},
    proxy::{Cargo, alarm::Alarm, client::Client, pool::Pool},
};

pub(super) struct Link {
    relay: Relay,
    lease: Lease,
    /// Counts among the backend's connections; the lease alone is tallied.
    _connection: Hold,
    client: Client,
    backend: SocketAddr,
    pool: Option<Rc<Pool>>,
    began: Instant,
    pub(super) last_byte: Instant,
    pub(super) client_spoke_last: bool,
    idle_timeout: Option<Duration>,
    /// Its place, from 0 to 1, in the order in which a drain closes WebSockets.
    turn: f32,
    alarm: Alarm,
}

enum End {
    Finished,
    /// A WebSocket whose ends have both had a close frame.
    Parted,
    Idle,
    Cut,
    Broken,
    Superseded,
}

impl Link {
    pub(super) fn new(
        client: Client,
        relay: Relay,
        lease: Lease,
        backend: SocketAddr,
        pool: Option<Rc<Pool>>,
    ) -> Self {
        let now = Instant::now();
        Self {
            relay,
            _connection: lease.gate().hold_open(),
            lease,
            idle_timeout: client.listener.plan().setup.config.idle_timeout,
            client,
            backend,
            pool,
            began: now,
            last_byte: now,
            client_spoke_last: false,
            turn: fastrand::f32(),
            alarm: Alarm::default(),
        }
    }

    pub(super) async fn run(mut self) {
        let end = poll_fn(|cx| self.poll(cx)).await;
        if let End::Superseded = end {
            _ = Box::pin(self.hand_over()).await;
            return;
        }
        let Self {
            relay,
            lease,
            client,
            backend,
            began,
            ..
        } = self;
        client.log_call(
            "tcp",
            Some(backend),
            began.elapsed(),
            format_args!("{}", end.as_str()),
        );
        match end {
            End::Idle => {
                relay.client.close();
                relay.backend.close_now();
                lease.close_idle();
            }
            End::Parted => {
                relay.client.close();
                relay.backend.close_now();
                client.link.count_as_work();
            }
            End::Cut | End::Broken => {
                relay.reset();
                client.link.count_as_work();
            }
            End::Finished | End::Superseded => {
                drop(relay);
                client.link.count_as_work();
            }
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<End> {
        // Before the write: a drain that its reply sets off must not seem to have come first.
        let now = Instant::now();
        match self.relay.poll(cx, self.client.worker()) {
            // Once the backend has had its close frame, a reset in reply takes nothing from anyone.
            Poll::Ready(_) if self.has_parted() => return Poll::Ready(End::Parted),
            Poll::Ready(Ok(())) => return Poll::Ready(End::Finished),
            Poll::Ready(Err(_)) => return Poll::Ready(End::Broken),
            Poll::Pending => {}
        }
        let (spoke, answered) = (
            std::mem::take(&mut self.relay.upward.moved),
            std::mem::take(&mut self.relay.downward.moved),
        );
        if spoke || answered {
            (self.last_byte, self.client_spoke_last) = (now, spoke);
        }
        let closures = [self.lease.watch(cx), self.client.watch(cx)];
        if self.client.worker().is_superseded() {
            return Poll::Ready(End::Superseded);
        }
        if let Some(end) = self.poll_parting(cx, &closures) {
            return end;
        }
        let at_rest = !self.client_spoke_last
            && self.relay.upward.is_empty()
            && self.relay.downward.is_empty();
        let idle_close = closures
            .iter()
            .flatten()
            .filter(|_| at_rest)
            .filter_map(|closure| self.idle_close(closure))
            .min();
        if let Some(silence) = idle_close.into_iter().chain(self.idle_timeout).min()
            && self.alarm.poll(cx, self.last_byte + silence).is_ready()
        {
            return Poll::Ready(if at_rest { End::Idle } else { End::Broken });
        }
        if closures.iter().flatten().any(|closure| closure.cut) {
            // The alarm may be a tick late for a link that has been silent since the drain began.
            let idle = idle_close.is_some_and(|silence| self.last_byte.elapsed() >= silence);
            return Poll::Ready(if idle { End::Idle } else { End::Cut });
        }
        Poll::Pending
    }

    fn has_parted(&mut self) -> bool {
        [&mut self.relay.upward, &mut self.relay.downward]
            .into_iter()
            .all(|flow| {
                flow.is_empty()
                    && flow
                        .frames
                        .as_mut()
                        .is_some_and(|frames| frames.parted_at().is_some())
            })
    }

    /// Closes a WebSocket that a drain is waiting for. `None` for any other link.
    ///
    /// The client is told first. What it sent before it heard still reaches the backend, whose close
    /// frame goes in place of the client's answer, or after `quiet` if there is none.
    fn poll_parting(
        &mut self,
        cx: &mut Context<'_>,
        closures: &[Option<Closure>],
    ) -> Option<Poll<End>> {
        let has_parted = self.has_parted();
        let (upward, downward) = self
            .relay
            .upward
            .frames
            .as_mut()
            .zip(self.relay.downward.frames.as_mut())?;
        let drain = self.client.worker().config().drain;
        let turn = |closure: &Closure| {
            closure.since
                + closure
                    .timeout
                    .unwrap_or(drain.timeout)
                    .mul_f32(self.turn / 2.0)
        };
        let (due, next) = match (downward.parted_at(), upward.parted_at()) {
            (None, _) if downward.is_parting() => (None, None),
            (None, _) => (
                Some(closures.iter().flatten().map(turn).min()?),
                Some((Parting::AtBoundary, Parting::AtClose)),
            ),
            (Some(told), None) => (
                Some(told + drain.quiet),
                Some((Parting::AtBoundary, Parting::AtBoundary)),
            ),
            (Some(_), Some(told)) => (Some(told + drain.quiet), None),
        };
        let is_cut = closures.iter().flatten().any(|closure| closure.cut);
        if is_cut || due.is_some_and(|due| self.alarm.poll(cx, due).is_ready()) {
            let code = self
                .client
                .listener
                .plan()
                .setup
                .config
                .websocket_close_code;
            if next.is_some_and(|(down, up)| downward.part(down, code) | upward.part(up, code)) {
                cx.waker().wake_by_ref();
            } else if has_parted || is_cut {
                return Some(Poll::Ready(if has_parted { End::Parted } else { End::Cut }));
            }
        }
        Some(Poll::Pending)
    }

    /// How long a link must be silent for this drain to close it.
    fn idle_close(&self, closure: &Closure) -> Option<Duration> {
        let drain = self.client.worker().config().drain;
        match self
            .pool
            .as_ref()
            .map(|pool| pool.setup().config.idle_close)
            .unwrap_or_default()
        {
            // With a very short timeout, a pause inside a reply must not pass for idleness.
            IdleClose::DrainTimeout => {
                Some(closure.timeout.unwrap_or(drain.timeout).max(drain.quiet))
            }
            IdleClose::After(silence) => Some(silence),
            IdleClose::Off => None,
        }
    }

    async fn hand_over(self) -> io::Result<()> {
        let Relay {
            client,
            backend,
            mut upward,
            mut downward,
        } = self.relay;
        upward.unpipe()?;
        downward.unpipe()?;
        let worker = self.client.worker();
        let sockets = vec![
            client.into_portable(worker).await?,
            backend.into_portable(worker).await?,
        ];
        let moved = Moved {
            backend: self.backend,
            pool: self.pool.map(|pool| pool.setup().name.clone()),
            upward,
            downward,
            client_spoke_last: self.client_spoke_last,
            silent_for: self.last_byte.elapsed(),
        };
        self.client.hand_over(Cargo::Tcp(moved), sockets).await
    }
}

impl End {
    fn as_str(&self) -> &'static str {
        match self {
            Self::Finished | Self::Parted => "closed",
            Self::Idle => "idle",
            Self::Cut => "cut",
            Self::Broken => "reset",
            Self::Superseded => "moved",
        }
    }
}

/// A link's state between two processes.
#[derive(Debug, Serialize, Deserialize)]
pub struct Moved {
    pub(super) backend: SocketAddr,
    pub(super) pool: Option<Name>,
    pub(super) upward: Flow,
    pub(super) downward: Flow,
    pub(super) client_spoke_last: bool,
    pub(super) silent_for: Duration,
}
