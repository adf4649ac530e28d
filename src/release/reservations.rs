//! The lines of a batch of orders in one restore section, and the stock rows that they are restored to.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rust_decimal::Decimal;

use crate::db::{Conn, LockWait};
use crate::domain::OrderId;
use crate::domain::event::{Field, Object};
use crate::domain::stock::Counter;
use crate::mapping::Restore;
use crate::mapping::lines::{Line, read_lines};
use crate::mapping::stock::{self, StockDelta};
use crate::mapping::table::Key;
use crate::{Error, Result};

/// How long a locked row is retried. A checkout commits soon, and unlike a lock wait, a retry cannot deadlock.
const RETRY_TIMEOUT: Duration = Duration::from_millis(5);
/// The same while this transaction has locked no stock row, and so blocks no checkout.
const FIRST_ROW_RETRY_TIMEOUT: Duration = Duration::from_millis(50);

pub struct Reservations<'a> {
    pub restore: &'a Restore,
    /// Each line, with its index in `rows` if its key could name a row.
    pub lines: Vec<(Line, Option<usize>)>,
    /// Primary keys, sorted.
    pub rows: Vec<Key>,
}

/// The result of locking [`Reservations::rows`].
pub struct LockedRows {
    pub states: Vec<RowState>,
    /// Whether a row was busy at any attempt.
    pub is_lock_contended: bool,
    /// The locked rows. Two spellings of a key may share one.
    counters: Vec<(Key, Counter)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RowState {
    /// Locked, with this index in [`LockedRows::counters`].
    Locked(usize),
    Busy,
    Missing,
}

impl<'a> Reservations<'a> {
    pub async fn read(conn: &mut Conn<'_>, restore: &'a Restore, ids: &[&OrderId]) -> Result<Self> {
        let lines = read_lines(conn, &restore.lines, ids).await?;
        // The database would round the batch's sum once, instead of each order's quantity.
        let is_rounded = |line: &&Line| i64::from(line.quantity.normalize().scale()) > restore.scale;
        if let Some(Line { quantity, .. }) = lines.iter().find(is_rounded).filter(|_| ids.len() > 1) {
            let name = &restore.name;
            return Err(Error::Data(format!(
                "restore.{name}: the counter rounds {quantity}, so the batch must be split"
            )));
        }
        let (mut rows, mut indexes) = deduplicate_keys(lines.iter().map(|line| line.to_counter_key(restore)).collect());
        if !restore.table.is_keyed_by(&restore.key) {
            let found =
                stock::find_primary_keys(conn, &restore.table, &restore.key, &rows.iter().collect::<Vec<_>>()).await?;
            let (primary, new_indexes) = deduplicate_keys(found);
            (rows, indexes) = (primary, indexes.into_iter().map(|index| new_indexes[index?]).collect());
        }
        Ok(Self { restore, lines: lines.into_iter().zip(indexes).collect(), rows })
    }

    pub async fn lock(&self, conn: &mut Conn<'_>, wait: LockWait) -> Result<LockedRows> {
        let Restore { table, lower, precision, .. } = self.restore;
        let rows = |indexes: &[usize]| indexes.iter().map(|index| &self.rows[*index]).collect::<Vec<_>>();
        let mut locks = LockedRows {
            states: vec![RowState::Missing; self.rows.len()],
            is_lock_contended: false,
            counters: Vec::new(),
        };
        let mut indexes = HashMap::with_capacity(self.rows.len());
        let mut pending: Vec<_> = (0..self.rows.len()).collect();
        let mut first_skipped_at = None;
        loop {
            let locked = stock::lock_rows(conn, table, &rows(&pending), lower.as_ref(), wait).await?;
            for (index, row) in std::mem::take(&mut pending).into_iter().zip(locked) {
                let Some((key, reserved)) = row else {
                    pending.push(index);
                    continue;
                };
                locks.states[index] = RowState::Locked(*indexes.entry(key).or_insert_with_key(|key: &Key| {
                    locks.counters.push((key.clone(), Counter::new(lower.as_ref().map(|_| reserved), *precision)));
                    locks.counters.len() - 1
                }));
            }
            if !matches!(wait, LockWait::SkipLocked) {
                return Ok(locks);
            }
            // A skipped row is busy, not missing, and only a plain read can tell which it is.
            let mut found = stock::find_primary_keys(conn, table, &table.key, &rows(&pending)).await?.into_iter();
            pending.retain(|_| found.next().flatten().is_some());
            locks.is_lock_contended |= !pending.is_empty();
            let timeout = if locks.counters.is_empty() { FIRST_ROW_RETRY_TIMEOUT } else { RETRY_TIMEOUT };
            if pending.is_empty() || first_skipped_at.get_or_insert_with(Instant::now).elapsed() > timeout {
                break;
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        for index in pending {
            locks.states[index] = RowState::Busy;
        }
        Ok(locks)
    }

    /// The change to each row if every line is restored in full.
    pub fn list_full_deltas(&self) -> Vec<StockDelta<'_>> {
        let mut sums = vec![Decimal::ZERO; self.rows.len()];
        for (line, row) in self.lines.iter().filter_map(|(line, row)| Some((line, (*row)?))) {
            sums[row] = sums[row].saturating_add(line.quantity);
        }
        self.rows.iter().zip(sums).map(|(row, sum)| StockDelta { row, raise: sum, lower: sum }).collect()
    }

    /// A line's key, with amounts.
    pub fn build_item<const N: usize>(&'a self, line: &'a Line, amounts: [(&'static str, Decimal); N]) -> Object<'a> {
        let key = self.restore.key.iter().zip(&line.key).map(|(column, part)| column.to_event_field(part.as_deref()));
        Object(key.chain(amounts.map(|(name, amount)| (name, Field::from_quantity(amount)))).collect())
    }
}

impl LockedRows {
    /// Restores a line to its row. Returns the amount, or `None` if there is no such row.
    pub fn restore_quantity(&mut self, line: &Line, row: Option<usize>) -> Option<Decimal> {
        match self.states[row?] {
            RowState::Locked(index) => Some(self.counters[index].1.restore_quantity(line.quantity)),
            RowState::Busy | RowState::Missing => None,
        }
    }

    pub fn list_deltas(&self) -> impl Iterator<Item = StockDelta<'_>> {
        let changed = self.counters.iter().filter(|(_, counter)| !counter.restored.is_zero());
        changed.map(|(row, counter)| StockDelta { row, raise: counter.restored, lower: counter.restored })
    }
}

/// The keys sorted and without repeats, and the index of each among those.
fn deduplicate_keys(keys: Vec<Option<Key>>) -> (Vec<Key>, Vec<Option<usize>>) {
    let (mut sorted, mut indexes) = (Vec::with_capacity(keys.len()), vec![None; keys.len()]);
    let mut keys: Vec<_> = keys.into_iter().enumerate().filter_map(|(index, key)| Some((key?, index))).collect();
    keys.sort_unstable();
    for (key, index) in keys {
        if sorted.last() != Some(&key) {
            sorted.push(key);
        }
        indexes[index] = Some(sorted.len() - 1);
    }
    (sorted, indexes)
}
