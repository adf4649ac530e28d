//! Applies each entry in Redis once, and logs those that restored nothing.

mod address;
pub mod connection;
pub mod marker;
mod script;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::json;

use super::{Outcome, RelayLimits, Sink};
use crate::domain::Time;
use crate::domain::destination::Destination;
use crate::domain::redis::{RedisCommand, RedisEntry};
use crate::pipeline::Pipeline;
use crate::storage::Store;
use crate::storage::log::{self, Kind};
use crate::storage::outbox::OutboxRow;
use crate::{Error, Result};
use connection::{Connection, Connector, convert_error};
use script::{ScriptOutcome, apply_entry};

const MAX_BACKOFF: Duration = Duration::from_secs(4);

pub struct RedisSink {
    connector: Connector,
    store: Arc<Store>,
    marker_ttl: Duration,
    /// The connection that accepted a write just before the current claim, or why there is none.
    connection: Mutex<Result<Connection, String>>,
}

impl Sink for RedisSink {
    type Entry = RedisEntry;

    const DESTINATION: Destination = Destination::Redis;
    const OPERATION: &'static str = "applying entries in Redis";

    fn get_limits(&self) -> RelayLimits {
        RelayLimits {
            entries_per_claim: 1000,
            max_concurrent_claims: 1,
            max_retry_backoff: MAX_BACKOFF,
            max_error_backoff: MAX_BACKOFF,
        }
    }

    /// A failure is left for `deliver_rows` to return, so that it is stored with the rows.
    async fn prepare_claim(&self, _pipeline: &Pipeline, _due_since: Instant) -> Result<()> {
        let connection = self.connector.get_writable_connection().await.map_err(|error| error.to_string());
        *self.lock_connection() = connection;
        Ok(())
    }

    /// Without a connection nothing is sent and no deadline starts, so entries do not expire during an outage.
    fn update_claimed_entries(&self, entries: &mut [RedisEntry], now: Time) -> bool {
        let is_first_attempt = self.lock_connection().is_ok() && entries.iter().any(|entry| entry.deadline.is_none());
        for entry in entries.iter_mut().filter(|_| is_first_attempt) {
            entry.deadline.get_or_insert(now + self.marker_ttl);
        }
        is_first_attempt
    }

    async fn deliver_rows(&self, rows: &[OutboxRow<RedisEntry>], now: Time) -> Result<Vec<Outcome>> {
        let connection = self.lock_connection().clone().map_err(Error::Unavailable)?;
        let entries: Vec<_> = rows.iter().flat_map(|row| &row.entries).collect();
        let replies = join_all(entries.iter().map(|entry| apply_entry(&connection, entry))).await;

        let (mut outcomes, mut log_entries) = (Vec::new(), Vec::new());
        for (entry, reply) in entries.into_iter().zip(replies) {
            let mut log_for_orders = |kind, detail| {
                log_entries.extend(entry.order_ids.iter().map(|id| log::Entry::new(id, kind, &detail)));
            };
            outcomes.push(match reply {
                Ok(ScriptOutcome::Applied) => Outcome::Delivered,
                Ok(ScriptOutcome::Missing) => {
                    log_for_orders(Kind::Shortfall, describe_missing_counter(entry));
                    Outcome::Delivered
                }
                Ok(ScriptOutcome::Rejected(cause)) => {
                    let reason = format!("Redis rejected {entry}: {cause}");
                    log_for_orders(Kind::Parked, json!({ "reason": reason }));
                    Outcome::Park(reason)
                }
                Err(error) => Outcome::Retry(convert_error(error).to_string()),
            });
        }
        // Before the entries leave the outbox: if this fails, their markers give the next attempt the same outcomes.
        if !log_entries.is_empty() {
            self.store.db.write(async |conn| log::append(conn, now, log_entries).await).await?;
        }
        Ok(outcomes)
    }
}

impl RedisSink {
    pub fn new(connector: Connector, store: Arc<Store>, marker_ttl: Duration) -> Self {
        Self { connector, store, marker_ttl, connection: Mutex::new(Err("redis: not connected yet".into())) }
    }

    fn lock_connection(&self) -> MutexGuard<'_, Result<Connection, String>> {
        self.connection.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The detail of a shortfall, in the form that `[restore.*]` sections use.
fn describe_missing_counter(entry: &RedisEntry) -> serde_json::Value {
    let mut item = json!({ "redis_key": entry.key });
    if entry.command == RedisCommand::HIncrBy {
        item["field"] = json!(entry.arguments.first());
    }
    item["reason"] = json!("the counter is missing");
    json!({ format!("redis.actions.{}", entry.action): [item] })
}
