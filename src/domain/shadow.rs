//! Shadow mode: a due order is not released, but checked until the shop settles it, and the two results are compared.

use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::timer::{Schedule, State};
use super::{Time, get_duration_between};

/// How long after a decision the shop's canceller may take, unless `audit --tolerance` gives another time.
pub const DEFAULT_TOLERANCE: Duration = Duration::from_secs(30);

const REASON: &str = "the worker is in shadow mode, and has only recorded that it would release it";

/// The interval between checks of an order, by the age of its decision. Each age is a multiple of both adjacent
/// intervals, and one is `DEFAULT_TOLERANCE`.
const CHECK_INTERVALS: [(Duration, Duration); 4] = [
    (Duration::from_secs(2), Duration::from_millis(500)),
    (DEFAULT_TOLERANCE, Duration::from_secs(2)),
    (Duration::from_mins(10), Duration::from_secs(10)),
    (Duration::MAX, Duration::from_mins(1)),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Live,
    Shadow,
}

/// The state of an order's row. The names are stored in the log.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OrderStatus {
    Unpaid,
    Paid,
    /// Neither unpaid nor paid.
    Cancelled,
    /// Not unpaid. Without `orders.paid`, it may be paid or cancelled.
    Settled,
    Deleted,
    /// This installation released it, after going live or by command.
    Released,
}

/// The result of comparing a decision with what the shop did.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    Paid,
    Missed,
    BothCancelled,
    /// It was already cancelled when the worker evaluated it, so there is no decision.
    ShopFirst,
    /// It may have been paid, or cancelled on either side of the tolerance.
    Unknown,
    Deleted,
    Released,
    /// It is unpaid, and the tolerance has not elapsed.
    Pending,
}

impl OrderStatus {
    /// `deletes_orders` is `orders.delete`, with which a deletion is the cancellation.
    pub fn is_cancellation(self, deletes_orders: bool) -> bool {
        self == Self::Cancelled || (self == Self::Deleted && deletes_orders)
    }
}

impl Outcome {
    pub const ALL: [Self; 8] = [
        Self::Paid,
        Self::Missed,
        Self::BothCancelled,
        Self::ShopFirst,
        Self::Unknown,
        Self::Deleted,
        Self::Released,
        Self::Pending,
    ];

    /// `unpaid_for` contains the time for which the order stayed unpaid after the decision.
    pub fn classify(status: OrderStatus, unpaid_for: RangeInclusive<Duration>, tolerance: Duration) -> Self {
        match status {
            OrderStatus::Paid => Self::Paid,
            _ if *unpaid_for.start() >= tolerance => Self::Missed,
            OrderStatus::Unpaid => Self::Pending,
            OrderStatus::Cancelled if *unpaid_for.end() > tolerance => Self::Unknown,
            OrderStatus::Cancelled => Self::BothCancelled,
            OrderStatus::Settled => Self::Unknown,
            OrderStatus::Deleted => Self::Deleted,
            OrderStatus::Released => Self::Released,
        }
    }

    pub fn is_disagreement(self) -> bool {
        matches!(self, Self::Paid | Self::Missed)
    }
}

/// The schedule of an order that would have been released at `decided_at`, and is unpaid at `now`.
pub fn schedule_check(decided_at: Time, now: Time) -> Schedule {
    let (start, interval) = find_check_interval(get_duration_between(decided_at, now));
    Schedule::new(State::Shadowed, decided_at + start + interval, Some(decided_at), Some(REASON))
}

/// The time of the decision, if `schedule` comes from [`schedule_check`].
pub fn get_decision_time(schedule: &Schedule) -> Option<Time> {
    schedule.since.filter(|_| schedule.state == State::Shadowed)
}

/// A lower bound on the `now` from which [`schedule_check`] made `schedule`: the order was unpaid at this time.
pub fn get_last_unpaid_time(schedule: &Schedule) -> Option<Time> {
    let decided_at = get_decision_time(schedule)?;
    let age = get_duration_between(decided_at, schedule.next_run_at).saturating_sub(Duration::from_micros(1));
    Some(decided_at + find_check_interval(age).0)
}

/// The start and the length of the interval between two checks that contains `age`.
fn find_check_interval(age: Duration) -> (Duration, Duration) {
    let (_, interval) = CHECK_INTERVALS.into_iter().find(|(max_age, _)| age < *max_age).expect("the last is unbounded");
    (interval * (age.as_micros() / interval.as_micros()) as u32, interval)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::at;

    #[test]
    fn a_schedule_gives_a_lower_bound_on_its_check_that_is_exact_at_the_default_tolerance() {
        for (age, last_unpaid, next_check) in [
            (0, 0, 500),
            (1999, 1500, 2000),
            (29_999, 28_000, 30_000),
            (30_000, 30_000, 40_000),
            (7_230_000, 7_200_000, 7_260_000),
        ] {
            let to_time = |millis| at(1000) + Duration::from_millis(millis);
            let schedule = schedule_check(at(1000), to_time(age));
            assert_eq!(get_last_unpaid_time(&schedule), Some(to_time(last_unpaid)), "{age}");
            assert_eq!(schedule.next_run_at, to_time(next_check), "{age}");
        }
    }

    #[test]
    fn an_order_that_outlasts_the_tolerance_is_missed_unless_it_is_paid() {
        for (status, expected_within, expected_after) in [
            (OrderStatus::Unpaid, Outcome::Pending, Outcome::Missed),
            (OrderStatus::Paid, Outcome::Paid, Outcome::Paid),
            (OrderStatus::Cancelled, Outcome::BothCancelled, Outcome::Missed),
            (OrderStatus::Settled, Outcome::Unknown, Outcome::Missed),
            (OrderStatus::Deleted, Outcome::Deleted, Outcome::Missed),
            (OrderStatus::Released, Outcome::Released, Outcome::Missed),
        ] {
            let classify = |min_seconds, max_seconds| classify_interval(status, min_seconds, max_seconds);
            assert_eq!((classify(29, 30), classify(30, 40)), (expected_within, expected_after), "{status:?}");
        }
    }

    #[test]
    fn a_cancellation_whose_interval_contains_the_tolerance_is_unknown() {
        assert_eq!(classify_interval(OrderStatus::Cancelled, 28, 31), Outcome::Unknown);
        assert_eq!(classify_interval(OrderStatus::Paid, 28, 31), Outcome::Paid);
    }

    fn classify_interval(status: OrderStatus, min_seconds: u64, max_seconds: u64) -> Outcome {
        let unpaid_for = Duration::from_secs(min_seconds)..=Duration::from_secs(max_seconds);
        Outcome::classify(status, unpaid_for, DEFAULT_TOLERANCE)
    }
}
