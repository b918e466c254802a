//! Who is in each pool: the configuration, then discovery, then the operator's joins and leaves.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{PoolSetup, PoolView};
use crate::{drain::Name, pool::Member};

pub(super) type Amendments = BTreeMap<Name, BTreeMap<SocketAddr, Amendment>>;

/// What an operator said of one backend in one pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum Amendment {
    Joined {
        weight: u32,
    },
    /// Holds for as long as the configuration or the registry still lists it.
    Left,
}

#[derive(Default)]
pub(super) struct Membership {
    pub(super) amendments: Amendments,
    pub(super) discovered: BTreeMap<Name, Vec<Member>>,
}

impl Membership {
    pub(super) fn amend(&mut self, pool: &Name, address: SocketAddr, amendment: Amendment) {
        self.amendments
            .entry(pool.clone())
            .or_default()
            .insert(address, amendment);
    }

    /// Whether the pool's registry, if it has one, has answered.
    pub(super) fn is_complete(&self, pool: &PoolSetup) -> bool {
        pool.config.discovery.is_none() || self.discovered.contains_key(&pool.name)
    }

    pub(super) fn view(&mut self, setup: &Arc<PoolSetup>) -> PoolView {
        if setup.config.discovery.is_none() {
            self.discovered.remove(&setup.name);
        }
        let discovered = self
            .discovered
            .get(&setup.name)
            .into_iter()
            .flatten()
            .cloned();
        let listed = discovered.chain(setup.config.backends.iter().map(Member::from));
        let mut members: BTreeMap<_, _> = listed.map(|member| (member.address, member)).collect();
        let complete = self.is_complete(setup);
        if let Some(amendments) = self.amendments.get_mut(&setup.name) {
            amendments.retain(|address, amendment| match *amendment {
                Amendment::Joined { weight } => {
                    members
                        .entry(*address)
                        .or_insert_with(|| Member::new(*address, weight))
                        .weight = weight;
                    true
                }
                Amendment::Left => members.remove(address).is_some() || !complete,
            });
        }
        self.amendments
            .retain(|_, amendments| !amendments.is_empty());
        PoolView {
            setup: setup.clone(),
            members: members.into_values().collect(),
        }
    }
}
