//! Carries out an operator's commands: on this gateway alone, or across its fleet.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::{Instant, timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    attendance::attend,
    obedience::Obedience,
    orders::{Drain, LIFTED_BY_RESUME, Orders, Serial},
    poll::{Poll, signed},
    seat::{Roll, Seat},
};
use crate::{
    config::registry::Fleet,
    control::{Announce, Control, DrainRequest, Error, PendingDrain},
    drain::{Blocker, Name, Order, Outcome, Part, Reason, Subject, Until, Verdict},
};

/// How long a stopping gateway waits for the store.
const LEAVING: Duration = Duration::from_secs(2);
/// How late a store may expire a session. ZooKeeper does so once a tick, which is 2 or 3 s.
const EXPIRING: Duration = Duration::from_secs(4);

/// Commands about backends reach the whole fleet, if there is one. A listener is one gateway's own.
#[derive(Clone)]
pub struct Operator {
    control: Control,
    seat: Option<Arc<Seat>>,
    member: TaskTracker,
    dismissed: CancellationToken,
}

impl Operator {
    /// A member registers once the control task leads, and falls silent when it retires.
    pub fn start(control: &Control, fleet: Option<&Fleet>) -> anyhow::Result<Self> {
        let seat = fleet.map(|fleet| Seat::new(control, fleet)).transpose()?;
        let operator = Self {
            control: control.clone(),
            seat: seat.map(Arc::new),
            member: TaskTracker::new(),
            dismissed: CancellationToken::new(),
        };
        if let Some(seat) = operator.seat.clone() {
            let dismissed = operator.dismissed.clone();
            operator.member.spawn(async move {
                let work = async { tokio::join!(attend(&seat), Obedience::new(&seat).run()) };
                let lead = async {
                    _ = seat.control.until(|snapshot| !snapshot.standby).await;
                    tokio::select! {
                        biased;
                        _ = seat.control.until(|snapshot| snapshot.standby) => {}
                        _ = work => {}
                    }
                };
                dismissed.run_until_cancelled(lead).await;
            });
        }
        operator.member.close();
        Ok(operator)
    }

    /// Waits until this gateway has registered, and obeys the fleet's drains.
    pub async fn joined(&self) {
        if let Some(seat) = &self.seat {
            _ = seat.admitted.subscribe().wait_for(Option::is_some).await;
            let admitted = *seat.admitted.borrow();
            _ = seat.obeyed.subscribe().wait_for(|it| *it >= admitted).await;
        }
    }

    /// Only for a gateway that holds no more work: verdicts no longer wait for it.
    pub async fn leave_fleet(&self) {
        self.hand_over().await;
        let Some(seat) = &self.seat else { return };
        let name = seat.name.borrow().clone();
        let leave = async { seat.remove(&seat.store.session().await, &name).await };
        if !matches!(timeout(LEAVING, leave).await, Ok(Ok(()))) {
            tracing::warn!(
                "cannot leave the fleet, so its drains will be unconfirmed until this gateway \
                 returns or you run `ebbgate fleet forget {name}`"
            );
        }
    }

    /// Stops taking part, and leaves the membership standing for a successor.
    pub async fn hand_over(&self) {
        self.dismissed.cancel();
        self.member.wait().await;
    }

    pub async fn drain(
        &self,
        subjects: Vec<Subject>,
        order: Order,
        by: String,
    ) -> Result<PendingVerdict, Error> {
        let Some((seat, addresses)) = self.shared(&subjects)? else {
            let request = request(subjects, order, by, Announce::Yes);
            return Ok(self.control.drain(request).await?.into());
        };
        let verdicts = drain_everywhere(seat.clone(), addresses, order, by.clone()).await?;
        let control = self.control.clone();
        Ok(PendingVerdict::spawn(async move {
            announce(&control, by, verdicts.await?).await
        }))
    }

    pub async fn resume(&self, subjects: Vec<Subject>) -> Result<(), Error> {
        let Some((seat, addresses)) = self.shared(&subjects)? else {
            return self.control.resume(subjects, LIFTED_BY_RESUME).await;
        };
        let resume = |orders: &mut Orders, serial| {
            addresses.iter().for_each(|it| orders.resume(*it, serial));
            Ok(())
        };
        match seat.command(resume).await {
            Err(Error::Store(cause)) => {
                let own = &[Reason::Operator, Reason::ReadOnly];
                self.control.resume(subjects, own).await?;
                Err(Error::Store(format!(
                    "{cause}; only a drain made here during the outage was lifted, so repeat this"
                )))
            }
            resumed => resumed.map(drop),
        }
    }

    pub async fn join(&self, pool: Name, address: SocketAddr, weight: u32) -> Result<(), Error> {
        self.control.join(pool.clone(), address, weight).await?;
        let Some(seat) = &self.seat else {
            return Ok(());
        };
        let join = |orders: &mut Orders, serial| {
            orders.join(&pool, address, weight, serial);
            Ok(())
        };
        match seat.command(join).await {
            Err(Error::Store(cause)) => Err(Error::Store(format!(
                "{cause}; it has joined only this gateway, so repeat this"
            ))),
            joined => joined.map(drop),
        }
    }

    /// Drains a backend, which then leaves the pool unless it was resumed.
    pub async fn leave(
        &self,
        pool: Name,
        address: SocketAddr,
        order: Order,
        by: String,
    ) -> Result<PendingVerdict, Error> {
        let snapshot = self.control.snapshot();
        let mut listing = snapshot
            .pools
            .iter()
            .filter(|(_, it)| it.member(address).is_some());
        let is_sole_pool =
            listing.next().is_some_and(|(name, _)| *name == pool) && listing.next().is_none();
        let Some(seat) = self.seat.clone().filter(|_| is_sole_pool) else {
            // Nothing is drained in a fleet: the backend is no member, or serves another pool too.
            let leaving = self
                .control
                .leave(pool.clone(), address, order, by, Announce::Yes);
            let pending = leaving.await?;
            if let Some(seat) = &self.seat {
                let leave = |orders: &mut Orders, serial| {
                    orders.leave(&pool, address, serial);
                    Ok(())
                };
                seat.amend(leave).await?;
            }
            return Ok(pending.into());
        };
        let order = Order {
            until: Until::Gone,
            ..order
        };
        let verdicts = drain_everywhere(seat.clone(), vec![address], order, by.clone()).await?;
        Ok(PendingVerdict::spawn(async move {
            let verdict = announce(&seat.control, by, verdicts.await?).await?;
            if verdict.outcome != Outcome::Cancelled {
                let left = seat.command(|orders, serial| {
                    orders.leave(&pool, address, serial);
                    orders
                        .drains
                        .retain(|at, it| *at != address || it.until != Until::Gone);
                    Ok(())
                });
                match left.await {
                    // The verdict says as much, and asks for the command to be repeated.
                    Err(Error::Store(_)) if verdict.outcome == Outcome::Unconfirmed => {}
                    left => left.map(drop)?,
                }
            }
            Ok(verdict)
        }))
    }

    pub async fn roll(&self) -> Result<Roll, Error> {
        self.seat()?.roll().await
    }

    /// Takes a member that has vanished out of all verdicts, and returns whether there was one by that name.
    pub async fn forget(&self, name: &str) -> Result<bool, Error> {
        let seat = self.seat()?;
        let roll = seat.roll().await?;
        if roll.name == name {
            let advice = format!("{name} is this gateway; it leaves the fleet when it stops");
            return Err(Error::Invalid(advice));
        }
        let is_member = roll.members.iter().any(|member| member.name == name);
        if is_member {
            // One that has just crashed is present until its session expires.
            let expiry = seat.store.config().session + EXPIRING;
            let still_present = |_| {
                Error::Invalid(format!(
                    "{name} is still running, and may be calling the backends; stop it, and it \
                     leaves the fleet by itself"
                ))
            };
            let removed = timeout(expiry, seat.remove_once_absent(name)).await;
            removed.map_err(still_present)??;
            tracing::info!(name, "forgot a fleet member");
        }
        Ok(is_member)
    }

    fn seat(&self) -> Result<&Arc<Seat>, Error> {
        let alone = || Error::Invalid("this gateway is in no fleet; add [fleet]".to_owned());
        self.seat.as_ref().ok_or_else(alone)
    }

    /// The subjects' addresses, if they are the fleet's business.
    fn shared(&self, subjects: &[Subject]) -> Result<Option<Shared<'_>>, Error> {
        let Some(seat) = &self.seat else {
            return Ok(None);
        };
        let snapshot = self.control.snapshot();
        if snapshot.standby {
            return Err(Error::Gone);
        }
        let mut addresses = Vec::new();
        for subject in subjects {
            match subject {
                Subject::Listener(_) => return Ok(None),
                Subject::Backend(at) if snapshot.backends.contains_key(at) => addresses.push(*at),
                Subject::Backend(_) => return Err(Error::UnknownSubject(subject.clone())),
            }
        }
        Ok(Some((seat, addresses)))
    }
}

/// A drain that is under way. It goes on if this is dropped.
pub struct PendingVerdict(BoxFuture<'static, Result<Verdict, Error>>);

impl PendingVerdict {
    fn spawn(work: impl Future<Output = Result<Verdict, Error>> + Send + 'static) -> Self {
        let task = tokio::spawn(work);
        Self(task.map(|ended| ended.unwrap_or(Err(Error::Gone))).boxed())
    }

    pub async fn verdict(self) -> Result<Verdict, Error> {
        self.0.await
    }
}

impl From<PendingDrain> for PendingVerdict {
    fn from(pending: PendingDrain) -> Self {
        Self(pending.verdict().boxed())
    }
}

type Shared<'a> = (&'a Arc<Seat>, Vec<SocketAddr>);
type Verdicts = BoxFuture<'static, Result<Vec<(Subject, Verdict)>, Error>>;

/// Returns once the order is recorded. With the store down it drains here, and says so.
async fn drain_everywhere(
    seat: Arc<Seat>,
    addresses: Vec<SocketAddr>,
    order: Order,
    by: String,
) -> Result<Verdicts, Error> {
    let began = Instant::now();
    let through = seat.name.borrow().clone();
    let record = |orders: &mut Orders, serial: Serial| {
        let drain = Drain {
            serial,
            until: order.until,
            timeout_ms: order.timeout.as_millis() as u64,
            force: order.force,
            by: by.clone(),
            through: through.clone(),
        };
        Ok(orders.drain(&addresses, &drain, &seat.control.snapshot())?)
    };
    match seat.command(record).await {
        Ok(serial) => Ok(Box::pin(async move {
            let poll = Poll::new(&seat, &addresses, serial, order.until, began);
            poll.run(order.timeout).await
        })),
        Err(Error::Store(cause)) => {
            let subjects = addresses.iter().copied().map(Subject::Backend).collect();
            let request = request(subjects, order, by, Announce::No);
            let pending = seat.control.drain(request).await?;
            Ok(Box::pin(async move {
                let own = pending.verdicts().await?.into_iter();
                let verdicts =
                    own.map(|(subject, own)| (subject, only_here(own, &through, &cause)));
                Ok(verdicts.collect())
            }))
        }
        Err(error) => Err(error),
    }
}

fn only_here(own: Verdict, name: &str, cause: &str) -> Verdict {
    let what = format!("{cause}; the other members may not know of this drain, so repeat it");
    let part = |name: &str, verdict| Part {
        name: name.to_owned(),
        verdict,
    };
    Verdict::worst(vec![
        part(name, signed(own, name)),
        part("store", Verdict::unconfirmed(Blocker::new("store", what))),
    ])
}

/// Logs and counts each backend's verdict, and returns the worst.
async fn announce(
    control: &Control,
    by: String,
    verdicts: Vec<(Subject, Verdict)>,
) -> Result<Verdict, Error> {
    for (subject, verdict) in verdicts.iter().cloned() {
        control.announce(subject, by.clone(), verdict).await?;
    }
    Ok(Verdict::of_subjects(verdicts))
}

fn request(subjects: Vec<Subject>, order: Order, by: String, announce: Announce) -> DrainRequest {
    DrainRequest {
        subjects,
        order,
        by,
        announce,
    }
}
