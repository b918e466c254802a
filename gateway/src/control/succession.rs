//! How intent passes from one process to the next: standby, leading, frozen, retired.

use std::{collections::BTreeMap, mem, net::SocketAddr, sync::Arc, time::Instant};

use tokio::sync::{OwnedRwLockWriteGuard, mpsc};

use super::{Control, Error, Memory, memory::Request, task::Task};
use crate::drain::{Closure, Holder, Report, Subject};

pub(super) enum Role {
    /// It has not been given the intent yet.
    Standby,
    Leading,
    /// An upgrade is committing. It serves by its last snapshot, and publishes no other.
    Frozen(mpsc::UnboundedSender<Owed>),
    /// Replaced: it publishes what its successor says, and passes reports on.
    Retired(mpsc::UnboundedSender<Owed>),
}

impl Role {
    pub(super) fn publishes(&self) -> bool {
        matches!(self, Self::Standby | Self::Leading)
    }
}

/// What a replaced process owes its successor.
#[derive(Debug)]
pub enum Owed {
    Report(Holder, Report),
    ReadOnly(SocketAddr),
}

impl Control {
    /// Ends the standby, with what the state file or an earlier process knew.
    pub async fn lead(&self, memory: Memory) -> Result<(), Error> {
        self.ask(|task| task.lead(memory)).await
    }

    /// Lets listeners accept, once the first checks have run.
    pub fn open(&self) {
        self.tell(|task| {
            task.may_accept = true;
            task.core.handle_timeout(Instant::now());
        });
    }

    /// Stops all change, so that the memory stays true while a successor takes it.
    pub async fn freeze(&self) -> Result<(Memory, Frozen), Error> {
        let commands = self.turnstile.clone().write_owned().await;
        let (send, owed) = mpsc::unbounded_channel();
        let freeze = |task: &mut Task| {
            task.publish_changes();
            task.role = Role::Frozen(send);
            (task.memory(), task.last_draft())
        };
        let (memory, number) = self.ask(freeze).await?;
        // Two processes must not write at once. After a failure the successor writes it again.
        _ = self.recorded(number).await;
        Ok((
            memory,
            Frozen {
                control: self.clone(),
                owed: Some(owed),
                _commands: commands,
            },
        ))
    }

    /// In a retired process, obeys the successor's closures.
    pub fn follow(&self, closures: BTreeMap<Subject, Closure>) {
        self.tell(move |task| task.follow(&closures));
    }
}

/// Holds back commands. Dropping it thaws the task, as if nothing had happened.
pub struct Frozen {
    control: Control,
    owed: Option<mpsc::UnboundedReceiver<Owed>>,
    _commands: OwnedRwLockWriteGuard<()>,
}

impl Frozen {
    /// Gives up all intent. Whoever waits for a verdict must ask the successor.
    pub async fn retire(mut self) -> Result<mpsc::UnboundedReceiver<Owed>, Error> {
        self.control.ask(Task::retire).await?;
        self.owed.take().ok_or(Error::Gone)
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        self.control.tell(|task| {
            if let Role::Frozen(_) = task.role {
                task.role = Role::Leading;
                task.core.handle_timeout(Instant::now());
            }
        });
    }
}

impl Task {
    fn lead(&mut self, mut memory: Memory) {
        let now = Instant::now();
        self.verdicts = mem::take(&mut memory.verdicts).into();
        let requests = mem::take(&mut memory.requests);
        self.membership = memory.restore(&mut self.core, now);
        self.role = Role::Leading;
        self.reload(self.setup.clone());
        for Request {
            subject,
            left,
            by,
            leaves,
        } in requests
        {
            self.core.request(&subject, left, now);
            let waiting = self.waiting.entry(subject).or_default();
            (waiting.by, waiting.leaves) = (by, leaves);
        }
    }

    fn memory(&self) -> Memory {
        let (snapshot, now) = (self.outlets.snapshots.borrow(), Instant::now());
        let requests = self.waiting.iter().filter_map(|(subject, waiting)| {
            let left = self.core.deadline(subject)? - now;
            Some(Request {
                subject: subject.clone(),
                left,
                by: waiting.by.clone(),
                leaves: waiting.leaves.clone(),
            })
        });
        let mut memory = Memory::of(&snapshot, &self.membership, now);
        (memory.requests, memory.verdicts) = (requests.collect(), self.verdicts.clone().into());
        memory
    }

    fn retire(&mut self) {
        let Role::Frozen(owed) = &self.role else {
            return;
        };
        self.role = Role::Retired(owed.clone());
        self.waiting.clear();
        self.observers.clear();
        self.checkers.stop();
        self.outlets
            .snapshots
            .send_modify(|snapshot| Arc::make_mut(snapshot).standby = true);
    }

    fn follow(&mut self, closures: &BTreeMap<Subject, Closure>) {
        self.outlets.snapshots.send_modify(|snapshot| {
            let snapshot = Arc::make_mut(snapshot);
            snapshot.number += 1;
            for (address, view) in &mut snapshot.backends {
                view.closure = closures.get(&Subject::Backend(*address)).copied();
            }
            for (name, entry) in &mut snapshot.listeners {
                entry.view.closure = closures.get(&Subject::Listener(name.clone())).copied();
            }
        });
    }
}
