use super::*;

const MAPPING: &str = "
    [orders]
    table = 'sale'
    id = 'no'
    unpaid = 'state = 1 AND NOT EXISTS (SELECT 1 FROM payment p WHERE p.sale_no = sale.no)'
    cancel = 'state = 3, ended = :now'
    ORDERS

    [restore.stock]
    lines = 'SELECT s.no AS order_id, l.sku, l.quantity FROM line l JOIN sale s ON s.id = l.sale_id'
    table = 'shelf'
    key = ['sku']
    raise = 'available'
    RESTORE";

fn check_mapping(engine: Engine, toml: &str, rows: &[[&str; 4]]) -> Result<(), String> {
    let config: MappingConfig = toml::from_str(toml).unwrap();
    let mut catalog = Catalog::default();
    let tables = "sale line shelf payment coupon audit order_release_log \
                  orders order_items inventory oms_order oms_order_item pms_sku_stock ums_member sms_coupon_history";
    tables.split_whitespace().for_each(|table| catalog.add_row(["table", table, "", ""]));
    rows.iter().for_each(|row| catalog.add_row(*row));
    let key_columns = vec![("sale", "no"), ("shelf", "sku")];
    check_statements(engine, &catalog, &Statements { config: &config, fields: Vec::new(), key_columns })
}

/// `expected` is a part of the reason, or empty if the mapping is batchable.
#[track_caller]
fn assert_reason(also: &str, set: &str, rows: &[[&str; 4]], expected: &str) {
    let also = if also.is_empty() { String::new() } else { format!("also = [{also:?}]") };
    let toml = MAPPING.replace("ORDERS", &also).replace("RESTORE", &format!("set = {set:?}"));
    for engine in [Engine::Postgres, Engine::MySql, Engine::Sqlite] {
        let reason = check_mapping(engine, &toml, rows).err().unwrap_or_default();
        assert!(
            reason.contains(expected) && reason.is_empty() == expected.is_empty(),
            "{also} {set} {rows:?}: {reason}"
        );
    }
}

#[test]
fn the_shipped_mappings_are_batchable() {
    for toml in [include_str!("../../../config/built-in.toml"), include_str!("../../../config/mall.toml")] {
        assert_eq!(check_mapping(Engine::MySql, toml, &[]), Ok(()));
    }
}

#[test]
fn also_must_not_access_what_another_step_writes() {
    for (also, expected) in [
        ("UPDATE coupon SET used = used - 1 WHERE id = :coupon_id", ""),
        ("INSERT INTO audit (no, sku) SELECT :no, sku FROM shelf", ""),
        ("INSERT INTO audit VALUES (:no, 'shelf available') ON CONFLICT (no) DO UPDATE SET n = 1", ""),
        ("INSERT INTO audit SELECT available FROM shelf", "orders.also reads what restore.stock writes"),
        ("INSERT INTO audit SELECT * FROM sale", "orders.also reads what orders.cancel writes"),
        ("INSERT INTO audit SELECT count(*) FROM order_release_log", "the worker"),
        ("INSERT INTO payment VALUES (:no)", "orders.unpaid reads"),
        ("DELETE FROM line WHERE sale_id = :id", "restore.stock.lines reads"),
        ("WITH x AS (DELETE FROM line RETURNING 1) SELECT 1", "restore.stock.lines reads"),
        ("UPDATE coupon c JOIN line l ON l.id = c.id SET l.quantity = 0", "restore.stock.lines reads"),
        ("UPDATE sale SET note = :note", "orders.cancel reads what orders.also writes"),
        ("SELECT refund(:no)", "calls refund"),
        ("CALL refund", "uses CALL"),
        ("INSERT INTO other.audit VALUES (1)", "schema other"),
    ] {
        assert_reason(also, "", &[], expected);
    }
}

#[test]
fn comment_that_follows_an_operator_hides_no_access() {
    let also = "also = [\"INSERT INTO audit SELECT 1 ||-- '\\n available FROM shelf -- '\"]";
    let toml = MAPPING.replace("ORDERS", also).replace("RESTORE", "");
    assert!(check_mapping(Engine::Postgres, &toml, &[]).is_err_and(|reason| reason.contains("restore.stock writes")));
}

#[test]
fn every_query_and_every_counter_of_a_section_is_analyzed() {
    for (also, expected) in [
        ("INSERT INTO audit SELECT sku FROM shelf", ""),
        ("INSERT INTO audit SELECT quota FROM shelf", "orders.also reads what restore.stock writes"),
        ("INSERT INTO audit SELECT sales FROM shelf", "orders.also reads what restore.stock writes"),
        ("DELETE FROM coupon WHERE id = :id", "restore.stock.lines[1] reads"),
    ] {
        let toml = MAPPING
            .replace("lines = ", "lines = [")
            .replace("l.sale_id'", "l.sale_id', 'SELECT order_id, sku, quantity FROM coupon']")
            .replace("'available'", "['available', 'quota']")
            .replace("ORDERS", &format!("also = [{also:?}]"))
            .replace("RESTORE", "also_lower = ['sales']");
        let reason = check_mapping(Engine::MySql, &toml, &[]).err().unwrap_or_default();
        assert!(reason.contains(expected) && reason.is_empty() == expected.is_empty(), "{also}: {reason}");
    }
}

#[test]
fn set_must_be_idempotent() {
    assert_reason("", "updated = :now, label = concat(sku, '!')", &[], "");
    assert_reason("", "version = version + 1", &[], "reads what it writes");
    assert_reason("", "a = 1, in_stock = available > 0", &[], "reads what it writes");
    assert_reason("", "sku = 1", &[], "reads what restore.stock writes");
    assert_reason("", "a = total", &[["generated", "shelf", "total", ""]], "reads what it writes");
}

#[test]
fn a_trigger_may_only_insert_into_an_unrelated_table() {
    for (table, definition, expected) in [
        ("sale", "AFTER UPDATE ON t BEGIN INSERT INTO audit VALUES (NEW.no, OLD.state); END", ""),
        ("sale", "BEFORE UPDATE ON t SET NEW.updated = now()", ""),
        ("shelf", "AFTER INSERT ON t DELETE FROM line", ""),
        ("sale", "BEFORE UPDATE ON t SET NEW.id = 1", "restore.stock.lines reads"),
        ("sale", "AFTER UPDATE ON t INSERT INTO audit SELECT max(n) + 1 FROM audit", "reads what it writes"),
        ("sale", "AFTER UPDATE ON t UPDATE audit SET last = NEW.no", "order of its executions"),
        ("sale", "AFTER UPDATE ON t EXECUTE 'DELETE FROM line'", "uses EXECUTE"),
        ("sale", "STATEMENT AFTER UPDATE ON t INSERT INTO audit VALUES (1)", "once for several orders"),
        ("shelf", "AFTER UPDATE ON t INSERT INTO audit VALUES (1)", "once for several orders"),
        ("sale", "", "no visible definition"),
    ] {
        assert_reason("", "", &[["trigger", table, "name", definition]], expected);
    }
    let recursive = ["trigger", "audit", "name", "AFTER INSERT ON t INSERT INTO audit VALUES (1)"];
    assert_reason("INSERT INTO audit VALUES (1)", "", &[recursive], "triggers deep");
}

#[test]
fn views_and_foreign_key_actions_are_followed() {
    let also = "INSERT INTO audit SELECT n FROM total";
    assert_reason(also, "", &[["view", "total", "SELECT count(*) AS n FROM coupon", ""]], "");
    assert_reason(also, "", &[["view", "total", "SELECT sum(available) AS n FROM shelf", ""]], "restore.stock writes");
    assert_reason("DELETE FROM total", "", &[["view", "total", "SELECT 1", ""]], "not a plain table");

    let cascades =
        [["cascade", "coupon", "", "audit"], ["cascade", "coupon", "id", "line"], ["cascade", "audit", "", "coupon"]];
    assert_reason("UPDATE coupon SET used = 0 WHERE id = 1", "", &cascades, "");
    assert_reason("UPDATE coupon SET id = 0", "", &cascades, "restore.stock.lines reads");
    assert_reason("DELETE FROM audit", "", &cascades, "restore.stock.lines reads");
}
