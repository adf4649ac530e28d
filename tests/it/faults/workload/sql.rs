//! The shop's own SQL. As the guarantees require, it changes an order only under its row lock.

use std::collections::BTreeMap;

use super::OrderSpec;
use super::reopening::Reopening;
use crate::faults::history::{format_order_id, format_sku, parse_order_index};
use crate::faults::test_cluster::sleep_ms;
use crate::harness::{Engine, Session};

/// How long a payment holds its row locks before it commits, so that releases contend with it.
const GATEWAY_DELAY: i64 = 30;

/// By SKU, what to add to `available` and to `reserved`.
type StockDeltas = BTreeMap<usize, (i64, i64)>;

pub struct SqlClient<'a> {
    url: &'a str,
    /// The session to reuse. It is dropped when a transaction fails.
    idle_session: Option<Session>,
}

impl<'a> SqlClient<'a> {
    pub fn new(url: &'a str) -> Self {
        Self { url, idle_session: None }
    }

    /// Inserts the orders, retrying until committed. A duplicate key means that an earlier attempt did commit.
    pub async fn place_batch(&mut self, engine: Engine, batch: &[OrderSpec]) {
        if batch.is_empty() {
            return;
        }
        let mut deltas = StockDeltas::new();
        batch.iter().for_each(|spec| add_deltas(&mut deltas, &spec.lines, (-1, 1)));
        let sql = format!("{}; {}", build_insert_sql(engine, batch, 0), build_stock_sql(&deltas));
        while let Err(error) = self.run_transaction(async |session| session.try_query_rows(&sql).await).await {
            if error.as_database_error().is_some_and(|error| error.is_unique_violation()) {
                return;
            }
            sleep_ms(250).await;
        }
    }

    /// Sets the new status of the orders that are still pending. Returns those whose payment commit was acknowledged.
    pub async fn settle_batch(
        &mut self,
        batch: &BTreeMap<usize, &str>,
        lines: impl Fn(usize) -> Vec<(usize, i64)>,
    ) -> Vec<usize> {
        let settled = self.run_transaction(async |session| {
            let ids = quote_list(batch.keys().map(|order| format_order_id(*order)));
            let lock = format!("SELECT id, status FROM orders WHERE id IN ({ids}) ORDER BY id FOR UPDATE");
            let (mut by_status, mut deltas) = (BTreeMap::<_, Vec<_>>::new(), StockDeltas::new());
            for row in session.try_query_rows(&lock).await?.iter().filter(|row| row[1] == "pending") {
                let order = parse_order_index(&row[0]).unwrap();
                by_status.entry(batch[&order]).or_default().push(order);
                add_deltas(&mut deltas, &lines(order), (i64::from(batch[&order] == "cancelled"), -1));
            }
            if !deltas.is_empty() {
                sleep_ms(GATEWAY_DELAY).await;
                let update = |(status, orders): (&&str, &Vec<usize>)| {
                    let ids = quote_list(orders.iter().map(|order| format_order_id(*order)));
                    format!("UPDATE orders SET status = '{status}' WHERE id IN ({ids}); ")
                };
                session
                    .try_query_rows(&(by_status.iter().map(update).collect::<String>() + &build_stock_sql(&deltas)))
                    .await?;
            }
            Ok(by_status.remove("paid").unwrap_or_default())
        });
        settled.await.unwrap_or_default()
    }

    /// Cancels the orders that are still pending and creates their successors, retrying until committed.
    pub async fn reopen_batch(&mut self, engine: Engine, batch: &[Reopening]) {
        if batch.is_empty() {
            return;
        }
        while let Err(error) = self.run_transaction(async |session| reopen_orders(session, engine, batch).await).await {
            if error.as_database_error().is_some_and(|error| error.is_unique_violation()) {
                return;
            }
            sleep_ms(250).await;
        }
    }

    /// When a worker last received an order-created message, for each of `orders` that is pending.
    pub async fn read_message_receipt_times(&mut self, orders: impl Iterator<Item = usize>) -> BTreeMap<usize, i64> {
        let sql = format!(
            "SELECT id, announced_at FROM orders JOIN order_release_timers ON order_id = id
             WHERE status = 'pending' AND announced_at IS NOT NULL AND id IN ({})",
            quote_list(orders.map(format_order_id))
        );
        let rows = self.run_transaction(async |session| session.try_query_rows(&sql).await).await.unwrap_or_default();
        rows.iter().map(|row| (parse_order_index(&row[0]).unwrap(), row[1].parse::<i64>().unwrap() / 1000)).collect()
    }

    /// How many of the orders that were placed after `since` are pending.
    pub async fn count_pending_orders(&mut self, engine: Engine, since: i64) -> Option<usize> {
        let created = engine.epoch_ms_sql("created_at");
        let sql = format!("SELECT count(*) FROM orders WHERE status = 'pending' AND {created} > {since}");
        self.run_transaction(async |session| session.try_query_rows(&sql).await).await.ok()?[0][0].parse().ok()
    }

    async fn run_transaction<T>(
        &mut self,
        operation: impl AsyncFnOnce(&mut Session) -> sqlx::Result<T>,
    ) -> sqlx::Result<T> {
        let mut session = match self.idle_session.take() {
            Some(session) => session,
            None => Session::connect(self.url).await?,
        };
        session.try_query_rows("BEGIN").await?;
        let outcome = operation(&mut session).await?;
        session.try_query_rows("COMMIT").await?;
        self.idle_session = Some(session);
        Ok(outcome)
    }
}

fn build_deadline_sql(engine: Engine, spec: &OrderSpec) -> String {
    if spec.deadline_in_row { engine.now_plus_sql(spec.window) } else { "NULL".into() }
}

fn build_insert_sql(engine: Engine, specs: &[OrderSpec], generation: usize) -> String {
    let (mut orders, mut items) = (Vec::new(), Vec::new());
    for spec in specs {
        let id = format_order_id(spec.order);
        orders.push(format!("('{id}', {}, {generation})", build_deadline_sql(engine, spec)));
        items.extend(
            spec.lines
                .iter()
                .map(|(sku_index, quantity)| format!("('{id}', '{}', {quantity})", format_sku(*sku_index))),
        );
    }
    format!(
        "INSERT INTO orders (id, expires_at, generation) VALUES {}; INSERT INTO order_items (order_id, sku, quantity) VALUES {}",
        orders.join(", "),
        items.join(", ")
    )
}

/// The rows in `reopenings` separate an order's changes from its predecessor's, and make a second attempt fail with a
/// duplicate key.
async fn reopen_orders(session: &mut Session, engine: Engine, batch: &[Reopening]) -> sqlx::Result<()> {
    let ids = quote_list(batch.iter().map(|reopening| format_order_id(reopening.spec.order)));
    let (deadline, now) = (engine.epoch_ms_sql("expires_at"), engine.now_ms_sql());
    let lock = format!("SELECT id, status, {deadline} FROM orders WHERE id IN ({ids}) ORDER BY id FOR UPDATE");
    let (mut cancels, mut records, mut reopens, mut deltas) =
        (String::new(), Vec::new(), String::new(), StockDeltas::new());
    for row in session.try_query_rows(&lock).await? {
        let (id, reopening) =
            (&row[0], batch.iter().find(|reopening| format_order_id(reopening.spec.order) == row[0]).unwrap());
        let Reopening { spec, previous_lines, reuses_id } = reopening;
        if row[1] == "pending" {
            cancels += &format!("UPDATE orders SET status = 'cancelled' WHERE id = '{id}'; ");
            add_deltas(&mut deltas, previous_lines, (1, -1));
        }
        records.push(format!("('{id}', {now}, {}, {})", row[2], u8::from(*reuses_id)));
        reopens += &if *reuses_id {
            let insert = build_insert_sql(engine, std::slice::from_ref(spec), 1);
            format!("DELETE FROM order_items WHERE order_id = '{id}'; DELETE FROM orders WHERE id = '{id}'; {insert}; ")
        } else {
            let deadline = build_deadline_sql(engine, spec);
            format!("UPDATE orders SET status = 'pending', expires_at = {deadline}, generation = 1 WHERE id = '{id}'; ")
        };
        add_deltas(&mut deltas, &spec.lines, (-1, 1));
    }
    session.try_query_rows(&format!("{cancels}INSERT INTO reopenings VALUES {}", records.join(", "))).await?;
    sleep_ms(GATEWAY_DELAY).await;
    session.try_query_rows(&(reopens + &build_stock_sql(&deltas))).await.map(drop)
}

fn add_deltas(deltas: &mut StockDeltas, lines: &[(usize, i64)], (available, reserved): (i64, i64)) {
    for (sku_index, quantity) in lines {
        let sums = deltas.entry(*sku_index).or_default();
        *sums = (sums.0 + available * quantity, sums.1 + reserved * quantity);
    }
}

/// SQL that locks the stock rows in SKU order and applies `deltas`.
fn build_stock_sql(deltas: &StockDeltas) -> String {
    let skus = quote_list(deltas.keys().map(|sku_index| format_sku(*sku_index)));
    let amounts = |get_delta: fn(&(i64, i64)) -> i64| -> String {
        deltas
            .iter()
            .map(|(sku_index, sums)| format!(" WHEN '{}' THEN {}", format_sku(*sku_index), get_delta(sums)))
            .collect()
    };
    format!(
        "SELECT count(*) FROM (SELECT sku FROM inventory WHERE sku IN ({skus}) ORDER BY sku FOR UPDATE) AS locked;
         UPDATE inventory SET available = available + CASE sku{} END, reserved = reserved + CASE sku{} END
         WHERE sku IN ({skus})",
        amounts(|sums| sums.0),
        amounts(|sums| sums.1)
    )
}

fn quote_list(names: impl Iterator<Item = String>) -> String {
    names.map(|name| format!("'{name}'")).collect::<Vec<_>>().join(", ")
}
