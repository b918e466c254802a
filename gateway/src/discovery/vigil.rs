//! The registries' say in a verdict: a provider that consumers can find directly is not drained.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use tokio::sync::watch;

use super::{Context, Findings};
use crate::{
    config::registry::Discovery,
    control::{Attachment, Census, Cue, Snapshot},
    drain::{Blocker, Holder, Report, Round, Standing, Subject, Tally},
};

pub(super) struct Vigil {
    attachment: Attachment,
    findings: watch::Receiver<Findings>,
    snapshot: Arc<Snapshot>,
    reported: BTreeMap<SocketAddr, (Round, Standing)>,
}

impl Vigil {
    pub(super) fn new(attachment: Attachment, context: &Context) -> Self {
        Self {
            attachment,
            findings: context.findings.subscribe(),
            snapshot: context.control.snapshot(),
            reported: BTreeMap::new(),
        }
    }

    pub(super) async fn run(mut self) {
        loop {
            tokio::select! {
                cue = self.attachment.next() => match cue {
                    Cue::Snapshot(snapshot) => self.snapshot = snapshot,
                    Cue::Census(reply) => _ = reply.send(self.census()),
                },
                Ok(()) = self.findings.changed() => {}
            }
            if !self.snapshot.standby {
                self.report();
            }
        }
    }

    fn report(&mut self) {
        let earlier = std::mem::take(&mut self.reported);
        for (subject, closure) in self.snapshot.closures() {
            let Subject::Backend(address) = subject else {
                continue;
            };
            let standing = match self.exposure(address) {
                Some(what) => Standing::Held(vec![Blocker::new(Holder::Registry, what)]),
                None => Standing::Clear,
            };
            let word = (closure.round, standing.clone());
            if earlier.get(&address) != Some(&word) {
                self.attachment.reporter.report(Report {
                    subject,
                    round: closure.round,
                    standing,
                    tally: Tally::default(),
                });
            }
            self.reported.insert(address, word);
        }
    }

    /// Why consumers may be reaching a backend without the gateway.
    fn exposure(&self, address: SocketAddr) -> Option<Arc<str>> {
        let findings = self.findings.borrow();
        self.snapshot.pools.iter().find_map(|(name, pool)| {
            let Some(Discovery::Dubbo(config)) = &pool.setup.config.discovery else {
                return None;
            };
            let finding = findings.get(name).and_then(|it| it.dubbo.as_ref());
            match finding.and_then(|finding| finding.exposed.as_ref()) {
                Some(exposed) => exposed.get(&address).cloned(),
                None => pool.member(address).map(|_| {
                    let store = &config.store;
                    format!("{store} has not said whether consumers can find it directly").into()
                }),
            }
        })
    }

    fn census(&self) -> Census {
        let mut census = Census::default();
        for (address, view) in &self.snapshot.backends {
            if let Some(what) = self.exposure(*address) {
                let usage = census.backends.entry(*address).or_default();
                usage.warnings.push(what.to_string());
                let blocker = view.closure.map(|_| Blocker::new(Holder::Registry, what));
                usage.blockers.extend(blocker);
            }
        }
        for (name, finding) in self.findings.borrow().iter() {
            let with_own_tokens = finding.dubbo.as_ref().map(|it| it.with_own_tokens());
            let with_own_tokens = with_own_tokens.unwrap_or_default();
            let pool = self.snapshot.pools.get(name);
            for member in pool.iter().flat_map(|pool| &pool.members) {
                let mut services = member.exports.iter().flat_map(|exports| exports.iter());
                let token = services.find(|it| with_own_tokens.contains(it)).map(|it| {
                    format!(
                        "each provider of {} has its own token, so calls cannot go to another; \
                         give all the same (dubbo.provider.token)",
                        it.name
                    )
                });
                let stale = finding.outage.iter();
                let stale = stale.map(|cause| format!("pool {name} keeps its last list: {cause}"));
                for warning in token.into_iter().chain(stale) {
                    let usage = census.backends.entry(member.address).or_default();
                    usage.warnings.push(warning);
                }
            }
        }
        census
    }
}
