//! The new process's side of an upgrade, up to the commit.

use std::{env, io, os::fd::AsFd, sync::Arc};

use anyhow::{Context, Result, bail, ensure};

use super::{
    Elders, MARKER,
    channel::Channel,
    message::{Downward, Upward, VERSION},
};
use crate::{
    config::Config,
    control::Memory,
    lifecycle::{
        sockets::Sockets,
        state_dir::{StateDir, ensure_unmoved},
    },
};

/// The process that started this one. It bounds every wait here, by ending this process.
pub(in crate::lifecycle) struct Predecessor(Arc<Channel>);

pub(in crate::lifecycle) struct Inheritance {
    pub(in crate::lifecycle) memory: Memory,
    pub(in crate::lifecycle) offline: bool,
}

impl Predecessor {
    pub(in crate::lifecycle) fn find() -> Result<Option<Self>> {
        if env::var_os(MARKER).is_none() {
            return Ok(None);
        }
        let socket = io::stdin().as_fd().try_clone_to_owned()?;
        let maker = rustix::net::sockopt::socket_peercred(&socket)
            .ok()
            .map(|peer| peer.pid);
        ensure!(
            maker.is_some() && maker == rustix::process::getppid(),
            "{MARKER} is set, but no gateway started this process; unset it"
        );
        // Only the channel may keep the socket open, or an elder would never see it close.
        rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
        Ok(Some(Self(Arc::new(Channel::new(socket)?))))
    }

    /// Takes the state directory and the listening sockets, if this configuration can continue the old one.
    pub(in crate::lifecycle) async fn take_offer(
        &self,
        config: &Config,
    ) -> Result<(StateDir, Sockets)> {
        let (
            Upward::Offer {
                version,
                state_dir,
                listeners,
                sockets: count,
            },
            mut lock,
        ) = self.0.receive().await?
        else {
            bail!("the old process spoke out of turn");
        };
        ensure!(
            version == VERSION,
            "the old process speaks handover version {version}, and this one {VERSION}; restart instead"
        );
        ensure_unmoved(&state_dir, config)?;
        if let Some(name) = listeners
            .iter()
            .find(|name| !config.listeners.contains_key(*name))
        {
            bail!(
                "listener {name} is running but is not in the configuration; reload first, and let it drain"
            );
        }
        let mut sockets = Sockets::default();
        for _ in 0..count {
            let (Upward::Socket(address), mut socket) = self.0.receive().await? else {
                bail!("the old process spoke out of turn")
            };
            sockets.0.insert(
                address,
                Arc::new(
                    socket
                        .pop()
                        .context("a listening socket is missing")?
                        .into(),
                ),
            );
        }
        Ok((
            StateDir::inherit(state_dir, lock.pop().context("the lock is missing")?),
            sockets,
        ))
    }

    /// Says that this process is ready, and takes the intent. Every older process is a holder from here on.
    pub(in crate::lifecycle) async fn take_over(&self, elders: &mut Elders) -> Result<Inheritance> {
        self.0.send(&Downward::Ready, &[]).await?;
        loop {
            match self.0.receive().await? {
                (Upward::Elder(elder), mut line) => elders.add(
                    elder,
                    Channel::new(line.pop().context("a channel is missing")?)?.into(),
                ),
                (
                    Upward::Intent {
                        memory,
                        offline,
                        sender,
                    },
                    _,
                ) => {
                    elders.add(sender, self.0.clone());
                    return Ok(Inheritance {
                        memory: *memory,
                        offline,
                    });
                }
                _ => bail!("the old process spoke out of turn"),
            }
        }
    }

    pub(in crate::lifecycle) async fn commit(&self, elders: &mut Elders) -> Result<()> {
        self.0.send(&Downward::Commit, &[]).await?;
        elders.resume();
        Ok(())
    }

    pub(in crate::lifecycle) async fn report_failure(&self, error: &anyhow::Error) {
        _ = self
            .0
            .send(&Downward::Failed(format!("{error:#}")), &[])
            .await;
    }
}
