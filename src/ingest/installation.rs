//! Identifies the installation that a database holds, for the ownership of the queues.
//!
//! The identity is `installed_at`, the pipeline's `name`, and the name that the server gives the database. A replica, a proxy and another
//! account leave both unchanged, and a copy under another name does not.

use std::time::Duration;

use crate::amqp::ownership::Installation;
use crate::db::{Database, Engine};
use crate::error::with_timeout;
use crate::storage::{self, OpenMode, state};
use crate::{Config, Fault, Result};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn read_installation(db: &Database) -> Result<Installation> {
    let state_table = db.namespace.qualify(state::TABLE);
    let database_name = match db.dialect.get_engine() {
        Engine::Postgres => &format!(
            "SELECT current_database() || '.' || relnamespace::regnamespace::text \
             FROM pg_class WHERE oid = '{state_table}'::regclass"
        ),
        Engine::MySql => "DATABASE()",
        Engine::Sqlite => "SELECT file FROM pragma_database_list WHERE name = 'main'",
    };
    let mut conn = db.connect().await?;
    let sql = format!("SELECT ({database_name}), installed_at FROM {state_table}");
    let row = conn.fetch_one(sql, conn.params()).await?;
    let pipeline = db.namespace.get_name().map(|name| format!(", pipeline {name}")).unwrap_or_default();
    Ok(Installation::new(&format!("{}{pipeline}", row.text(0)?), row.int(1)?))
}

/// For commands that create nothing in the database. Returns `None` if the worker's tables do not exist.
pub async fn find_installation(config: &Config) -> Result<Option<Installation>> {
    let db = storage::configure_database(config, OpenMode::AllowUninstalled)?;
    if db.is_file_missing() {
        return Ok(None);
    }
    match with_timeout(LOOKUP_TIMEOUT, "database", read_installation(&db)).await {
        Err(error) if error.fault() == Fault::Absent => Ok(None),
        result => result.map(Some),
    }
}
