//! Children in process groups of their own, and the reaping of whatever they leave behind.

use std::{
    collections::HashMap,
    io::{self, IsTerminal},
    os::unix::process::CommandExt,
    process::{Command, Stdio},
};

use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};

/// The exit code of each living [`Group`]'s leader, once it has one.
type Exits = watch::Sender<HashMap<Pid, Option<u8>>>;

/// Waits for every child of this process, so nothing else may. Orphans become its children too,
/// which is how it knows when a provider that a script started has really ended.
pub(super) struct Reaper(Exits);

impl Reaper {
    pub(super) fn start() -> io::Result<Self> {
        process::set_child_subreaper(Some(process::getpid()))?;
        let mut deaths = signal(SignalKind::child())?;
        let exits = Exits::default();
        let reaper = Self(exits.clone());
        tokio::spawn(async move {
            while deaths.recv().await.is_some() {
                exits.send_modify(reap);
            }
        });
        Ok(reaper)
    }

    pub(super) fn spawn(&self, command: &mut Command) -> io::Result<Group> {
        // Reading the terminal from another process group would stop it.
        if io::stdin().is_terminal() {
            command.stdin(Stdio::null());
        }
        // Only `wrap` itself speaks to systemd.
        let command = command.env_remove("NOTIFY_SOCKET").process_group(0);
        let leader = Pid::from_child(&command.spawn()?);
        self.0.send_modify(|exits| _ = exits.insert(leader, None));
        Ok(Group {
            leader,
            exits: self.0.clone(),
        })
    }
}

fn reap(exits: &mut HashMap<Pid, Option<u8>>) {
    while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
        if let Some(exit) = exits.get_mut(&pid) {
            let by_signal = status.terminating_signal().map(|signal| 128 + signal);
            *exit = status.exit_status().or(by_signal).map(|code| code as u8);
        }
    }
}

/// Dropping it kills it, unless its leader has already exited.
pub(super) struct Group {
    leader: Pid,
    exits: Exits,
}

impl Group {
    /// The leader's exit code, as a shell would give it.
    pub(super) async fn exit(&self) -> u8 {
        self.until(|| self.code()).await
    }

    /// Waits until no process is left in it.
    pub(super) async fn emptied(&self) {
        let is_empty = || process::test_kill_process_group(self.leader).err();
        self.until(is_empty).await;
    }

    pub(super) fn code(&self) -> Option<u8> {
        *self.exits.borrow().get(&self.leader)?
    }

    pub(super) fn signal_all(&self, signal: Signal) {
        _ = process::kill_process_group(self.leader, signal);
    }

    pub(super) fn signal_leader(&self, signal: Signal) {
        _ = process::kill_process(self.leader, signal);
    }

    async fn until<T>(&self, look: impl Fn() -> Option<T>) -> T {
        let mut reaped = self.exits.subscribe();
        loop {
            if let Some(found) = look() {
                return found;
            }
            _ = reaped.changed().await;
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if self.code().is_none() {
            self.signal_all(Signal::KILL);
        }
        self.exits
            .send_modify(|exits| _ = exits.remove(&self.leader));
    }
}
