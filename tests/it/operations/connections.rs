//! The worker survives server outages, but exits on an authentication failure.

use url::Url;

use crate::harness::*;

on_servers!(
    worker_waits_for_servers_that_are_not_up_yet,
    orders_received_during_a_database_outage_are_released_after_it,
    wrong_database_password_fails_without_leaking_it,
);

/// Routes the program's database and broker connections through proxies, and returns them in that order.
async fn add_proxies(mut context: TestContext) -> (TestContext, Proxy, Proxy) {
    let database = Proxy::start(&context.db.url).await;
    let broker = Proxy::start(&context.broker().url).await;
    context.program = Program::new(&database.url, Some(&broker.url)).with_config("log.level = 'debug'");
    (context, database, broker)
}

async fn assert_unready_but_healthy(worker: &Worker) {
    wait_until("the worker to be unready", async || !worker.is_ready().await).await;
    assert_eq!(worker.get("/healthz").await.0, 200);
}

#[track_caller]
fn assert_no_password(output: &str, urls: &[&str]) {
    for url in urls {
        let url = Url::parse(url).unwrap();
        let password = url.password().unwrap();
        let leak = output.lines().find(|line| line.contains(password));
        assert_eq!(leak, None, "the password of {}", url.scheme());
    }
}

async fn worker_waits_for_servers_that_are_not_up_yet(engine: Engine) {
    let (context, database, broker) = add_proxies(TestContext::new(engine).await).await;
    database.disconnect();
    broker.disconnect();

    let worker = context.program.spawn();
    database.wait_for_refusals(2).await;
    assert_unready_but_healthy(&worker).await;
    database.clear_faults();
    broker.wait_for_refusals(2).await;
    assert_unready_but_healthy(&worker).await;
    broker.clear_faults();

    worker.wait_until_ready().await;
    context.create_order("A1", 0).await;
    context.db.wait_for_cancellation("A1").await;
    assert_no_password(&worker.read_output(), &[&database.url, &broker.url]);
}

async fn orders_received_during_a_database_outage_are_released_after_it(engine: Engine) {
    let (context, database, broker) = add_proxies(TestContext::new(engine).await).await;
    let context = context.with_config("release.park_after = '1s'");
    let worker = context.start_worker().await;

    database.disconnect();
    let deadline = context.create_order("A1", 0).await;
    assert_unready_but_healthy(&worker).await;
    context.db.wait_until_time(deadline + 2 * SECOND).await;
    database.clear_faults();

    context.db.wait_for_cancellation("A1").await;
    worker.wait_until_ready().await;
    assert_eq!(worker.count_evaluations(&["park"]).await, 0);
    assert_no_password(&worker.read_output(), &[&database.url, &broker.url]);
}

#[tokio::test]
async fn timers_and_the_sweep_run_during_a_broker_outage() {
    let (context, _database, broker) = add_proxies(TestContext::new(Engine::Postgres).await).await;
    context.subscribe_to_events().await;
    let worker = context.start_worker().await;
    let ttl_end = context.create_order("by-timer", 4 * SECOND).await;
    context.wait_for_due_time("by-timer").await;

    broker.disconnect();
    assert_unready_but_healthy(&worker).await;
    context.db.insert_order("by-sweep", &[("A", 2)]).await;
    let deadline = context.db.set_deadline("by-sweep", SECOND).await;
    context.create_order("by-message", 0).await;

    context.db.assert_released_after("by-timer", ttl_end).await;
    context.db.assert_released_after("by-sweep", deadline).await;
    broker.clear_faults();
    context.db.wait_for_cancellation("by-message").await;
    while context.wait_for_event().await["order_id"] != "by-sweep" {}
}

#[tokio::test]
async fn worker_recovers_after_both_servers_are_killed_and_restarted() {
    let (postgres, rabbitmq) = tokio::join!(Server::start_dedicated("postgres"), Server::start_dedicated("rabbitmq"));
    let db = Database::create_on(Engine::Postgres, &postgres).await;
    let context = TestContext::from_parts(db, Some(Broker::create_on(&rabbitmq).await));
    let context = context.with_builtin_tables().await;
    let worker = context.start_worker().await;
    // RabbitMQ may not recover a quorum queue that was declared just before a kill, so one order goes through first.
    let deadline = context.create_order("first", 3 * SECOND).await;
    context.db.assert_released_after("first", deadline).await;
    let deadline = context.create_order("before", 2 * SECOND).await;

    tokio::join!(postgres.send_command("kill"), rabbitmq.send_command("kill"));
    assert_unready_but_healthy(&worker).await;
    tokio::join!(postgres.send_command("start"), rabbitmq.send_command("start"));

    worker.wait_until_ready().await;
    context.db.assert_released_after("before", deadline).await;
    let deadline = context.create_order("after", SECOND).await;
    context.db.assert_released_after("after", deadline).await;
    assert_eq!(context.db.get_stock("A").await, (10, 0));
}

async fn assert_wrong_password_is_refused(context: &TestContext, variable: &str, url: &str, server: &str) {
    let mut wrong = Url::parse(url).unwrap();
    wrong.set_password(Some("not-the-password")).unwrap();
    let program = context.program.with_config("log.level = 'trace'");

    let output = program.with_env(variable, wrong.as_str()).try_run("run").await;

    output.assert_failed(2, server);
    let combined_output = output.stdout + &output.stderr;
    let urls = [wrong.as_str(), &context.db.url, &context.broker().url];
    assert_no_password(&combined_output, &urls);
}

async fn wrong_database_password_fails_without_leaking_it(engine: Engine) {
    let context = TestContext::empty(engine).await;
    assert_wrong_password_is_refused(&context, "DATABASE_URL", &context.db.url, "database").await;
}

#[tokio::test]
async fn wrong_broker_password_fails_without_leaking_it() {
    let context = TestContext::empty(Engine::Postgres).await;
    assert_wrong_password_is_refused(&context, "AMQP_URL", &context.broker().url, "broker").await;
}

#[tokio::test]
async fn database_or_virtual_host_that_does_not_exist_is_an_error() {
    let context = TestContext::empty(Engine::Postgres).await;
    for (variable, url) in [("DATABASE_URL", &context.db.url), ("AMQP_URL", &context.broker().url)] {
        let program = context.program.with_env(variable, &format!("{url}typo"));
        program.try_run("run").await.assert_failed(2, "typo");
    }
}

/// On a partitioned node, `basic.cancel` hangs for 65 s, and the node keeps delivering to the consumer meanwhile.
#[tokio::test]
async fn shutdown_closes_the_connection_without_basic_cancel() {
    const BASIC_CANCEL: &[u8] = b"\x00\x3c\x00\x1e\x0dorder-release";
    let (context, _database, proxy) = add_proxies(TestContext::new(Engine::Postgres).await).await;
    let worker = context.start_worker().await;
    proxy.block_responses_after(BASIC_CANCEL);

    worker.stop().await;

    assert!(futures_util::FutureExt::now_or_never(proxy.wait_until_triggered()).is_none());
}

/// lapin keeps a connection open while it has a consumer, even one whose `basic.consume` timed out.
#[tokio::test]
async fn subscription_confirmed_after_the_timeout_receives_no_messages() {
    const BASIC_CONSUME: &[u8] = b"\x00\x3c\x00\x14\x00\x00\x19order.release.order.queue";
    let (context, _database, proxy) = add_proxies(TestContext::new(Engine::Postgres).await).await;
    proxy.block_responses_after(BASIC_CONSUME);
    let worker = context.program.spawn();
    proxy.wait_until_triggered().await;
    wait_until("the subscription to time out", async || !worker.find_log_entries("consuming failed").is_empty()).await;

    proxy.clear_faults();
    worker.wait_until_ready().await;
    let ids = context.db.insert_orders(10, &[("A", 1)]).await;
    context.broker().publish_all(ids.iter().map(|id| Message::direct(id))).await;

    context.db.wait_for_cancellations(10).await;
}
