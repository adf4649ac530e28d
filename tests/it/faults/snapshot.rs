//! A snapshot of the database after a run, including the audit trigger's record of each order's changes.

use std::collections::{HashMap, HashSet};

use base64::prelude::{BASE64_STANDARD, Engine as _};

use super::history::parse_order_index;
use crate::harness::Database;

pub struct DatabaseSnapshot {
    /// Indexed by order index.
    pub orders: Vec<Row>,
    /// Each SKU's available and reserved counts.
    pub stock: HashMap<String, (i64, i64)>,
    pub unreadable: HashSet<Vec<u8>>,
}

#[derive(Default)]
pub struct Row {
    pub status: String,
    pub deadline: Option<i64>,
    /// Every committed write to the row.
    pub changes: Vec<Change>,
    /// The kinds of its entries in the worker's log.
    pub log: Vec<String>,
    pub parked: bool,
    pub reopening: Option<Box<Reopening>>,
}

/// The final state of the previous order with the same id.
pub struct Reopening {
    pub at: i64,
    pub reuses_id: bool,
    pub predecessor: Row,
}

impl Row {
    /// The row that the id had at `time`.
    fn get_row_at(&mut self, time: i64) -> &mut Self {
        if self.reopening.as_ref().is_some_and(|reopening| time <= reopening.at) {
            return &mut self.reopening.as_mut().unwrap().predecessor;
        }
        self
    }
}

#[derive(Debug)]
pub struct Change {
    pub from: String,
    pub to: String,
    /// The database account that made it.
    pub account: String,
    pub at: i64,
}

impl Change {
    pub fn is_worker_account(&self) -> bool {
        self.account.starts_with("worker")
    }
}

impl DatabaseSnapshot {
    /// Installs a trigger that records every update of an order in the table `changes`.
    pub async fn install(db: &Database) {
        let columns = "order_id varchar(16), was varchar(16), became varchar(16), account varchar(16), at_ms bigint";
        db.execute(&format!("CREATE TABLE changes ({columns}); CREATE INDEX changes_at ON changes (at_ms)")).await;
        let columns = "order_id varchar(16) PRIMARY KEY, at_ms bigint, previous_deadline bigint, reuses_id integer";
        db.execute(&format!("CREATE TABLE reopenings ({columns})")).await;
        let account = db.engine.select_by_dialect("session_user", "SUBSTRING_INDEX(USER(), '@', 1)", "");
        let now = db.engine.now_ms_sql();
        let insert = format!("INSERT INTO changes VALUES (NEW.id, OLD.status, NEW.status, {account}, {now})");
        db.execute(&db.engine.create_trigger_sql("record_change", "orders", "TRUE", &insert)).await;
    }

    pub async fn read(db: &Database, orders: usize) -> Self {
        let mut orders: Vec<_> = (0..orders).map(|_| Row::default()).collect();
        let mut for_each_row = async |sql: &str, add: fn(&mut Row, &[String])| {
            for row in db.query_rows(sql).await {
                if let Some(index) = parse_order_index(&row[0]) {
                    add(&mut orders[index], &row[1..]);
                }
            }
        };
        let deadline = db.engine.epoch_ms_sql("expires_at");
        for_each_row(&format!("SELECT id, status, {deadline} FROM orders"), |order, row| {
            (order.status, order.deadline) = (row[0].clone(), row[1].parse().ok());
        })
        .await;
        for_each_row("SELECT order_id, at_ms, previous_deadline, reuses_id FROM reopenings", |order, row| {
            let predecessor = Row { status: "cancelled".into(), deadline: row[1].parse().ok(), ..Row::default() };
            order.reopening =
                Some(Box::new(Reopening { at: row[0].parse().unwrap(), reuses_id: row[2] == "1", predecessor }));
        })
        .await;
        let is_reopening = "account = 'shop' AND was = 'cancelled' AND became = 'pending'";
        for_each_row(
            &format!("SELECT order_id, was, became, account, at_ms FROM changes WHERE NOT ({is_reopening})"),
            |order, row| {
                let (from, to, account) = (row[0].clone(), row[1].clone(), row[2].clone());
                let at = row[3].parse().unwrap();
                order.get_row_at(at).changes.push(Change { from, to, account, at });
            },
        )
        .await;
        for_each_row("SELECT order_id, kind, at FROM order_release_log", |order, row| {
            order.get_row_at(row[1].parse::<i64>().unwrap() / 1000).log.push(row[0].clone());
        })
        .await;
        for_each_row("SELECT order_id FROM order_release_timers WHERE state = 'parked'", |order, _| {
            order.parked = true
        })
        .await;

        let stock = db.query_rows("SELECT sku, available, reserved FROM inventory").await;
        let counts = |row: &Vec<String>| (row[0].clone(), (row[1].parse().unwrap(), row[2].parse().unwrap()));
        let bodies = db.query_lines("SELECT body FROM order_release_unreadable").await;
        let unreadable = bodies.iter().map(|body| BASE64_STANDARD.decode(body).unwrap()).collect();
        Self { orders, stock: stock.iter().map(counts).collect(), unreadable }
    }
}
