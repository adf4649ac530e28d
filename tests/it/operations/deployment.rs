//! The worker as production runs it: over TLS, with secrets in files, through PgBouncer, and many at once.

use futures_util::future::join_all;

use crate::harness::{Broker, Database, Engine, Server, TestContext, on_engines, on_every_engine};

on_engines!([postgres, mysql]: tls_trusts_only_the_configured_ca);
on_every_engine!(concurrent_workers_start_on_an_empty_database, tables_of_a_newer_format_are_refused);

async fn tls_trusts_only_the_configured_ca(engine: Engine) {
    let arguments = format!("{} --tls", engine.name());
    let (server, rabbit) = tokio::join!(Server::start_dedicated(&arguments), Server::get_shared("rabbitmq --tls"));
    let context =
        TestContext::from_parts(Database::create_on(engine, &server).await, Some(Broker::create_on(&rabbit).await))
            .with_builtin_tables()
            .await;
    let verify = engine.select_by_dialect("sslmode=verify-full&sslrootcert", "ssl-mode=verify_identity&ssl-ca", "");
    let over_tls = |host: &str, database_ca: &str, broker_host: &str, broker_ca: &str| {
        let database =
            format!("{}?{verify}={}", context.db.url.replace("127.0.0.1", host), server.get_property(database_ca));
        let broker =
            format!("{}/{}", rabbit.get_property("tls_url").replace("localhost", broker_host), context.broker().vhost);
        let program = context.program.with_env("DATABASE_URL", &database).with_env("AMQP_URL", &broker);
        program.with_config(&format!("broker.ca_file = '{}'", rabbit.get_property(broker_ca)))
    };

    let verified_program = over_tls("localhost", "ca", "localhost", "ca");
    let worker = verified_program.start_worker().await;
    context.subscribe_to_events().await;
    context.db.insert_order("A1", &[("A", 2)]).await;
    verified_program.run("publish A1 --ttl 100ms").await;
    assert_eq!(context.wait_for_event().await["order_id"], "A1");
    worker.stop().await;
    let disabled = context.program.with_env(
        "DATABASE_URL",
        &format!("{}?sslmode={}", context.db.url, engine.select_by_dialect("disable", "disabled", "")),
    );
    for (program, expected) in [
        (&verified_program, "TLS is in use, and the certificate and host name are verified"),
        (&context.program, "TLS is in use, but the certificate is not verified"),
        (&disabled, "TLS is not in use"),
    ] {
        let report = program.try_run("doctor").await.stdout;
        assert!(report.contains(expected), "{report}");
    }

    for (program, command, setting) in [
        (over_tls("localhost", "other_ca", "localhost", "ca"), "run", "database.url"),
        (over_tls("127.0.0.1", "ca", "localhost", "ca"), "run", "database.url"),
        (over_tls("localhost", "ca", "localhost", "other_ca"), "run", "broker.url"),
        (over_tls("localhost", "ca", "127.0.0.1", "ca"), "run", "broker.url"),
        (over_tls("localhost", "ca", "localhost", "other_ca"), "publish A1", "broker.url"),
    ] {
        let refused = program.try_run(command).await;
        refused.assert_failed(2, setting);
        refused.assert_failed(2, "certificate");
    }
}

#[tokio::test]
async fn secrets_are_read_from_files() {
    let context = TestContext::new(Engine::Postgres).await;
    let directory = tempfile::tempdir().unwrap();
    let mut program = context.program.without_env("DATABASE_URL").without_env("AMQP_URL");
    for (section, url) in [("DATABASE", &context.db.url), ("BROKER", &context.broker().url)] {
        let file = directory.path().join(section);
        std::fs::write(&file, format!("{url}\n")).unwrap();
        program = program.with_env(&format!("ORDER_RELEASE__{section}__URL_FILE"), file.to_str().unwrap());
    }
    let _worker = program.start_worker().await;
    let deadline = context.create_order("A1", 100).await;
    context.db.assert_released_after("A1", deadline).await;
}

#[tokio::test]
async fn worker_runs_through_pgbouncer_in_transaction_mode() {
    let pgbouncer = Server::start_dedicated("pgbouncer").await;
    let db = Database::create_on(Engine::Postgres, &pgbouncer).await;
    let context = TestContext::from_parts(db, Some(Broker::create().await)).with_builtin_tables().await;
    let _workers = tokio::join!(context.start_worker(), context.start_worker());
    context.subscribe_to_events().await;
    for (id, n) in context.db.insert_orders(200, &[("A", 1)]).await.iter().zip(0..) {
        context.publish_order_created(id, 100 + n % 7 * 100).await;
    }
    context.db.wait_for_cancellations(200).await;
    assert_eq!(context.db.get_stock("A").await, (210, 0));
    context.wait_for_event().await;
    context.program.run("audit").await;
}

async fn concurrent_workers_start_on_an_empty_database(engine: Engine) {
    let context = TestContext::empty(engine).await;
    let workers: Vec<_> = (0..5).map(|_| context.program.spawn()).collect();
    join_all(workers.iter().map(|worker| worker.wait_until_ready())).await;
    assert_eq!(context.db.count_rows("order_release_state").await, 1);
    join_all(workers.iter().map(|worker| worker.stop())).await;
}

async fn tables_of_a_newer_format_are_refused(engine: Engine) {
    let context = TestContext::without_broker(engine).await;
    context.db.execute("UPDATE order_release_state SET version = version + 1").await;
    for command in ["run", "migrate", "status"] {
        context.program.try_run(command).await.assert_failed(2, "newer than this program");
    }
}

#[tokio::test]
async fn non_utf8_database_is_refused() {
    let context = TestContext::empty(Engine::Postgres).await;
    let latin = format!("{}_latin", context.db.name);
    context.db.execute(&format!("CREATE DATABASE {latin} ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")).await;
    let program = context.program.with_env("DATABASE_URL", &format!("{}_latin", context.db.url));
    program.try_run("run").await.assert_failed(2, "UTF8 is needed");
}
