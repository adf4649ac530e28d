//! A shop's table as the live database describes it, and how bound keys are joined to it.

use std::collections::BTreeMap;

use crate::db::{Cells, ColumnType, Conn, Dialect, Join, Params, Row, format_cell};
use crate::{Error, Fault, Result};

/// The values of a key's columns, as text.
pub type Key = Vec<String>;

/// The part of a [`Key`] that stands for null.
pub const NULL_PART: &str = "\0NULL";

/// A column or an expression, with its type.
#[derive(Debug, Clone)]
pub struct Column {
    pub name: String,
    pub sql: String,
    pub ty: ColumnType,
}

#[derive(Debug, Clone)]
pub struct Table {
    /// The quoted name.
    pub sql: String,
    /// Each column's name, and the driver's name for its type.
    pub columns: Vec<(String, String)>,
    /// The columns of each index.
    pub indexes: Vec<Vec<String>>,
    /// The columns that rows are locked by: the primary key or, if there is none, the mapping's key.
    pub key: Vec<Column>,
    pub has_primary_key: bool,
}

/// Turns an error into a configuration error for `key`, unless it is transient.
pub fn add_config_key(key: &str) -> impl Fn(Error) -> Error {
    move |error| if error.may_pass() { error } else { Error::Config(format!("{key}: {error}")) }
}

impl Table {
    /// Describes the table `name` from the config section `section`.
    /// Also returns the columns `key`, which that section lists under `setting`.
    pub async fn describe(
        conn: &mut Conn<'_>,
        section: &str,
        name: &str,
        (setting, key): (&str, &[String]),
    ) -> Result<(Self, Vec<Column>)> {
        let table = Self::read(conn, name).await.map_err(|error| match error.fault() {
            Fault::Absent => Error::Config(format!(
                "{error}. Write its name in the case that the database stores, as schema.name if it is in another schema"
            )),
            _ => error,
        });
        let mut table = table.map_err(add_config_key(&format!("{section}.table")))?;
        let mut key_columns = Vec::new();
        for name in key {
            key_columns.push(
                table.describe_column(conn, name).await.map_err(add_config_key(&format!("{section}.{setting}")))?,
            );
        }
        if !table.has_primary_key {
            table.key.clone_from(&key_columns);
        }
        Ok((table, key_columns))
    }

    pub async fn read(conn: &mut Conn<'_>, name: &str) -> Result<Self> {
        let (schema, name) = split_name(name);
        let parts: Vec<_> = schema.into_iter().chain([name]).map(|part| conn.dialect.quote_identifier(part)).collect();
        let sql = parts.join(".");
        let columns = conn.describe(&format!("SELECT * FROM {sql}")).await?;

        let mut params = conn.params();
        if let Some(query) = conn.dialect.build_incompatibility_query(&mut params, schema, name)
            && let Some(row) = conn.fetch(query, params).await?.first()
        {
            return Err(Error::Config(row.text(0)?.into()));
        }

        let mut table = Self { sql, columns, indexes: Vec::new(), key: Vec::new(), has_primary_key: false };
        let mut params = conn.params();
        let rows = conn.fetch(conn.dialect.build_indexes_query(&mut params, schema, name), params).await?;
        for index in rows.chunk_by(|a, b| a.text(0).ok() == b.text(0).ok()) {
            let names = index.iter().map(|row| row.text(2).map(str::to_owned)).collect::<Result<Vec<_>>>()?;
            if index[0].flag(1)? {
                table.has_primary_key = true;
                for name in &names {
                    table.key.push(table.describe_column(conn, name).await?);
                }
            }
            table.indexes.push(names);
        }
        Ok(table)
    }

    pub async fn describe_column(&self, conn: &mut Conn<'_>, name: &str) -> Result<Column> {
        let name = find_column(&self.columns, name)?;
        let sql = format!("{}.{}", self.sql, conn.dialect.quote_identifier(name));
        Column::describe(conn, name, sql, &self.sql).await
    }

    /// Whether `columns` are the columns of `self.key`.
    pub fn is_keyed_by(&self, columns: &[Column]) -> bool {
        self.key.iter().map(|column| &column.name).eq(columns.iter().map(|column| &column.name))
    }

    /// Joins bound `keys` to `columns`. The `extra` cells follow those of the key.
    ///
    /// A part that is null in all `keys` is compared with `IS NULL`, which can use an index. See [`group_by_null_parts`].
    pub fn join<'a>(
        &self,
        params: &mut Params,
        columns: &[Column],
        keys: impl Iterator<Item = &'a Key> + Clone,
        extra: Vec<Cells>,
    ) -> Join {
        let (mut cells, mut conditions) = (Vec::new(), Vec::new());
        for (index, column) in columns.iter().enumerate() {
            let parts = keys.clone().map(|key| key[index].as_str());
            if parts.clone().next().is_some() && parts.clone().all(|part| part == NULL_PART) {
                cells.push(Cells::keys(parts.map(|_| "")));
                conditions.push(format!("{} IS NULL", column.sql));
            } else {
                let is_long = parts.clone().any(|part| part.len() > Cells::MAX_KEY_LENGTH);
                cells.push(if is_long { Cells::text(parts.map(str::to_owned)) } else { Cells::keys(parts) });
                conditions.push(format!(
                    "{} = {}",
                    column.sql,
                    params.dialect.as_type(&format_cell(index), &column.ty)
                ));
            }
        }
        cells.extend(extra);
        Join {
            rows: params.bind_rows(cells),
            table: self.sql.clone(),
            on: conditions.join(" AND "),
            is_primary_key: self.has_primary_key && self.is_keyed_by(columns),
        }
    }
}

impl Column {
    pub async fn describe(conn: &mut Conn<'_>, name: &str, sql: String, from: &str) -> Result<Self> {
        let described = conn.describe(&format!("SELECT {sql} FROM {from}")).await?;
        let detail = match conn.dialect.build_type_detail_query(&sql, from) {
            Some(query) => conn.fetch_one(query, conn.params()).await?.text(0)?.to_owned(),
            None => String::new(),
        };
        let ty = conn.dialect.resolve_type(described.first().map_or("", |(_, ty)| ty), &detail);
        Ok(Self { name: name.into(), sql, ty })
    }
}

/// Returns the stored name of the column `expected`. An exact match precedes a case-insensitive one.
pub fn find_column<'a>(columns: &'a [(String, String)], expected: &str) -> Result<&'a str> {
    let expected = unquote(expected);
    let names = || columns.iter().map(|(name, _)| name.as_str());
    let found =
        names().find(|name| *name == expected).or_else(|| names().find(|name| name.eq_ignore_ascii_case(expected)));
    found.ok_or_else(|| {
        Error::Config(format!("no column {expected:?} among {}", names().collect::<Vec<_>>().join(", ")))
    })
}

/// Splits a configured table name into its schema and its name, without quotes.
pub fn split_name(name: &str) -> (Option<&str>, &str) {
    match name.split_once('.') {
        Some((schema, name)) => (Some(unquote(schema)), unquote(name)),
        None => (None, unquote(name)),
    }
}

fn unquote(name: &str) -> &str {
    name.trim().trim_matches(['"', '`'])
}

/// Select-list items that cast `columns` to text, each preceded by a comma.
pub fn build_text_columns<'a>(dialect: &dyn Dialect, columns: impl IntoIterator<Item = &'a Column>) -> String {
    columns.into_iter().map(|column| format!(", {}", dialect.as_text(&column.sql, &column.ty))).collect()
}

/// Reads a key that `build_text_columns` selected, from `first_column` on.
pub fn read_key(row: &Row, first_column: usize, columns: &[Column]) -> Result<Key> {
    (first_column..first_column + columns.len())
        .map(|index| Ok(row.get_optional_text(index)?.unwrap_or(NULL_PART).to_owned()))
        .collect()
}

/// Groups the indexes of `keys` by which parts are null, so that each group can be joined in one statement.
pub fn group_by_null_parts<'a>(keys: impl Iterator<Item = &'a Key>) -> Vec<Vec<usize>> {
    let mut groups = BTreeMap::<u64, Vec<usize>>::new();
    for (index, key) in keys.enumerate() {
        let null_mask = key.iter().fold(0, |mask, part| mask << 1 | u64::from(part == NULL_PART));
        groups.entry(null_mask).or_default().push(index);
    }
    groups.into_values().collect()
}
