//! The evaluation of an order: one function of its row, its timer, its previous release and the clock.

use std::time::Duration;

use super::deadline::Deadline;
use super::order::{DeadlineRules, Order, PreviousRelease, Resolution};
use super::pause::{Clock, Grace, OutagePolicy, Pause};
use super::timer::{PaymentCheckResult, REOPENED, Schedule, State, Timer, UNREADABLE_ROW, compute_backoff};
use super::{DAY, Time};

const LOCKED_RETRY_DELAY: Duration = Duration::from_millis(200);
const HOLD_RETRY_DELAY: Duration = Duration::from_secs(2);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);
const MAX_PARKED_RECHECK_DELAY: Duration = Duration::from_mins(5);
/// A corrected row or setting takes effect within this time.
const IMPLAUSIBLE_RECHECK_DELAY: Duration = Duration::from_mins(1);
/// The timer of a settled order is deleted if its deadline is no further away than this.
const SETTLED_TOLERANCE: Duration = Duration::from_secs(1);

/// The reason stored for an order whose row deadline is implausible. The gauge counts timers by this exact text.
pub const IMPLAUSIBLE: &str = "the deadline in its row is implausible. Check database.time_zone and orders.deadline";

/// What an evaluation found in the shop's table.
#[derive(Debug, Clone, Copy)]
pub enum RowState<'a> {
    Order(Order),
    Missing,
    /// The row cannot be read, or several rows have the id.
    Unreadable(&'a str),
}

/// Why an attempt to release an order failed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ReleaseFailure {
    /// Another transaction holds the order's row.
    OrderLocked,
    /// A stock row stayed locked.
    Contended,
    /// The account lacks a privilege. That may affect every order, so it parks none.
    Forbidden(String),
    Failed(String),
}

#[derive(Debug, Clone, Copy)]
pub struct ExpiryPolicy {
    pub deadlines: DeadlineRules,
    pub outage: OutagePolicy,
    pub grace: Duration,
    pub park_after: Duration,
    pub has_payment_check: bool,
    /// Whether a release deletes the order's row.
    pub deletes_orders: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, strum::IntoStaticStr)]
pub enum Decision {
    /// Unpaid, and due since this time.
    #[strum(serialize = "release")]
    Release(Time),
    /// Nothing to release. The timer stays while a message's window runs, since the order may be about to be reopened.
    #[strum(serialize = "settled")]
    Settled(Option<Timer>),
    #[strum(serialize = "wait")]
    Wait(Timer),
    #[strum(serialize = "park")]
    Park(Timer),
}

impl Decision {
    pub fn is_release(&self) -> bool {
        matches!(self, Self::Release(_))
    }

    /// The timer that is stored after this decision.
    pub fn get_timer(&self) -> Option<&Timer> {
        match self {
            Self::Release(_) => None,
            Self::Settled(timer) => timer.as_ref(),
            Self::Wait(timer) | Self::Park(timer) => Some(timer),
        }
    }

    /// The `verdict` label of a metric.
    pub fn as_str(&self) -> &'static str {
        self.into()
    }
}

impl ExpiryPolicy {
    /// Returns the effective deadline, with `release.grace` added.
    pub fn resolve_deadline(
        &self,
        order: Order,
        timer: &Timer,
        previous: Option<PreviousRelease>,
        now: Time,
    ) -> Resolution {
        // After a deletion the row is another order, and a message that arrives later counts as its own.
        let previous = previous.map(|previous| PreviousRelease {
            was_unannounced: previous.was_unannounced && !self.deletes_orders,
            ..previous
        });
        let resolution = self.deadlines.resolve_deadline(order, &timer.facts, previous, now);
        let add_grace =
            |Deadline { earliest, latest }| Deadline { earliest: earliest + self.grace, latest: latest + self.grace };
        Resolution { deadline: resolution.deadline.map(add_grace), ..resolution }
    }

    pub fn evaluate_order(
        &self,
        row: RowState<'_>,
        timer: &Timer,
        previous: Option<PreviousRelease>,
        clock: Clock,
    ) -> Decision {
        if let (RowState::Missing, Some(previous), true) = (row, previous, self.deletes_orders) {
            return self.evaluate_deleted_order(timer, previous, clock);
        }
        let (now, mut timer) = (clock.now, timer.clone());
        let order = if let RowState::Order(order) = row { Some(order) } else { None };
        let is_missing = matches!(row, RowState::Missing);
        if order.is_some_and(|order| !order.unpaid) {
            return decide_settled(&timer, order.and_then(|order| order.created), now);
        }
        if is_missing {
            timer.facts.missing_at = timer.facts.missing_at.max(Some(now));
        } else if order.is_some() && timer.facts.missing_at > timer.facts.found_at {
            timer.facts.found_at = Some(now);
        }
        let resolution =
            self.resolve_deadline(order.unwrap_or_default(), &timer, previous.filter(|_| order.is_some()), now);
        let is_timer_due = timer.is_stored() && timer.schedule.next_run_at <= now;

        let schedule = &timer.schedule;
        // After retention has deleted the release's log entry, only a row deadline later than the parking is certainly
        // new.
        let has_new_deadline = order.is_some_and(|order| {
            if previous.is_some() { !resolution.is_consumed } else { order.deadline > schedule.since }
        });
        match schedule.state {
            State::Dropped if is_missing => return Decision::Settled(None),
            // The row is readable again. A timer without facts is deleted, so that the sweep finds the order and
            // applies its own rules.
            _ if schedule.is_parked_for(UNREADABLE_ROW) && !matches!(row, RowState::Unreadable(_)) => {
                if timer.facts == Default::default() {
                    return Decision::Settled(None);
                }
            }
            _ if schedule.is_parked_for(REOPENED) && has_new_deadline => {}
            State::Parked | State::Dropped => return keep_parked(timer, now),
            State::Orphaned if is_missing => return keep_parked(timer, now),
            State::Missing if is_missing && !is_timer_due => return Decision::Wait(timer),
            State::Failing if !is_timer_due => return Decision::Wait(timer),
            _ => {}
        }

        let wait = |state, until, since, reason| {
            Decision::Wait(timer.with_schedule(Schedule::new(state, until, since, reason)))
        };
        let deadline = match resolution.deadline {
            _ if resolution.is_consumed => {
                return Decision::Park(timer.with_schedule(Schedule::new(
                    State::Parked,
                    now + HOLD_RETRY_DELAY,
                    Some(now),
                    Some(REOPENED),
                )));
            }
            deadline if resolution.is_implausible && deadline.is_none_or(|deadline| now < deadline.latest) => {
                let recheck_at = now + IMPLAUSIBLE_RECHECK_DELAY;
                let until = deadline.map_or(recheck_at, |deadline| deadline.latest.min(recheck_at));
                return wait(State::Deferred, until, None, Some(IMPLAUSIBLE));
            }
            Some(deadline) => deadline,
            None if !is_timer_due && timer.is_stored() => return Decision::Wait(timer),
            None if !is_timer_due => return wait(State::Waiting, now + DAY, None, None),
            None if order.is_some() => return wait(State::Unannounced, now + DAY, None, Some("it has no deadline")),
            None => Deadline::at(timer.schedule.since.unwrap_or(now)),
        };
        if now < deadline.latest {
            return wait(State::Waiting, deadline.latest, None, None);
        }
        if clock.is_paused() {
            return wait(State::Deferred, deadline.latest, Some(deadline.latest), Some("releasing is paused"));
        }
        match self.get_postponement(deadline, &timer, clock) {
            Some((until, reason)) if now < until => wait(State::Deferred, until, Some(until), Some(reason)),
            Some((until, _)) => self.evaluate_due_order(row, &timer, deadline.latest.max(until), now),
            None => self.evaluate_due_order(row, &timer, deadline.latest, now),
        }
    }

    /// A message that is newer than the release is a duplicate, or precedes the commit of an order that reuses the id.
    /// Its timer waits as for any missing order, and is deleted instead of parked.
    fn evaluate_deleted_order(&self, timer: &Timer, previous: PreviousRelease, clock: Clock) -> Decision {
        let has_new_message = timer.facts.announced_at > Some(previous.released_at);
        match self.evaluate_order(RowState::Missing, timer, None, clock) {
            Decision::Wait(timer) if has_new_message && timer.schedule.state != State::Orphaned => {
                Decision::Wait(timer)
            }
            _ => Decision::Settled(None),
        }
    }

    /// The end of the longest extension or grace that applies to an order with this deadline, and its reason.
    fn get_postponement(&self, deadline: Deadline, timer: &Timer, clock: Clock) -> Option<(Time, &'static str)> {
        let get_end = |grace: Option<Grace>| Some(grace.filter(|grace| deadline.earliest <= grace.due_before)?.ends_at);
        let postponements = [
            (timer.facts.not_before, "its time was extended"),
            (get_end(clock.pause.and_then(Pause::get_grace)), "it is in the grace period after a pause"),
            (
                get_end(clock.record_heartbeat(self.outage).grace),
                "it is in the grace period after an outage or an earlier pause",
            ),
        ];
        postponements.into_iter().filter_map(|(until, reason)| Some((until?, reason))).max()
    }

    fn evaluate_due_order(&self, row: RowState<'_>, timer: &Timer, due: Time, now: Time) -> Decision {
        let wait = |state, until, reason| {
            Decision::Wait(timer.with_schedule(Schedule::new(state, until, Some(due), Some(reason))))
        };
        match (row, timer.answer) {
            (RowState::Missing, _) => {
                self.retry_or_park(timer, State::Missing, "the order is missing: no row has this id", due, now)
            }
            (RowState::Unreadable(reason), _) => self.retry_or_park(timer, State::Failing, reason, due, now),
            (RowState::Order(Order { hold: true, .. }), _) => {
                wait(State::Deferred, now + HOLD_RETRY_DELAY, "it is on hold")
            }
            (_, Some((PaymentCheckResult::Paid, _))) => {
                let reason = "the payment check says that it is paid, but its row says unpaid";
                self.retry_or_park(timer, State::Failing, reason, due, now)
            }
            // A payment check result is valid only if it was requested at or after `due`.
            (_, Some((PaymentCheckResult::Release, requested_at))) if due <= requested_at => Decision::Release(due),
            _ if !self.has_payment_check => Decision::Release(due),
            _ if timer.schedule.state == State::CheckingPayment => Decision::Wait(timer.clone()),
            _ => wait(State::CheckingPayment, now, "the payment check has not answered"),
        }
    }

    /// The decision for a due order whose release failed. Only `ReleaseFailure::Failed` counts as an attempt.
    pub fn evaluate_failure(&self, failure: &ReleaseFailure, timer: &Timer, due: Time, now: Time) -> Decision {
        let (state, delay, reason) = match failure {
            // A contended order is locked whenever another worker attempts it, and stays in its lane.
            ReleaseFailure::OrderLocked if timer.schedule.state != State::Contended => {
                (State::Deferred, LOCKED_RETRY_DELAY, "another transaction holds its row")
            }
            ReleaseFailure::OrderLocked | ReleaseFailure::Contended => {
                (State::Contended, LOCKED_RETRY_DELAY, "another transaction holds a row that it needs")
            }
            ReleaseFailure::Forbidden(reason) => (State::Failing, MAX_RETRY_DELAY, reason.as_str()),
            ReleaseFailure::Failed(reason) => return self.retry_or_park(timer, State::Failing, reason, due, now),
        };
        Decision::Wait(timer.with_schedule(Schedule::new(state, now + delay, Some(due), Some(reason))))
    }

    /// Attempts are counted rather than timed, so that an outage consumes none of `release.park_after`.
    fn retry_or_park(&self, timer: &Timer, state: State, reason: &str, due: Time, now: Time) -> Decision {
        let attempt_count = if timer.schedule.state == state { timer.schedule.attempt_count } else { 0 };
        let total_delay: Duration = (0..attempt_count).map(|attempt| compute_backoff(attempt, MAX_RETRY_DELAY)).sum();
        let next_run_at = now + compute_backoff(attempt_count, MAX_RETRY_DELAY);
        let reschedule = |state, since| {
            let schedule = Schedule::new(state, next_run_at, Some(since), Some(reason));
            timer.with_schedule(Schedule { attempt_count: attempt_count + 1, ..schedule })
        };
        match state {
            _ if total_delay < self.park_after => Decision::Wait(reschedule(state, due)),
            // The shop deletes the orders that it cancels, so a missing row is not a fault.
            State::Missing if self.deletes_orders => Decision::Settled(None),
            State::Missing => Decision::Park(reschedule(State::Orphaned, now)),
            _ => Decision::Park(reschedule(State::Parked, now)),
        }
    }
}

fn decide_settled(timer: &Timer, created: Option<Time>, now: Time) -> Decision {
    let deadline = timer.facts.announced_at.and(timer.facts.get_message_deadline(created, false, now));
    let running = deadline.filter(|deadline| deadline.latest > now + SETTLED_TOLERANCE);
    Decision::Settled(running.map(|deadline| timer.with_schedule(Schedule::wait_until(deadline.latest))))
}

/// A parked order is read at growing intervals, in case the shop has settled it or its row has appeared.
fn keep_parked(mut timer: Timer, now: Time) -> Decision {
    let schedule = &mut timer.schedule;
    if schedule.next_run_at <= now {
        schedule.next_run_at = now + compute_backoff(schedule.attempt_count, MAX_PARKED_RECHECK_DELAY);
        schedule.attempt_count += 1;
    }
    Decision::Wait(timer)
}

#[cfg(test)]
mod tests;
