//! One backend's reasons and health.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Closure, Name, Reason, Reasons, Until};

/// Failed checks in a row that make a healthy backend unhealthy. A refusal counts as all of them.
const FALL: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Open, but not yet found healthy.
    Starting,
    Warming,
    Active,
    Draining,
    Drained,
}

impl State {
    pub const ALL: [Self; 5] = [
        Self::Starting,
        Self::Warming,
        Self::Active,
        Self::Draining,
        Self::Drained,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Warming => "warming",
            Self::Active => "active",
            Self::Draining => "draining",
            Self::Drained => "drained",
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// What one round of health checks, or a worker's connect, found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Check {
    Passed,
    /// It answered badly or slowly, which a living backend may do once.
    Failed(Arc<str>),
    /// Nothing is listening.
    Down(Arc<str>),
}

/// Since when a backend has been taking work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Serving {
    /// It was healthy when the gateway started, so it needs no ramp.
    FromStart,
    Since(Instant),
}

impl Serving {
    /// How far up a ramp of this length it is, from 0.01 to 1.
    pub fn ramp(self, warmup: Duration, now: Instant) -> f32 {
        match self {
            Self::Since(since) if now < since + warmup => {
                (now - since).div_duration_f32(warmup).max(0.01)
            }
            _ => 1.0,
        }
    }
}

/// A backend as holders and operators see it.
#[derive(Clone, Debug, PartialEq)]
pub struct BackendView {
    pub state: State,
    pub healthy: bool,
    /// A check begun after the last resume has ended.
    pub checked: bool,
    pub check_error: Option<Arc<str>>,
    pub reasons: Reasons,
    /// Set while it may be given new work.
    pub serving: Option<Serving>,
    /// Set while it is closed, and holders owe a report.
    pub closure: Option<Closure>,
    /// The gateway's own last lease is gone.
    pub fenced: bool,
}

#[derive(Clone, PartialEq)]
pub(super) struct Backend {
    pub(super) reasons: Reasons,
    pub(super) serving: Option<Serving>,
    /// The longest ramp among its pools.
    pub(super) warmup: Duration,
    /// It serves on, whatever its reasons, until these have drained.
    pub(super) behind: Vec<Name>,
    pub(super) unlisted_since: Option<Instant>,
    pub(super) healthy: bool,
    pub(super) checked: bool,
    pub(super) check_error: Option<Arc<str>>,
    failures: u32,
    /// Checks begun before this say nothing of the present.
    checks_count_from: Instant,
}

impl Backend {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            reasons: Reasons::default(),
            serving: None,
            warmup: Duration::ZERO,
            behind: Vec::new(),
            unlisted_since: None,
            healthy: false,
            checked: false,
            check_error: None,
            failures: 0,
            checks_count_from: now,
        }
    }

    /// Whether it counts towards `min_active`.
    pub(super) fn is_available(&self) -> bool {
        self.serving.is_some() && self.reasons.is_empty()
    }

    pub(super) fn handle_check(
        &mut self,
        check: Check,
        began: Instant,
        serving: Serving,
        now: Instant,
    ) {
        if began < self.checks_count_from {
            return;
        }
        match check {
            Check::Passed => {
                (self.healthy, self.failures, self.check_error) = (true, 0, None);
                self.reasons
                    .lift(|_, term| term.until == Until::Restart && term.seen_down);
                if self.reasons.is_empty() {
                    self.serving.get_or_insert(serving);
                }
            }
            Check::Failed(cause) => self.fail(cause, self.failures + 1, now),
            Check::Down(cause) => self.fail(cause, FALL, now),
        }
        self.checked = true;
    }

    /// Forgets what earlier checks found: the process may have been replaced since.
    pub(super) fn recheck(&mut self, now: Instant) {
        (self.checked, self.checks_count_from) = (false, now);
    }

    pub(super) fn set_listed(&mut self, listed: bool, now: Instant) {
        if listed && self.unlisted_since.take().is_some() {
            self.recheck(now);
        } else if !listed {
            self.unlisted_since.get_or_insert(now);
        }
        self.reasons.set(Reason::Unlisted, !listed);
    }

    pub(super) fn warm_at(&self) -> Option<Instant> {
        match self.serving? {
            Serving::FromStart => None,
            Serving::Since(since) => Some(since + self.warmup),
        }
    }

    fn fail(&mut self, cause: Arc<str>, failures: u32, now: Instant) {
        self.failures = failures.min(FALL);
        self.check_error = Some(cause);
        if self.failures == FALL {
            self.reasons.see_down();
        }
        if self.healthy && (self.failures == FALL || !self.checked) {
            (self.healthy, self.serving, self.checks_count_from) = (false, None, now);
        }
    }
}
