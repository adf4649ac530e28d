//! Runs the statements of `orders.also`.

use crate::Result;
use crate::db::Conn;
use crate::domain::Time;
use crate::mapping::orders::{self, OrderRow};
use crate::mapping::{AlsoStatement, Mapping};

/// A dry run implements this to read the rows before and after each statement.
pub trait AlsoRunner {
    /// Runs `also` for `row`, and returns the number of rows that it matched.
    async fn run_statement(
        &mut self,
        conn: &mut Conn<'_>,
        mapping: &Mapping,
        also: &AlsoStatement,
        row: &OrderRow,
        now: Time,
    ) -> Result<u64>;
}

pub struct DirectRunner;

impl AlsoRunner for DirectRunner {
    async fn run_statement(
        &mut self,
        conn: &mut Conn<'_>,
        mapping: &Mapping,
        also: &AlsoStatement,
        row: &OrderRow,
        now: Time,
    ) -> Result<u64> {
        let mut params = conn.params();
        conn.execute(orders::build_also_sql(&mut params, mapping, also, Some(row), now), params).await
    }
}
