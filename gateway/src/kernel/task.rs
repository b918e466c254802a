//! Drives the [`KernelHolder`]: the ring's events, timers, and slow work on other threads.

use std::{
    net::SocketAddr,
    os::fd::AsFd,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use anyhow::Result;
use aya::maps::{MapData, RingBuf};
use ebbgate_ebpf::RING_BYTES;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::{
    sync::oneshot,
    task::JoinSet,
    time::{MissedTickBehavior, interval},
};

use super::{
    holder::{KernelHolder, Rounds},
    ledger::Ledger,
    scan::Found,
    survey::Survey,
};
use crate::{
    control::{Attachment, Census, Cue, Usage},
    sys,
};

/// How often ramps, watched cgroups and the metric are brought up to date.
const TICK: Duration = Duration::from_millis(100);
/// How often a drain asks after a socket that will raise no event.
const POLL: Duration = Duration::from_millis(2);
/// Beyond this many jobs on other threads, a census waits.
const JOBS: usize = 4;
/// A ring that gave up this many events at one go may have been full. Each takes 16 bytes.
const RING_EVENTS: usize = RING_BYTES / 16 - 1;

/// The holder, which this task shares with the control task on the same thread.
#[derive(Clone)]
pub(super) struct Shared(Arc<Mutex<Option<KernelHolder>>>);

impl Shared {
    pub(super) fn new(holder: KernelHolder) -> Self {
        Self(Arc::new(Mutex::new(Some(holder))))
    }

    /// Does nothing once the holder has ended.
    pub(super) fn with<T>(&self, act: impl FnOnce(&mut KernelHolder) -> T) -> Option<T> {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .as_mut()
            .map(act)
    }

    pub(super) fn end(&self) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
    }
}

pub(super) struct Task {
    holder: Shared,
    ledger: Arc<Ledger>,
    jobs: JoinSet<Done>,
    scanning: bool,
    /// The kernel's count when it was last read, and the total, which does not wrap.
    steered: (u32, u64),
}

enum Done {
    Scan(Result<FxHashMap<SocketAddr, Found>>),
    Naming(Rounds, Result<Survey>),
    Census(oneshot::Sender<Census>, Result<Survey>),
}

impl Task {
    pub(super) fn new(holder: Shared, ledger: Arc<Ledger>) -> Self {
        // The proof's connects are not a client's.
        let steered = (ledger.steered().unwrap_or_default(), 0);
        Self {
            holder,
            ledger,
            jobs: JoinSet::new(),
            scanning: false,
            steered,
        }
    }

    /// Ends with the holder, or with an error. The holder's silence then makes verdicts unconfirmed.
    pub(super) async fn run(
        mut self,
        mut attachment: Attachment,
        mut ring: RingBuf<MapData>,
    ) -> Result<()> {
        let events = sys::watch_readable(ring.as_fd().try_clone_to_owned()?)?;
        let [mut tick, mut poll] = [TICK, POLL].map(|period| {
            let mut timer = interval(period);
            timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
            timer
        });
        let holder = self.holder.clone();
        while let Some(polling) = holder.with(|holder| self.start_jobs(holder)) {
            tokio::select! {
                ready = events.readable() => {
                    let mut ready = ready?;
                    if self.read_ring(&mut ring) {
                        ready.clear_ready();
                    }
                }
                // The holder has seen a snapshot already, and may now have jobs to start.
                cue = attachment.next(), if self.jobs.len() < JOBS => {
                    if let Cue::Census(reply) = cue {
                        let questions = holder.with(|holder| holder.census()).unwrap_or_default();
                        self.spawn(|ledger| Done::Census(reply, Survey::take(ledger, questions)));
                    }
                }
                Some(done) = self.jobs.join_next() => self.finish(done?),
                _ = poll.tick(), if polling => {
                    holder.with(KernelHolder::handle_poll);
                }
                _ = tick.tick() => {
                    holder.with(KernelHolder::handle_tick);
                    self.count_steered();
                }
            }
        }
        Ok(())
    }

    /// Returns whether the holder is waiting on a poll.
    fn start_jobs(&mut self, holder: &mut KernelHolder) -> bool {
        if !self.scanning
            && let Some(scan) = holder.poll_scan()
        {
            self.scanning = true;
            self.spawn(|ledger| Done::Scan(scan.run(ledger)));
        }
        if let Some((rounds, questions)) = holder.poll_naming() {
            self.spawn(|ledger| Done::Naming(rounds, Survey::take(ledger, questions)));
        }
        holder.is_polling()
    }

    fn spawn(&mut self, job: impl FnOnce(&Ledger) -> Done + Send + 'static) {
        let ledger = self.ledger.clone();
        self.jobs.spawn_blocking(move || job(&ledger));
    }

    fn finish(&mut self, done: Done) {
        match done {
            Done::Scan(result) => {
                self.scanning = false;
                self.holder.with(|holder| holder.handle_scan(result));
            }
            Done::Naming(rounds, survey) => {
                self.holder
                    .with(|holder| holder.handle_naming(rounds, survey));
            }
            Done::Census(reply, Ok(survey)) => {
                self.holder.with(|holder| holder.handle_gone(&survey.gone));
                let backends = survey.answers.into_iter().map(|answer| {
                    let (kernel_connections, blockers) =
                        (Some(answer.connections), answer.blockers);
                    (
                        answer.address,
                        Usage {
                            kernel_connections,
                            blockers,
                            ..Usage::default()
                        },
                    )
                });
                let steered = self.count_steered();
                _ = reply.send(Census {
                    backends: backends.collect(),
                    steered,
                    ..Census::default()
                });
            }
            Done::Census(_, Err(error)) => {
                tracing::warn!("cannot list the kernel's connections: {error:#}");
            }
        }
    }

    /// Returns whether it emptied the ring.
    fn read_ring(&self, ring: &mut RingBuf<MapData>) -> bool {
        let mut slots = FxHashSet::default();
        let mut events = 0;
        while events < RING_EVENTS
            && let Some(event) = ring.next()
        {
            slots.extend(event.first_chunk().copied().map(u32::from_ne_bytes));
            events += 1;
        }
        self.holder.with(|holder| match events {
            RING_EVENTS => holder.handle_overflow(),
            _ => slots
                .into_iter()
                .for_each(|slot| holder.handle_change(slot)),
        });
        events < RING_EVENTS
    }

    fn count_steered(&mut self) -> u64 {
        let (last, total) = self.steered;
        let now = self.ledger.steered().unwrap_or(last);
        let more = now.wrapping_sub(last).into();
        metrics::counter!("ebbgate_steered_connects_total").increment(more);
        self.steered = (now, total + more);
        total + more
    }
}
