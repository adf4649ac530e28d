//! The queries of the system catalogs that migrations and the identity check need.

use crate::Result;
use crate::db::{Conn, Engine, template};

/// The column names of `table`, or none if it does not exist.
///
/// A prepared `SELECT *` would be stale: the driver and PgBouncer cache its columns across an `ALTER TABLE`.
pub async fn list_columns(conn: &mut Conn<'_>, table: &str) -> Result<Vec<String>> {
    let mut params = conn.params();
    let table = params.text(table);
    let sql = match conn.dialect.get_engine() {
        Engine::Postgres => format!(
            "SELECT attname::text FROM pg_attribute WHERE attrelid = to_regclass({table}) AND attnum > 0 AND NOT attisdropped"
        ),
        Engine::MySql => format!(
            "SELECT column_name FROM information_schema.columns WHERE table_schema = DATABASE() AND table_name = {table}"
        ),
        Engine::Sqlite => format!("SELECT name FROM pragma_table_info({table})"),
    };
    conn.fetch(sql, params).await?.iter().map(|row| row.text(0).map(str::to_owned)).collect()
}

/// Whether `orders` was created from the built-in schema, detected by details that survive a dump and added columns:
/// the index `orders_pending`, the default of `created_at`, and the collation or the constraint.
pub async fn has_built_in_definition(conn: &mut Conn<'_>) -> Result<bool> {
    let sql = match conn.dialect.get_engine() {
        Engine::Postgres => {
            "SELECT 1 FROM pg_index i \
             JOIN pg_attribute id ON id.attrelid = i.indrelid AND id.attname = 'id' \
             JOIN pg_collation c ON c.oid = id.attcollation AND c.collname = 'C' \
             JOIN pg_attribute created ON created.attrelid = i.indrelid AND created.attname = 'created_at' \
             JOIN pg_attrdef d ON d.adrelid = i.indrelid AND d.adnum = created.attnum \
             WHERE i.indrelid = to_regclass('orders') AND i.indexrelid = to_regclass('orders_pending') \
             AND pg_get_expr(d.adbin, d.adrelid) = 'clock_timestamp()'"
        }
        Engine::MySql => {
            "SELECT 1 FROM information_schema.columns WHERE table_schema = DATABASE() AND table_name = 'orders' \
             AND column_name = 'created_at' \
             AND (LOWER(column_default) LIKE '%utc_timestamp(6)%' OR column_comment = 'order-release') \
             AND EXISTS (SELECT 1 FROM information_schema.statistics WHERE table_schema = DATABASE() \
             AND table_name = 'orders' AND index_name = 'orders_pending')"
        }
        Engine::Sqlite => {
            "SELECT 1 FROM sqlite_schema WHERE name = 'orders' \
             AND instr(sql, 'DEFAULT (strftime(''%Y-%m-%d %H:%M:%f'', ''now''))') \
             AND instr(sql, 'CHECK (status IN (''pending'', ''paid'', ''cancelled''))') \
             AND EXISTS (SELECT 1 FROM sqlite_schema WHERE tbl_name = 'orders' AND name = 'orders_pending')"
        }
    };
    Ok(!conn.fetch(sql.into(), conn.params()).await?.is_empty())
}

/// Returns the canonical name of the existing table `quoted_name`. It omits the schema of the worker's tables,
/// so that it stays the same when that schema is renamed, or restored under another name.
pub async fn get_canonical_name(conn: &mut Conn<'_>, quoted_name: &str) -> Result<String> {
    let mut params = conn.params();
    let name_parts: Vec<_> = template::list_words(conn.dialect.get_engine(), quoted_name).collect();
    match conn.dialect.get_engine() {
        Engine::Postgres => {
            let sql = format!(
                "SELECT CASE WHEN n.nspname = COALESCE((SELECT s.nspname FROM pg_class w JOIN pg_namespace s \
                 ON s.oid = w.relnamespace WHERE w.oid = to_regclass('{}')), current_schema()) \
                 THEN '' ELSE n.nspname || '.' END || c.relname \
                 FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = to_regclass({})",
                conn.namespace.qualify(super::state::TABLE),
                params.text(quoted_name)
            );
            Ok(conn.fetch_one(sql, params).await?.text(0)?.into())
        }
        Engine::MySql => {
            let row = conn.fetch_one("SELECT DATABASE(), @@lower_case_table_names <> 0".into(), params).await?;
            Ok(join_name_parts(&name_parts, row.text(0)?, row.flag(1)?))
        }
        Engine::Sqlite => Ok(join_name_parts(&name_parts, "main", true)),
    }
}

fn join_name_parts(name_parts: &[&str], default_schema: &str, ignores_case: bool) -> String {
    let fold_case = |name: &str| if ignores_case { name.to_lowercase() } else { name.to_owned() };
    match name_parts {
        [schema, table] if fold_case(schema) == fold_case(default_schema) => fold_case(table),
        _ => fold_case(&name_parts.join(".")),
    }
}

/// Identifies the worker's tables among those of all servers, whichever URL leads to them. They need not exist.
pub async fn locate_tables(conn: &mut Conn<'_>) -> Result<String> {
    let state_table = conn.namespace.qualify(super::state::TABLE);
    let sql = match conn.dialect.get_engine() {
        Engine::Postgres => format!(
            "SELECT concat_ws(' ', extract(epoch FROM pg_postmaster_start_time()), current_database(), COALESCE(( \
                 SELECT nspname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
                 WHERE c.oid = to_regclass('{state_table}')), current_schema()))"
        ),
        Engine::MySql => {
            "SELECT CONCAT_WS(' ', HEX(@@hostname), @@port, @@server_id, HEX(@@datadir), HEX(DATABASE()))".into()
        }
        Engine::Sqlite => "SELECT file FROM pragma_database_list WHERE name = 'main'".into(),
    };
    Ok(format!("{} {state_table}", conn.fetch_one(sql, conn.params()).await?.text(0)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_canonical_name_omits_the_default_schema_and_folds_case_as_the_server_does() {
        assert_eq!(join_name_parts(&["shop", "Sale"], "shop", false), "Sale");
        assert_eq!(join_name_parts(&["Shop", "Sale"], "shop", false), "Shop.Sale");
        assert_eq!(join_name_parts(&["Shop", "Sale"], "shop", true), "sale");
        assert_eq!(join_name_parts(&["other", "Sale"], "shop", true), "other.sale");
    }
}
