//! What `/ready` and the QoS probes answer.

use tokio::sync::watch;

#[derive(Clone, Default)]
pub(super) struct Readiness {
    flags: watch::Sender<Flags>,
    ready: watch::Sender<bool>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Flags {
    pub(super) started: bool,
    /// By the QoS command.
    pub(super) offline: bool,
    pub(super) stopping: bool,
}

impl Flags {
    pub(super) fn is_ready(self) -> bool {
        self.started && !self.offline && !self.stopping
    }
}

impl Readiness {
    pub(super) fn flags(&self) -> Flags {
        *self.flags.borrow()
    }

    /// Follows what `/ready` answers.
    pub(super) fn subscribe(&self) -> watch::Receiver<bool> {
        self.ready.subscribe()
    }

    pub(super) async fn started(&self) {
        _ = self.flags.subscribe().wait_for(|flags| flags.started).await;
    }

    pub(super) fn update(&self, change: impl FnOnce(&mut Flags)) {
        self.flags.send_modify(change);
        self.ready.send_replace(self.flags().is_ready());
    }
}
