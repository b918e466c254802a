//! When to check a backend next.

use std::time::{Duration, Instant};

use crate::drain::BackendView;

/// Short enough to see a backend down during a one-second restart.
const FASTEST: Duration = Duration::from_millis(100);

/// What the next check is looking for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vigil {
    /// Anything: a check is owed.
    First,
    /// The backend going down, which a restart may make brief.
    Restart,
    /// Its return.
    Recovery,
    Routine,
}

impl From<&BackendView> for Vigil {
    fn from(backend: &BackendView) -> Self {
        match backend {
            BackendView { checked: false, .. } => Self::First,
            BackendView { healthy: false, .. } => Self::Recovery,
            BackendView { reasons, .. } if reasons.awaits_restart() => Self::Restart,
            BackendView {
                check_error: Some(_),
                ..
            } => Self::Recovery,
            _ => Self::Routine,
        }
    }
}

#[derive(Debug, Default)]
pub struct CheckPace {
    failing_since: Option<Instant>,
}

impl CheckPace {
    pub fn next_delay(&mut self, vigil: Vigil, interval: Duration, now: Instant) -> Duration {
        let failing_for = now - self.failing_since.unwrap_or(now);
        self.failing_since = (vigil == Vigil::Recovery).then(|| now - failing_for);
        match vigil {
            Vigil::First => Duration::ZERO,
            Vigil::Restart => FASTEST.min(interval),
            // Noticing a return adds at most a tenth to the time that the backend was away.
            Vigil::Recovery => (failing_for / 10).max(FASTEST).min(interval),
            // Jitter spreads a large pool's checks over the interval.
            Vigil::Routine => interval.mul_f32(0.9 + fastrand::f32() / 5.0),
        }
    }
}
