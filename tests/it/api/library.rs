//! A Rust checkout places, pays, cancels and extends inside its own transaction.

use std::time::Duration;

use chrono::DateTime;
use futures_util::future::join_all;
use order_release::{Cancellation, Config, Extension, Item, Payment, Placement, Shop};
use sqlx::Connection;

use crate::harness::*;

const WINDOW: Duration = Duration::from_secs(3600);

on_every_engine!(
    place_never_oversells,
    refused_placement_writes_nothing_even_if_the_caller_commits,
    callers_rollback_undoes_each_step,
    of_a_racing_payment_and_cancellation_exactly_one_wins,
    extension_never_shortens_a_window,
    extension_outlives_its_log_entry,
);
on_servers!(
    stale_snapshot_neither_cancels_a_paid_order_nor_restocks_twice,
    order_that_is_newer_than_the_snapshot_is_not_settled_without_its_stock,
    open_extension_does_not_block_other_orders,
    lines_edited_after_the_snapshot_fail_without_changing_stock,
    failed_call_leaves_the_session_time_zone_unchanged,
);
on_engines!([mysql, mysql57, mariadb]: payment_row_that_is_newer_than_the_snapshot_stops_a_cancellation);
on_engines!([mysql, mysql57, mariadb]: open_extension_locks_no_timer);

/// Compiles the body once for each driver's own connection type.
macro_rules! with_shop {
    ($context:expr, |$shop:ident, $connection:ident| $body:expr) => {
        with_shop!($context, |$shop, $connection| $body, Postgres Mysql Sqlite)
    };
    ($context:expr, |$shop:ident, $connection:ident| $body:expr, $($driver:ident)+) => {{
        let config = Config::from_toml(&$context.program.to_toml()).unwrap();
        match $context.db.get_session().await {
            $(Session::$driver(mut $connection) => {
                let $shop = Shop::open(&mut $connection, &config).await.unwrap();
                $body
            })+
        }
    }};
}

/// Makes one call in a transaction that then ends with `commit` or `rollback`.
macro_rules! call {
    ($context:expr, $method:ident($($argument:expr),+), $end:ident) => {
        with_shop!($context, |shop, connection| {
            let mut transaction = connection.begin_with($context.db.engine.begin_sql()).await.unwrap();
            let outcome = shop.$method(&mut transaction, $($argument),+).await.unwrap();
            transaction.$end().await.unwrap();
            outcome
        })
    };
}

async fn place_order(context: &TestContext, id: &str, lines: &[(&str, u32)]) -> Placement {
    let items = lines.iter().map(|&(sku, quantity)| Item::new(sku, quantity));
    let items: Vec<_> = items.collect();
    call!(context, place(id, &items, WINDOW), commit)
}

async fn place_never_oversells(engine: Engine) {
    let context = TestContext::without_broker(engine).await;
    let run_checkout = async |number: usize| {
        let mut lines = [("A", 3), ("B", 1)];
        lines.rotate_left(number % 2);
        place_order(&context, &format!("O{number}"), &lines).await
    };

    let outcomes = join_all((0..12).map(run_checkout)).await;

    let refused = Placement::OutOfStock { sku: "A".into() };
    let count = |outcome| outcomes.iter().filter(|&other| other == outcome).count();
    assert_eq!((count(&Placement::Placed), count(&refused)), (3, 9));
    assert_eq!(context.db.count_rows("orders").await, 3);
    assert_eq!(context.db.get_stock("A").await, (1, 9));
    assert_eq!(context.db.get_stock("B").await, (7, 3));
}

async fn refused_placement_writes_nothing_even_if_the_caller_commits(engine: Engine) {
    let context = TestContext::without_broker(engine).await;
    assert_eq!(place_order(&context, "A1", &[("A", 1)]).await, Placement::Placed);

    let again = place_order(&context, "A1", &[("B", 1)]).await;
    assert_eq!(again, Placement::AlreadyExists);
    for (lines, sku) in
        [([("A", 1), ("B", 11)], "B"), ([("A", 5), ("A", 5)], "A"), ([("A", 1), ("unknown", 1)], "unknown")]
    {
        let refused = Placement::OutOfStock { sku: sku.into() };
        assert_eq!(place_order(&context, "A2", &lines).await, refused);
    }

    assert_eq!(context.db.count_rows("orders").await, 1);
    assert_eq!(context.db.count_rows("order_items").await, 1);
    assert_eq!(context.db.get_stock("A").await, (9, 1));
    assert_eq!(context.db.get_stock("B").await, (10, 0));
}

async fn callers_rollback_undoes_each_step(engine: Engine) {
    let context = TestContext::without_broker(engine).await;
    context.db.insert_order("A1", &[("A", 2)]).await;

    let items = [Item::new("A", 1)];
    let placement = call!(context, place("A2", &items, WINDOW), rollback);
    assert_eq!(placement, Placement::Placed);
    assert_eq!(call!(context, pay("A1"), rollback), Payment::Paid);
    assert_eq!(call!(context, cancel("A1"), rollback), Cancellation::Cancelled);
    let extension = call!(context, extend("A1", WINDOW), rollback);
    assert!(matches!(extension, Extension::Extended { .. }));

    let orders = "SELECT id, status, expires_at FROM orders";
    assert_eq!(context.db.query_lines(orders).await, ["A1 pending NULL"]);
    assert_eq!(context.db.get_stock("A").await, (8, 2));
    for table in ["timers", "log", "outbox"] {
        assert_eq!(context.db.count_rows(&format!("order_release_{table}")).await, 0);
    }
}

async fn of_a_racing_payment_and_cancellation_exactly_one_wins(engine: Engine) {
    let context = TestContext::without_broker(engine).await;
    let mut cancelled = 0;

    for id in context.db.insert_orders(10, &[("A", 1)]).await {
        let payment = async { call!(context, pay(&id), commit) };
        let cancellation = async { call!(context, cancel(&id), commit) };
        match tokio::join!(payment, cancellation) {
            (Payment::Paid, Cancellation::NotUnpaid) => {}
            (Payment::TooLate, Cancellation::Cancelled) => cancelled += 1,
            both => panic!("{both:?}"),
        }
    }

    assert_eq!(context.db.count_rows("cancellations").await, cancelled);
    assert_eq!(context.db.get_stock("A").await, (10 + cancelled, 0));
}

async fn extension_never_shortens_a_window(engine: Engine) {
    let context = TestContext::without_broker(engine).await;
    let before = context.db.now_ms().await;
    assert_eq!(place_order(&context, "A1", &[("A", 2)]).await, Placement::Placed);

    for (duration, at_least) in [(Duration::ZERO, HOUR), (2 * WINDOW, 2 * HOUR), (WINDOW, 2 * HOUR)] {
        assert!(matches!(call!(context, extend("A1", duration), commit), Extension::Extended { .. }));
        let order = context.program.run_json("order show A1").await;
        let due = DateTime::parse_from_rfc3339(order["due_at"].as_str().unwrap()).unwrap();
        let window = due.timestamp_millis() - before;
        assert!((at_least..at_least + MINUTE).contains(&window), "{window}");
    }

    assert_eq!(call!(context, extend("A2", WINDOW), commit), Extension::NotFound);
    assert_eq!(call!(context, cancel("A2"), commit), Cancellation::NotFound);
}

async fn extension_outlives_its_log_entry(engine: Engine) {
    let context = TestContext::new(engine).await.with_config("retention.log = '0s'");
    assert_eq!(place_order(&context, "A1", &[("A", 2)]).await, Placement::Placed);
    assert!(matches!(call!(context, extend("A1", 2 * WINDOW), commit), Extension::Extended { .. }));
    let worker = context.start_worker().await;
    wait_until("an empty log", async || context.db.count_rows("order_release_log").await == 0).await;

    context.db.set_deadline("A1", 0).await;
    context.broker().publish(Message::direct("A1")).await;

    worker.wait_for_evaluations(1, &["direct"]).await;
    assert_eq!(context.db.get_status("A1").await, "pending");
}

/// InnoDB would widen such a lock to a gap when its page splits, and block the timers of other orders.
async fn open_extension_locks_no_timer(engine: Engine) {
    let context = TestContext::without_broker(engine).await;
    assert_eq!(place_order(&context, "A1", &[("A", 2)]).await, Placement::Placed);
    context.program.run("order extend A1 --for 1m").await;

    with_shop!(context, |shop, connection| {
        let mut transaction = connection.begin().await.unwrap();
        assert!(matches!(shop.extend(&mut transaction, "A1", WINDOW).await.unwrap(), Extension::Extended { .. }));

        let lock = "SET innodb_lock_wait_timeout = 1; SELECT order_id FROM order_release_timers FOR UPDATE";
        let unlocked = context.db.query_lines(lock).await;
        assert_eq!(unlocked, ["A1"]);
    });
}

async fn open_extension_does_not_block_other_orders(engine: Engine) {
    let context = TestContext::new(engine).await;
    let worker = context.start_worker().await;
    context.program.run("pause").await;
    context.create_order("A1", 0).await;
    context.wait_for_due_time("A1").await;
    worker.stop().await;
    context.program.run("resume --grace 0s").await;
    context.db.insert_order("A2", &[("A", 2)]).await;

    with_shop!(context, |shop, connection| {
        let mut transaction = connection.begin().await.unwrap();
        let extension = shop.extend(&mut transaction, "A1", WINDOW).await.unwrap();
        assert!(matches!(extension, Extension::Extended { .. }));
        let worker = context.start_worker().await;
        context.broker().publish(Message::direct("A1")).await;
        worker.wait_for_evaluations(1, &["wait", "direct"]).await;
        context.broker().publish(Message::direct("A2")).await;
        context.db.wait_for_cancellation("A2").await;
        transaction.commit().await.unwrap();
    });

    let rescheduled_timer = format!(
        "order_release_timers WHERE order_id = 'A1' AND next_look_at > {}000",
        context.db.now_ms().await + HOUR / 2
    );
    let _worker = context.start_worker().await;
    wait_until("the extension to take effect", async || context.db.count_rows(&rescheduled_timer).await == 1).await;
    assert_eq!(context.db.get_status("A1").await, "pending");
}

async fn stale_snapshot_neither_cancels_a_paid_order_nor_restocks_twice(engine: Engine) {
    let context = TestContext::without_broker(engine).await;
    context.db.insert_order("other", &[("A", 2)]).await;
    let begin = engine.select_by_dialect("BEGIN ISOLATION LEVEL REPEATABLE READ", "BEGIN", "");

    for (id, concurrent_command) in [("A1", "pay"), ("A2", "cancel")] {
        context.db.insert_order(id, &[("A", 2)]).await;
        let outcome = with_shop!(context, |shop, connection| {
            let mut transaction = connection.begin_with(begin).await.unwrap();
            let snapshot = sqlx::raw_sql("SELECT * FROM orders, inventory");
            snapshot.execute(&mut *transaction).await.unwrap();
            context.program.run(&format!("order {concurrent_command} {id}")).await;
            let outcome = shop.cancel(&mut transaction, id).await;
            transaction.commit().await.unwrap();
            outcome
        });

        // PostgreSQL refuses to lock a row that changed since the snapshot, and the caller retries.
        match outcome {
            Ok(outcome) => assert_eq!(outcome, Cancellation::NotUnpaid),
            Err(error) => assert!(format!("{error:?}").contains("40001"), "{error:?}"),
        }
        assert_eq!(context.db.get_stock("A").await, (6, 2));
    }
    assert_eq!(context.db.get_status("A1").await, "paid");
    assert_eq!(context.db.count_rows("cancellations").await, 1);
}

async fn order_that_is_newer_than_the_snapshot_is_not_settled_without_its_stock(engine: Engine) {
    let context = TestContext::without_broker(engine).await;
    let begin = engine.select_by_dialect("BEGIN ISOLATION LEVEL REPEATABLE READ", "BEGIN", "");

    for id in ["paid", "revived", "cancelled"] {
        with_shop!(context, |shop, connection| {
            let mut transaction = connection.begin_with(begin).await.unwrap();
            sqlx::raw_sql("SELECT * FROM orders, order_items").execute(&mut *transaction).await.unwrap();
            context.db.insert_order(id, &[("A", 2)]).await;
            if id == "revived" {
                context.program.run("order cancel revived").await;
            }
            if id == "cancelled" {
                assert_eq!(shop.cancel(&mut transaction, id).await.unwrap(), Cancellation::NotFound);
            } else {
                match shop.pay_or_revive(&mut transaction, id).await {
                    Ok(outcome) => assert_eq!((engine, outcome), (Engine::Postgres, Payment::NotFound)),
                    Err(error) => assert!(error.to_string().contains("newer than this transaction"), "{error}"),
                }
            }
            transaction.commit().await.unwrap();
        });
    }

    assert_eq!(context.db.count_rows("orders WHERE status = 'paid'").await, 0);
    assert_eq!(context.db.get_stock("A").await, (6, 4));
    assert_eq!(call!(context, pay("paid"), commit), Payment::Paid);
    assert_eq!(call!(context, pay_or_revive("revived"), commit), Payment::Revived);
    assert_eq!(context.db.get_stock("A").await, (4, 2));
}

/// PostgreSQL cannot read past a REPEATABLE READ snapshot, so there the call is refused instead.
async fn payment_row_that_is_newer_than_the_snapshot_stops_a_cancellation(engine: Engine) {
    let context = TestContext::without_broker(engine)
        .await
        .with_config(include_str!("../../../config/built-in.toml"))
        .with_config(
            "database.time_zone = 'UTC'
         orders.unpaid = '''status = 'pending' AND NOT EXISTS (SELECT 1 FROM payments WHERE order_id = orders.id)'''",
        );
    context.db.execute("CREATE TABLE payments (order_id varchar(255) COLLATE utf8mb4_bin PRIMARY KEY)").await;
    context.db.insert_order("A1", &[("A", 2)]).await;

    let outcome = with_shop!(context, |shop, connection| {
        let mut transaction = connection.begin().await.unwrap();
        sqlx::raw_sql("SELECT * FROM orders, payments").execute(&mut *transaction).await.unwrap();
        context.db.execute("INSERT INTO payments VALUES ('A1')").await;
        let outcome = shop.cancel(&mut transaction, "A1").await.unwrap();
        transaction.commit().await.unwrap();
        outcome
    });

    assert_eq!(outcome, Cancellation::NotUnpaid);
    assert_eq!(context.db.get_status("A1").await, "pending");
    assert_eq!(context.db.get_stock("A").await, (8, 2));
}

#[tokio::test]
async fn on_postgres_a_cancellation_that_could_miss_a_payment_row_is_refused() {
    let context =
        TestContext::without_broker(Engine::Postgres).await.with_config(include_str!("../../../config/built-in.toml"));
    let context =
        context.with_config("orders.unpaid = \"status = 'pending' AND id NOT IN (SELECT order_id FROM payments)\"");
    context.db.execute("CREATE TABLE payments (order_id text)").await;
    context.db.insert_order("A1", &[("A", 2)]).await;

    let outcome = with_shop!(context, |shop, connection| {
        let mut transaction = connection.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ").await.unwrap();
        shop.cancel(&mut transaction, "A1").await
    });

    assert!(outcome.unwrap_err().to_string().contains("needs a READ COMMITTED transaction"));
    assert_eq!(call!(context, cancel("A1"), commit), Cancellation::Cancelled);
}

async fn lines_edited_after_the_snapshot_fail_without_changing_stock(engine: Engine) {
    let context = TestContext::without_broker(engine).await;
    let begin = engine.select_by_dialect("BEGIN ISOLATION LEVEL REPEATABLE READ", "BEGIN", "");
    let edits = [
        "INSERT INTO order_items (order_id, sku, quantity) VALUES ('ID', 'B', 1)",
        "UPDATE order_items SET quantity = 2 WHERE order_id = 'ID'",
        "DELETE FROM order_items WHERE order_id = 'ID'",
    ];

    for (index, edit) in edits.iter().enumerate() {
        for method in ["cancel", "pay", "revive"] {
            let id = format!("{method}-{index}");
            context.db.insert_order(&id, &[("A", 1)]).await;
            if method == "revive" {
                context.program.run(&format!("order cancel {id}")).await;
            }
            let stock = context.db.query_lines("SELECT * FROM inventory ORDER BY sku").await;
            let error = with_shop!(context, |shop, connection| {
                let mut transaction = connection.begin_with(begin).await.unwrap();
                sqlx::raw_sql("SELECT * FROM orders, order_items").execute(&mut *transaction).await.unwrap();
                context.db.execute(&edit.replace("ID", &id)).await;
                let error = match method {
                    "cancel" => shop.cancel(&mut transaction, &id).await.err(),
                    _ => shop.pay_or_revive(&mut transaction, &id).await.err(),
                };
                transaction.commit().await.unwrap();
                error
            });

            assert!(error.is_some_and(|error| error.to_string().contains("READ COMMITTED")), "{id}");
            assert_eq!(context.db.query_lines("SELECT * FROM inventory ORDER BY sku").await, stock, "{id}");
        }
    }
    assert_eq!(call!(context, cancel("cancel-1"), commit), Cancellation::Cancelled);
}

async fn failed_call_leaves_the_session_time_zone_unchanged(engine: Engine) {
    let context = TestContext::without_broker(engine).await.with_config(include_str!("../../../config/built-in.toml"));
    // Both orders have the id `pending`, which is an error that leaves the transaction usable.
    let context = context.with_config("database.time_zone = 'Asia/Shanghai'\norders.id = 'status'");
    context.program.run("migrate --accept-mapping --keep-timers").await;
    context.db.insert_orders(2, &[("A", 1)]).await;
    let query =
        engine.select_by_dialect("SELECT current_setting('TimeZone')", "SELECT CONCAT(@@session.time_zone)", "");

    with_shop!(context, |shop, connection| {
        let mut transaction = connection.begin().await.unwrap();
        let expected: String = sqlx::query_scalar(query).fetch_one(&mut *transaction).await.unwrap();

        shop.cancel(&mut transaction, "pending").await.unwrap_err();
        shop.cancel(&mut transaction, "").await.unwrap_err();
        shop.extend(&mut transaction, "pending", WINDOW).await.unwrap_err();

        let actual: String = sqlx::query_scalar(query).fetch_one(&mut *transaction).await.unwrap();
        assert_eq!(actual, expected);
    });
}
