//! What shadow mode stores: the mode in the state row, and its observations in the log.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{log, state, timers};
use crate::db::{Conn, Database};
use crate::domain::pause::Clock;
use crate::domain::shadow::OrderStatus;
use crate::domain::timer::Lane;
use crate::domain::{Time, get_duration_between};
use crate::{Error, Result};

const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
const LIVE_WORKER_MESSAGE: &str =
    "--shadow: a live worker is running on these order_release_* tables. Stop it first, or drop --shadow";
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// The detail of a [`super::log::Kind::Observed`] entry.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct ObservedDetail {
    pub status: OrderStatus,
    /// The last time at which the order is known to have been unpaid. `None` if it was settled before any decision.
    pub unpaid_at: Option<Time>,
}

/// Records shadow mode. After a live worker's heartbeat, it waits until that is either renewed or `heartbeat_timeout` old.
pub async fn enter_shadow_mode(db: &Database, heartbeat_timeout: Duration) -> Result<()> {
    let mut first_heartbeat_at = None;
    while let Some(heartbeat_at) = db.write(async |conn| try_enter_shadow_mode(conn, heartbeat_timeout).await).await? {
        if *first_heartbeat_at.get_or_insert(heartbeat_at) != heartbeat_at {
            return Err(make_live_worker_error());
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

/// Fails if a live worker has ended shadow mode, whether or not that worker still runs.
pub async fn require_shadow_mode(db: &Database) -> Result<()> {
    state::read_clock(&mut db.connect().await?).await?.shadow_since.map(drop).ok_or_else(make_live_worker_error)
}

/// Returns the time of the live worker's heartbeat that prevents it, if there is one.
async fn try_enter_shadow_mode(conn: &mut Conn<'_>, heartbeat_timeout: Duration) -> Result<Option<Time>> {
    state::lock(conn, LOCK_TIMEOUT).await?;
    let clock = state::read_clock(conn).await?;
    // 0.1.0 has no named pipelines.
    if clock.shadow_since.is_none() && clock.heartbeat_at.is_none() && conn.namespace.get_name().is_none() {
        require_unused_tables(conn).await?;
    }
    let is_recent = |time: &Time| {
        get_duration_between(*time, clock.now).max(get_duration_between(clock.now, *time)) < heartbeat_timeout
    };
    match (clock.shadow_since, clock.heartbeat_at.filter(is_recent)) {
        (Some(_), _) => Ok(None),
        (None, Some(heartbeat_at)) => Ok(Some(heartbeat_at)),
        (None, None) => state::save(conn, Clock { shadow_since: Some(clock.now), ..clock }).await.map(|()| None),
    }
}

/// A 0.1.0 worker records no heartbeat, so its rows are the only evidence of it. It cannot parse the state `shadowed`.
async fn require_unused_tables(conn: &mut Conn<'_>) -> Result<()> {
    for table in [timers::TABLE, log::TABLE] {
        let (table, state_table) = (conn.namespace.qualify(table), conn.namespace.qualify(state::TABLE));
        if !conn.fetch(format!("SELECT 1 FROM {table} LIMIT 1"), conn.params()).await?.is_empty() {
            return Err(Error::Config(format!(
                "--shadow: {table} has rows, but no worker has recorded a heartbeat, so a 0.1.0 worker may be running \
                 on these tables. It cannot read the timers of shadow mode. Set `name` to use separate tables, or stop \
                 every 0.1.0 worker and run: UPDATE {state_table} SET shadow_since = installed_at"
            )));
        }
    }
    Ok(())
}

pub fn make_live_worker_error() -> Error {
    Error::Config(LIVE_WORKER_MESSAGE.into())
}

pub fn is_live_worker_error(error: &Error) -> bool {
    matches!(error, Error::Config(message) if message == LIVE_WORKER_MESSAGE)
}

/// Makes the orders that shadow mode would have released due at `now`.
pub async fn schedule_shadowed_orders(conn: &mut Conn<'_>, now: Time) -> Result<()> {
    let (table, mut params) = (conn.namespace.qualify(timers::TABLE), conn.params());
    let sql = format!(
        "UPDATE {table} SET state = 'waiting', lane = {}, next_look_at = {}, since = NULL, reason = NULL, \
         version = version + 1 WHERE lane = {} AND state = 'shadowed'",
        Lane::OnTime as i64,
        params.time(now),
        Lane::Retry as i64,
    );
    conn.execute(sql, params).await.map(drop)
}
