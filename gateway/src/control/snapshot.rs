//! What the control task publishes.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use super::{ListenerSetup, PoolSetup};
use crate::{
    config::Config,
    drain::{BackendView, Closure, ListenerView, Name, Subject},
    pool::{Member, Share},
};

/// The whole intent at one moment. A reader may skip snapshots; the latest says everything.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub number: u64,
    pub config: Arc<Config>,
    /// With those that left their pools, until a while after they have drained.
    /// In address order.
    pub backends: IndexMap<SocketAddr, BackendView, FxBuildHasher>,
    /// A pool whose setup and members have not changed keeps its `Arc`.
    pub pools: BTreeMap<Name, Arc<PoolView>>,
    pub listeners: BTreeMap<Name, ListenerEntry>,
    /// Registries have answered and first checks have run, so listeners may accept.
    pub booted: bool,
    /// Another process accepts connections and picks backends: before an upgrade commits in the
    /// new process, and after it in the old.
    pub standby: bool,
}

impl Snapshot {
    /// Every closed subject, on which holders owe a report.
    pub fn closures(&self) -> impl Iterator<Item = (Subject, Closure)> {
        let backends = self
            .backends
            .iter()
            .filter_map(|(address, view)| Some((Subject::Backend(*address), view.closure?)));
        let listeners = self.listeners.iter().filter_map(|(name, entry)| {
            entry
                .view
                .closure
                .map(|closure| (Subject::Listener(name.clone()), closure))
        });
        backends.chain(listeners)
    }

    /// The members of a pool that may be given new work.
    pub fn serving<'a>(&'a self, pool: &'a PoolView) -> impl Iterator<Item = (&'a Member, Share)> {
        pool.members.iter().filter_map(|member| {
            let serving = self.backends.get(&member.address)?.serving?;
            Some((
                member,
                Share {
                    weight: member.weight,
                    warmup: pool.warmup_of(member),
                    serving,
                },
            ))
        })
    }
}

#[derive(Debug)]
pub struct PoolView {
    pub setup: Arc<PoolSetup>,
    /// Configured, discovered and joined, in address order.
    pub members: Vec<Member>,
}

impl PoolView {
    pub fn member(&self, address: SocketAddr) -> Option<&Member> {
        let index = self
            .members
            .binary_search_by_key(&address, |member| member.address)
            .ok()?;
        self.members.get(index)
    }

    pub fn warmup_of(&self, member: &Member) -> std::time::Duration {
        member.warmup.unwrap_or(self.setup.config.warmup)
    }
}

#[derive(Clone, Debug)]
pub struct ListenerEntry {
    pub setup: Arc<ListenerSetup>,
    pub view: ListenerView,
}
