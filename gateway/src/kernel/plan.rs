//! What a snapshot means for the kernel.

use std::{collections::BTreeMap, net::SocketAddr, time::Instant};

use ebbgate_ebpf::Gate;
use rustc_hash::FxHashMap;

use crate::{
    control::Snapshot,
    drain::{Name, canonical},
};

/// Stands for a weight of 0: too small to win a draw against any other, but even among its like.
const LAST_RESORT: f64 = 1e-9;

#[derive(Default)]
pub(super) struct Plan {
    /// Each address, with the pool that stands in for it. Without one it keeps its last, so that
    /// clients are steered off a backend that has left.
    pub(super) addresses: FxHashMap<SocketAddr, (Gate, Option<Name>)>,
    /// Each pool's serving backends, with their weights.
    pub(super) pools: BTreeMap<Name, Vec<(SocketAddr, f64)>>,
    /// A backend is warming, so the weights will soon be out of date.
    pub(super) ramping: bool,
}

impl Plan {
    pub(super) fn new(snapshot: &Snapshot, now: Instant) -> Self {
        let mut plan = Self::default();
        plan.addresses
            .extend(snapshot.backends.iter().map(|(address, view)| {
                let gate = match view.closure {
                    None => Gate::OPEN,
                    Some(_) if view.fenced => Gate::FENCED,
                    Some(_) => Gate::CLOSED,
                };
                (*address, (gate, None))
            }));

        for (name, pool) in &snapshot.pools {
            for member in &pool.members {
                if let Some((_, pool)) = plan.addresses.get_mut(&member.address) {
                    pool.get_or_insert_with(|| name.clone());
                }
            }
            // To the programs, a virtual address is a backend that is always closed.
            if let Some(address) = &pool.setup.config.virtual_address {
                let route = (Gate::CLOSED, Some(name.clone()));
                plan.addresses
                    .entry(canonical(address.socket))
                    .or_insert(route);
            }
            let weights = snapshot.serving(pool).map(|(member, share)| {
                plan.ramping |= share.is_warming(now);
                (
                    member.address,
                    f64::from(share.weight_at(now)).max(LAST_RESORT),
                )
            });
            plan.pools.insert(name.clone(), weights.collect());
        }
        plan
    }
}
