//! Explains why no worker is going to release an unpaid order, and what the operator can do.

use crate::domain::deadline::DeadlineFacts;
use crate::domain::order::Order;
use crate::domain::{OrderId, Time};
use crate::scheduler::sweep::get_sweep_start;
use crate::storage::unreadable::{self, Unreadable};
use crate::storage::{Store, state};
use crate::{Config, Result};

/// The number of parked messages, and the bytes of each, that are searched for an order's id.
const MAX_SEARCHED_MESSAGES: usize = 1000;
const MAX_SEARCHED_BYTES: usize = 8 << 10;

/// An unpaid order that is neither parked nor dropped.
pub struct UnpaidOrder<'a> {
    pub id: &'a OrderId,
    pub order: Order,
    /// `None` if it has no timer.
    pub facts: Option<DeadlineFacts>,
    /// Its deadline with `release.grace`.
    pub deadline: Option<Time>,
}

/// Returns `None` if the order is scheduled normally.
pub async fn explain_order(store: &Store, config: &Config, unpaid: UnpaidOrder<'_>) -> Result<Option<String>> {
    let UnpaidOrder { id, order, facts, deadline } = unpaid;
    let label = config.get_unpaid_label();
    let is_announced = facts.is_some_and(|facts| facts.deadline.is_some() || !facts.is_unannounced());
    if is_announced {
        let queue = &config.broker.delay_queue;
        return Ok(deadline.is_none().then(|| {
            format!("It is {label}. Its message has no TTL, so it is due when {queue} dead-letters that message.")
        }));
    }
    let conn = &mut store.db.connect().await?;
    let (clock, installed_at) = state::read_clock_and_install_time(conn, true).await?;
    let messages = match order.deadline {
        Some(_) => Vec::new(),
        None => unreadable::list(conn, MAX_SEARCHED_MESSAGES, MAX_SEARCHED_BYTES).await?,
    };
    if let Some(Unreadable { id, reason, .. }) = messages.iter().find(|message| contains_id(&message.body, id)) {
        return Ok(Some(format!(
            "It is {label}, and a message that contains its id is parked as unreadable: {reason}. \
             Fix that, then run `order-release parked replay {id}`."
        )));
    }
    let sweep_start = installed_at.and_then(|installed_at| get_sweep_start(store, installed_at));
    let Some(deadline) = deadline else {
        let is_old = order.created.is_some_and(|created| Some(created) < sweep_start);
        return Ok(Some(describe_missing_deadline(config, is_old, !messages.is_empty())));
    };
    let is_excluded = sweep_start.is_some_and(|start| {
        deadline <= start + config.release.grace.0 && order.created.is_none_or(|created| created <= start)
    });
    Ok(match facts {
        None if is_excluded => Some(format!(
            "It is {label}, but was overdue before the worker was installed, so the sweep excludes it. \
             `order-release order cancel` releases it, and `order-release sweep --all` every such order."
        )),
        None if !config.sweep.enabled && deadline <= clock.now => Some(format!(
            "It is {label} and due, but no message has arrived for it, and sweep.enabled is false. \
             `order-release sweep` releases it."
        )),
        _ => None,
    })
}

fn describe_missing_deadline(config: &Config, is_old: bool, has_parked_messages: bool) -> String {
    let label = config.get_unpaid_label();
    let cause = if is_old { " It was placed before the worker was installed." } else { "" };
    if !config.broker.enabled {
        return format!(
            "It is {label}, and its row gives no deadline.{cause} Set orders.deadline, or orders.created and \
             sweep.unannounced_after."
        );
    }
    let parked =
        if has_parked_messages { " Its message may be unreadable: see `order-release parked list`." } else { "" };
    format!(
        "It is {label}, its row gives no deadline, and no message has arrived for it.{cause}{parked} \
         Send one with `order-release publish`, or set sweep.unannounced_after."
    )
}

/// Whether `id` occurs in `body`, and not only as a part of a longer word.
fn contains_id(body: &[u8], id: &OrderId) -> bool {
    let (text, id) = (String::from_utf8_lossy(body), id.as_str());
    let is_word_char = |c: char| c.is_ascii_alphanumeric();
    text.match_indices(id)
        .any(|(start, _)| !text[..start].ends_with(is_word_char) && !text[start + id.len()..].starts_with(is_word_char))
}
