//! An operator's requests, and the verdicts that answer them.

use std::{net::SocketAddr, time::Instant};

use tokio::sync::oneshot;

use super::{Announce, DrainRequest, Error, Event, Judgement, membership::Amendment, task::Task};
use crate::drain::{Blocker, Name, Order, Outcome, Reason, Subject, Until, Verdict};

const VERDICTS_KEPT: usize = 50;

/// Those who asked for one subject's verdict.
#[derive(Default)]
pub(super) struct Waiting {
    replies: Vec<oneshot::Sender<Verdict>>,
    /// Set if the verdict is to be announced.
    pub(super) by: Option<String>,
    /// The pools that the backend leaves once it has drained.
    pub(super) leaves: Vec<Name>,
}

impl Task {
    pub(super) fn join(
        &mut self,
        pool: &Name,
        address: SocketAddr,
        weight: u32,
    ) -> Result<(), Error> {
        self.setup
            .pools
            .get(pool)
            .ok_or_else(|| Error::UnknownPool(pool.clone()))?;
        if let Some(listener) = self.setup.config.looping_listener(pool, address) {
            return Err(Error::Invalid(format!(
                "{address} is this gateway's own listener {listener}, so calls would loop"
            )));
        }
        if address.port() == 0 || address.ip().is_unspecified() {
            return Err(Error::Invalid(format!(
                "{address} cannot be dialled; give the backend's own address and port"
            )));
        }
        self.membership
            .amend(pool, address, Amendment::Joined { weight });
        self.refresh(pool);
        Ok(())
    }

    pub(super) fn drain(
        &mut self,
        request: DrainRequest,
    ) -> Result<Vec<oneshot::Receiver<Verdict>>, Error> {
        let DrainRequest {
            subjects,
            order,
            by,
            announce,
        } = request;
        let now = Instant::now();
        for subject in &subjects {
            self.admit(subject, order.reason == Reason::Fleet, now)?;
        }
        self.core.handle_drain(&subjects, order, now)?;
        let wait = |subject: Subject| {
            let (reply, verdict) = oneshot::channel();
            let waiting = self.waiting.entry(subject.clone()).or_default();
            waiting.replies.retain(|reply| !reply.is_closed());
            waiting.replies.push(reply);
            if announce == Announce::Yes {
                waiting.by = Some(by.clone());
            }
            _ = self.outlets.events.send(Event::Drain {
                subject,
                by: by.clone(),
                timeout_ms: order.timeout.as_millis() as u64,
            });
            verdict
        };
        Ok(subjects.into_iter().map(wait).collect())
    }

    /// Drains a backend and then takes it out of a pool.
    pub(super) fn leave(
        &mut self,
        pool: &Name,
        address: SocketAddr,
        request: DrainRequest,
    ) -> Result<Vec<oneshot::Receiver<Verdict>>, Error> {
        let view = self
            .pools
            .get(pool)
            .ok_or_else(|| Error::UnknownPool(pool.clone()))?;
        view.member(address).ok_or_else(|| Error::NotAMember {
            pool: pool.clone(),
            address,
        })?;
        if let Some((other, _)) = self
            .pools
            .iter()
            .find(|(name, other)| *name != pool && other.member(address).is_some())
        {
            let (reply, verdict) = oneshot::channel();
            _ = reply.send(Verdict::unconfirmed(Blocker::new(
                "proxy",
                format!("it has left pool {pool}, but still serves pool {other}"),
            )));
            self.membership.amend(pool, address, Amendment::Left);
            self.refresh(pool);
            return Ok(vec![verdict]);
        }
        let order = Order {
            until: Until::Gone,
            ..request.order
        };
        let verdicts = self.drain(DrainRequest { order, ..request })?;
        self.waiting
            .entry(Subject::Backend(address))
            .or_default()
            .leaves
            .push(pool.clone());
        Ok(verdicts)
    }

    pub(super) fn resume(&mut self, subjects: &[Subject], lifted: &[Reason]) -> Result<(), Error> {
        let now = Instant::now();
        subjects
            .iter()
            .try_for_each(|subject| self.admit(subject, false, now))?;
        subjects
            .iter()
            .for_each(|subject| self.core.handle_resume(subject, lifted, now));
        Ok(())
    }

    pub(super) fn announce(&mut self, subject: Subject, by: String, verdict: Verdict) {
        let judgement = Judgement::record(subject, by, verdict);
        self.verdicts.truncate(VERDICTS_KEPT - 1);
        self.verdicts.push_front(judgement.clone());
        _ = self.outlets.events.send(Event::Verdict(judgement));
    }

    /// Refuses a subject that nobody has listed, since a verdict on a typo would be false comfort.
    fn admit(&mut self, subject: &Subject, even_unlisted: bool, now: Instant) -> Result<(), Error> {
        match subject {
            _ if self.core.knows(subject) => {}
            Subject::Backend(address) if even_unlisted => self.core.introduce(*address, now),
            _ => return Err(Error::UnknownSubject(subject.clone())),
        }
        Ok(())
    }

    pub(super) fn deliver_verdicts(&mut self) {
        while let Some((subject, verdict)) = self.core.poll_verdict() {
            let Some(Waiting {
                replies,
                by,
                leaves,
            }) = self.waiting.remove(&subject)
            else {
                continue;
            };
            if let Subject::Backend(address) = subject
                && verdict.outcome != Outcome::Cancelled
            {
                for pool in leaves {
                    self.membership.amend(&pool, address, Amendment::Left);
                    self.refresh(&pool);
                }
            }
            replies
                .into_iter()
                .for_each(|reply| _ = reply.send(verdict.clone()));
            self.unannounced.extend(by.map(|by| (subject, by, verdict)));
        }
    }
}
