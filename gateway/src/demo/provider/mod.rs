//! A backend that runs sample calls, and can be killed and restarted on its port.

mod framed;
mod http;
mod server;

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use rustix::process::{Pid, Signal, kill_process};
use rustls::ServerConfig;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use self::server::{Phase, Server};
use super::witness::{Event, Witness};
use super::{Protocol, Run, Seen};

/// A sample provider. Dropping it kills it.
pub struct Provider {
    protocol: Protocol,
    address: SocketAddr,
    host: Host,
    witness: Arc<Witness>,
    life: Option<Life>,
}

impl Provider {
    /// Serves on the current runtime. Port 0 picks a free port.
    pub async fn start(protocol: Protocol, address: SocketAddr) -> io::Result<Self> {
        Self::new(protocol, address, Host::Tasks { tls: None }).await
    }

    /// As [`Self::start`], behind TLS.
    pub async fn start_tls(
        protocol: Protocol,
        address: SocketAddr,
        tls: Arc<ServerConfig>,
    ) -> io::Result<Self> {
        Self::new(protocol, address, Host::Tasks { tls: Some(tls) }).await
    }

    /// Serves in a child process of the `ebbgate` binary. Its record arrives through a pipe, so
    /// it may trail by a moment until the process has been killed or stopped.
    pub async fn spawn(
        ebbgate: &Path,
        protocol: Protocol,
        address: SocketAddr,
    ) -> io::Result<Self> {
        Self::new(protocol, address, Host::Process(ebbgate.to_owned())).await
    }

    async fn new(protocol: Protocol, address: SocketAddr, host: Host) -> io::Result<Self> {
        let mut provider = Self {
            protocol,
            address,
            host,
            witness: Arc::new(Witness::Record(Mutex::default())),
            life: None,
        };
        provider.restart().await?;
        Ok(provider)
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn seen(&self) -> Seen {
        self.witness.read(|record| record.seen)
    }

    /// Every call that it began, in order.
    pub fn runs(&self) -> Vec<Run> {
        self.witness.read(|record| record.runs.clone())
    }

    /// Ends it at once: `kill -9` for a process, and otherwise a reset on every connection.
    pub async fn kill(&mut self) {
        self.end(Phase::Killed).await;
    }

    /// Stops it as Dubbo does on TERM: announce READONLY (on Dubbo links), drop new connections,
    /// and serve on until every client has closed. There is no time limit.
    pub async fn stop(&mut self) {
        self.end(Phase::Stopping).await;
    }

    /// Listens again on the same port, after a kill if it is still running.
    pub async fn restart(&mut self) -> io::Result<()> {
        self.kill().await;
        self.life = Some(match self.host.clone() {
            Host::Tasks { tls } => {
                let server = Server::bind(self.protocol, self.address, tls, self.witness.clone())?;
                self.address = server.address();
                let (phase, watcher) = watch::channel(Phase::Serving);
                Life {
                    control: Control::Tasks(phase),
                    ended: tokio::spawn(server.run(watcher)),
                }
            }
            Host::Process(ebbgate) => self.spawn_process(&ebbgate).await?,
        });
        Ok(())
    }

    async fn spawn_process(&self, ebbgate: &Path) -> io::Result<Life> {
        let mut child = Command::new(ebbgate)
            .args(["demo", "provider", "--witness", "--protocol"])
            .arg(self.protocol.flag())
            .args(["--listen", &self.address.to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .process_group(0)
            .kill_on_drop(true)
            .spawn()?;
        let mut events = BufReader::new(child.stdout.take().expect("stdout is piped")).lines();
        // The first event says that it listens.
        if events.next_line().await?.is_none() {
            let message = format!("the provider on {} did not start", self.address);
            return Err(io::Error::other(message));
        }
        let witness = self.witness.clone();
        let ended = tokio::spawn(async move {
            while let Ok(Some(line)) = events.next_line().await {
                if let Ok(event) = serde_json::from_str(&line) {
                    witness.note(event);
                }
            }
            witness.note(Event::Died);
        });
        let control = Control::Process(child);
        Ok(Life { control, ended })
    }

    async fn end(&mut self, next: Phase) {
        let Some(life) = &mut self.life else { return };
        match &life.control {
            Control::Tasks(phase) => drop(phase.send_replace(next)),
            Control::Process(child) => {
                let signal = match next {
                    Phase::Killed => Signal::KILL,
                    _ => Signal::TERM,
                };
                if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id as i32)) {
                    let _ = kill_process(pid, signal);
                }
            }
        }
        let _ = (&mut life.ended).await;
        if let Some(Control::Process(mut child)) = self.life.take().map(|life| life.control) {
            let _ = child.wait().await;
        }
    }
}

/// The body of a provider process: serves until TERM, then stops as [`Provider::stop`] does.
///
/// With `witnessed`, it prints its events and dies when its standard input closes, so that it
/// never outlives the parent that records them.
pub async fn serve_until_terminated(
    protocol: Protocol,
    address: SocketAddr,
    witnessed: bool,
) -> io::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let (phase, watcher) = watch::channel(Phase::Serving);
    let mut witness = Witness::Nobody;
    if witnessed {
        witness = Witness::Stdout;
        let phase = phase.clone();
        std::thread::spawn(move || {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            phase.send_replace(Phase::Killed);
        });
    }
    let server = Server::bind(protocol, address, None, Arc::new(witness))?;
    tokio::spawn(async move {
        while terminate.recv().await.is_some() {
            phase.send_replace(Phase::Stopping);
        }
    });
    server.run(watcher).await;
    Ok(())
}

#[derive(Clone)]
enum Host {
    Tasks { tls: Option<Arc<ServerConfig>> },
    Process(PathBuf),
}

/// One run of a provider, from listening to its end.
struct Life {
    control: Control,
    ended: JoinHandle<()>,
}

enum Control {
    Tasks(watch::Sender<Phase>),
    Process(Child),
}
