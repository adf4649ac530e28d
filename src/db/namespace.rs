//! The names of the tables that one pipeline owns.

use std::sync::Arc;

use crate::Config;

/// Starts the name of every table and index of the worker, in any namespace.
const PREFIX: &str = "order_release_";

/// The prefix of one pipeline's tables. Every connection carries one, so that no statement names such a table directly.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Namespace(Arc<str>);

impl Namespace {
    /// Neither a pipeline's name nor a table's contains `__`, so no two namespaces have an identifier in common.
    pub fn from_config(config: &Config) -> Self {
        Self(config.name.as_ref().map_or(PREFIX.into(), |name| format!("{PREFIX}{}__", name.as_str()).into()))
    }

    /// The pipeline's `name`.
    pub fn get_name(&self) -> Option<&str> {
        self.0.strip_prefix(PREFIX)?.strip_suffix("__")
    }

    /// The full name of `table`, such as `order_release_timers` for `timers`.
    pub fn qualify(&self, table: &str) -> String {
        format!("{}{table}", self.0)
    }

    /// Moves the tables and indexes of a schema file into this namespace.
    pub fn qualify_schema(&self, sql: &str) -> String {
        sql.replace(PREFIX, &self.0)
    }

    /// Whether `table` belongs to any namespace.
    pub fn is_worker_table(table: &str) -> bool {
        table.starts_with(PREFIX)
    }
}
