//! A pool, as one worker sees it: where leases come from.

use std::{
    cell::{Cell, RefCell},
    collections::hash_map::Entry,
    net::SocketAddr,
    rc::Rc,
    sync::Arc,
    time::Instant,
};

use rustc_hash::{FxBuildHasher, FxHashMap};
use tokio::{sync::Notify, time::timeout_at};

use super::{
    lanes::{Lanes, Wanted},
    upstream::Upstream,
    worker::Worker,
};
use crate::{
    config::{Balance, WhenEmpty},
    control::{PoolSetup, PoolView, Snapshot},
    drain::{Gate, Lease, Name, Work},
    pool::{Attempts, Share},
};

pub(super) struct Pool {
    worker: Rc<Worker>,
    view: RefCell<Arc<PoolView>>,
    upstreams: RefCell<FxHashMap<SocketAddr, Rc<Upstream>>>,
    serving: RefCell<Vec<(SocketAddr, Share)>>,
    lanes: RefCell<Lanes>,
    changed: Notify,
    queued: Cell<usize>,
}

/// Why work got no backend.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error("pool {0} has no healthy, open backend for this call")]
    Empty(Name),
    #[error("pool {0} has no backend, and its queue is full")]
    QueueFull(Name),
    /// A newer process has taken over, and the work must be relayed to it.
    #[error("this process has been replaced")]
    Superseded,
}

impl Pool {
    pub(super) fn new(worker: &Rc<Worker>, view: &Arc<PoolView>) -> Rc<Self> {
        let empty = PoolView {
            setup: view.setup.clone(),
            members: Vec::new(),
        };
        Rc::new(Self {
            worker: worker.clone(),
            view: RefCell::new(Arc::new(empty)),
            upstreams: RefCell::default(),
            serving: RefCell::default(),
            lanes: RefCell::new(Lanes::new(&[], Balance::default())),
            changed: Notify::new(),
            queued: Cell::new(0),
        })
    }

    pub(super) fn setup(&self) -> Arc<PoolSetup> {
        self.view.borrow().setup.clone()
    }

    /// Whether a registry has said which services its members export, so that calls should name theirs.
    pub(super) fn lists_services(&self) -> bool {
        self.lanes.borrow().lists_services()
    }

    /// Picks a backend and takes a lease on it, preferring one that the call has not tried.
    pub(super) fn lease(
        &self,
        wanted: Option<Wanted<'_>>,
        attempts: &Attempts,
        work: Work,
    ) -> Result<(Rc<Upstream>, Lease), Refusal> {
        if self.worker.is_superseded() {
            return Err(Refusal::Superseded);
        }
        let mut lanes = self.lanes.borrow_mut();
        let lane = lanes.select(wanted);
        let now = if attempts.is_first() {
            work.since
        } else {
            Instant::now()
        };
        let load = |upstream: &Rc<Upstream>| upstream.gate.leases();
        let untried = lane
            .pick(now, |upstream| !attempts.has_tried(upstream.address), load)
            .cloned();
        let picked = untried.or_else(|| {
            lane.pick(now, |upstream| !attempts.rules_out(upstream.address), load)
                .cloned()
        });
        let leased = picked.and_then(|upstream| Some((upstream.gate.lease(work)?, upstream)));
        leased
            .map(|(lease, upstream)| (upstream, lease))
            .ok_or_else(|| self.empty())
    }

    /// After [`Refusal::Empty`], waits for the pool to change if it holds calls. Then lease again.
    pub(super) async fn hold(
        &self,
        since: Instant,
        attempts: &mut Attempts,
    ) -> Result<(), Refusal> {
        let setup = self.setup();
        if setup.config.when_empty != WhenEmpty::Hold {
            return Err(self.empty());
        }
        if self.queued.get() >= self.worker.config().limits.queued {
            return Err(Refusal::QueueFull(setup.name.clone()));
        }
        let _place = Place::take(&self.queued);
        timeout_at(
            (since + setup.config.queue_timeout).into(),
            self.changed.notified(),
        )
        .await
        .map_err(|_| self.empty())?;
        attempts.forgive();
        Ok(())
    }

    /// [`Self::lease`], holding the call while the pool is empty if it is set to.
    pub(super) async fn acquire(
        &self,
        wanted: Option<Wanted<'_>>,
        attempts: &mut Attempts,
        work: &Work,
    ) -> Result<(Rc<Upstream>, Lease), Refusal> {
        loop {
            match self.lease(wanted, attempts, work.clone()) {
                Err(Refusal::Empty(_)) => Box::pin(self.hold(work.since, attempts)).await?,
                leased => return leased,
            }
        }
    }

    pub(super) fn update(
        &self,
        view: &Arc<PoolView>,
        snapshot: &Snapshot,
        gates: &FxHashMap<SocketAddr, Rc<Gate>>,
    ) {
        let relisted = !Arc::ptr_eq(&self.view.replace(view.clone()), view);
        let mut upstreams = self.upstreams.borrow_mut();
        if relisted {
            let mut old = std::mem::replace(
                &mut *upstreams,
                FxHashMap::with_capacity_and_hasher(view.members.len(), FxBuildHasher),
            );
            for member in &view.members {
                let kept = match old.entry(member.address) {
                    Entry::Occupied(entry) if entry.get().try_update(&view.setup, member) => {
                        Some(entry.remove())
                    }
                    _ => None,
                };
                let new = || {
                    Some(Upstream::new(
                        &self.worker,
                        gates.get(&member.address)?,
                        &view.setup,
                        member,
                    ))
                };
                upstreams.extend(kept.or_else(new).map(|upstream| (member.address, upstream)));
            }
            old.into_values().for_each(|upstream| upstream.retire());
        }
        let serving: Vec<_> = snapshot.serving(view).collect();
        let shares = || {
            serving
                .iter()
                .map(|(member, share)| (member.address, *share))
        };
        if relisted || !shares().eq(self.serving.borrow().iter().copied()) {
            self.serving.replace(shares().collect());
            let seated = serving.iter().filter_map(|(member, share)| {
                Some((*member, upstreams.get(&member.address)?, *share))
            });
            self.lanes.replace(Lanes::new(
                &seated.collect::<Vec<_>>(),
                view.setup.config.balance,
            ));
        } else if !snapshot.standby {
            return;
        }
        self.changed.notify_waiters();
    }

    /// The pool has left the configuration.
    pub(super) fn dissolve(&self) {
        self.lanes.replace(Lanes::new(&[], Balance::default()));
        self.upstreams
            .take()
            .into_values()
            .for_each(|upstream| upstream.retire());
    }

    fn empty(&self) -> Refusal {
        Refusal::Empty(self.setup().name.clone())
    }
}

/// A place in the queue of held calls.
struct Place<'a>(&'a Cell<usize>);

impl<'a> Place<'a> {
    fn take(queued: &'a Cell<usize>) -> Self {
        queued.set(queued.get() + 1);
        Self(queued)
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.set(self.0.get() - 1);
    }
}
