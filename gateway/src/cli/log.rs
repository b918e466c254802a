//! Logs, written by a thread of their own so that a slow reader never stalls a worker.

use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::EnvFilter;

use crate::config::LogFormat;

/// Past this many unwritten lines, new ones are dropped.
const BACKLOG: usize = 8192;

/// Sends logs to standard error until the guard is dropped, which flushes them.
pub(super) fn start(format: LogFormat) -> WorkerGuard {
    let (writer, guard) = NonBlockingBuilder::default()
        .buffered_lines_limit(BACKLOG)
        .lossy(true)
        .thread_name("log")
        .finish(std::io::stderr());
    let filter = EnvFilter::builder()
        .with_default_directive(LevelFilter::INFO.into())
        .with_env_var("EBBGATE_LOG")
        .from_env_lossy();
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
