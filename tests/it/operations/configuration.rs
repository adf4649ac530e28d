//! Configuration errors fail at startup and name the key.

use crate::harness::*;

on_every_engine!(table_with_a_builtin_name_and_other_columns_is_refused_and_unchanged);

async fn create_program() -> (Database, Program) {
    let db = Database::create(Engine::Sqlite).await;
    let program = Program::new(&db.url, None);
    (db, program)
}

#[tokio::test]
async fn error_names_the_unknown_key_or_invalid_value() {
    let (_db, program) = create_program().await;
    for (key, value) in [
        ("release.graze", "1s"),
        ("release.grace", "soon"),
        ("broker.queue_type", "lazy"),
        ("database.time_zone", "Asia/Atlantis"),
        ("database.connections", "many"),
        ("message.id_pointer", "orderSn"),
        ("http.listen", "everywhere"),
    ] {
        let in_file = program.with_config(&format!("{key} = '{value}'"));
        let variable = format!("ORDER_RELEASE__{}", key.replace('.', "__").to_uppercase());
        for program in [in_file, program.with_env(&variable, value)] {
            program.try_run("run").await.assert_failed(2, key);
        }
    }
}

#[tokio::test]
async fn database_url_has_no_default() {
    let (_db, program) = create_program().await;

    let output = program.without_env("DATABASE_URL").try_run("run").await;

    output.assert_failed(2, "DATABASE_URL");
}

#[tokio::test]
async fn malformed_url_is_refused_without_showing_its_password() {
    let (_db, program) = create_program().await;
    let program = program.with_config("broker.enabled = true");
    for (variable, url, key) in [
        ("DATABASE_URL", "oracle://shop:hunter2@127.0.0.1:0/shop", "database.url"),
        ("DATABASE_URL", "postgres://shop:hunter2@127.0.0.1:port/shop", "database.url"),
        ("AMQP_URL", "http://shop:hunter2@127.0.0.1:0", "broker.url"),
        ("AMQP_URL", "amqp://shop:hunter2@127.0.0.1:port", "broker.url"),
    ] {
        let output = program.with_env(variable, url).try_run("run").await;
        output.assert_failed(2, key);
        assert!(!output.stderr.contains("hunter2"), "{output:?}");
    }
}

#[tokio::test]
async fn environment_overrides_the_file() {
    let context = TestContext::without_broker(Engine::Sqlite).await;
    let program = (context.program)
        .with_config("release.grace = '1h'\ndatabase.url = 'sqlite:///no/such/directory/shop.db'")
        .with_env("ORDER_RELEASE__RELEASE__GRACE", "1s");
    let _worker = program.start_worker().await;
    context.db.insert_order("A1", &[("A", 2)]).await;

    let deadline = context.db.set_deadline("A1", 0).await;

    context.db.assert_released_after("A1", deadline + SECOND).await;
}

async fn table_with_a_builtin_name_and_other_columns_is_refused_and_unchanged(engine: Engine) {
    let context = TestContext::from_parts(Database::create(engine).await, None);
    let existing_table = "CREATE TABLE orders (id integer PRIMARY KEY, state integer);
                  INSERT INTO orders VALUES (1, 0)";
    context.db.execute(existing_table).await;

    for command in ["migrate", "run"] {
        let output = context.program.try_run(command).await;
        output.assert_failed(2, "orders");
        output.assert_failed(2, "mapping");
    }

    assert_eq!(context.db.query_lines("SELECT * FROM orders").await, ["1 0"]);
    let mut session = context.db.get_session().await;
    assert!(session.try_query_rows("SELECT * FROM inventory").await.is_err());
}

#[tokio::test]
async fn prefixed_url_file_overrides_the_short_variable() {
    let context = TestContext::new(Engine::Sqlite).await;
    let directory = tempfile::tempdir().unwrap();
    let mut program = context.program.with_env("DATABASE_URL", "unused").with_env("AMQP_URL", "unused");
    for (section, url) in [("DATABASE", &context.db.url), ("BROKER", &context.broker().url)] {
        let path = directory.path().join(section);
        std::fs::write(&path, url).unwrap();
        program = program.with_env(&format!("ORDER_RELEASE__{section}__URL_FILE"), path.to_str().unwrap());
    }

    program.run("doctor").await;

    program.with_env("ORDER_RELEASE__DATABASE__URL", "unused").try_run("status").await.assert_failed(2, "not both");
}
