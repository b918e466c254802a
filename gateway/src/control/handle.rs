//! The commands that the control task takes.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use futures_util::future::{join_all, try_join_all};
use tokio::{
    sync::{RwLock, broadcast, mpsc, oneshot, watch},
    time::timeout,
};

use super::{
    Attachment, Census, Error, Event, Intent, Judgement, Probe, Setup, Snapshot, StateFile,
    disk::{self, Receipt},
    health::Checkers,
    succession::Role,
    task::{Command, Outlets, Task},
};
use crate::{
    drain::{Holder, Name, Order, Reason, Subject, Verdict},
    pool::Member,
};

/// How long the state file may take to reach the disk.
const RECORDING: Duration = Duration::from_secs(10);
/// How long a census waits for a holder.
const COUNTING: Duration = Duration::from_secs(1);

/// A handle to the control task.
#[derive(Clone)]
pub struct Control {
    commands: mpsc::UnboundedSender<Command>,
    snapshots: watch::Receiver<Arc<Snapshot>>,
    receipts: watch::Receiver<Receipt>,
    events: broadcast::Sender<Event>,
    /// Commands pass together; an upgrade closes it.
    pub(super) turnstile: Arc<RwLock<()>>,
}

impl Control {
    /// Spawns the task, on standby until [`Self::lead`]. `stored` is what `file` holds now.
    pub fn start(setup: Setup, file: StateFile, stored: Intent, probe: Probe) -> Self {
        let (commands, received) = mpsc::unbounded_channel();
        let (publish, snapshots) = watch::channel(Arc::new(Snapshot {
            config: setup.config.clone(),
            standby: true,
            ..Snapshot::default()
        }));
        let (acknowledge, receipts) = watch::channel(Receipt::default());
        let outlets = Outlets {
            snapshots: publish,
            drafts: watch::Sender::default(),
            events: broadcast::Sender::new(1024),
        };
        let control = Self {
            commands,
            snapshots,
            receipts,
            events: outlets.events.clone(),
            turnstile: Arc::default(),
        };
        let drafts = outlets.drafts.subscribe();
        let mut task = Task::new(setup, Checkers::new(probe, control.clone()), outlets);
        task.core.add_holder(Holder::Disk);
        let (Attachment { reporter, .. }, _) = Attachment::new(&control, Holder::Disk);
        tokio::spawn(disk::keep_recorded(
            file,
            stored,
            drafts,
            acknowledge,
            reporter,
        ));
        tokio::spawn(task.run(received));
        control
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshots.borrow().clone()
    }

    pub fn snapshots(&self) -> watch::Receiver<Arc<Snapshot>> {
        self.snapshots.clone()
    }

    /// Waits for a snapshot that satisfies a condition, which may be the current one.
    pub async fn until(&self, holds: impl Fn(&Snapshot) -> bool) -> Result<Arc<Snapshot>, Error> {
        let mut snapshots = self.snapshots();
        let found = snapshots.wait_for(|snapshot| holds(snapshot)).await;
        found
            .map(|snapshot| snapshot.clone())
            .map_err(|_| Error::Gone)
    }

    pub fn events(&self) -> broadcast::Receiver<Event> {
        self.events.subscribe()
    }

    /// The latest verdicts, newest first.
    pub async fn verdicts(&self) -> Result<Vec<Judgement>, Error> {
        self.ask(|task| task.verdicts.iter().cloned().collect())
            .await
    }

    /// Asks every holder for its figures. A holder that answers has obeyed the current snapshot.
    pub async fn census(&self) -> Result<Census, Error> {
        let holders = self
            .ask(|task| task.inquiries.values().cloned().collect::<Vec<_>>())
            .await?;
        let answers = holders.into_iter().map(|holder| {
            timeout(COUNTING, async move {
                let (reply, answer) = oneshot::channel();
                holder.send(reply).await.ok()?;
                answer.await.ok()
            })
        });
        let mut census = Census::default();
        join_all(answers)
            .await
            .into_iter()
            .flatten()
            .flatten()
            .for_each(|answer| census.merge(answer));
        Ok(census)
    }

    /// Closes the subjects, and returns once that is on disk. The drain outlives the caller.
    pub async fn drain(&self, request: DrainRequest) -> Result<PendingDrain, Error> {
        let subjects = request.subjects.clone();
        Ok(PendingDrain {
            subjects,
            verdicts: self.command(|task| task.drain(request)).await?,
        })
    }

    /// Lifts reasons, and returns once that is on disk. See [`Self::await_ready`].
    pub async fn resume(
        &self,
        subjects: Vec<Subject>,
        lifted: &'static [Reason],
    ) -> Result<(), Error> {
        self.command(move |task| task.resume(&subjects, lifted))
            .await
    }

    /// Adds a backend to a pool, or changes its weight. It does not lift a drain.
    pub async fn join(&self, pool: Name, address: SocketAddr, weight: u32) -> Result<(), Error> {
        self.command(move |task| task.join(&pool, address, weight))
            .await
    }

    /// Drains a backend, which then leaves the pool unless it was resumed.
    pub async fn leave(
        &self,
        pool: Name,
        address: SocketAddr,
        order: Order,
        by: String,
        announce: Announce,
    ) -> Result<PendingDrain, Error> {
        let subjects = vec![Subject::Backend(address)];
        let request = DrainRequest {
            subjects: subjects.clone(),
            order,
            by,
            announce,
        };
        Ok(PendingDrain {
            subjects,
            verdicts: self
                .command(move |task| task.leave(&pool, address, request))
                .await?,
        })
    }

    /// Logs, counts and broadcasts a verdict that was combined elsewhere.
    pub async fn announce(
        &self,
        subject: Subject,
        by: String,
        verdict: Verdict,
    ) -> Result<(), Error> {
        self.ask(|task| task.announce(subject, by, verdict)).await
    }

    /// Replaces what a pool's registry lists.
    pub async fn discovered(&self, pool: Name, members: Vec<Member>) -> Result<(), Error> {
        self.ask(move |task| task.handle_discovered(&pool, members))
            .await
    }

    pub async fn reload(&self, setup: Setup) -> Result<(), Error> {
        self.ask(|task| task.reload(setup)).await
    }

    pub fn attach(&self, holder: Holder) -> Attachment {
        let (attachment, inquiries) = Attachment::new(self, holder);
        self.tell(move |task| {
            task.core.add_holder(holder);
            task.inquiries.insert(holder, inquiries);
        });
        attachment
    }

    /// Shows `observer` each snapshot from the next one on, before anyone else can see it.
    pub fn before_publish(&self, observer: impl FnMut(&Arc<Snapshot>) + Send + 'static) {
        self.tell(|task| {
            task.observers.push(Box::new(observer));
            task.core.handle_timeout(std::time::Instant::now());
        });
    }

    pub(super) fn tell(&self, command: impl FnOnce(&mut Task) + Send + 'static) {
        self.send(Command::Run(Box::new(command)));
    }

    pub(super) fn send(&self, command: Command) {
        // The task ends only with the process.
        _ = self.commands.send(command);
    }

    /// Returns after the command's effects have been published, since the task shares this thread.
    pub(super) async fn ask<T: Send + 'static>(
        &self,
        command: impl FnOnce(&mut Task) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let (reply, answer) = oneshot::channel();
        self.tell(|task| _ = reply.send(command(task)));
        answer.await.map_err(|_| Error::Gone)
    }

    /// Changes the intent, and waits until the change is on disk.
    async fn command<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Task) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let turn = self.turnstile.read().await;
        let (value, number) = self
            .ask(|task| {
                if !matches!(task.role, Role::Leading) {
                    Err(Error::Gone)
                } else {
                    Ok((change(task)?, task.last_draft() + 1))
                }
            })
            .await??;
        drop(turn);
        self.recorded(number).await?;
        Ok(value)
    }

    pub(super) async fn recorded(&self, number: u64) -> Result<(), Error> {
        let mut receipts = self.receipts.clone();
        match timeout(
            RECORDING,
            receipts.wait_for(|receipt| receipt.number >= number),
        )
        .await
        {
            Ok(Ok(receipt)) => receipt
                .failure
                .clone()
                .map_or(Ok(()), |failure| Err(Error::NotRecorded(failure))),
            Ok(Err(_)) => Err(Error::Gone),
            Err(_) => Err(Error::NotRecorded(format!(
                "the disk has not answered in {RECORDING:?}"
            ))),
        }
    }
}

#[derive(Clone, Debug)]
pub struct DrainRequest {
    /// Checked against `min_active` together.
    pub subjects: Vec<Subject>,
    pub order: Order,
    /// Who asked, for the log.
    pub by: String,
    pub announce: Announce,
}

/// Whether a verdict is logged, counted and broadcast. A fleet announces the combined one instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Announce {
    Yes,
    No,
}

/// A drain that is under way.
pub struct PendingDrain {
    subjects: Vec<Subject>,
    verdicts: Vec<oneshot::Receiver<Verdict>>,
}

impl PendingDrain {
    /// The worst of the subjects' verdicts.
    pub async fn verdict(self) -> Result<Verdict, Error> {
        self.verdicts().await.map(Verdict::of_subjects)
    }

    /// Each subject's verdict.
    pub async fn verdicts(self) -> Result<Vec<(Subject, Verdict)>, Error> {
        let verdicts = try_join_all(self.verdicts).await.map_err(|_| Error::Gone)?;
        Ok(self.subjects.into_iter().zip(verdicts).collect())
    }
}
