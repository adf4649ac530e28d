//! One run: the workload with concurrent faults, a recovery phase, a full outage, and the audit.

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::sync::Mutex;

use super::auditor::Audit;
use super::history::{format_order_id, parse_order_index};
use super::plan::Plan;
use super::redis::RedisSnapshot;
use super::snapshot::DatabaseSnapshot;
use super::test_cluster::{TestCluster, WorkerSlot, sleep_ms};
use super::workload::Workload;
use super::{amqp, inject, webhook};
use crate::harness::SECOND;

const OUTBOX_TABLES: [&str; 3] = ["order_release_outbox", "order_release_outbox_redis", "order_release_outbox_webhook"];

/// Repeats the cause of a failure after the workers' logs, so that it ends the output.
pub async fn run(plan: Plan) {
    // A run places orders at a fixed rate, and a small machine cannot keep up with several.
    static RUN_LOCK: Mutex<()> = Mutex::const_new(());
    let _guard = RUN_LOCK.lock().await;
    if let Err(panic) = AssertUnwindSafe(run_and_audit(plan)).catch_unwind().await {
        let cause = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref().copied());
        panic!("the fault run failed: {}", cause.unwrap_or("see above"));
    }
}

async fn run_and_audit(plan: Plan) {
    println!("{plan:?}");
    let cluster = TestCluster::new(plan).await;
    let mut slots = cluster.start_workers().await;
    amqp::declare_event_queue(&cluster).await;
    let audit = tokio::select! {
        audit = async {
            run_workload(&cluster, &mut slots).await;
            run_final_audit(&cluster, &slots).await
        } => audit,
        never = amqp::consume_events(&cluster) => never,
        never = webhook::poll_events(&cluster) => never,
    };
    println!("orders: {}\n{audit}", cluster.history.borrow().orders.len());
    if let Some((_, order)) = audit.get_max_lateness() {
        println!("latest: {}", describe_order(&cluster, order).await);
    }
    if audit.violations.contains_key("a release has its event") {
        println!(
            "unsent: {}. {}",
            cluster.db.count_rows("order_release_outbox").await,
            amqp::describe_event_queue(&cluster).await
        );
    }
    assert!(audit.violations.is_empty(), "the audit found violations of {:?}", audit.violations.keys());
    assert!(audit.has_every_outcome(), "the workload did not produce every order outcome");
}

async fn run_workload(cluster: &TestCluster, slots: &mut [WorkerSlot]) {
    let (workload, lanes) = (Workload::new(cluster).await, cluster.plan.build_lanes());
    cluster.history.borrow_mut().started_at = cluster.now();
    let faults = async {
        let targets = slots.iter_mut().map(Some).chain(std::iter::repeat_with(|| None));
        join_all(targets.zip(&lanes).map(|(slot, lane)| inject::inject_faults(cluster, slot, lane))).await;
        wait_for_recovery(cluster).await;
        while cluster.history.borrow().orders.len() < cluster.plan.orders {
            sleep_ms(100).await;
        }
        inject::inject_full_outage(cluster, slots).await;
        cluster.history.borrow_mut().outage_ended_at = cluster.now();
        workload.is_stopping.set(true);
    };
    tokio::join!(workload.run(), faults);
    println!("faults: {}", 1 + lanes.iter().map(Vec::len).sum::<usize>());
}

/// Waits for the workers to catch up under load. It precedes the full outage, whose restart would hide a stuck worker.
async fn wait_for_recovery(cluster: &TestCluster) {
    let (started_at, placed) = (cluster.now(), cluster.history.borrow().orders.len());
    cluster.history.borrow_mut().recovery_started_at = started_at;
    let deadline = started_at + cluster.plan.recovery + 10 * SECOND;
    while let [order, ..] = find_overdue_orders(cluster, placed).await[..] {
        // Failing here shows the logs of the workers that are at fault.
        assert!(cluster.now() < deadline, "the workers did not catch up. {}", describe_order(cluster, order).await);
        sleep_ms(SECOND).await;
    }
    let released = cluster.now();
    while let Some(table) = find_undelivered_outbox(cluster, released).await {
        assert!(cluster.now() < deadline, "the workers did not deliver the recovery phase's rows of {table}");
        sleep_ms(200).await;
    }
    println!("every destination had confirmed the recovery phase's entries after {} ms", cluster.now() - started_at);
}

/// Waits for the workers to catch up, stops them, and returns the audit of the final state.
async fn run_final_audit(cluster: &TestCluster, slots: &[WorkerSlot]) -> Audit {
    let deadline = cluster.now() + cluster.plan.recovery + 10 * SECOND;
    // These queries are much cheaper than an audit, which would delay the event consumer on the same thread.
    let has_pending_work = async || {
        !find_overdue_orders(cluster, usize::MAX).await.is_empty()
            || find_undelivered_outbox(cluster, deadline).await.is_some()
    };
    while cluster.now() < deadline && (has_pending_work().await || !run_audit(cluster).await.violations.is_empty()) {
        sleep_ms(SECOND).await;
    }
    for slot in slots {
        slot.worker.wait_until_ready().await;
        slot.worker.stop().await;
    }
    // The last events may still be in flight.
    sleep_ms(SECOND).await;
    run_audit(cluster).await
}

/// Returns the orders with an index below `order_count` that are pending although their deadline is known.
async fn find_overdue_orders(cluster: &TestCluster, order_count: usize) -> Vec<usize> {
    let pending = cluster.db.query_lines("SELECT id FROM orders WHERE status = 'pending'").await;
    let history = cluster.history.borrow();
    let pending_orders = pending.iter().map(|id| parse_order_index(id).unwrap()).filter(|order| *order < order_count);
    pending_orders.filter(|order| history.has_stored_deadline(&history.orders[*order])).collect()
}

/// Returns an outbox table that still has a row written at or before `released_by`.
async fn find_undelivered_outbox(cluster: &TestCluster, released_by: i64) -> Option<&'static str> {
    for table in OUTBOX_TABLES {
        if cluster.db.count_rows(&format!("{table} WHERE at <= {released_by}000")).await > 0 {
            return Some(table);
        }
    }
    None
}

/// Describes an order's deadline sources, timer and log. Times are seconds since the run started.
async fn describe_order(cluster: &TestCluster, order: usize) -> String {
    let name = format_order_id(order);
    let timer = cluster.db.query_lines(&format!("SELECT * FROM order_release_timers WHERE order_id = '{name}'")).await;
    let status = cluster.db.get_status(&name).await;
    let log =
        cluster.db.query_rows(&format!("SELECT at, detail FROM order_release_log WHERE order_id = '{name}'")).await;
    let seconds = |time: i64| (time - cluster.history.borrow().started_at) / SECOND;
    let log: Vec<_> = log.iter().map(|row| (seconds(row[0].parse::<i64>().unwrap() / 1000), &row[1])).collect();
    let order = &cluster.history.borrow().orders[order];
    let (sent, in_row) = (order.first_sent.map(seconds), order.deadline_in_row);
    format!(
        "{name}, {status}, first message at {sent:?}, deadline in its row: {in_row}, timer: {timer:?}, log: {log:?}"
    )
}

async fn run_audit(cluster: &TestCluster) -> Audit {
    let orders = cluster.history.borrow().orders.len();
    let snapshot = DatabaseSnapshot::read(&cluster.db, orders).await;
    let redis = RedisSnapshot::read(&cluster.redis).await;
    webhook::record_events(cluster);
    Audit::run(&cluster.history.borrow(), &snapshot, &redis, cluster.plan.recovery)
}
