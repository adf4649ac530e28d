//! Checks for the indexes without which the worker would scan a whole table of the shop.

use super::filter::list_filter_columns;
use super::{lines_query, scans};
use crate::admin::findings::{Findings, Level};
use crate::db::{Conn, Engine, template};
use crate::mapping::Mapping;
use crate::mapping::lines::LinesQuery;
use crate::mapping::table::{Column, Table, find_column};
use crate::storage::Store;
use crate::{Config, Result};

pub async fn check_indexes(findings: &mut Findings, store: &Store, config: &Config) -> Result<()> {
    let finding_count = findings.findings.len();
    IndexChecker { findings, conn: store.db.connect().await? }.check_mapping(&store.mapping, config).await?;
    scans::check_scans(findings, store).await?;
    if findings.findings.len() == finding_count {
        findings.add_ok("indexes", "orders, their lines and their counters are all found by an index");
    }
    Ok(())
}

struct IndexChecker<'a, 'c> {
    findings: &'a mut Findings,
    conn: Conn<'c>,
}

/// The columns by which a table is searched.
struct Search<'a> {
    /// What searches the table, for the message.
    used_by: &'a str,
    columns: &'a [&'a str],
    /// Names that a condition restricts, such as the store. An index may start with them.
    fixed_names: &'a [&'a str],
}

impl IndexChecker<'_, '_> {
    async fn check_mapping(mut self, mapping: &Mapping, config: &Config) -> Result<()> {
        let (table, fixed_names) = (&mapping.table, &list_filter_columns(&self.conn, mapping));
        self.check_lookup("the lookup by orders.id", table, std::slice::from_ref(&mapping.id), fixed_names).await?;
        // On some engines the built-in sweep index has no plain columns, so this check would not find it.
        if config.sweep.enabled && !mapping.is_built_in {
            let columns = &list_sweep_columns(self.conn.dialect.get_engine(), mapping, config);
            self.require_index(Level::Note, table, Search { used_by: "the sweep", columns, fixed_names }).await?;
        }
        for restore in &mapping.restores {
            self.check_lookup(&format!("restore.{}.key", restore.name), &restore.table, &restore.key, &[]).await?;
        }
        for query in mapping.list_lines_queries() {
            self.check_lines_query(query).await?;
        }
        Ok(())
    }

    /// A missing index is a problem if rows are locked by `key`, because the scan then blocks the shop too.
    async fn check_lookup(&mut self, used_by: &str, table: &Table, key: &[Column], fixed_names: &[&str]) -> Result<()> {
        let level = if table.is_keyed_by(key) { Level::Problem } else { Level::Note };
        let columns = &Vec::from_iter(key.iter().map(|column| column.name.as_str()));
        self.require_index(level, table, Search { used_by, columns, fixed_names }).await
    }

    /// Only EXPLAIN checks a query whose `order_id` is not a plain column of a table.
    async fn check_lines_query(&mut self, query: &LinesQuery) -> Result<()> {
        let engine = self.conn.dialect.get_engine();
        let Some((name, column)) = lines_query::find_column_source(engine, &query.sql, &query.order.name) else {
            return Ok(());
        };
        let table = match Table::read(&mut self.conn, &name).await {
            Err(error) if error.may_pass() => return Err(error),
            Err(_) => return Ok(()),
            Ok(table) => table,
        };
        let columns = &Vec::from_iter(find_column(&table.columns, column).ok());
        let words = template::list_words(engine, &query.sql);
        let fixed_names = &Vec::from_iter(words.skip_while(|word| !word.eq_ignore_ascii_case("where")));
        self.require_index(Level::Note, &table, Search { used_by: &query.config_key, columns, fixed_names }).await
    }

    /// Adds a finding unless an index of `table` starts with one of the searched columns, after any fixed ones.
    /// A view can have no index, so only EXPLAIN checks it.
    async fn require_index(&mut self, level: Level, table: &Table, search: Search<'_>) -> Result<()> {
        let Search { used_by, columns, fixed_names } = search;
        let is_among = |names: &[&str], column: &str| names.iter().any(|name| name.eq_ignore_ascii_case(column));
        let is_usable = |index: &Vec<String>| {
            let first = index.iter().find(|column| is_among(columns, column) || !is_among(fixed_names, column));
            first.is_some_and(|column| is_among(columns, column))
        };
        if !columns.is_empty() && !table.indexes.iter().any(is_usable) && !self.is_view(table).await? {
            let message =
                format!("{} has no index on {}, so {used_by} scans the whole table", table.sql, columns.join(", "));
            self.findings.add(level, "indexes", message, self.format_create_index(table, columns));
        }
        Ok(())
    }

    async fn is_view(&mut self, table: &Table) -> Result<bool> {
        let (engine, mut params) = (self.conn.dialect.get_engine(), self.conn.params());
        let name = params.text(template::list_words(engine, &table.sql).last());
        let sql = match engine {
            Engine::Sqlite => {
                format!("SELECT 1 FROM sqlite_schema WHERE type = 'view' AND name = {name} COLLATE NOCASE")
            }
            _ => format!("SELECT 1 FROM information_schema.tables WHERE table_type = 'VIEW' AND table_name = {name}"),
        };
        Ok(table.indexes.is_empty() && !self.conn.fetch(sql, params).await?.is_empty())
    }

    fn format_create_index(&self, table: &Table, columns: &[&str]) -> String {
        let engine = self.conn.dialect.get_engine();
        let part = |column: &&str| {
            let is_unbounded =
                |(name, ty): &(String, String)| name == column && (ty.ends_with("TEXT") || ty.ends_with("BLOB"));
            let prefix = if engine == Engine::MySql && table.columns.iter().any(is_unbounded) { "(64)" } else { "" };
            self.conn.dialect.quote_identifier(column) + prefix
        };
        let parts = columns.iter().map(part).collect::<Vec<_>>().join(", ");
        if engine == Engine::Postgres {
            return format!("CREATE INDEX CONCURRENTLY ON {} ({parts});", table.sql);
        }
        let words: Vec<_> =
            template::list_words(engine, &table.sql).last().into_iter().chain(columns.iter().copied()).collect();
        let name: String = words.join("_").chars().take(64).collect();
        format!("CREATE INDEX {} ON {} ({parts});", self.conn.dialect.quote_identifier(&name), table.sql)
    }
}

/// Returns the columns of `orders.filter` and `orders.unpaid`, then the time column that the sweep compares, unless that is computed.
fn list_sweep_columns<'a>(engine: Engine, mapping: &'a Mapping, config: &Config) -> Vec<&'a str> {
    let by_age = mapping.created.as_ref().filter(|_| config.sweep.unannounced_after.is_some());
    let time = mapping.deadline.as_ref().or(by_age).filter(|time| !time.is_computed);
    let words = template::list_words(engine, &mapping.unpaid)
        .chain(time.into_iter().flat_map(|time| template::list_words(engine, &time.sql)));
    // Exclude the order's key: it appears in correlated subqueries, but does not narrow the search.
    let mut columns: Vec<_> = mapping.table.key.iter().chain([&mapping.id]).map(|key| key.name.as_str()).collect();
    let key_count = columns.len();
    for column in words.filter_map(|word| find_column(&mapping.table.columns, word).ok()) {
        if !columns.contains(&column) {
            columns.push(column);
        }
    }
    columns.split_off(key_count)
}
