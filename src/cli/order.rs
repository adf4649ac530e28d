//! `order`: place, pay, cancel, extend or show one order.

use anyhow::Context as _;
use serde_json::{Value, json};

use super::{Context, Outcome, order_dry_run, order_list};
use crate::admin::timeline;
use crate::config::ConfigDuration;
use crate::db::Transaction;
use crate::domain::format_rfc3339;
use crate::storage::Store;
use crate::{Cancellation, Extension, Item, OrderCreated, Payment, Placement, Producer, Shop};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Reserve stock for a new order, and publish its message
    Place {
        id: String,
        #[arg(value_name = "SKU=QUANTITY", required = true, value_parser = parse_item)]
        items: Vec<Item>,
        /// The payment window [default: release.default_window]
        #[arg(long, visible_alias = "ttl")]
        window: Option<ConfigDuration>,
    },
    /// Mark an order paid, unless it is too late
    Pay {
        id: String,
        /// If the order was cancelled, pay it anyway if all of its stock is still available
        #[arg(long)]
        revive: bool,
    },
    /// Release an unpaid order now
    Cancel {
        id: String,
        /// Print each row and Redis key that would change, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Give an unpaid order more time
    Extend {
        id: String,
        /// The minimum time from now until the order is released
        #[arg(long = "for", value_name = "TIME")]
        time: ConfigDuration,
    },
    /// Show why an order was or was not released
    Show { id: String },
    /// List the scheduled orders, soonest first
    List(order_list::Args),
}

const NOT_FOUND: (bool, &str) = (false, "does not exist");

pub async fn run(context: Context, command: Command) -> Outcome {
    if let Command::Cancel { id, dry_run: true } = &command {
        return order_dry_run::run(&context, id).await;
    }
    let store = context.open_store().await?;
    let shop = Shop::new(&store);
    let not_unpaid = format!("is not {}, and was left as it is", context.config.get_unpaid_label());
    match command {
        Command::Show { id } => show_timeline(&context, &store, &id).await,
        Command::List(args) => order_list::run(&context, store, args).await,
        Command::Place { id, items, window } => {
            let window = super::publish::resolve_window(&context.config, window);
            let producer = context.config.broker.enabled.then(|| Producer::new(&context.config)).transpose()?;
            let outcome =
                run_as_checkout(&store, async |conn| shop.place(conn.as_driver(), &id, &items, window).await).await?;
            let message = match &outcome {
                Placement::Placed => {
                    format!("is placed, and must be paid within {}", humantime::format_duration(window))
                }
                Placement::OutOfStock { sku } => format!("was not placed: {sku} is out of stock"),
                Placement::AlreadyExists => "already exists".into(),
            };
            let is_placed = report_outcome(&context, &id, &outcome, (outcome == Placement::Placed, &message))?;
            if let Some(producer) = producer.filter(|_| is_placed) {
                let hint = "the order is placed and the sweep will find it, but its message was not published";
                producer.publish(&OrderCreated::new(&id, window)?).await.context(hint)?;
            }
            Ok(is_placed)
        }
        Command::Pay { id, revive } => {
            let outcome = run_as_checkout(&store, async |conn| match revive {
                true => shop.pay_or_revive(conn.as_driver(), &id).await,
                false => shop.pay(conn.as_driver(), &id).await,
            })
            .await?;
            let message = match outcome {
                Payment::Paid => (true, "is paid"),
                Payment::AlreadyPaid => (true, "was already paid"),
                Payment::Revived => (true, "is revived and paid, with its stock taken again"),
                Payment::TooLate => (false, "has been cancelled: the payment is too late, so refund it"),
                Payment::NotFound => NOT_FOUND,
            };
            report_outcome(&context, &id, &outcome, message)
        }
        Command::Cancel { id, .. } => {
            let (outcome, returns) =
                run_as_checkout(&store, async |conn| shop.cancel_with_report(conn, &id).await).await?;
            match outcome {
                Cancellation::Cancelled => report_cancellation(&context, &id, &returns),
                Cancellation::NotUnpaid => report_outcome(&context, &id, &outcome, (false, not_unpaid.as_str())),
                Cancellation::NotFound => report_outcome(&context, &id, &outcome, NOT_FOUND),
            }
        }
        Command::Extend { id, time } => {
            let outcome =
                run_as_checkout(&store, async |conn| shop.extend(conn.as_driver(), &id, time.0).await).await?;
            let message = match outcome {
                Extension::Extended { until } => {
                    (true, &*format!("will not be released before {}", format_rfc3339(until)))
                }
                Extension::NotUnpaid => (false, not_unpaid.as_str()),
                Extension::NotFound => NOT_FOUND,
            };
            report_outcome(&context, &id, &outcome, message)
        }
    }
}

/// Runs `work` in a transaction with a checkout's lock timeout, which is longer than the worker's.
pub async fn run_as_checkout<T>(
    store: &Store,
    work: impl AsyncFnOnce(&mut Transaction) -> crate::Result<T>,
) -> crate::Result<T> {
    let db = &store.db;
    db.write(async |conn| {
        conn.execute_script(store.db.dialect.get_long_lock_timeout_sql().into()).await?;
        work(conn).await
    })
    .await
}

fn report_outcome(
    context: &Context,
    id: &str,
    outcome: &impl serde::Serialize,
    (is_success, message): (bool, &str),
) -> Outcome {
    context.output.print_report(outcome, [format!("Order {id} {message}.")])?;
    Ok(is_success)
}

/// Lists what was and was not restored, from the `returns` of [`Shop::cancel_with_report`].
fn report_cancellation(context: &Context, id: &str, returns: &Value) -> Outcome {
    let mut lines = Vec::new();
    for (field, label) in [("restored", "restored"), ("shortfall", "NOT restored")] {
        for (section, items) in returns[field].as_object().into_iter().flatten() {
            let items = items.as_array().into_iter().flatten();
            lines.extend(items.map(|item| format!("{label:12}  {section}: {}", describe_item(item))));
        }
    }
    let suffix = if lines.is_empty() && context.config.restores_stock() { ", and had nothing to restore" } else { "" };
    lines.insert(0, format!("Order {id} is cancelled{suffix}."));
    let mut report = json!(Cancellation::Cancelled);
    (report["restored"], report["shortfall"]) = (returns["restored"].clone(), returns["shortfall"].clone());
    context.output.print_report(&report, lines).map(|()| true)
}

/// Formats a restored item as `2 of sku=A`, and a shortfall as `1 of sku=A (reason)`.
pub fn describe_item(item: &Value) -> String {
    let format_value = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let parse_amount = |name: &str| item[name].to_string().parse::<rust_decimal::Decimal>().unwrap_or_default();
    let (amount_fields, amount, reason) = match item.get("quantity") {
        Some(_) => (&["quantity"][..], parse_amount("quantity"), String::new()),
        None => (
            &["taken", "returned", "reason"][..],
            parse_amount("taken") - parse_amount("returned"),
            format!(" ({})", format_value(&item["reason"])),
        ),
    };
    let key = item.as_object().into_iter().flatten().filter(|(name, _)| !amount_fields.contains(&name.as_str()));
    let key: Vec<_> = key.map(|(name, value)| format!("{name}={}", format_value(value))).collect();
    format!("{amount} of {}{reason}", key.join(", "))
}

async fn show_timeline(context: &Context, store: &Store, id: &str) -> Outcome {
    let timeline = timeline::read(store, &context.config, id).await?;
    let created = timeline.created_at.map(|at| format!("{}  created", format_rfc3339(at)));
    let mut entries: Vec<_> = (timeline.log.iter().map(|entry| (entry.at, format!("{} {}", entry.kind, entry.detail))))
        .chain(timeline.reminders.iter().map(|reminder| (reminder.at, format!("reminder: {reminder}"))))
        .collect();
    entries.sort_by_key(|(at, _)| *at);
    let log_lines = entries.into_iter().map(|(at, text)| format!("{}  {text}", format_rfc3339(at)));
    let next =
        timeline.timer.as_ref().map(|timer| format!("{}  next evaluation", format_rfc3339(timer.schedule.next_run_at)));
    let lines = [format!("Order {id}: {}", timeline.summary)].into_iter().chain(created).chain(log_lines).chain(next);
    let deliveries = timeline.pending_deliveries.iter().map(ToString::to_string);
    context.output.print_report(&timeline, lines.chain(deliveries))?;
    Ok(timeline.is_known())
}

fn parse_item(text: &str) -> Result<Item, &'static str> {
    let (sku, quantity) = text.rsplit_once('=').unwrap_or((text, "1"));
    quantity
        .trim()
        .parse()
        .map(|quantity| Item::new(sku.trim(), quantity))
        .map_err(|_| "expected a SKU and a whole number, as in TEA-1=2")
}
