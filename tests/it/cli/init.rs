//! `init` prints the template and the presets.

use crate::harness::*;

/// Returns a program that fails if it loads its configuration.
fn create_unconfigured_program() -> Program {
    Program::new("no database", None).with_config("unknown_key = 1")
}

#[tokio::test]
async fn every_preset_file_is_printed_without_a_configuration() {
    let program = create_unconfigured_program();
    let unknown = program.try_run("init --preset magento").await;
    unknown.assert_failed(2, "\"magento\" is unknown");
    let mut names: Vec<_> = unknown.stderr.trim().split_once("presets are ").unwrap().1.split(", ").collect();

    let mut expected_names = Vec::new();
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/config")).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        if !["built-in", "default", "template"].contains(&name.as_str()) {
            let output = program.run(&format!("init --preset {name}")).await;
            assert_eq!(output.stdout, std::fs::read_to_string(&path).unwrap());
            expected_names.push(name);
        }
    }
    names.sort_unstable();
    expected_names.sort_unstable();
    assert_eq!(names, expected_names);
}

#[tokio::test]
async fn defaults_are_printed_without_a_configuration() {
    let output = create_unconfigured_program().run("init --defaults").await;

    let settings: toml::Table = output.stdout.parse().unwrap();
    assert_eq!(settings["http"]["listen"].as_str(), Some("127.0.0.1:7370"));
}

#[tokio::test]
async fn template_releases_an_order_with_and_without_its_optional_keys() {
    let template = create_unconfigured_program().run("init").await.stdout;
    let is_toml = |line: &&str| line.parse::<toml::Table>().is_ok();
    let uncommented = template.lines().map(|line| line.strip_prefix("# ").filter(is_toml).unwrap_or(line));
    let uncommented = uncommented.collect::<Vec<_>>().join("\n");

    for (config, expected) in [(&template, "4 10 2 1"), (&uncommented, "4 10 0 0")] {
        let context = TestContext::from_parts(Database::create(Engine::Postgres).await, None).with_config(config);
        let tables = "
            CREATE TABLE shop_order (id bigint PRIMARY KEY, status integer, coupon_id bigint,
                created_at timestamptz, pay_before timestamptz, closed_at timestamptz);
            CREATE TABLE shop_order_item (order_id bigint, sku_id bigint, quantity integer);
            CREATE TABLE shop_sku (id bigint PRIMARY KEY, stock integer, locked_stock integer);
            CREATE TABLE shop_coupon (id bigint PRIMARY KEY, used integer);
            INSERT INTO shop_order VALUES (1, 0, 5, now(), now(), NULL);
            INSERT INTO shop_order_item VALUES (1, 7, 2);
            INSERT INTO shop_sku VALUES (7, 8, 2);
            INSERT INTO shop_coupon VALUES (5, 1)";
        context.db.execute(tables).await;

        context.program.run("migrate").await;
        context.program.run("order cancel 1").await;

        let sql = "SELECT status, stock, locked_stock, used FROM shop_order, shop_sku, shop_coupon";
        assert_eq!(context.db.query_value(sql).await, expected);
    }
}
