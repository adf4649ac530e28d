//! The `[orders]` and `[restore]` sections. `crate::mapping` validates them against the live database.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{RedisActionConfig, StringList};
use crate::{Error, Result};

#[derive(Debug, Clone, Deserialize)]
pub(crate) struct MappingConfig {
    pub orders: OrdersConfig,
    pub restore: BTreeMap<String, RestoreConfig>,
    #[serde(skip)]
    pub redis_actions: BTreeMap<String, RedisActionConfig>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct OrdersConfig {
    pub table: String,
    pub id: String,
    pub filter: Option<String>,
    pub unpaid: String,
    pub hold: Option<String>,
    pub paid: Option<String>,
    pub created: Option<String>,
    pub deadline: Option<String>,
    pub cancel: Option<String>,
    #[serde(default)]
    pub delete: bool,
    #[serde(default)]
    pub also: Vec<AlsoConfig>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "expected a statement, or a table with `run` and an optional `when`"
)]
pub(crate) enum AlsoConfig {
    Always(String),
    Table { when: Option<String>, run: String },
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a section with a name of its own, such as [restore.stock]")]
pub(crate) struct RestoreConfig {
    pub lines: StringList,
    pub table: String,
    pub key: Vec<String>,
    #[serde(default)]
    pub raise: StringList,
    pub lower: Option<String>,
    #[serde(default)]
    pub also_lower: StringList,
    pub set: Option<String>,
}

impl RestoreConfig {
    /// The columns that the restored quantity changes.
    pub fn list_counters(&self) -> impl Iterator<Item = &String> {
        self.raise.iter().chain(&self.lower).chain(self.also_lower.iter())
    }
}

impl AlsoConfig {
    /// Returns the statement and its `when` condition.
    pub fn as_parts(&self) -> (&String, Option<&String>) {
        match self {
            Self::Always(sql) => (sql, None),
            Self::Table { when, run } => (run, when.as_ref()),
        }
    }
}

impl MappingConfig {
    pub fn load_built_in() -> Self {
        toml::from_str(include_str!("../../config/built-in.toml")).expect("the built-in mapping is valid")
    }

    /// Lists the queries that are filtered by `order_id`, each with its config key.
    pub fn list_lines_queries(&self) -> impl Iterator<Item = (String, &String)> {
        self.list_lines_settings().flat_map(|(key, queries)| queries.list_with_keys(&key))
    }

    fn list_lines_settings(&self) -> impl Iterator<Item = (String, &StringList)> {
        let lines = self.restore.iter().map(|(name, restore)| (format!("restore.{name}.lines"), &restore.lines));
        lines
            .chain(self.redis_actions.iter().map(|(name, action)| (format!("redis.actions.{name}.rows"), &action.rows)))
    }

    pub(super) fn validate(&self, needs_created: bool) -> Result<()> {
        let fail = |message: String| Err(Error::Config(message));
        if needs_created && self.orders.created.is_none() {
            return fail("sweep.unannounced_after: needs orders.created, to know an order's age".into());
        }
        match (&self.orders.cancel, self.orders.delete) {
            (Some(_), true) => return fail("orders.delete: it replaces orders.cancel, so remove one of them".into()),
            (None, false) => {
                return fail("orders.cancel is missing: write the assignments, or set orders.delete = true".into());
            }
            _ => {}
        }
        for (name, restore) in &self.restore {
            if restore.key.is_empty() {
                return fail(format!("restore.{name}.key: name at least one column"));
            }
            if restore.list_counters().next().is_none() {
                return fail(format!("restore.{name}: name at least one column in `raise`, `lower` or `also_lower`"));
            }
        }
        if let Some((key, _)) = self.list_lines_settings().find(|(_, queries)| queries.is_empty()) {
            return fail(format!("{key}: the list is empty. Write at least one query"));
        }
        Ok(())
    }
}

impl super::Config {
    /// Returns a copy with the effective mapping in `[orders]` and `[restore]`, so that built-in tables are treated as
    /// custom tables.
    pub(crate) fn with_explicit_mapping(&self) -> Self {
        let MappingConfig { orders, restore, .. } = self.get_mapping();
        Self { orders: Some(orders), restore, ..self.clone() }
    }
}
