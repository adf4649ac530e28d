//! Locks and updates the counters that the lines of orders refer to.

use rust_decimal::Decimal;

use super::lines::Line;
use super::table::{Column, Key, NULL_PART, Table, build_text_columns, group_by_null_parts, read_key};
use super::{Mapping, Restore};
use crate::db::{Cells, Conn, Dialect, Join, LockWait, POSITION, Params, format_cell};
use crate::domain::Time;
use crate::domain::stock::Precision;
use crate::{Error, Result};

impl Line {
    /// The key of the line's counter. `None` if every part is null, or a part is invalid for its column's type.
    pub fn to_counter_key(&self, restore: &Restore) -> Option<Key> {
        self.key.iter().flatten().next()?;
        let convert_part = |(part, column): (&Option<String>, &Column)| match part {
            Some(part) => column.can_hold(part).then(|| part.clone()),
            None => Some(NULL_PART.into()),
        };
        self.key.iter().zip(&restore.key).map(convert_part).collect()
    }
}

/// A change to one row. `raise` is added to `Restore::raise` and subtracted from `Restore::also_lower`.
/// `lower` is subtracted from `Restore::lower`.
#[derive(Debug, Clone, Copy)]
pub struct StockDelta<'a> {
    pub row: &'a Key,
    pub raise: Decimal,
    pub lower: Decimal,
}

/// Returns the primary key of the row whose `key_columns` equal each of `keys`, without locking it.
pub async fn find_primary_keys(
    conn: &mut Conn<'_>,
    table: &Table,
    key_columns: &[Column],
    keys: &[&Key],
) -> Result<Vec<Option<Key>>> {
    let rows = select_rows(conn, table, key_columns, keys, None, None).await?;
    Ok(rows.into_iter().map(|row| row.map(|(key, _)| key)).collect())
}

/// Locks `rows` in that order. Returns the stored key and the `counter` value of each,
/// or `None` if it was skipped or is missing.
pub async fn lock_rows(
    conn: &mut Conn<'_>,
    table: &Table,
    rows: &[&Key],
    counter: Option<&Column>,
    wait: LockWait,
) -> Result<Vec<Option<(Key, Decimal)>>> {
    if let LockWait::Timeout(limit) = wait {
        conn.set_lock_timeout(limit).await?;
    }
    select_rows(conn, table, &table.key, rows, counter, Some(wait)).await
}

async fn select_rows(
    conn: &mut Conn<'_>,
    table: &Table,
    key_columns: &[Column],
    keys: &[&Key],
    counter: Option<&Column>,
    lock: Option<LockWait>,
) -> Result<Vec<Option<(Key, Decimal)>>> {
    let mut found = vec![None; keys.len()];
    let dialect = conn.dialect;
    for group in group_by_null_parts(keys.iter().copied()) {
        let mut params = conn.params();
        let join = table.join(&mut params, key_columns, group.iter().map(|index| keys[*index]), Vec::new());
        let sql = build_select_sql(dialect, table, &join, counter);
        let rows = match lock {
            None => conn.fetch(sql, params).await?,
            Some(wait @ LockWait::SkipLocked) => conn.fetch_locked(&sql, params, &join, wait, true).await?,
            Some(wait) => conn.fetch_locked(&format!("{sql} ORDER BY {POSITION}"), params, &join, wait, true).await?,
        };
        for row in rows {
            let count =
                counter.map(|counter| counter.parse_number(row.get_optional_text(1 + table.key.len())?)).transpose()?;
            let index = group[row.get_bound_index()?];
            if found[index].replace((read_key(&row, 1, &table.key)?, count.unwrap_or_default())).is_some() {
                return Err(Error::Data(format!(
                    "several rows of {} have the key {:?}. The restore section's key must be unique",
                    table.sql, keys[index]
                )));
            }
        }
    }
    Ok(found)
}

/// Selects the bound position, the primary key and the `counter` of each row of `join`.
pub fn build_select_sql(dialect: &dyn Dialect, table: &Table, join: &Join, counter: Option<&Column>) -> String {
    let columns = build_text_columns(dialect, table.key.iter().chain(counter));
    format!("SELECT {POSITION}{columns} FROM {}", dialect.build_join(join))
}

/// Updates rows that the transaction has locked. Each row may occur only once in `deltas`.
pub async fn apply_deltas(
    conn: &mut Conn<'_>,
    mapping: &Mapping,
    restore: &Restore,
    deltas: &[StockDelta<'_>],
    now: Time,
) -> Result<()> {
    let row_count = update_rows(conn, mapping, restore, deltas, false, now).await?;
    if row_count != deltas.len() as u64 {
        return Err(Error::Data(format!(
            "restore.{}: {row_count} rows were updated instead of {}. Check the table's triggers and policies",
            restore.name,
            deltas.len()
        )));
    }
    Ok(())
}

/// Updates rows by primary key without locking them first.
/// Returns false if a row is missing or its counter is below `lower`; the caller must then roll back.
pub async fn try_apply_deltas(
    conn: &mut Conn<'_>,
    mapping: &Mapping,
    restore: &Restore,
    deltas: &[StockDelta<'_>],
    now: Time,
) -> Result<bool> {
    Ok(update_rows(conn, mapping, restore, deltas, true, now).await? == deltas.len() as u64)
}

/// Returns the number of rows written.
async fn update_rows(
    conn: &mut Conn<'_>,
    mapping: &Mapping,
    restore: &Restore,
    deltas: &[StockDelta<'_>],
    is_conditional: bool,
    now: Time,
) -> Result<u64> {
    let mut row_count = 0;
    for group in group_by_null_parts(deltas.iter().map(|delta| delta.row)) {
        let group: Vec<_> = group.into_iter().map(|index| deltas[index]).collect();
        let mut params = conn.params();
        row_count +=
            conn.execute(build_update_sql(&mut params, mapping, restore, &group, is_conditional, now), params).await?;
    }
    Ok(row_count)
}

/// With `is_conditional`, the statement skips a row whose `lower` counter would become negative.
pub fn build_update_sql(
    params: &mut Params,
    mapping: &Mapping,
    restore: &Restore,
    deltas: &[StockDelta<'_>],
    is_conditional: bool,
    now: Time,
) -> String {
    let (dialect, table) = (params.dialect, &restore.table);
    let amounts = vec![
        to_amount_cells(deltas.iter().map(|delta| delta.raise)),
        to_amount_cells(deltas.iter().map(|delta| -delta.lower)),
    ];
    let get_amount = |counter: &Column, index: usize| match (format_cell(table.key.len() + index), &amounts[index]) {
        (integer, Cells::Int(_)) => integer,
        (text, _) if counter.ty.precision != Precision::Exact => dialect.as_type(&text, &counter.ty),
        (text, _) => dialect.as_number(&text),
    };
    // A null `raise` counter means unlimited and stays null. A null `lower` counter is zero.
    let raised = restore.raise.iter().map(|raise| (raise, format!("{} + {}", raise.sql, get_amount(raise, 0))));
    // The comparison precedes the subtraction, because a negative result is an error for an UNSIGNED column.
    let also_lowered = restore.also_lower.iter().map(|counter| {
        let (value, amount) = (&counter.sql, get_amount(counter, 0));
        (
            counter,
            format!("CASE WHEN {value} > {amount} THEN {value} - {amount} WHEN {value} > 0 THEN 0 ELSE {value} END"),
        )
    });
    let unconditional: Vec<_> = raised.chain(also_lowered).collect();
    let mut lowered =
        restore.lower.as_ref().map(|lower| (lower, format!("COALESCE({}, 0) + {}", lower.sql, get_amount(lower, 1))));
    let mut join = table.join(params, &table.key, deltas.iter().map(|delta| delta.row), amounts);
    if let Some((_, value)) = &mut lowered {
        if is_conditional {
            join.on = format!("{} AND {value} >= 0", join.on);
        }
        if restore.precision != Precision::Exact {
            // The amount may exceed the counter by a rounding error.
            *value = dialect.build_greatest(value, "0");
        }
    }
    let counters = unconditional
        .into_iter()
        .chain(lowered)
        .map(|(counter, value)| format!("{} = {value}", dialect.quote_identifier(&counter.name)));
    let set = restore.set.iter().map(|set| set.fill(|_| mapping.bind_now(params, now)));
    dialect.build_update(&join, &counters.chain(set).collect::<Vec<_>>().join(", "))
}

/// Binds the amounts as integers if all are, because databases add those much faster than decimals.
fn to_amount_cells(amounts: impl Iterator<Item = Decimal> + Clone) -> Cells {
    let to_integer =
        |amount: Decimal| i32::try_from(amount.mantissa()).ok().filter(|_| amount.scale() == 0).map(i64::from);
    match amounts.clone().map(to_integer).collect::<Option<Vec<_>>>() {
        Some(integers) => Cells::int(integers),
        None => Cells::Keys(amounts.map(|amount| amount.to_string()).collect()),
    }
}
