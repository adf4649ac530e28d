//! The queries over all orders that are filtered by `order_id`: `restore.*.lines` or `redis.actions.*.rows`.

use std::collections::BTreeSet;

use rust_decimal::Decimal;

use super::table::{Column, add_config_key, build_text_columns, find_column};
use super::union;
use super::value::shorten_float;
use crate::config::StringList;
use crate::db::{Cells, Conn, Join, POSITION, Params, Row, SqlType, format_cell, template};
use crate::domain::OrderId;
use crate::{Error, Result};

/// A batch with this many lines fails and is bisected, which bounds memory, packet size and lock duration.
const MAX_LINES: usize = 15_000;

/// The quantity that one order reserved from one counter.
#[derive(Debug)]
pub struct Line {
    /// The order's index in the batch.
    pub order: usize,
    pub key: Vec<Option<String>>,
    pub quantity: Decimal,
}

#[derive(Debug)]
pub struct LinesQuery {
    pub config_key: String,
    /// The query, as a derived table.
    pub sql: String,
    pub order: Column,
    pub quantity: Column,
    pub key: Vec<Column>,
}

/// The positions in a query's select list, which are the same in each branch of a union.
struct ColumnPositions {
    order: usize,
    quantity: Option<usize>,
    key: Vec<usize>,
}

impl LinesQuery {
    /// Without `has_quantity`, each row has the quantity 1. `order_id` is the column of the orders table.
    pub async fn validate_all(
        conn: &mut Conn<'_>,
        config_key: &str,
        queries: &StringList,
        key_names: &[&str],
        has_quantity: bool,
        order_id: &Column,
    ) -> Result<Vec<Self>> {
        let mut validated = Vec::new();
        for (config_key, query) in queries.list_with_keys(config_key) {
            let sql = to_derived_table(query);
            let describe = async {
                let selected = conn.describe(&format!("SELECT * FROM {sql}")).await?;
                let find_position = |name: &str| {
                    let name = find_column(&selected, name)?;
                    Ok::<_, Error>(selected.iter().take_while(|(other, _)| other != name).count())
                };
                let positions = ColumnPositions {
                    order: find_position("order_id")?,
                    quantity: has_quantity.then(|| find_position("quantity")).transpose()?,
                    key: key_names.iter().map(|name| find_position(name)).collect::<Result<_>>()?,
                };
                let whole =
                    Self::describe(conn, config_key.clone(), sql.clone(), &selected, &positions, order_id).await?;
                match Self::describe_branches(conn, &config_key, query, &positions, order_id).await {
                    Err(error) if error.may_pass() => Err(error),
                    Ok(branches) if !branches.is_empty() => Ok(branches),
                    // The union is valid, even if one of its branches is not valid alone. `doctor` reports its scans.
                    _ => Ok(vec![whole]),
                }
            };
            validated.extend(describe.await.map_err(add_config_key(&config_key))?);
        }
        Ok(validated)
    }

    /// Returns one query for each branch of a top-level `UNION ALL`, or none if `query` has no such branches.
    async fn describe_branches(
        conn: &mut Conn<'_>,
        config_key: &str,
        query: &str,
        positions: &ColumnPositions,
        order_id: &Column,
    ) -> Result<Vec<Self>> {
        let engine = conn.dialect.get_engine();
        let (branches, mut queries) = (union::split_branches(engine, &template::to_fragment(query)), Vec::new());
        for (index, branch) in branches.iter().enumerate().filter(|_| branches.len() > 1) {
            let columns = conn.describe(branch).await?;
            let names: Vec<_> = columns.iter().map(|(name, _)| name.as_str()).collect();
            let sql = to_derived_table(&union::add_column_aliases(engine, branch, &names));
            let selected = conn.describe(&format!("SELECT * FROM {sql}")).await?;
            let config_key = format!("{config_key} (branch {} of its UNION ALL)", index + 1);
            queries.push(Self::describe(conn, config_key, sql, &selected, positions, order_id).await?);
        }
        Ok(queries)
    }

    /// `selected` are the columns of the derived table `sql`.
    async fn describe(
        conn: &mut Conn<'_>,
        config_key: String,
        sql: String,
        selected: &[(String, String)],
        positions: &ColumnPositions,
        order_id: &Column,
    ) -> Result<Self> {
        let mut order = describe_column(conn, &sql, &selected[positions.order].0).await?;
        // Binary values must have the same text form on both sides of a comparison.
        if order.ty.is_binary() && (order_id.ty.is_binary() || order_id.ty.is_dynamic()) {
            order.ty = order_id.ty.clone();
        }
        let quantity = match positions.quantity {
            Some(position) => require_numeric(describe_column(conn, &sql, &selected[position].0).await?)?,
            None => Column::describe(conn, "quantity", "1".into(), &sql).await?,
        };
        let mut key = Vec::new();
        for position in &positions.key {
            key.push(describe_column(conn, &sql, &selected[*position].0).await?);
        }
        Ok(Self { config_key, sql, order, quantity, key })
    }

    /// Selects the position in `ids`, the order's id, the quantity and the key of each line.
    pub fn build_select_sql(&self, params: &mut Params, ids: &[&str]) -> String {
        let (dialect, order) = (params.dialect, &self.order);
        let join = Join {
            rows: params.bind_rows(vec![Cells::keys(ids.iter().copied())]),
            table: self.sql.clone(),
            on: format!("{} = {}", order.sql, dialect.as_type(&format_cell(0), &order.ty)),
            is_primary_key: false,
        };
        let columns = build_text_columns(dialect, [order, &self.quantity].into_iter().chain(&self.key));
        let limit = if ids.len() > 1 { format!(" LIMIT {MAX_LINES}") } else { String::new() };
        format!("SELECT {POSITION}{columns} FROM {}{limit}", dialect.build_join(&join))
    }
}

/// Returns the lines of the orders `ids`, summed and sorted by order and key.
pub async fn read_lines(conn: &mut Conn<'_>, queries: &[LinesQuery], ids: &[&OrderId]) -> Result<Vec<Line>> {
    let (mut lines, mut inexact_orders) = (Vec::new(), BTreeSet::new());
    for query in queries {
        for (order, row) in fetch_rows(conn, query, ids).await? {
            if row.text(1)? == ids[order].as_str() {
                lines.push(parse_line(query, order, &row)?);
            } else {
                inexact_orders.insert((order, &query.config_key));
            }
        }
    }
    // A row whose `order_id` matches only by collation belongs to another order if this one has exact matches.
    // Otherwise it may belong to this order, so skipping it could lose stock.
    if let Some((order, name)) =
        inexact_orders.into_iter().find(|(order, _)| lines.iter().all(|line| line.order != *order))
    {
        let id = ids[order].as_str();
        return Err(Error::Data(format!(
            "{name} has rows for {id:?} only under another spelling that the collation treats as equal. \
             Make order_id equal orders.id exactly"
        )));
    }
    lines.sort_unstable_by(|a, b| (a.order, &a.key).cmp(&(b.order, &b.key)));
    lines.dedup_by(|next, sum| {
        let is_same_key = (next.order, &next.key) == (sum.order, &sum.key);
        if is_same_key {
            sum.quantity = sum.quantity.saturating_add(next.quantity);
        }
        is_same_key
    });
    lines.retain(|line| line.quantity > Decimal::ZERO);
    Ok(lines)
}

/// Returns each row with its order's index in `ids`.
async fn fetch_rows(conn: &mut Conn<'_>, query: &LinesQuery, ids: &[&OrderId]) -> Result<Vec<(usize, Row)>> {
    let valid_ids = ids.iter().map(|id| id.as_str()).enumerate().filter(|(_, id)| query.order.can_hold(id));
    let (indexes, ids): (Vec<_>, Vec<_>) = valid_ids.unzip();
    let mut params = conn.params();
    let rows = conn.fetch(query.build_select_sql(&mut params, &ids), params).await?;
    if ids.len() > 1 && rows.len() == MAX_LINES {
        return Err(Error::Data(format!(
            "{} returned at least {MAX_LINES} rows for {} orders",
            query.config_key,
            ids.len()
        )));
    }
    rows.into_iter().map(|row| Ok((indexes[row.get_bound_index()?], row))).collect()
}

fn parse_line(query: &LinesQuery, order: usize, row: &Row) -> Result<Line> {
    let read_part = |(index, column): (usize, &Column)| {
        Ok(row.get_optional_text(3 + index)?.map(|text| shorten_float(text, &column.ty).into_owned()))
    };
    let key = query.key.iter().enumerate().map(read_part).collect::<Result<_>>()?;
    Ok(Line { order, key, quantity: query.quantity.parse_number(row.get_optional_text(2)?)? })
}

fn to_derived_table(query: &str) -> String {
    format!("{} AS l_", super::to_expression(query))
}

async fn describe_column(conn: &mut Conn<'_>, from: &str, name: &str) -> Result<Column> {
    Column::describe(conn, name, format!("l_.{}", conn.dialect.quote_identifier(name)), from).await
}

/// Accepts text, because SQLite reports no type for an expression.
pub fn require_numeric(column: Column) -> Result<Column> {
    match column.ty.kind {
        SqlType::Uuid | SqlType::Binary | SqlType::Bytea | SqlType::TimestampTz | SqlType::Timestamp => {
            Err(Error::Config(format!(
                "{} is not a number: its type is {:?}. Use a numeric column",
                column.name, column.ty.kind
            )))
        }
        _ => Ok(column),
    }
}
