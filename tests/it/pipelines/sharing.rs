//! Pipelines on the same servers share connections.

use super::{create_pipeline, insert_order, wait_for_status};
use crate::harness::{Engine, Program, Proxy, Redis, TestContext, wait_until_equal};

#[tokio::test]
async fn idle_pipelines_stay_within_the_shared_pool_and_release_orders() {
    let context = TestContext::empty(Engine::Postgres).await.with_config("broker.enabled = false");
    let (db, mut programs) = (&context.db, Vec::new());
    for index in 0..8 {
        db.execute(&format!("CREATE TABLE due{index} (id varchar(20), due_at timestamptz)")).await;
        let deadline =
            format!(r#"orders.deadline = "(SELECT due_at FROM due{index} d WHERE d.id = p{index}_order.id)""#);
        let program = create_pipeline(db, &context.program, &format!("p{index}")).await;
        programs.push(program.with_config(&format!("database.connections = 3\n{deadline}")));
    }
    let _worker = Program::combine(&programs).start_worker().await;
    for index in 0..8 {
        db.execute(&format!("INSERT INTO due{index} VALUES ('A1', now() + INTERVAL '1 s')")).await;
        insert_order(db, &format!("p{index}"), "A1").await;
    }
    for index in 0..8 {
        wait_for_status(db, &format!("p{index}_order"), "A1", "closed").await;
    }
    let sessions = "pg_stat_activity WHERE datname = current_database() AND application_name = 'order-release'";
    let session_count = db.count_rows(sessions).await;
    assert!(session_count <= 8 + 2 * (3 - 1), "{session_count} connections");
}

#[tokio::test]
async fn changed_column_type_is_read_on_new_connections() {
    let context = TestContext::empty(Engine::Postgres).await;
    let first =
        create_pipeline(&context.db, &context.program, "first").await.with_config("event.fields.total = 'total'");
    let second = create_pipeline(&context.db, &context.program, "second").await;
    context.db.execute("ALTER TABLE first_order ADD total int").await;
    let _worker = Program::combine([&first, &second]).start_worker().await;
    for id in ["A1", "A2"] {
        context.broker().publish(insert_order(&context.db, "first", id).await).await;
        wait_for_status(&context.db, "first_order", id, "closed").await;
        context.db.execute("ALTER TABLE first_order ALTER id TYPE text, ALTER total TYPE bigint").await;
    }
}

#[tokio::test]
async fn events_and_redis_entries_use_one_connection_each() {
    let (context, redis) = tokio::join!(TestContext::empty(Engine::Sqlite), Redis::start("redis"));
    let (broker_proxy, redis_proxy) = tokio::join!(Proxy::start(&context.broker().url), Proxy::start(&redis.url));
    let (base, mut programs) = (context.program.with_env("AMQP_URL", &broker_proxy.url), Vec::new());
    for name in ["first", "second"] {
        programs.push(create_pipeline(&context.db, &base, name).await.with_config(&format!(
            r#"redis.url = "{}"
               redis.actions.cache = {{ command = "DEL", rows = "SELECT id AS order_id, '{}' AS redis_key FROM {name}_order" }}"#,
            redis_proxy.url,
            crate::harness::unique_name(),
        )));
    }
    let _worker = Program::combine(&programs).start_worker().await;
    context.subscribe_to_events().await;
    let count_connections = || [&broker_proxy, &redis_proxy].map(|proxy| proxy.get_traffic().accepted);
    let before = count_connections();

    for name in ["first", "second"] {
        context.broker().publish(insert_order(&context.db, name, "A1").await).await;
        context.wait_for_event().await;
        let outbox = format!("order_release_{name}__outbox_redis");
        wait_until_equal(&outbox, async || context.db.count_rows(&outbox).await, 0).await;
    }
    assert_eq!(count_connections(), before.map(|count| count + 1));
}
