//! Checks the shop's orders and stock against what the worker did. It changes nothing.

use std::time::Duration;

use super::findings::{Findings, Level};
use crate::client::built_in;
use crate::db::Conn;
use crate::domain::OrderId;
use crate::domain::pause::Clock;
use crate::domain::{Time, format_rfc3339};
use crate::mapping::sweep::{OrderFilter, Scanner, TimerFilter};
use crate::mapping::{Mapping, orders};
use crate::scheduler::sweep::{SCAN_TIMEOUT, build_order_filters};
use crate::storage::log::{self, Kind, StoredEntry};
use crate::storage::{Store, state, timers};
use crate::{Config, Result};

/// The maximum number of findings that are listed for one subject.
const MAX_FINDINGS: usize = 1000;
const LOG_PAGE_SIZE: usize = 2000;
/// The time allowed for a healthy worker to receive an order's message, or to release a due order.
const PROCESSING_MARGIN: Duration = Duration::from_secs(30);

/// The texts of one audit check.
struct Check {
    subject: &'static str,
    ok_message: &'static str,
    fix: &'static str,
}

const PAID: Check = Check {
    subject: "paid after release",
    ok_message: "no released order is now paid",
    fix: "refund the buyer or reserve the stock again, and make the shop's payment update conditional on the order being unpaid",
};
const PAID_WITHOUT_STOCK: Check = Check {
    fix: "refund the buyer or reopen the order, and make the shop's payment update conditional on the order being unpaid",
    ..PAID
};
const SHORTFALL: Check = Check {
    subject: "stock difference",
    ok_message: "every release restored its order's full quantity",
    fix: "count that stock, and find what else changed or deleted its row",
};
const OVERDUE: Check = Check {
    subject: "overdue",
    ok_message: "no unpaid order is overdue",
    fix: "`order show ID` gives the reason. `sweep --all` releases those from before the worker was installed",
};
const UNDECIDED: Check = Check { ok_message: "shadow mode has a decision for every overdue order", ..OVERDUE };
const UNANNOUNCED: Check = Check {
    subject: "no deadline",
    ok_message: "every unpaid order has a deadline",
    fix: "publish its message, or set sweep.unannounced_after",
};
const RESERVED: Check = Check {
    subject: "reserved",
    ok_message: "every reserved count is the sum of its pending orders",
    fix: "set it to that sum, and find what changes orders without moving their stock",
};

/// Reads the log as far back as `period`, or all of it.
pub async fn run(store: &Store, config: &Config, period: Option<Duration>) -> Result<Findings> {
    let mut findings = Findings::default();
    let Clock { now, shadow_since, .. } = state::read_clock(&mut store.db.connect().await?).await?;
    let LogProblems { paid_after_release, shortfalls, missing_counter_count } =
        check_log(store, now, period.map(|period| now - period)).await?;
    match store.mapping.paid {
        None if !config.detects_late_payments() => {}
        Some(_) if !config.detects_late_payments() => findings.add(
            Level::Note,
            "orders.paid",
            "late payments are not checked: this pipeline restores nothing and sends no event",
            "remove orders.paid if a release does not cancel the order. Otherwise set [restore], event.url or broker.enabled",
        ),
        _ if store.mapping.deletes_orders() => findings.add(
            Level::Note,
            PAID.subject,
            "not checked: orders.delete leaves no row that could be paid",
            "have the shop refund a payment whose order does not exist",
        ),
        Some(_) if !config.restores_stock() => PAID_WITHOUT_STOCK.add_findings(&mut findings, paid_after_release),
        Some(_) => PAID.add_findings(&mut findings, paid_after_release),
        None => findings.add(Level::Note, PAID.subject, "not checked: orders.paid is not set", "set orders.paid"),
    }
    if config.restores_stock() {
        SHORTFALL.add_findings(&mut findings, shortfalls);
    }
    if missing_counter_count > 0 {
        let message = format!("{missing_counter_count} changes were skipped because their Redis counter did not exist");
        findings.add(Level::Note, SHORTFALL.subject, message, "none is needed if those sales had ended");
    }

    let mut scanner = Scanner::new(&store.db, &store.mapping, SCAN_TIMEOUT);
    let overdue_check = if shadow_since.is_some() { UNDECIDED } else { OVERDUE };
    overdue_check.add_findings(&mut findings, find_overdue(&mut scanner, config, now).await?);
    if shadow_since.is_some() {
        let message = "no worker releases orders, and those that one would have released do not count as overdue";
        findings.add(Level::Note, "shadow mode", message, "`audit --shadow` shows what the shop did with them");
    }
    if config.sweep.unannounced_after.is_none() {
        let found = scanner
            .find_orders(OrderFilter::Unannounced(now - PROCESSING_MARGIN), TimerFilter::Any, MAX_FINDINGS + 1)
            .await?;
        UNANNOUNCED.add_findings(
            &mut findings,
            found
                .iter()
                .map(|(id, _)| format!("order {id} is unpaid, and has no row deadline and no message"))
                .collect(),
        );
    }
    if store.mapping.is_built_in {
        let describe =
            |(sku, reserved, pending)| format!("{sku} has {reserved} reserved, but its pending orders hold {pending}");
        let mismatches = store
            .db
            .read(async |conn| {
                conn.statement_timeout = SCAN_TIMEOUT;
                built_in::find_reserved_mismatches(conn, MAX_FINDINGS + 1).await
            })
            .await?;
        RESERVED.add_findings(&mut findings, mismatches.into_iter().map(describe).collect());
    }
    Ok(findings)
}

/// The messages of the checks that read the log.
#[derive(Default)]
struct LogProblems {
    paid_after_release: Vec<String>,
    shortfalls: Vec<String>,
    /// A Redis counter is deleted when its sale ends, so its absence is no problem.
    missing_counter_count: usize,
}

/// Checks the log entries from `start` on, or all of them, newest first.
async fn check_log(store: &Store, now: Time, start: Option<Time>) -> Result<LogProblems> {
    let (mut problems, mut cursor) = (LogProblems::default(), Some(i64::MAX));
    while let Some(end_id) = cursor {
        let mut entries = store.db.read(async |conn| log::find_before(conn, end_id, LOG_PAGE_SIZE).await).await?;
        entries.retain(|entry| start.is_none_or(|start| entry.at >= start));
        cursor = entries.last().map(|entry| entry.id);
        for entry in entries.iter().filter(|entry| entry.kind == Kind::Shortfall) {
            if entry.detail.get().starts_with(r#"{"redis.actions."#) {
                problems.missing_counter_count += 1;
            } else if problems.shortfalls.len() <= MAX_FINDINGS {
                let StoredEntry { order_id, detail, .. } = entry;
                problems.shortfalls.push(format!("order {order_id} had less than its quantity restored: {detail}"));
            }
        }
        if problems.paid_after_release.len() <= MAX_FINDINGS {
            entries.retain(|entry| entry.kind == Kind::Released);
            let paid = store.db.read(async |conn| find_paid_orders(conn, &store.mapping, &entries, now).await).await?;
            problems.paid_after_release.extend(paid);
        }
    }
    Ok(problems)
}

/// Describes each order in `releases` that is now paid, unless it was revived or reopened, or its id was reused.
async fn find_paid_orders(
    conn: &mut Conn<'_>,
    mapping: &Mapping,
    releases: &[StoredEntry],
    now: Time,
) -> Result<Vec<String>> {
    // After a deletion, a row with the same id is another order.
    let Some(condition) = mapping.paid.as_ref().filter(|_| !mapping.deletes_orders()) else { return Ok(Vec::new()) };
    let ids: Vec<_> = releases.iter().map(|entry| OrderId::from_stored(&entry.order_id)).collect();
    let lookups = orders::find_orders(conn, mapping, &Vec::from_iter(&ids)).await?;
    let found = releases.iter().zip(&lookups).filter_map(|(entry, lookup)| Some((entry.at, lookup.as_row()?)));
    let (release_times, rows): (Vec<_>, Vec<_>) = found.unzip();
    let indexes = orders::filter_by_condition(conn, mapping, &rows, condition).await?;
    let ids: Vec<_> = indexes.iter().map(|index| &rows[*index].id).collect();
    // Timers are read before the log: a worker logs that a reopened order was paid, and then deletes its timer.
    let timers = timers::read(conn, &ids, None).await?;
    let histories = log::find_histories(conn, &ids).await?;

    let mut messages = Vec::new();
    for ((index, timer), history) in indexes.into_iter().zip(timers).zip(histories) {
        let (row, released_at) = (rows[index], release_times[index]);
        let Some(previous) = history.previous_release.filter(|previous| previous.released_at == released_at) else {
            continue;
        };
        let is_reopened = timer.is_some_and(|timer| previous.is_older_than_announcement(&timer.facts));
        let is_another_order = row.order.created.is_some_and(|created| released_at < created && created <= now);
        if !is_reopened && !is_another_order {
            messages.push(format!("order {} was released at {}, and is now paid", row.id, format_rfc3339(released_at)));
        }
    }
    Ok(messages)
}

/// Describes the unpaid orders whose row deadline or timer is overdue by more than [`PROCESSING_MARGIN`].
async fn find_overdue(scanner: &mut Scanner<'_>, config: &Config, now: Time) -> Result<Vec<String>> {
    let cutoff = now - PROCESSING_MARGIN;
    let mut found = Vec::new();
    for filter in build_order_filters(config, None, cutoff - config.release.grace.0) {
        found.extend(scanner.find_orders(filter, TimerFilter::IdleAt(cutoff), MAX_FINDINGS + 1).await?);
    }
    found.extend(scanner.find_orders(OrderFilter::OverdueTimer(cutoff), TimerFilter::Any, MAX_FINDINGS + 1).await?);
    found.sort();
    found.dedup_by(|a, b| a.0 == b.0);
    Ok(found.into_iter().map(|(id, _)| format!("order {id} is unpaid and overdue")).collect())
}

impl Check {
    fn add_findings(&self, findings: &mut Findings, mut messages: Vec<String>) {
        if messages.is_empty() {
            findings.add_ok(self.subject, self.ok_message);
        }
        if messages.len() > MAX_FINDINGS {
            messages.truncate(MAX_FINDINGS);
            messages.push(format!("there are more than these {MAX_FINDINGS}"));
        }
        for message in messages {
            findings.add(Level::Problem, self.subject, message, self.fix);
        }
    }
}
