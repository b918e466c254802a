//! How a drain ended.

use std::{fmt, net::SocketAddr, ops::AddAssign};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Subject;

/// The answer to a drain.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Verdict {
    #[serde(rename = "verdict")]
    pub outcome: Outcome,
    pub elapsed_ms: u64,
    #[serde(flatten)]
    pub tally: Tally,
    pub blockers: Vec<Blocker>,
    /// The verdicts that this one combines: one per fleet member, gateway or port.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<Part>,
}

impl Verdict {
    /// The verdict of someone who cannot vouch for the drain.
    pub fn unconfirmed(blocker: Blocker) -> Self {
        Self {
            outcome: Outcome::Unconfirmed,
            blockers: vec![blocker],
            ..Self::default()
        }
    }

    /// The verdict on a request about several subjects, or about one, which then needs no list.
    pub fn of_subjects(verdicts: impl IntoIterator<Item = (Subject, Self)>) -> Self {
        let parts = verdicts.into_iter().map(|(subject, verdict)| Part {
            name: subject.to_string(),
            verdict,
        });
        match <[_; 1]>::try_from(Vec::from_iter(parts)) {
            Ok([only]) => only.verdict,
            Err(parts) => Self::worst(parts),
        }
    }

    /// The worst of several verdicts, listing each.
    pub fn worst(members: Vec<Part>) -> Self {
        let mut all = Self::default();
        for Part { verdict, .. } in &members {
            all.outcome = all.outcome.max(verdict.outcome);
            all.elapsed_ms = all.elapsed_ms.max(verdict.elapsed_ms);
            all.tally += verdict.tally;
            all.blockers.extend_from_slice(&verdict.blockers);
        }
        Self { members, ..all }
    }
}

/// One named share of a combined verdict.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Part {
    pub name: String,
    #[serde(flatten)]
    #[schema(no_recursion)]
    pub verdict: Verdict,
}

/// From best to worst.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// Everything finished by itself, or was idle.
    #[default]
    Clean,
    /// The deadline ended some work. Nobody is waiting, but the backend may still be running it.
    Forced,
    /// A holder has not reported, or work that ebbgate cannot end remains.
    Unconfirmed,
    /// Resumed meanwhile.
    Cancelled,
}

impl Outcome {
    pub const ALL: [Self; 4] = [
        Self::Clean,
        Self::Forced,
        Self::Unconfirmed,
        Self::Cancelled,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Clean => "clean",
            Self::Forced => "forced",
            Self::Unconfirmed => "unconfirmed",
            Self::Cancelled => "cancelled",
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// How the work that a drain found came to its end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Tally {
    /// Units of work that ended by themselves.
    pub finished: u64,
    /// Links closed with nothing running on them.
    pub idle_closed: u64,
    /// Units of work ended by the deadline.
    pub cut: u64,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.finished += other.finished;
        self.idle_closed += other.idle_closed;
        self.cut += other.cut;
    }
}

/// Something that a drain is waiting for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Blocker {
    /// Who sees it: `proxy`, `kernel`, `disk`, `registry`, an older process or a fleet member.
    pub holder: String,
    pub what: String,
    /// The client's address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub peer: Option<SocketAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub age_ms: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle_ms: Option<u64>,
    /// The client's process, where it is local.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub process: Option<Process>,
}

impl Blocker {
    /// The most that one holder lists for one subject.
    pub const MOST: usize = 100;

    pub fn new(holder: impl ToString, what: impl ToString) -> Self {
        Self {
            holder: holder.to_string(),
            what: what.to_string(),
            ..Self::default()
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Process {
    pub pid: u32,
    pub name: String,
}
