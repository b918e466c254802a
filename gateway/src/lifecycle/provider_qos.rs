//! Takes a provider out of its own registry while an operator has it drained.

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Duration};

use tokio::{sync::watch, time::timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::{config::ProviderQos, control::Snapshot, proxy::dubbo::qos_command};

const PATIENCE: Duration = Duration::from_secs(5);

/// Calls `offline` when a drain starts and `online` when it is lifted, for the pools that ask for it.
pub(super) async fn mirror_drains(mut snapshots: watch::Receiver<Arc<Snapshot>>) {
    let mut offline = drained(&snapshots.borrow_and_update(), &HashMap::new());
    let mut calls = HashMap::<SocketAddr, AbortOnDropHandle<()>>::new();
    while snapshots.changed().await.is_ok() {
        let now_offline = drained(&snapshots.borrow_and_update(), &offline);
        let changes = [
            (&now_offline, &offline, "offline"),
            (&offline, &now_offline, "online"),
        ];
        calls.retain(|_, call| !call.is_finished());
        for (these, not_those, command) in changes {
            for (address, qos) in these
                .iter()
                .filter(|(address, _)| !not_those.contains_key(address))
            {
                let call = tokio::spawn(call(calls.remove(address), *address, *qos, command));
                calls.insert(*address, AbortOnDropHandle::new(call));
            }
        }
        offline = now_offline;
    }
}

/// An offline provider leaves discovery, so where its QoS port is has to be remembered.
fn drained(
    snapshot: &Snapshot,
    known: &HashMap<SocketAddr, ProviderQos>,
) -> HashMap<SocketAddr, ProviderQos> {
    let qos_of = |address| {
        snapshot.pools.values().find_map(|pool| {
            pool.setup
                .config
                .qos
                .filter(|_| pool.member(address).is_some())
        })
    };
    let drained = snapshot
        .backends
        .iter()
        .filter(|(_, backend)| backend.reasons.has_intent());
    drained
        .filter_map(|(address, _)| {
            Some((*address, qos_of(*address).or(known.get(address).copied())?))
        })
        .collect()
}

async fn call(
    after: Option<AbortOnDropHandle<()>>,
    address: SocketAddr,
    qos: ProviderQos,
    command: &'static str,
) {
    if let Some(earlier) = after {
        _ = earlier.await;
    }
    match timeout(PATIENCE, qos_command(address, qos, command))
        .await
        .map_err(Into::into)
        .flatten()
    {
        Ok(answer) if answer == "OK" => tracing::info!(%address, "provider is {command}"),
        Ok(answer) => tracing::warn!(%address, answer, "provider refused QoS {command}"),
        Err(error) => tracing::warn!(%address, %error, "cannot send QoS {command}"),
    }
}
