//! Reads whole rows of a shop's table as text, and compares two readings.

use super::{RowChange, Values};
use crate::Result;
use crate::db::{Conn, Params};
use crate::mapping::Mapping;
use crate::mapping::orders::{self, OrderRow};
use crate::mapping::table::{Column, Key, NULL_PART, Table, build_text_columns, group_by_null_parts, read_key};

/// The most rows that are compared for one statement and table.
pub const MAX_ROWS: usize = 1000;

pub struct RowReader {
    pub table: Table,
    /// The columns that the account may read.
    columns: Vec<Column>,
}

#[derive(PartialEq, Eq)]
pub struct StoredRow {
    key: Key,
    pub values: Values,
}

impl RowReader {
    /// `conn` must not be in a transaction, which an unreadable column would abort.
    pub async fn describe(conn: &mut Conn<'_>, table: Table) -> Result<Self> {
        let mut columns = Vec::new();
        for (name, _) in &table.columns {
            columns.extend(ignore_permanent_error(table.describe_column(conn, name).await)?);
        }
        Ok(Self { table, columns })
    }

    pub fn get_table_name(&self) -> String {
        self.table.sql.replace(['`', '"'], "")
    }

    /// Reads an order's row. Without a primary key, rows that do not meet `orders.filter` may have the same key.
    pub async fn read_order(&self, conn: &mut Conn<'_>, mapping: &Mapping, row: &OrderRow) -> Result<Vec<StoredRow>> {
        let mut params = conn.params();
        let join = orders::join_by_key(&mut params, mapping, &[row]);
        self.select_rows(conn, &conn.dialect.build_join(&join), params).await
    }

    pub async fn read_by_keys(&self, conn: &mut Conn<'_>, keys: &[Key]) -> Result<Vec<StoredRow>> {
        let mut rows = Vec::new();
        for group in group_by_null_parts(keys.iter()) {
            let mut params = conn.params();
            let join =
                self.table.join(&mut params, &self.table.key, group.iter().map(|index| &keys[*index]), Vec::new());
            rows.extend(self.select_rows(conn, &conn.dialect.build_join(&join), params).await?);
        }
        // Two spellings of a key may name one row.
        if self.table.has_primary_key {
            rows.sort_by(|a, b| a.key.cmp(&b.key));
            rows.dedup();
        }
        Ok(rows)
    }

    /// Returns the `MAX_ROWS` rows with the highest keys, which include a new row with an auto-increment key.
    pub async fn read_last_rows(&self, conn: &mut Conn<'_>) -> Result<Vec<StoredRow>> {
        let order: Vec<_> = self.table.key.iter().map(|column| format!("{} DESC", column.sql)).collect();
        let order = if order.is_empty() { String::new() } else { format!("ORDER BY {}", order.join(", ")) };
        let mut rows =
            self.select_rows(conn, &format!("{} {order} LIMIT {MAX_ROWS}", self.table.sql), conn.params()).await?;
        rows.reverse();
        Ok(rows)
    }

    async fn select_rows(&self, conn: &mut Conn<'_>, from: &str, params: Params) -> Result<Vec<StoredRow>> {
        let key = &self.table.key;
        let sql = format!("SELECT 1{} FROM {from}", build_text_columns(conn.dialect, key.iter().chain(&self.columns)));
        let mut rows = Vec::new();
        for row in conn.fetch(sql, params).await? {
            // A column whose bytes are not UTF-8, such as a geometry, must not fail the dry run.
            let read_value = |index| row.get_optional_text(index).unwrap_or(Some("(not text)")).into();
            let values = self
                .columns
                .iter()
                .zip(1 + key.len()..)
                .map(|(column, index)| (column.name.clone(), read_value(index)));
            rows.push(StoredRow { key: read_key(&row, 1, key)?, values: values.collect() });
        }
        Ok(rows)
    }

    /// In a table without a key, an updated row is reported as deleted and inserted.
    pub fn diff_rows(&self, mut before: Vec<StoredRow>, mut after: Vec<StoredRow>) -> Vec<RowChange> {
        after.retain(|row| before.iter().position(|old| old == row).map(|index| before.remove(index)).is_none());
        let mut changes = Vec::new();
        for StoredRow { key, mut values } in after {
            let old_index = before.iter().position(|old| !key.is_empty() && old.key == key);
            let mut old_values = old_index.map(|index| before.remove(index).values);
            if let Some(old_values) = &mut old_values {
                old_values.retain(|name, value| values[name] != *value);
                values.retain(|name, _| old_values.contains_key(name));
            }
            changes.push(self.build_change(&key, old_values, Some(values)));
        }
        changes.extend(before.into_iter().map(|row| self.build_change(&row.key, Some(row.values), None)));
        changes
    }

    fn build_change(&self, key: &Key, before: Option<Values>, after: Option<Values>) -> RowChange {
        let parts = key.iter().map(|part| Some(part.as_str()).filter(|part| *part != NULL_PART).into());
        let key = self.table.key.iter().map(|column| column.name.clone()).zip(parts).collect();
        RowChange { table: self.get_table_name(), key, before, after }
    }
}

/// Converts an error to `None`, unless it is transient.
pub fn ignore_permanent_error<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.may_pass() => Err(error),
        result => Ok(result.ok()),
    }
}
