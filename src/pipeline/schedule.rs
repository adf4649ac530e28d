//! Publishes the latest schedule snapshot to the stages.

use std::time::Instant;

use tokio::sync::{Notify, watch};

use crate::domain::Time;
use crate::domain::timer::Lane;
use crate::storage::state::ScheduleSnapshot;

#[derive(Debug, Clone, Copy)]
pub struct PolledSchedule {
    pub snapshot: ScheduleSnapshot,
    pub read_at: Instant,
}

#[derive(Default)]
pub struct SchedulePoller {
    pub sender: watch::Sender<Option<PolledSchedule>>,
    pub poll_request: Notify,
}

pub struct ScheduleReceiver(watch::Receiver<Option<PolledSchedule>>);

impl PolledSchedule {
    /// The database's time, or a little before it. It is for planning: no decision depends on it.
    pub fn estimate_now(&self) -> Time {
        self.snapshot.clock.now + self.read_at.elapsed()
    }

    /// Whether `lane` has due timers. None is processed while releasing is paused.
    pub fn is_due(&self, lane: Lane) -> bool {
        let ScheduleSnapshot { clock, next_runs, .. } = &self.snapshot;
        !clock.is_paused() && next_runs[lane as usize].is_some_and(|next_run| next_run <= clock.now)
    }
}

impl SchedulePoller {
    /// Requests a poll soon, because timers or events have been written.
    pub fn request_poll(&self) {
        self.poll_request.notify_one();
    }

    pub fn subscribe(&self) -> ScheduleReceiver {
        let mut receiver = self.sender.subscribe();
        receiver.mark_changed();
        ScheduleReceiver(receiver)
    }
}

impl ScheduleReceiver {
    pub fn get_latest(&self) -> Option<PolledSchedule> {
        *self.0.borrow()
    }

    /// The next snapshot that meets `predicate`. The latest counts if this receiver has not seen it.
    pub async fn wait_for_snapshot(&mut self, predicate: impl Fn(&PolledSchedule) -> bool) -> PolledSchedule {
        loop {
            self.0.changed().await.expect("the poller outlives the stages");
            if let Some(schedule) = self.0.borrow_and_update().filter(&predicate) {
                return schedule;
            }
        }
    }
}
