//! The recipes of docs/pipelines.md, with the files that it shows.

use super::wait_for_status;
use crate::harness::{Database, EXCHANGE, Engine, Message, Program, TestContext};

fn read_documented_file(name: &str) -> &'static str {
    let (_, rest) = include_str!("../../../docs/pipelines.md").split_once(&format!("```toml\n# {name}\n")).unwrap();
    rest.split_once("```").unwrap().0
}

#[tokio::test]
async fn cancel_and_auto_confirm_share_one_table() {
    let context = TestContext::empty(Engine::Postgres).await;
    let db = &context.db;
    db.execute(
        "CREATE TABLE product (sku text PRIMARY KEY, stock int NOT NULL);
         CREATE TABLE sale (id text PRIMARY KEY, status text, sku text, quantity int, shipped_at timestamptz);
         INSERT INTO product VALUES ('A', 0);
         INSERT INTO sale VALUES ('unpaid', 'unpaid', 'A', 1), ('old', 'paid', 'A', 10), ('new', 'paid', 'A', 100)",
    )
    .await;
    let [cancel, confirm] =
        ["cancel.toml", "confirm.toml"].map(|name| context.program.with_config(read_documented_file(name)));
    let worker = Program::combine([&cancel, &confirm]).start_worker().await;

    db.execute(
        "UPDATE sale SET status = 'shipped', shipped_at = now() - INTERVAL '6 days' WHERE id = 'new';
         UPDATE sale SET status = 'shipped', shipped_at = now() - INTERVAL '7 days' + INTERVAL '1 s' WHERE id = 'old'",
    )
    .await;
    context.broker().publish_all(["unpaid", "old", "new"].map(|id| Message::created(id).with_ttl(100))).await;
    wait_for_status(db, "sale", "unpaid", "cancelled").await;
    wait_for_status(db, "sale", "old", "received").await;
    assert_eq!(db.query_value("SELECT status FROM sale WHERE id = 'new'").await, "shipped");
    assert_eq!(db.query_number("SELECT stock FROM product").await, 1);
    assert!(cancel.run("audit").await.stdout.contains("stock"));

    let with_paid = confirm.with_config(r#"orders.paid = "status IN ('paid', 'shipped', 'received')""#);
    assert!(with_paid.run("audit").await.stdout.contains("late payments are not checked"));
    for command in ["order show new", "order cancel new --dry-run", "sweep"] {
        let report = confirm.run(command).await.stdout;
        assert!(!report.contains("unpaid"), "{report}");
    }
    let mut reports = vec![worker.read_output(), confirm.run("order cancel new").await.stdout];
    for (program, command) in [&confirm, &with_paid].into_iter().flat_map(|program| {
        ["audit", "doctor", "status", "order show old", "parked list", "sweep"].map(|command| (program, command))
    }) {
        reports.push(program.run(command).await.stdout);
    }
    for report in reports {
        let forbidden = ["stock", "refund", "paid after release", "marked paid"];
        assert!(!forbidden.iter().any(|text| report.to_lowercase().contains(text)), "{report}");
    }
}

#[tokio::test]
async fn bindings_route_each_message_to_its_shard() {
    let context = TestContext::empty(Engine::Postgres).await;
    let (directory, other_db) = (tempfile::tempdir().unwrap(), Database::create(Engine::Postgres).await);
    let shards = [&context.db, &other_db];
    let programs = [0, 1].map(|index| {
        std::fs::write(directory.path().join(format!("shard_{index}_url")), &shards[index].url).unwrap();
        let file = read_documented_file("shard_0.toml").replace('0', &index.to_string());
        let file = file.replace("/run/secrets", directory.path().to_str().unwrap());
        context.program.without_env("DATABASE_URL").with_config(&file)
    });
    let worker = Program::combine(&programs).start_worker().await;
    context.subscribe_to_events().await;

    // Both shards have both ids, so a message in the wrong queue would cancel an order.
    for db in shards {
        db.execute("INSERT INTO inventory (sku, available) VALUES ('A', 0)").await;
        db.insert_orders(2, &[("A", 1)]).await;
    }
    for (index, id) in ["O1", "O2"].into_iter().enumerate() {
        let message = Message::created(id).with_ttl(100).with_route(EXCHANGE, &format!("order.create.{index}"));
        context.broker().publish(message).await;
        assert_eq!(context.wait_for_event().await["order_id"], id);
    }
    worker.stop().await;
    for (db, expected_id) in shards.into_iter().zip(["O1", "O2"]) {
        assert_eq!(db.query_lines("SELECT id FROM orders WHERE status = 'cancelled'").await, [expected_id]);
        assert_eq!(db.get_stock("A").await, (1, 1));
    }
}

#[tokio::test]
async fn a_named_pipeline_that_restores_through_its_event_detects_late_payments() {
    let context = TestContext::from_parts(Database::create(Engine::Sqlite).await, None).with_config(
        "name = 'shard_0'
         event.url = 'http://127.0.0.1:1/events'
         orders = { table = 'sale', id = 'id', unpaid = 'state = 0', paid = 'state = 1', cancel = 'state = 2', deadline = 'due' }
         database.time_zone = 'UTC'",
    );
    context
        .db
        .execute("CREATE TABLE sale (id text PRIMARY KEY, state int, due text); INSERT INTO sale VALUES ('A', 0, NULL)")
        .await;
    context.program.run("migrate").await;
    context.program.run("order cancel A").await;
    context.db.execute("UPDATE sale SET state = 1").await;

    let report = context.program.try_run("audit").await.stdout;

    assert!(report.contains("refund the buyer"), "{report}");
}
