//! Reads, locks and cancels the shop's orders.

use std::collections::HashSet;

use super::statements::build_sample_key;
use super::table::{Column, Key, build_text_columns, read_key};
use super::{AlsoStatement, Mapping, TimestampExpression};
use crate::Result;
use crate::db::template::Template;
use crate::db::{Conn, Dialect, Join, LockWait, POSITION, Params, Row};
use crate::domain::OrderId;
use crate::domain::Time;
use crate::domain::event::Object;
use crate::domain::order::Order;
use crate::domain::policy::RowState;
use crate::domain::shadow::OrderStatus;

#[derive(Debug, Clone)]
pub struct OrderRow {
    pub id: OrderId,
    pub key: Key,
    pub order: Order,
    /// The mapping's `fields`, then its `parameters`, then its `event_body`.
    values: Vec<Option<String>>,
    /// Whether the order satisfies the `when` of each `also` statement.
    also_matches: Vec<bool>,
}

/// The result of looking up an id in the shop's table.
#[derive(Debug, Clone)]
pub enum OrderLookup {
    Row(OrderRow),
    Missing,
    Unreadable(String),
}

impl OrderLookup {
    pub fn to_row_state(&self) -> RowState<'_> {
        match self {
            Self::Row(row) => RowState::Order(row.order),
            Self::Missing => RowState::Missing,
            Self::Unreadable(reason) => RowState::Unreadable(reason),
        }
    }

    pub fn as_row(&self) -> Option<&OrderRow> {
        if let Self::Row(row) = self { Some(row) } else { None }
    }
}

impl OrderRow {
    /// Returns `row` with a sample value in place of each null, or an order of sample values. A database simplifies a
    /// comparison with null, so EXPLAIN would not show the plan that other orders get.
    pub fn to_sample(row: Option<&Self>, mapping: &Mapping) -> Self {
        let get_value = |(index, column): (usize, &Column)| {
            row.and_then(|row| row.values[index].clone()).or_else(|| Some(column.get_sample_value().into()))
        };
        Self {
            id: row.map_or_else(|| OrderId::from_stored(mapping.id.get_sample_value()), |row| row.id.clone()),
            key: row.map_or_else(|| build_sample_key(&mapping.table.key), |row| row.key.clone()),
            order: Order::default(),
            values: list_value_columns(mapping).enumerate().map(get_value).collect(),
            also_matches: Vec::new(),
        }
    }

    pub fn get_event_fields<'a>(&'a self, mapping: &'a Mapping) -> Object<'a> {
        Object(
            mapping
                .fields
                .iter()
                .zip(&self.values)
                .map(|(field, value)| field.to_event_field(value.as_deref()))
                .collect(),
        )
    }

    /// The text of `event.body`, unless that is unset or null.
    pub fn get_event_body(&self, mapping: &Mapping) -> Option<&str> {
        mapping.event_body.as_ref().and(self.values.last()?.as_deref())
    }

    /// The statements that are to run when this order is released.
    pub fn list_also_statements<'a>(&'a self, mapping: &'a Mapping) -> impl Iterator<Item = &'a AlsoStatement> {
        mapping.also.iter().zip(&self.also_matches).filter_map(|(also, is_match)| is_match.then_some(also))
    }
}

/// Fails or waits while the orders table cannot be read, for example because it is locked.
pub async fn check_table_access(conn: &mut Conn<'_>, mapping: &Mapping) -> Result<()> {
    conn.fetch(format!("SELECT 1 FROM {} WHERE 1 = 0", mapping.table.sql), conn.params()).await.map(drop)
}

/// Reads the orders `ids` without locking them. Returns one result per id.
pub async fn find_orders(conn: &mut Conn<'_>, mapping: &Mapping, ids: &[&OrderId]) -> Result<Vec<OrderLookup>> {
    let valid_ids = ids.iter().enumerate().filter(|(_, id)| mapping.id.can_hold(id));
    let keys: Vec<_> = valid_ids.map(|(index, id)| (index, vec![id.to_string()])).collect();
    let keys: Vec<_> = keys.iter().map(|(index, key)| (*index, key)).collect();
    select_orders(conn, mapping, std::slice::from_ref(&mapping.id), &keys, ids, None).await
}

/// Locks `orders` by their primary keys. Returns `None` for one that was skipped or no longer exists.
///
/// Unless `mapping.reads_one_row`, a second statement reads the orders. In the locking statement, a subquery would
/// be evaluated on a snapshot from before the lock, and could report a paid order as unpaid.
pub async fn lock_orders(
    conn: &mut Conn<'_>,
    mapping: &Mapping,
    orders: &[(&OrderId, &Key)],
    wait: LockWait,
) -> Result<Vec<Option<OrderRow>>> {
    let table = &mapping.table;
    let mut keys: Vec<_> = orders.iter().map(|(_, key)| *key).enumerate().collect();
    let mut lock = Some(wait);
    if !mapping.reads_one_row {
        let mut params = conn.params();
        let join = join_filtered(&mut params, mapping, &table.key, keys.iter().map(|(_, key)| *key));
        let sql = format!("SELECT {POSITION} FROM {}", conn.dialect.build_join(&join));
        let locked = conn.fetch_locked(&sql, params, &join, wait, false).await?;
        let locked = locked.iter().map(Row::get_bound_index).collect::<Result<HashSet<_>>>()?;
        keys.retain(|(index, _)| locked.contains(index));
        // In a caller's REPEATABLE READ transaction, only a locking read sees the row as it is now.
        lock = lock.filter(|wait| matches!(wait, LockWait::SessionDefault));
    }
    let ids: Vec<_> = orders.iter().map(|(id, _)| *id).collect();
    let lookups = select_orders(conn, mapping, &table.key, &keys, &ids, lock).await?;
    Ok(lookups.into_iter().map(|lookup| if let OrderLookup::Row(row) = lookup { Some(row) } else { None }).collect())
}

/// Reads the rows whose `key_columns` equal `keys`. Each key is paired with its index in `ids`.
async fn select_orders(
    conn: &mut Conn<'_>,
    mapping: &Mapping,
    key_columns: &[Column],
    keys: &[(usize, &Key)],
    ids: &[&OrderId],
    lock: Option<LockWait>,
) -> Result<Vec<OrderLookup>> {
    let mut lookups = vec![OrderLookup::Missing; ids.len()];
    if keys.is_empty() {
        return Ok(lookups);
    }
    conn.reject_hidden_rows();
    let (dialect, table) = (conn.dialect, &mapping.table);
    let first_value = 8 + table.key.len();
    let first_condition = first_value + list_value_columns(mapping).count();
    let mut params = conn.params();
    let join = join_filtered(&mut params, mapping, key_columns, keys.iter().map(|(_, key)| *key));
    let sql = build_select_sql(dialect, mapping, &join);
    let rows = match lock {
        Some(wait) => conn.fetch_locked(&sql, params, &join, wait, false).await?,
        None => conn.fetch(sql, params).await?,
    };
    if let Some(row) = rows.first() {
        TimestampExpression::verify_types(
            mapping.created.iter().chain(&mapping.deadline),
            dialect,
            row,
            first_condition + mapping.also.len(),
        )?;
    }
    for row in rows {
        let index = keys[row.get_bound_index()?].0;
        // The comparison may ignore case or leading zeros. Only a row with exactly this id may be changed.
        if row.text(7)? != ids[index].as_str() {
            continue;
        }
        let created = TimestampExpression::read_time(mapping.created.as_ref(), &row, 3, None)?;
        let deadline = TimestampExpression::read_time(mapping.deadline.as_ref(), &row, 5, Some(created))?;
        let value = |(index, _)| Ok(row.get_optional_text(first_value + index)?.map(str::to_owned));
        lookups[index] = match lookups[index] {
            OrderLookup::Missing => OrderLookup::Row(OrderRow {
                id: ids[index].clone(),
                key: read_key(&row, 8, &table.key)?,
                order: Order { unpaid: row.flag(1)?, hold: row.flag(2)?, created, deadline },
                values: list_value_columns(mapping).enumerate().map(value).collect::<Result<_>>()?,
                also_matches: (0..mapping.also.len())
                    .map(|index| row.flag(first_condition + index))
                    .collect::<Result<_>>()?,
            }),
            _ => OrderLookup::Unreadable(
                "several rows have this id, so none was changed. Check orders.id, or set orders.filter".into(),
            ),
        };
    }
    Ok(lookups)
}

/// The query of [`select_orders`], without its locking clause.
pub fn build_select_sql(dialect: &dyn Dialect, mapping: &Mapping, join: &Join) -> String {
    let condition = |also: &AlsoStatement| format!(", {}", also.when.as_deref().map_or("1".into(), to_integer_flag));
    let conditions: String = mapping.also.iter().map(condition).collect();
    format!(
        "SELECT {POSITION}, {}, {}{}{}{}{conditions}{} FROM {}",
        to_integer_flag(&mapping.unpaid),
        mapping.hold.as_deref().map_or("0".into(), to_integer_flag),
        TimestampExpression::build_columns(mapping.created.as_ref(), dialect, "created"),
        TimestampExpression::build_columns(mapping.deadline.as_ref(), dialect, "deadline"),
        build_text_columns(
            dialect,
            [&mapping.id].into_iter().chain(&mapping.table.key).chain(list_value_columns(mapping))
        ),
        TimestampExpression::build_type_probes(mapping.created.iter().chain(&mapping.deadline)),
        dialect.build_join(join),
    )
}

/// The columns of [`OrderRow::values`].
fn list_value_columns(mapping: &Mapping) -> impl Iterator<Item = &Column> {
    mapping.fields.iter().chain(&mapping.parameters).chain(&mapping.event_body)
}

/// Returns the indexes of the `rows` that satisfy `condition`.
pub async fn filter_by_condition(
    conn: &mut Conn<'_>,
    mapping: &Mapping,
    rows: &[&OrderRow],
    condition: &str,
) -> Result<Vec<usize>> {
    let mut params = conn.params();
    let join = join_by_key(&mut params, mapping, rows);
    let sql =
        format!("SELECT {POSITION} FROM {} WHERE {} = 1", conn.dialect.build_join(&join), to_integer_flag(condition));
    conn.fetch(sql, params).await?.iter().map(Row::get_bound_index).collect()
}

/// Returns the status of each of `lookups`. An unreadable row counts as settled in an unknown way.
pub async fn read_statuses(
    conn: &mut Conn<'_>,
    mapping: &Mapping,
    lookups: &[&OrderLookup],
) -> Result<Vec<OrderStatus>> {
    let rows: Vec<_> = lookups.iter().filter_map(|lookup| lookup.as_row()).collect();
    let paid = mapping.paid.as_ref().filter(|_| mapping.detects_late_payments);
    let paid_indexes = match paid.filter(|_| !rows.is_empty()) {
        Some(paid) => filter_by_condition(conn, mapping, &rows, paid).await?,
        None => Vec::new(),
    };
    let paid_ids: HashSet<_> = paid_indexes.into_iter().map(|index| &rows[index].id).collect();
    let get_status = |lookup: &&OrderLookup| match lookup {
        OrderLookup::Missing => OrderStatus::Deleted,
        OrderLookup::Row(row) if paid_ids.contains(&row.id) => OrderStatus::Paid,
        OrderLookup::Row(row) if row.order.unpaid => OrderStatus::Unpaid,
        OrderLookup::Row(_) if paid.is_some() => OrderStatus::Cancelled,
        OrderLookup::Row(_) | OrderLookup::Unreadable(_) => OrderStatus::Settled,
    };
    Ok(lookups.iter().map(get_status).collect())
}

/// Joins `keys` to the `key_columns` of the rows that meet `orders.filter`.
pub fn join_filtered<'a>(
    params: &mut Params,
    mapping: &Mapping,
    key_columns: &[Column],
    keys: impl Iterator<Item = &'a Key> + Clone,
) -> Join {
    let mut join = mapping.table.join(params, key_columns, keys, Vec::new());
    join.on.extend(mapping.filter.iter().map(|filter| format!(" AND {filter}")));
    join
}

/// Joins `rows` to the orders table by `table.key`.
pub fn join_by_key(params: &mut Params, mapping: &Mapping, rows: &[&OrderRow]) -> Join {
    let mut join = mapping.table.join(params, &mapping.table.key, rows.iter().map(|row| &row.key), Vec::new());
    join.on.extend(get_key_filter(mapping).map(|filter| format!(" AND {filter}")));
    join
}

/// `orders.filter`, if rows that do not meet it may have the same `table.key` as an order.
fn get_key_filter(mapping: &Mapping) -> Option<&String> {
    mapping.filter.as_ref().filter(|_| !mapping.table.has_primary_key)
}

fn to_integer_flag(condition: &str) -> String {
    format!("CASE WHEN {condition} THEN 1 ELSE 0 END")
}

/// With `is_conditional`, the statement also checks `orders.unpaid`.
pub fn build_cancel_sql(
    params: &mut Params,
    mapping: &Mapping,
    cancel: &Template,
    rows: &[&OrderRow],
    is_conditional: bool,
    now: Time,
) -> String {
    let mut join = join_by_key(params, mapping, rows);
    if is_conditional {
        join.on = format!("{} AND {} = 1", join.on, to_integer_flag(&mapping.unpaid));
    }
    let set = cancel.fill(|_| mapping.bind_now(params, now));
    params.dialect.build_update(&join, &set)
}

/// Deletes `row`. If it is `None`, the key is null.
pub fn build_delete_sql(params: &mut Params, mapping: &Mapping, row: Option<&OrderRow>) -> String {
    let compare = |(index, column): (usize, &Column)| {
        let value = params.text(row.map(|row| row.key[index].as_str()));
        format!("{} = {}", column.sql, params.dialect.as_type(&value, &column.ty))
    };
    let conditions: Vec<_> =
        mapping.table.key.iter().enumerate().map(compare).chain(get_key_filter(mapping).cloned()).collect();
    format!("DELETE FROM {} WHERE {}", mapping.table.sql, conditions.join(" AND "))
}

/// Fills `also` with the values of `row`. If `row` is `None`, the parameters are null.
pub fn build_also_sql(
    params: &mut Params,
    mapping: &Mapping,
    also: &AlsoStatement,
    row: Option<&OrderRow>,
    now: Time,
) -> String {
    also.sql.fill(|name| match mapping.parameters.iter().position(|column| column.name == name) {
        Some(index) => {
            let value = params.text(row.and_then(|row| row.values[mapping.fields.len() + index].as_deref()));
            format!("({})", params.dialect.as_type(&value, &mapping.parameters[index].ty))
        }
        None => mapping.bind_now(params, now),
    })
}
