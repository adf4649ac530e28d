//! Without a broker, only the sweep and the timers trigger releases.

use crate::harness::*;

on_every_engine!(orders_are_released_without_a_broker_and_none_is_lost_in_a_restart);

async fn place_order(context: &TestContext, id: &str, window: &str) -> i64 {
    let command = format!("order place {id} A=2 --window {window}");
    context.program.run(&command).await;
    context.db.get_order_time(id, "expires_at").await
}

async fn orders_are_released_without_a_broker_and_none_is_lost_in_a_restart(engine: Engine) {
    let context = TestContext::without_broker(engine).await;
    let first = context.start_worker().await;
    place_order(&context, "long", "1h").await;
    let deadline = place_order(&context, "short", "1s").await;
    context.db.assert_released_after("short", deadline).await;

    let spanning = place_order(&context, "spanning", "4s").await;
    first.kill();
    let due_while_down = place_order(&context, "meanwhile", "100ms").await;
    context.db.wait_until_time(due_while_down).await;
    let _second = context.start_worker().await;

    context.db.assert_released_after("spanning", spanning).await;
    context.db.assert_released_after("meanwhile", due_while_down).await;
    assert_eq!(context.db.get_stock("A").await, (8, 2));
    assert_eq!(context.program.run_json("status").await["unsent_events"], 0);
}

#[tokio::test]
async fn worker_creates_its_sqlite_file_and_tables() {
    let context = TestContext::from_parts(Database::create(Engine::Sqlite).await, None);

    let _worker = context.start_worker().await;

    context.program.run("stock set A 10").await;
    place_order(&context, "A1", "100ms").await;
    let status = async || context.db.get_status("A1").await;
    wait_until_equal("the status", status, "cancelled").await;
    assert_eq!(context.db.get_stock("A").await, (10, 0));
}

#[tokio::test]
async fn sqlite_deadlines_may_be_any_text_that_its_date_functions_read() {
    let context = TestContext::without_broker(Engine::Sqlite).await;
    let _worker = context.start_worker().await;
    let formats = ["%Y-%m-%dT%H:%M:%fZ", "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%f+00:00"];

    for (index, format) in formats.iter().enumerate() {
        for (name, offset) in [("later", "1 hour"), ("soon", "2 seconds")] {
            let deadline = format!("strftime('{format}', 'now', '{offset}')");
            let order = format!("INSERT INTO orders (id, expires_at) VALUES ('{name}{index}', {deadline})");
            context.db.execute(&order).await;
        }
    }

    for id in ["soon0", "soon1", "soon2"] {
        let deadline = context.db.get_order_time(id, "expires_at").await;
        context.db.assert_released_after(id, deadline).await;
    }
    assert_eq!(context.db.count_rows("cancellations").await, 3);
}
