//! The `[redis]` section. `crate::mapping` validates the queries, and `crate::outbox` the connection settings.

use std::collections::BTreeMap;
use std::path::PathBuf;

use secrecy::SecretString;
use serde::Deserialize;

use super::{ConfigDuration, StringList};
use crate::domain::redis::RedisCommand;
use crate::{Error, Result};

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RedisConfig {
    pub url: Option<SecretString>,
    pub ca_file: Option<PathBuf>,
    pub marker_ttl: ConfigDuration,
    #[serde(default)]
    pub actions: BTreeMap<String, RedisActionConfig>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a section with a name of its own, such as [redis.actions.flash_sale]")]
pub(crate) struct RedisActionConfig {
    pub command: RedisCommand,
    pub rows: StringList,
    /// Whether the action is ignored if `redis.url` is not set.
    #[serde(default)]
    pub optional: bool,
}

impl RedisConfig {
    /// Removes the optional actions if `url` is not set. Only `DEL` may be optional, since a process that lacks the URL
    /// would otherwise release orders and lose their stock.
    pub fn resolve_optional_actions(&mut self) -> Result<()> {
        if let Some((name, action)) =
            self.actions.iter().find(|(_, action)| action.optional && action.command.is_restoring())
        {
            return Err(Error::Config(format!(
                "redis.actions.{name}.optional: only a DEL action can be optional, but the command is {}",
                action.command.as_str()
            )));
        }
        self.actions.retain(|_, action| !action.optional || self.url.is_some());
        Ok(())
    }
}
