//! Collects every member's verdict on one order.

use std::{collections::BTreeMap, future::ready, net::SocketAddr, time::Duration};

use tokio::time::{Instant, sleep_until, timeout};

use super::{
    orders::Serial,
    seat::{Answers, Folder, Seat},
};
use crate::{
    control::Error,
    drain::{Blocker, Outcome, Part, Subject, Until, Verdict},
    store::{Mirror, name_in},
};

/// How long after the deadline a member may still report. Its own holders get half of it.
pub(super) const GRACE: Duration = Duration::from_secs(2);
/// How long it may take to learn whether a silent member is present.
const CALLING_ROLL: Duration = Duration::from_millis(500);

pub(super) struct Poll<'a> {
    seat: &'a Seat,
    serial: Serial,
    until: Until,
    began: Instant,
    /// Kept here, since a member posts a verdict only for a while.
    heard: BTreeMap<SocketAddr, BTreeMap<String, Verdict>>,
}

impl<'a> Poll<'a> {
    pub(super) fn new(
        seat: &'a Seat,
        addresses: &[SocketAddr],
        serial: Serial,
        until: Until,
        began: Instant,
    ) -> Self {
        Self {
            seat,
            serial,
            until,
            began,
            heard: addresses.iter().map(|it| (*it, BTreeMap::new())).collect(),
        }
    }

    /// Must start after the order is in the store, so that it misses no member that missed it.
    pub(super) async fn run(mut self, limit: Duration) -> Result<Vec<(Subject, Verdict)>, Error> {
        let seat = self.seat;
        let deadline = Instant::now() + limit + GRACE;
        // A member whose verdicts cannot be read is a member all the same.
        let parse =
            |_, value: Vec<u8>| ready(Some(serde_json::from_slice(&value).unwrap_or_default()));
        let scope = seat.scope(Folder::Members);
        let mut members = Mirror::<Answers>::start(&seat.store, scope, Duration::ZERO, parse);
        let (mut own, mut orders) = (seat.answers.subscribe(), seat.orders.subscribe());
        let own_name = seat.name.borrow().clone();
        let mut names = None;
        let silence = loop {
            self.hear(&own_name, &own.borrow_and_update());
            {
                let listing = members.listing.borrow_and_update();
                let listed = listing.entries.iter().map(|(key, it)| (name_in(key), it));
                let others: Vec<_> = listed.filter(|(name, _)| *name != own_name).collect();
                others.iter().for_each(|(name, it)| self.hear(name, it));
                let others = others.iter().map(|(name, _)| (*name).to_owned());
                if listing.answered {
                    names = Some(Vec::from_iter(others.chain([own_name.clone()])));
                }
            }
            orders.mark_unchanged();
            if names.as_ref().is_some_and(|names| self.is_complete(names)) {
                break Silence::default();
            }
            tokio::select! {
                () = members.changed() => {}
                Ok(()) = own.changed() => {}
                Ok(()) = orders.changed() => {}
                () = sleep_until(deadline) => break Silence::explain(seat).await,
                _ = seat.control.until(|snapshot| snapshot.standby) => return Err(Error::Gone),
            }
        };
        let names = names.unwrap_or_else(|| vec![own_name, "store".to_owned()]);
        let verdicts = self
            .heard
            .keys()
            .map(|at| (Subject::Backend(*at), self.combine(*at, &names, &silence)));
        Ok(verdicts.collect())
    }

    /// The answer to a later order will do: the latest request's deadline applies.
    fn hear(&mut self, name: &str, answers: &Answers) {
        for (address, heard) in &mut self.heard {
            if let Some((serial, verdict)) = answers.get(address)
                && *serial >= self.serial
            {
                heard.insert(name.to_owned(), verdict.clone());
            }
        }
    }

    fn is_complete(&self, names: &[String]) -> bool {
        self.heard.iter().all(|(address, heard)| {
            self.is_cancelled(*address) || names.iter().all(|name| heard.contains_key(name))
        })
    }

    fn is_cancelled(&self, address: SocketAddr) -> bool {
        self.seat.orders.borrow().as_ref().is_some_and(|orders| {
            orders.resumes.get(&address) > Some(&self.serial)
                || self.until != Until::Gone && !orders.drains.contains_key(&address)
        })
    }

    fn combine(&self, address: SocketAddr, names: &[String], silence: &Silence) -> Verdict {
        let is_cancelled = self.is_cancelled(address);
        let part = |name: &String| {
            let verdict = match self.heard.get(&address).and_then(|heard| heard.get(name)) {
                Some(verdict) => signed(verdict.clone(), name),
                None if is_cancelled => Verdict {
                    outcome: Outcome::Cancelled,
                    ..Verdict::default()
                },
                None => Verdict::unconfirmed(Blocker::new(name, silence.of(name))),
            };
            let name = name.clone();
            Part { name, verdict }
        };
        let mut parts: Vec<_> = names.iter().map(part).collect();
        parts.sort_by(|a, b| a.name.cmp(&b.name));
        let mut verdict = Verdict::worst(parts);
        verdict.elapsed_ms = self.began.elapsed().as_millis() as u64;
        if is_cancelled {
            verdict.outcome = Outcome::Cancelled;
        }
        verdict
    }
}

/// What is known of why members have not reported.
#[derive(Default)]
struct Silence {
    vanished: Vec<String>,
    outage: Option<Error>,
}

impl Silence {
    async fn explain(seat: &Seat) -> Self {
        let roll = timeout(CALLING_ROLL, seat.roll()).await;
        match roll.unwrap_or_else(|_| Err(seat.failure("it does not answer"))) {
            Ok(roll) => {
                let absent = roll.members.into_iter().filter(|member| !member.present);
                Self {
                    vanished: absent.map(|member| member.name).collect(),
                    outage: None,
                }
            }
            Err(error) => Self {
                vanished: Vec::new(),
                outage: Some(error),
            },
        }
    }

    fn of(&self, name: &String) -> String {
        match &self.outage {
            Some(error) => format!("has not reported; {error}"),
            None if self.vanished.contains(name) => format!(
                "vanished without leaving; if it is stopped for good, run `ebbgate fleet forget {name}`"
            ),
            None => "has not reported".to_owned(),
        }
    }
}

/// Says in each blocker which member sees it.
pub(super) fn signed(mut verdict: Verdict, member: &str) -> Verdict {
    for blocker in &mut verdict.blockers {
        blocker.holder = format!("{} of {member}", blocker.holder);
    }
    verdict
}
