//! Only the exact order is touched, whatever the type of its id.

use super::*;

on_every_engine!(
    text_ids_are_compared_as_exact_text,
    integer_ids_match_only_whole_integers,
    ids_may_be_uuids,
    id_need_not_be_the_primary_key,
    id_that_matches_several_rows_changes_nothing,
    tables_may_be_named_with_their_schema,
    ids_may_contain_quotes_and_unicode,
);
on_engines!([mysql, mysql57, mariadb]: unsigned_ids_use_all_64_bits);

async fn text_ids_are_compared_as_exact_text(engine: Engine) {
    // MySQL's default collation ignores case, so `a1` and `A1` can coexist only in a non-unique column.
    let id_type = "varchar(40)";
    let extra_columns = "serial integer PRIMARY KEY";
    let context = Tables { id_type, extra_columns, ..DEFAULT_TABLES }.create(engine, "").await;
    let ids = ["1538808276987285506", "1538808276987285507", "a1", "A1", "B1", "C1"];
    for (serial, id) in ids.iter().enumerate() {
        let serial = serial.to_string();
        insert_sale(&context, &format!("'{id}'"), id, &[("serial", &serial)]).await;
    }
    let worker = context.start_worker().await;

    let number = Message::with_body(r#"{"order_id": 1538808276987285507}"#);
    context.broker().publish(number.with_route(EXCHANGE, RELEASE_KEY)).await;
    worker.wait_for_evaluations(1, &["direct"]).await;
    evaluate_orders(&context, &worker, &["a1", "b1", "C1' OR '1' = '1"]).await;

    assert_eq!(list_cancelled_labels(&context).await, ["1538808276987285507", "a1"]);
    assert_eq!(get_stock_amounts(&context).await, ["8", "12"]);
}

async fn integer_ids_match_only_whole_integers(engine: Engine) {
    let context = DEFAULT_TABLES.create(engine, "release.park_after = '1s'").await;
    for no in ["0", "123", "9007199254740992", "9007199254740993", "9223372036854775807"] {
        insert_sale(&context, no, no, &[]).await;
    }
    let _worker = context.start_worker().await;

    let invalid_ids = ["123abc", "abc", "123.0", "9223372036854775808"];
    let ids = invalid_ids.into_iter().chain(["9007199254740993"]);
    context.broker().publish_all(ids.map(Message::direct)).await;

    assert_eq!(context.wait_for_parked(invalid_ids.len()).await.len(), invalid_ids.len());
    context.db.wait_for_cancellation("9007199254740993").await;
    assert_eq!(list_cancelled_labels(&context).await, ["9007199254740993"]);
    assert_eq!(get_stock_amounts(&context).await, ["8", "10"]);
}

async fn ids_may_be_uuids(engine: Engine) {
    const IDS: [&str; 2] = ["0198a7f2-00ff-7c3e-9a10-5be2c4d80001", "0198a7f2-00ff-7c3e-9a10-5be2c4d80002"];
    let id_types: &[&str] = match engine {
        Engine::Postgres => &["uuid"],
        Engine::Mysql | Engine::Mysql57 => &["binary(16)", "char(36)"],
        Engine::Mariadb => &["binary(16)", "uuid"],
        Engine::Sqlite => &["text", "blob"],
    };
    for &id_type in id_types {
        let context = Tables { id_type, ..DEFAULT_TABLES }.create(engine, "").await;
        for id in IDS {
            let literal = match id_type {
                "binary(16)" | "blob" => format!("x'{}'", id.replace('-', "")),
                _ => format!("'{id}'"),
            };
            insert_sale(&context, &literal, id, &[]).await;
        }
        context.subscribe_to_events().await;
        let _worker = context.start_worker().await;

        context.publish_order_created("not-a-uuid", 0).await;
        context.publish_order_created(IDS[1], 100).await;

        assert_eq!(context.wait_for_event().await["order_id"], IDS[1], "{id_type}");
        assert_eq!(list_cancelled_labels(&context).await, [IDS[1]], "{id_type}");
        assert_eq!(get_stock_amounts(&context).await, ["8", "10"], "{id_type}");
    }
}

const COMPOSITE_KEY_TABLES: Tables = Tables {
    extra_columns: "tenant integer DEFAULT 1, serial integer, PRIMARY KEY (tenant, serial)",
    ..DEFAULT_TABLES
};

async fn id_need_not_be_the_primary_key(engine: Engine) {
    let context = COMPOSITE_KEY_TABLES.create(engine, "").await;
    insert_sale(&context, "1", "named", &[("serial", "2")]).await;
    insert_sale(&context, "2", "other", &[("serial", "1")]).await;
    let worker = context.start_worker().await;
    // With no index on the id, a locking scan would stop at this row.
    let lock = "SELECT 1 FROM sale WHERE tenant = 1 AND serial = 1 FOR UPDATE";
    let _lock = match engine {
        Engine::Sqlite => None,
        _ => Some(context.db.begin(lock).await),
    };

    evaluate_orders(&context, &worker, &["1"]).await;

    assert_eq!(list_cancelled_labels(&context).await, ["named"]);
    assert_eq!(get_stock_amounts(&context).await, ["8", "10"]);
}

async fn id_that_matches_several_rows_changes_nothing(engine: Engine) {
    let context = COMPOSITE_KEY_TABLES.create(engine, "release.park_after = '1s'").await;
    insert_sale(&context, "7", "twin", &[("serial", "1")]).await;
    insert_sale(&context, "7", "twin", &[("serial", "2")]).await;
    insert_sale(&context, "8", "single", &[("serial", "3")]).await;
    let worker = context.start_worker().await;

    evaluate_orders(&context, &worker, &["7", "8"]).await;

    let parked = context.wait_for_parked(1).await;
    assert_eq!(parked[0]["id"], "7");
    assert_eq!(parked[0]["kind"], "order");
    assert_eq!(list_cancelled_labels(&context).await, ["single"]);
    assert_eq!(get_stock_amounts(&context).await, ["8", "10"]);
}

async fn tables_may_be_named_with_their_schema(engine: Engine) {
    let schema = match engine {
        Engine::Sqlite => "main".to_owned(),
        _ => unique_name(),
    };
    let mapping = format!(
        "orders.table = '{schema}.trade'
         restore.stock.table = '{schema}.bin'"
    );
    let context = DEFAULT_TABLES.create(engine, &mapping).await;
    if engine != Engine::Sqlite {
        context.db.execute(&format!("CREATE SCHEMA {schema}")).await;
    }
    let tables = format!(
        "CREATE TABLE {schema}.trade (no bigint PRIMARY KEY, state integer);
         CREATE TABLE {schema}.bin (product integer PRIMARY KEY, depot integer, amount integer);
         INSERT INTO {schema}.trade VALUES (1, 101);
         INSERT INTO {schema}.bin VALUES (1, 2, 8);
         INSERT INTO sale_line VALUES (1, 1, 2, 2)"
    );
    context.db.execute(&tables).await;
    let worker = context.start_worker().await;

    evaluate_orders(&context, &worker, &["1"]).await;

    let after = format!("SELECT state, amount FROM {schema}.trade, {schema}.bin");
    assert_eq!(context.db.query_value(&after).await, "103 10");
}

async fn ids_may_contain_quotes_and_unicode(engine: Engine) {
    let id_type = engine.select_by_dialect("varchar(255)", "varchar(255) CHARACTER SET utf8mb4", "varchar(255)");
    let context = Tables { id_type, ..DEFAULT_TABLES }.create(engine, "").await;
    let ids = ["订单-🍵", "it's", r#"{"a",b}\"#, "NULL", "50%_ :now ? $1", &"x".repeat(255)];
    for id in ids {
        let escaped = id.replace('\'', "''").replace('\\', engine.select_by_dialect(r"\", r"\\", r"\"));
        insert_sale(&context, &format!("'{escaped}'"), "odd", &[]).await;
    }
    context.subscribe_to_events().await;
    let _worker = context.start_worker().await;

    // The first message blocks the delay queue, so timers release the others, and each id is stored and read back.
    context.publish_order_created("ahead", HOUR).await;
    for id in ids {
        context.publish_order_created(id, 100).await;
        while context.wait_for_event().await["order_id"] != id {}
    }

    assert_eq!(get_stock_amounts(&context).await, ["8", "20"]);
}

async fn unsigned_ids_use_all_64_bits(engine: Engine) {
    let context = Tables { id_type: "bigint unsigned", ..DEFAULT_TABLES }.create(engine, "").await;
    for no in ["18446744073709551613", "18446744073709551614", "18446744073709551615"] {
        insert_sale(&context, no, no, &[]).await;
    }
    let worker = context.start_worker().await;

    evaluate_orders(&context, &worker, &["-1", "18446744073709551614", "18446744073709551616"]).await;

    assert_eq!(list_cancelled_labels(&context).await, ["18446744073709551614"]);
    assert_eq!(get_stock_amounts(&context).await, ["8", "10"]);
}
