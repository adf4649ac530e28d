//! An order's timer: the facts about its deadline, and the schedule of its next evaluation.

use std::time::Duration;

use serde::Serialize;

use super::Time;
use super::deadline::DeadlineFacts;

/// The delay from a deadline to its timer's evaluation, so that the dead letter normally triggers the release first.
pub const DEAD_LETTER_TIMEOUT: Duration = Duration::from_millis(100);

/// Reasons for parking that clear without an operator, once the order has a new deadline or a readable row. They are
/// stored and compared, so their text must not change.
pub const REOPENED: &str = "it is unpaid again after its release, with no new deadline or message. \
                            Releasing it again would restore its stock twice";
pub const UNREADABLE_ROW: &str = "the sweep cannot read its row";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Timer {
    pub facts: DeadlineFacts,
    pub schedule: Schedule,
    /// The payment check's last answer, and the time of its request.
    pub answer: Option<(PaymentCheckResult, Time)>,
    /// The W3C trace context of the order's message.
    pub trace: Option<String>,
    /// The number of writes. Zero until the timer is stored.
    pub version: i64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Schedule {
    pub state: State,
    /// The time of the next evaluation. It is never a deadline.
    pub next_run_at: Time,
    /// The time at which the order became overdue or, in a parked state, was parked.
    pub since: Option<Time>,
    /// The number of consecutive evaluations that left it in this state.
    pub attempt_count: u32,
    pub reason: Option<String>,
}

/// The state of a timer. The names are stored in the `state` column.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Serialize, strum::IntoStaticStr, strum::EnumString, strum::VariantArray,
)]
#[serde(into = "&str")]
pub enum State {
    /// The deadline has not passed.
    #[strum(serialize = "waiting")]
    Waiting,
    /// The order has neither a message nor a row deadline.
    #[strum(serialize = "unannounced")]
    Unannounced,
    /// A hold, a pause, a grace period, an extension or another transaction's lock postpones the release.
    #[strum(serialize = "deferred")]
    Deferred,
    /// Checkouts keep one of the order's stock rows locked.
    #[strum(serialize = "contended")]
    Contended,
    /// The payment check has not responded.
    #[strum(serialize = "asking")]
    CheckingPayment,
    /// No row has the id yet.
    #[strum(serialize = "missing")]
    Missing,
    /// The release failed, and will be retried.
    #[strum(serialize = "failing")]
    Failing,
    /// Parked until an operator replays or drops it.
    #[strum(serialize = "parked")]
    Parked,
    /// Parked because no row has the id. It resumes if the row appears.
    #[strum(serialize = "stray")]
    Orphaned,
    /// An operator has dropped it. The timer stays so that the sweep does not find the order again.
    #[strum(serialize = "dropped")]
    Dropped,
    /// Shadow mode would have released it. It is checked until the shop settles it, or a live worker releases it.
    #[strum(serialize = "shadowed")]
    Shadowed,
}

/// A group of timers with its own processing loop, so that a slow lane delays no other. The numbers are stored in the
/// `lane` column.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    OnTime = 0,
    Contended = 1,
    PaymentCheck = 2,
    Retry = 3,
    Parked = 4,
}

/// The payment check's result. The names are stored in the `answer` column.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, strum::IntoStaticStr, strum::EnumString)]
#[serde(into = "&str")]
pub enum PaymentCheckResult {
    #[strum(serialize = "release")]
    Release,
    #[strum(serialize = "paid")]
    Paid,
}

impl Lane {
    pub const ALL: [Self; 5] = [Self::OnTime, Self::Contended, Self::PaymentCheck, Self::Retry, Self::Parked];
}

impl State {
    pub fn get_lane(self) -> Lane {
        match self {
            Self::Waiting | Self::Unannounced | Self::Deferred => Lane::OnTime,
            Self::Contended => Lane::Contended,
            Self::CheckingPayment => Lane::PaymentCheck,
            Self::Missing | Self::Failing | Self::Shadowed => Lane::Retry,
            Self::Parked | Self::Orphaned | Self::Dropped => Lane::Parked,
        }
    }
}

impl Schedule {
    pub fn new(state: State, next_run_at: Time, since: Option<Time>, reason: Option<&str>) -> Self {
        Self { state, next_run_at, since, attempt_count: 0, reason: reason.map(str::to_owned) }
    }

    pub fn wait_until(next_run_at: Time) -> Self {
        Self::new(State::Waiting, next_run_at, None, None)
    }

    pub fn is_parked_for(&self, reason: &str) -> bool {
        self.state == State::Parked && self.reason.as_ref().is_some_and(|stored| stored.starts_with(reason))
    }
}

impl Timer {
    /// A timer with no facts.
    pub fn new(next_run_at: Time) -> Self {
        let schedule = Schedule::wait_until(next_run_at);
        Self { facts: DeadlineFacts::default(), schedule, answer: None, trace: None, version: 0 }
    }

    pub fn is_stored(&self) -> bool {
        self.version > 0
    }

    pub fn with_schedule(&self, schedule: Schedule) -> Self {
        Self { schedule, ..self.clone() }
    }

    /// Merges `facts` without reading the order. In [`Lane::OnTime`], the next evaluation moves to `run_by` at the
    /// latest. An announcement also reschedules a missing, orphaned or reopened order for `run_by`.
    pub fn add_facts(&mut self, facts: DeadlineFacts, run_by: Time) {
        self.facts = self.facts.merge(facts);
        let (schedule, is_announcement) = (&mut self.schedule, facts.announcement_count > 0);
        let is_superseded =
            matches!(schedule.state, State::Missing | State::Orphaned) || schedule.is_parked_for(REOPENED);
        if is_announcement && is_superseded {
            *schedule = Schedule::wait_until(run_by);
        } else if schedule.state.get_lane() == Lane::OnTime {
            schedule.next_run_at = schedule.next_run_at.min(run_by);
        }
    }

    /// Whether writing this timer can be skipped: `stored` has the same facts, and runs no later.
    pub fn is_covered_by(&self, stored: &Self) -> bool {
        let next_run_at = self.schedule.next_run_at;
        // A dead letter adds nothing to a deadline that has passed by the next evaluation.
        let has_expired = stored.facts.deadline.is_some_and(|deadline| deadline.latest <= next_run_at);
        let expiry = if has_expired { stored.facts.expiry } else { self.facts.expiry };
        DeadlineFacts { expiry, ..self.facts } == stored.facts && stored.schedule.next_run_at <= next_run_at
    }
}

/// The `timer` field of `order show`.
impl Serialize for Timer {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { facts, schedule, answer, .. } = self;
        let fields = serde_json::json!({
            "state": schedule.state,
            "due": facts.deadline.map(|deadline| deadline.latest),
            "not_before": facts.not_before,
            "next_look": schedule.next_run_at,
            "since": schedule.since,
            "tries": schedule.attempt_count,
            "reason": schedule.reason,
            "answer": answer,
        });
        fields.serialize(serializer)
    }
}

/// The delay after `attempt_count` earlier attempts: 250 ms, doubling up to `max_delay`.
pub fn compute_backoff(attempt_count: u32, max_delay: Duration) -> Duration {
    (Duration::from_millis(250) * 2u32.pow(attempt_count.min(16))).min(max_delay)
}

#[cfg(test)]
mod tests {
    use super::State::*;
    use super::*;
    use crate::domain::at;

    #[test]
    fn an_announcement_reschedules_a_timer_that_waits_for_a_time_or_a_message() {
        let announcement = DeadlineFacts { announcement_count: 1, ..DeadlineFacts::default() };
        for (state, reason, next_run_at, expected) in [
            (Waiting, None, 10, (Waiting, 10)),
            (Waiting, None, 90, (Waiting, 50)),
            (Deferred, None, 90, (Deferred, 50)),
            (Orphaned, None, 10, (Waiting, 50)),
            (Parked, Some(REOPENED), 90, (Waiting, 50)),
            (Parked, Some("a trigger failed"), 90, (Parked, 90)),
            (Failing, None, 90, (Failing, 90)),
        ] {
            let mut timer = Timer::new(at(0)).with_schedule(Schedule::new(state, at(next_run_at), None, reason));
            timer.add_facts(announcement, at(50));
            assert_eq!(
                (timer.schedule.state, timer.schedule.next_run_at.timestamp()),
                expected,
                "{state:?} {reason:?}"
            );
        }
    }

    #[test]
    fn a_write_can_be_omitted_only_if_no_fact_and_no_evaluation_is_lost() {
        let stored = Timer::new(at(10));
        let extended = Timer { facts: DeadlineFacts { not_before: Some(at(5)), ..stored.facts }, ..stored.clone() };
        assert!(Timer::new(at(11)).is_covered_by(&stored));
        assert!(!Timer::new(at(9)).is_covered_by(&stored));
        assert!(!extended.is_covered_by(&stored));
    }
}
