//! Runs statements that need an exclusive table lock, concurrently with live traffic.
//!
//! While such a statement waits for an open transaction, every later user of the table waits behind it.
//! So it has a short lock timeout, and is retried after a longer pause.

use std::time::{Duration, Instant};

use crate::db::{Database, Engine};
use crate::{Error, Fault, Result};

const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);

/// One transaction. It alters at most one table that is in use, so it never waits while it holds another.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DdlStep {
    pub description: String,
    pub sql: String,
}

impl DdlStep {
    /// Leaves session settings behind on MySQL, so `db` must not be used for releases afterwards.
    pub async fn execute(&self, db: &Database) -> Result<()> {
        let preamble = match db.dialect.get_engine() {
            // IF NOT EXISTS does not hold against a concurrent creation. The lock is local, for PgBouncer.
            Engine::Postgres => {
                "SET LOCAL lock_timeout = 5000; SELECT pg_advisory_xact_lock(hashtext('order_release')); \
                 SET LOCAL lock_timeout = 100; "
            }
            // One second is the minimum.
            Engine::MySql => "SET SESSION lock_wait_timeout = 1; ",
            Engine::Sqlite => "",
        };
        db.write(async |conn| conn.execute_script(format!("{preamble}{}", self.sql)).await).await
    }
}

pub struct DdlRetry {
    deadline: Instant,
}

impl DdlRetry {
    pub fn start() -> Self {
        Self { deadline: Instant::now() + RETRY_TIMEOUT }
    }

    /// Waits before the next attempt at `step`. Fails if `error` is no lock timeout, or [`RETRY_TIMEOUT`] has elapsed.
    pub async fn back_off(&self, step: &DdlStep, error: Error) -> Result<()> {
        if error.fault() != Fault::Contention {
            return Err(error);
        }
        if Instant::now() >= self.deadline {
            return Err(Error::Unavailable(format!(
                "{}: open transactions held the table for {} s ({error}). End them, and run the command again",
                step.description,
                RETRY_TIMEOUT.as_secs()
            )));
        }
        tracing::warn!(step = step.description, "an open transaction holds the table; retrying");
        tokio::time::sleep(RETRY_INTERVAL.mul_f64(0.5 + fastrand::f64())).await;
        Ok(())
    }
}
