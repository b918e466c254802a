//! Which backends stand behind which listeners.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use super::Name;

#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub pools: BTreeMap<Name, PoolLayout>,
    /// The pools that each listener routes to.
    pub listeners: BTreeMap<Name, Vec<Name>>,
    /// Every registry has answered once, so a backend that is not listed is really gone.
    pub complete: bool,
}

impl Layout {
    fn pools_behind(&self, listener: &str) -> impl Iterator<Item = &PoolLayout> {
        self.listeners
            .get(listener)
            .into_iter()
            .flatten()
            .filter_map(|pool| self.pools.get(pool))
    }

    pub(super) fn members_behind(&self, listener: &str) -> impl Iterator<Item = SocketAddr> {
        self.pools_behind(listener).flat_map(PoolLayout::addresses)
    }

    pub(super) fn holds_calls(&self, listener: &str) -> bool {
        self.pools_behind(listener).any(|pool| pool.holds_calls)
    }
}

#[derive(Clone, Debug, Default)]
pub struct PoolLayout {
    /// Each with its warm-up.
    pub members: Vec<(SocketAddr, Duration)>,
    pub min_active: usize,
    /// Calls queue while it is empty, so its listeners stay open.
    pub holds_calls: bool,
}

impl PoolLayout {
    pub(super) fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.members.iter().map(|(address, _)| *address)
    }
}
