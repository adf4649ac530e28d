//! `order cancel --dry-run`: runs the release of one order, reads the rows that it changes, and rolls back.
//!
//! It writes none of the worker's tables, and so does not need them.

mod also;
mod irreversible;
mod redis;
mod report;
mod rows;
mod targets;

use std::collections::BTreeMap;

pub use report::{DryRunOutcome, DryRunReport, EventPreview, RedisPreview, RowChange, Step, Values};

use super::timeline;
use crate::db::{Conn, Engine, LockWait, template};
use crate::domain::event::Cause;
use crate::domain::redis::RedisEntry;
use crate::domain::{OrderId, Time, format_rfc3339};
use crate::mapping::Mapping;
use crate::mapping::orders::{self, OrderLookup, OrderRow};
use crate::mapping::table::Key;
use crate::release::{DueOrder, Release};
use crate::storage::{Store, migrations, state};
use crate::{Config, Error, Result};
use also::AlsoObserver;
use rows::{RowReader, StoredRow};

struct DryRun<'a> {
    config: &'a Config,
    mapping: &'a Mapping,
    order_reader: RowReader,
    /// One for each restore section.
    stock_readers: Vec<RowReader>,
    also_observer: AlsoObserver,
    report: DryRunReport,
    redis_entries: Vec<RedisEntry>,
}

pub async fn preview_cancellation(store: &Store, config: &Config, id: &str) -> Result<DryRunReport> {
    let (db, mapping) = (&store.db, &*store.mapping);
    let id = &mapping.parse_id(id)?;
    let is_installed = migrations::is_installed(&mut db.connect().await?).await?;
    let now = state::read_clock_and_install_time(&mut db.connect().await?, is_installed).await?.0.now;
    let row = match db.read(async |conn| orders::find_orders(conn, mapping, &[id]).await).await?.remove(0) {
        OrderLookup::Row(row) => row,
        OrderLookup::Missing => {
            return Ok(DryRunReport::new(DryRunOutcome::NotFound, describe_missing_order(mapping, id)));
        }
        OrderLookup::Unreadable(reason) => return Ok(DryRunReport::new(DryRunOutcome::Failed, reason)),
    };

    let mut dry_run = DryRun::prepare(store, config, &row).await?;
    let mut transaction = db.begin().await?;
    let result = dry_run.release_order(&mut transaction, &row, now).await;
    let DryRun { mut report, redis_entries, also_observer, .. } = dry_run;
    if let Err(error) = result {
        if error.may_pass() {
            return Err(transaction.abort(error).await);
        }
        report =
            DryRunReport { steps: also_observer.steps, ..DryRunReport::new(DryRunOutcome::Failed, error.to_string()) };
    }
    irreversible::roll_back_completely(transaction).await?;

    report.redis = redis::preview_entries(&config.redis, redis_entries).await;
    if is_installed && row.order.unpaid {
        report.notes.push(format!("Unless it is cancelled: {}", timeline::read(store, config, id).await?.summary));
    } else if row.order.unpaid {
        let deadline = row.order.deadline.map(format_rfc3339);
        report.notes.extend(deadline.map(|deadline| format!("Its orders.deadline is {deadline}.")));
    }
    if row.order.unpaid && row.order.hold {
        report.notes.push("It meets orders.hold, which delays a worker, but not `order cancel`.".into());
    }
    Ok(report)
}

impl<'a> DryRun<'a> {
    /// Does all that needs no lock, so that the transaction holds its locks briefly.
    async fn prepare(store: &'a Store, config: &'a Config, row: &OrderRow) -> Result<Self> {
        let (db, mapping) = (&store.db, &*store.mapping);
        let conn = &mut db.connect().await?;
        let mut irreversible_steps = irreversible::find_irreversible_steps(conn, mapping).await?;
        let order_reader = RowReader::describe(conn, mapping.table.clone()).await?;
        let mut stock_readers = Vec::new();
        for restore in &mapping.restores {
            stock_readers.push(RowReader::describe(conn, restore.table.clone()).await?);
        }
        let also_observer = AlsoObserver::prepare(conn, mapping, &mut irreversible_steps).await?;
        if let Some((key, reason)) = irreversible_steps.pop_first().filter(|_| row.order.unpaid) {
            return Err(Error::Config(format!("{key}: a dry run could not be rolled back, because {reason}")));
        }
        let report = DryRunReport::default();
        Ok(Self { config, mapping, order_reader, stock_readers, also_observer, report, redis_entries: Vec::new() })
    }

    /// The steps of `Shop::cancel`, without its writes to the log and the outbox.
    async fn release_order(&mut self, conn: &mut Conn<'_>, row: &OrderRow, now: Time) -> Result<()> {
        let mapping = self.mapping;
        conn.execute_script(conn.dialect.get_long_lock_timeout_sql().into()).await?;
        let locked =
            orders::lock_orders(conn, mapping, &[(&row.id, &row.key)], LockWait::SessionDefault).await?.remove(0);
        let order_before = self.order_reader.read_order(conn, mapping, row).await?;
        let Some(row) = locked.filter(|row| row.order.unpaid) else {
            self.report = DryRunReport::new(DryRunOutcome::NotUnpaid, self.describe_settled_order(conn, &order_before));
            return Ok(());
        };
        self.also_observer.mark_unmatched_statements(mapping, &row);
        self.also_observer.order_values = order_before.first().map(|row| row.values.clone()).unwrap_or_default();

        let due = [DueOrder { row: &row, cause: Cause::Cancelled, trigger: "cancel", due_at: None, timer: None }];
        let release = Release::read(conn, mapping, &due).await?;
        let sections = release.list_reservations().iter();
        let sections: Vec<_> = sections.map(|section| (section.lines.len(), section.rows.clone())).collect();
        let release = release.lock_stock(conn, LockWait::SessionDefault).await?;
        let stock_before = self.read_stock(conn, &sections).await?;
        let applied = release.write_shop_tables(conn, now, true, &mut self.also_observer).await?;
        let applied = applied.ok_or_else(|| Error::Data("orders.cancel changed no row".into()))?;
        if conn.dialect.get_engine() == Engine::Postgres {
            // Deferred constraints and triggers would run at the commit.
            conn.execute_script("SET CONSTRAINTS ALL IMMEDIATE".into()).await?;
        }

        let order_after = self.order_reader.read_order(conn, mapping, &row).await?;
        let name = if mapping.deletes_orders() { "orders.delete" } else { "orders.cancel" };
        let mut steps =
            vec![Step { changes: self.order_reader.diff_rows(order_before, order_after), ..Step::new(name) }];
        steps.append(&mut self.also_observer.steps);
        if mapping.deletes_orders() {
            steps.rotate_left(1);
        }
        let stock_after = self.read_stock(conn, &sections).await?;
        let stock = self.stock_readers.iter().zip(stock_before.into_iter().zip(stock_after));
        let changes = stock.map(|(reader, (before, after))| reader.diff_rows(before, after));
        steps.extend(build_restore_steps(mapping, sections.iter().map(|(line_count, _)| *line_count).zip(changes)));

        let mut restore_report = serde_json::json!(applied.build_reports()[0]);
        self.report = DryRunReport {
            steps,
            restored: restore_report["restored"].take(),
            shortfall: restore_report["shortfall"].take(),
            event: EventPreview::new(self.config, mapping, applied.build_event(0, now)),
            ..DryRunReport::default()
        };
        self.redis_entries = applied.build_redis_entries();
        Ok(())
    }

    async fn read_stock(&self, conn: &mut Conn<'_>, sections: &[(usize, Vec<Key>)]) -> Result<Vec<Vec<StoredRow>>> {
        let mut rows = Vec::new();
        for (reader, (_, keys)) in self.stock_readers.iter().zip(sections) {
            rows.push(reader.read_by_keys(conn, keys).await?);
        }
        Ok(rows)
    }

    /// Shows `orders.unpaid` with the values of the columns that it names.
    fn describe_settled_order(&self, conn: &Conn<'_>, rows: &[StoredRow]) -> String {
        let unpaid = self.config.get_mapping().orders.unpaid;
        let is_named = |name: &str| {
            template::list_words(conn.dialect.get_engine(), &unpaid).any(|word| word.eq_ignore_ascii_case(name))
        };
        let values = rows.iter().flat_map(|row| &row.values).filter(|(name, _)| is_named(name));
        let values: String = values.map(|(name, value)| format!(", and {name} is {value}")).collect();
        format!("it does not meet orders.unpaid, which is `{}`{values}", unpaid.trim())
    }
}

/// `sections` has the line count and the changed rows of each. A row that several change is listed under the first.
fn build_restore_steps(mapping: &Mapping, sections: impl Iterator<Item = (usize, Vec<RowChange>)>) -> Vec<Step> {
    let mut first_sections = BTreeMap::new();
    let build_step = |(index, (line_count, mut changes)): (usize, (usize, Vec<RowChange>))| {
        let mut note = (line_count == 0).then(|| "its lines have no row with a quantity for this order".to_owned());
        changes.retain(|change| {
            let row = (change.table.clone(), serde_json::json!(change.key).to_string());
            let first_index = *first_sections.entry(row).or_insert(index);
            if first_index != index {
                note = Some(format!("a row under restore.{} includes its change", mapping.restores[first_index].name));
            }
            first_index == index
        });
        Step { changes, note, ..Step::new(&format!("restore.{}", mapping.restores[index].name)) }
    };
    sections.enumerate().map(build_step).collect()
}

fn describe_missing_order(mapping: &Mapping, id: &OrderId) -> String {
    let filter = if mapping.filter.is_some() { " and meets orders.filter" } else { "" };
    format!("no row of {} has {} = {:?}{filter}", mapping.table.sql, mapping.id.name, id.as_str())
}
