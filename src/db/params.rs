//! The values bound to one statement.

use std::sync::Arc;

use super::bound_rows::BoundRows;
use super::{Dialect, Namespace, ROWS};
use crate::domain::Time;

/// One column of bound rows.
#[derive(Debug, Clone)]
pub enum Cells {
    /// Short text that is compared with a key.
    Keys(Vec<String>),
    Text(Vec<Option<String>>),
    Int(Vec<Option<i64>>),
}

#[derive(Debug, Clone)]
pub enum Value {
    Int(Option<i64>),
    Text(Option<String>),
    Bytes(Vec<u8>),
    /// An array, which only PostgreSQL supports.
    Array(Cells),
}

/// Each method binds a value and returns its placeholder. MySQL's placeholders are positional,
/// so values must be bound in the order in which they appear in the statement.
#[derive(Clone)]
pub struct Params {
    pub dialect: &'static dyn Dialect,
    pub namespace: Namespace,
    pub(super) values: Vec<Value>,
    /// Kept only by a dialect without `SKIP LOCKED`, whose replacement repeats a statement for ranges of the rows.
    pub(super) bound_rows: Option<Arc<BoundRows>>,
}

/// The name of a column of bound rows.
pub fn format_cell(column: usize) -> String {
    format!("{ROWS}.c{column}_")
}

impl Params {
    pub fn int(&mut self, value: impl Into<Option<i64>>) -> String {
        self.bind(Value::Int(value.into()))
    }

    pub fn time(&mut self, value: impl Into<Option<Time>>) -> String {
        self.int(value.into().map(|time| time.timestamp_micros()))
    }

    pub fn text<'a>(&mut self, value: impl Into<Option<&'a str>>) -> String {
        self.bind(Value::Text(value.into().map(str::to_owned)))
    }

    /// Binds `columns` as a derived table, whose column names come from [`format_cell`].
    pub fn bind_rows(&mut self, columns: Vec<Cells>) -> String {
        self.dialect.bind_rows(self, columns, 0)
    }

    /// Binds `columns`, and returns a SELECT of all their rows for an INSERT.
    pub fn select_rows(&mut self, columns: Vec<Cells>) -> String {
        let cells: Vec<_> = (0..columns.len()).map(format_cell).collect();
        // SQLite needs the WHERE to tell a following ON CONFLICT from a join's ON.
        format!("SELECT {} FROM {} WHERE 1 = 1", cells.join(", "), self.bind_rows(columns))
    }

    pub(super) fn bind(&mut self, value: Value) -> String {
        self.values.push(value);
        self.dialect.format_placeholder(self.values.len())
    }

    /// Binds the rows as one JSON array of arrays.
    pub(super) fn bind_json(&mut self, columns: &[Cells]) -> String {
        #[derive(serde::Serialize)]
        #[serde(untagged)]
        enum Cell<'a> {
            Text(Option<&'a str>),
            Int(Option<i64>),
        }
        let row = |index: usize| {
            let cells = columns.iter().map(|column| match column {
                Cells::Keys(keys) => Cell::Text(Some(&keys[index])),
                Cells::Text(texts) => Cell::Text(texts[index].as_deref()),
                Cells::Int(ints) => Cell::Int(ints[index]),
            });
            cells.collect::<Vec<_>>()
        };
        let rows: Vec<_> = (0..columns[0].len()).map(row).collect();
        self.bind(Value::Text(Some(serde_json::to_string(&rows).expect("text and integers serialize"))))
    }
}

impl Cells {
    /// The longest text that [`Cells::Keys`] holds on MySQL.
    pub const MAX_KEY_LENGTH: usize = 512;

    pub fn keys<'a>(keys: impl IntoIterator<Item = &'a str>) -> Self {
        Self::Keys(keys.into_iter().map(str::to_owned).collect())
    }

    pub fn text(texts: impl IntoIterator<Item = impl Into<Option<String>>>) -> Self {
        Self::Text(texts.into_iter().map(Into::into).collect())
    }

    pub fn int(ints: impl IntoIterator<Item = impl Into<Option<i64>>>) -> Self {
        Self::Int(ints.into_iter().map(Into::into).collect())
    }

    pub fn time(times: impl IntoIterator<Item = impl Into<Option<Time>>>) -> Self {
        Self::int(times.into_iter().map(|time| time.into().map(|time| time.timestamp_micros())))
    }

    pub(super) fn len(&self) -> usize {
        match self {
            Self::Keys(keys) => keys.len(),
            Self::Text(texts) => texts.len(),
            Self::Int(ints) => ints.len(),
        }
    }
}
