//! One `[redis.actions.*]` section, and the changes that it makes for a batch of orders.

use super::lines::{Line, LinesQuery, read_lines};
use super::table::Column;
use crate::config::RedisActionConfig;
use crate::db::Conn;
use crate::domain::OrderId;
use crate::domain::redis::{RedisChange, RedisCommand};
use crate::{Error, Result};

#[derive(Debug)]
pub struct RedisAction {
    pub name: String,
    pub command: RedisCommand,
    pub rows: Vec<LinesQuery>,
}

impl RedisAction {
    pub async fn validate(
        conn: &mut Conn<'_>,
        name: &str,
        config: &RedisActionConfig,
        order_id: &Column,
    ) -> Result<Self> {
        let (command, config_key) = (config.command, format!("redis.actions.{name}.rows"));
        let rows = LinesQuery::validate_all(
            conn,
            &config_key,
            &config.rows,
            command.list_key_columns(),
            command.is_increment(),
            order_id,
        );
        Ok(Self { name: name.into(), command, rows: rows.await? })
    }

    /// Returns each change with its order's index in `ids`. A row with a null key, field or member changes nothing.
    pub async fn read_changes<'a>(
        &'a self,
        conn: &mut Conn<'_>,
        ids: &[&'a OrderId],
    ) -> Result<Vec<(usize, RedisChange<'a>)>> {
        let mut changes = Vec::new();
        for Line { order, key, quantity } in read_lines(conn, &self.rows, ids).await? {
            let Some(mut parts) = key.into_iter().collect::<Option<Vec<_>>>() else { continue };
            let (order_id, key, element) = (ids[order].as_str(), parts.remove(0), parts.pop());
            let quantity = i64::try_from(quantity).ok().filter(|_| quantity.is_integer()).ok_or_else(|| {
                Error::Data(format!(
                    "redis.actions.{}.rows: the quantity of order {order_id:?} is {quantity}, but {} takes a 64-bit integer. \
                     Scale or round it in the query",
                    self.name,
                    self.command.as_str()
                ))
            })?;
            changes.push((
                order,
                RedisChange { action: &self.name, command: self.command, order_id, key, element, quantity },
            ));
        }
        Ok(changes)
    }
}
