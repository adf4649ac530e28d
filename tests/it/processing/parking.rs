//! An order that keeps failing is parked for an operator, and does not block other orders.

use crate::harness::*;

on_every_engine!(
    order_that_keeps_failing_is_parked_alone_and_can_be_replayed,
    parked_entries_are_dropped_one_by_one_or_all_at_once,
);

async fn order_that_keeps_failing_is_parked_alone_and_can_be_replayed(engine: Engine) {
    let context = TestContext::new(engine).await;
    let raise_error = engine.select_by_dialect(
        "RAISE EXCEPTION 'under review'",
        "SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'under review'",
        "SELECT RAISE(ABORT, 'under review')",
    );
    let condition = "NEW.id = 'O3' AND NEW.status = 'cancelled'";
    let trigger = engine.create_trigger_sql("review", "orders", condition, raise_error);
    context.db.execute(&trigger).await;
    let ids = context.db.insert_orders(100, &[("A", 2)]).await;

    // This worker has the default `park_after` of five minutes, so the other orders are released while O3 is retried.
    let first_worker = context.start_worker().await;
    let messages = ids.iter().map(|id| Message::created(id).with_ttl(100));
    context.broker().publish_all(messages).await;
    context.db.wait_for_cancellations(99).await;
    assert_eq!(context.db.get_stock("A").await, (208, 2));
    first_worker.stop().await;

    let worker = context.program.with_config("release.park_after = '1s'").start_worker().await;
    let parked = context.wait_for_parked(1).await;
    assert_eq!(parked[0]["id"], "O3");
    assert_eq!(parked[0]["kind"], "order");
    let reason = parked[0]["reason"].as_str().unwrap();
    assert!(reason.contains("under review"), "{reason}");

    // Postpones the timer as if it had been parked for a long time. Two more sweeps must skip the overdue order.
    let next_evaluation_at = (context.db.now_ms().await + HOUR) * 1000;
    let assignments = format!("next_look_at = {next_evaluation_at}, version = version + 1");
    context.db.execute(&format!("UPDATE order_release_timers SET {assignments} WHERE order_id = 'O3'")).await;
    context.db.set_deadline("O3", -SECOND).await;
    for id in ["swept", "swept-later"] {
        context.db.insert_order(id, &[]).await;
        context.db.set_deadline(id, -SECOND).await;
        context.db.wait_for_cancellation(id).await;
    }
    let planned = "SELECT next_look_at FROM order_release_timers WHERE order_id = 'O3'";
    assert_eq!(context.db.query_number(planned).await, next_evaluation_at);
    assert_eq!(context.get_log_details("O3", "parked").await.len(), 1);
    let gauge = async || worker.get_metric("parked", &[]).await;
    wait_until_equal("the parked gauge", gauge, 1.0).await;

    let drop_trigger = format!("DROP TRIGGER review {}", engine.select_by_dialect("ON orders", "", ""));
    context.db.execute(&drop_trigger).await;
    context.program.run("parked replay O3").await;
    context.db.wait_for_cancellation("O3").await;
    assert_eq!(context.db.get_stock("A").await, (210, 0));
    assert!(context.wait_for_parked(0).await.is_empty());
}

async fn parked_entries_are_dropped_one_by_one_or_all_at_once(engine: Engine) {
    let context = TestContext::new(engine).await.with_config("release.park_after = '1s'");
    let _worker = context.start_worker().await;
    let bodies = ["unknown-1", "unknown-2", "{\"cut\":", "{\"off\":"];
    let messages = bodies.map(|body| Message::with_body(body).with_ttl(0));
    context.broker().publish_all(messages).await;
    let parked = context.wait_for_parked(4).await;
    assert_eq!(context.program.run_json("status").await["parked"], 4);
    let unreadable = parked.iter().find(|entry| entry["kind"] == "unreadable");
    let unreadable = unreadable.unwrap()["id"].as_str().unwrap();

    let drop_two = format!("parked drop unknown-1 {unreadable}");
    context.program.run(&drop_two).await;

    let remaining = context.wait_for_parked(0).await;
    assert_eq!(remaining.len(), 2);
    let dropped = |id: &serde_json::Value| id == "unknown-1" || id == unreadable;
    assert!(!remaining.iter().any(|entry| dropped(&entry["id"])), "{remaining:?}");
    for subcommand in ["drop", "replay"] {
        let again = context.program.try_run(&format!("parked {subcommand} unknown-1")).await;
        assert_eq!(again.code, Some(1), "{again:?}");
        let without_ids = context.program.try_run(&format!("parked {subcommand}")).await;
        assert_eq!(without_ids.code, Some(2), "{without_ids:?}");
    }

    context.program.run("parked drop --all").await;
    assert!(context.wait_for_parked(0).await.is_empty());
}
