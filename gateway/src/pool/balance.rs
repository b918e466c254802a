//! Weighted round-robin, corrected by load.

use std::time::{Duration, Instant};

use crate::{config::Balance, drain::Serving};

/// How often ramping weights are brought up to date.
const REFRESH: Duration = Duration::from_millis(20);
/// How many others the backend whose turn it is gets compared with.
const CHALLENGERS: usize = 3;

/// A serving backend's claim to a pool's work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    pub weight: u32,
    pub warmup: Duration,
    pub serving: Serving,
}

impl Share {
    pub fn weight_at(&self, now: Instant) -> f32 {
        self.weight as f32 * self.serving.ramp(self.warmup, now)
    }

    pub fn is_warming(&self, now: Instant) -> bool {
        self.serving.ramp(self.warmup, now) < 1.0
    }
}

/// Picks among serving backends in constant time, for even weights.
///
/// Turns follow the weights exactly. Under least-active, a busy backend loses its turn only to one
/// that would still be less loaded for its weight, so a cold, idle backend attracts no herd.
pub struct Balancer<T> {
    entries: Vec<Entry<T>>,
    balance: Balance,
    cursor: usize,
    refresh_at: Option<Instant>,
}

struct Entry<T> {
    item: T,
    share: Share,
    /// Relative to the heaviest.
    weight: f32,
    /// Grows by `weight` each lap; a turn costs 1.
    credit: f32,
}

impl<T> Balancer<T> {
    pub fn new(
        members: impl IntoIterator<Item = (T, Share)>,
        balance: Balance,
        now: Instant,
    ) -> Self {
        // Random starts keep the shares right across rebuilds, and across workers.
        let entry = |(item, share)| Entry {
            item,
            share,
            weight: 0.0,
            credit: fastrand::f32(),
        };
        let entries: Vec<_> = members.into_iter().map(entry).collect();
        Self {
            cursor: fastrand::usize(..entries.len().max(1)),
            entries,
            balance,
            refresh_at: Some(now),
        }
    }

    pub fn pick(
        &mut self,
        now: Instant,
        eligible: impl Fn(&T) -> bool,
        load: impl Fn(&T) -> usize,
    ) -> Option<&T> {
        if self.refresh_at.is_some_and(|at| at <= now) {
            self.refresh(now);
        }
        let turn = self.next_turn(&eligible)?;
        let mut best = &self.entries[turn];
        if self.balance == Balance::LeastActive && load(&best.item) > 0 {
            let (before, after) = self.entries.split_at(fastrand::usize(..self.entries.len()));
            for other in after.iter().chain(before).take(CHALLENGERS) {
                let lighter = (load(&other.item) + 1) as f32 * best.weight
                    <= load(&best.item) as f32 * other.weight;
                if lighter && other.weight > 0.0 && eligible(&other.item) {
                    best = other;
                }
            }
        }
        Some(&best.item)
    }

    fn next_turn(&mut self, eligible: impl Fn(&T) -> bool) -> Option<usize> {
        // The heaviest has a turn in every lap, so the runner-up matters only when it is ineligible.
        let mut runner_up: Option<(usize, f32)> = None;
        for _ in 0..self.entries.len() {
            self.cursor = if self.cursor + 1 < self.entries.len() {
                self.cursor + 1
            } else {
                0
            };
            let entry = &mut self.entries[self.cursor];
            if !eligible(&entry.item) {
                continue;
            }
            entry.credit += entry.weight;
            if entry.credit >= 1.0 {
                entry.credit -= 1.0;
                return Some(self.cursor);
            }
            if runner_up.is_none_or(|(_, weight)| weight < entry.weight) {
                runner_up = Some((self.cursor, entry.weight));
            }
        }
        runner_up.map(|(index, _)| index)
    }

    fn refresh(&mut self, now: Instant) {
        let heaviest = self
            .entries
            .iter()
            .map(|entry| entry.share.weight_at(now))
            .fold(0.0, f32::max);
        for entry in &mut self.entries {
            entry.weight = if heaviest > 0.0 {
                entry.share.weight_at(now) / heaviest
            } else {
                1.0
            };
        }
        self.refresh_at = self
            .entries
            .iter()
            .any(|entry| entry.share.is_warming(now))
            .then(|| now + REFRESH);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const WARMUP: Duration = Duration::from_secs(10);

    fn warm(weight: u32) -> Share {
        Share {
            weight,
            warmup: WARMUP,
            serving: Serving::FromStart,
        }
    }

    /// Makes 10,000 calls that all take equally long, `concurrency` at a time.
    fn spread(shares: &[Share], concurrency: usize, now: Instant) -> Vec<usize> {
        let mut balancer = Balancer::new(
            shares.iter().copied().enumerate(),
            Balance::LeastActive,
            now,
        );
        let mut running = VecDeque::new();
        let mut calls = vec![0; shares.len()];
        for _ in 0..10_000 {
            if running.len() == concurrency {
                running.pop_front();
            }
            let load = |index: &usize| running.iter().filter(|other| *other == index).count();
            let picked = *balancer.pick(now, |_| true, load).unwrap();
            running.push_back(picked);
            calls[picked] += 1;
        }
        calls
    }

    #[test]
    fn calls_follow_the_weights_at_any_concurrency() {
        for concurrency in [1, 2, 16, 64] {
            let calls = spread(&[warm(3), warm(1), warm(0)], concurrency, Instant::now());
            assert!(
                (7000..=8000).contains(&calls[0]) && calls[2] == 0,
                "{concurrency}: {calls:?}"
            );
        }
    }

    #[test]
    fn a_cold_idle_backend_attracts_no_herd() {
        let start = Instant::now();
        let cold = Share {
            serving: Serving::Since(start),
            ..warm(1)
        };
        for concurrency in [1, 16, 64] {
            let calls = spread(&[warm(1), cold], concurrency, start + WARMUP / 20);
            assert!((300..=700).contains(&calls[1]), "{concurrency}: {calls:?}");
        }
    }

    #[test]
    fn a_stuck_backend_loses_its_turns() {
        let now = Instant::now();
        let mut balancer = Balancer::new([(0, warm(1)), (1, warm(1))], Balance::LeastActive, now);
        assert!((0..100).all(|_| balancer.pick(now, |_| true, |index| [5, 0][*index]) == Some(&1)));
    }

    #[test]
    fn the_lightest_is_picked_when_nothing_else_is_eligible() {
        let now = Instant::now();
        let mut balancer = Balancer::new(
            [(0, warm(u32::MAX)), (1, warm(0))],
            Balance::RoundRobin,
            now,
        );
        assert_eq!(balancer.pick(now, |index| *index == 1, |_| 0), Some(&1));
        assert_eq!(balancer.pick(now, |_| false, |_| 0), None);
    }
}
