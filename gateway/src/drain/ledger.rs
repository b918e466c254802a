//! Folds the holders' reports into verdicts.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fmt,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{Blocker, Outcome, Subject, Tally, Verdict};

/// How long after the deadline a holder may still report what it cut.
pub(super) const GRACE: Duration = Duration::from_secs(1);

/// Anyone who may hold work for a subject, and so has a say in its verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holder {
    Worker(usize),
    Kernel,
    Disk,
    /// Knows of providers that consumers can find without the gateway.
    Registry,
    /// A worker of an older gateway process.
    Elder {
        pid: u32,
        worker: usize,
    },
}

impl Holder {
    fn covers(self, subject: &Subject) -> bool {
        matches!(subject, Subject::Backend(_)) || !matches!(self, Self::Kernel | Self::Registry)
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Worker(index) => write!(f, "worker {index}"),
            Self::Kernel => f.write_str("kernel"),
            Self::Disk => f.write_str("disk"),
            Self::Registry => f.write_str("registry"),
            Self::Elder { pid, worker } => write!(f, "worker {worker} of process {pid}"),
        }
    }
}

/// One judging of one subject. A report counts only for the round that it answers.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Round(u64);

/// What holders are told of a closed subject.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Closure {
    pub round: Round,
    /// When it closed, or when its drain was last requested.
    pub since: Instant,
    /// Only a requested drain has one.
    pub timeout: Option<Duration>,
    /// The deadline has passed: end whatever is left.
    pub cut: bool,
}

impl Closure {
    pub fn deadline(&self) -> Option<Instant> {
        self.timeout.map(|timeout| self.since + timeout)
    }
}

/// A holder's word on a round. A later report replaces an earlier one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub subject: Subject,
    pub round: Round,
    pub standing: Standing,
    pub tally: Tally,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Standing {
    /// It has work, which the deadline will end. Silence means the same.
    Busy,
    /// It sees work that it cannot end.
    Held(Vec<Blocker>),
    /// It has no work, and will take none.
    Clear,
}

pub(super) struct Ledger {
    holders: BTreeSet<Holder>,
    drains: BTreeMap<Subject, Drain>,
    last_round: Round,
    verdicts: VecDeque<(Subject, Verdict)>,
}

impl Ledger {
    pub(super) fn new(process: u32) -> Self {
        let last_round = Round(u64::from(process) << 40);
        Self {
            holders: BTreeSet::new(),
            drains: BTreeMap::new(),
            last_round,
            verdicts: VecDeque::new(),
        }
    }

    pub(super) fn add_holder(&mut self, holder: Holder) {
        self.holders.insert(holder);
    }

    pub(super) fn remove_holder(&mut self, holder: Holder, now: Instant) {
        self.holders.remove(&holder);
        self.judge_all(now);
    }

    /// Closes a subject with no deadline, unless it is closed already.
    pub(super) fn close(&mut self, subject: &Subject, now: Instant) {
        if !self.drains.contains_key(subject) {
            self.begin(subject, now);
        }
    }

    /// Asks for a verdict. It joins a drain that is being judged, and starts afresh otherwise.
    pub(super) fn request(&mut self, subject: &Subject, timeout: Duration, now: Instant) {
        if self
            .drains
            .get(subject)
            .is_none_or(|drain| drain.requested.is_none())
        {
            self.begin(subject, now);
        }
        if let Some(drain) = self.drains.get_mut(subject) {
            drain.requested.get_or_insert(now);
            if !drain.closure.cut {
                drain.closure = Closure {
                    since: now,
                    timeout: Some(timeout),
                    ..drain.closure
                };
            }
        }
    }

    pub(super) fn reopen(&mut self, subject: &Subject, now: Instant) {
        if let Some(verdict) = self
            .drains
            .remove(subject)
            .and_then(|mut drain| drain.conclude(Outcome::Cancelled, Vec::new(), now))
        {
            self.verdicts.push_back((subject.clone(), verdict));
        }
    }

    /// Counts work that ended while a subject waited for its turn to close.
    pub(super) fn carry(&mut self, from: &Subject, to: &Subject) {
        let tally = self.drains.get(from).map(Drain::tally).unwrap_or_default();
        if let Some(drain) = self.drains.get_mut(to) {
            drain.carried += Tally { cut: 0, ..tally };
        }
    }

    /// Returns whether the report changed what [`Self::is_settled`] or [`Self::is_fenced`] say.
    pub(super) fn handle_report(&mut self, holder: Holder, report: Report, now: Instant) -> bool {
        let Report {
            subject,
            round,
            standing,
            tally,
        } = report;
        let before = (self.is_settled(&subject), self.is_fenced(&subject));
        let Some(drain) = self
            .drains
            .get_mut(&subject)
            .filter(|drain| drain.closure.round == round)
        else {
            return false;
        };
        drain.reports.insert(holder, (standing, tally));
        if let Some(verdict) = drain.judge(&self.holders, &subject, now) {
            self.verdicts.push_back((subject.clone(), verdict));
        }
        before != (self.is_settled(&subject), self.is_fenced(&subject))
    }

    pub(super) fn judge_all(&mut self, now: Instant) {
        for (subject, drain) in &mut self.drains {
            drain.closure.cut |= drain
                .closure
                .deadline()
                .is_some_and(|deadline| deadline <= now);
            if let Some(verdict) = drain.judge(&self.holders, subject, now) {
                self.verdicts.push_back((subject.clone(), verdict));
            }
        }
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        let pending = self
            .drains
            .values()
            .filter(|drain| drain.requested.is_some());
        pending
            .filter_map(|drain| {
                Some(drain.closure.deadline()? + GRACE * u32::from(drain.closure.cut))
            })
            .min()
    }

    pub(super) fn poll_verdict(&mut self) -> Option<(Subject, Verdict)> {
        self.verdicts.pop_front()
    }

    pub(super) fn closure(&self, subject: &Subject) -> Option<Closure> {
        self.drains.get(subject).map(|drain| drain.closure)
    }

    /// Whether every holder has let go.
    pub(super) fn is_settled(&self, subject: &Subject) -> bool {
        self.is_clear_of(subject, |_| true)
    }

    /// Whether the gateway's own last lease is gone.
    pub(super) fn is_fenced(&self, subject: &Subject) -> bool {
        self.is_clear_of(subject, |holder| {
            matches!(holder, Holder::Worker(_) | Holder::Elder { .. })
        })
    }

    fn is_clear_of(&self, subject: &Subject, counted: impl Fn(Holder) -> bool) -> bool {
        self.drains.get(subject).is_some_and(|drain| {
            drain
                .standings(&self.holders, subject)
                .all(|(holder, standing)| !counted(holder) || *standing == Standing::Clear)
        })
    }

    fn begin(&mut self, subject: &Subject, now: Instant) {
        self.last_round.0 += 1;
        let closure = Closure {
            round: self.last_round,
            since: now,
            timeout: None,
            cut: false,
        };
        let drain = Drain {
            closure,
            requested: None,
            reports: BTreeMap::new(),
            carried: Tally::default(),
        };
        self.drains.insert(subject.clone(), drain);
    }
}

struct Drain {
    closure: Closure,
    /// When a verdict that is still due was first asked for.
    requested: Option<Instant>,
    reports: BTreeMap<Holder, (Standing, Tally)>,
    carried: Tally,
}

impl Drain {
    fn judge(
        &mut self,
        holders: &BTreeSet<Holder>,
        subject: &Subject,
        now: Instant,
    ) -> Option<Verdict> {
        let overdue = self.closure.deadline()? + GRACE <= now;
        let mut blockers = Vec::new();
        let mut clear = true;
        for (holder, standing) in self.standings(holders, subject) {
            match standing {
                Standing::Clear => continue,
                Standing::Held(held) if self.closure.cut => blockers.extend_from_slice(held),
                Standing::Busy if overdue => {
                    blockers.push(Blocker::new(holder, "has not reported"))
                }
                Standing::Held(_) | Standing::Busy => return None,
            }
            clear = false;
        }
        let outcome = match (clear, self.tally().cut) {
            (false, _) => Outcome::Unconfirmed,
            (true, 0) => Outcome::Clean,
            (true, _) => Outcome::Forced,
        };
        self.conclude(outcome, blockers, now)
    }

    fn conclude(
        &mut self,
        outcome: Outcome,
        blockers: Vec<Blocker>,
        now: Instant,
    ) -> Option<Verdict> {
        let elapsed_ms = (now - self.requested.take()?).as_millis() as u64;
        Some(Verdict {
            outcome,
            elapsed_ms,
            tally: self.tally(),
            blockers,
            members: Vec::new(),
        })
    }

    fn standings<'a>(
        &'a self,
        holders: &'a BTreeSet<Holder>,
        subject: &'a Subject,
    ) -> impl Iterator<Item = (Holder, &'a Standing)> {
        let covering = holders.iter().filter(|holder| holder.covers(subject));
        covering.map(|holder| {
            (
                *holder,
                self.reports
                    .get(holder)
                    .map_or(&Standing::Busy, |(standing, _)| standing),
            )
        })
    }

    fn tally(&self) -> Tally {
        let mut sum = self.carried;
        self.reports.values().for_each(|(_, tally)| sum += *tally);
        sum
    }
}
