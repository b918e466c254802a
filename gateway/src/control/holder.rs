//! A holder's line to the control task.

use std::{future::pending, net::SocketAddr, sync::Arc, time::Instant};

use tokio::sync::{mpsc, oneshot, watch};

use super::{Census, Control, Snapshot, task::Command};
use crate::drain::{Check, Holder, Report};

/// Makes its owner part of every verdict. Dropping it does not: silence is `unconfirmed`.
pub struct Attachment {
    snapshots: watch::Receiver<Arc<Snapshot>>,
    inquiries: mpsc::Receiver<oneshot::Sender<Census>>,
    pub reporter: Reporter,
}

impl Attachment {
    pub(super) fn new(
        control: &Control,
        holder: Holder,
    ) -> (Self, mpsc::Sender<oneshot::Sender<Census>>) {
        let (inquire, inquiries) = mpsc::channel(64);
        let mut snapshots = control.snapshots();
        snapshots.mark_changed();
        (
            Self {
                snapshots,
                inquiries,
                reporter: Reporter {
                    control: control.clone(),
                    holder,
                },
            },
            inquire,
        )
    }

    /// Cancel safe. A census is never asked for ahead of a snapshot that was published before it.
    pub async fn next(&mut self) -> Cue {
        tokio::select! {
            biased;
            Ok(()) = self.snapshots.changed() => Cue::Snapshot(self.snapshots.borrow_and_update().clone()),
            Some(reply) = self.inquiries.recv() => Cue::Census(reply),
            else => pending().await,
        }
    }
}

pub enum Cue {
    /// Obey it, and report on each round in it.
    Snapshot(Arc<Snapshot>),
    Census(oneshot::Sender<Census>),
}

#[derive(Clone)]
pub struct Reporter {
    control: Control,
    holder: Holder,
}

impl Reporter {
    pub fn report(&self, report: Report) {
        self.control.send(Command::Report(self.holder, report));
    }

    /// The backend sent READONLY.
    pub fn read_only(&self, backend: SocketAddr) {
        self.control
            .tell(move |task| task.handle_read_only(backend));
    }

    /// A connect begun at `began` failed, which ejects the backend until a check passes.
    pub fn unreachable(&self, backend: SocketAddr, began: Instant, cause: Arc<str>) {
        self.control.tell(move |task| {
            task.core
                .handle_check(backend, Check::Down(cause), began, Instant::now())
        });
    }

    /// Leaves all verdicts. Only for a holder that is known to hold nothing.
    pub fn detach(&self) {
        let holder = self.holder;
        self.control.tell(move |task| task.detach(holder));
    }
}
