//! A snapshot and a census, joined into what the API shows.

use std::{cmp::Reverse, collections::BTreeMap, net::SocketAddr, sync::Arc, time::Instant};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Host, error::Error};
use crate::{
    config::{PoolProtocol, Protocol},
    control::{Census, Judgement, KernelStatus, ListenerEntry, Snapshot},
    drain::{BackendView, Blocker, Closure, Name, Reason, State},
};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub pid: u32,
    pub version: String,
    /// What `/ready` says.
    pub ready: bool,
    pub kernel: KernelStatus,
    /// Connects that the kernel sent to another address than the one dialled.
    pub steered: u64,
    pub listeners: Vec<ListenerStatus>,
    pub pools: Vec<PoolStatus>,
    /// With those that have left their pools and are still draining, or still held drained.
    pub backends: Vec<BackendStatus>,
    /// The latest, newest first. Each also has `backend` or `listener`, `by` and `at_unix_ms`.
    #[schema(value_type = Vec<crate::drain::Verdict>)]
    pub verdicts: Vec<Judgement>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct PoolStatus {
    #[schema(value_type = String)]
    pub name: Name,
    pub protocol: PoolProtocol,
    pub min_active: usize,
    /// How many of its backends are healthy and open.
    pub available: usize,
    #[serde(rename = "virtual")]
    #[schema(value_type = Option<String>)]
    pub virtual_address: Option<SocketAddr>,
    pub backends: Vec<MemberStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct MemberStatus {
    pub weight: u32,
    #[serde(flatten)]
    pub backend: BackendStatus,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct BackendStatus {
    #[schema(value_type = String)]
    pub address: SocketAddr,
    #[schema(value_type = Vec<String>)]
    pub pools: Vec<Name>,
    pub state: State,
    pub healthy: bool,
    /// Why its last check failed.
    pub check_error: Option<String>,
    /// Why it is closed.
    pub reasons: Vec<Reason>,
    /// The time left before a drain ends the remaining work.
    pub deadline_ms: Option<u64>,
    /// Calls, requests, streams and TCP links.
    pub in_flight: u64,
    /// The proxy's own links to it.
    pub connections: u64,
    /// Null when the kernel programs are off.
    pub kernel_connections: Option<u64>,
    /// What a drain is waiting for.
    pub blockers: Vec<Blocker>,
    /// What would spoil a drain, with the cure.
    pub warnings: Vec<String>,
}

/// One backend for a host and port, and a list for a bare host.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub enum Backends {
    One(BackendStatus),
    Many(Vec<BackendStatus>),
}

impl Backends {
    pub fn as_slice(&self) -> &[BackendStatus] {
        match self {
            Self::One(backend) => std::slice::from_ref(backend),
            Self::Many(backends) => backends,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ListenerStatus {
    #[schema(value_type = String)]
    pub name: Name,
    #[schema(value_type = String)]
    pub address: SocketAddr,
    pub protocol: Protocol,
    pub tls: bool,
    #[schema(value_type = Vec<String>)]
    pub pools: Vec<Name>,
    pub state: State,
    pub reasons: Vec<Reason>,
    /// The time left before a drain ends the remaining work.
    pub deadline_ms: Option<u64>,
    /// Client links.
    pub connections: u64,
    /// Calls answered since this process started.
    pub calls: u64,
    /// Calls that the gateway itself failed.
    pub errors: u64,
    /// Read-only notices sent.
    pub notices: u64,
    pub blockers: Vec<Blocker>,
    pub warnings: Vec<String>,
}

/// The gateway at one moment.
pub(super) struct Survey<'a> {
    host: &'a Host,
    pub(super) snapshot: Arc<Snapshot>,
    pub(super) census: Census,
}

impl<'a> Survey<'a> {
    pub(super) async fn take(host: &'a Host) -> Result<Self, Error> {
        // In this order, no figure is older than the state that it stands beside.
        let snapshot = host.control.snapshot();
        Ok(Self {
            host,
            snapshot,
            census: host.control.census().await?,
        })
    }

    pub(super) async fn status(&self) -> Result<Status, Error> {
        Ok(Status {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            ready: self.host.is_ready(),
            kernel: self.host.kernel.clone(),
            steered: self.census.steered,
            listeners: self.listeners(),
            pools: self.pools(),
            backends: self.backends(),
            verdicts: self.host.control.verdicts().await?,
        })
    }

    pub(super) fn backends(&self) -> Vec<BackendStatus> {
        let is_forgotten = |view: &BackendView| {
            view.state == State::Drained
                && view.reasons.contains(Reason::Unlisted)
                && !view.reasons.has_intent()
        };
        let backends = self.snapshot.backends.iter();
        backends
            .filter(|(_, view)| !is_forgotten(view))
            .filter_map(|(address, _)| self.backend(*address))
            .collect()
    }

    pub(super) fn backend(&self, address: SocketAddr) -> Option<BackendStatus> {
        let view = self.snapshot.backends.get(&address)?;
        let usage = get_or_default(&self.census.backends, &address);
        let pools = self.snapshot.pools.iter();
        let is_tracked = matches!(self.host.kernel, KernelStatus::On { .. });
        Some(BackendStatus {
            address,
            pools: pools
                .filter_map(|(name, pool)| pool.member(address).map(|_| name.clone()))
                .collect(),
            state: view.state,
            healthy: view.healthy,
            check_error: view.check_error.as_deref().map(str::to_owned),
            reasons: view.reasons.iter().map(|(reason, _)| reason).collect(),
            deadline_ms: time_left(view.state, view.closure),
            in_flight: usage.in_flight,
            connections: usage.connections,
            kernel_connections: usage.kernel_connections.or(is_tracked.then_some(0)),
            blockers: oldest_first(usage.blockers),
            warnings: distinct(usage.warnings),
        })
    }

    pub(super) fn pools(&self) -> Vec<PoolStatus> {
        let pools = self.snapshot.pools.iter().map(|(name, pool)| {
            let backends: Vec<_> = (pool.members.iter())
                .filter_map(|member| {
                    Some(MemberStatus {
                        weight: member.weight,
                        backend: self.backend(member.address)?,
                    })
                })
                .collect();
            let config = &pool.setup.config;
            PoolStatus {
                name: name.clone(),
                protocol: pool.setup.protocol,
                min_active: config.min_active,
                available: (backends.iter())
                    .filter(|member| matches!(member.backend.state, State::Warming | State::Active))
                    .count(),
                virtual_address: config.virtual_address.as_ref().map(|it| it.socket),
                backends,
            }
        });
        pools.collect()
    }

    pub(super) fn listeners(&self) -> Vec<ListenerStatus> {
        let entries = self.snapshot.listeners.values();
        entries.map(|entry| self.listener(entry)).collect()
    }

    pub(super) fn listener(&self, ListenerEntry { setup, view }: &ListenerEntry) -> ListenerStatus {
        let usage = get_or_default(&self.census.listeners, &setup.name);
        let traffic = get_or_default(&self.census.traffic, &setup.name);
        let bound = setup.socket.local_addr().ok().and_then(|it| it.as_socket());
        ListenerStatus {
            name: setup.name.clone(),
            address: bound.unwrap_or(setup.config.listen.socket),
            protocol: setup.config.protocol,
            tls: setup.tls.is_some(),
            pools: distinct(setup.config.pools().cloned().collect()),
            state: view.state,
            reasons: view.reasons.iter().map(|(reason, _)| reason).collect(),
            deadline_ms: time_left(view.state, view.closure),
            connections: usage.connections,
            calls: traffic.calls(),
            errors: traffic.errors,
            notices: traffic.notices,
            blockers: oldest_first(usage.blockers),
            warnings: distinct(usage.warnings),
        }
    }
}

fn get_or_default<K: Ord, V: Clone + Default>(map: &BTreeMap<K, V>, key: &K) -> V {
    map.get(key).cloned().unwrap_or_default()
}

fn time_left(state: State, closure: Option<Closure>) -> Option<u64> {
    let deadline = closure.filter(|_| state == State::Draining)?.deadline()?;
    Some(deadline.duration_since(Instant::now()).as_millis() as u64)
}

fn oldest_first(mut blockers: Vec<Blocker>) -> Vec<Blocker> {
    blockers.sort_by_key(|blocker| Reverse(blocker.age_ms));
    blockers
}

fn distinct<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items.dedup();
    items
}
