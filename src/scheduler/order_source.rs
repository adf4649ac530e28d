//! Pages through the orders that will be evaluated, soonest first.

use std::ops::Range;

use crate::Result;
use crate::db::Database;
use crate::domain::OrderId;
use crate::mapping::sweep::{OrderFilter, Scanner, TimerFilter};
use crate::storage::timers::{self, TimerRange};

#[derive(Debug, Clone, Copy)]
pub enum OrderSource {
    Timers(TimerRange),
    /// The shop's table. An order without a message has no timer until shortly before its deadline.
    Rows(OrderFilter, TimerFilter),
}

impl OrderSource {
    /// Returns the ids at the positions `page`. An order that moves between two calls may be missed or repeated.
    pub async fn read_page(self, db: &Database, scanner: &mut Scanner<'_>, page: Range<usize>) -> Result<Vec<OrderId>> {
        match self {
            Self::Timers(range) => timers::find_in_range(&mut db.connect().await?, range, page).await,
            Self::Rows(order_filter, timer_filter) => scanner.find_soonest(order_filter, timer_filter, page).await,
        }
    }
}
