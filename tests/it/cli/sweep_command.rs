//! The `sweep` command, before and after installation.

use serde_json::json;

use crate::harness::*;

on_every_engine!(dry_run_needs_nothing_installed_and_lists_what_a_full_sweep_then_releases);

async fn dry_run_needs_nothing_installed_and_lists_what_a_full_sweep_then_releases(engine: Engine) {
    let context = TestContext::from_parts(Database::create(engine).await, None).with_config(
        "database.time_zone = 'UTC'
         sweep.unannounced_after = '2h'
         orders = { table = 'bill', id = 'id', unpaid = 'state = 0', created = 'made', deadline = 'due', cancel = 'state = 9' }",
    );
    let time = engine.select_by_dialect("timestamp", "datetime", "text");
    let [long_ago, recently, soon] = [-3 * HOUR, -HOUR, HOUR].map(|ms| engine.now_plus_sql(ms));
    let bills = format!(
        "CREATE TABLE bill (id integer PRIMARY KEY, state integer, made {time}, due {time});
         INSERT INTO bill VALUES (1, 0, {long_ago}, {recently}), (2, 0, {long_ago}, NULL),
             (3, 0, {long_ago}, {soon}), (4, 0, {recently}, NULL), (5, 1, {long_ago}, {recently})"
    );
    context.db.execute(&bills).await;

    let listed = context.program.run_json("sweep --dry-run").await;
    let summary: Vec<_> =
        listed.as_array().unwrap().iter().map(|order| json!([order["order_id"], order["old"]])).collect();
    assert_eq!(summary, [json!(["1", true]), json!(["2", true])]);
    context.program.try_run("sweep --all").await.assert_failed(2, "migrate");

    context.program.run("migrate").await;
    assert_eq!(context.program.run_json("sweep --dry-run").await, listed);
    assert_eq!(context.program.run_json("sweep").await["released"], 0);
    assert_eq!(context.program.run_json("sweep --all").await["released"], 2);
    assert_eq!(context.db.query_lines("SELECT state FROM bill ORDER BY id").await, ["9", "9", "0", "0", "1"]);
}

#[tokio::test]
async fn sweep_releases_nothing_while_paused() {
    let context = TestContext::without_broker(Engine::Sqlite).await;
    context.db.insert_order("A1", &[("A", 2)]).await;
    context.db.set_deadline("A1", -HOUR).await;
    context.program.run("pause").await;
    context.program.try_run("sweep").await.assert_failed(1, "paused");
    assert_eq!(context.db.get_status("A1").await, "pending");

    context.program.run("resume --grace 0s").await;
    assert_eq!(context.program.run_json("sweep").await["released"], 1);
    assert_eq!(context.db.get_stock("A").await, (10, 0));
}
