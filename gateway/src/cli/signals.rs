//! Signals as a stream.

use std::io;

use futures_util::{FutureExt, Stream, StreamExt, stream};
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};

/// From now on these signals arrive in the stream, and no longer end the process.
pub(super) fn catch(
    signals: impl IntoIterator<Item = Signal>,
) -> io::Result<impl Stream<Item = Signal> + Unpin> {
    let streams = signals.into_iter().map(|it| {
        let mut caught = signal(SignalKind::from_raw(it.as_raw()))?;
        Ok(stream::poll_fn(move |cx| {
            caught.poll_recv(cx).map(|_| Some(it))
        }))
    });
    Ok(stream::select_all(streams.collect::<io::Result<Vec<_>>>()?))
}

/// From now on INT, TERM and HUP end this future instead of the process.
pub(super) fn interruption() -> io::Result<impl Future<Output = ()>> {
    let signals = catch([Signal::INT, Signal::TERM, Signal::HUP])?;
    Ok(signals.into_future().map(drop))
}
