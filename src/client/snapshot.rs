//! Prevents a caller's REPEATABLE READ transaction from updating stock based on rows that changed after its snapshot.

use crate::db::{Conn, Engine, Params};
use crate::mapping::lines::LinesQuery;
use crate::mapping::table::Column;
use crate::mapping::{Mapping, Restore};
use crate::{Error, Result};

/// Fails unless what the transaction reads about order `id` is current.
///
/// The order and its stock rows must be locked already. On MySQL this takes shared locks on the order's lines, and a
/// checkout that holds a stock row would deadlock with them.
pub async fn check_snapshot(conn: &mut Conn<'_>, mapping: &Mapping, id: &str) -> Result<()> {
    match conn.dialect.get_engine() {
        Engine::Postgres => check_isolation_level(conn, mapping).await,
        Engine::MySql => {
            for restore in &mapping.restores {
                for lines in restore.lines.iter().filter(|lines| lines.order.can_hold(id)) {
                    let build = |params: &mut Params| build_lines_checksum(params, restore, lines, id);
                    compare_reads(conn, &lines.config_key, id, build).await?;
                }
            }
            for rows in
                mapping.redis_actions.iter().flat_map(|action| &action.rows).filter(|rows| rows.order.can_hold(id))
            {
                let values = || rows.key.iter().chain([&rows.quantity]).map(|column| column.sql.clone());
                let build = |params: &mut Params| build_checksum(params, values(), &rows.sql, &rows.order, id);
                compare_reads(conn, &rows.config_key, id, build).await?;
            }
            // `cancel` checks `unpaid` on the current rows. `delete` cannot, because it runs after `also`.
            let unpaid = mapping.deletes_orders().then_some(&mapping.unpaid);
            let conditions: Vec<_> = mapping.also.iter().filter_map(|also| also.when.as_ref()).chain(unpaid).collect();
            if !mapping.reads_one_row && !conditions.is_empty() {
                let values = || conditions.iter().map(|condition| format!("{condition} IS TRUE"));
                let build = |params: &mut Params| {
                    let checksum = build_checksum(params, values(), &mapping.table.sql, &mapping.id, id);
                    format!("{checksum} AND {}", mapping.get_filter())
                };
                let key = if unpaid.is_some() {
                    "orders.unpaid or a condition of orders.also"
                } else {
                    "a condition of orders.also"
                };
                compare_reads(conn, key, id, build).await?;
            }
            Ok(())
        }
        Engine::Sqlite => Ok(()),
    }
}

/// No PostgreSQL statement sees a row that was inserted after the snapshot, be it a line or a payment.
/// Under SERIALIZABLE, the server itself aborts a transaction that missed a serializable edit of the lines.
async fn check_isolation_level(conn: &mut Conn<'_>, mapping: &Mapping) -> Result<()> {
    let row = conn.fetch_one("SELECT current_setting('transaction_isolation')".into(), conn.params()).await?;
    let missed = match row.text(0)? {
        "repeatable read" | "serializable" if !mapping.reads_one_row => "a payment in another table",
        "repeatable read" if mapping.list_lines_queries().next().is_some() => "a line that was added to the order",
        _ => return Ok(()),
    };
    let level = row.text(0)?.to_uppercase();
    Err(Error::Input(format!("this call needs a READ COMMITTED transaction: in {level} it could miss {missed}")))
}

/// InnoDB runs a subquery of `SET` as a locking read of the current rows, through views and derived tables too,
/// and a subquery of `SELECT` on the snapshot.
async fn compare_reads(
    conn: &mut Conn<'_>,
    key: &str,
    id: &str,
    build_query: impl Fn(&mut Params) -> String,
) -> Result<()> {
    let mut params = conn.params();
    conn.execute(format!("SET @order_release_checksum = ({})", build_query(&mut params)), params).await?;
    let mut params = conn.params();
    let sql = format!("SELECT @order_release_checksum <=> ({})", build_query(&mut params));
    if conn.fetch_one(sql, params).await?.flag(0)? {
        return Ok(());
    }
    Err(Error::Unavailable(format!(
        "the result of {key} for order {id:?} changed after this transaction's snapshot. \
         Roll back and try again, or use READ COMMITTED"
    )))
}

/// Covers the lines and, where the key is not the primary key, the counter rows that they resolve to.
fn build_lines_checksum(params: &mut Params, restore: &Restore, lines: &LinesQuery, id: &str) -> String {
    let dialect = params.dialect;
    let to_text = |column: &Column| dialect.as_text(&column.sql, &column.ty);
    let mut values: Vec<_> = lines.key.iter().chain([&lines.quantity]).map(to_text).collect();
    let mut from = lines.sql.clone();
    if !restore.table.is_keyed_by(&restore.key) {
        let compare =
            |(key, line): (&Column, &Column)| format!("{} <=> {}", key.sql, dialect.as_type(&to_text(line), &key.ty));
        let condition: Vec<_> = restore.key.iter().zip(&lines.key).map(compare).collect();
        from = format!("{from} LEFT JOIN {} ON {}", restore.table.sql, condition.join(" AND "));
        values.extend(restore.table.key.iter().map(to_text));
    }
    build_checksum(params, values.into_iter(), &from, &lines.order, id)
}

/// A query for a checksum of `values` over the rows of `from` whose `id_column` is `id`, in any order.
fn build_checksum(
    params: &mut Params,
    values: impl Iterator<Item = String>,
    from: &str,
    id_column: &Column,
    id: &str,
) -> String {
    let values: Vec<_> = values.map(|value| format!("QUOTE({value})")).collect();
    let hash = format!("CAST(CONV(LEFT(SHA2(CONCAT_WS(',', {}), 256), 15), 16, 10) AS UNSIGNED)", values.join(", "));
    let id = params.dialect.as_type(&params.text(id), &id_column.ty);
    format!("SELECT SUM({hash}) FROM {from} WHERE {} = {id}", id_column.sql)
}
