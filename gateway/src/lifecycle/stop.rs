//! The graceful stop, in its one order.

use std::time::Duration;

use anyhow::Result;
use sd_notify::NotifyState;
use tokio::time::{Instant, sleep, timeout_at};

use super::{gateway::Gateway, notify};
use crate::{
    control::{Announce, Control, DrainRequest, Error, Usage},
    drain::{Order, Reason, Subject, Until},
    proxy::Workers,
};

/// For last bytes to leave, once a deadline has passed or the current process has gone.
pub(super) const PARTING: Duration = Duration::from_millis(200);

impl Gateway {
    pub(super) async fn stop(mut self) -> Result<()> {
        tracing::info!("stopping");
        notify(&[NotifyState::Stopping]);
        self.requests.close();
        while self.requests.try_recv().is_ok() {}
        let snapshot = self.control.snapshot();
        let drain = snapshot.config.drain;

        self.readiness.update(|flags| flags.stopping = true);
        self.registries.withdraw().await;
        sleep(drain.announce).await;

        let deadline = Instant::now() + drain.timeout;
        let request = DrainRequest {
            subjects: snapshot
                .listeners
                .keys()
                .cloned()
                .map(Subject::Listener)
                .collect(),
            order: Order {
                reason: Reason::Stopping,
                until: Until::Resume,
                timeout: drain.timeout,
                force: true,
            },
            by: "stop".to_owned(),
            announce: Announce::Yes,
        };
        match self.control.drain(request).await {
            Ok(pending) => {
                pending.verdict().await?;
                _ = timeout_at(deadline, await_idle(&self.control, None)).await;
            }
            // The listeners drain all the same, and a stop is not for the disk to remember.
            Err(Error::NotRecorded(_)) => {
                let idle = await_idle(&self.control, Some(&self.workers));
                _ = timeout_at(deadline + PARTING, idle).await;
            }
            Err(error) => return Err(error.into()),
        }

        self.operator.leave_fleet().await;
        self.admin.close().await;
        drop(self.kernel);
        // The links to the backends, all empty now, close with the process.
        tracing::info!("stopped");
        Ok(())
    }
}

/// Waits out the work that no client is waiting for, such as one-way and abandoned calls,
/// and with `workers` for their last client link too.
pub(super) async fn await_idle(control: &Control, workers: Option<&Workers>) -> Result<(), Error> {
    let is_idle = |usage: &Usage| usage.in_flight == 0;
    while workers.is_some_and(|workers| workers.links() > 0)
        || !control.census().await?.backends.values().all(is_idle)
    {
        sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}
