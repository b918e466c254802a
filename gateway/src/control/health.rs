//! One checking task per backend.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use futures_util::future::{BoxFuture, join_all};
use rustc_hash::FxHashMap;
use tokio::{
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{Control, PoolSetup, Snapshot};
use crate::{
    config::{self, PoolProtocol},
    drain::{Check, Reason},
    pool::{CheckPace, Member, Vigil},
};

/// Keeps the first checks of a large pool from using up the descriptors.
static CHECKS_AT_ONCE: Semaphore = Semaphore::const_new(512);

/// Runs one check; the protocols supply it. `None` means that the fault was on this side.
pub type Probe = fn(ProbeTarget, config::Check) -> BoxFuture<'static, Option<Check>>;

#[derive(Clone, Debug)]
pub struct ProbeTarget {
    pub pool: Arc<PoolSetup>,
    pub member: Member,
}

pub(super) struct Checkers {
    probe: Probe,
    control: Control,
    running: FxHashMap<SocketAddr, Checker>,
}

struct Checker {
    orders: watch::Sender<Orders>,
    /// A copy of the one in its orders, which is costly to look at for thousands of backends.
    vigil: Vigil,
    _task: AbortOnDropHandle<()>,
}

#[derive(Clone)]
struct Orders {
    /// One for each pool that lists the backend, or that last did.
    targets: Vec<ProbeTarget>,
    vigil: Vigil,
}

impl Checkers {
    pub(super) fn new(probe: Probe, control: Control) -> Self {
        Self {
            probe,
            control,
            running: FxHashMap::default(),
        }
    }

    /// Starts checking new members, and updates the checks of the pools that changed.
    pub(super) fn assign(&mut self, old: &Snapshot, new: &Snapshot) {
        let changed = |a: &Snapshot, b: &Snapshot| {
            let pools = a.pools.iter().filter(|(name, pool)| {
                b.pools
                    .get(*name)
                    .is_none_or(|other| !Arc::ptr_eq(pool, other))
            });
            let members = pools.flat_map(|(name, pool)| {
                let other = b
                    .pools
                    .get(name)
                    .filter(|other| Arc::ptr_eq(&other.setup, &pool.setup));
                // Both lists are in address order, so one pass finds the differences.
                let mut others = other
                    .map_or(&[][..], |other| &other.members)
                    .iter()
                    .peekable();
                pool.members.iter().filter(move |member| {
                    while others
                        .next_if(|other| other.address < member.address)
                        .is_some()
                    {}
                    others.peek() != Some(member)
                })
            });
            members.map(|member| member.address).collect::<Vec<_>>()
        };
        for address in [changed(new, old), changed(old, new)].concat() {
            let listed = new
                .pools
                .values()
                .filter_map(|pool| Some((pool, pool.member(address)?)));
            let targets: Vec<_> = listed
                .map(|(pool, member)| ProbeTarget {
                    pool: pool.setup.clone(),
                    member: member.clone(),
                })
                .collect();
            match self.running.get(&address) {
                _ if targets.is_empty() => {}
                Some(Checker { orders, .. }) => {
                    orders.send_modify(|orders| orders.targets = targets)
                }
                None => {
                    let (orders, received) = watch::channel(Orders {
                        targets,
                        vigil: Vigil::First,
                    });
                    let task = tokio::spawn(keep_checking(
                        address,
                        received,
                        self.probe,
                        self.control.clone(),
                    ));
                    self.running.insert(
                        address,
                        Checker {
                            orders,
                            vigil: Vigil::First,
                            _task: AbortOnDropHandle::new(task),
                        },
                    );
                }
            }
        }
        self.running.retain(|address, checker| {
            let Some(backend) = new.backends.get(address) else {
                return false;
            };
            let vigil = Vigil::from(backend);
            if std::mem::replace(&mut checker.vigil, vigil) != vigil {
                checker.orders.send_modify(|orders| orders.vigil = vigil);
            }
            // One that has left is still watched if its restart would lift a reason.
            backend.reasons.awaits_restart() || !backend.reasons.contains(Reason::Unlisted)
        });
    }

    pub(super) fn stop(&mut self) {
        self.running.clear();
    }
}

async fn keep_checking(
    address: SocketAddr,
    mut orders: watch::Receiver<Orders>,
    probe: Probe,
    control: Control,
) {
    let mut pace = CheckPace::default();
    loop {
        let permit = CHECKS_AT_ONCE.acquire().await;
        let targets = orders.borrow().targets.clone();
        let interval = targets
            .iter()
            .map(|target| target.pool.config.check_interval)
            .min()
            .unwrap_or_default();
        let began = Instant::now();
        let found = check_all(&targets, probe).await;
        drop(permit);
        let Some(found) = found else {
            sleep(interval).await;
            continue;
        };
        if control
            .ask(move |task| {
                task.core
                    .handle_check(address, found, began, Instant::now())
            })
            .await
            .is_err()
        {
            return;
        }
        let ended = Instant::now();
        loop {
            let vigil = orders.borrow_and_update().vigil;
            let due = ended + pace.next_delay(vigil, interval, ended);
            if vigil == Vigil::First
                || tokio::time::timeout_at(due.into(), orders.changed())
                    .await
                    .is_err()
            {
                break;
            }
        }
    }
}

/// The worst result of every check of every pool.
async fn check_all(targets: &[ProbeTarget], probe: Probe) -> Option<Check> {
    let checks = targets.iter().flat_map(|target| {
        checks_of(&target.pool)
            .iter()
            .map(move |check| (target, check))
    });
    let results = join_all(checks.map(|(target, check)| async move {
        let limit = target.pool.config.check_timeout;
        let late = |_| {
            Some(Check::Failed(
                format!("no answer within {}", humantime::format_duration(limit)).into(),
            ))
        };
        timeout(limit, probe(target.clone(), check.clone()))
            .await
            .unwrap_or_else(late)
    }));
    let results: Option<Vec<_>> = results.await.into_iter().collect();
    results?.into_iter().max_by_key(|check| match check {
        Check::Passed => 0,
        Check::Failed(_) => 1,
        Check::Down(_) => 2,
    })
}

fn checks_of(pool: &PoolSetup) -> &[config::Check] {
    match (&pool.config.checks[..], pool.protocol) {
        ([], PoolProtocol::Dubbo) => &[config::Check::Dubbo {}],
        ([], _) => &[config::Check::Tcp { port: None }],
        (checks, _) => checks,
    }
}
