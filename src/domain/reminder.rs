//! The `order.expiring` event, and when it is due.

use std::time::Duration;

use chrono::SubsecRound;
use serde::{Deserialize, Serialize};

use super::Time;
use super::deadline::Expiry;
use super::event::Object;
use super::order::{DeadlineRules, Order, OrderHistory};
use super::timer::{Lane, Timer};

#[derive(Serialize)]
pub struct ReminderEvent<'a> {
    pub event_id: &'a str,
    pub order_id: &'a str,
    pub expires_at: &'a str,
    #[serde(flatten)]
    pub fields: Object<'a>,
}

/// The fields of a [`ReminderEvent`] that must still be true at its delivery.
#[derive(Deserialize)]
pub struct ReminderSubject {
    pub order_id: String,
    pub expires_at: Time,
}

/// The deadline that a buyer may rely on, in whole milliseconds: no release precedes it. It includes extensions, but no
/// grace period. `None` if the order is not unpaid, is parked, or has no deadline after `now`.
pub fn compute_expires_at(
    rules: &DeadlineRules,
    order: Order,
    timer: &Timer,
    history: OrderHistory,
    now: Time,
) -> Option<Time> {
    if !order.unpaid || timer.schedule.state.get_lane() == Lane::Parked {
        return None;
    }
    // A watch copy gives an interval, and its dead letter may arrive at the start of it.
    let mut facts = timer.facts;
    let earliest_expiry =
        facts.deadline.and_then(|deadline| Some(Expiry { window: deadline.window?, received_at: deadline.earliest }));
    facts.expiry = facts.expiry.or(earliest_expiry);
    let deadline = rules.resolve_deadline(order, &facts, history.previous_release, now).deadline?.latest;
    // After the deadline, `not_before` may be a delay that the payment check requested, which is no new deadline.
    let extension = history.extended_until.or(facts.not_before.filter(|_| now < deadline));
    Some(deadline).max(extension).map(|time| time.trunc_subsecs(3)).filter(|time| now < *time)
}

/// The shortest of `offsets` whose reminder is due at `now`. It supersedes the longer ones.
pub fn find_due_offset(offsets: &[Duration], expires_at: Time, now: Time) -> Option<Duration> {
    offsets.iter().copied().filter(|offset| expires_at - *offset <= now).min()
}

/// The first time after `now` at which a reminder becomes due.
pub fn find_next_time(offsets: &[Duration], expires_at: Time, now: Time) -> Option<Time> {
    offsets.iter().map(|offset| expires_at - *offset).filter(|time| now < *time).min()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::at;
    use crate::domain::deadline::DeadlineFacts;
    use crate::domain::signal::{DeadlineHint, DeadlineSignal, SignalKind};
    use crate::domain::timer::{Schedule, State};

    const RULES: DeadlineRules =
        DeadlineRules { default_window: Duration::ZERO, unannounced_after: None, is_deadline_computed: false };

    #[test]
    fn the_shortest_due_offset_supersedes_the_longer_ones() {
        let offsets = [60, 600, 300].map(Duration::from_secs);
        for (now, expected_offset, expected_next_time) in
            [(399, None, Some(400)), (400, Some(600), Some(700)), (800, Some(300), Some(940)), (999, Some(60), None)]
        {
            assert_eq!(find_due_offset(&offsets, at(1000), at(now)), expected_offset.map(Duration::from_secs));
            assert_eq!(find_next_time(&offsets, at(1000), at(now)), expected_next_time.map(at));
        }
    }

    #[test]
    fn expires_at_follows_extensions_but_not_the_payment_check() {
        for (case, (unpaid, state), (not_before, extended_until), now, expected) in [
            ("waiting", (true, State::Waiting), (None, None), 99, Some(100)),
            ("expired", (true, State::Waiting), (None, None), 100, None),
            ("paid", (false, State::Waiting), (None, None), 50, None),
            ("parked", (true, State::Parked), (None, None), 50, None),
            ("extended in the log", (true, State::Deferred), (None, Some(200)), 150, Some(200)),
            ("extended in the timer", (true, State::Waiting), (Some(200), None), 50, Some(200)),
            ("extended by less than the window", (true, State::Waiting), (Some(70), Some(70)), 50, Some(100)),
            ("delayed by the payment check", (true, State::Deferred), (Some(200), None), 150, None),
        ] {
            let order = Order { unpaid, deadline: Some(at(100)), ..Order::default() };
            let mut timer = Timer::new(at(0)).with_schedule(Schedule::new(state, at(100), None, None));
            timer.facts = DeadlineFacts { not_before: not_before.map(at), ..timer.facts };
            let history = OrderHistory { previous_release: None, extended_until: extended_until.map(at) };
            assert_eq!(compute_expires_at(&RULES, order, &timer, history, at(now)), expected.map(at), "{case}");
        }
    }

    #[test]
    fn expires_at_of_a_delayed_watch_copy_is_not_later_than_its_dead_letter() {
        let hint = DeadlineHint::new(SignalKind::Announcement, Some(Duration::from_secs(1800)));
        let facts = DeadlineSignal { hint, enqueued_after: Some(at(0)), received_at: at(600) }.to_facts(None);
        let timer = Timer { facts, ..Timer::new(at(2400)) };
        // Without a creation time, no dead letter moves the deadline.
        for (created, expected) in [(Some(100), 1900), (None, 2400)] {
            let order = Order { unpaid: true, created: created.map(at), ..Order::default() };
            assert_eq!(compute_expires_at(&RULES, order, &timer, OrderHistory::default(), at(700)), Some(at(expected)));
        }
    }
}
