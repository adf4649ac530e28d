//! The SQL that selects unpaid orders by their times and their timers.

use std::time::Duration;

use crate::db::Params;
use crate::domain::Time;
use crate::mapping::{Mapping, TimestampExpression};

const IDLE_STATES: &str = "('waiting', 'unannounced')";

/// Which unpaid orders to find.
#[derive(Debug, Clone, Copy)]
pub enum OrderFilter {
    /// Orders with `after < deadline <= until`.
    Deadline { after: Option<Time>, until: Time },
    /// Orders whose deadline is at or before this time, and that have a timer or were created after it.
    Backdated(Time),
    /// Orders with no deadline in their row or timer, and with `after < created + age <= until`.
    Aged { age: Duration, after: Option<Time>, until: Time },
    /// Orders created by this time, with no deadline in their row.
    /// They have no timer, or an `unannounced` one without a deadline.
    Unannounced(Time),
    /// Orders that are parked, or whose timer has been overdue since before this time.
    OverdueTimer(Time),
}

/// Filters the orders by their timers. A timer is idle if its state is in `IDLE_STATES`.
#[derive(Debug, Clone, Copy)]
pub enum TimerFilter {
    Any,
    /// Orders with no timer, or with an idle timer whose next run is after this time.
    NotRunBy(Time),
    /// Orders with no timer, or with an idle timer that is not extended beyond this time.
    IdleAt(Time),
    Missing,
    /// All orders, in a database that has no timers table yet.
    NotInstalled,
}

/// Which SQL of the mapping is skipped for an order whose timer is not idle, such as a parked one:
/// the time comparisons, or also `orders.unpaid`. Skipped SQL cannot use an index.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Guard {
    Times,
    All,
}

/// `None` if the mapping lacks the time that `order_filter` compares.
pub fn build_from_clause(
    params: &mut Params,
    mapping: &Mapping,
    order_filter: OrderFilter,
    timer_filter: TimerFilter,
    guard: Option<Guard>,
) -> Option<String> {
    let (dialect, created, deadline) = (params.dialect, mapping.created.as_ref(), mapping.deadline.as_ref());
    let timers_table = params.namespace.qualify("timers");
    let mut conditions = vec![mapping.unpaid.clone()];
    let mut build_range = |timestamp: &TimestampExpression, after: Option<Time>, until: Time| {
        let until = timestamp.compare(params, "<=", until);
        [until]
            .into_iter()
            .chain(after.map(|after| timestamp.compare(params, ">", after)))
            .collect::<Vec<_>>()
            .join(" AND ")
    };
    let no_deadline = deadline.map(|deadline| dialect.is_time_unset(&deadline.sql));
    let deadline_condition = match order_filter {
        OrderFilter::Deadline { after, until } => {
            conditions.push(build_range(deadline?, after, until));
            "1 = 1".into()
        }
        OrderFilter::Backdated(time) => {
            conditions.push(build_range(deadline?, None, time));
            let newer =
                created.map(|created| format!(" OR o_.created_ > {}", params.time(created.to_stored_time(time))));
            format!("(t_.order_id IS NOT NULL{})", newer.unwrap_or_default())
        }
        OrderFilter::Aged { age, after, until } => {
            conditions.push(build_range(created?, after.map(|after| after - age), until - age));
            conditions.extend(no_deadline);
            "t_.due_at IS NULL".into()
        }
        OrderFilter::Unannounced(cutoff) => {
            conditions.extend(created.map(|created| {
                format!("({} OR {})", build_range(created, None, cutoff), dialect.is_time_unset(&created.sql))
            }));
            conditions.extend(no_deadline);
            "(t_.order_id IS NULL OR t_.state = 'unannounced' AND t_.due_at IS NULL)".into()
        }
        OrderFilter::OverdueTimer(cutoff) => format!(
            "(t_.state = 'parked' OR t_.state NOT IN ('dropped', 'shadowed') \
             AND COALESCE(t_.since, t_.next_look_at) < {})",
            params.time(cutoff)
        ),
    };
    let id = dialect.as_text(&mapping.id.sql, &mapping.id.ty);
    let mut condition = conditions.join(" AND ");
    if let Some(guard) = guard {
        let timer = format!("SELECT 1 FROM {timers_table} x_ WHERE x_.order_id = {}", dialect.as_stored_id(&id));
        // Only CASE fixes the order of evaluation.
        let (unpaid, times) = (&mapping.unpaid, format!("CASE WHEN {condition} THEN 1 END"));
        condition = format!(
            "CASE WHEN EXISTS ({timer} AND x_.state NOT IN {IDLE_STATES}) THEN 0 WHEN {unpaid} THEN {times} END = 1"
        );
        if guard == Guard::Times {
            condition = format!("{unpaid} AND {condition}");
        }
    }
    // The shop's SQL is in a subquery, where the timer's columns cannot shadow its names.
    let orders = format!(
        "(SELECT {id} AS id_{}{} FROM {} WHERE {condition}) AS o_",
        TimestampExpression::build_columns(created, dialect, "created"),
        TimestampExpression::build_columns(deadline, dialect, "deadline"),
        mapping.table.sql,
    );
    let idle = format!("t_.order_id IS NULL OR t_.state IN {IDLE_STATES}");
    let timer_condition = match timer_filter {
        TimerFilter::Any => "1 = 1".into(),
        TimerFilter::Missing => "t_.order_id IS NULL".into(),
        TimerFilter::IdleAt(time) => format!("{idle} AND COALESCE(t_.not_before, 0) <= {}", params.time(time)),
        TimerFilter::NotRunBy(time) => format!("{idle} AND t_.next_look_at > {}", params.time(time)),
        TimerFilter::NotInstalled if matches!(order_filter, OrderFilter::OverdueTimer(_)) => return None,
        TimerFilter::NotInstalled => return Some(format!("{orders} WHERE o_.id_ IS NOT NULL")),
    };
    Some(format!(
        "{orders} LEFT JOIN {timers_table} t_ ON t_.order_id = {} \
         WHERE o_.id_ IS NOT NULL AND {deadline_condition} AND ({timer_condition})",
        dialect.as_stored_id("o_.id_"),
    ))
}
