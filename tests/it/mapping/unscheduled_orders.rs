//! `order show` explains why no deadline releases an unpaid order.

use super::*;

async fn assert_summary_contains(program: &Program, id: &str, expected_parts: &[&str]) {
    let order = program.run_json(&format!("order show {id}")).await;
    assert!(expected_parts.iter().all(|part| order["summary"].as_str().unwrap().contains(part)), "{order:#}");
}

#[tokio::test]
async fn order_without_a_timer_names_the_cause_and_the_next_step() {
    let mapping = "orders.created = 'added'\norders.deadline = 'due'";
    let context = create_shop_with_columns(Engine::Postgres, "added timestamptz, due timestamptz", mapping).await;
    let yesterday = "now() - interval '1 day'";
    insert_sale(&context, "1", "old", &[("added", "now() - interval '2 days'"), ("due", yesterday)]).await;
    insert_sale(&context, "2", "old, no deadline", &[("added", "now() - interval '2 days'")]).await;
    context.program.run("migrate").await;
    insert_sale(&context, "3", "new", &[("added", "now()"), ("due", "now()")]).await;
    insert_sale(&context, "4", "new, no deadline", &[("added", "now()")]).await;

    let excluded = &["overdue before the worker was installed", "sweep --all"][..];
    for (config, id, expected_parts) in [
        ("", "1", excluded),
        ("payment_check.url = 'http://127.0.0.1:0/'", "1", excluded),
        ("sweep.unannounced_after = '1h'", "2", excluded),
        ("", "2", &["placed before the worker was installed", "order-release publish"]),
        ("", "3", &["no worker has evaluated it", "order-release status"]),
        ("sweep.enabled = false", "3", &["sweep.enabled is false", "order-release sweep"]),
        ("", "4", &["no message", "sweep.unannounced_after"]),
    ] {
        assert_summary_contains(&context.program.with_config(config), id, expected_parts).await;
    }
}

#[tokio::test]
async fn order_whose_message_is_parked_names_that_message() {
    let context = DEFAULT_TABLES.create(Engine::Postgres, "").await;
    let _worker = context.start_worker().await;
    insert_sale(&context, "1001", "parked", &[]).await;
    insert_sale(&context, "100", "other", &[]).await;

    context.broker().publish(Message::with_body(r#"{"ticket": 1001}"#).with_ttl(HOUR)).await;

    let parked = context.wait_for_parked(1).await;
    let replay = format!("parked replay {}", parked[0]["id"].as_str().unwrap());
    assert_summary_contains(&context.program, "1001", &["message.id_pointer", &replay]).await;
    assert_summary_contains(&context.program, "100", &["no message", "parked list"]).await;
}

#[tokio::test]
async fn order_in_the_shops_delay_queue_is_waiting_for_its_dead_letter() {
    let shop_queues = "broker.queue_type = 'classic'\nbroker.shop_queues.delay_arguments.x-message-ttl = 3600000";
    let context = DEFAULT_TABLES.create(Engine::Postgres, shop_queues).await;
    let _worker = context.start_worker().await;
    insert_sale(&context, "1", "waiting", &[]).await;

    context.broker().publish(Message::created("1")).await;

    wait_until_equal("the timer count", async || context.db.count_rows("order_release_timers").await, 1).await;
    assert_summary_contains(&context.program, "1", &["order.delay.queue", "dead-letters"]).await;
}
