//! The statements that only the built-in tables need: placing and paying.

use std::collections::BTreeMap;

use rust_decimal::Decimal;

use crate::Result;
use crate::db::{Cells, Conn, LockWait, Namespace, SqlType};
use crate::domain::OrderId;
use crate::domain::Time;
use crate::mapping::Mapping;
use crate::mapping::lines::read_lines;
use crate::mapping::stock::{self, StockDelta};
use crate::mapping::table::Key;
use crate::release::reservations::Reservations;
use crate::storage::{log, timers};

/// Quantities by SKU, which is also the order in which stock rows are locked.
pub type Quantities = BTreeMap<Key, Decimal>;

#[derive(Debug, serde::Serialize)]
pub struct Stock {
    pub sku: String,
    pub available: i64,
    pub reserved: i64,
}

/// Locks the stock rows, and returns the first SKU with less available than `requested`.
pub async fn lock_available(conn: &mut Conn<'_>, mapping: &Mapping, requested: &Quantities) -> Result<Option<String>> {
    let restore = &mapping.restores[0];
    let skus: Vec<_> = requested.keys().collect();
    let rows = stock::lock_rows(conn, &restore.table, &skus, restore.raise.first(), LockWait::SessionDefault).await?;
    let is_sufficient = |(sku, quantity): (&Key, &Decimal), row: &Option<(Key, Decimal)>| {
        row.as_ref().is_some_and(|(found, available)| found == sku && available >= quantity)
    };
    Ok(requested
        .iter()
        .zip(&rows)
        .find(|(requested, row)| !is_sufficient(*requested, row))
        .map(|((sku, _), _)| sku[0].clone()))
}

/// Subtracts `requested` from `available` in locked rows and, if `should_reserve`, adds it to `reserved`.
pub async fn subtract_available(
    conn: &mut Conn<'_>,
    mapping: &Mapping,
    requested: &Quantities,
    should_reserve: bool,
) -> Result<()> {
    let lower = |quantity: Decimal| if should_reserve { -quantity } else { Decimal::ZERO };
    let deltas: Vec<_> = requested
        .iter()
        .map(|(row, quantity)| StockDelta { row, raise: -*quantity, lower: lower(*quantity) })
        .collect();
    stock::apply_deltas(conn, mapping, &mapping.restores[0], &deltas, Time::UNIX_EPOCH).await
}

/// Locks the stock of a locked order. Returns its quantities, limited to what each SKU has in `reserved`.
pub async fn lock_reserved(conn: &mut Conn<'_>, mapping: &Mapping, id: &OrderId) -> Result<Quantities> {
    let reservations = Reservations::read(conn, &mapping.restores[0], &[id]).await?;
    let mut locks = reservations.lock(conn, LockWait::SessionDefault).await?;
    for (line, row) in &reservations.lines {
        locks.restore_quantity(line, *row);
    }
    Ok(locks.list_deltas().map(|delta| (delta.row.clone(), delta.lower)).collect())
}

/// Subtracts `quantities` from `reserved` in locked rows.
pub async fn subtract_reserved(conn: &mut Conn<'_>, mapping: &Mapping, quantities: &Quantities) -> Result<()> {
    let deltas: Vec<_> =
        quantities.iter().map(|(row, quantity)| StockDelta { row, raise: Decimal::ZERO, lower: *quantity }).collect();
    stock::apply_deltas(conn, mapping, &mapping.restores[0], &deltas, Time::UNIX_EPOCH).await
}

pub async fn read_quantities(conn: &mut Conn<'_>, mapping: &Mapping, id: &OrderId) -> Result<Quantities> {
    let lines = read_lines(conn, &mapping.restores[0].lines, &[id]).await?;
    Ok(lines.into_iter().map(|line| (line.key.into_iter().flatten().collect(), line.quantity)).collect())
}

/// Inserts a pending order with its lines. Returns `false` if `id` exists.
pub async fn insert_order(
    conn: &mut Conn<'_>,
    id: &str,
    items: &[(&str, i64)],
    window: std::time::Duration,
) -> Result<bool> {
    let dialect = conn.dialect;
    let kind =
        if dialect.get_engine() == crate::db::Engine::Postgres { SqlType::TimestampTz } else { SqlType::Timestamp };
    let mut params = conn.params();
    let (id_param, window) = (params.text(id), params.int(window.as_micros() as i64));
    let expires = dialect.to_timestamp(&format!("({} + {window})", dialect.get_now_micros()), kind);
    let sql = dialect
        .build_insert_ignore(&format!("orders (id, status, expires_at) VALUES ({id_param}, 'pending', {expires})"));
    if conn.execute(sql, params).await? == 0 {
        return Ok(false);
    }
    let mut params = conn.params();
    let rows = params.select_rows(vec![
        Cells::keys(items.iter().map(|_| id)),
        Cells::keys(items.iter().map(|(sku, _)| *sku)),
        Cells::int(items.iter().map(|(_, quantity)| *quantity)),
    ]);
    conn.execute(format!("INSERT INTO order_items (order_id, sku, quantity) {rows}"), params).await?;
    Ok(true)
}

/// Locks an order and reads its status as it is now, at any isolation level.
pub async fn lock_status(conn: &mut Conn<'_>, id: &str) -> Result<Option<String>> {
    let mut params = conn.params();
    let sql = format!("SELECT id, status FROM orders WHERE id = {}", params.text(id));
    let row = conn
        .fetch(conn.dialect.build_locking_read(&sql, "orders", LockWait::SessionDefault, false), params)
        .await?
        .pop();
    match row {
        // MySQL ignores trailing spaces.
        Some(row) if row.text(0)? == id => Ok(Some(row.text(1)?.into())),
        _ => Ok(None),
    }
}

pub async fn mark_paid(conn: &mut Conn<'_>, id: &str) -> Result<()> {
    let mut params = conn.params();
    conn.execute(format!("UPDATE orders SET status = 'paid' WHERE id = {}", params.text(id)), params).await.map(drop)
}

pub async fn set_stock(conn: &mut Conn<'_>, sku: &str, available: i64) -> Result<()> {
    let mut params = conn.params();
    let upsert = conn
        .dialect
        .build_on_conflict("sku", &format!("available = {}", conn.dialect.build_inserted_value("available")));
    let sql = format!(
        "INSERT INTO inventory (sku, available, reserved) VALUES ({}, {}, 0) {upsert}",
        params.text(sku),
        params.int(available)
    );
    conn.execute(sql, params).await.map(drop)
}

/// Returns the stock of `sku`, or of every SKU if it is `None`.
pub async fn read_stock(conn: &mut Conn<'_>, sku: Option<&str>) -> Result<Vec<Stock>> {
    let mut params = conn.params();
    let filter = sku.map(|sku| format!("WHERE sku = {}", params.text(sku))).unwrap_or_default();
    let rows =
        conn.fetch(format!("SELECT sku, available, reserved FROM inventory {filter} ORDER BY sku"), params).await?;
    rows.iter()
        .map(|row| Ok(Stock { sku: row.text(0)?.into(), available: row.int(1)?, reserved: row.int(2)? }))
        .collect()
}

/// Whether the database holds nothing but the built-in tables and the worker's, with no order in them.
pub async fn is_unused(conn: &mut Conn<'_>) -> Result<bool> {
    for row in conn.fetch(conn.dialect.get_tables_query().into(), conn.params()).await? {
        let is_unused = match row.text(0)? {
            "orders" => conn.fetch("SELECT 1 FROM orders LIMIT 1".into(), conn.params()).await?.is_empty(),
            table => matches!(table, "inventory" | "order_items") || Namespace::is_worker_table(table),
        };
        if !is_unused {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Deletes the orders and the stock whose names start with `prefix`, and the worker's records of them.
pub async fn delete_by_prefix(conn: &mut Conn<'_>, prefix: &str) -> Result<()> {
    let [timers, log] = [timers::TABLE, log::TABLE].map(|table| conn.namespace.qualify(table));
    let owned = ["order_items", &timers, &log].map(|table| (table, "order_id"));
    for (table, column) in owned.into_iter().chain([("orders", "id"), ("inventory", "sku")]) {
        let mut params = conn.params();
        conn.execute(
            format!("DELETE FROM {table} WHERE {column} LIKE {}", params.text(&*format!("{prefix}%"))),
            params,
        )
        .await?;
    }
    Ok(())
}

/// Returns `(sku, reserved, pending)` for up to `limit` SKUs whose `reserved` differs from the sum of their pending
/// orders. A single statement reads both from one snapshot.
pub async fn find_reserved_mismatches(conn: &mut Conn<'_>, limit: usize) -> Result<Vec<(String, i64, i64)>> {
    let sql = format!(
        "SELECT inventory.sku, COALESCE(reserved, 0), COALESCE(pending, 0) FROM inventory LEFT JOIN \
         (SELECT sku, {} AS pending FROM order_items JOIN orders ON orders.id = order_id WHERE status = 'pending' GROUP BY sku) AS p \
         ON p.sku = inventory.sku WHERE COALESCE(reserved, 0) <> COALESCE(pending, 0) ORDER BY 1 LIMIT {limit}",
        conn.dialect.as_integer("SUM(quantity)")
    );
    conn.fetch(sql, conn.params())
        .await?
        .iter()
        .map(|row| Ok((row.text(0)?.into(), row.int(1)?, row.int(2)?)))
        .collect()
}
