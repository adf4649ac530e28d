//! One pool for all pipelines that have the same database URL and time zone.
//!
//! The pool itself never makes a caller wait. Each pipeline has one reserved connection, and takes others from a common
//! allowance, up to its `database.connections`. That allowance is twice what one pipeline can take, so a stalled
//! pipeline leaves the others as much as they could use alone, and the total stays far below the sum of their limits.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use secrecy::ExposeSecret;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Conn, Database, IDLE_TIMEOUT, Pool};
use crate::Result;
use crate::config::DatabaseConfig;
use crate::db::Engine;

/// The URL and the name of the time zone.
type PoolKey = (Option<String>, Option<String>);

pub struct SharedPools {
    pipeline_count: usize,
    common_permit_count: usize,
    pools: Mutex<HashMap<PoolKey, SharedPool>>,
}

#[derive(Clone)]
struct SharedPool {
    pool: Pool,
    probe_pool: Pool,
    common_permits: Arc<Semaphore>,
}

/// One pipeline's share of a pool.
pub struct Quota {
    limit: Arc<Semaphore>,
    reserved_permit: Arc<Semaphore>,
    common_permits: Arc<Semaphore>,
    /// An older connection may have prepared statements for the previous schema.
    schema_changed_at: Option<Instant>,
}

pub type Permits = [OwnedSemaphorePermit; 2];

impl SharedPools {
    pub fn new(configs: &[&DatabaseConfig]) -> Self {
        let max_connections = configs.iter().map(|config| usize::from(config.connections.get())).max().unwrap_or(1);
        Self { pipeline_count: configs.len(), common_permit_count: 2 * (max_connections - 1), pools: Mutex::default() }
    }

    /// Returns `db` on the pool of its server. A SQLite file has no server, and keeps its one connection.
    pub fn share_pool(&self, db: Database, config: &DatabaseConfig, has_schema_changed: bool) -> Database {
        if self.pipeline_count == 1 || db.dialect.get_engine() == Engine::Sqlite {
            return db;
        }
        let key =
            (config.url.as_ref().map(|url| url.expose_secret().into()), db.zone.map(|zone| zone.get_name().into()));
        let mut pools = self.pools.lock().unwrap_or_else(PoisonError::into_inner);
        let SharedPool { pool, probe_pool, common_permits } =
            SharedPool::clone(pools.entry(key).or_insert_with(|| {
                let [pool, probe_pool] = [&db.pool, &db.probe_pool].map(|pool| {
                    pool.resize(self.pipeline_count + self.common_permit_count);
                    pool.clone()
                });
                SharedPool { pool, probe_pool, common_permits: Semaphore::new(self.common_permit_count).into() }
            }));
        let quota = Quota {
            limit: Semaphore::new(config.connections.get().into()).into(),
            reserved_permit: Semaphore::new(1).into(),
            common_permits,
            schema_changed_at: has_schema_changed.then(Instant::now),
        };
        Database { pool, probe_pool, quota: Some(quota.into()), ..db }
    }
}

impl Quota {
    pub(super) async fn take_connection(&self, db: &Database) -> Result<Conn<'static>> {
        let permits = self.acquire_permits().await;
        loop {
            let conn = Conn::take_from_pool(&db.pool, db.namespace.clone()).await?;
            if let Some(mut conn) = conn.close_if_older(self.schema_changed_at) {
                conn.permits = Some(permits);
                return Ok(conn);
            }
        }
    }

    async fn acquire_permits(&self) -> Permits {
        let limit_permit = self.limit.clone().acquire_owned().await;
        let connection_permit = tokio::select! {
            biased;
            permit = self.reserved_permit.clone().acquire_owned() => permit,
            permit = self.common_permits.clone().acquire_owned() => permit,
        };
        [limit_permit, connection_permit].map(|permit| permit.expect("the semaphores are never closed"))
    }
}

impl Database {
    /// Closes the connections that a burst has left unused, which a checkout would not reach.
    pub fn close_idle_connections(&self) {
        drop(self.pool.retain(|_, metrics| metrics.last_used() < IDLE_TIMEOUT));
    }
}
