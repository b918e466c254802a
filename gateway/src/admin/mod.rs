//! The admin API, the probes, the metrics and the status page.

mod commands;
mod error;
mod fleet;
mod guard;
mod metrics;
mod page;
mod params;
mod queries;
mod routes;
mod selector;
mod server;
mod status;
mod succession;
mod token;

use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

pub use self::{
    commands::{Accepted, Upgraded},
    error::ErrorBody,
    guard::CALLER,
    metrics::install_metrics,
    params::{DrainParams, JoinParams, Period, ResumeParams},
    routes::openapi,
    server::{Server, dialable},
    status::{BackendStatus, Backends, ListenerStatus, MemberStatus, PoolStatus, Status},
    token::{Token, Tokens},
};
use crate::{
    control::{Control, KernelStatus},
    fleet::Operator,
};

/// The running gateway, as the API reaches it.
pub struct Host {
    pub control: Control,
    pub operator: Operator,
    pub kernel: KernelStatus,
    pub tokens: Tokens,
    pub ready: watch::Receiver<bool>,
    pub requests: mpsc::Sender<Request>,
}

impl Host {
    fn is_ready(&self) -> bool {
        *self.ready.borrow()
    }
}

/// What the API asks of the process. A reply that is dropped sends the request to the successor.
pub enum Request {
    Reload(oneshot::Sender<anyhow::Result<()>>),
    /// Answered with the successor's process id.
    Upgrade(oneshot::Sender<anyhow::Result<u32>>),
}

/// What every handler shares.
struct Context {
    host: Host,
    /// The admin address, where a successor answers once this server has closed.
    url: String,
    /// Cancelled when this server stops accepting.
    closed: CancellationToken,
}

type Shared = axum::extract::State<std::sync::Arc<Context>>;
