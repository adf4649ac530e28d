//! Locks the stock last, so that checkouts wait only briefly. It assumes that every line is restored in full.

use std::time::Duration;

use super::reservations::Reservations;
use super::{DirectRunner, Release, RestoredQuantities};
use crate::db::{Conn, LockWait, SUBSEQUENT_LOCK_TIMEOUT};
use crate::domain::Time;
use crate::mapping::stock;
use crate::{Fault, Result};

const CONDITIONAL_UPDATE_LOCK_TIMEOUT: Duration = Duration::from_millis(1);

/// A release that has written all but the stock.
#[must_use = "the transaction must not commit before `restock`"]
pub struct CancelledRelease<'a> {
    release: Release<'a>,
    assumed_quantities: RestoredQuantities,
    now: Time,
}

pub struct RestockResult {
    /// False if a stock row was locked, missing or insufficient. The caller must then roll back.
    pub is_complete: bool,
    pub is_lock_contended: bool,
}

impl<'a> Release<'a> {
    pub async fn cancel_optimistically(self, conn: &mut Conn<'_>, now: Time) -> Result<CancelledRelease<'a>> {
        let list_quantities = |reservations: &Reservations<'_>| {
            reservations.lines.iter().map(|(line, row)| row.map(|_| line.quantity)).collect()
        };
        let assumed_quantities = self.reservations.iter().map(list_quantities).collect();
        let indexes = Vec::from_iter(0..self.orders.len());
        self.cancel_orders(conn, &indexes, now, false, &mut DirectRunner).await?;
        self.write_records(conn, &indexes, &assumed_quantities, now).await?;
        Ok(CancelledRelease { release: self, assumed_quantities, now })
    }
}

impl CancelledRelease<'_> {
    /// A conditional update needs primary keys, and a database that can limit the lock wait of a write.
    pub async fn restock(self, conn: &mut Conn<'_>, use_conditional_update: bool) -> Result<RestockResult> {
        let has_keys = self.release.mapping.restores.iter().all(|restore| restore.table.has_primary_key);
        if use_conditional_update && has_keys && conn.set_lock_timeout(CONDITIONAL_UPDATE_LOCK_TIMEOUT).await? {
            return match self.update_conditionally(conn).await {
                Err(error) if error.fault() == Fault::Contention => {
                    Ok(RestockResult { is_complete: false, is_lock_contended: true })
                }
                result => Ok(RestockResult { is_complete: result?, is_lock_contended: false }),
            };
        }
        let mut locked = self.release.lock_stock(conn, LockWait::SkipLocked).await?;
        let is_lock_contended = locked.is_lock_contended();
        let is_complete = !locked.is_blocked.contains(&true)
            && locked.update_counters(conn, self.now).await? == self.assumed_quantities;
        Ok(RestockResult { is_complete, is_lock_contended })
    }

    async fn update_conditionally(&self, conn: &mut Conn<'_>) -> Result<bool> {
        for reservations in &self.release.reservations {
            let deltas = reservations.list_full_deltas();
            if !stock::try_apply_deltas(conn, self.release.mapping, reservations.restore, &deltas, self.now).await? {
                return Ok(false);
            }
        }
        // The shop's deferred triggers run at the commit, and may need to wait.
        conn.set_lock_timeout(SUBSEQUENT_LOCK_TIMEOUT).await
    }
}
