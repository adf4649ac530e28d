//! One slow batch, bad row or open transaction delays only itself.

use std::time::Duration;

use order_release::{Config, Driver, Extension, Shop};

use crate::harness::*;

on_every_engine!(row_on_which_the_mapping_raises_an_error_is_parked_alone);
on_servers!(open_extension_delays_only_its_own_order);

#[tokio::test]
async fn batches_shrink_to_fit_the_statement_timeout_and_an_order_that_is_too_slow_alone_is_parked() {
    let context = TestContext::without_broker(Engine::Postgres).await.with_config("release.park_after = '0s'");
    // A trigger that sleeps would make the mapping unbatchable.
    let slow_constraint = "CREATE FUNCTION is_slow(id text) RETURNS boolean IMMUTABLE LANGUAGE sql
            AS $$ SELECT pg_sleep(CASE WHEN id = 'O7' THEN 5 ELSE 0.01 END) IS NOT NULL $$;
        ALTER TABLE orders ADD CHECK (CASE WHEN status = 'cancelled' THEN is_slow(id) END)";
    context.db.execute(slow_constraint).await;
    context.db.insert_orders(600, &[("A", 1)]).await;
    context.db.execute("UPDATE orders SET expires_at = now()").await;
    context.db.execute(&format!("ALTER DATABASE {} SET statement_timeout = '1s'", context.db.name)).await;

    let worker = context.start_worker().await;

    context.db.wait_for_cancellations(599).await;
    assert!(
        worker.find_log_entries("\"released\"").iter().any(|entry| entry["orders"].as_u64() > Some(1)),
        "nothing was batched"
    );
    let parked = context.wait_for_parked(1).await;
    assert_eq!((parked.len(), &parked[0]["id"]), (1, &"O7".into()));
    assert!(parked[0]["reason"].as_str().unwrap().contains("statement timeout"), "{parked:?}");
}

async fn row_on_which_the_mapping_raises_an_error_is_parked_alone(engine: Engine) {
    // `zero` evaluates to 0, but overflows for the order whose `weight` is 2.
    let zero = engine.select_by_dialect(
        "(0 * (9223372036854775807 * weight))",
        "(0 * (9223372036854775807 * weight))",
        "(0 * abs(-9223372036854775806 - weight))",
    );
    let deadline = engine.select_by_dialect(
        format!("expires_at + {zero} * interval '1 second'"),
        format!("expires_at + INTERVAL {zero} SECOND"),
        format!("strftime('%Y-%m-%d %H:%M:%f', expires_at, {zero} || ' seconds')"),
    );
    for (unpaid, deadline) in
        [("status = 'pending'".to_owned(), &*deadline), (format!("status = 'pending' AND {zero} = 0"), "expires_at")]
    {
        let mapping = format!(
            "database.time_zone = 'UTC'
             orders = {{ table = 'orders', id = 'id', unpaid = \"{unpaid}\", deadline = \"{deadline}\", cancel = \"status = 'cancelled'\" }}"
        );
        let context = TestContext::without_broker(engine).await.with_config(&mapping);
        context.db.execute("ALTER TABLE orders ADD weight bigint DEFAULT 1").await;
        context.db.insert_orders(40, &[]).await;
        let soon = engine.now_plus_sql(SECOND);
        context
            .db
            .execute(&format!("UPDATE orders SET expires_at = {soon}, weight = CASE WHEN id = 'O7' THEN 2 ELSE 1 END"))
            .await;

        let _worker = context.start_worker().await;

        context.db.wait_for_cancellations(39).await;
        let parked = context.wait_for_parked(1).await;
        assert_eq!((parked.len(), &parked[0]["id"]), (1, &"O7".into()));
        context.db.insert_order("later", &[]).await;
        let deadline = context.db.set_deadline("later", SECOND).await;
        context.db.assert_released_after("later", deadline).await;
        context.program.run("sweep --dry-run").await;

        context.db.execute("UPDATE orders SET weight = 1 WHERE id = 'O7'").await;
        context.db.wait_for_cancellation("O7").await;
    }
}

fn to_driver(session: &mut Session) -> Driver<'_> {
    match session {
        Session::Postgres(connection) => connection.into(),
        Session::Mysql(connection) => connection.into(),
        Session::Sqlite(connection) => connection.into(),
    }
}

async fn open_extension_delays_only_its_own_order(engine: Engine) {
    let context = TestContext::new(engine).await;
    let _worker = context.start_worker().await;
    context.create_order("has-timer", HOUR).await;
    context.wait_for_due_time("has-timer").await;
    context.db.insert_order("has-none", &[("A", 2)]).await;
    context.db.set_deadline("has-none", 5 * SECOND).await;
    let config = Config::from_toml(&context.program.to_toml()).unwrap();

    let mut session = context.db.get_session().await;
    let shop = Shop::open(to_driver(&mut session), &config).await.unwrap();
    session.execute("BEGIN").await;
    for id in ["has-timer", "has-none"] {
        let extension = shop.extend(to_driver(&mut session), id, Duration::from_mins(10)).await.unwrap();
        assert!(matches!(extension, Extension::Extended { .. }));
    }

    // 2100 messages exceed the prefetch limit, and follow two that the open extension blocks. Their dead letters queue
    // behind the 2-hour TTL, so only timers can release them.
    let latest = context.db.now_ms().await + 2 * HOUR;
    let ids = context.db.insert_orders(2100, &[("B", 1)]).await;
    let blocked = ["has-timer", "has-none"].map(|id| Message::created(id).with_ttl(2 * HOUR));
    context
        .broker()
        .publish_all(blocked.into_iter().chain(ids.iter().map(|id| Message::created(id).with_ttl(3 * SECOND))))
        .await;
    context.db.wait_for_cancellations(2100).await;
    context.db.insert_order("swept", &[]).await;
    let deadline = context.db.set_deadline("swept", 5 * SECOND).await;
    context.db.assert_released_after("swept", deadline).await;

    session.commit().await;
    for id in ["has-timer", "has-none"] {
        wait_until("the blocked message to be stored", async || context.wait_for_due_time(id).await >= latest).await;
        assert_eq!(context.db.get_status(id).await, "pending");
    }
}

#[tokio::test]
async fn flood_of_unknown_ids_does_not_delay_events() {
    let context = TestContext::new(Engine::Postgres).await;
    context.subscribe_to_events().await;
    let worker = context.start_worker().await;
    // Each id is retried at growing intervals, so ids of different ages keep the retry lane busy.
    let timers = "INSERT INTO order_release_timers (order_id, state, lane, next_look_at, due_at, tries, version)
                  SELECT 'unknown-' || n, 'missing', 3, 0, 0, 0, 1 FROM generate_series(1, 100000) AS n";
    context.db.execute(timers).await;
    worker.wait_for_evaluations(1000, &["wait", "timer"]).await;

    context.create_order("A1", 0).await;

    assert_eq!(context.wait_for_event().await["order_id"], "A1");
    let unevaluated_count = context.db.count_rows("order_release_timers WHERE tries = 0").await;
    assert!(unevaluated_count > 0, "the event waited for the whole flood");
}

#[tokio::test]
async fn retention_keeps_a_timer_that_a_new_message_has_just_changed() {
    let context = TestContext::new(Engine::Postgres).await.with_config("release.park_after = '0s'");
    let worker = context.start_worker().await;
    context.broker().publish_all([Message::direct("revived"), Message::direct("expired")]).await;
    context.wait_for_parked(2).await;
    worker.stop().await;
    let revival = "UPDATE order_release_timers SET state = 'waiting', lane = 0, next_look_at = 9000000000000000,
                   version = version + 1 WHERE order_id = 'revived'";
    let revival = context.db.begin(revival).await;

    // Without the broker, no redelivered message can park the id again.
    let _worker = context.program.with_config("retention.strays = '0s'\nbroker.enabled = false").start_worker().await;

    let find_ids = async || context.db.query_lines("SELECT order_id FROM order_release_timers").await;
    wait_until_equal("the timers", find_ids, ["revived"]).await;
    revival.commit().await;
    context.db.insert_order("A1", &[("A", 2)]).await;
    context.db.set_deadline("A1", 0).await;
    context.db.wait_for_cancellation("A1").await;
    assert!(find_ids().await.contains(&"revived".to_owned()));
}
