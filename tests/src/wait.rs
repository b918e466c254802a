//! Bounded waits. The bound is generous, since it only decides how soon a broken test fails.

use std::time::Duration;

use tokio::time::{sleep, timeout};

pub const PATIENCE: Duration = Duration::from_secs(30);
/// The length of a call that outlasts its test.
pub const FOREVER: Duration = Duration::from_secs(3600);
const POLL: Duration = Duration::from_millis(5);

/// Awaits `future`, and panics with `what` if that takes longer than [`PATIENCE`].
pub async fn soon<T>(what: &str, future: impl Future<Output = T>) -> T {
    timeout(PATIENCE, future)
        .await
        .unwrap_or_else(|_| panic!("waited {PATIENCE:?} in vain for: {what}"))
}

/// Polls until `condition` holds, and panics with `what` after [`PATIENCE`].
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !condition().await {
            sleep(POLL).await;
        }
    };
    soon(what, poll).await;
}
