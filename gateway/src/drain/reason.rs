//! Why a subject is closed. Each reason is lifted only by its own source.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// An operator drained it at this gateway.
    Operator,
    /// An operator drained it across the fleet.
    Fleet,
    /// It left the configuration or its registry.
    Unlisted,
    /// The backend said READONLY.
    ReadOnly,
    /// A drain left the listener with no backend.
    Emptied,
    /// The gateway is stopping.
    Stopping,
}

impl Reason {
    /// Whether it records an operator's intent, which outlives the process.
    pub fn is_intent(self) -> bool {
        matches!(self, Self::Operator | Self::Fleet)
    }
}

/// What ends a drain, besides a resume.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema, clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
pub enum Until {
    /// Nothing else.
    #[default]
    Resume,
    /// The backend is seen down and then healthy.
    Restart,
    /// The backend leaves discovery.
    Gone,
}

/// How long a reason holds, and how far it has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Term {
    pub until: Until,
    pub seen_down: bool,
}

impl From<Until> for Term {
    fn from(until: Until) -> Self {
        Self {
            until,
            seen_down: false,
        }
    }
}

/// The reasons that hold for one subject.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reasons(BTreeMap<Reason, Term>);

impl Reasons {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, reason: Reason) -> bool {
        self.0.contains_key(&reason)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Reason, Term)> {
        self.0.iter().map(|(reason, term)| (*reason, *term))
    }

    pub fn has_intent(&self) -> bool {
        self.0.keys().any(|reason| reason.is_intent())
    }

    pub fn only(&self, keep: impl Fn(Reason) -> bool) -> Self {
        Self(self.iter().filter(|(reason, _)| keep(*reason)).collect())
    }

    /// Whether a restart would lift a reason, so that the backend must be watched.
    pub fn awaits_restart(&self) -> bool {
        self.0.values().any(|term| term.until == Until::Restart)
    }

    /// A drain that only a resume may end is never weakened by a later one.
    pub(super) fn add(&mut self, reason: Reason, term: Term) {
        let held = self.0.entry(reason).or_insert(term);
        if held.until != Until::Resume {
            *held = term;
        }
    }

    pub(super) fn set(&mut self, reason: Reason, holds: bool) {
        if holds {
            self.add(reason, Term::default());
        } else {
            self.0.remove(&reason);
        }
    }

    pub(super) fn lift(&mut self, lifted: impl Fn(Reason, Term) -> bool) {
        self.0.retain(|reason, term| !lifted(*reason, *term));
    }

    pub(super) fn see_down(&mut self) {
        for term in self.0.values_mut() {
            term.seen_down |= term.until == Until::Restart;
        }
    }
}
