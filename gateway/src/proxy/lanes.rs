//! Which of a pool's backends can take a call, by the service that it names.

use std::{collections::BTreeMap, rc::Rc, time::Instant};

use rustc_hash::FxHashMap;

use super::upstream::Upstream;
use crate::{
    config::Balance,
    pool::{Balancer, Member, Service, Share},
};

/// The Dubbo service that a call is for.
#[derive(Clone, Copy)]
pub(super) struct Wanted<'a> {
    pub(super) service: &'a str,
    pub(super) version: &'a str,
    pub(super) group: Group<'a>,
}

#[derive(Clone, Copy)]
pub(super) enum Group<'a> {
    Known(&'a str),
    /// Costly to find, so it is asked for only if it decides. The provider refuses a wrong one.
    Buried(&'a dyn Fn() -> &'a str),
}

type Lane = Balancer<Rc<Upstream>>;

/// A balancer for each set of backends that a call may need.
pub(super) struct Lanes {
    all: Lane,
    /// The members that list no services, and so may have any.
    unlisted: Lane,
    by_service: FxHashMap<String, Vec<(Service, Lane)>>,
}

impl Lanes {
    pub(super) fn new(serving: &[(&Member, &Rc<Upstream>, Share)], balance: Balance) -> Self {
        let now = Instant::now();
        let mut unlisted = Vec::new();
        let mut exporters = BTreeMap::<&Service, Vec<_>>::new();
        for (member, upstream, share) in serving {
            let entry = || (Rc::clone(upstream), *share);
            match &member.exports {
                None => unlisted.push(entry()),
                Some(services) => services
                    .iter()
                    .for_each(|service| exporters.entry(service).or_default().push(entry())),
            }
        }
        let mut by_service = FxHashMap::<_, Vec<_>>::default();
        for (service, exporters) in exporters {
            let lane = Lane::new(
                exporters.into_iter().chain(unlisted.iter().cloned()),
                balance,
                now,
            );
            by_service
                .entry(service.name.clone())
                .or_default()
                .push((service.clone(), lane));
        }
        let all = serving
            .iter()
            .map(|(_, upstream, share)| (Rc::clone(upstream), *share));
        Self {
            all: Lane::new(all, balance, now),
            unlisted: Lane::new(unlisted, balance, now),
            by_service,
        }
    }

    pub(super) fn lists_services(&self) -> bool {
        !self.by_service.is_empty()
    }

    pub(super) fn select(&mut self, wanted: Option<Wanted<'_>>) -> &mut Lane {
        let Some(wanted) = wanted else {
            return &mut self.all;
        };
        let Some(lanes) = self.by_service.get_mut(wanted.service) else {
            return &mut self.unlisted;
        };
        let is_grouped = |(service, _): &(Service, _)| {
            service.has_version(wanted.version) && !service.group.is_empty()
        };
        let group = match wanted.group {
            Group::Known(group) => group,
            Group::Buried(find) if lanes.iter().any(is_grouped) => find(),
            Group::Buried(_) => "",
        };
        let found = lanes
            .iter_mut()
            .find(|(service, _)| service.has_version(wanted.version) && service.has_group(group));
        found.map_or(&mut self.unlisted, |(_, lane)| lane)
    }
}
