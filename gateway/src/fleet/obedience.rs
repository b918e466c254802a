//! Makes this gateway's intent follow the fleet's orders, and gathers its verdicts.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture, join_all},
    stream::FuturesUnordered,
};
use tokio::time::{Instant, sleep_until};

use super::{
    orders::{Drain, LIFTED_BY_RESUME, Orders, Serial, Spent},
    poll::GRACE,
    seat::Seat,
};
use crate::{
    control::{Announce, DrainRequest, Error, Snapshot},
    drain::{Blocker, Name, Order, Reason, Subject, Term, Until, Verdict},
};

/// How long a verdict stays posted, at least.
const POSTED: Duration = Duration::from_secs(60);
/// The most blockers that a member posts for one backend.
const BLOCKERS_POSTED: usize = 20;

type Judged = (SocketAddr, Serial, Result<Verdict, Error>);

pub(super) struct Obedience<'a> {
    seat: &'a Seat,
    /// The orders that have been gone through at least once.
    seen: Option<Serial>,
    drains: BTreeMap<SocketAddr, Duty>,
    places: BTreeMap<(Name, SocketAddr), Placed>,
    verdicts: FuturesUnordered<BoxFuture<'static, Judged>>,
    posted_at: BTreeMap<SocketAddr, Instant>,
}

/// What has been done about one drain.
struct Duty {
    serial: Serial,
    deadline: Instant,
    /// False while obeying would take a pool below its minimum here.
    begun: bool,
}

struct Placed {
    serial: Serial,
    /// It was told to leave, and has been seen outside the pool since.
    out: bool,
}

impl<'a> Obedience<'a> {
    pub(super) fn new(seat: &'a Seat) -> Self {
        Self {
            seat,
            seen: None,
            drains: BTreeMap::new(),
            places: BTreeMap::new(),
            verdicts: FuturesUnordered::new(),
            posted_at: BTreeMap::new(),
        }
    }

    pub(super) async fn run(mut self) {
        let mut all_orders = self.seat.orders.subscribe();
        let mut snapshots = self.seat.control.snapshots();
        loop {
            let began = Instant::now();
            snapshots.mark_unchanged();
            let orders = all_orders.borrow_and_update().clone();
            if let Some(orders) = orders {
                self.obey(&orders).await;
            }
            let deadlines = self.drains.values().map(|duty| duty.deadline);
            let moments = deadlines.flat_map(|deadline| [deadline, deadline + GRACE]);
            let due = moments.filter(|moment| *moment > began).min();
            tokio::select! {
                biased;
                Some((address, serial, verdict)) = self.verdicts.next() => {
                    self.post(address, serial, verdict);
                }
                Ok(()) = all_orders.changed() => {}
                Ok(()) = snapshots.changed() => {}
                Some(()) = OptionFuture::from(due.map(sleep_until)) => {}
            }
        }
    }

    async fn obey(&mut self, orders: &Orders) {
        self.place(orders).await;
        if self.seen != Some(orders.serial) {
            self.resume(orders).await;
            self.seen = Some(orders.serial);
        }
        self.drain(orders).await;
        let spent = self.spent(orders, &self.seat.control.snapshot());
        if spent != Spent::default() && spent != *self.seat.spent.borrow() {
            self.seat.spent.send_replace(spent);
        }
        self.seat.obeyed.send_replace(self.seen);
    }

    async fn place(&mut self, orders: &Orders) {
        let control = &self.seat.control;
        let snapshot = control.snapshot();
        let mut earlier = std::mem::take(&mut self.places);
        let mut commands = Vec::new();
        for (name, places) in &orders.places {
            let Some(pool) = snapshot.pools.get(name) else {
                continue;
            };
            for (&address, place) in places {
                let (key, serial) = ((name.clone(), address), place.serial);
                let done = earlier.remove(&key).filter(|done| done.serial == serial);
                let is_member = pool.member(address).is_some();
                match place.weight {
                    _ if done.is_some() => {}
                    Some(weight) => {
                        commands.push(control.join(name.clone(), address, weight).boxed());
                    }
                    None if is_member => {
                        let order = Order {
                            reason: Reason::Fleet,
                            until: Until::Gone,
                            timeout: snapshot.config.drain.timeout,
                            force: true,
                        };
                        let by = "the fleet".to_owned();
                        let leave = control.leave(name.clone(), address, order, by, Announce::No);
                        commands.push(leave.map(|pending| pending.map(drop)).boxed());
                    }
                    // A registry that has yet to answer may still list it.
                    None if !snapshot.booted => continue,
                    None => {}
                }
                let out = place.weight.is_none() && (!is_member || done.is_some_and(|it| it.out));
                self.places.insert(key, Placed { serial, out });
            }
        }
        for error in join_all(commands).await.into_iter().filter_map(Result::err) {
            tracing::warn!(%error, "cannot change a pool as the fleet has");
        }
    }

    async fn resume(&mut self, orders: &Orders) {
        let control = &self.seat.control;
        let snapshot = control.snapshot();
        let resume = |address, lifted| control.resume(vec![Subject::Backend(address)], lifted);
        let mut commands = Vec::new();
        let backends = snapshot.backends.iter();
        for (address, view) in backends.filter(|(at, _)| !orders.drains.contains_key(at)) {
            let resumed = orders.resumes.get(address).copied();
            let was_missed = self.seen.is_none() && resumed.is_some();
            // Whether a backend is gone, each member's own registry says.
            let is_lifted = |(reason, term): (Reason, Term)| {
                reason == Reason::Fleet && (term.until != Until::Gone || was_missed)
            };
            if self.seen.is_some() && resumed > self.seen {
                commands.push(resume(*address, LIFTED_BY_RESUME));
            } else if view.reasons.iter().any(is_lifted) {
                commands.push(resume(*address, &[Reason::Fleet]));
            }
        }
        // A failure to record is logged where it happens, and the change is in force anyway.
        join_all(commands).await;
    }

    async fn drain(&mut self, orders: &Orders) {
        let now = Instant::now();
        self.drains.retain(|address, duty| {
            let drain = orders.drains.get(address);
            drain.is_some_and(|drain| drain.serial == duty.serial)
        });
        let mut due = BTreeSet::new();
        for (address, drain) in &orders.drains {
            let duty = self.drains.entry(*address).or_insert_with(|| Duty {
                serial: drain.serial,
                deadline: now + drain.timeout(),
                begun: false,
            });
            due.extend((!duty.begun).then_some(*address));
        }
        let snapshot = self.seat.control.snapshot();
        let requests = orders.drains.iter().filter(|(it, _)| due.contains(it));
        let attempts = requests.map(|(address, drain)| {
            let request = self.request(*address, drain, &snapshot);
            self.seat.control.drain(request).map(|it| (*address, it))
        });
        for (address, attempt) in join_all(attempts).await {
            let Some(duty) = self.drains.get_mut(&address) else {
                continue;
            };
            let (serial, deadline) = (duty.serial, duty.deadline);
            // Usually a backend that was just resumed has yet to pass its check here.
            duty.begun = !matches!(attempt, Err(Error::BelowMinimum(_) | Error::Gone));
            match attempt {
                Ok(pending) => {
                    let judged = pending.verdict().map(move |it| (address, serial, it));
                    self.verdicts.push(judged.boxed());
                }
                Err(Error::BelowMinimum(_)) if now < deadline => {}
                Err(error) => self.post(address, serial, Err(error)),
            }
        }
    }

    fn request(&self, address: SocketAddr, drain: &Drain, snapshot: &Snapshot) -> DrainRequest {
        // A backend that has not been discovered here yet must not pass for gone.
        let view = snapshot.backends.get(&address);
        let knows = view.is_some_and(|view| {
            !view.reasons.contains(Reason::Unlisted)
                || view.reasons.contains(Reason::Fleet)
                || drain.through == *self.seat.name.borrow()
        });
        let until = match drain.until {
            Until::Gone if !knows => Until::Resume,
            until => until,
        };
        DrainRequest {
            subjects: vec![Subject::Backend(address)],
            order: Order {
                reason: Reason::Fleet,
                until,
                timeout: drain.timeout(),
                force: drain.force || !snapshot.booted,
            },
            by: format!("{} through {}", drain.by, drain.through),
            announce: Announce::No,
        }
    }

    /// The drains that ended here by themselves, and the leaves that a registry has undone.
    fn spent(&self, orders: &Orders, snapshot: &Snapshot) -> Spent {
        let drains = self.drains.iter().filter(|(address, duty)| {
            let view = snapshot.backends.get(*address);
            let is_lifted = duty.begun && view.is_none_or(|it| !it.reasons.contains(Reason::Fleet));
            match orders.drains.get(address).map(|drain| drain.until) {
                Some(Until::Restart) => is_lifted,
                // It may have been gone from the start, and every member must still answer. But
                // once it is listed again, the order would only hit the address's next owner.
                Some(Until::Gone) => {
                    let is_back = view.is_some_and(|it| !it.reasons.contains(Reason::Unlisted));
                    is_lifted && (is_back || duty.deadline + GRACE <= Instant::now())
                }
                Some(Until::Resume) | None => false,
            }
        });
        let places = self.places.iter().filter(|((pool, address), placed)| {
            let pool = snapshot.pools.get(pool);
            placed.out && pool.is_some_and(|pool| pool.member(*address).is_some())
        });
        Spent {
            drains: drains.map(|(at, duty)| (*at, duty.serial)).collect(),
            places: places.map(|(at, it)| (at.clone(), it.serial)).collect(),
        }
    }

    fn post(&mut self, address: SocketAddr, serial: Serial, verdict: Result<Verdict, Error>) {
        let mut verdict = match verdict {
            Ok(verdict) => verdict,
            // The successor answers.
            Err(Error::Gone) => return,
            Err(error) => Verdict::unconfirmed(Blocker::new("proxy", error)),
        };
        verdict.blockers.truncate(BLOCKERS_POSTED);
        let now = Instant::now();
        self.posted_at.insert(address, now);
        self.posted_at.retain(|_, at| now < *at + POSTED);
        self.seat.answers.send_if_modified(|answers| {
            answers.retain(|address, _| self.posted_at.contains_key(address));
            let answer = (serial, verdict);
            let is_news = |known: &(Serial, Verdict)| known.0 <= serial && *known != answer;
            answers.get(&address).is_none_or(is_news) && {
                answers.insert(address, answer);
                true
            }
        });
    }
}
