//! One `restore.NAME` section: a counter that a release restores, such as stock, points or a balance.

use std::collections::HashSet;

use super::lines::{LinesQuery, require_numeric};
use super::table::{Column, Table, add_config_key, split_name};
use crate::config::RestoreConfig;
use crate::db::catalog::Catalog;
use crate::db::template::Template;
use crate::db::{Conn, Engine, SqlType};
use crate::domain::stock::Precision;
use crate::domain::zone::Zone;
use crate::{Error, Result};

#[derive(Debug)]
pub struct Restore {
    pub name: String,
    pub lines: Vec<LinesQuery>,
    pub table: Table,
    pub key: Vec<Column>,
    pub raise: Vec<Column>,
    pub lower: Option<Column>,
    /// Decreased like `lower`, but they stop at zero instead of limiting the quantity.
    pub also_lower: Vec<Column>,
    pub set: Option<Template>,
    /// The coarsest precision among the quantity and the counters.
    pub precision: Precision,
    /// The number of fractional digits that every counter stores without rounding.
    pub scale: i64,
}

impl Restore {
    pub async fn validate(
        conn: &mut Conn<'_>,
        name: &str,
        config: &RestoreConfig,
        order_id: &Column,
        zone: Option<&Zone>,
    ) -> Result<Self> {
        let section = format!("restore.{name}");
        let (table, key) = Table::describe(conn, &section, &config.table, ("key", &config.key)).await?;
        let key_names: Vec<_> = config.key.iter().map(String::as_str).collect();
        let lines =
            LinesQuery::validate_all(conn, &format!("{section}.lines"), &config.lines, &key_names, true, order_id)
                .await?;
        let set =
            config.set.as_ref().map(|sql| super::parse_assignments(conn, &table, &format!("{section}.set"), sql, zone));
        let mut restore = Self {
            name: name.into(),
            raise: describe_counters(conn, &table, &format!("{section}.raise"), &config.raise).await?,
            lower: describe_counters(conn, &table, &format!("{section}.lower"), config.lower.as_slice()).await?.pop(),
            also_lower: describe_counters(conn, &table, &format!("{section}.also_lower"), &config.also_lower).await?,
            set: set.transpose()?,
            lines,
            table,
            key,
            precision: Precision::Exact,
            scale: 0,
        };
        let mut names = HashSet::new();
        if let Some(Column { name, .. }) = restore.list_counters().find(|counter| !names.insert(&counter.name)) {
            return Err(Error::Config(format!(
                "{section}: {name} is named twice. Give `raise`, `lower` and `also_lower` different columns"
            )));
        }
        // SQLite adds in floating point to any counter that is not an integer.
        let is_sqlite = conn.dialect.get_engine() == Engine::Sqlite;
        let get_precision = |counter: &Column| match counter.ty.kind {
            SqlType::Text if is_sqlite => Precision::Double,
            _ => counter.ty.precision,
        };
        let quantities = restore.lines.iter().map(|query| query.quantity.ty.precision);
        restore.precision =
            restore.list_counters().map(get_precision).chain(quantities).fold(Precision::Exact, Ord::max);
        // Binary values must have the same text form on both sides of a comparison.
        for (line, key) in restore.lines.iter_mut().flat_map(|query| query.key.iter_mut().zip(&restore.key)) {
            if (line.ty.is_binary() || line.ty.is_dynamic()) && (key.ty.is_binary() || key.ty.is_dynamic()) {
                line.ty = key.ty.clone();
            }
        }
        Ok(restore)
    }

    /// Sets `scale` from the declarations of the counters in `table`, which is the configured name.
    pub fn load_scale(&mut self, catalog: &Catalog, table: &str) {
        let relation = catalog.relations.get(&split_name(table).1.to_lowercase());
        let get_scale = |counter: &Column| match counter.ty.kind {
            SqlType::Decimal => relation
                .and_then(|relation| relation.scales.get(&counter.name.to_lowercase()))
                .map_or(i64::MAX, |scale| *scale),
            _ => 0,
        };
        self.scale = self.list_counters().map(get_scale).min().unwrap_or_default();
    }

    /// The columns that the restored quantity changes.
    pub fn list_counters(&self) -> impl Iterator<Item = &Column> {
        self.raise.iter().chain(&self.lower).chain(&self.also_lower)
    }
}

async fn describe_counters(conn: &mut Conn<'_>, table: &Table, key: &str, names: &[String]) -> Result<Vec<Column>> {
    let mut counters = Vec::new();
    for name in names {
        counters.push(table.describe_column(conn, name).await.and_then(require_numeric).map_err(add_config_key(key))?);
    }
    Ok(counters)
}
