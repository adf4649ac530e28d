//! What the probes of one queue show about how far its consumer lags. Nothing here does I/O.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::acknowledgements::AckTracker;

/// Within this time after the queue was seen empty, a delivery counts as published just now.
const MAX_PROBE_AGE: Duration = Duration::from_secs(2);
/// AMQP does not show what other consumers hold. They get this long to store it, or the longer time after a backlog.
const PEER_DELAY: Duration = Duration::from_millis(200);
const PEER_BACKLOG_DELAY: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy)]
pub struct Probe {
    pub started_at: Instant,
    pub is_empty: bool,
    pub has_peers: bool,
    /// The tag of the last delivery that arrived before the probe's reply.
    pub last_tag: u64,
}

#[derive(Debug, Default)]
pub struct QueueProgress {
    /// Added to `MAX_PROBE_AGE` while an idle pipeline probes less often.
    pub extra_probe_age: Duration,
    last_empty_at: Option<Instant>,
    is_empty: bool,
    /// Probes that found the queue empty, each with the time by which other consumers have stored their share.
    checkpoints: VecDeque<(Probe, Instant)>,
}

impl QueueProgress {
    pub fn record_probe(&mut self, probe: Probe) {
        if probe.is_empty {
            let peer_delay = if self.is_empty { PEER_DELAY } else { PEER_BACKLOG_DELAY };
            let ready_at = probe.started_at + if probe.has_peers { peer_delay } else { Duration::ZERO };
            self.checkpoints.truncate(63);
            self.checkpoints.push_back((probe, ready_at));
            self.last_empty_at = Some(probe.started_at);
        }
        self.is_empty = probe.is_empty;
    }

    /// The time after which a delivery that is received `now` entered the queue.
    pub fn get_enqueued_after(&self, now: Instant) -> Option<Instant> {
        self.last_empty_at.map(|empty_at| {
            if self.is_empty && now < empty_at + MAX_PROBE_AGE + self.extra_probe_age { now } else { empty_at }
        })
    }

    /// The latest instant at which all that was in the queue has since been stored, if that has advanced.
    pub fn take_stored_through(&mut self, acks: &AckTracker, now: Instant) -> Option<Instant> {
        let is_complete =
            |(probe, ready_at): &mut (Probe, Instant)| *ready_at <= now && !acks.has_pending_through(probe.last_tag);
        std::iter::from_fn(|| self.checkpoints.pop_front_if(is_complete)).last().map(|(probe, _)| probe.started_at)
    }

    /// When the next checkpoint stops waiting for other consumers, if that is after `now`.
    pub fn get_next_checkpoint(&self, now: Instant) -> Option<Instant> {
        self.checkpoints.front().map(|(_, ready_at)| *ready_at).filter(|ready_at| *ready_at > now)
    }
}

#[cfg(test)]
mod tests {
    use super::super::acknowledgements::PartState;
    use super::*;

    #[test]
    fn a_checkpoint_waits_for_its_deliveries_and_for_other_consumers() {
        let (mut progress, mut acks, start) = (QueueProgress::default(), AckTracker::default(), Instant::now());
        acks.add_part(1, PartState::Pending);
        progress.record_probe(Probe { started_at: start, is_empty: true, has_peers: true, last_tag: 1 });
        assert_eq!(progress.take_stored_through(&acks, start + PEER_BACKLOG_DELAY), None);
        acks.remove_part(1, PartState::Pending);
        acks.add_part(2, PartState::Pending);
        assert_eq!(progress.take_stored_through(&acks, start + PEER_DELAY), None);
        assert_eq!(progress.take_stored_through(&acks, start + PEER_BACKLOG_DELAY), Some(start));
    }

    #[test]
    fn only_a_consumer_that_keeps_up_dates_a_delivery_by_its_receipt() {
        let (mut progress, start) = (QueueProgress::default(), Instant::now());
        let (probe, later) =
            (Probe { started_at: start, is_empty: true, has_peers: false, last_tag: 0 }, start + PEER_DELAY);
        assert_eq!(progress.get_enqueued_after(later), None);
        progress.record_probe(probe);
        assert_eq!(progress.get_enqueued_after(later), Some(later));
        assert_eq!(progress.get_enqueued_after(start + MAX_PROBE_AGE), Some(start));
        progress.record_probe(Probe { is_empty: false, ..probe });
        assert_eq!(progress.get_enqueued_after(later), Some(start));
    }
}
