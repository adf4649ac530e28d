//! The queues belong to one installation at a time.

use futures_util::future::join_all;

use crate::harness::*;

on_every_engine!(second_installation_is_refused_until_it_takes_over, clone_under_another_name_is_refused);

/// Returns a second installation, with its own database, on the virtual host of `production`.
async fn create_staging(production: &TestContext) -> TestContext {
    let mut staging = TestContext::without_broker(production.db.engine).await;
    staging.program = Program::new(&staging.db.url, Some(&production.broker().url));
    staging
}

fn get_database_name(db: &Database) -> &str {
    db.url.strip_prefix("sqlite://").unwrap_or(&db.name)
}

/// Returns the URL of an account with the permissions of docs/permissions.md.
async fn create_minimal_account(broker: &Broker) -> String {
    let read = r"^order\.(watch|release\.order)\.queue$";
    broker.create_account(r"^order\.delay\.queue$", "^order-event-exchange$", read).await
}

async fn second_installation_is_refused_until_it_takes_over(engine: Engine) {
    let production = TestContext::new(engine).await;
    let staging = create_staging(&production).await;
    production.start_worker().await.stop().await;
    production.create_order("A1", HOUR).await;

    for command in ["run", "topology --apply"] {
        let output = staging.program.try_run(command).await;
        for expected in [get_database_name(&production.db), get_database_name(&staging.db), "--take-over"] {
            output.assert_failed(2, expected);
        }
    }
    let report = staging.program.try_run("doctor").await;
    assert!(report.code == Some(1) && report.stdout.contains(get_database_name(&production.db)), "{report:#?}");
    production.program.run("doctor").await;
    assert_eq!(staging.db.count_rows("order_release_timers").await, 0);
    assert_eq!(production.broker().get_queue_depth(WATCH_QUEUE).await, 1);

    staging.program.run("topology --apply --take-over").await;
    production.program.try_run("run").await.assert_failed(2, get_database_name(&staging.db));
    let _worker = staging.start_worker().await;
    production.broker().wait_until_empty(WATCH_QUEUE).await;
}

async fn clone_under_another_name_is_refused(engine: Engine) {
    let production = TestContext::new(engine).await;
    let staging = create_staging(&production).await;
    let installed_at = production.db.query_number("SELECT installed_at FROM order_release_state").await;
    staging.db.execute(&format!("UPDATE order_release_state SET installed_at = {installed_at}")).await;
    let _worker = production.start_worker().await;

    // A separate watch queue does not help: staging would still consume half of the dead letters.
    let output = staging.program.with_config("broker.watch_queue = 'staging.watch'").try_run("run").await;

    output.assert_failed(2, RELEASE_QUEUE);
    assert!(!production.broker().get("queues/{vhost}").await.to_string().contains("staging.watch"));
}

#[tokio::test]
async fn minimal_permissions_admit_the_owner_and_refuse_another_installation() {
    let production = TestContext::new(Engine::Postgres).await;
    let staging = create_staging(&production).await;
    let url = create_minimal_account(production.broker()).await;
    let minimal = production.program.with_env("AMQP_URL", &url);

    production.program.without_env("DATABASE_URL").run("topology --apply").await;
    minimal.start_worker().await.stop().await;
    let report = minimal.run("doctor").await.stdout;
    assert!(report.contains("no owner is recorded"), "{report}");

    production.program.run("topology --apply").await;
    let proxy = Proxy::start(&production.db.url).await;
    let _worker = minimal.with_env("DATABASE_URL", &proxy.url).start_worker().await;
    staging.program.with_env("AMQP_URL", &url).try_run("run").await.assert_failed(2, "another installation");
}

#[tokio::test]
async fn of_two_installations_that_start_together_exactly_one_is_admitted() {
    let first = TestContext::new(Engine::Sqlite).await;
    let second = create_staging(&first).await;

    let workers = [&first, &second, &first, &second].map(|context| context.program.spawn());

    let is_admitted = join_all(workers.iter().map(|worker| {
        wait_for_value("a subscription or an exit", async || match worker.exit_status() {
            Some(status) => Some(status.code() != Some(2)),
            None => worker.read_output().contains("\"subscribed\"").then_some(true),
        })
    }))
    .await;
    assert!(is_admitted == [true, false, true, false] || is_admitted == [false, true, false, true], "{is_admitted:?}");
}

#[tokio::test]
async fn running_worker_stops_consuming_after_a_take_over() {
    let production = TestContext::new(Engine::Sqlite).await;
    let staging = create_staging(&production).await;
    let worker = production.start_worker().await;

    staging.program.run("topology --apply --take-over").await;

    wait_until("the worker to be unready", async || !worker.is_ready().await).await;
    production.program.run("topology --apply --take-over").await;
    worker.wait_until_ready().await;
}
