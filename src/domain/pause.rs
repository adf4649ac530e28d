//! Pauses and outages, and the grace periods that follow them.

use std::time::Duration;

use super::{Time, get_duration_between};

/// The grace after a pause, unless `resume` gives another.
pub const DEFAULT_GRACE: Duration = Duration::from_mins(5);

/// The latest pause, which may be over.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pause {
    pub since: Time,
    /// `None` for an indefinite pause.
    pub until: Option<Time>,
    pub grace: Duration,
}

/// A grace period: an order whose earliest deadline is at or before `due_before` is not released before `ends_at`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Grace {
    pub due_before: Time,
    pub ends_at: Time,
}

/// The database's time, with the shared state as it was at that time.
#[derive(Debug, Clone, Copy, Default)]
pub struct Clock {
    pub now: Time,
    pub pause: Option<Pause>,
    /// The grace of outages and of pauses before the latest.
    pub grace: Option<Grace>,
    /// The last heartbeat of any worker. `None` before the first start.
    pub heartbeat_at: Option<Time>,
    /// When the first shadow worker started, unless a live worker has run since.
    pub shadow_since: Option<Time>,
}

/// The `release.outage_*` settings.
#[derive(Debug, Clone, Copy)]
pub struct OutagePolicy {
    pub threshold: Duration,
    pub max_grace: Duration,
}

impl Pause {
    /// `None` until the pause has an end.
    pub fn get_grace(self) -> Option<Grace> {
        self.until.map(|until| Grace { due_before: until, ends_at: until + self.grace })
    }
}

impl Grace {
    /// One grace that covers both.
    fn merge(self, other: Self) -> Self {
        Self { due_before: self.due_before.max(other.due_before), ends_at: self.ends_at.max(other.ends_at) }
    }
}

impl Clock {
    pub fn is_paused(&self) -> bool {
        self.pause.is_some_and(|pause| pause.until.is_none_or(|until| self.now < until))
    }

    /// The end of the last grace that is running now.
    pub fn get_grace_end(&self) -> Option<Time> {
        let after_pause = self.pause.filter(|_| !self.is_paused()).and_then(Pause::get_grace);
        self.grace.into_iter().chain(after_pause).map(|grace| grace.ends_at).filter(|end| self.now < *end).max()
    }

    /// Starts a pause, or changes the end of the current one. The grace of an earlier pause continues.
    pub fn start_pause(self, length: Option<Duration>) -> Self {
        let current = self.pause.filter(|_| self.is_paused());
        let running =
            self.pause.and_then(Pause::get_grace).filter(|grace| current.is_none() && self.now < grace.ends_at);
        let since = current.map_or(self.now, |pause| pause.since);
        let pause = Some(Pause { since, until: length.map(|length| self.now + length), grace: DEFAULT_GRACE });
        Self { pause, ..self.add_grace(running) }
    }

    /// Whether the clock has been set back by more than `policy.threshold` since the last heartbeat.
    pub fn has_stepped_back(&self, policy: OutagePolicy) -> bool {
        self.heartbeat_at.is_some_and(|heartbeat_at| get_duration_between(self.now, heartbeat_at) > policy.threshold)
    }

    /// The state after a heartbeat at `now`. A gap since the last one, which a forward step of the clock
    /// also causes, starts a grace. Every evaluation applies this, so none depends on a heartbeat being stored first.
    pub fn record_heartbeat(self, policy: OutagePolicy) -> Self {
        let now = self.now;
        let gap = self.heartbeat_at.map_or(Duration::ZERO, |heartbeat_at| get_duration_between(heartbeat_at, now));
        let length = gap.min(policy.max_grace);
        let outage =
            (gap > policy.threshold && !length.is_zero()).then(|| Grace { due_before: now, ends_at: now + length });
        // A grace that began in the future was recorded before the clock was set back.
        let grace = self.grace.map(|grace| match get_duration_between(now, grace.due_before) {
            step if step > policy.threshold => Grace { due_before: now, ends_at: grace.ends_at - step },
            _ => grace,
        });
        Self { grace, heartbeat_at: Some(now), ..self }.add_grace(outage)
    }

    fn add_grace(self, grace: Option<Grace>) -> Self {
        Self { grace: self.grace.into_iter().chain(grace).reduce(Grace::merge), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::at;

    const POLICY: OutagePolicy =
        OutagePolicy { threshold: Duration::from_secs(60), max_grace: Duration::from_secs(120) };

    fn get_grace(clock: Clock) -> Option<(i64, i64)> {
        clock.grace.map(|grace| (grace.due_before.timestamp(), grace.ends_at.timestamp()))
    }

    #[test]
    fn a_gap_above_the_threshold_gives_a_grace_of_its_length_up_to_the_maximum() {
        for (heartbeat_at, expected) in
            [(None, None), (Some(940), None), (Some(930), Some((1000, 1070))), (Some(0), Some((1000, 1120)))]
        {
            let clock = Clock { now: at(1000), heartbeat_at: heartbeat_at.map(at), ..Clock::default() };
            assert_eq!(get_grace(clock.record_heartbeat(POLICY)), expected, "{heartbeat_at:?}");
            assert_eq!(get_grace(clock.record_heartbeat(OutagePolicy { max_grace: Duration::ZERO, ..POLICY })), None);
        }
    }

    #[test]
    fn a_grace_follows_a_clock_that_is_set_back() {
        let ahead = Clock { now: at(3600), heartbeat_at: Some(at(0)), ..Clock::default() }.record_heartbeat(POLICY);
        let corrected = Clock { now: at(3), ..ahead };
        assert!(corrected.has_stepped_back(POLICY));
        assert_eq!(get_grace(corrected.record_heartbeat(POLICY)), Some((3, 123)));
    }

    #[test]
    fn a_new_pause_keeps_the_grace_of_the_previous_one() {
        let pause = Some(Pause { since: at(0), until: Some(at(10)), grace: DEFAULT_GRACE });
        for (now, expected) in [(5, None), (20, Some((10, 310))), (310, None)] {
            assert_eq!(get_grace(Clock { now: at(now), pause, ..Clock::default() }.start_pause(None)), expected);
        }
    }
}
