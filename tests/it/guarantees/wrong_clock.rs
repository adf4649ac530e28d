//! Deadlines use the database's clock, never the worker's.

use chrono::DateTime;

use crate::harness::*;

on_servers!(worker_whose_clock_is_five_minutes_off_is_neither_early_nor_late);

async fn worker_whose_clock_is_five_minutes_off_is_neither_early_nor_late(engine: Engine) {
    let assert_on_time_with_shift = async |shift: i64| {
        let context = TestContext::new(engine).await;
        let worker = context.program.with_clock_shifted(shift).start_worker().await;
        let timestamp = worker.find_log_entries("listening")[0]["timestamp"].clone();
        let worker_time = DateTime::parse_from_rfc3339(timestamp.as_str().unwrap()).unwrap();
        let error = worker_time.timestamp_millis() - context.db.now_ms().await;
        assert!((error - shift).abs() < MINUTE, "the clock is {error} ms off");

        context.create_order("not-due", 4 * MINUTE).await;
        let ttl_end = context.create_order("by-timer", 2 * SECOND).await;
        context.db.insert_order("by-sweep", &[("A", 2)]).await;
        let deadline = context.db.set_deadline("by-sweep", 2 * SECOND).await;

        context.db.assert_released_after("by-timer", ttl_end).await;
        context.db.assert_released_after("by-sweep", deadline).await;
        assert_eq!(context.db.get_status("not-due").await, "pending");
    };
    tokio::join!(assert_on_time_with_shift(5 * MINUTE), assert_on_time_with_shift(-5 * MINUTE));
}
