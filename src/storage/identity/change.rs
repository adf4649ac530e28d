//! Reassigns the worker's tables to another mapping.
//!
//! 1. The state row is marked, after which no transaction of a worker can start.
//! 2. An exclusive lock on the state table waits for the transactions that had started: each has read that table.
//! 3. One transaction transfers the timers, the reminders and the log, records the new mapping, and removes the mark.

use std::time::Duration;

use super::MappingIdentity;
use super::log_transfer::transfer_log;
use super::timer_transfer::{TimerTransfer, transfer_reminders, transfer_timers};
use crate::db::{Conn, Database, Engine};
use crate::mapping::Mapping;
use crate::storage::installation::Installation;
use crate::storage::migrations::ddl::{DdlRetry, DdlStep};
use crate::storage::{OpenMode, install, open_database, state};
use crate::{Config, Error, Fault, Result};

/// The orders table may be scanned, for the timers and for the log.
const TRANSFER_TIMEOUT: Duration = Duration::from_mins(10);

/// Migrates the tables, and makes them those of the mapping in `config`. It can be repeated after an interruption.
/// With `keeps_timers`, each id names the same order under both mappings.
pub async fn accept_mapping(config: &Config, keeps_timers: bool) -> Result<TimerTransfer> {
    let (db, plan) = open_database(config, OpenMode::Install).await?;
    if !keeps_timers && plan.installation.as_ref().is_some_and(|installation| installation.identity.is_none()) {
        return Err(Error::Config(
            "the worker's tables do not record their mapping yet, so their timers cannot be transferred: \
             run `order-release migrate` with the previous mapping first"
                .into(),
        ));
    }
    let (mapping, identity, installation) = install(&db, &plan, |_| Ok(())).await?;
    if identity.verify(&installation).is_ok() {
        return Ok(TimerTransfer::default());
    }
    let state_table = db.namespace.qualify(state::TABLE);
    // Detects a missing privilege or a long transaction before the mark stops the workers.
    wait_for_open_transactions(&db).await?;
    db.write(async |conn| {
        let mark = format!("UPDATE {state_table} SET mapping_changing = 1");
        conn.execute_script(format!("{}; {mark}", db.dialect.get_long_lock_timeout_sql())).await
    })
    .await?;
    wait_for_open_transactions(&db).await?;

    db.write(async |conn| replace_mapping(conn, &mapping, &identity, keeps_timers).await).await
}

async fn wait_for_open_transactions(db: &Database) -> Result<()> {
    let state_table = db.namespace.qualify(state::TABLE);
    let sql = match db.dialect.get_engine() {
        Engine::Postgres => format!("LOCK TABLE {state_table} IN ACCESS EXCLUSIVE MODE"),
        // LOCK TABLES needs a privilege that migrations do not.
        Engine::MySql => format!("ALTER TABLE {state_table} COMMENT = ''"),
        // A transaction that writes excludes all others.
        Engine::Sqlite => return Ok(()),
    };
    let step = DdlStep { description: format!("change the mapping: lock {state_table}"), sql };
    let retry = DdlRetry::start();
    loop {
        match step.execute(db).await {
            Ok(()) => return Ok(()),
            Err(error) if error.fault() == Fault::Forbidden => {
                let fix = format!("run `migrate --accept-mapping` as an account that may alter {state_table}");
                return Err(Error::Config(format!("{error}: {fix}")));
            }
            Err(error) => retry.back_off(&step, error).await?,
        }
    }
}

async fn replace_mapping(
    conn: &mut Conn<'_>,
    mapping: &Mapping,
    identity: &MappingIdentity,
    keeps_timers: bool,
) -> Result<TimerTransfer> {
    let state_table = conn.namespace.qualify(state::TABLE);
    // This locks the row against a concurrent change.
    let unmark = format!("UPDATE {state_table} SET mapping_changing = NULL");
    conn.execute_script(format!("{}; {unmark}", conn.dialect.get_long_lock_timeout_sql())).await?;
    let previous = Installation::read_migrated(conn).await?.identity;
    let Some(previous) = previous.filter(|previous| previous != identity) else { return Ok(TimerTransfer::default()) };

    let mut params = conn.params();
    let mut sql = format!(
        "UPDATE {state_table} SET orders_table = {}, orders_id = {}, orders_filter = {}",
        params.text(&*identity.table),
        params.text(&*identity.id_column),
        params.text(&*identity.filter)
    );
    if !keeps_timers && (previous.table != identity.table || previous.filter != identity.filter) {
        // A different table or filter counts as a new installation, so the sweep skips orders that are already overdue.
        sql +=
            &format!(", installed_at = {}, swept_deadline = NULL, swept_created = NULL", conn.dialect.get_now_micros());
    }
    conn.execute(sql, params).await?;
    if keeps_timers {
        return Ok(TimerTransfer::default());
    }
    conn.statement_timeout = TRANSFER_TIMEOUT;
    let transfer = transfer_timers(conn, mapping, &previous, identity).await?;
    transfer_reminders(conn, mapping, &previous, identity).await?;
    transfer_log(conn, mapping, &previous, identity).await?;
    Ok(transfer)
}
