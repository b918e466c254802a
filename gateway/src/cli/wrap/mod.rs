//! `ebbgate wrap`

mod process;
mod seat;

use std::{
    ffi::OsString,
    io::ErrorKind,
    net::TcpListener,
    process::{Command, ExitCode, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use futures_util::StreamExt;
use rustix::process::Signal;
use sd_notify::NotifyState;
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use self::{
    process::{Group, Reaper},
    seat::Seat,
};
use super::{log, signals::catch};
use crate::{
    admin::Period,
    config::{Backend, LogFormat},
    discovery::{EtcdOptions, Registrar},
};

const STOPS: [Signal; 3] = [Signal::TERM, Signal::INT, Signal::USR2];
const PASSED_ON: [Signal; 3] = [Signal::HUP, Signal::QUIT, Signal::USR1];
const READY_PAUSE: Duration = Duration::from_millis(100);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Run a provider: join it when it is ready, and drain it before it gets any signal
///
/// On TERM, INT or USR2 the provider is drained, the --on-drain commands run, and only then is it
/// sent TERM. HUP, QUIT and USR1 are passed on as they come. Exits as the provider does.
#[derive(clap::Args)]
pub(super) struct Wrap {
    /// A shell command that exits 0 once the provider is ready [default: its port accepts]
    #[arg(long, value_name = "COMMAND")]
    ready: Option<String>,
    /// A shell command to run between the drain and the TERM. Several run in order
    #[arg(long, value_name = "COMMAND")]
    on_drain: Vec<String>,
    /// How long each of those commands may run
    #[arg(long, value_name = "DURATION", default_value = "30s")]
    command_timeout: Period,
    /// How long after the TERM the provider is killed
    #[arg(long, value_name = "DURATION", default_value = "30s")]
    kill_after: Period,
    /// How to write logs
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
    /// The provider and its arguments
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
    #[command(flatten)]
    seat: Seat,
    #[command(flatten)]
    etcd: EtcdOptions,
}

impl Wrap {
    pub(super) async fn run(self) -> Result<ExitCode> {
        let _flushed_on_exit = log::start(self.log_format);
        let address = self.seat.address.socket;
        // Or else we would join, and then take out, whatever already listens there.
        if TcpListener::bind(address).is_err_and(|error| error.kind() == ErrorKind::AddrInUse) {
            bail!("something already listens on {address}; stop it, or choose another --address");
        }
        self.seat.check().await?;
        let registrar = self.etcd.connect()?;

        let mut signals = catch(STOPS.into_iter().chain(PASSED_ON))?;
        let reaper = Reaper::start()?;
        let provider = reaper
            .spawn(Command::new(&self.command[0]).args(&self.command[1..]))
            .with_context(|| format!("cannot run {}", self.command[0].display()))?;
        let stop = async {
            while let Some(signal) = signals.next().await.filter(|it| !STOPS.contains(it)) {
                provider.signal_leader(signal);
            }
        };
        tokio::select! {
            () = stop => info!("draining before the provider is stopped"),
            code = provider.exit() => warn!(code, "the provider has exited by itself"),
            never = self.serve(&reaper, registrar.as_ref()) => never,
        }

        _ = sd_notify::notify(&[NotifyState::Stopping]);
        self.seat.give_up().await;
        if let Some(registrar) = registrar {
            registrar.withdraw().await;
        }
        for command in (self.on_drain.iter()).take_while(|_| provider.code().is_none()) {
            match self.shell(&reaper, command, Stdio::inherit).await {
                Ok(0) => {}
                Ok(code) => warn!(command, code, "an --on-drain command failed"),
                Err(error) => warn!(command, "an --on-drain command failed: {error:#}"),
            }
        }
        Ok(self.stop(&provider).await.into())
    }

    async fn serve(&self, reaper: &Reaper, registrar: Option<&Registrar>) -> ! {
        while !self.is_ready(reaper).await {
            sleep(READY_PAUSE).await;
        }
        if let Some(registrar) = registrar {
            let weight = self.seat.weight.unwrap_or(Backend::default_weight());
            registrar.register(self.seat.address.socket, weight);
        }
        let tell_systemd = || _ = sd_notify::notify(&[NotifyState::Ready]);
        self.seat.keep(tell_systemd).await
    }

    async fn is_ready(&self, reaper: &Reaper) -> bool {
        match &self.ready {
            Some(command) => matches!(self.shell(reaper, command, Stdio::null).await, Ok(0)),
            None => {
                let connect = TcpStream::connect(self.seat.address.socket);
                matches!(timeout(CONNECT_TIMEOUT, connect).await, Ok(Ok(_)))
            }
        }
    }

    async fn shell(&self, reaper: &Reaper, script: &str, output: fn() -> Stdio) -> Result<u8> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", script]).stdin(Stdio::null());
        let group = reaper.spawn(command.stdout(output()).stderr(output()))?;
        let ended = timeout(self.command_timeout.0, group.exit()).await;
        ended
            .ok()
            .with_context(|| format!("killed after {}", self.command_timeout))
    }

    /// The whole group, since the provider may be the child of a script.
    async fn stop(&self, provider: &Group) -> u8 {
        provider.signal_all(Signal::TERM);
        if timeout(self.kill_after.0, provider.emptied())
            .await
            .is_err()
        {
            warn!(
                "the provider is still running after {}; killing it",
                self.kill_after
            );
            provider.signal_all(Signal::KILL);
            _ = timeout(self.kill_after.0, provider.emptied()).await;
        }
        provider.exit().await
    }
}
