//! Arithmetic on measured times.

use std::time::Duration;

pub fn millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

/// The nearest-rank percentile, which is always one of the samples.
pub fn percentile(samples: &[f64], percent: f64) -> Option<f64> {
    let last = samples.len().checked_sub(1)?;
    let rank = (percent * samples.len() as f64 / 100.0).ceil() as usize;
    let mut samples = samples.to_vec();
    let index = rank.saturating_sub(1).min(last);
    Some(*samples.select_nth_unstable_by(index, f64::total_cmp).1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let samples: Vec<_> = (1..=100).rev().map(f64::from).collect();
        for (percent, expected) in [(0.0, 1.0), (50.0, 50.0), (99.0, 99.0), (99.1, 100.0)] {
            assert_eq!(percentile(&samples, percent), Some(expected));
        }
        assert_eq!(percentile(&[], 50.0), None);
    }
}
