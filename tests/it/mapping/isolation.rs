//! A failure of one order does not affect other orders.

use super::*;

on_engines!([postgres, mysql, mysql57]: lock_wait_in_one_orders_statement_blocks_no_other_order);
on_engines!([mysql, mysql57, mariadb]: lines_whose_order_id_differs_in_case_park_the_order);

async fn lock_wait_in_one_orders_statement_blocks_no_other_order(engine: Engine) {
    let context = DEFAULT_TABLES.create(engine, "orders.also = ['UPDATE coupon SET used = 0 WHERE id = :no']").await;
    context
        .db
        .execute("CREATE TABLE coupon (id bigint PRIMARY KEY, used integer); INSERT INTO coupon VALUES (2, 1)")
        .await;
    let ids = ["1", "2", "3"];
    for id in ids {
        insert_sale(&context, id, id, &[]).await;
    }
    // The pause makes all three orders due in the same batch.
    context.program.run("migrate").await;
    context.program.run("pause").await;
    let worker = context.start_worker().await;
    evaluate_orders(&context, &worker, &ids).await;
    let holder = context.db.begin("UPDATE coupon SET used = 2").await;
    context.program.run("resume --grace 0s").await;

    wait_until_equal("the cancelled orders", async || list_cancelled_labels(&context).await, ["1", "3"]).await;
    holder.commit().await;
    context.db.wait_for_cancellation("2").await;
}

#[tokio::test]
async fn missing_privilege_for_one_order_blocks_no_other_order() {
    let context = DEFAULT_TABLES.create(Engine::Postgres, "release.park_after = '0s'").await;
    let refuse = "RAISE insufficient_privilege";
    context.db.execute(&Engine::Postgres.create_trigger_sql("refuse", "sale", "NEW.no = 2", refuse)).await;
    for id in ["1", "2", "3"] {
        insert_sale(&context, id, id, &[]).await;
    }
    let worker = context.start_worker().await;

    evaluate_orders(&context, &worker, &["1", "2", "3"]).await;

    assert_eq!(list_cancelled_labels(&context).await, ["1", "3"]);
    assert_eq!(context.db.query_lines("SELECT order_id, state FROM order_release_timers").await, ["2 failing"]);
}

async fn lines_whose_order_id_differs_in_case_park_the_order(engine: Engine) {
    let tables = Tables { id_type: "varchar(20) COLLATE utf8mb4_general_ci", ..DEFAULT_TABLES };
    let context = tables.create(engine, "release.park_after = '0s'").await;
    insert_sale(&context, "'A1'", "A1", &[]).await;
    context.db.execute("UPDATE sale_line SET sale_no = 'a1'").await;
    let worker = context.start_worker().await;

    evaluate_orders(&context, &worker, &["A1"]).await;

    assert!(context.wait_for_parked(1).await[0]["reason"].to_string().contains("another spelling"));
    assert!(list_cancelled_labels(&context).await.is_empty());
}
