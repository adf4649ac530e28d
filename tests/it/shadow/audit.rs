//! `audit --shadow` and the console name each order, and no other report claims a release.

use serde_json::json;

use super::*;
use crate::harness::*;
use crate::http::console::client::{ConsoleClient, TOKEN_CONFIG};

/// Moves the order's decision a minute into the past, and waits until a worker has checked the order again.
async fn backdate_decision(context: &TestContext, id: &str) {
    let filter = format!("WHERE order_id = '{id}'");
    let sql = format!(
        "UPDATE order_release_log SET at = at - 60000000 {filter};
         UPDATE order_release_timers SET since = since - 60000000, next_look_at = 0, version = version + 1 {filter}"
    );
    context.db.execute_transaction(&sql).await;
    let checked = format!("order_release_timers {filter} AND next_look_at > 0");
    wait_until(&checked, async || context.db.count_rows(&checked).await == 1).await;
}

#[tokio::test]
async fn each_order_is_named_with_what_the_shop_did() {
    let context = TestContext::new(Engine::Postgres).await.with_config(TOKEN_CONFIG);
    let (db, program) = (&context.db, &context.program);
    db.execute("UPDATE inventory SET available = 100").await;
    assert!(program.run("audit --shadow").await.stdout.contains("nothing was compared"));
    let worker = start_shadow_worker(&context).await;
    for (id, status) in [("paid-in-time", "paid"), ("first", "cancelled")] {
        db.insert_order(id, &[]).await;
        set_status(&context, id, status).await;
        context.publish_order_created(id, 2 * SECOND).await;
    }
    insert_due_order(&context, "both").await;
    let decided_at = wait_for_decision(&context, "both").await;
    wait_for_next_check(&context, "both").await;
    set_status(&context, "both", "cancelled").await;
    let cancelled_at = db.wait_for_cancellation("both").await;
    wait_for_log_entry(&context, "both", "observed").await;
    wait_for_log_entry(&context, "first", "observed").await;
    let report = program.run_json("audit --shadow").await;
    let [min_lead, max_lead] =
        ["min_lead_seconds", "max_lead_seconds"].map(|name| report["orders"][0][name].as_f64().unwrap() * 1000.0);
    let lead = (cancelled_at - decided_at) as f64;
    assert!(500.0 <= min_lead && min_lead <= lead + 1.0 && lead - 1.0 <= max_lead, "{lead} ms: {report:#}");
    assert_eq!(report["orders"][0]["decision"]["restored"]["stock"], json!([{"sku": "A", "quantity": 2}]));

    for id in ["slow", "missed", "paid", "deleted"] {
        insert_due_order(&context, id).await;
        wait_for_decision(&context, id).await;
        match id {
            "paid" => set_status(&context, id, "paid").await,
            "deleted" => {
                db.execute(
                    "DELETE FROM order_items WHERE order_id = 'deleted'; DELETE FROM orders WHERE id = 'deleted'",
                )
                .await
            }
            _ => backdate_decision(&context, id).await,
        }
    }
    set_status(&context, "slow", "cancelled").await;
    let expected =
        ["paid paid", "missed missed", "slow missed", "both both_cancelled", "first shop_first", "deleted deleted"];
    assert_eq!(run_audit(&context, "").await, (Some(1), expected.map(String::from).into()));
    let (_, orders) = run_audit(&context, "--tolerance 1h").await;
    assert!(orders.contains(&"slow both_cancelled".into()) && orders.contains(&"missed pending".into()), "{orders:?}");
    assert_eq!(run_audit(&context, "--since 1ms").await, (Some(0), vec![]));

    let text = program.try_run("audit --shadow").await;
    assert_eq!(text.code, Some(1));
    assert!(text.stdout.contains("stay in shadow mode for one full window"), "{text:#?}");
    let page = ConsoleClient::log_in(&worker).await.get("/shadow").await;
    for (id, subject) in
        [("paid", "PROBLEM  paid afterwards"), ("missed", "PROBLEM  missed by the shop"), ("both", "both cancelled")]
    {
        assert!(text.stdout.contains(&format!("{subject}: order {id} ")), "{text:#?}");
        page.assert_contains(200, &format!("/order?id={id}\""));
    }
    assert_eq!(
        ["both_cancelled", "shop_first", "paid", "missed"].map(|id| page.get_element_text(id)),
        ["1", "1", "1", "2"]
    );
}

#[tokio::test]
async fn without_orders_paid_a_settled_order_counts_as_neither_cancelled_nor_paid() {
    let mapping = include_str!("../../../config/built-in.toml").replace("\npaid = ", "\n# paid = ");
    let context = TestContext::without_broker(Engine::Sqlite).await.with_config(&mapping);
    let context = context.with_config("database.time_zone = 'UTC'");
    let _worker = start_shadow_worker(&context).await;
    insert_due_order(&context, "A1").await;
    wait_for_decision(&context, "A1").await;
    set_status(&context, "A1", "paid").await;
    wait_for_log_entry(&context, "A1", "observed").await;
    assert_eq!(run_audit(&context, "").await, (Some(0), vec!["A1 unknown".into()]));
    assert!(context.program.run("audit --shadow").await.stdout.contains("set orders.paid"));

    let context = context.with_config("orders.paid = \"status = 'paid'\"");
    assert_eq!(run_audit(&context, "").await, (Some(1), vec!["A1 paid".into()]));
}

#[tokio::test]
async fn other_reports_claim_no_release_and_no_overdue_order() {
    let context = TestContext::without_broker(Engine::Sqlite).await.with_config(TOKEN_CONFIG);
    let (program, worker) = (&context.program, start_shadow_worker(&context).await);
    insert_due_order(&context, "A1").await;
    wait_for_decision(&context, "A1").await;
    backdate_decision(&context, "A1").await;

    for (name, expected) in [
        ("shadow", 1.0),
        ("shadowed", 1.0),
        ("overdue", 0.0),
        ("oldest_overdue_seconds", 0.0),
        ("lateness_seconds_count", 0.0),
    ] {
        assert_eq!(worker.get_metric(name, &[]).await, expected, "{name}");
    }
    assert_eq!(worker.count_evaluations(&["release"]).await, 0);
    for (command, expected_text) in [
        ("status", "off: in shadow mode since"),
        ("audit", "audit --shadow"),
        ("order show A1", "It is unpaid. Shadow mode would have released it"),
    ] {
        let output = program.run(command).await;
        assert!(output.stdout.contains(expected_text), "{command}: {output:#?}");
    }
    let browser = ConsoleClient::log_in(&worker).await;
    let overview = browser.get("/").await;
    overview.assert_contains(200, "no order is released");
    assert_eq!(["overdue", "released"].map(|id| overview.get_element_text(id)), ["0", "0"]);
    browser.get("/order?id=A1").await.assert_contains(200, "Would be restored to stock");
}

#[tokio::test]
async fn a_cancellation_that_may_be_on_either_side_of_the_tolerance_is_unknown() {
    let context = TestContext::without_broker(Engine::Sqlite).await;
    let worker = start_shadow_worker(&context).await;
    insert_due_order(&context, "A1").await;
    wait_for_decision(&context, "A1").await;
    worker.stop().await;
    // No worker has checked the order in the two hours since its decision.
    let sql = "UPDATE order_release_log SET at = at - 7200000000;
        UPDATE order_release_timers SET since = since - 7200000000, next_look_at = next_look_at - 7200000000";
    context.db.execute(sql).await;
    set_status(&context, "A1", "cancelled").await;
    assert_eq!(run_audit(&context, "--tolerance 1h").await, (Some(0), vec!["A1 unknown".into()]));
    assert_eq!(run_audit(&context, "--tolerance 3h").await, (Some(0), vec!["A1 both_cancelled".into()]));
}

#[tokio::test]
async fn an_order_whose_timer_outlasts_its_cancellation_has_one_outcome() {
    let context = TestContext::new(Engine::Postgres).await;
    let (db, _worker) = (&context.db, start_shadow_worker(&context).await);
    context.create_order("A1", HOUR).await;
    context.wait_for_due_time("A1").await;
    db.set_deadline("A1", 0).await;
    db.execute("UPDATE order_release_timers SET next_look_at = 0, version = version + 1").await;
    wait_for_decision(&context, "A1").await;
    set_status(&context, "A1", "cancelled").await;
    wait_for_log_entry(&context, "A1", "observed").await;

    // Ends the message's window, for which the timer was kept.
    assert_eq!(db.count_rows("order_release_timers WHERE state = 'waiting'").await, 1);
    db.execute("UPDATE order_release_timers SET due_at = NULL, next_look_at = 0, version = version + 1").await;
    wait_until_equal("the timers", async || db.count_rows("order_release_timers").await, 0).await;
    assert_eq!(run_audit(&context, "--tolerance 1h").await, (Some(0), vec!["A1 both_cancelled".into()]));
}
