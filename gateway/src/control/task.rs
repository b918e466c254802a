//! The control task itself: it feeds the drain core, and carries out what the core decides.

use std::{
    collections::{BTreeMap, VecDeque},
    future::poll_fn,
    mem,
    net::SocketAddr,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use futures_util::future::OptionFuture;
use tokio::{
    sync::{broadcast, mpsc, oneshot, watch},
    time::sleep_until,
};

use super::{
    Census, Event, Intent, Judgement, ListenerEntry, ListenerSetup, PoolView, Setup, Snapshot,
    disk::Draft,
    event,
    health::Checkers,
    membership::Membership,
    requests::Waiting,
    succession::{Owed, Role},
};
use crate::{
    config::WhenEmpty,
    drain::{
        Core, Holder, Layout, Name, Order, PoolLayout, Reason, Report, State, Subject, Until,
        Verdict,
    },
    pool::Member,
};

pub(super) enum Command {
    Report(Holder, Report),
    Run(Box<dyn FnOnce(&mut Task) + Send>),
}
pub(super) type Observer = Box<dyn FnMut(&Arc<Snapshot>) + Send>;

/// Where the task's decisions go.
pub(super) struct Outlets {
    pub(super) snapshots: watch::Sender<Arc<Snapshot>>,
    pub(super) drafts: watch::Sender<Draft>,
    pub(super) events: broadcast::Sender<Event>,
}

pub(super) struct Task {
    pub(super) core: Core,
    pub(super) inquiries: BTreeMap<Holder, mpsc::Sender<oneshot::Sender<Census>>>,
    pub(super) observers: Vec<Observer>,
    pub(super) verdicts: VecDeque<Judgement>,
    pub(super) setup: Setup,
    /// With those that left the configuration and are still draining.
    listeners: BTreeMap<Name, Arc<ListenerSetup>>,
    pub(super) pools: BTreeMap<Name, Arc<PoolView>>,
    pub(super) membership: Membership,
    pub(super) waiting: BTreeMap<Subject, Waiting>,
    pub(super) unannounced: Vec<(Subject, String, Verdict)>,
    pub(super) checkers: Checkers,
    pub(super) outlets: Outlets,
    pub(super) role: Role,
    pub(super) may_accept: bool,
}

impl Task {
    pub(super) fn new(setup: Setup, checkers: Checkers, outlets: Outlets) -> Self {
        Self {
            core: Core::new(std::process::id(), Instant::now()),
            inquiries: BTreeMap::new(),
            observers: Vec::new(),
            verdicts: VecDeque::new(),
            setup,
            listeners: BTreeMap::new(),
            pools: BTreeMap::new(),
            membership: Membership::default(),
            waiting: BTreeMap::new(),
            unannounced: Vec::new(),
            checkers,
            outlets,
            role: Role::Standby,
            may_accept: false,
        }
    }

    pub(super) async fn run(mut self, mut commands: mpsc::UnboundedReceiver<Command>) {
        let mut batch = Vec::new();
        let (mut wake_at, mut seen) = (None, 0);
        loop {
            self.publish_changes();
            if seen != self.last_draft() {
                seen = self.last_draft();
                wake_at = self.core.poll_timeout(Instant::now());
            }
            let due = wake_at.filter(|_| self.role.publishes());
            let timer = OptionFuture::from(due.map(|at: Instant| sleep_until(at.into())));
            tokio::select! {
                _ = commands.recv_many(&mut batch, 1024) => {}
                Some(()) = timer => self.core.handle_timeout(Instant::now()),
            }
            self.deliver_verdicts();
            let only_reports = batch
                .iter()
                .all(|command| matches!(command, Command::Report(..)));
            for command in batch.drain(..) {
                match command {
                    Command::Report(holder, report) => self.handle_report(holder, report),
                    Command::Run(command) => command(&mut self),
                }
                self.deliver_verdicts();
            }
            if only_reports && !self.unannounced.is_empty() {
                // The operator hears first. Logging and publishing still come before their next request.
                let_others_run().await;
            }
        }
    }

    /// The number of the last snapshot that the disk was given.
    pub(super) fn last_draft(&self) -> u64 {
        self.outlets.drafts.borrow().snapshot.number
    }

    pub(super) fn reload(&mut self, setup: Setup) {
        let now = Instant::now();
        let order = Order {
            reason: Reason::Unlisted,
            until: Until::Resume,
            timeout: setup.config.drain.timeout,
            force: true,
        };
        for name in self
            .setup
            .listeners
            .keys()
            .filter(|name| !setup.listeners.contains_key(*name))
        {
            // A forced drain is never refused.
            _ = self
                .core
                .handle_drain(&[Subject::Listener(name.clone())], order, now);
        }
        for name in setup.listeners.keys().filter(|name| {
            self.listeners.contains_key(*name) && !self.setup.listeners.contains_key(*name)
        }) {
            self.core
                .handle_resume(&Subject::Listener(name.clone()), &[Reason::Unlisted], now);
        }
        self.listeners.extend(setup.listeners.clone());
        self.pools.extend(
            setup
                .pools
                .iter()
                .map(|(name, pool)| (name.clone(), Arc::new(self.membership.view(pool)))),
        );
        self.setup = setup;
        self.lay_out();
    }

    pub(super) fn handle_discovered(&mut self, pool: &Name, members: Vec<Member>) {
        self.membership.discovered.insert(pool.clone(), members);
        self.refresh(pool);
    }

    fn handle_report(&mut self, holder: Holder, report: Report) {
        match &self.role {
            Role::Retired(owed) => _ = owed.send(Owed::Report(holder, report)),
            _ => self.core.handle_report(holder, report, Instant::now()),
        }
    }

    pub(super) fn handle_read_only(&mut self, backend: SocketAddr) {
        if let Role::Frozen(owed) | Role::Retired(owed) = &self.role {
            _ = owed.send(Owed::ReadOnly(backend));
        }
        if self.core.handle_read_only(backend) {
            tracing::info!(address = %backend, "backend sent READONLY; draining it until it restarts");
        }
    }

    pub(super) fn detach(&mut self, holder: Holder) {
        self.inquiries.remove(&holder);
        self.core.remove_holder(holder, Instant::now());
    }

    pub(super) fn refresh(&mut self, pool: &Name) {
        if let Some(view) = self.pools.get_mut(pool) {
            *view = Arc::new(self.membership.view(&view.setup));
            self.lay_out();
        }
    }

    fn lay_out(&mut self) {
        // A pool that left the configuration serves on while a draining listener still needs it.
        let needed = |name: &Name| {
            self.listeners
                .values()
                .any(|listener| listener.config.pools().any(|pool| pool == name))
        };
        self.pools
            .retain(|name, _| self.setup.pools.contains_key(name) || needed(name));
        let pool = |view: &PoolView| PoolLayout {
            members: view
                .members
                .iter()
                .map(|member| (member.address, view.warmup_of(member)))
                .collect(),
            min_active: view.setup.config.min_active,
            holds_calls: view.setup.config.when_empty == WhenEmpty::Hold,
        };
        let layout = Layout {
            pools: self
                .pools
                .iter()
                .map(|(name, view)| (name.clone(), pool(view)))
                .collect(),
            listeners: self
                .listeners
                .iter()
                .map(|(name, listener)| (name.clone(), listener.config.pools().cloned().collect()))
                .collect(),
            complete: self
                .setup
                .pools
                .values()
                .all(|pool| self.membership.is_complete(pool)),
        };
        self.core.handle_layout(layout, Instant::now());
    }

    pub(super) fn publish_changes(&mut self) {
        while self.role.publishes() && self.core.poll_change(Instant::now()) {
            self.deliver_verdicts();
            self.publish();
        }
        for (subject, by, verdict) in mem::take(&mut self.unannounced) {
            self.announce(subject, by, verdict);
        }
    }

    fn publish(&mut self) {
        let old = self.outlets.snapshots.borrow().clone();
        let entry = |(name, view): (Name, _)| {
            Some((
                name.clone(),
                ListenerEntry {
                    setup: self.listeners.get(&name)?.clone(),
                    view,
                },
            ))
        };
        let new = Arc::new(Snapshot {
            number: old.number + 1,
            config: self.setup.config.clone(),
            backends: self.core.backends(Instant::now()).collect(),
            pools: self.pools.clone(),
            listeners: self.core.listeners().filter_map(entry).collect(),
            booted: self.may_accept && self.core.has_booted(),
            standby: !matches!(self.role, Role::Leading),
        });
        self.observers.iter_mut().for_each(|observe| observe(&new));
        self.outlets.snapshots.send_replace(new.clone());
        let intent = Arc::new(Intent::of(
            &new,
            &self.membership.amendments,
            Reason::is_intent,
        ));
        self.outlets.drafts.send_replace(Draft {
            intent,
            snapshot: new.clone(),
        });
        self.checkers.assign(&old, &new);
        event::changes(&old, &new).for_each(|event| _ = self.outlets.events.send(event));

        let is_gone = |entry: &ListenerEntry| {
            entry.view.state == State::Drained && entry.view.reasons.contains(Reason::Unlisted)
        };
        if new.listeners.values().any(is_gone) {
            self.listeners
                .retain(|name, _| !new.listeners.get(name).is_some_and(is_gone));
            self.lay_out();
        }
    }
}

/// Goes behind the tasks that are ready now. Tokio's `yield_now` would also let new I/O go first.
async fn let_others_run() {
    let mut queued = false;
    let step = |cx: &mut Context<'_>| {
        if mem::replace(&mut queued, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    };
    poll_fn(step).await;
}
