//! The library API: places, pays, cancels and extends orders inside the caller's transaction.

pub mod built_in;
mod outcomes;
mod producer;
mod snapshot;

use std::sync::Arc;
use std::time::Duration;

use chrono::SubsecRound;
use serde_json::Value;

use crate::db::{Conn, Driver, Engine, LockWait, Namespace};
use crate::domain::MAX_WINDOW;
use crate::domain::OrderId;
use crate::domain::event::Cause;
use crate::domain::order_id::validate_id;
use crate::mapping::Mapping;
use crate::mapping::orders::{self, OrderLookup, OrderRow};
use crate::release::{DueOrder, Release};
use crate::storage::log::{self, Entry, Kind};
use crate::storage::{self, Store, state, timers};
use crate::{Config, Error, Result};
use built_in::Quantities;
pub use outcomes::{Cancellation, Extension, Payment, Placement};
pub use producer::{OrderCreated, Producer};

/// One line of an order.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Item {
    sku: String,
    quantity: u32,
}

impl Item {
    /// `quantity` of `sku`.
    pub fn new(sku: impl Into<String>, quantity: u32) -> Self {
        Self { sku: sku.into(), quantity }
    }
}

/// A shop's tables. Open it once and clone it freely.
///
/// Each method takes the caller's transaction, and nothing is final until the caller commits. An outcome other than
/// the requested one changes nothing. After an error, roll back. On SQLite, start the transaction with `BEGIN IMMEDIATE`.
#[derive(Debug, Clone)]
pub struct Shop {
    mapping: Arc<Mapping>,
    namespace: Namespace,
    /// False where the transactions are the program's own, which are READ COMMITTED.
    may_have_snapshot: bool,
}

impl Shop {
    /// Checks the configured mapping against the database, which `order-release migrate` must have prepared.
    pub async fn open<'c>(conn: impl Into<Driver<'c>>, config: &Config) -> Result<Self> {
        let conn = &mut Conn::from_driver(conn.into(), Namespace::from_config(config));
        let mapping = Arc::new(storage::open_mapping(conn, config).await?);
        Ok(Self { mapping, namespace: conn.namespace.clone(), may_have_snapshot: true })
    }

    pub(crate) fn new(store: &Store) -> Self {
        Self { mapping: store.mapping.clone(), namespace: store.db.namespace.clone(), may_have_snapshot: false }
    }

    fn wrap_transaction<'c>(&self, tx: impl Into<Driver<'c>>) -> Conn<'c> {
        let mut conn = Conn::from_driver(tx.into(), self.namespace.clone());
        conn.dialect = self.mapping.dialect;
        conn
    }

    /// Reserves the stock and adds an order that must be paid within `window`. Needs the built-in tables.
    pub async fn place<'c>(
        &self,
        tx: impl Into<Driver<'c>>,
        id: &str,
        items: &[Item],
        window: Duration,
    ) -> Result<Placement> {
        let (conn, mapping) = (&mut self.wrap_transaction(tx), self.require_built_in_tables("place")?);
        validate_window(window)?;
        let id = &mapping.parse_id(id)?;
        if items.is_empty() || items.iter().any(|item| item.quantity == 0) {
            return Err(Error::Input("an order needs at least one item, and every quantity must be above zero".into()));
        }
        let mut requested = Quantities::new();
        for item in items {
            validate_sku(&item.sku)?;
            *requested.entry(vec![item.sku.clone()]).or_default() += rust_decimal::Decimal::from(item.quantity);
        }
        if let Some(sku) = built_in::lock_available(conn, mapping, &requested).await? {
            // A repeated request gets `AlreadyExists`, even if its first attempt reserved the last of the stock.
            let exists = orders::find_orders(conn, mapping, &[id]).await?[0].as_row().is_some();
            return Ok(if exists { Placement::AlreadyExists } else { Placement::OutOfStock { sku } });
        }
        let lines: Vec<_> = items.iter().map(|item| (item.sku.as_str(), i64::from(item.quantity))).collect();
        if !built_in::insert_order(conn, id, &lines, window).await? {
            return Ok(Placement::AlreadyExists);
        }
        built_in::subtract_available(conn, mapping, &requested, true).await?;
        Ok(Placement::Placed)
    }

    /// Marks an order paid. It succeeds until the order is released, even past the deadline. Needs the built-in tables.
    pub async fn pay<'c>(&self, tx: impl Into<Driver<'c>>, id: &str) -> Result<Payment> {
        let (conn, mapping) = (&mut self.wrap_transaction(tx), self.require_built_in_tables("pay")?);
        let id = &mapping.parse_id(id)?;
        let status = built_in::lock_status(conn, id).await?;
        // MySQL locks a row that is newer than the snapshot, but would show none of its lines, so no stock would move.
        if status.is_some()
            && conn.dialect.get_engine() == Engine::MySql
            && orders::find_orders(conn, mapping, &[id]).await?[0].as_row().is_none()
        {
            return Err(Error::Unavailable(format!(
                "order {id} is newer than this transaction's snapshot. Roll back, and try again"
            )));
        }
        Ok(match status.as_deref() {
            None => Payment::NotFound,
            Some("pending") => {
                let quantities = built_in::lock_reserved(conn, mapping, id).await?;
                self.check_snapshot(conn, id).await?;
                built_in::mark_paid(conn, id).await?;
                built_in::subtract_reserved(conn, mapping, &quantities).await?;
                Payment::Paid
            }
            Some("cancelled") => Payment::TooLate,
            Some(_) => Payment::AlreadyPaid,
        })
    }

    /// Like [`Shop::pay`], but also pays a cancelled order if all of its stock is still available.
    /// An order whose release restored something in Redis is always too late, because that may have been sold since.
    pub async fn pay_or_revive<'c>(&self, tx: impl Into<Driver<'c>>, id: &str) -> Result<Payment> {
        let (conn, mapping) = (&mut self.wrap_transaction(tx), self.require_built_in_tables("pay")?);
        let payment = self.pay(conn.as_driver(), id).await?;
        if payment != Payment::TooLate {
            return Ok(payment);
        }
        let id = &mapping.parse_id(id)?;
        let may_restore_in_redis = mapping.redis_actions.iter().any(|action| action.command.is_restoring());
        if log::find_restored_in_redis(conn, id).await?.unwrap_or(may_restore_in_redis) {
            return Ok(Payment::TooLate);
        }
        let requested = built_in::read_quantities(conn, mapping, id).await?;
        let missing_sku = built_in::lock_available(conn, mapping, &requested).await?;
        self.check_snapshot(conn, id).await?;
        if missing_sku.is_some() {
            return Ok(Payment::TooLate);
        }
        built_in::subtract_available(conn, mapping, &requested, false).await?;
        built_in::mark_paid(conn, id).await?;
        let now = state::read_clock(conn).await?.now;
        log::append(conn, now, vec![Entry::new(id, Kind::Revived, &serde_json::json!({}))]).await?;
        Ok(Payment::Revived)
    }

    /// Releases an unpaid order now, exactly as a deadline would, with the cause `cancelled`.
    pub async fn cancel<'c>(&self, tx: impl Into<Driver<'c>>, id: &str) -> Result<Cancellation> {
        Ok(self.cancel_with_report(&mut self.wrap_transaction(tx), id).await?.0)
    }

    /// Also returns, for a cancelled order, a JSON object with the `restored` and `shortfall` items of each section.
    pub(crate) async fn cancel_with_report(&self, conn: &mut Conn<'_>, id: &str) -> Result<(Cancellation, Value)> {
        let id = &self.mapping.parse_id(id)?;
        let caller_zone = self.set_mapping_zone(conn).await?;
        let outcome = self.release_order(conn, id).await;
        restore_zone(conn, caller_zone, outcome).await
    }

    /// Keeps an unpaid order from being released for at least `time` from now. It never shortens a window.
    pub async fn extend<'c>(&self, tx: impl Into<Driver<'c>>, id: &str, time: Duration) -> Result<Extension> {
        let conn = &mut self.wrap_transaction(tx);
        validate_window(time)?;
        let id = &self.mapping.parse_id(id)?;
        let caller_zone = self.set_mapping_zone(conn).await?;
        let row = self.lock_order(conn, id).await;
        let row = match restore_zone(conn, caller_zone, row).await? {
            None => return Ok(Extension::NotFound),
            Some(row) if !row.order.unpaid => return Ok(Extension::NotUnpaid),
            Some(row) => row,
        };
        let now = state::read_clock(conn).await?.now;
        // The log holds milliseconds.
        let until = (now + time + Duration::from_micros(999)).trunc_subsecs(3);
        // Evaluations read the extension from the log. In a caller's REPEATABLE READ transaction, InnoDB widens a
        // timer's lock to a gap when its page splits, which would block the timers of other orders.
        if !(self.may_have_snapshot && conn.dialect.get_engine() == Engine::MySql) {
            timers::extend(conn, &row.id, until).await?;
        }
        log::append(conn, now, vec![Entry::from_extension(&row.id, until)]).await?;
        Ok(Extension::Extended { until })
    }

    /// Does not delete the order's timer, so that the caller's open transaction never blocks the worker on it.
    async fn release_order(&self, conn: &mut Conn<'_>, id: &OrderId) -> Result<(Cancellation, Value)> {
        let row = match self.lock_order(conn, id).await? {
            None => return Ok((Cancellation::NotFound, Value::Null)),
            Some(row) if !row.order.unpaid => return Ok((Cancellation::NotUnpaid, Value::Null)),
            Some(row) => row,
        };
        let timer = timers::read(conn, &[&row.id], None).await?.remove(0);
        let now = state::read_clock(conn).await?.now;
        let due =
            [DueOrder { row: &row, cause: Cause::Cancelled, trigger: "cancel", due_at: None, timer: timer.as_ref() }];
        let release =
            Release::read(conn, &self.mapping, &due).await?.lock_stock(conn, LockWait::SessionDefault).await?;
        self.check_snapshot(conn, &row.id).await?;
        Ok(match release.apply(conn, now, true).await? {
            Some(applied) => (Cancellation::Cancelled, serde_json::json!(applied.build_reports()[0])),
            None => (Cancellation::NotUnpaid, Value::Null),
        })
    }

    async fn lock_order(&self, conn: &mut Conn<'_>, id: &OrderId) -> Result<Option<OrderRow>> {
        match orders::find_orders(conn, &self.mapping, &[id]).await?.remove(0) {
            OrderLookup::Row(row) => {
                Ok(orders::lock_orders(conn, &self.mapping, &[(id, &row.key)], LockWait::SessionDefault)
                    .await?
                    .remove(0))
            }
            OrderLookup::Missing => Ok(None),
            OrderLookup::Unreadable(reason) => Err(Error::Data(reason)),
        }
    }

    async fn check_snapshot(&self, conn: &mut Conn<'_>, id: &str) -> Result<()> {
        if self.may_have_snapshot { snapshot::check_snapshot(conn, &self.mapping, id).await } else { Ok(()) }
    }

    /// Sets the session's time zone to the one that the mapping's SQL expects, and returns the previous zone.
    async fn set_mapping_zone(&self, conn: &mut Conn<'_>) -> Result<Option<String>> {
        let Some(query) = conn.dialect.get_zone_query().filter(|_| !self.mapping.is_built_in) else { return Ok(None) };
        let previous_zone = conn.fetch_one(query.into(), conn.params()).await?.text(0)?.to_owned();
        let mapping_zone = conn.dialect.format_zone(self.mapping.zone);
        set_zone(conn, Some(mapping_zone)).await?;
        Ok(Some(previous_zone))
    }

    pub(crate) fn require_built_in_tables(&self, operation: &str) -> Result<&Mapping> {
        let make_error = || {
            Error::Config(format!(
                "`{operation}` needs built-in tables that the worker created, and these are the shop's own"
            ))
        };
        self.mapping.is_built_in.then_some(&*self.mapping).ok_or_else(make_error)
    }
}

/// Restores the caller's `zone` whatever the `outcome`. An error in `outcome` takes precedence: it may have aborted a
/// PostgreSQL transaction, whose rollback then restores the zone.
async fn restore_zone<T>(conn: &mut Conn<'_>, zone: Option<String>, outcome: Result<T>) -> Result<T> {
    let restored = set_zone(conn, zone).await;
    outcome.and_then(|value| restored.map(|()| value))
}

async fn set_zone(conn: &mut Conn<'_>, zone: Option<String>) -> Result<()> {
    let Some(zone) = zone else { return Ok(()) };
    let mut params = conn.params();
    conn.execute(conn.dialect.build_set_zone(&params.text(&*zone)), params).await.map(drop)
}

fn validate_window(window: Duration) -> Result<()> {
    if window > MAX_WINDOW {
        return Err(Error::Input(format!(
            "a window is at most ten years, but this one is {}",
            humantime::format_duration(window)
        )));
    }
    Ok(())
}

pub(crate) fn validate_sku(sku: &str) -> Result<()> {
    validate_id(sku)
        .map_err(|_| Error::Input(format!("invalid SKU {sku:?}: a SKU has 1 to 255 bytes and no control characters")))
}
