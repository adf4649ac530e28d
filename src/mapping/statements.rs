//! The statements of a release as the worker sends them, for validation and for EXPLAIN.

use rust_decimal::Decimal;

use super::Mapping;
use super::orders::{self, OrderRow};
use super::stock::{self, StockDelta};
use super::table::{Column, Key};
use crate::db::{Conn, Params};
use crate::domain::Time;

/// A config key, and the SQL and parameters of a statement that it gives.
pub type Statement = (String, String, Params);

impl Mapping {
    /// The statements that write to the shop's tables, for `order`. Without one, they match no row.
    pub fn list_write_statements(&self, conn: &Conn<'_>, order: Option<&OrderRow>) -> Vec<Statement> {
        let now = Time::UNIX_EPOCH;
        let mut statements = vec![match &self.cancel {
            Some(cancel) => build_statement(conn, "orders.cancel", |params| {
                orders::build_cancel_sql(params, self, cancel, order.as_slice(), false, now)
            }),
            None => build_statement(conn, "orders.delete", |params| orders::build_delete_sql(params, self, order)),
        }];
        for (index, also) in self.also.iter().enumerate() {
            statements.push(build_statement(conn, &format!("orders.also[{index}]"), |params| {
                orders::build_also_sql(params, self, also, order, now)
            }));
        }
        for restore in &self.restores {
            let key = format!("restore.{}{}", restore.name, if restore.set.is_some() { ".set" } else { "" });
            let row = build_sample_key(&restore.table.key);
            let delta = order.map(|_| StockDelta { row: &row, raise: Decimal::ONE, lower: Decimal::ONE });
            statements.push(build_statement(conn, &key, |params| {
                stock::build_update_sql(params, self, restore, delta.as_slice(), false, now)
            }));
        }
        statements
    }

    /// The statements that find `order`, its lines and their counters.
    pub fn list_read_statements(&self, conn: &Conn<'_>, order: &OrderRow) -> Vec<Statement> {
        let (id_column, id) = (std::slice::from_ref(&self.id), vec![order.id.to_string()]);
        let mut statements = vec![build_statement(conn, "the lookup by orders.id", |params| {
            orders::build_select_sql(
                conn.dialect,
                self,
                &orders::join_filtered(params, self, id_column, [&id].into_iter()),
            )
        })];
        for query in self.list_lines_queries() {
            let id = if query.order.can_hold(&order.id) { &order.id } else { query.order.get_sample_value() };
            statements.push(build_statement(conn, &query.config_key, |params| query.build_select_sql(params, &[id])));
        }
        for restore in &self.restores {
            let key = build_sample_key(&restore.key);
            statements.push(build_statement(conn, &format!("restore.{}.key", restore.name), |params| {
                let join = restore.table.join(params, &restore.key, [&key].into_iter(), Vec::new());
                stock::build_select_sql(conn.dialect, &restore.table, &join, None)
            }));
        }
        statements
    }
}

fn build_statement(conn: &Conn<'_>, key: &str, build_sql: impl FnOnce(&mut Params) -> String) -> Statement {
    let mut params = conn.params();
    (key.into(), build_sql(&mut params), params)
}

pub(super) fn build_sample_key(columns: &[Column]) -> Key {
    columns.iter().map(|column| column.get_sample_value().into()).collect()
}
