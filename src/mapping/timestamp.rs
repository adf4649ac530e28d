//! `orders.created` and `orders.deadline`: their types, time zones and conversions.

use super::table::{Column, Table, add_config_key};
use crate::db::{Conn, Dialect, Engine, Params, Row, SqlType, template};
use crate::domain::zone::Zone;
use crate::domain::{Time, zone};
use crate::{Error, Result};

/// 1971-01-01. An earlier time is a sentinel for "unset", as in `Dialect::is_time_unset`.
const MIN_TIME: Time = Time::from_timestamp(365 * 24 * 60 * 60, 0).unwrap();

#[derive(Debug)]
pub struct TimestampExpression {
    pub sql: String,
    /// `TimestampTz` or `Timestamp`.
    pub kind: SqlType,
    zone: Zone,
    /// Whether `sql` is more than a column reference.
    pub is_computed: bool,
    /// The config key.
    key: String,
    /// A `Dialect::build_type_probe` for each type that `kind` was derived from, and its expected result.
    type_probes: Vec<(String, SqlType)>,
}

impl TimestampExpression {
    pub async fn validate(
        conn: &mut Conn<'_>,
        table: &Table,
        key: &str,
        sql: Option<&str>,
        zone: Option<Zone>,
    ) -> Result<Option<Self>> {
        let Some(configured_sql) = sql else { return Ok(None) };
        let column = Column::describe(conn, key, super::to_expression(configured_sql), &table.sql)
            .await
            .map_err(add_config_key(key))?;
        let engine = conn.dialect.get_engine();
        let has_instants = || {
            has_column_of_type(conn.dialect, table, configured_sql, SqlType::TimestampTz)
                || template::list_words(engine, configured_sql).any(|word| word.eq_ignore_ascii_case("from_unixtime"))
        };
        let kind = match (engine, column.ty.kind) {
            // MySQL types a sum with a TIMESTAMP as DATETIME, though it is in the session's zone.
            (Engine::MySql, SqlType::Timestamp)
                if has_instants() && !has_local_times(conn.dialect, table, configured_sql) =>
            {
                SqlType::TimestampTz
            }
            (Engine::Sqlite, SqlType::Text | SqlType::Decimal) => SqlType::Timestamp,
            (_, kind @ (SqlType::TimestampTz | SqlType::Timestamp)) => kind,
            _ => {
                return Err(Error::Config(format!(
                    "{key}: expected a date and time, but {configured_sql:?} has another type. \
                     Convert seconds since 1970 with to_timestamp(x), FROM_UNIXTIME(x) or datetime(x, 'unixepoch')"
                )));
            }
        };
        if kind == SqlType::Timestamp && zone.is_none() {
            return Err(build_missing_zone_error(key));
        }
        let is_computed = template::list_words(engine, configured_sql).any(|word| {
            !table.columns.iter().any(|(name, _)| name.eq_ignore_ascii_case(word)) && !table.sql.contains(word)
        }) || configured_sql.contains('+');
        let mut inputs = vec![(column.sql.clone(), column.ty.kind)];
        if is_computed && engine == Engine::MySql {
            let qualify = |name| format!("{}.{}", table.sql, conn.dialect.quote_identifier(name));
            inputs.extend(
                find_time_columns(conn.dialect, table, configured_sql).map(|(name, kind)| (qualify(name), kind)),
            );
        }
        let type_probes = inputs.iter().filter_map(|(sql, kind)| Some((conn.dialect.build_type_probe(sql)?, *kind)));
        let (type_probes, zone) = (type_probes.collect(), zone.unwrap_or(zone::get_utc()));
        Ok(Some(Self { sql: column.sql, kind, zone, is_computed, key: key.into(), type_probes }))
    }

    /// The select-list items that `verify_types` reads, each preceded by a comma.
    pub fn build_type_probes<'a>(expressions: impl Iterator<Item = &'a Self>) -> String {
        expressions.flat_map(|expression| &expression.type_probes).map(|(sql, _)| format!(", {sql}")).collect()
    }

    /// Fails if a type has changed since `validate`, because its values would be read in the wrong zone.
    /// The error is a `Fault::Outage`, so that no order is parked for it.
    pub fn verify_types<'a>(
        expressions: impl Iterator<Item = &'a Self>,
        dialect: &dyn Dialect,
        row: &Row,
        first_column: usize,
    ) -> Result<()> {
        let mut columns = first_column..;
        for Self { key, type_probes, .. } in expressions {
            for ((_, expected), column) in type_probes.iter().zip(&mut columns) {
                if dialect.read_type_probe(row, column)? != *expected {
                    return Err(Error::SchemaChanged(key.clone()));
                }
            }
        }
        Ok(())
    }

    /// The two select-list items that `read_time` reads, each preceded by a comma.
    pub fn build_columns(expression: Option<&Self>, dialect: &dyn Dialect, name: &str) -> String {
        let (micros, has_zone) = match expression {
            Some(Self { sql, kind, .. }) => (dialect.to_micros(sql, *kind), dialect.has_zone_suffix(sql)),
            None => ("NULL".into(), "0".into()),
        };
        format!(", {micros} AS {name}_, {has_zone} AS {name}_zoned_")
    }

    /// Reads the two columns from `first_column` on.
    /// For a deadline, `window_start` is `Some` of the order's creation time.
    pub fn read_time(
        expression: Option<&Self>,
        row: &Row,
        first_column: usize,
        window_start: Option<Option<Time>>,
    ) -> Result<Option<Time>> {
        let time = row.get_optional_time(first_column)?.filter(|time| *time >= MIN_TIME);
        let (Some(expression), Some(time)) = (expression, time) else { return Ok(None) };
        Ok(Some(match window_start {
            _ if expression.kind == SqlType::TimestampTz || row.flag(first_column + 1)? => time,
            Some(created) if expression.is_computed => {
                zone::resolve_computed_deadline(expression.zone, time.naive_utc(), created)
            }
            _ => zone::to_instant(expression.zone, time.naive_utc()),
        }))
    }

    /// Converts `time` to the value that `build_columns` selects for it. A local time is represented as if it were UTC.
    pub fn to_stored_time(&self, time: Time) -> Time {
        if self.kind == SqlType::Timestamp { zone::to_local_time(self.zone, time).and_utc() } else { time }
    }

    /// Compares the expression with `time`. The comparison is false for an unset time.
    pub fn compare(&self, params: &mut Params, operator: &str, time: Time) -> String {
        let micros = params.time(self.to_stored_time(time));
        let comparison = params.dialect.compare_time(&self.sql, operator, &micros, self.kind);
        if operator.starts_with('>') {
            comparison
        } else {
            format!("({comparison} AND {})", params.dialect.is_time_set(&self.sql))
        }
    }
}

/// Whether `sql` refers to a timestamp column without a zone. Always true on SQLite, which has no type with one.
pub fn has_local_times(dialect: &dyn Dialect, table: &Table, sql: &str) -> bool {
    dialect.get_engine() == Engine::Sqlite || has_column_of_type(dialect, table, sql, SqlType::Timestamp)
}

fn has_column_of_type(dialect: &dyn Dialect, table: &Table, sql: &str, kind: SqlType) -> bool {
    find_time_columns(dialect, table, sql).any(|(_, column_kind)| column_kind == kind)
}

/// The name and type of each timestamp column of `table` that `sql` refers to.
fn find_time_columns<'a>(
    dialect: &dyn Dialect,
    table: &'a Table,
    sql: &str,
) -> impl Iterator<Item = (&'a str, SqlType)> {
    let columns = table.columns.iter().map(move |(name, ty)| (name.as_str(), dialect.resolve_type(ty, "").kind));
    columns.filter(move |(name, kind)| {
        matches!(kind, SqlType::TimestampTz | SqlType::Timestamp)
            && template::list_words(dialect.get_engine(), sql).any(|word| word.eq_ignore_ascii_case(name))
    })
}

pub fn build_missing_zone_error(key: &str) -> Error {
    Error::Config(format!(
        "database.time_zone is required, because the times in {key} have no zone. \
         Set it to the zone in which the shop writes them, such as \"Asia/Shanghai\" or \"UTC\""
    ))
}
