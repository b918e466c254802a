//! Logs, written by a thread of their own so that a slow reader never stalls a worker.

use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::EnvFilter;

use crate::config::LogFormat;

/// Past this many unwritten lines, new ones are dropped.
const BACKLOG: usize = 8192;

/// These libraries log every retry, where we log an outage once, and h2 warns at a client's whim.
const DEFAULT_FILTER: &str = "info,zookeeper_client=off,hickory=off,h2=error";

/// Sends logs to standard error until the guard is dropped, which flushes them.
pub(super) fn start(format: LogFormat) -> WorkerGuard {
    let (writer, guard) = NonBlockingBuilder::default()
        .buffered_lines_limit(BACKLOG)
        .lossy(true)
        .thread_name("log")
        .finish(std::io::stderr());
    let chosen = std::env::var("EBBGATE_LOG").unwrap_or_default();
    let filter = EnvFilter::builder().parse_lossy(format!("{DEFAULT_FILTER},{chosen}"));
    let logger = tracing_subscriber::fmt()
        .with_writer(writer)
        .with_env_filter(filter);
    match format {
        LogFormat::Json => logger.json().flatten_event(true).init(),
        LogFormat::Text => logger
            .with_ansi(console::colors_enabled_stderr())
            .with_target(false)
            .init(),
    }
    guard
}
