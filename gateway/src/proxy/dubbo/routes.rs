//! Routes by service, version, method and group. The first that matches wins.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::codec::Invocation;
use crate::{config::Route, proxy::pool::Pool};

#[derive(Default)]
pub(in crate::proxy) struct Routes {
    /// For each service that a route names, the routes that can match it, in order.
    by_service: FxHashMap<String, Vec<Rule>>,
    any_service: Vec<Rule>,
}

type Rule = Rc<(Route, Rc<Pool>)>;

impl Routes {
    pub(in crate::proxy) fn new(routes: &[(&Route, Rc<Pool>)]) -> Self {
        let mut table = Self::default();
        for (route, pool) in routes {
            let rule = Rc::new(((*route).clone(), pool.clone()));
            match &route.service {
                Some(service) => table
                    .by_service
                    .entry(service.clone())
                    .or_insert_with(|| table.any_service.clone())
                    .push(rule),
                None => table
                    .by_service
                    .values_mut()
                    .chain([&mut table.any_service])
                    .for_each(|rules| rules.push(rule.clone())),
            }
        }
        table
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_service.is_empty() && self.any_service.is_empty()
    }

    /// The group is costly to find, so it is asked for last.
    pub(super) fn find<'a>(
        &self,
        call: &Invocation<'_>,
        group: impl Fn() -> &'a str,
    ) -> Option<&Rc<Pool>> {
        let rules = self
            .by_service
            .get(&*call.service)
            .unwrap_or(&self.any_service);
        let matches = |route: &Route| {
            route
                .version
                .as_ref()
                .is_none_or(|version| version_of(version) == version_of(&call.version))
                && route
                    .method
                    .as_ref()
                    .is_none_or(|method| *method == call.method)
                && route.group.as_ref().is_none_or(|wanted| wanted == group())
        };
        rules
            .iter()
            .find(|rule| matches(&rule.0))
            .map(|rule| &rule.1)
    }
}

/// Dubbo sends `0.0.0` for a service with no version.
pub(super) fn version_of(written: &str) -> &str {
    if written == "0.0.0" { "" } else { written }
}
