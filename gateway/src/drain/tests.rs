//! The core and its gates on virtual time, with every message between them delayed at will.

use std::{
    cell::RefCell,
    collections::{BTreeMap, VecDeque},
    rc::Rc,
    time::{Duration, Instant},
};

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::{ledger::GRACE, *};

const WORKERS: usize = 3;
const BACKENDS: usize = 3;
const TIMEOUT: Duration = Duration::from_secs(10);
const FRONT: &str = "front";

fn address(backend: usize) -> SocketAddr {
    SocketAddr::from(([127, 0, 0, 1], 1 + backend as u16))
}

fn subject(backend: usize) -> Subject {
    Subject::Backend(address(backend))
}

fn listener() -> Subject {
    Subject::Listener(FRONT.into())
}

struct Worker {
    gates: BTreeMap<Subject, Rc<Gate>>,
    leases: Vec<(Subject, Lease)>,
    /// The latest closures published that it has yet to see. Earlier ones are skipped.
    unseen: Option<BTreeMap<Subject, Closure>>,
    reports: Rc<RefCell<VecDeque<Report>>>,
}

struct World {
    now: Instant,
    core: Core,
    workers: Vec<Worker>,
    verdicts: Vec<(Subject, Verdict)>,
}

impl World {
    /// One listener, and one pool of healthy backends.
    fn new() -> Self {
        let now = Instant::now();
        let worker = |_| {
            let reports = Rc::<RefCell<VecDeque<_>>>::default();
            let gate = |subject: Subject| {
                let reports = reports.clone();
                (
                    subject.clone(),
                    Gate::new(subject, move |report| {
                        reports.borrow_mut().push_back(report)
                    }),
                )
            };
            Worker {
                gates: (0..BACKENDS)
                    .map(subject)
                    .chain([listener()])
                    .map(gate)
                    .collect(),
                leases: Vec::new(),
                unseen: None,
                reports,
            }
        };
        let mut world = Self {
            now,
            core: Core::new(1, now),
            workers: (0..WORKERS).map(worker).collect(),
            verdicts: Vec::new(),
        };
        (0..WORKERS).for_each(|index| world.core.add_holder(Holder::Worker(index)));
        world.list(0..BACKENDS);
        (0..BACKENDS).for_each(|backend| world.check(backend, Check::Passed));
        world
    }

    fn list(&mut self, backends: impl IntoIterator<Item = usize>) {
        let members = backends
            .into_iter()
            .map(|backend| (address(backend), Duration::from_secs(30)))
            .collect();
        let pools = [(
            "back".into(),
            PoolLayout {
                members,
                min_active: 1,
                holds_calls: false,
            },
        )]
        .into();
        self.core.handle_layout(
            Layout {
                pools,
                listeners: [(FRONT.into(), vec!["back".into()])].into(),
                complete: true,
            },
            self.now,
        );
        self.publish();
    }

    fn drain(&mut self, backend: usize, until: Until, force: bool) -> Result<(), BelowMinimum> {
        let order = Order {
            reason: Reason::Operator,
            until,
            timeout: TIMEOUT,
            force,
        };
        let result = self.core.handle_drain(&[subject(backend)], order, self.now);
        self.publish();
        result
    }

    fn resume(&mut self, backend: usize) {
        self.core.handle_resume(
            &subject(backend),
            &[Reason::Operator, Reason::ReadOnly],
            self.now,
        );
        self.publish();
    }

    fn check(&mut self, backend: usize, check: Check) {
        self.core
            .handle_check(address(backend), check, self.now, self.now);
        self.publish();
    }

    fn restart(&mut self, backend: usize) {
        self.check(backend, Check::Down("refused".into()));
        self.check(backend, Check::Passed);
    }

    fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(due) = self.core.poll_timeout(self.now).filter(|due| *due <= end) {
            self.now = due;
            self.core.handle_timeout(due);
            self.publish();
        }
        self.now = end;
    }

    fn acquire(&mut self, worker: usize, subject: Subject) -> bool {
        let work = Work {
            kind: "call",
            detail: None,
            peer: address(9),
            since: self.now,
        };
        let worker = &mut self.workers[worker];
        worker.gates[&subject]
            .lease(work)
            .map(|lease| worker.leases.push((subject, lease)))
            .is_some()
    }

    /// The worker sees the latest snapshot, and ends whatever that cuts.
    fn obey(&mut self, worker: usize) {
        let worker = &mut self.workers[worker];
        if let Some(closures) = worker.unseen.take() {
            worker
                .gates
                .iter()
                .for_each(|(subject, gate)| gate.handle_closure(closures.get(subject).copied()));
            worker.leases.retain(|(_, lease)| !lease.gate().is_cut());
        }
    }

    fn report(&mut self, worker: usize) -> bool {
        let report = self.workers[worker].reports.borrow_mut().pop_front();
        let sent = report.map(|report| {
            self.core
                .handle_report(Holder::Worker(worker), report, self.now)
        });
        self.publish();
        sent.is_some()
    }

    /// Delivers every message, until none is left.
    fn settle(&mut self) {
        while self
            .workers
            .iter()
            .any(|worker| worker.unseen.is_some() || !worker.reports.borrow().is_empty())
        {
            for worker in 0..WORKERS {
                self.obey(worker);
                while self.report(worker) {}
            }
        }
    }

    /// Also checks the first promise, at the very moment of each verdict.
    fn publish(&mut self) {
        if self.core.poll_change(self.now) {
            let backends = self
                .core
                .backends(self.now)
                .filter_map(|(address, view)| Some((Subject::Backend(address), view.closure?)));
            let listeners = self
                .core
                .listeners()
                .filter_map(|(name, view)| Some((Subject::Listener(name), view.closure?)));
            let closures: BTreeMap<_, _> = backends.chain(listeners).collect();
            self.workers
                .iter_mut()
                .for_each(|worker| worker.unseen = Some(closures.clone()));
        }
        while let Some((subject, verdict)) = self.core.poll_verdict() {
            if verdict.outcome <= Outcome::Forced {
                for gate in self.workers.iter().map(|worker| &worker.gates[&subject]) {
                    assert!(
                        gate.leases() == 0 && !gate.is_open(),
                        "{subject} is in use after {verdict:?}"
                    );
                }
                assert_eq!(verdict.outcome == Outcome::Clean, verdict.tally.cut == 0);
            }
            self.verdicts.push((subject, verdict));
        }
    }

    fn view(&self, backend: usize) -> BackendView {
        self.core
            .backends(self.now)
            .find(|(known, _)| *known == address(backend))
            .unwrap()
            .1
    }

    fn listener_state(&self) -> State {
        self.core.listeners().next().unwrap().1.state
    }

    fn outcomes(&mut self) -> Vec<Outcome> {
        self.verdicts
            .drain(..)
            .map(|(_, verdict)| verdict.outcome)
            .collect()
    }
}

#[derive(Clone, Debug)]
enum Step {
    Acquire(usize, usize),
    Release(usize),
    Obey(usize),
    Report(usize),
    Drain(usize, bool),
    Resume(usize),
    Check(usize, bool),
    ReadOnly(usize),
    Pass(u64),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        4 => (0..WORKERS, 0..BACKENDS).prop_map(|(worker, backend)| Step::Acquire(worker, backend)),
        4 => (0..WORKERS).prop_map(Step::Release),
        8 => (0..WORKERS).prop_map(Step::Obey),
        12 => (0..WORKERS).prop_map(Step::Report),
        2 => (0..BACKENDS, any::<bool>()).prop_map(|(backend, force)| Step::Drain(backend, force)),
        1 => (0..BACKENDS).prop_map(Step::Resume),
        2 => (0..BACKENDS, prop::bool::weighted(0.8)).prop_map(|(backend, passed)| Step::Check(backend, passed)),
        1 => (0..BACKENDS).prop_map(Step::ReadOnly),
        1 => (0..6000u64).prop_map(Step::Pass),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn verdicts_are_true_and_intent_holds_under_any_interleaving(steps in vec(step(), 0..300)) {
        let mut world = World::new();
        let mut drained = [false; BACKENDS];
        let mut due = [false; BACKENDS];
        for step in steps {
            match step {
                Step::Acquire(worker, backend) => _ = world.acquire(worker, subject(backend)),
                Step::Release(worker) => drop(world.workers[worker].leases.pop()),
                Step::Obey(worker) => world.obey(worker),
                Step::Report(worker) => _ = world.report(worker),
                Step::Drain(backend, force) => {
                    let available = |world: &World| (0..BACKENDS).map(|it| world.view(it)).filter(|it| it.serving.is_some() && it.reasons.is_empty()).count();
                    let before = available(&world);
                    let accepted = world.drain(backend, Until::Resume, force).is_ok();
                    prop_assert!(force || available(&world) >= before.min(1));
                    drained[backend] |= accepted;
                    due[backend] |= accepted;
                }
                Step::Resume(backend) => {
                    drained[backend] = false;
                    world.resume(backend);
                }
                Step::Check(backend, true) => world.check(backend, Check::Passed),
                Step::Check(backend, false) => world.check(backend, Check::Down("refused".into())),
                Step::ReadOnly(backend) => {
                    world.core.handle_read_only(address(backend));
                    world.publish();
                }
                Step::Pass(millis) => world.pass(Duration::from_millis(millis)),
            }
            for (backend, due) in due.iter_mut().enumerate() {
                *due &= !world.verdicts.iter().any(|(judged, _)| *judged == subject(backend));
                prop_assert!(!drained[backend] || matches!(world.view(backend).state, State::Draining | State::Drained));
            }
            world.verdicts.clear();
        }
        world.pass(TIMEOUT + GRACE);
        for backend in (0..BACKENDS).filter(|backend| due[*backend]) {
            prop_assert!(world.verdicts.iter().any(|(judged, _)| *judged == subject(backend)), "a drain got no verdict");
        }
    }
}

#[test]
fn the_last_lease_to_end_brings_the_verdict() {
    let mut world = World::new();
    assert!(world.acquire(0, subject(0)) && world.acquire(2, subject(0)));
    world.drain(0, Until::Resume, false).unwrap();
    world.settle();
    assert!(!world.acquire(1, subject(0)));
    world.workers[0].leases.clear();
    world.settle();
    assert!(world.verdicts.is_empty() && !world.view(0).fenced);
    world.workers[2].leases.clear();
    world.settle();
    assert_eq!(
        world.verdicts[0].1.tally,
        Tally {
            finished: 2,
            ..Tally::default()
        }
    );
    assert_eq!(
        (world.outcomes(), world.view(0).state, world.view(0).fenced),
        (vec![Outcome::Clean], State::Drained, true)
    );
}

#[test]
fn the_latest_deadline_cuts_and_a_later_request_is_judged_afresh() {
    let mut world = World::new();
    world.acquire(0, subject(0));
    for _ in 0..2 {
        world.drain(0, Until::Resume, false).unwrap();
        world.pass(TIMEOUT / 2);
        world.settle();
    }
    assert!(world.verdicts.is_empty());
    world.pass(TIMEOUT / 2);
    world.settle();
    world.drain(0, Until::Resume, false).unwrap();
    world.settle();
    assert_eq!(world.outcomes(), [Outcome::Forced, Outcome::Clean]);
}

#[test]
fn a_silent_holder_is_named() {
    let mut world = World::new();
    world.core.add_holder(Holder::Kernel);
    world.drain(0, Until::Resume, false).unwrap();
    world.settle();
    world.pass(TIMEOUT + GRACE);
    assert_eq!(
        world.verdicts[0].1.blockers,
        [Blocker::new("kernel", "has not reported")]
    );
    assert_eq!(
        (world.outcomes(), world.view(0).state),
        (vec![Outcome::Unconfirmed], State::Draining)
    );
}

#[test]
fn work_adopted_after_a_report_takes_the_report_back() {
    let mut world = World::new();
    world.acquire(0, subject(0));
    world.drain(0, Until::Resume, false).unwrap();
    world.settle();
    let moved = world.workers[1].gates[&subject(0)].adopt(Work {
        kind: "link",
        detail: None,
        peer: address(9),
        since: world.now,
    });
    world.settle();
    world.workers[0].leases.clear();
    world.settle();
    assert!(world.verdicts.is_empty());
    drop(moved);
    world.settle();
    assert_eq!(world.outcomes(), [Outcome::Clean]);
}

#[test]
fn a_resume_cancels_and_waits_for_a_new_check_then_ramps() {
    let mut world = World::new();
    world.drain(0, Until::Resume, false).unwrap();
    let earlier = world.now;
    world.pass(Duration::from_secs(1));
    world.resume(0);
    world
        .core
        .handle_check(address(0), Check::Passed, earlier, world.now);
    assert_eq!(
        (world.outcomes(), world.view(0).state),
        (vec![Outcome::Cancelled], State::Starting)
    );
    world.check(0, Check::Passed);
    assert_eq!(world.view(0).state, State::Warming);
    world.pass(Duration::from_secs(30));
    assert_eq!(world.view(0).state, State::Active);
}

#[test]
fn each_term_is_lifted_only_by_its_own_event() {
    let mut world = World::new();
    for (backend, until) in [Until::Resume, Until::Restart, Until::Gone]
        .into_iter()
        .enumerate()
    {
        world.drain(backend, until, true).unwrap();
        world.drain(0, until, true).unwrap();
    }
    let open = |world: &World| [0, 1, 2].map(|backend| world.view(backend).reasons.is_empty());
    world.check(1, Check::Failed("slow".into()));
    world.check(1, Check::Passed);
    assert_eq!(open(&world), [false; 3]);
    (0..BACKENDS).for_each(|backend| world.restart(backend));
    assert_eq!(open(&world), [false, true, false]);
    world.list([]);
    world.list(0..BACKENDS);
    assert_eq!(open(&world), [false, true, true]);
}

#[test]
fn the_last_backend_closes_after_its_listener_and_reopens_it() {
    let mut world = World::new();
    world.list([0]);
    world.acquire(0, listener());
    assert_eq!(world.drain(0, Until::Resume, false).unwrap_err().left, 0);
    world.drain(0, Until::Resume, true).unwrap();
    world.settle();
    assert_eq!(world.listener_state(), State::Draining);
    assert!(
        world.acquire(0, subject(0)),
        "a call that crosses the notice is served"
    );
    world.workers[0].leases.clear();
    world.settle();
    assert_eq!(
        (world.outcomes(), world.view(0).state),
        (vec![Outcome::Clean; 2], State::Drained)
    );
    world.resume(0);
    assert_eq!(world.listener_state(), State::Drained);
    world.check(0, Check::Passed);
    assert_eq!(world.listener_state(), State::Active);
}
