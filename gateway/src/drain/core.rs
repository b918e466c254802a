//! All intent: which subjects are closed, why, and what follows from it.

use std::{
    collections::BTreeMap,
    mem,
    net::SocketAddr,
    time::{Duration, Instant},
};

use rustc_hash::FxHashMap;

use super::{
    BackendView, Check, Closure, Holder, Layout, Name, Reason, Reasons, Report, Serving, State,
    Subject, Until, Verdict, backend::Backend, ledger::Ledger,
};

/// How long a backend that left stays known, so that a drain that crossed its leaving gets a verdict.
const REMEMBERED: Duration = Duration::from_secs(120);
/// How long a start waits for registries and first checks.
const BOOT: Duration = Duration::from_secs(5);

/// The state machine behind the control task.
///
/// Feed it with the `handle_*` methods, passing a time that never goes back. Then call
/// [`Self::poll_change`] and, if that is true, publish the views. Take verdicts from
/// [`Self::poll_verdict`], and call [`Self::handle_timeout`] at [`Self::poll_timeout`].
pub struct Core {
    layout: Layout,
    backends: BTreeMap<SocketAddr, Backend>,
    listeners: BTreeMap<Name, Reasons>,
    ledger: Ledger,
    booting_until: Option<Instant>,
    changed: bool,
}

impl Core {
    /// Rounds are numbered from `process`, so that those of a successor never repeat these.
    pub fn new(process: u32, now: Instant) -> Self {
        Self {
            layout: Layout::default(),
            backends: BTreeMap::new(),
            listeners: BTreeMap::new(),
            ledger: Ledger::new(process),
            booting_until: Some(now + BOOT),
            changed: true,
        }
    }

    pub fn handle_layout(&mut self, layout: Layout, now: Instant) {
        let mut listed = FxHashMap::<SocketAddr, Duration>::default();
        for (address, warmup) in layout.pools.values().flat_map(|pool| &pool.members) {
            let longest = listed.entry(*address).or_default();
            *longest = (*longest).max(*warmup);
        }
        for (address, backend) in &mut self.backends {
            let warmup = listed.remove(address);
            backend.warmup = warmup.unwrap_or_default();
            backend.set_listed(warmup.is_some(), now);
        }
        for (address, warmup) in listed {
            self.backends
                .entry(address)
                .or_insert(Backend::new(now))
                .warmup = warmup;
        }
        for (name, _) in self
            .listeners
            .extract_if(.., |name, _| !layout.listeners.contains_key(name))
        {
            self.ledger.reopen(&Subject::Listener(name), now);
        }
        for name in layout.listeners.keys() {
            self.listeners.entry(name.clone()).or_default();
        }
        self.layout = layout;
        self.changed = true;
    }

    /// Restores reasons that an earlier process held. Call it before the first layout.
    pub fn restore(&mut self, subject: &Subject, reasons: &Reasons, now: Instant) {
        let held = self.reasons_mut(subject, now);
        reasons
            .iter()
            .for_each(|(reason, term)| held.add(reason, term));
    }

    /// Continues a backend's service, and its ramp, from the process that this one replaces.
    pub fn restore_serving(&mut self, address: SocketAddr, serving: Option<Serving>, now: Instant) {
        let backend = self
            .backends
            .entry(address)
            .or_insert_with(|| Backend::new(now));
        (backend.serving, backend.healthy, backend.checked) = (serving, serving.is_some(), true);
    }

    /// Closes the subjects and asks for a verdict on each. A refusal changes nothing.
    pub fn handle_drain(
        &mut self,
        subjects: &[Subject],
        order: Order,
        now: Instant,
    ) -> Result<(), BelowMinimum> {
        let is_lost = |address: &SocketAddr| {
            subjects.contains(&Subject::Backend(*address)) && self.is_available(address)
        };
        if !order.force {
            for (name, pool) in &self.layout.pools {
                let lost = pool.addresses().filter(is_lost).count();
                let left = pool
                    .addresses()
                    .filter(|address| self.is_available(address))
                    .count()
                    - lost;
                if lost > 0 && left < pool.min_active {
                    return Err(BelowMinimum {
                        pool: name.clone(),
                        left,
                        min_active: pool.min_active,
                    });
                }
            }
        }
        let mut lost = Vec::new();
        for subject in subjects {
            if let Subject::Backend(address) = subject
                && self.is_available(address)
            {
                lost.push(*address);
            }
            self.reasons_mut(subject, now)
                .add(order.reason, order.until.into());
            self.ledger.request(subject, order.timeout, now);
        }
        if order.reason.is_intent() {
            self.drain_emptied_listeners(&lost, order.timeout, now);
        }
        self.changed = true;
        Ok(())
    }

    /// Asks for a verdict on a subject that is closed already.
    pub fn request(&mut self, subject: &Subject, timeout: Duration, now: Instant) {
        self.ledger.request(subject, timeout, now);
        self.changed = true;
    }

    /// Lifts the given reasons. A backend then serves once a new check has passed.
    pub fn handle_resume(&mut self, subject: &Subject, lifted: &[Reason], now: Instant) {
        self.reasons_mut(subject, now)
            .lift(|reason, _| lifted.contains(&reason));
        if let Subject::Backend(address) = subject
            && let Some(backend) = self.backends.get_mut(address)
        {
            backend.recheck(now);
        }
        self.changed = true;
        // A drain that follows at once must not join the one that this ends.
        self.reconcile(now);
    }

    /// Makes an address known that no pool lists, so that it can be drained before it is listed.
    pub fn introduce(&mut self, address: SocketAddr, now: Instant) {
        self.backends.entry(address).or_insert_with(|| {
            let mut backend = Backend::new(now);
            backend.set_listed(false, now);
            backend
        });
        self.changed = true;
    }

    /// Returns whether this is news.
    pub fn handle_read_only(&mut self, address: SocketAddr) -> bool {
        let Some(backend) = self.backends.get_mut(&address) else {
            return false;
        };
        let news = !backend.reasons.contains(Reason::ReadOnly);
        backend.reasons.add(Reason::ReadOnly, Until::Restart.into());
        self.changed = true;
        news
    }

    pub fn handle_check(
        &mut self,
        address: SocketAddr,
        check: Check,
        began: Instant,
        now: Instant,
    ) {
        let Some(backend) = self.backends.get_mut(&address) else {
            return;
        };
        let first = self.booting_until.is_some() && !backend.checked;
        let before = backend.clone();
        backend.handle_check(
            check,
            began,
            if first {
                Serving::FromStart
            } else {
                Serving::Since(now)
            },
            now,
        );
        self.changed |= before != *backend;
    }

    pub fn handle_report(&mut self, holder: Holder, report: Report, now: Instant) {
        self.changed |= self.ledger.handle_report(holder, report, now);
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.ledger.judge_all(now);
        self.changed = true;
    }

    pub fn add_holder(&mut self, holder: Holder) {
        self.ledger.add_holder(holder);
        self.changed = true;
    }

    /// For a holder that is known to hold nothing any more, such as a process that has exited.
    pub fn remove_holder(&mut self, holder: Holder, now: Instant) {
        self.ledger.remove_holder(holder, now);
        self.changed = true;
    }

    /// Whether the views may have changed since the last call.
    pub fn poll_change(&mut self, now: Instant) -> bool {
        if self.changed {
            self.reconcile(now);
        }
        mem::take(&mut self.changed)
    }

    pub fn poll_verdict(&mut self) -> Option<(Subject, Verdict)> {
        self.ledger.poll_verdict()
    }

    pub fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        let backends = self.backends.values();
        let upkeep = backends.filter_map(|backend| {
            backend
                .warm_at()
                .or(backend.unlisted_since.map(|since| since + REMEMBERED))
        });
        upkeep
            .filter(|at| *at > now)
            .chain(self.booting_until)
            .chain(self.ledger.poll_timeout())
            .min()
    }

    pub fn deadline(&self, subject: &Subject) -> Option<Instant> {
        self.ledger.closure(subject)?.deadline()
    }

    pub fn knows(&self, subject: &Subject) -> bool {
        match subject {
            Subject::Backend(address) => self.backends.contains_key(address),
            Subject::Listener(name) => self.listeners.contains_key(name),
        }
    }

    /// Whether registries have answered and first checks have run.
    pub fn has_booted(&self) -> bool {
        self.booting_until.is_none()
    }

    pub fn backends(&self, now: Instant) -> impl Iterator<Item = (SocketAddr, BackendView)> {
        self.backends.iter().map(move |(address, backend)| {
            let subject = Subject::Backend(*address);
            let closure = self.ledger.closure(&subject);
            let state = match (closure, backend.serving) {
                (Some(_), _) => self.closed_state(&subject),
                (None, None) => State::Starting,
                (None, Some(_)) if backend.warm_at().is_some_and(|at| now < at) => State::Warming,
                (None, Some(_)) => State::Active,
            };
            let view = BackendView {
                state,
                healthy: backend.healthy,
                checked: backend.checked,
                check_error: backend.check_error.clone(),
                reasons: backend.reasons.clone(),
                serving: backend.serving,
                closure: closure.filter(|_| backend.behind.is_empty()),
                fenced: closure.is_some() && self.ledger.is_fenced(&subject),
            };
            (*address, view)
        })
    }

    pub fn listeners(&self) -> impl Iterator<Item = (Name, ListenerView)> {
        self.listeners.iter().map(|(name, reasons)| {
            let subject = Subject::Listener(name.clone());
            let closure = self.ledger.closure(&subject);
            let state = closure.map_or(State::Active, |_| self.closed_state(&subject));
            (
                name.clone(),
                ListenerView {
                    state,
                    reasons: reasons.clone(),
                    closure,
                },
            )
        })
    }

    /// Notices go out before the last backend closes, so that calls crossing them are served.
    fn drain_emptied_listeners(&mut self, lost: &[SocketAddr], timeout: Duration, now: Instant) {
        for name in self.layout.listeners.keys() {
            let members = || self.layout.members_behind(name);
            let last: Vec<_> = members().filter(|address| lost.contains(address)).collect();
            if last.is_empty()
                || self.layout.holds_calls(name)
                || members().any(|address| self.is_available(&address))
            {
                continue;
            }
            self.listeners
                .entry(name.clone())
                .or_default()
                .set(Reason::Emptied, true);
            self.ledger
                .request(&Subject::Listener(name.clone()), timeout, now);
            for address in last {
                self.backends
                    .entry(address)
                    .and_modify(|backend| backend.behind.push(name.clone()));
            }
        }
    }

    /// Derives everything that follows from the reasons.
    fn reconcile(&mut self, now: Instant) {
        self.reconcile_listeners(now);
        let Self {
            backends,
            ledger,
            layout,
            ..
        } = self;
        backends.retain(|address, backend| {
            let subject = Subject::Backend(*address);
            if layout.complete && backend.unlisted_since.is_some() {
                backend.reasons.lift(|_, term| term.until == Until::Gone);
            }
            if backend.reasons.is_empty() {
                backend.behind.clear();
                ledger.reopen(&subject, now);
                return true;
            }
            ledger.close(&subject, now);
            let cut = ledger.closure(&subject).is_some_and(|closure| closure.cut);
            backend.behind.retain(|name| {
                let listener = Subject::Listener(name.clone());
                let waiting =
                    !cut && ledger.closure(&listener).is_some() && !ledger.is_settled(&listener);
                if !waiting {
                    ledger.carry(&listener, &subject);
                }
                waiting
            });
            if backend.behind.is_empty() {
                backend.serving = None;
            }
            let expired = backend
                .unlisted_since
                .is_some_and(|since| since + REMEMBERED <= now);
            let forgotten = expired && !backend.reasons.has_intent() && ledger.is_settled(&subject);
            if forgotten {
                ledger.reopen(&subject, now);
            }
            !forgotten
        });
        let all_checked = || {
            self.backends
                .values()
                .all(|backend| backend.checked || backend.unlisted_since.is_some())
        };
        if self
            .booting_until
            .is_some_and(|until| until <= now || self.layout.complete && all_checked())
        {
            self.booting_until = None;
        }
    }

    fn reconcile_listeners(&mut self, now: Instant) {
        for (name, reasons) in &mut self.listeners {
            let members = || {
                self.layout
                    .members_behind(name)
                    .filter_map(|address| self.backends.get(&address))
            };
            if self.layout.holds_calls(name) || members().any(Backend::is_available) {
                reasons.set(Reason::Emptied, false);
            } else if members().next().is_some()
                && members().all(|backend| backend.reasons.has_intent())
            {
                reasons.set(Reason::Emptied, true);
            }
            let subject = Subject::Listener(name.clone());
            if reasons.is_empty() {
                self.ledger.reopen(&subject, now);
            } else {
                self.ledger.close(&subject, now);
            }
        }
    }

    fn closed_state(&self, subject: &Subject) -> State {
        if self.ledger.is_settled(subject) {
            State::Drained
        } else {
            State::Draining
        }
    }

    fn is_available(&self, address: &SocketAddr) -> bool {
        self.backends
            .get(address)
            .is_some_and(Backend::is_available)
    }

    fn reasons_mut(&mut self, subject: &Subject, now: Instant) -> &mut Reasons {
        match subject {
            Subject::Listener(name) => self.listeners.entry(name.clone()).or_default(),
            Subject::Backend(address) => {
                &mut self
                    .backends
                    .entry(*address)
                    .or_insert_with(|| Backend::new(now))
                    .reasons
            }
        }
    }
}

/// The terms of a requested drain.
#[derive(Clone, Copy, Debug)]
pub struct Order {
    pub reason: Reason,
    pub until: Until,
    pub timeout: Duration,
    /// Ignore `min_active`.
    pub force: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ListenerView {
    pub state: State,
    pub reasons: Reasons,
    pub closure: Option<Closure>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "this would leave pool {pool} with {left} healthy, open backends, below its min_active of {min_active}; \
     use force to drain anyway"
)]
pub struct BelowMinimum {
    pub pool: Name,
    pub left: usize,
    pub min_active: usize,
}
