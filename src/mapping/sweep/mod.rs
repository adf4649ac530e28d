//! Finds unpaid orders in the shop's table, whether or not a message came for them.

mod query;

use std::ops::Range;
use std::time::{Duration, Instant};

use query::{Guard, build_from_clause};
pub use query::{OrderFilter, TimerFilter};

use super::{Mapping, TimestampExpression};
use crate::db::{Database, Params, Row};
use crate::domain::OrderId;
use crate::domain::Time;
use crate::{Error, Fault, Result};

/// How long a guard stays in use before the faster query is tried again.
const GUARD_PERIOD: Duration = Duration::from_mins(1);

/// Runs each query in its own transaction. If a row raises an error, it repeats the query with a [`Guard`].
pub struct Scanner<'a> {
    db: &'a Database,
    mapping: &'a Mapping,
    pub timeout: Duration,
    /// The guard that recent queries needed, and when it was set.
    guard: Option<(Guard, Instant)>,
}

/// Whether the mapping's SQL failed on the values of some row.
pub fn is_row_error(error: &Error) -> bool {
    error.fault() == Fault::Rows && !error.is_statement_timeout()
}

impl<'a> Scanner<'a> {
    pub fn new(db: &'a Database, mapping: &'a Mapping, timeout: Duration) -> Self {
        Self { db, mapping, timeout, guard: None }
    }

    pub fn reset_guard(&mut self) {
        self.guard = None;
    }

    /// Up to `limit` orders, each with its deadline or, if it has none, the time at which it reached its age.
    pub async fn find_orders(
        &mut self,
        order_filter: OrderFilter,
        timer_filter: TimerFilter,
        limit: usize,
    ) -> Result<Vec<(OrderId, Option<Time>)>> {
        let (mapping, mut orders) = (self.mapping, Vec::new());
        for row in self
            .fetch_selection(order_filter, timer_filter, |from| format!("SELECT o_.* FROM {from} LIMIT {limit}"))
            .await?
        {
            let created = TimestampExpression::read_time(mapping.created.as_ref(), &row, 1, None)?;
            let deadline = match order_filter {
                OrderFilter::Aged { age, .. } => created.map(|created| created + age),
                _ => TimestampExpression::read_time(mapping.deadline.as_ref(), &row, 3, Some(created))?,
            };
            // An invalid id cannot have a timer, so the order is skipped.
            if let Ok(id) = mapping.parse_id(row.text(0)?) {
                orders.push((id, deadline));
            }
        }
        Ok(orders)
    }

    /// The ids at the positions `page`, in the order of the time that `order_filter` compares.
    pub async fn find_soonest(
        &mut self,
        order_filter: OrderFilter,
        timer_filter: TimerFilter,
        page: Range<usize>,
    ) -> Result<Vec<OrderId>> {
        let time = if matches!(order_filter, OrderFilter::Aged { .. }) { "created_" } else { "deadline_" };
        let (limit, offset) = (page.len(), page.start);
        let to_query = |from| format!("SELECT o_.id_ FROM {from} ORDER BY o_.{time}, 1 LIMIT {limit} OFFSET {offset}");
        let rows = self.fetch_selection(order_filter, timer_filter, to_query).await?;
        rows.iter().map(|row| row.text(0).map(OrderId::from_stored)).collect()
    }

    pub async fn count_orders(&mut self, order_filter: OrderFilter, timer_filter: TimerFilter) -> Result<i64> {
        let rows =
            self.fetch_selection(order_filter, timer_filter, |from| format!("SELECT COUNT(*) FROM {from}")).await?;
        rows.first().map_or(Ok(0), |row| row.int(0))
    }

    /// The first `limit` ids after `after`, in the column's order. It evaluates no time of the mapping.
    pub async fn list_ids(&self, after: Option<&str>, only_unpaid: bool, limit: usize) -> Result<Vec<OrderId>> {
        let Mapping { table, id, unpaid, .. } = self.mapping;
        let build = |params: &mut Params| {
            let dialect = params.dialect;
            let after = after.map(|after| format!("> {}", dialect.as_type(&params.text(after), &id.ty)));
            let (range, unpaid) = (
                after.as_deref().unwrap_or("IS NOT NULL"),
                if only_unpaid { unpaid } else { self.mapping.get_filter() },
            );
            let (text, column) = (dialect.as_text(&id.sql, &id.ty), &id.sql);
            Some(format!(
                "SELECT {text} AS id_ FROM {} WHERE {column} {range} AND {unpaid} ORDER BY {column} LIMIT {limit}",
                table.sql
            ))
        };
        self.fetch(build).await?.iter().map(|row| row.text(0).map(OrderId::from_stored)).collect()
    }

    async fn fetch_selection(
        &mut self,
        order_filter: OrderFilter,
        timer_filter: TimerFilter,
        to_query: impl Fn(String) -> String,
    ) -> Result<Vec<Row>> {
        self.guard = self.guard.filter(|(_, since)| since.elapsed() < GUARD_PERIOD);
        loop {
            let guard = self.guard.map(|(guard, _)| guard);
            let rows = self
                .fetch(|params| {
                    build_from_clause(params, self.mapping, order_filter, timer_filter, guard).map(&to_query)
                })
                .await;
            let next_guard = match guard {
                _ if !rows.as_ref().is_err_and(is_row_error) || matches!(timer_filter, TimerFilter::NotInstalled) => {
                    return rows;
                }
                None => Guard::Times,
                Some(Guard::Times) => Guard::All,
                Some(Guard::All) => return rows,
            };
            self.guard = Some((next_guard, Instant::now()));
        }
    }

    /// Returns no rows if `build` returns `None`.
    async fn fetch(&self, build: impl FnOnce(&mut Params) -> Option<String>) -> Result<Vec<Row>> {
        self.db
            .read(async |conn| {
                conn.statement_timeout = self.timeout;
                let mut params = conn.params();
                match build(&mut params) {
                    Some(sql) => conn.fetch(sql, params).await,
                    None => Ok(Vec::new()),
                }
            })
            .await
    }
}
