//! When a call may be sent again. No call runs twice, for any protocol, because of this one rule.

use std::net::SocketAddr;

/// Attempts in which no byte reached a backend.
const MOST_UNSENT: u8 = 16;
/// Attempts that a backend received and turned away.
const MOST_REFUSED: u8 = 2;

/// What is known of an attempt that brought no usable answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// The connect failed.
    Unreachable,
    /// The link ended before the call was written, or the protocol says that the link ignored it.
    Unsent,
    /// The backend's answer proves that it did not run the call.
    Refused,
    /// A reused link closed before any byte of the response to a GET, HEAD or OPTIONS.
    StaleLink,
    MayHaveRun,
}

/// One call's failed attempts.
#[derive(Debug, Default)]
pub struct Attempts {
    failed: Vec<(SocketAddr, Fate)>,
    unsent: u8,
    refused: u8,
    stale: u8,
}

impl Attempts {
    /// Records a failure, and says whether the call may be sent again.
    pub fn may_resend(&mut self, backend: SocketAddr, fate: Fate) -> bool {
        let (made, most) = match fate {
            Fate::Unreachable | Fate::Unsent => (&mut self.unsent, MOST_UNSENT),
            Fate::Refused => (&mut self.refused, MOST_REFUSED),
            Fate::StaleLink => (&mut self.stale, 1),
            Fate::MayHaveRun => return false,
        };
        *made = made.saturating_add(1);
        self.failed.push((backend, fate));
        *made <= most
    }

    pub fn is_first(&self) -> bool {
        self.failed.is_empty()
    }

    pub fn has_tried(&self, backend: SocketAddr) -> bool {
        self.failed.iter().any(|(tried, _)| *tried == backend)
    }

    /// Whether the backend itself failed, and not just one link to it.
    pub fn rules_out(&self, backend: SocketAddr) -> bool {
        self.failed.iter().any(|(tried, fate)| {
            *tried == backend && matches!(fate, Fate::Unreachable | Fate::Refused)
        })
    }

    /// Gives every backend another chance, once the pool has changed. The bounds still hold.
    pub fn forgive(&mut self) {
        self.failed.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resends_are_bounded_and_never_follow_a_call_that_may_have_run() {
        let backend = SocketAddr::from(([127, 0, 0, 1], 1));
        let resends = |fate| {
            let mut attempts = Attempts::default();
            (0..1000)
                .filter(|_| attempts.may_resend(backend, fate))
                .count()
        };
        let fates = [
            Fate::MayHaveRun,
            Fate::StaleLink,
            Fate::Refused,
            Fate::Unsent,
            Fate::Unreachable,
        ];
        assert_eq!(fates.map(resends), [0, 1, 2, 16, 16]);
    }
}
