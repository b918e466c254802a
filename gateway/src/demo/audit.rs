//! The clients' records, checked against the providers'.

use std::fmt;

use rustc_hash::FxHashMap;

use super::{Failure, Provider, Report};

/// How many of each kind of fault are printed.
const SHOWN: usize = 5;

/// Everything that went wrong with a load's calls.
#[derive(Debug)]
pub struct Audit {
    pub answered: usize,
    /// Calls for which the client got an error, a wrong reply or none.
    pub failed: Vec<Failure>,
    /// Calls that were answered, though the provider named in the reply never ran them.
    pub lost: Vec<u64>,
    /// Calls that ran more than once.
    pub repeated: Vec<u64>,
}

impl Audit {
    pub(super) fn new<'a>(
        report: &Report,
        providers: impl IntoIterator<Item = &'a Provider>,
    ) -> Self {
        let mut ran_on = FxHashMap::default();
        let mut repeated = Vec::new();
        for provider in providers {
            for run in provider.runs() {
                if ran_on.insert(run.id, provider.address().port()).is_some() {
                    repeated.push(run.id);
                }
            }
        }
        let lost = report
            .answers
            .iter()
            .filter(|answer| ran_on.get(&answer.id) != Some(&answer.provider))
            .map(|answer| answer.id)
            .filter(|id| !repeated.contains(id))
            .collect();
        Self {
            answered: report.answers.len(),
            failed: report.failures.clone(),
            lost,
            repeated,
        }
    }

    /// Whether there were calls, and each ran once and was answered.
    pub fn is_clean(&self) -> bool {
        self.answered > 0
            && self.failed.is_empty()
            && self.lost.is_empty()
            && self.repeated.is_empty()
    }

    #[track_caller]
    pub fn assert_clean(&self) {
        assert!(self.is_clean(), "{self}");
    }
}

impl fmt::Display for Audit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} answered, {} failed, {} lost, {} repeated",
            self.answered,
            self.failed.len(),
            self.lost.len(),
            self.repeated.len()
        )?;
        for Failure { id, cause, .. } in self.failed.iter().take(SHOWN) {
            write!(f, "\n  call {id} failed: {cause}")?;
        }
        for id in self.lost.iter().take(SHOWN) {
            write!(f, "\n  call {id} was answered but never ran")?;
        }
        for id in self.repeated.iter().take(SHOWN) {
            write!(f, "\n  call {id} ran more than once")?;
        }
        Ok(())
    }
}
