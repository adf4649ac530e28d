//! Helpers for the shops that declare their own queues.

use serde_json::Value;

use super::ZONE;
use crate::harness::*;

#[derive(Clone, Copy)]
pub enum StartsFirst {
    Shop,
    Worker,
}

/// Starts the shop's declarations and the worker in the given order. The second fails if their queue arguments differ.
pub async fn start_shop_and_worker(
    context: &TestContext,
    first: StartsFirst,
    declare_topology: impl AsyncFn(&Broker),
) -> Worker {
    context.program.try_run("run").await.assert_failed(2, "database.time_zone");
    if let StartsFirst::Shop = first {
        declare_topology(context.broker()).await;
    }
    let program = context.program.with_config(ZONE);
    let worker = program.start_worker().await;
    declare_topology(context.broker()).await;
    let report = program.run("doctor").await.stdout;
    assert!(!report.contains("one transaction per order"), "{report}");
    assert!(!report.contains("cannot"), "{report}");
    worker
}

/// Declares and binds a queue as Spring does: durable, with no `x-queue-type`.
pub async fn declare_bound_queue(broker: &Broker, queue: &str, arguments: Value, exchange: &str, key: &str) {
    broker.declare_queue(queue, arguments).await;
    broker.bind(queue, exchange, key).await;
}
