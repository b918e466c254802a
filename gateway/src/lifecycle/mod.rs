//! The gateway process: start, reload, upgrade and stop.

mod gateway;
mod provider_qos;
mod qos;
mod readiness;
mod reload;
mod setup;
mod signals;
mod sockets;
mod state_dir;
mod stop;
mod upgrade;

use std::{net::SocketAddr, path::PathBuf};

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::sync::oneshot;

pub use self::setup::check_certificates;
#[cfg(feature = "fuzz")]
pub(crate) use self::upgrade::fuzz;
use self::{
    gateway::Gateway,
    signals::{Signals, Wish},
    upgrade::Predecessor,
};
use crate::{admin::Request, config::Config, sys};

/// What a gateway that has begun to serve can tell its operator.
#[derive(Clone, Debug)]
pub struct Started {
    pub admin: SocketAddr,
    pub state_dir: PathBuf,
    /// It took over from an older process.
    pub is_successor: bool,
}

/// Runs the gateway on this thread, which must be the main one, until it has stopped.
///
/// `config` is what was read from `file`, if there is one. Its error is reported from here, so that
/// it also reaches whoever asked for an upgrade.
pub fn run(
    file: Option<PathBuf>,
    config: Result<Config>,
    on_ready: impl FnOnce(&Config, &Started),
) -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit.maximum,
            ..limit
        },
    )?;
    // So that a verdict does not wait for a busy worker's core. A sandbox may forbid it.
    _ = sys::take_short_turns();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let ended = runtime.block_on(async {
        let mut signals = Signals::catch()?;
        let mut predecessor = Predecessor::find()?;
        let start = async { Gateway::start(file, config?, predecessor.as_mut()).await };
        match start.await {
            Ok(gateway) => {
                gateway.announce_ready(on_ready);
                drop(predecessor);
                serve(gateway, &mut signals).await
            }
            Err(error) => {
                if let Some(predecessor) = predecessor {
                    predecessor.report_failure(&error).await;
                }
                Err(error)
            }
        }
    });
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    ended
}

/// Takes one request at a time, so that no two changes of the process overlap.
async fn serve(mut gateway: Gateway, signals: &mut Signals) -> Result<()> {
    loop {
        let request = tokio::select! {
            biased;
            // Nobody waits for the answer to a signal.
            wish = signals.next() => match wish {
                Wish::Stop => return gateway.stop().await,
                Wish::Reload => Request::Reload(oneshot::channel().0),
                Wish::Upgrade => Request::Upgrade(oneshot::channel().0),
            },
            Some(request) = gateway.requests.recv() => request,
        };
        match request {
            Request::Reload(reply) => {
                let reloaded = gateway.reload().await.inspect_err(|error| {
                    tracing::error!("reload failed, so nothing has changed: {error:#}")
                });
                _ = reply.send(reloaded);
            }
            Request::Upgrade(reply) => match gateway.upgrade().await {
                Ok(successor) => {
                    let answer = |pid| _ = reply.send(Ok(pid));
                    return upgrade::retire(gateway, successor, signals, answer).await;
                }
                Err(error) => {
                    tracing::error!("upgrade failed, so this process serves on: {error:#}");
                    _ = reply.send(Err(error));
                }
            },
        }
    }
}

/// Tells systemd, if it is listening.
fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!(%error, "cannot notify systemd");
    }
}
