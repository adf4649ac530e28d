//! `order list`.

use std::sync::Arc;

use clap::builder::PossibleValuesParser;

use super::output::format_table;
use super::{Context, Outcome};
use crate::admin::order_list::{self, OrderList, list_state_names, parse_state};
use crate::domain::format_rfc3339;
use crate::processor::ScheduledOrder;
use crate::storage::Store;

#[derive(clap::Args)]
pub struct Args {
    /// Only the orders in this state [default: all but parked, stray and dropped]
    #[arg(long, value_parser = PossibleValuesParser::new(list_state_names()))]
    state: Option<String>,
    /// The maximum number of orders to list
    #[arg(long, default_value_t = order_list::DEFAULT_LIMIT.into(), value_name = "N")]
    limit: u32,
}

pub async fn run(context: &Context, store: Store, Args { state, limit }: Args) -> Outcome {
    let (store, state) = (Arc::new(store), state.as_deref().map(parse_state).transpose()?);
    let OrderList { orders, has_more } = order_list::read(&store, &context.config, state, limit as usize).await?;
    let to_row = |ScheduledOrder { order_id, state, due_at, reason }: &ScheduledOrder| {
        let due_at = due_at.map(format_rfc3339).unwrap_or_default();
        [order_id.to_string(), <&str>::from(state).into(), due_at, reason.clone().unwrap_or_default()]
    };
    let lines = match (&orders[..], state) {
        ([], Some(state)) if !has_more => vec![format!("No order is in the state {}.", <&str>::from(state))],
        ([], None) if !has_more => vec!["No order is scheduled.".into()],
        _ => format_table(["ID", "STATE", "DUE", "REASON"], orders.iter().map(to_row)),
    };
    context.output.print_report(&orders, lines)?;
    if has_more {
        eprintln!("There are more than these {limit}. Raise --limit to see them.");
    }
    if !context.output.json && state.is_none() && !store.mapping.is_built_in {
        eprintln!("Orders that were overdue before the installation are not scheduled. `sweep --dry-run` lists them.");
    }
    Ok(true)
}
