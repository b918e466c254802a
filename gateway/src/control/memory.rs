//! What a process knows beyond its configuration, in the form in which a successor inherits it.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{Intent, Judgement, Snapshot, membership::Membership};
use crate::{
    drain::{Core, Name, Reason, Serving, Subject},
    pool::Member,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Memory {
    intent: Intent,
    discovered: BTreeMap<Name, Vec<Member>>,
    /// Every known backend, since older processes may have work on any.
    backends: BTreeMap<SocketAddr, Service>,
    pub(super) requests: Vec<Request>,
    pub(super) verdicts: Vec<Judgement>,
}

/// A drain whose verdict is still due.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Request {
    pub(super) subject: Subject,
    pub(super) left: Duration,
    pub(super) by: Option<String>,
    pub(super) leaves: Vec<Name>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Service {
    None,
    FromStart,
    For(Duration),
}

impl Memory {
    pub(super) fn of(snapshot: &Snapshot, membership: &Membership, now: Instant) -> Self {
        let service = |serving| match serving {
            None => Service::None,
            Some(Serving::FromStart) => Service::FromStart,
            Some(Serving::Since(since)) => Service::For(now - since),
        };
        Self {
            intent: Intent::of(snapshot, &membership.amendments, |reason| {
                !matches!(reason, Reason::Unlisted | Reason::Stopping)
            }),
            discovered: membership.discovered.clone(),
            backends: snapshot
                .backends
                .iter()
                .map(|(address, view)| (*address, service(view.serving)))
                .collect(),
            ..Self::default()
        }
    }

    pub(super) fn restore(self, core: &mut Core, now: Instant) -> Membership {
        let backends = self
            .intent
            .backends
            .iter()
            .map(|(address, reasons)| (Subject::Backend(*address), reasons));
        let listeners = self
            .intent
            .listeners
            .iter()
            .map(|(name, reasons)| (Subject::Listener(name.clone()), reasons));
        for (subject, reasons) in backends.chain(listeners) {
            core.restore(&subject, reasons, now);
        }
        for (address, service) in self.backends {
            let serving = match service {
                Service::None => None,
                Service::FromStart => Some(Serving::FromStart),
                Service::For(age) => Some(Serving::Since(now.checked_sub(age).unwrap_or(now))),
            };
            core.restore_serving(address, serving, now);
        }
        Membership {
            amendments: self.intent.members,
            discovered: self.discovered,
        }
    }
}

impl From<Intent> for Memory {
    fn from(intent: Intent) -> Self {
        Self {
            intent,
            ..Self::default()
        }
    }
}
