//! Lengthens the intervals of an idle pipeline's periodic checks, so that many idle pipelines cost little more than a few.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

/// A pipeline is active for this long after a message, and from this long before a timer or an outbox row is due.
pub const ACTIVITY_PERIOD: Duration = Duration::from_secs(10);
/// Up to this many pipelines keep the normal intervals.
const PIPELINES_PER_FACTOR: usize = 4;
/// It keeps the interval of the queues' probes below the ingest barrier's broker timeout.
pub const MAX_FACTOR: usize = 8;

pub struct Activity {
    idle_factor: u32,
    last_active_at: Mutex<Option<Instant>>,
}

impl Activity {
    /// `pipeline_count` is the number of pipelines in the process.
    pub fn new(pipeline_count: usize) -> Self {
        let idle_factor = pipeline_count.div_ceil(PIPELINES_PER_FACTOR).min(MAX_FACTOR) as u32;
        Self { idle_factor, last_active_at: Mutex::default() }
    }

    pub fn record_activity(&self) {
        if self.idle_factor > 1 {
            *self.last_active_at.lock().unwrap_or_else(PoisonError::into_inner) = Some(Instant::now());
        }
    }

    /// Returns `interval`, or a multiple of it while the pipeline is idle.
    pub fn scale_interval(&self, interval: Duration) -> Duration {
        let last_active_at = *self.last_active_at.lock().unwrap_or_else(PoisonError::into_inner);
        let is_active = last_active_at.is_some_and(|time| time.elapsed() < ACTIVITY_PERIOD);
        if is_active { interval } else { self.get_idle_interval(interval) }
    }

    /// The longest that [`Self::scale_interval`] returns for `interval`.
    pub fn get_idle_interval(&self, interval: Duration) -> Duration {
        interval * self.idle_factor
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_idle_pipeline_among_many_has_longer_intervals() {
        let second = Duration::from_secs(1);
        let activities = [1, 4, 5, 32, 100].map(Activity::new);
        let get_seconds = || activities.each_ref().map(|activity| activity.scale_interval(second).as_secs());
        assert_eq!(get_seconds(), [1, 1, 2, 8, 8]);
        activities.iter().for_each(Activity::record_activity);
        assert_eq!(get_seconds(), [1; 5]);
    }
}
