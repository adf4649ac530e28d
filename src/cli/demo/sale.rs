//! The flash sale: some buyers pay, the other orders are released, and the final stock is verified.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::ensure;
use futures_util::future::try_join_all;

use super::{PREFIX, print_progress};
use crate::cli::Outcome;
use crate::cli::order::run_as_checkout;
use crate::cli::output::{Output, format_table};
use crate::client::built_in;
use crate::domain::get_duration_between;
use crate::storage::Store;
use crate::storage::log::{self, Kind};
use crate::{Config, Item, OrderCreated, Payment, Placement, Producer, Shop};

const SKUS: [&str; 3] = ["kettle", "teapot", "cups"];
/// The longest window comes first, so that the others queue behind it in the broker.
const WINDOWS: [u64; 3] = [8, 2, 4];

struct Sale<'a> {
    store: &'a Store,
    shop: Shop,
    producer: Option<Producer>,
    output: Output,
    started_at: Instant,
}

struct Order {
    id: String,
    sku: usize,
    quantity: u32,
    window: Duration,
    arrival_delay: Duration,
    should_pay: bool,
}

pub async fn run_sale(config: &Config, store: &Store, output: Output, orders: u32) -> Outcome {
    let order = |index: u32| Order {
        id: format!("{PREFIX}{:03}", index + 1),
        sku: fastrand::usize(..SKUS.len()),
        quantity: fastrand::u32(1..=3),
        window: Duration::from_secs(WINDOWS[index as usize % WINDOWS.len()]),
        arrival_delay: Duration::from_secs(2) * index / orders,
        should_pay: index % 5 == 1 || index % 5 == 3,
    };
    let initial_stock = i64::from(orders) * 3;
    let orders: Vec<_> = (0..orders).map(order).collect();
    for sku in SKUS {
        built_in::set_stock(&mut store.db.connect().await?, &format!("{PREFIX}{sku}"), initial_stock).await?;
    }
    print_progress(
        output,
        &format!(
            "\nA flash sale of {initial_stock} each of {}, with payment windows of 2, 4 and 8 seconds.\n",
            SKUS.join(", ")
        ),
    )?;
    let producer = config.broker.enabled.then(|| Producer::new(config)).transpose()?;
    let sale = Sale { store, shop: Shop::new(store), producer, output, started_at: Instant::now() };
    let paid = std::cell::Cell::new(None);
    let buyers = async {
        let sold = try_join_all(orders.iter().map(|order| sale.run_buyer(order))).await?;
        paid.set(Some(sold.iter().filter(|sold| **sold).count()));
        Ok(sold)
    };
    let (sold, released) = tokio::try_join!(buyers, sale.watch_releases(|| Some(orders.len() - paid.get()?)))?;

    let (mut rows, mut is_consistent) = (Vec::new(), true);
    for (index, sku) in SKUS.into_iter().enumerate() {
        let bought = orders.iter().zip(&sold).filter(|(order, sold)| **sold && order.sku == index);
        let sold: i64 = bought.map(|(order, _)| i64::from(order.quantity)).sum();
        for stock in built_in::read_stock(&mut store.db.connect().await?, Some(&format!("{PREFIX}{sku}"))).await? {
            is_consistent &= stock.reserved == 0 && stock.available + sold == initial_stock;
            rows.push([
                sku.into(),
                initial_stock.to_string(),
                sold.to_string(),
                stock.reserved.to_string(),
                stock.available.to_string(),
            ]);
        }
    }
    let paid = orders.len() - released;
    let summary = format!(
        "{paid} paid, {released} released. The stock {}.",
        if is_consistent { "adds up" } else { "DOES NOT add up" }
    );
    let lines = [
        vec![String::new()],
        format_table(["SKU", "INITIAL", "SOLD", "RESERVED", "AVAILABLE"], rows),
        vec![String::new(), summary],
    ];
    output.print_report(
        &serde_json::json!({ "paid": paid, "released": released, "adds_up": is_consistent }),
        lines.concat(),
    )?;
    Ok(is_consistent)
}

impl Sale<'_> {
    /// Places the order and, if `should_pay`, pays it. Returns whether it was paid in time.
    async fn run_buyer(
        &self,
        Order { id, sku, quantity, window, arrival_delay, should_pay }: &Order,
    ) -> anyhow::Result<bool> {
        tokio::time::sleep(*arrival_delay).await;
        let items = [Item::new(format!("{PREFIX}{}", SKUS[*sku]), *quantity)];
        let placed =
            run_as_checkout(self.store, async |conn| self.shop.place(conn.as_driver(), id, &items, *window).await)
                .await?;
        ensure!(placed == Placement::Placed, "{id} was not placed: {placed:?}");
        if let Some(producer) = &self.producer {
            producer.publish(&OrderCreated::new(id, *window)?).await?;
        }
        self.print_order_event(
            id,
            &format!("placed    {quantity} × {}, to be paid within {} s", SKUS[*sku], window.as_secs()),
        )?;
        if !should_pay {
            return Ok(false);
        }
        tokio::time::sleep(*window / 2).await;
        let paid =
            run_as_checkout(self.store, async |conn| self.shop.pay(conn.as_driver(), id).await).await? == Payment::Paid;
        self.print_order_event(id, if paid { "paid" } else { "too late to pay" })?;
        Ok(paid)
    }

    /// Prints releases from the log until their number reaches `get_unpaid_count()`, which is `None` while buyers are
    /// active.
    async fn watch_releases(&self, get_unpaid_count: impl Fn() -> Option<usize>) -> anyhow::Result<usize> {
        #[derive(serde::Deserialize)]
        struct Released {
            trigger: String,
            due_at: crate::domain::Time,
        }
        let (mut seen_ids, mut last_release_at) = (HashSet::new(), Instant::now());
        while get_unpaid_count().is_none_or(|unpaid_count| seen_ids.len() < unpaid_count) {
            ensure!(
                last_release_at.elapsed() < Duration::from_secs(120),
                "the worker has released nothing for two minutes"
            );
            tokio::time::sleep(Duration::from_millis(100)).await;
            for entry in
                log::find_before(&mut self.store.db.connect().await?, i64::MAX, 20_000).await?.into_iter().rev()
            {
                if entry.kind == Kind::Released && entry.order_id.starts_with(PREFIX) && seen_ids.insert(entry.id) {
                    let Released { trigger, due_at } = serde_json::from_str(entry.detail.get())?;
                    let (lateness_ms, by) =
                        (get_duration_between(due_at, entry.at).as_millis(), trigger.replace('_', " "));
                    self.print_order_event(
                        &entry.order_id,
                        &format!("released  {lateness_ms} ms after its deadline, by its {by}"),
                    )?;
                    last_release_at = Instant::now();
                }
            }
        }
        Ok(seen_ids.len())
    }

    fn print_order_event(&self, id: &str, event: &str) -> anyhow::Result<()> {
        print_progress(self.output, &format!("{:5.1} s  {id}  {event}", self.started_at.elapsed().as_secs_f64()))
    }
}
