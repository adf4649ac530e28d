//! Runs the `orders.also` statements of a dry run, and reads the rows that each changes.

use std::collections::BTreeMap;

use super::rows::{MAX_ROWS, RowReader, StoredRow, ignore_permanent_error};
use super::targets::{Target, Targets, find_targets};
use super::{RowChange, Step, Values};
use crate::db::Conn;
use crate::db::template::{self, Template};
use crate::domain::Time;
use crate::mapping::orders::{self, OrderRow};
use crate::mapping::table::{Column, Key, Table, build_text_columns, read_key};
use crate::mapping::{AlsoStatement, Mapping};
use crate::release::{AlsoRunner, DirectRunner};
use crate::{Error, Result};

pub struct AlsoObserver {
    /// One for each statement of the mapping.
    pub steps: Vec<Step>,
    /// For each statement, its tables that can be read, or `None` if it must not run.
    tables: Vec<Option<Vec<ObservedTable>>>,
    /// The order's row before the release.
    pub order_values: Values,
}

struct ObservedTable {
    reader: RowReader,
    /// Selects the keys of the rows that the statement may change. Without it, the table's last rows are compared.
    key_query: Option<AlsoStatement>,
    is_insert: bool,
}

impl AlsoObserver {
    /// Removes the entries for `orders.also` from `irreversible_steps`. `conn` must not be in a transaction.
    pub async fn prepare(
        conn: &mut Conn<'_>,
        mapping: &Mapping,
        irreversible_steps: &mut BTreeMap<String, String>,
    ) -> Result<Self> {
        let (mut steps, mut tables) = (Vec::new(), Vec::new());
        for (index, also) in mapping.also.iter().enumerate() {
            let (name, sql) = (format!("orders.also[{index}]"), also.sql.fill(|name| format!(":{name}")));
            let irreversible_reason = irreversible_steps.remove(&name);
            let Targets { tables: targets, selection } = find_targets(conn.dialect.get_engine(), &sql);
            let mut observed = Vec::new();
            for target in targets {
                observed.extend(ignore_permanent_error(
                    ObservedTable::prepare(conn, mapping, &target, selection.as_deref()).await,
                )?);
            }
            tables.push(irreversible_reason.is_none().then_some(observed));
            let note = irreversible_reason.map(|reason| format!("not run in a dry run, because {reason}"));
            steps.push(Step { statement: Some(sql.trim().into()), note, ..Step::new(&name) });
        }
        Ok(Self { steps, tables, order_values: Values::new() })
    }

    /// Notes each statement that `row` does not run.
    pub fn mark_unmatched_statements(&mut self, mapping: &Mapping, row: &OrderRow) {
        for (also, step) in mapping.also.iter().zip(&mut self.steps) {
            if !row.list_also_statements(mapping).any(|matched| std::ptr::eq(matched, also)) {
                step.note = Some("not run, because the order does not meet its `when`".into());
            }
        }
    }
}

impl AlsoRunner for AlsoObserver {
    async fn run_statement(
        &mut self,
        conn: &mut Conn<'_>,
        mapping: &Mapping,
        also: &AlsoStatement,
        row: &OrderRow,
        now: Time,
    ) -> Result<u64> {
        let index = mapping.also.element_offset(also).expect("the statement belongs to the mapping");
        let step = &mut self.steps[index];
        for name in template::list_parameters(conn.dialect.get_engine(), step.statement.as_deref().unwrap_or_default())
        {
            let column =
                self.order_values.iter().find(|(column, _)| name != "now" && column.eq_ignore_ascii_case(name));
            step.parameters.extend(column.map(|(_, value)| (name.into(), value.clone())));
        }
        let Some(tables) = &self.tables[index] else { return Ok(0) };
        let mut readings = Vec::new();
        for table in tables {
            let keys = table.find_keys(conn, mapping, row, now).await?;
            readings.push((table.read_rows(conn, keys.as_deref()).await?, keys));
        }
        let row_count =
            DirectRunner.run_statement(conn, mapping, also, row, now).await.map_err(|error| match error {
                error if error.may_pass() => error,
                error => Error::Data(format!("{}: {error}", step.name)),
            })?;
        step.row_count = Some(row_count);
        for (table, (before, keys)) in tables.iter().zip(readings) {
            let after = table.read_rows(conn, keys.as_deref()).await?;
            step.changes.extend(table.diff_rows(before, after));
        }
        step.note = check_changes(&mut step.changes, row_count, tables);
        Ok(row_count)
    }
}

/// Returns a note if `changes` does not account for `row_count` rows. Removes changes that may be another's.
fn check_changes(changes: &mut Vec<RowChange>, row_count: u64, tables: &[ObservedTable]) -> Option<String> {
    let names = tables.iter().map(|table| table.reader.get_table_name()).collect::<Vec<_>>().join(", ");
    // Without a key, an updated row appears twice.
    let count_rows = |has_row: fn(&RowChange) -> bool| changes.iter().filter(|change| has_row(change)).count() as u64;
    let changed_count = count_rows(|change| change.before.is_some()).max(count_rows(|change| change.after.is_some()));
    if tables.is_empty() {
        Some("its rows are not shown, because it names no table that this account can read".into())
    } else if changed_count > row_count {
        changes.clear();
        Some(format!("its rows are not shown, because a trigger or another transaction also changed {names}"))
    } else {
        (changed_count < row_count).then(|| {
            format!("the rows of {names} that are not shown keep their values, or are not among the {MAX_ROWS} that were compared")
        })
    }
}

impl ObservedTable {
    async fn prepare(conn: &mut Conn<'_>, mapping: &Mapping, target: &Target, selection: Option<&str>) -> Result<Self> {
        let table = Table::read(conn, &target.table).await?;
        let mut observed =
            Self { reader: RowReader::describe(conn, table).await?, key_query: None, is_insert: target.is_insert };
        // PostgreSQL checks the privilege only when a query runs.
        conn.fetch(format!("SELECT 1 FROM {} LIMIT 0", observed.reader.table.sql), conn.params()).await?;
        let Some(selection) = selection.filter(|_| observed.reader.table.has_primary_key) else { return Ok(observed) };
        let qualify = |column: &Column| Column {
            sql: format!("{}.{}", target.qualifier, conn.dialect.quote_identifier(&column.name)),
            ..column.clone()
        };
        let key: Vec<_> = observed.reader.table.key.iter().map(qualify).collect();
        let sql = format!("SELECT 1{} FROM {selection} LIMIT {MAX_ROWS}", build_text_columns(conn.dialect, &key));
        let query = AlsoStatement { sql: Template::parse(conn.dialect.get_engine(), &sql), when: None };
        let sql = orders::build_also_sql(&mut conn.params(), mapping, &query, None, Time::UNIX_EPOCH);
        observed.key_query = ignore_permanent_error(conn.describe(&sql).await)?.and(Some(query));
        Ok(observed)
    }

    async fn find_keys(
        &self,
        conn: &mut Conn<'_>,
        mapping: &Mapping,
        row: &OrderRow,
        now: Time,
    ) -> Result<Option<Vec<Key>>> {
        let Some(query) = &self.key_query else { return Ok(None) };
        let mut params = conn.params();
        let rows = conn.fetch(orders::build_also_sql(&mut params, mapping, query, Some(row), now), params).await?;
        rows.iter().map(|row| read_key(row, 1, &self.reader.table.key)).collect::<Result<_>>().map(Some)
    }

    async fn read_rows(&self, conn: &mut Conn<'_>, keys: Option<&[Key]>) -> Result<Vec<StoredRow>> {
        match keys {
            Some(keys) => self.reader.read_by_keys(conn, keys).await,
            None => self.reader.read_last_rows(conn).await,
        }
    }

    fn diff_rows(&self, before: Vec<StoredRow>, after: Vec<StoredRow>) -> Vec<RowChange> {
        let is_partial = self.key_query.is_none() && before.len().max(after.len()) == MAX_ROWS;
        let mut changes = self.reader.diff_rows(before, after);
        if is_partial {
            // An insert pushes a row out of the last rows, and a delete pulls one in. Neither row has changed.
            let is_artifact = |change: &RowChange| change.after.is_none() || change.before.is_none() && !self.is_insert;
            changes.retain(|change| !is_artifact(change) && !change.key.is_empty());
        }
        changes
    }
}
