//! Locking reads, and the replacement of `SKIP LOCKED` on a server that lacks it.
//!
//! There, rows are locked under a short timeout, and a range that times out is split until the locked rows are alone.
//! But InnoDB checks even the shortest wait for a deadlock, and rolls back the smaller transaction: the checkout.
//! So a second connection, which keeps no locks, first probes the shop's rows, and a row that it finds locked is
//! never requested.

use std::collections::HashSet;
use std::ops::Range;
use std::time::Duration;

use super::Conn;
use crate::db::bound_rows::BoundRows;
use crate::db::{Cells, Join, LockWait, Namespace, POSITION, Params, Row};
use crate::{Error, Fault, Result};

/// The number of parts into which a range is split: before its probe, and after a timeout.
const PROBED_PART_COUNT: usize = 4;
const RETRIED_PART_COUNT: usize = 16;
/// The timeout for a range is `BASE_TIMEOUT`, plus `TIMEOUT_PER_ROW` for each row.
const BASE_TIMEOUT: Duration = Duration::from_millis(2);
const TIMEOUT_PER_ROW: Duration = Duration::from_micros(50);
/// Each skipped row of the shop's costs a timeout, during which the transaction is idle and keeps its locks. More than
/// this many fail as `Fault::Contention`, so that the caller retries with fewer orders.
const MAX_SKIPPED_ROWS: usize = 64;

/// The table and the key of each of the shop's rows that a transaction has locked. A probe would find them locked.
pub type HeldRows = HashSet<(String, Vec<String>)>;

impl Conn<'_> {
    /// Runs `select`, which reads `join`, as a locking read of the table of `join`.
    /// With `keeps_key`, foreign keys may still be checked against the rows.
    pub async fn fetch_locked(
        &mut self,
        select: &str,
        params: Params,
        join: &Join,
        wait: LockWait,
        keeps_key: bool,
    ) -> Result<Vec<Row>> {
        let bound_rows = params.bound_rows.clone().filter(|_| !self.dialect.has_skip_locked());
        if let (LockWait::SkipLocked, Some(rows)) = (wait, &bound_rows) {
            // Boxed, so that the futures of all other callers stay small.
            return Box::pin(self.lock_ranges(select, &params, join, rows)).await;
        }
        let locked = self.fetch(self.dialect.build_locking_read(select, &join.table, wait, keeps_key), params).await?;
        bound_rows.iter().for_each(|rows| self.record_held_rows(join, rows, 0..rows.get_row_count()));
        Ok(locked)
    }

    /// Locks the first `limit` rows of a query that no other transaction holds. `build_select` returns that query for
    /// a row limit. It must read only the worker's `table`, with the primary key `key` as its first column.
    pub async fn lock_first_rows(
        &mut self,
        build_select: impl Fn(usize) -> String,
        params: Params,
        (table, key): (&str, &str),
        limit: usize,
    ) -> Result<Vec<Row>> {
        if self.dialect.has_skip_locked() {
            let table = self.namespace.qualify(table);
            let sql = self.dialect.build_locking_read(&build_select(limit), &table, LockWait::SkipLocked, true);
            return self.fetch(sql, params).await;
        }
        let (mut tried_keys, mut locked_keys, mut scan_limit) = (HashSet::new(), HashSet::new(), limit);
        loop {
            let mut rows = self.fetch(build_select(scan_limit), params.clone()).await?;
            let scanned_keys = rows.iter().map(|row| row.format_value(0)).collect::<Result<Vec<_>>>()?;
            let new_keys = scanned_keys.iter().filter(|key| !tried_keys.contains(*key));
            let new_keys: Vec<_> = new_keys.take(limit - locked_keys.len()).cloned().collect();
            if new_keys.is_empty() {
                // These rows were read after they were locked, so they are current.
                let mut is_locked = scanned_keys.iter().map(|key| locked_keys.contains(key));
                rows.retain(|_| is_locked.next() == Some(true));
                return Ok(rows);
            }
            let mut params = self.params();
            let join = Join::from_worker_table(&mut params, table, key, vec![Cells::Keys(new_keys.clone())]);
            let select = format!("SELECT {POSITION} FROM {}", self.dialect.build_join(&join));
            for row in self.fetch_locked(&select, params, &join, LockWait::SkipLocked, true).await? {
                locked_keys.insert(new_keys[row.get_bound_index()?].clone());
            }
            tried_keys.extend(new_keys);
            scan_limit = limit + tried_keys.len() - locked_keys.len();
        }
    }

    async fn lock_ranges(&mut self, select: &str, params: &Params, join: &Join, rows: &BoundRows) -> Result<Vec<Row>> {
        let (all_rows, is_shop_table) = (0..rows.get_row_count(), !Namespace::is_worker_table(&join.table));
        // A checkout that locks a row between its probe and its lock can still deadlock with the rows held by then.
        // Smaller ranges shorten that interval.
        let is_split = is_shop_table && !self.held_rows.is_empty();
        let ranges = if is_split { split_range(all_rows, PROBED_PART_COUNT) } else { vec![all_rows] };
        let mut pending: Vec<_> = ranges.into_iter().rev().map(|range| (range, is_shop_table)).collect();
        let (mut locked, mut skipped_count) = (Vec::new(), 0);
        while let Some((range, mut needs_probe)) = pending.pop() {
            // After one confirmed skip, the server is known to meet the timeout.
            let confirms_timeout = range.len() == 1 && skipped_count == 0;
            if !needs_probe || self.probe_range(join, rows, range.clone(), confirms_timeout).await? {
                let (range_sql, range_params) = rows.rebind_range(params, range.clone());
                let select = select.replacen(&join.rows, &range_sql, 1);
                if let Some(range_rows) =
                    self.try_lock_range(&select, range_params, join, range.len(), confirms_timeout).await?
                {
                    self.record_held_rows(join, rows, range);
                    locked.extend(range_rows);
                    continue;
                }
                // The statement keeps the locks that it took before its timeout, so a probe would fail on them.
                needs_probe = false;
            }
            skipped_count += usize::from(range.len() == 1);
            if skipped_count > MAX_SKIPPED_ROWS && is_shop_table {
                let message = format!("more than {MAX_SKIPPED_ROWS} rows of {} are locked", join.table);
                return Err(Error::Database { error: std::io::Error::other(message).into(), fault: Fault::Contention });
            }
            if range.len() > 1 {
                pending
                    .extend(split_range(range, RETRIED_PART_COUNT).into_iter().rev().map(|range| (range, needs_probe)));
            }
        }
        Ok(locked)
    }

    /// Whether no other transaction holds a row in `range`.
    async fn probe_range(
        &mut self,
        join: &Join,
        rows: &BoundRows,
        range: Range<usize>,
        confirms_timeout: bool,
    ) -> Result<bool> {
        let is_held = |index: &usize| self.held_rows.contains(&(join.table.clone(), rows.get_key(*index)));
        let indexes: Vec<_> = range.filter(|index| !is_held(index)).collect();
        let Some(pool) = self.probe_pool.clone().filter(|_| !indexes.is_empty()) else { return Ok(true) };
        let mut probe = Conn::take_from_pool(&pool, self.namespace.clone()).await?;
        let mut params = probe.params();
        let join = Join { rows: params.bind_rows(rows.select_rows(&indexes)), ..join.clone() };
        // The server cannot fold this condition. It locks each row, finds that it does not match, and unlocks it.
        let select = format!("SELECT 1 FROM {} WHERE RAND() < 0", probe.dialect.build_join(&join));
        Ok(probe.try_lock_range(&select, params, &join, indexes.len(), confirms_timeout).await?.is_some())
    }

    /// Returns `None` after a timeout. That may be the server's load instead of a lock, so `confirms_timeout`
    /// repeats the read, under a timeout that the same read without a lock has met.
    async fn try_lock_range(
        &mut self,
        select: &str,
        params: Params,
        join: &Join,
        row_count: usize,
        confirms_timeout: bool,
    ) -> Result<Option<Vec<Row>>> {
        let (dialect, mut timeout) = (self.dialect, BASE_TIMEOUT + TIMEOUT_PER_ROW * row_count as u32);
        // Whole powers of two, because each timeout is another prepared statement.
        timeout = Duration::from_millis((timeout.as_millis() as u64).next_power_of_two());
        let build_lock = |timeout| dialect.build_locking_read(select, &join.table, LockWait::Timeout(timeout), true);
        let rows = self.fetch_with_timeout(build_lock(timeout), params.clone()).await?;
        if rows.is_some() || !confirms_timeout {
            return Ok(rows);
        }
        while timeout < self.statement_timeout
            && self.fetch_with_timeout(dialect.add_timeout(select, timeout), params.clone()).await?.is_none()
        {
            timeout *= 2;
        }
        self.fetch_with_timeout(build_lock(timeout), params).await
    }

    /// Returns `None` if the timeout in `sql` elapsed, which leaves the transaction open.
    async fn fetch_with_timeout(&mut self, sql: String, params: Params) -> Result<Option<Vec<Row>>> {
        match self.fetch_unclassified(sql, params).await {
            Err(error) if error.fault() == Fault::Rows && error.is_statement_timeout() => Ok(None),
            rows => rows.map(Some),
        }
    }

    fn record_held_rows(&mut self, join: &Join, rows: &BoundRows, range: Range<usize>) {
        if !Namespace::is_worker_table(&join.table) {
            self.held_rows.extend(range.map(|index| (join.table.clone(), rows.get_key(index))));
        }
    }
}

fn split_range(range: Range<usize>, part_count: usize) -> Vec<Range<usize>> {
    let part_size = range.len().div_ceil(part_count).max(1);
    range.clone().step_by(part_size).map(|start| start..range.end.min(start + part_size)).collect()
}
