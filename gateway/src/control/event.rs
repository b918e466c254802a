//! What happened, for logs, metrics and the event stream.

use std::{
    net::SocketAddr,
    time::{SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

use super::Snapshot;
use crate::drain::{Name, Outcome, State, Subject, Verdict};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    Backend {
        address: SocketAddr,
        state: State,
        healthy: bool,
    },
    Listener {
        name: Name,
        state: State,
    },
    Drain {
        #[serde(flatten)]
        subject: Subject,
        by: String,
        timeout_ms: u64,
    },
    Verdict(Judgement),
}

/// A verdict, with what it is about and who asked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Judgement {
    #[serde(flatten)]
    pub subject: Subject,
    pub by: String,
    pub at_unix_ms: u64,
    #[serde(flatten)]
    pub verdict: Verdict,
}

impl Judgement {
    pub(super) fn record(subject: Subject, by: String, verdict: Verdict) -> Self {
        let Verdict {
            outcome,
            elapsed_ms,
            tally,
            blockers,
            ..
        } = &verdict;
        metrics::counter!("ebbgate_drains_total", "verdict" => outcome.as_str()).increment(1);
        metrics::histogram!("ebbgate_drain_duration_seconds", "verdict" => outcome.as_str())
            .record(*elapsed_ms as f64 / 1e3);
        let (finished, idle_closed, cut) = (tally.finished, tally.idle_closed, tally.cut);
        if *outcome == Outcome::Clean {
            tracing::info!(%subject, by, verdict = %outcome, elapsed_ms, finished, idle_closed, "drain ended");
        } else {
            let blockers = blockers.len();
            tracing::warn!(%subject, by, verdict = %outcome, elapsed_ms, finished, idle_closed, cut, blockers, "drain ended");
        }
        let at_unix_ms = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_millis() as u64;
        Self {
            subject,
            by,
            at_unix_ms,
            verdict,
        }
    }
}

/// The changes of state between two snapshots. Changes of health are also logged.
pub(super) fn changes<'a>(old: &'a Snapshot, new: &'a Snapshot) -> impl Iterator<Item = Event> {
    let backends = new.backends.iter().filter_map(|(address, view)| {
        let before = old.backends.get(address);
        let was_healthy =
            before.and_then(|before| (before.checked || before.healthy).then_some(before.healthy));
        match &view.check_error {
            Some(cause)
                if !view.healthy && was_healthy != Some(false) && view.reasons.is_empty() =>
            {
                tracing::warn!(%address, cause = &**cause, "backend is unhealthy");
            }
            None if view.healthy && was_healthy == Some(false) => {
                tracing::info!(%address, "backend is healthy")
            }
            _ => {}
        }
        let changed = before
            .is_none_or(|before| (before.state, before.healthy) != (view.state, view.healthy));
        changed.then_some(Event::Backend {
            address: *address,
            state: view.state,
            healthy: view.healthy,
        })
    });
    let listeners = new.listeners.iter().filter_map(|(name, entry)| {
        let state = entry.view.state;
        let changed = old
            .listeners
            .get(name)
            .is_none_or(|before| before.view.state != state);
        changed.then(|| Event::Listener {
            name: name.clone(),
            state,
        })
    });
    backends.chain(listeners)
}
