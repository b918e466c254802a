//! Keeps one listener in its registry for as long as it serves.

use std::{collections::BTreeSet, net::SocketAddr, sync::Arc};

use futures_util::future::OptionFuture;
use tokio::time::{Instant, sleep_until};

use super::{Context, Stance, dubbo::Offers, etcd};
use crate::{
    config::{
        Backend, Config,
        registry::{Kind, Publish},
    },
    control::Snapshot,
    drain::Name,
    store::Claims,
};

pub(super) fn target(config: &Config, listener: &str) -> Option<(Publish, SocketAddr)> {
    let listener = config.listeners.get(listener)?;
    let publish = listener.publish.clone()?;
    let address = publish.address(listener);
    Some((publish, address))
}

/// Ends when the gateway withdraws or is replaced, or a reload changes the target.
pub(super) async fn run(mut context: Context, name: Name, started_for: (Publish, SocketAddr)) {
    let (publish, address) = &started_for;
    let store = context.stores.open(&publish.store);
    let mut snapshots = context.control.snapshots();
    let is_stale =
        |snapshot: &Snapshot| target(&snapshot.config, &name).as_ref() != Some(&started_for);

    let prepare = async {
        let serving = |snapshot: &Snapshot| snapshot.booted && !snapshot.standby;
        context.control.until(serving).await.ok()?;
        if publish.store.kind == Kind::Etcd {
            return Some((None, BTreeSet::new()));
        }
        let (offers, keys) = Offers::inherit(&store, &publish.root, *address, publish.keep).await;
        Some((Some(offers), keys))
    };
    let (mut offers, mut inherited) = tokio::select! {
        Some(prepared) = prepare => prepared,
        _ = context.control.until(is_stale) => return,
        _ = context.stance.wait_for(|stance| *stance == Stance::Withdrawn) => return,
    };

    let mut findings = context.findings.subscribe();
    let mut claims: Option<Claims> = None;
    let last = loop {
        let snapshot = snapshots.borrow_and_update().clone();
        let stance = *context.stance.borrow_and_update();
        if snapshot.standby || stance == Stance::Withdrawn || is_stale(&snapshot) {
            break snapshot;
        }
        let entry = snapshot.listeners.get(&name);
        if let Some((offers, entry)) = offers.as_mut().zip(entry) {
            let findings = findings.borrow_and_update();
            let catalogs = findings.iter().filter_map(|(pool, finding)| {
                Some((pool, &**finding.dubbo.as_ref()?.catalog.as_ref()?))
            });
            offers.update(&entry.setup.config, catalogs, Instant::now());
        }
        let keys = match &offers {
            _ if stance == Stance::Offline || !is_open(&snapshot, &name) => [].into(),
            Some(offers) => offers.keys(),
            None => etcd::registration(&publish.root, *address, Backend::default_weight()),
        };
        match &claims {
            Some(claims) => claims.set(keys),
            None => claims = Some(Claims::start(&store, keys, std::mem::take(&mut inherited))),
        }
        let expiry = offers.as_ref().and_then(Offers::next_expiry);
        let matters = |next: &Arc<Snapshot>| {
            next.standby
                || !Arc::ptr_eq(&next.config, &snapshot.config)
                || is_open(next, &name) != is_open(&snapshot, &name)
        };
        tokio::select! {
            Ok(_) = snapshots.wait_for(matters) => {}
            Ok(()) = findings.changed(), if offers.is_some() => {}
            Ok(()) = context.stance.changed() => {}
            Some(()) = OptionFuture::from(expiry.map(sleep_until)) => {}
        }
    };

    // A successor, or a publisher with new settings for the same keys, claims them as they stand.
    let has_same_keys = |(next, at): (Publish, SocketAddr)| {
        (next.store.kind, next.root, at) == (publish.store.kind, publish.root.clone(), *address)
    };
    let is_succeeded = is_stale(&last) && target(&last.config, &name).is_some_and(has_same_keys);
    if let Some(claims) = claims.filter(|_| !last.standby && !is_succeeded) {
        claims.withdraw().await;
    }
}

fn is_open(snapshot: &Snapshot, listener: &str) -> bool {
    let entry = snapshot.listeners.get(listener);
    entry.is_some_and(|entry| entry.view.reasons.is_empty())
}
