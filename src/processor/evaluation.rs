//! An order within a batch, evaluated on one reading of its row, its timer, its log and the clock.

use super::{EvaluationRequest, EvaluationResult};
use crate::domain::order::{OrderHistory, PreviousRelease};
use crate::domain::policy::{Decision, ExpiryPolicy};
use crate::domain::timer::Timer;
use crate::domain::trigger::Trigger;
use crate::domain::{OrderId, Time};
use crate::mapping::orders::OrderLookup;
use crate::storage::clock::ClockReading;

/// A batch's requests for one order. There is at least one.
pub type OrderRequests<'a> = &'a [&'a EvaluationRequest];

#[derive(Debug)]
pub struct EvaluatedOrder<'a> {
    pub requests: OrderRequests<'a>,
    pub lookup: OrderLookup,
    pub previous_release: Option<PreviousRelease>,
    /// The end of the longest extension in the log.
    pub extended_until: Option<Time>,
    /// The timer as it was read, and with the requests' facts merged into it.
    pub stored: Option<Timer>,
    pub timer: Timer,
    pub decision: Decision,
    pub reading: ClockReading,
    /// See [`EvaluationResult::is_stored`].
    pub is_stored: bool,
}

impl<'a> EvaluatedOrder<'a> {
    pub fn evaluate(
        policy: &ExpiryPolicy,
        requests: OrderRequests<'a>,
        lookup: OrderLookup,
        stored: Option<Timer>,
        OrderHistory { previous_release, extended_until }: OrderHistory,
        reading: ClockReading,
    ) -> Self {
        let mut timer = stored.clone().unwrap_or_else(|| Timer::new(reading.clock.now));
        timer.facts.not_before = timer.facts.not_before.max(extended_until);
        let created = lookup.as_row().and_then(|row| row.order.created);
        for request in requests {
            if let Some(signal) = request.signal {
                timer.facts = timer.facts.merge(signal.to_database_time(reading).to_facts(created));
            }
            timer.trace = timer.trace.or_else(|| request.trace.clone());
        }
        let decision = match requests[0].trigger {
            // Another transaction has deleted the timer since it was found.
            Trigger::Timer | Trigger::PaymentCheck if stored.is_none() => Decision::Settled(None),
            _ => policy.evaluate_order(lookup.to_row_state(), &timer, previous_release, reading.clock),
        };
        Self { requests, lookup, previous_release, extended_until, stored, timer, decision, reading, is_stored: true }
    }

    pub fn get_id(&self) -> &'a OrderId {
        &self.requests[0].id
    }

    pub fn get_trigger(&self) -> Trigger {
        self.requests[0].trigger
    }

    pub fn is_due(&self) -> bool {
        self.decision.is_release()
    }

    pub fn into_result(self) -> EvaluationResult {
        EvaluationResult {
            id: self.get_id().clone(),
            lookup: self.lookup,
            decision: self.decision,
            is_stored: self.is_stored,
        }
    }
}
