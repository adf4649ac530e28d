//! The state table: one row that all workers share. It is read together with the database's clock.

use std::time::Duration;

use super::{outbox, timers};
use crate::Result;
use crate::db::{Conn, LockWait, Row, SUBSEQUENT_LOCK_TIMEOUT};
use crate::domain::Time;
use crate::domain::destination::Destination;
use crate::domain::pause::{Clock, Grace, Pause};
use crate::domain::timer::Lane;

pub const TABLE: &str = "state";
const CLOCK_COLUMNS: [&str; 7] =
    ["paused_at", "resumes_at", "resume_grace", "grace_due_before", "grace_ends_at", "heartbeat_at", "shadow_since"];
/// The index of the first column after the time and `CLOCK_COLUMNS`.
const FIRST_EXTRA_INDEX: usize = 1 + CLOCK_COLUMNS.len();

/// Everything that the scheduler polls, from one query.
#[derive(Debug, Clone, Copy)]
pub struct ScheduleSnapshot {
    pub clock: Clock,
    pub installed_at: Time,
    pub sweep_progress: SweepProgress,
    /// When the next outbox row of each of [`Destination::ALL`] can be claimed. The reminders' outboxes are not
    /// read, so that an error or a lock on them stops no timer.
    pub next_claims: [Option<Time>; Destination::ALL.len()],
    /// The earliest next evaluation in each of [`Lane::ALL`].
    pub next_runs: [Option<Time>; Lane::ALL.len()],
}

/// A completed sweep has found every unpaid order with a deadline, or a creation time, up to these.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct SweepProgress {
    pub deadline: Option<Time>,
    pub created: Option<Time>,
}

pub async fn read_clock(conn: &mut Conn<'_>) -> Result<Clock> {
    parse_clock(&select_row(conn, "").await?)
}

pub async fn read_snapshot(conn: &mut Conn<'_>, destinations: &[Destination]) -> Result<ScheduleSnapshot> {
    let timers = conn.namespace.qualify(timers::TABLE);
    let next_claim = |destination| format!(", ({})", outbox::build_next_claim_query(conn, destination));
    let destinations = destinations.iter().copied().filter(|destination| !destination.receives_reminders());
    let destinations: Vec<_> = destinations.collect();
    let next_run = |lane| format!(", (SELECT MIN(next_look_at) FROM {timers} WHERE lane = {})", lane as i64);
    let columns = format!(
        ", installed_at, swept_deadline, swept_created{}{}",
        Lane::ALL.map(next_run).concat(),
        destinations.iter().copied().map(next_claim).collect::<String>()
    );
    let row = select_row(conn, &columns).await?;
    let mut next_runs = [None; Lane::ALL.len()];
    for (index, next_run) in next_runs.iter_mut().enumerate() {
        *next_run = row.get_optional_time(FIRST_EXTRA_INDEX + 3 + index)?;
    }
    let mut next_claims = [None; Destination::ALL.len()];
    for (index, destination) in destinations.iter().enumerate() {
        next_claims[*destination as usize] = row.get_optional_time(FIRST_EXTRA_INDEX + 3 + next_runs.len() + index)?;
    }
    Ok(ScheduleSnapshot {
        clock: parse_clock(&row)?,
        installed_at: row.time(FIRST_EXTRA_INDEX)?,
        sweep_progress: SweepProgress {
            deadline: row.get_optional_time(FIRST_EXTRA_INDEX + 1)?,
            created: row.get_optional_time(FIRST_EXTRA_INDEX + 2)?,
        },
        next_claims,
        next_runs,
    })
}

/// Returns the clock and, if `is_installed`, the installation time. Otherwise it reads no table.
pub async fn read_clock_and_install_time(conn: &mut Conn<'_>, is_installed: bool) -> Result<(Clock, Option<Time>)> {
    if is_installed {
        let row = select_row(conn, ", installed_at").await?;
        return Ok((parse_clock(&row)?, Some(row.time(FIRST_EXTRA_INDEX)?)));
    }
    let now = conn.fetch_one(format!("SELECT {}", conn.dialect.get_now_micros()), conn.params()).await?.time(0)?;
    Ok((Clock { now, ..Clock::default() }, None))
}

/// Locks the row until the transaction ends. Fails with `Fault::Contention` after `timeout`.
pub async fn lock(conn: &mut Conn<'_>, timeout: Duration) -> Result<()> {
    let table = conn.namespace.qualify(TABLE);
    let dialect = conn.dialect;
    let lock = dialect.build_locking_read(&format!("SELECT id FROM {table}"), &table, LockWait::Timeout(timeout), true);
    let script =
        [dialect.build_set_lock_timeout(timeout), Some(lock), dialect.build_set_lock_timeout(SUBSEQUENT_LOCK_TIMEOUT)];
    conn.execute_script(script.into_iter().flatten().collect::<Vec<_>>().join("; ")).await
}

/// Locks the row until the transaction ends, unless another transaction holds it.
pub async fn try_lock(conn: &mut Conn<'_>) -> Result<()> {
    let table = conn.namespace.qualify(TABLE);
    conn.lock_first_rows(|_| format!("SELECT id FROM {table}"), conn.params(), (TABLE, "id"), 1).await.map(drop)
}

/// Stores every field of `clock` except `now`. The transaction must have read it under the row's lock.
pub async fn save(conn: &mut Conn<'_>, clock: Clock) -> Result<()> {
    let table = conn.namespace.qualify(TABLE);
    let Clock { pause, grace, heartbeat_at, shadow_since, .. } = clock;
    let mut params = conn.params();
    let values = [
        params.time(pause.map(|pause| pause.since)),
        params.time(pause.and_then(|pause| pause.until)),
        params.int(pause.map(|pause| pause.grace.as_micros() as i64)),
        params.time(grace.map(|grace| grace.due_before)),
        params.time(grace.map(|grace| grace.ends_at)),
        params.time(heartbeat_at),
        params.time(shadow_since),
    ];
    let assignments: Vec<_> =
        CLOCK_COLUMNS.iter().zip(values).map(|(column, value)| format!("{column} = {value}")).collect();
    conn.execute(format!("UPDATE {table} SET {} WHERE id = 1", assignments.join(", ")), params).await.map(drop)
}

pub async fn save_sweep_progress(conn: &mut Conn<'_>, progress: SweepProgress) -> Result<()> {
    let table = conn.namespace.qualify(TABLE);
    let mut params = conn.params();
    let (deadline, created) = (params.time(progress.deadline), params.time(progress.created));
    let sql = format!("UPDATE {table} SET swept_deadline = {deadline}, swept_created = {created} WHERE id = 1");
    conn.execute(sql, params).await.map(drop)
}

async fn select_row(conn: &mut Conn<'_>, extra_columns: &str) -> Result<Row> {
    let table = conn.namespace.qualify(TABLE);
    let sql =
        format!("SELECT {}, {}{extra_columns} FROM {table}", conn.dialect.get_now_micros(), CLOCK_COLUMNS.join(", "));
    conn.fetch_one(sql, conn.params()).await
}

fn parse_clock(row: &Row) -> Result<Clock> {
    let (until, grace) = (row.get_optional_time(2)?, Duration::from_micros(row.int(3)? as u64));
    Ok(Clock {
        now: row.time(0)?,
        pause: row.get_optional_time(1)?.map(|since| Pause { since, until, grace }),
        grace: row
            .get_optional_time(4)?
            .zip(row.get_optional_time(5)?)
            .map(|(due_before, ends_at)| Grace { due_before, ends_at }),
        heartbeat_at: row.get_optional_time(6)?,
        shadow_since: row.get_optional_time(7)?,
    })
}
