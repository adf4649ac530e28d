//! `order list` shows the scheduled orders, soonest first.

use serde_json::Value;

use crate::harness::*;

on_every_engine!(timers_and_row_deadlines_are_listed_soonest_first);

fn list_ids(orders: &Value) -> Vec<&str> {
    orders.as_array().unwrap().iter().map(|order| order["order_id"].as_str().unwrap()).collect()
}

async fn timers_and_row_deadlines_are_listed_soonest_first(engine: Engine) {
    let context = TestContext::without_broker(engine).await;
    let (db, program) = (&context.db, &context.program);
    assert_eq!(program.run("order list").await.stdout, "No order is scheduled.\n");
    for id in ["row", "extended", "overdue", "timer", "paid", "parked", "failing", "endless"] {
        db.insert_order(id, &[]).await;
    }
    let row_deadline = db.set_deadline("row", 2 * HOUR).await;
    db.set_deadline("extended", 10 * MINUTE).await;
    db.set_deadline("overdue", -MINUTE).await;
    db.set_deadline("parked", -MINUTE).await;
    program.run("order extend extended --for 3h").await;
    db.execute("UPDATE orders SET status = 'paid' WHERE id = 'paid'").await;
    let (now, later) = (db.now_ms().await * 1000, (db.now_ms().await + HOUR) * 1000);
    db.execute(&format!(
        "INSERT INTO order_release_timers (order_id, state, lane, next_look_at, due_at, reason, tries, version) VALUES
         ('timer', 'waiting', 0, {later}, {later}, NULL, 0, 1), ('paid', 'waiting', 0, {later}, {later}, NULL, 0, 1),
         ('failing', 'failing', 3, {later}, {now}, 'a trigger failed', 0, 1), ('parked', 'parked', 4, {later}, NULL, NULL, 0, 1)"
    ))
    .await;

    let orders = program.run_json("order list").await;

    assert_eq!(list_ids(&orders), ["overdue", "failing", "timer", "row", "extended"]);
    assert_eq!((&orders[1]["state"], &orders[1]["reason"]), (&"failing".into(), &"a trigger failed".into()));
    let due_at = chrono::DateTime::parse_from_rfc3339(orders[3]["due_at"].as_str().unwrap()).unwrap();
    assert_eq!(due_at.timestamp_millis(), row_deadline);
    assert_eq!(list_ids(&program.run_json("order list --state parked").await), ["parked"]);
    assert_eq!(list_ids(&program.run_json("order list --state waiting --limit 2").await), ["overdue", "timer"]);
    let output = program.run("order list --limit 1").await;
    assert!(output.stdout.lines().nth(1).unwrap().starts_with("overdue  waiting  20"), "{output:?}");
    assert!(output.stderr.contains("Raise --limit"), "{output:?}");
    program.try_run("order list --state soon").await.assert_failed(2, "waiting");
}

#[tokio::test]
async fn list_continues_after_a_full_page() {
    let context = TestContext::without_broker(Engine::Postgres).await;
    context.db.insert_orders(1010, &[]).await;
    context.db.execute("UPDATE orders SET expires_at = now() + interval '1 hour'").await;

    assert_eq!(list_ids(&context.program.run_json("order list --limit 2000").await).len(), 1010);
}
