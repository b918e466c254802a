//! The running process's side of an upgrade, up to the commit.

use std::{
    env,
    os::fd::AsFd,
    process::{Child, Command},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio::time::timeout;

use super::{
    MARKER,
    channel::Channel,
    message::{Downward, Identity, Upward, VERSION},
};
use crate::{
    control::Frozen,
    lifecycle::{gateway::Gateway, sockets::Sockets},
};

/// For the new process to read its configuration and load its kernel programs.
const STARTING: Duration = Duration::from_secs(30);
/// For it to take the intent. Commands wait meanwhile; calls do not.
const COMMITTING: Duration = Duration::from_secs(10);

/// A new process that has committed.
pub(in crate::lifecycle) struct Successor {
    pub(super) pid: u32,
    pub(super) channel: Channel,
    pub(super) frozen: Frozen,
}

impl Gateway {
    pub(in crate::lifecycle) async fn upgrade(&mut self) -> Result<Successor> {
        ensure!(
            self.readiness.flags().started,
            "this gateway has yet to join its fleet, and serves nothing; restart it instead"
        );
        let (channel, theirs) = Channel::pair()?;
        // By the name that it was started with, since that is what a deploy replaces.
        let mut arguments = env::args_os();
        let program = arguments.next().context("this process has no name")?;
        // Not Tokio's, which would reap it: an elder that is process 1 needs its exit status.
        let spawned = Command::new(&program)
            .args(arguments)
            .env(MARKER, "1")
            .stdin(theirs)
            .spawn();
        let mut child = spawned.with_context(|| format!("cannot start {}", program.display()))?;
        match self.hand_over(&channel, child.id()).await {
            Ok(frozen) => Ok(Successor {
                pid: child.id(),
                channel,
                frozen,
            }),
            Err(error) => {
                let error = bury(&mut child, error).await;
                _ = self.state_dir.record_pid(std::process::id());
                self.elders.resume();
                Err(error)
            }
        }
    }

    async fn hand_over(&mut self, channel: &Channel, pid: u32) -> Result<Frozen> {
        let late = |limit| move |_| anyhow!("the new process has not answered in {limit:?}");
        timeout(STARTING, self.offer(channel))
            .await
            .map_err(late(STARTING))??;
        self.elders.pause().await;
        let (memory, frozen) = self.control.freeze().await?;
        let commit = async {
            for (elder, line) in self.elders.channels() {
                channel.send(&Upward::Elder(elder), &[line.as_fd()]).await?;
            }
            // Before the successor can say or do anything that makes someone look for it.
            self.state_dir
                .record_pid(pid)
                .context("cannot write the pid file")?;
            let sender = Identity {
                pid: std::process::id(),
                workers: self.workers.count(),
            };
            channel
                .send(
                    &Upward::Intent {
                        memory: Box::new(memory),
                        offline: self.readiness.flags().offline,
                        sender,
                    },
                    &[],
                )
                .await?;
            expect(channel, |answer| matches!(answer, Downward::Commit)).await
        };
        timeout(COMMITTING, commit)
            .await
            .map_err(late(COMMITTING))??;
        Ok(frozen)
    }

    async fn offer(&self, channel: &Channel) -> Result<()> {
        let snapshot = self.control.snapshot();
        let sockets: Vec<_> = Sockets::of_listeners(&snapshot)
            .0
            .into_iter()
            .chain(self.service_sockets.0.clone())
            .collect();
        let listeners = snapshot.listeners.keys().cloned().collect();
        let offer = Upward::Offer {
            version: VERSION,
            state_dir: self.state_dir.path.clone(),
            listeners,
            sockets: sockets.len(),
        };
        let sent = async {
            channel.send(&offer, &[self.state_dir.as_fd()]).await?;
            for (address, socket) in &sockets {
                channel
                    .send(&Upward::Socket(*address), &[socket.as_fd()])
                    .await?;
            }
            std::io::Result::Ok(())
        };
        // A process that gave up early has said why, which is worth more than a broken pipe.
        let (sent, ready) = tokio::join!(
            sent,
            expect(channel, |answer| matches!(answer, Downward::Ready))
        );
        ready.and(sent.map_err(Into::into))
    }
}

async fn expect(channel: &Channel, expected: fn(&Downward) -> bool) -> Result<()> {
    match channel
        .receive()
        .await
        .context("the new process gave no answer")?
        .0
    {
        answer if expected(&answer) => Ok(()),
        Downward::Failed(cause) => bail!("the new process cannot start: {cause}"),
        other => bail!("the new process answered out of turn: {other:?}"),
    }
}

/// Ends a successor that failed, and adds how it ended if it did so by itself.
async fn bury(child: &mut Child, error: anyhow::Error) -> anyhow::Error {
    // A moment in which to remove its kernel programs and write its last log line.
    for _ in 0..50 {
        if let Ok(Some(status)) = child.try_wait() {
            return anyhow!("{error:#} ({status})");
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    _ = child.kill().and_then(|()| child.wait());
    error
}
