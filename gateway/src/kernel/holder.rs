//! The kernel's say in each verdict: whether any connection bypasses the gateway.

use std::{mem, net::SocketAddr, sync::Arc, time::Instant};

use anyhow::{Context, Result, bail};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    Plane,
    plan::Plan,
    scan::{Adopted, End, Found, Scan, Target, listens_everywhere},
    survey::{Question, Survey},
};
use crate::{
    control::{Reporter, Snapshot},
    drain::{Blocker, Closure, Holder, Report, Round, Standing, Subject, Tally},
};

/// Each change of standing republishes the snapshot. After this many in a round, as under a stream
/// of short connections, only a tick reports a backend clear.
const RESTLESS: u32 = 8;

/// The drains that a survey is to name the blockers of, in the order of its questions.
pub(super) type Rounds = Vec<(SocketAddr, Round)>;

/// Keeps the kernel's tables in step with the snapshots, and reports on each round.
///
/// It never blocks. Slow work goes out through [`Self::poll_scan`] and [`Self::poll_naming`], and
/// its results come back through the `handle_*` methods.
pub(super) struct KernelHolder {
    plane: Plane,
    reporter: Reporter,
    snapshot: Arc<Snapshot>,
    backends: FxHashMap<SocketAddr, Backend>,
    /// Closed backends that only an adopted socket holds. No event will say when it closes.
    polled: FxHashSet<SocketAddr>,
    /// Backends whose verdict is waiting for the names of its blockers.
    unnamed: Vec<SocketAddr>,
    scan_wanted: bool,
    ramping: bool,
    /// Why the counts cannot be trusted at present. Each tick tries to mend it.
    fault: Option<String>,
}

#[derive(Default)]
struct Backend {
    healthy: bool,
    adopted: Adoption,
    drain: Option<Drain>,
}

#[derive(Default)]
enum Adoption {
    #[default]
    Due,
    Scanning,
    Done(Found),
}

struct Drain {
    closure: Closure,
    /// Whether the last report said that it was clear. Silence says that it is not.
    clear: bool,
    changes: u32,
    named: bool,
}

impl KernelHolder {
    pub(super) fn new(plane: Plane, reporter: Reporter) -> Self {
        Self {
            plane,
            reporter,
            snapshot: Arc::default(),
            backends: FxHashMap::default(),
            polled: FxHashSet::default(),
            unnamed: Vec::new(),
            scan_wanted: false,
            ramping: false,
            fault: None,
        }
    }

    pub(super) fn handle_snapshot(&mut self, snapshot: &Arc<Snapshot>) {
        self.snapshot = snapshot.clone();
        self.attempt(Self::write_routes);

        let (mut inspect, mut judge) = (Vec::new(), Vec::new());
        for (&address, view) in &snapshot.backends {
            let backend = self.backends.entry(address).or_default();
            self.scan_wanted |= matches!(backend.adopted, Adoption::Due);
            let came_up = !mem::replace(&mut backend.healthy, view.healthy) && view.healthy;
            let began = match (&mut backend.drain, view.closure) {
                (Some(drain), Some(closure)) if drain.closure.round == closure.round => {
                    if mem::replace(&mut drain.closure, closure) != closure {
                        judge.push(address);
                    }
                    false
                }
                (drain, closure) => {
                    *drain = closure.map(|closure| Drain {
                        closure,
                        clear: false,
                        changes: 0,
                        named: false,
                    });
                    judge.extend(closure.map(|_| address));
                    closure.is_some()
                }
            };
            if came_up || began {
                inspect.push(address);
            }
        }
        if self.backends.len() > snapshot.backends.len() {
            self.backends
                .retain(|address, _| snapshot.backends.contains_key(address));
        }
        if !inspect.is_empty() {
            self.attempt(|holder| holder.inspect(inspect));
        }
        judge
            .into_iter()
            .for_each(|address| self.judge(address, RESTLESS));
    }

    /// The programs say that this slot's counts have changed.
    pub(super) fn handle_change(&mut self, slot: u32) {
        if let Ok(address) = self.plane.routes.address(slot) {
            self.judge(address, RESTLESS);
        }
    }

    /// The ring was full, so any count may have changed unannounced.
    pub(super) fn handle_overflow(&mut self) {
        self.judge_where(|_| true);
    }

    pub(super) fn is_polling(&self) -> bool {
        !self.polled.is_empty()
    }

    pub(super) fn handle_poll(&mut self) {
        mem::take(&mut self.polled)
            .into_iter()
            .for_each(|address| self.judge(address, RESTLESS));
    }

    pub(super) fn handle_tick(&mut self) {
        let fault = self.fault.take();
        if fault.is_some() {
            self.attempt(|holder| holder.inspect(holder.backends.keys().copied().collect()));
        } else {
            self.attempt(Self::refresh_cgroups);
        }
        if fault.is_some() || self.ramping {
            self.attempt(Self::write_routes);
        }
        self.judge_where(|drain| !drain.clear);
    }

    /// Call it again only after [`Self::handle_scan`].
    pub(super) fn poll_scan(&mut self) -> Option<Scan> {
        if self.fault.is_some() || !mem::take(&mut self.scan_wanted) {
            return None;
        }
        let routes = &self.plane.routes;
        let due = self
            .backends
            .iter_mut()
            .filter(|(_, backend)| matches!(backend.adopted, Adoption::Due));
        let targets = due.filter_map(|(&address, backend)| {
            let slot = routes.slot(address)?;
            backend.adopted = Adoption::Scanning;
            Some(Target {
                address,
                slot,
                wildcard: routes.has_wildcard(address),
            })
        });
        let backends: Vec<_> = targets.collect();
        (!backends.is_empty()).then(|| Scan {
            backends,
            watched: self.plane.watchlist.directories(),
            gateway: self.plane.gateway_cgroup,
        })
    }

    pub(super) fn handle_scan(&mut self, result: Result<FxHashMap<SocketAddr, Found>>) {
        let mut findings = self
            .attempt(|_| result.context("cannot list sockets"))
            .unwrap_or_default();
        for (address, backend) in &mut self.backends {
            // One that fell due again meanwhile needs a later scan than this.
            if matches!(backend.adopted, Adoption::Scanning) {
                backend.adopted = findings
                    .remove(address)
                    .map_or(Adoption::Due, Adoption::Done);
                self.scan_wanted |= matches!(backend.adopted, Adoption::Due);
            }
        }
        self.judge_where(|_| true);
    }

    pub(super) fn poll_naming(&mut self) -> Option<(Rounds, Vec<Question>)> {
        let unnamed = mem::take(&mut self.unnamed).into_iter();
        let asked = unnamed.filter_map(|address| {
            let round = self.backends.get(&address)?.drain.as_ref()?.closure.round;
            Some(((address, round), self.question(address)?))
        });
        let (rounds, questions): (Rounds, _) = asked.unzip();
        (!rounds.is_empty()).then_some((rounds, questions))
    }

    pub(super) fn handle_naming(&mut self, rounds: Rounds, survey: Result<Survey>) {
        let names: Vec<_> = match survey.context("cannot name the connections that hold it") {
            Ok(survey) => survey.answers.into_iter().map(|it| it.blockers).collect(),
            Err(error) => {
                vec![vec![Blocker::new(Holder::Kernel, format!("{error:#}"))]; rounds.len()]
            }
        };
        for ((address, round), mut blockers) in rounds.into_iter().zip(names) {
            self.judge(address, u32::MAX);
            let drain = self
                .backends
                .get(&address)
                .and_then(|backend| backend.drain.as_ref());
            if drain.is_some_and(|drain| drain.closure.round == round && !drain.clear) {
                if blockers.is_empty() {
                    blockers.push(Blocker::new(
                        Holder::Kernel,
                        "short connections that bypass the gateway",
                    ));
                }
                report(&self.reporter, address, round, Standing::Held(blockers));
            }
        }
    }

    pub(super) fn census(&self) -> Vec<Question> {
        self.backends
            .keys()
            .filter_map(|address| self.question(*address))
            .collect()
    }

    /// Forgets the adopted sockets that a survey found closed.
    pub(super) fn handle_gone(&mut self, cookies: &FxHashSet<u64>) {
        for backend in self.backends.values_mut() {
            if let Adoption::Done(found) = &mut backend.adopted {
                found
                    .sockets
                    .retain(|adopted| !cookies.contains(&adopted.socket.cookie));
            }
        }
    }

    fn question(&self, address: SocketAddr) -> Option<Question> {
        let backend = self.backends.get(&address)?;
        let adopted = match &backend.adopted {
            Adoption::Done(found) => found.sockets.clone(),
            Adoption::Due | Adoption::Scanning => Vec::new(),
        };
        let slot = self.plane.routes.slot(address)?;
        Some(Question {
            address,
            slot,
            adopted,
            closed: backend.drain.is_some(),
        })
    }

    fn write_routes(&mut self) -> Result<()> {
        let plan = Plan::new(&self.snapshot, Instant::now());
        self.ramping = plan.ramping;
        self.plane
            .routes
            .apply(&plan)
            .context("cannot write the kernel's tables")
    }

    /// Looks again at where these backends run and listen, which a restart may have changed.
    fn inspect(&mut self, backends: Vec<SocketAddr>) -> Result<()> {
        self.refresh_cgroups()?;
        for address in backends {
            if let Some(everywhere) = listens_everywhere(&mut self.plane.diag, address)?
                && self.plane.routes.set_wildcard(address, everywhere)?
            {
                self.backends
                    .entry(address)
                    .and_modify(|backend| backend.adopted = Adoption::Due);
                self.scan_wanted = true;
            }
        }
        Ok(())
    }

    fn refresh_cgroups(&mut self) -> Result<()> {
        let changed = self.plane.watchlist.refresh();
        // It may have attached to some before it failed.
        if !matches!(changed, Ok(false)) {
            self.backends
                .values_mut()
                .for_each(|backend| backend.adopted = Adoption::Due);
            self.scan_wanted = true;
        }
        changed.map(drop)
    }

    fn attempt<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Option<T> {
        step(self)
            .map_err(|error| self.fault = Some(format!("{error:#}")))
            .ok()
    }

    fn judge_where(&mut self, wanted: impl Fn(&Drain) -> bool) {
        let chosen = self
            .backends
            .iter()
            .filter(|(_, backend)| backend.drain.as_ref().is_some_and(&wanted));
        for address in chosen.map(|(address, _)| *address).collect::<Vec<_>>() {
            self.judge(address, u32::MAX);
        }
    }

    /// Reports any change of standing, but a clearing only among the round's first `most` changes.
    fn judge(&mut self, address: SocketAddr, most: u32) {
        if self
            .backends
            .get(&address)
            .is_none_or(|backend| backend.drain.is_none())
        {
            return;
        }
        let verdict = self.is_clear(address);
        let Some(Backend {
            drain: Some(drain),
            adopted,
            ..
        }) = self.backends.get_mut(&address)
        else {
            return;
        };
        let clear = matches!(verdict, Ok(true));
        let round = drain.closure.round;
        if clear != drain.clear && (!clear || drain.changes < most) {
            (drain.clear, drain.changes) = (clear, drain.changes.saturating_add(1));
            report(
                &self.reporter,
                address,
                round,
                if clear {
                    Standing::Clear
                } else {
                    Standing::Busy
                },
            );
        }
        // Names cost a search of /proc, so they wait until a verdict needs them.
        if !drain.clear && drain.closure.cut && !drain.named {
            if let Err(error) = verdict {
                drain.named = true;
                let blocker = Blocker::new(Holder::Kernel, format!("{error:#}"));
                report(
                    &self.reporter,
                    address,
                    round,
                    Standing::Held(vec![blocker]),
                );
            } else if matches!(adopted, Adoption::Done(_)) {
                drain.named = true;
                self.unnamed.push(address);
            }
        }
    }

    fn is_clear(&mut self, address: SocketAddr) -> Result<bool> {
        if let Some(fault) = &self.fault {
            bail!("{fault}");
        }
        let slot = self
            .plane
            .routes
            .slot(address)
            .context("the kernel's table of backends is full")?;
        let counts = self.plane.ledger.counts(slot)?;
        let adoption = &mut self.backends.entry(address).or_default().adopted;
        let Adoption::Done(found) = adoption else {
            return Ok(false);
        };
        if found.missed != counts.missed {
            (*adoption, self.scan_wanted) = (Adoption::Due, true);
            return Ok(false);
        }
        if counts.outside > 0 {
            return Ok(false);
        }
        // While one is open the others do not matter, so a poll costs one question.
        let holds = |adopted: &Adopted| adopted.end != End::Own;
        while let Some(last) = found.sockets.iter().rposition(holds) {
            if self
                .plane
                .diag
                .refresh(&found.sockets[last].socket)?
                .is_some()
            {
                self.polled.insert(address);
                return Ok(false);
            }
            found.sockets.swap_remove(last);
        }
        Ok(true)
    }
}

fn report(reporter: &Reporter, backend: SocketAddr, round: Round, standing: Standing) {
    reporter.report(Report {
        subject: Subject::Backend(backend),
        round,
        standing,
        tally: Tally::default(),
    });
}
