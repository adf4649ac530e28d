//! Generates a schema, a mapping and overdue orders that share a few stock rows.

use std::fmt;

use fastrand::Rng;

use crate::harness::{Engine, Program};

pub const FEATURE_COUNT: usize = 18;

pub const MAPPING: &str = "
    database.time_zone = 'UTC'

    [orders]
    table = 'sale'
    id = 'no'
    unpaid = 'state = 101'
    deadline = 'due'
    cancel = 'state = 103'

    [restore.stock]
    lines = 'SELECT sale_no AS order_id, product, batch, amount AS quantity FROM sale_line'
    table = 'shelf'
    key = ['product', 'batch']
    raise = 'available'";

pub struct Scenario {
    /// SQL that replaces the tables of the previous scenario.
    pub schema: String,
    /// SQL that resets the rows.
    pub rows: String,
    pub mapping: String,
    /// The ids run from 1, and have one digit so that text order is numeric order.
    pub order_count: usize,
}

impl Scenario {
    /// `features` are indexes into [`list_features`].
    pub fn generate(rng: &mut Rng, engine: Engine, features: &[usize]) -> Self {
        let (key_type, format_key): (_, fn(Engine, usize) -> String) = match rng.u8(..4) {
            0 => ("integer", |_, key| key.to_string()),
            1 => ("varchar(8)", |_, key| format!("'k{key}'")),
            2 => (engine.select_by_dialect("real", "float", "real"), |_, key| format!("{key}.1")),
            _ => (engine.select_by_dialect("bytea", "binary(3)", "blob"), |engine, key| {
                engine.select_by_dialect(format!(r"'\xff000{key}'"), format!("x'ff000{key}'"), format!("x'ff000{key}'"))
            }),
        };
        // Integers where there is one feature, so that only the feature can prevent batching.
        let number_types =
            ["integer", "decimal(12, 1)", "decimal(12, 3)", engine.select_by_dialect("real", "float", "real")];
        let mut choose_type = || if features.len() == 1 { "integer" } else { rng.choice(number_types).unwrap() };
        let (quantity_type, counter_type) = (choose_type(), choose_type());

        let mut schema = create_tables(engine, key_type, quantity_type, counter_type);
        let mut program = Program::new("", None).with_config(MAPPING);
        if rng.bool() {
            program = program.with_config("restore.stock.lower = 'reserved'");
        }
        for &index in features {
            let (mapping, sql) = &list_features(engine)[index];
            program = program.with_config(mapping);
            schema.extend((!sql.is_empty()).then(|| format!("; {sql}")));
        }

        let order_count = rng.usize(4..=6);
        let tables = ["sale_line", "hold", "shelf", "sale", "ledger", "order_release_timers", "order_release_log"];
        let mut rows: Vec<_> = tables.iter().map(|table| format!("DELETE FROM {table}")).collect();
        // Product 1 is on every order and never short. Product 4 has no stock row.
        let batches = ["", "1", "NULL", "2", "1"];
        for (product, batch) in batches.iter().enumerate().take(4).skip(1) {
            let available = if product > 1 && rng.u8(..4) == 0 { "NULL".into() } else { rng.u8(..20).to_string() };
            let reserved = if product == 1 { 99 } else { rng.u8(..9) };
            let key = format_key(engine, product);
            rows.push(format!("INSERT INTO shelf VALUES ({product}, {key}, {batch}, {available}, {reserved}, 0, 0)"));
        }
        for no in 1..=order_count {
            rows.push(format!("INSERT INTO sale (no) VALUES ({no}); INSERT INTO hold VALUES ({no})"));
            for (index, product) in [1, rng.usize(1..=4), rng.usize(1..=4)].into_iter().enumerate() {
                let fraction = if quantity_type == "integer" { 0 } else { rng.u8(..100) };
                let (key, amount) = (format_key(engine, product), format!("{}.{fraction}", rng.u8(1..5)));
                let (id, batch) = (no * 10 + index, batches[product]);
                rows.push(format!("INSERT INTO sale_line VALUES ({id}, {no}, {key}, {batch}, {amount}, {no})"));
            }
        }
        let mut mapping: toml::Table = program.to_toml().parse().unwrap();
        mapping.retain(|section, _| matches!(section, "orders" | "restore"));
        let mapping = format!("database.time_zone = 'UTC'\n{mapping}");
        Self { schema, rows: rows.join(";\n"), mapping, order_count }
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}\n{}\n{}", self.schema, self.rows, self.mapping)
    }
}

pub fn create_tables(engine: Engine, key_type: &str, quantity_type: &str, counter_type: &str) -> String {
    let drop_functions = engine.select_by_dialect(
        "DROP FUNCTION IF EXISTS get_total, on_sale_1, on_sale_2, on_sale_3, on_shelf, on_hold CASCADE;",
        "DROP FUNCTION IF EXISTS get_total;",
        "",
    );
    let time_type = engine.select_by_dialect("timestamp", "datetime", "text");
    format!(
        "{drop_functions} DROP VIEW IF EXISTS total;
         DROP TABLE IF EXISTS sale_line; DROP TABLE IF EXISTS hold; DROP TABLE IF EXISTS shelf;
         DROP TABLE IF EXISTS sale; DROP TABLE IF EXISTS ledger;
         CREATE TABLE sale (no bigint PRIMARY KEY, state integer DEFAULT 101, note integer DEFAULT 0,
             due {time_type} DEFAULT '2020-01-01 00:00:00');
         CREATE TABLE hold (id bigint PRIMARY KEY);
         CREATE TABLE sale_line (id integer PRIMARY KEY, sale_no bigint, product {key_type}, batch integer,
             amount {quantity_type}, hold_id bigint, FOREIGN KEY (hold_id) REFERENCES hold (id) ON DELETE CASCADE);
         CREATE TABLE shelf (id integer PRIMARY KEY, product {key_type}, batch integer, available {counter_type},
             reserved {counter_type}, version integer DEFAULT 0, mirror integer DEFAULT 0, UNIQUE (product, batch));
         CREATE TABLE ledger (sale_no bigint, balance integer);
         CREATE VIEW total AS SELECT sum(available) AS units FROM shelf"
    )
}

/// Each feature's mapping and SQL. All but the first two make the result depend on the order of the statements.
fn list_features(engine: Engine) -> [(String, String); FEATURE_COUNT] {
    const TOTAL: &str = "(SELECT sum(available) FROM shelf)";
    let mapping = |toml: &str| (toml.to_owned(), String::new());
    let also = |statement: &str| format!("orders.also = ['{statement}']");
    let trigger = |name, table, statement: &str| engine.create_trigger_sql(name, table, "TRUE", statement);
    let function = engine.select_by_dialect(
        format!("CREATE FUNCTION get_total() RETURNS integer LANGUAGE sql AS 'SELECT {TOTAL}::integer'"),
        format!("CREATE FUNCTION get_total() RETURNS integer READS SQL DATA RETURN {TOTAL}"),
        String::new(),
    );
    let call = engine.select_by_dialect("get_total()", "get_total()", TOTAL);
    [
        mapping("restore.stock.set = 'version = 7'"),
        (String::new(), trigger("on_sale_1", "sale", "INSERT INTO ledger VALUES (NEW.no, NEW.state)")),
        mapping(&also(&format!("INSERT INTO ledger VALUES (:no, {TOTAL})"))),
        mapping(&also("INSERT INTO ledger SELECT :no, units FROM total")),
        (also(&format!("INSERT INTO ledger VALUES (:no, {call})")), function),
        mapping(&also("INSERT INTO ledger SELECT :no, count(*) FROM sale WHERE state = 103")),
        mapping(&also("UPDATE shelf SET available = available * 2 WHERE id = 1")),
        mapping(&also("UPDATE sale SET state = 102 WHERE no = :no + 1")),
        mapping(&also("DELETE FROM hold WHERE id = :no + 1")),
        mapping(
            "orders.also = [{ when = 'NOT EXISTS (SELECT 1 FROM ledger)', run = 'INSERT INTO ledger VALUES (:no, 0)' }]",
        ),
        mapping(&format!("orders.cancel = 'state = 103, note = {TOTAL}'")),
        mapping("restore.stock.set = 'version = version + 1'"),
        mapping("restore.stock.set = 'mirror = available'"),
        mapping(
            "restore.stock.lower = 'reserved'
             [restore.twin]
             lines = 'SELECT no AS order_id, no - no + 1 AS id, no + 30 AS quantity FROM sale'
             table = 'shelf'
             key = ['id']
             lower = 'reserved'",
        ),
        (String::new(), trigger("on_sale_2", "sale", &format!("INSERT INTO ledger VALUES (NEW.no, {TOTAL})"))),
        (String::new(), trigger("on_sale_3", "sale", "UPDATE sale_line SET amount = 9 WHERE sale_no = NEW.no + 1")),
        (String::new(), trigger("on_shelf", "shelf", "INSERT INTO ledger VALUES (NEW.id, NEW.available)")),
        (
            also("UPDATE hold SET id = id WHERE id = :no"),
            trigger("on_hold", "hold", &format!("INSERT INTO ledger VALUES (NEW.id, {TOTAL})")),
        ),
    ]
}
