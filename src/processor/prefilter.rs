//! The first half of a batch: a read without locks, and every decision that needs none.

use std::time::Duration;

use super::{EvaluatedOrder, OrderProcessor, OrderRequests};
use crate::db::Conn;
use crate::domain::get_duration_between;
use crate::domain::policy::Decision;
use crate::domain::timer::State;
use crate::domain::trigger::Trigger;
use crate::mapping::orders::{self, OrderLookup};
use crate::storage::clock::ClockReading;
use crate::storage::{log, timers};
use crate::{Fault, Result};

/// A stored deadline counts from the receipt of the watch copy, so a dead letter can precede it by that copy's
/// latency. Its batch waits up to this long for the deadline, which is cheaper than leaving the order to its timer.
const MAX_DEAD_LETTER_WAIT: Duration = Duration::from_millis(50);

impl OrderProcessor {
    /// Returns the orders that are due, and the others, whose decisions it has stored.
    pub(super) async fn prefilter_orders<'a>(
        &self,
        orders: &[OrderRequests<'a>],
    ) -> Result<(Vec<EvaluatedOrder<'a>>, Vec<EvaluatedOrder<'a>>)> {
        let evaluated = self.read_and_evaluate(orders).await?;
        let (candidates, mut others): (Vec<_>, Vec<_>) =
            evaluated.into_iter().partition(|order| get_release_delay(order).is_some());
        let delay = candidates.iter().filter_map(get_release_delay).max().unwrap_or_default();
        let all_due_at = tokio::time::Instant::now() + delay;
        self.store_decisions(&mut others).await?;
        if !delay.is_zero() {
            tokio::time::sleep_until(all_due_at).await;
        }
        Ok((candidates, others))
    }

    /// A row that cannot be read is isolated by bisection.
    pub(super) async fn read_and_evaluate<'a>(&self, orders: &[OrderRequests<'a>]) -> Result<Vec<EvaluatedOrder<'a>>> {
        let mut evaluated = Vec::with_capacity(orders.len());
        let mut parts = vec![(orders, None)];
        while let Some((part, lookup_override)) = parts.pop().filter(|(part, _)| !part.is_empty()) {
            match self.store.db.read(async |conn| self.read_part(conn, part, lookup_override.clone()).await).await {
                Ok(part) => evaluated.extend(part),
                Err(error) if error.fault() != Fault::Rows || lookup_override.is_some() => return Err(error),
                Err(error) if part.len() == 1 => parts.push((part, Some(OrderLookup::Unreadable(error.to_string())))),
                Err(_) => parts.extend(part.chunks(part.len().div_ceil(2)).rev().map(|half| (half, None))),
            }
        }
        Ok(evaluated)
    }

    async fn read_part<'a>(
        &self,
        conn: &mut Conn<'_>,
        orders: &[OrderRequests<'a>],
        lookup_override: Option<OrderLookup>,
    ) -> Result<Vec<EvaluatedOrder<'a>>> {
        let ids: Vec<_> = orders.iter().map(|requests| &requests[0].id).collect();
        let reading = ClockReading::read(conn).await?;
        // The log is read first, or a concurrent release would look like an order that is unpaid again.
        let mut histories = log::find_histories(conn, &ids).await?;
        let lookups = match lookup_override {
            Some(lookup_override) => vec![lookup_override],
            None => orders::find_orders(conn, &self.store.mapping, &ids).await?,
        };
        let stored = timers::read(conn, &ids, None).await?;
        // A replay writes the timer and the log, so a release counts only if it still does after the timer was read.
        let is_unpaid = |lookup: &OrderLookup| lookup.as_row().is_some_and(|row| row.order.unpaid);
        if histories
            .iter()
            .zip(&lookups)
            .any(|(history, lookup)| history.previous_release.is_some() && is_unpaid(lookup))
        {
            for (history, current) in histories.iter_mut().zip(log::find_histories(conn, &ids).await?) {
                history.previous_release = current.previous_release.and(history.previous_release);
            }
        }
        let inputs = orders.iter().zip(lookups).zip(stored).zip(histories);
        let evaluate = |(((requests, lookup), stored), previous): (((&OrderRequests<'a>, _), _), _)| {
            EvaluatedOrder::evaluate(&self.policy, requests, lookup, stored, previous, reading)
        };
        Ok(inputs.map(evaluate).collect())
    }
}

/// How long until the order can be released by this batch. `None` if it cannot.
fn get_release_delay(order: &EvaluatedOrder<'_>) -> Option<Duration> {
    match &order.decision {
        Decision::Release(_) => Some(Duration::ZERO),
        Decision::Wait(timer)
            if order.get_trigger() == Trigger::DeadLetter && timer.schedule.state == State::Waiting =>
        {
            let delay = get_duration_between(order.reading.clock.now, timer.schedule.next_run_at);
            (order.lookup.as_row().is_some() && delay <= MAX_DEAD_LETTER_WAIT).then_some(delay)
        }
        _ => None,
    }
}
