//! Figures that holders count for themselves, and hand over only when asked.

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::drain::{Blocker, Name};

/// The upper bounds of the latency histogram's buckets.
pub const LATENCY_BOUNDS: [Duration; 14] = {
    const fn micros(count: u64) -> Duration {
        Duration::from_micros(count)
    }
    [
        micros(250),
        micros(500),
        micros(1_000),
        micros(2_500),
        micros(5_000),
        micros(10_000),
        micros(25_000),
        micros(50_000),
        micros(100_000),
        micros(250_000),
        micros(500_000),
        micros(1_000_000),
        micros(2_500_000),
        micros(10_000_000),
    ]
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Census {
    pub backends: BTreeMap<SocketAddr, Usage>,
    pub listeners: BTreeMap<Name, Usage>,
    /// By listener, since this process started.
    #[serde(skip)]
    pub traffic: BTreeMap<Name, Traffic>,
    /// Connects that the kernel sent to another address than the one dialled.
    pub steered: u64,
}

impl Census {
    pub fn merge(&mut self, other: Self) {
        for (address, usage) in other.backends {
            self.backends.entry(address).or_default().merge(usage);
        }
        for (name, usage) in other.listeners {
            self.listeners.entry(name).or_default().merge(usage);
        }
        for (name, traffic) in other.traffic {
            self.traffic.entry(name).or_default().merge(&traffic);
        }
        self.steered += other.steered;
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    /// Leases: calls, requests, streams and TCP links. Counted for backends only.
    pub in_flight: u64,
    /// The proxy's own links.
    pub connections: u64,
    pub kernel_connections: Option<u64>,
    pub blockers: Vec<Blocker>,
    /// What would spoil a drain, with the cure.
    pub warnings: Vec<String>,
}

impl Usage {
    fn merge(&mut self, other: Self) {
        self.in_flight += other.in_flight;
        self.connections += other.connections;
        self.kernel_connections = self.kernel_connections.or(other.kernel_connections);
        self.blockers.extend(other.blockers);
        self.warnings.extend(other.warnings);
    }
}

/// What has passed through one listener.
#[derive(Clone, Debug, Default)]
pub struct Traffic {
    pub accepted: u64,
    /// Connections turned away at a limit, or that failed their handshake.
    pub rejected: u64,
    /// Calls that the gateway itself failed.
    pub errors: u64,
    pub resends: u64,
    /// Read-only notices sent.
    pub notices: u64,
    /// Calls that took at most each of [`LATENCY_BOUNDS`] and more than the one before, then the rest.
    pub latency: [u64; LATENCY_BOUNDS.len() + 1],
    pub latency_sum: Duration,
}

impl Traffic {
    pub fn count_call(&mut self, took: Duration) {
        self.latency[LATENCY_BOUNDS
            .iter()
            .take_while(|bound| **bound < took)
            .count()] += 1;
        self.latency_sum += took;
    }

    pub fn calls(&self) -> u64 {
        self.latency.iter().sum()
    }

    fn merge(&mut self, other: &Self) {
        self.accepted += other.accepted;
        self.rejected += other.rejected;
        self.errors += other.errors;
        self.resends += other.resends;
        self.notices += other.notices;
        self.latency
            .iter_mut()
            .zip(other.latency)
            .for_each(|(sum, count)| *sum += count);
        self.latency_sum += other.latency_sum;
    }
}

/// Whether the kernel programs are in force.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "mode", rename_all = "snake_case")]
pub enum KernelStatus {
    On {
        /// Where `ebbgate exec` puts its command.
        #[schema(value_type = String)]
        exec_cgroup: PathBuf,
        /// Every cgroup that the programs are attached to.
        #[schema(value_type = Vec<String>)]
        cgroups: Vec<PathBuf>,
    },
    Off {
        reason: String,
    },
}
