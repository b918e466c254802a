//! Finds the sockets that the programs never saw open.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    path::PathBuf,
    time::Instant,
};

use anyhow::Result;
use ebbgate_ebpf::{Endpoint, Tuple};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    cgroup,
    diag::{Diag, Socket},
    ledger::{Ledger, Slot},
};

/// A socket that opened before the programs knew its backend or its cgroup. It raises no event,
/// so the gateway has to ask after it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Adopted {
    pub(super) socket: Socket,
    pub(super) end: End,
    /// It opened no later than this.
    pub(super) since: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    /// The link of an older process of this gateway, which answers for it itself.
    Own,
    Client,
    /// The backend's end, for a client that is not watched.
    Accepted,
    /// The backend's end, for a watched client.
    Second,
}

/// A search of the watched cgroups for some backends' unfollowed sockets.
pub(super) struct Scan {
    pub(super) backends: Vec<Target>,
    pub(super) watched: Vec<PathBuf>,
    /// The id of the gateway's own cgroup.
    pub(super) gateway: u64,
}

pub(super) struct Target {
    pub(super) address: SocketAddr,
    pub(super) slot: Slot,
    /// It listens on every local address.
    pub(super) wildcard: bool,
}

/// What a scan found for one backend.
#[derive(Default)]
pub(super) struct Found {
    /// The finding is complete for as long as `Counts::missed` stays at this.
    pub(super) missed: u32,
    pub(super) sockets: Vec<Adopted>,
}

impl Scan {
    /// Blocks for as long as it takes to list the sockets on the backends' ports.
    pub(super) fn run(self, ledger: &Ledger) -> Result<FxHashMap<SocketAddr, Found>> {
        let mut found = FxHashMap::default();
        let mut targets = FxHashMap::default();
        for target in &self.backends {
            let missed = ledger.counts(target.slot)?.missed;
            found.insert(
                target.address,
                Found {
                    missed,
                    sockets: Vec::new(),
                },
            );
            targets.insert(Endpoint::from(target.address), target);
            if target.wildcard {
                targets.insert(Endpoint::wildcard(target.address.port().into()), target);
            }
        }

        let ports = self.backends.iter().map(|target| target.address.port());
        let all = Diag::open()?.connections(&ports.collect())?;
        let now = Instant::now();
        let cgroups: FxHashMap<_, _> = all
            .iter()
            .map(|socket| (socket.tuple, socket.cgroup))
            .collect();
        let subtrees = self.watched.iter().flat_map(|root| cgroup::subtree(root));
        let watched: FxHashSet<_> = subtrees
            .filter_map(|cgroup| cgroup::id(&cgroup).ok())
            .collect();

        for socket in all
            .into_iter()
            .filter(|socket| watched.contains(&socket.cgroup))
        {
            let Tuple { local, remote } = socket.tuple;
            let (target, end) = if let Some(target) = targets.get(&remote) {
                (
                    target,
                    if socket.cgroup == self.gateway {
                        End::Own
                    } else {
                        End::Client
                    },
                )
            } else if let Some(target) = targets
                .get(&local)
                .or(targets.get(&Endpoint::wildcard(local.port)))
            {
                match cgroups.get(&socket.tuple.reversed()) {
                    Some(client) if *client == self.gateway => continue,
                    Some(client) if watched.contains(client) => (target, End::Second),
                    // Its client was on this host and is gone. It may well have been the gateway.
                    None if local.ip == remote.ip
                        || SocketAddr::from(remote).ip().is_loopback() =>
                    {
                        continue;
                    }
                    _ => (target, End::Accepted),
                }
            } else {
                continue;
            };
            if !ledger.follows(&socket.tuple, target.slot) {
                let since = now.checked_sub(socket.least_age).unwrap_or(now);
                found
                    .entry(target.address)
                    .or_default()
                    .sockets
                    .push(Adopted { socket, end, since });
            }
        }
        Ok(found)
    }
}

/// Whether `backend` is on this host and listens on all its addresses, so that clients can reach
/// it under other names than the gateway's. `None` while nothing listens.
pub(super) fn listens_everywhere(diag: &mut Diag, backend: SocketAddr) -> io::Result<Option<bool>> {
    Ok(diag.listener(backend.into())?.map(|listener| {
        let is_local = || UdpSocket::bind((backend.ip(), 0)).is_ok();
        SocketAddr::from(listener.tuple.local).ip().is_unspecified() && is_local()
    }))
}
