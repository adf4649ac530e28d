//! Workload tasks that reopen orders and reuse their ids, before or after their first deadline.

use fastrand::Rng;

use super::{OrderSpec, TICK_INTERVAL, Workload, sql};
use crate::faults::amqp::Client;
use crate::faults::history::{Order, StoredDeadline, format_order_id};
use crate::harness::Message;

/// One task runs both steps, so that the first message is confirmed before the order is reopened.
pub enum ReopeningStep {
    Publish(OrderSpec),
    Reopen(Reopening),
}

pub struct Reopening {
    /// The successor, which has the same id and window.
    pub spec: OrderSpec,
    pub previous_lines: Vec<(usize, i64)>,
    /// Whether the row is deleted and inserted with other lines, rather than updated.
    pub reuses_id: bool,
}

impl Workload<'_> {
    pub(super) async fn reopen_orders(&self) {
        let (mut client, mut sql_client) = (Client::new(self.cluster), sql::SqlClient::new(&self.shop_url));
        while let Some(batch) = self.wait_for_batch(&self.reopenings).await {
            let (mut specs, mut reopenings) = (Vec::new(), Vec::new());
            for step in batch {
                match step {
                    ReopeningStep::Publish(spec) => specs.push(spec),
                    ReopeningStep::Reopen(reopening) => reopenings.push(reopening),
                }
            }
            sql_client.reopen_batch(self.cluster.plan.engine, &reopenings).await;
            reopenings.iter().for_each(|reopening| self.record_successor(&reopening.spec));

            let published_specs = || specs.iter().chain(reopenings.iter().map(|reopening| &reopening.spec));
            let messages: Vec<_> = published_specs()
                .map(|spec| Message::created(&format_order_id(spec.order)).with_ttl(spec.window))
                .collect();
            let sent_at = self.cluster.now();
            client.publish(&messages).await;
            published_specs().for_each(|spec| self.record_message(spec.order, sent_at, spec.window));

            specs.into_iter().for_each(|spec| self.schedule_reopening(spec));
            for Reopening { spec, .. } in reopenings {
                if !spec.deadline_in_row {
                    self.timer_checks.add(sent_at, (spec.order, sent_at, sent_at + spec.window));
                }
                if spec.seed.is_multiple_of(4) {
                    self.settlements.add(sent_at + spec.window - TICK_INTERVAL, (spec.order, "paid"));
                }
            }
        }
    }

    fn schedule_reopening(&self, mut spec: OrderSpec) {
        let mut rng = Rng::with_seed(spec.seed);
        let (previous_lines, reuses_id) = (spec.lines.clone(), rng.bool());
        if reuses_id {
            spec.lines = OrderSpec::new(spec.order, &mut rng).lines;
        }
        let reopen_at = self.cluster.now() + rng.i64(0..2 * spec.window);
        self.reopenings.add(reopen_at, ReopeningStep::Reopen(Reopening { spec, previous_lines, reuses_id }));
    }

    fn record_successor(&self, spec: &OrderSpec) {
        let order = &mut self.cluster.history.borrow_mut().orders[spec.order];
        // Until a worker has stored the new message, the predecessor's deadline is the only one that it knows.
        let (lines, earliest_due) = (spec.lines.clone(), order.earliest_due);
        let successor = Order { lines, deadline_in_row: spec.deadline_in_row, earliest_due, ..Order::default() };
        order.predecessor = Some(Box::new(std::mem::replace(order, successor)));
    }

    /// Records when a successor's message is first seen stored. It reads the time of receipt, not the worker's deadline.
    pub(super) async fn check_timers(&self) {
        let mut sql_client = sql::SqlClient::new(&self.shop_url);
        while let Some(batch) = self.wait_for_batch(&self.timer_checks).await {
            let announced_at = sql_client.read_message_receipt_times(batch.iter().map(|(order, ..)| *order)).await;
            let seen_at = self.cluster.now();
            for (order, sent_at, due) in batch {
                if announced_at.get(&order).is_some_and(|time| *time >= sent_at) {
                    self.cluster.history.borrow_mut().orders[order].stored_deadline =
                        Some(StoredDeadline { seen_at, due });
                } else if seen_at < due {
                    self.timer_checks.add(seen_at, (order, sent_at, due));
                }
            }
        }
    }
}
