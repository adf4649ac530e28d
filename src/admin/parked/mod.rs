//! Lists, replays and drops parked entries.

mod redis;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use serde::Serialize;

use super::{Operator, log_entries};
use crate::db::{Conn, LockWait};
use crate::domain::OrderId;
use crate::domain::deadline::{DeadlineFacts, DeadlineSource, MessageDeadline};
use crate::domain::timer::{Lane, Schedule, State};
use crate::domain::{DAY, Time};
use crate::ingest::decode::message::visit_bodies;
use crate::mapping::Mapping;
use crate::storage::log::{self, Kind};
use crate::storage::unreadable::{self, MAX_STORED_BYTES, Unreadable};
use crate::storage::{Store, state, timers};
use crate::{Config, Result};

/// The number of entries that one transaction replays or drops.
const BATCH_SIZE: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ParkedKind {
    Order,
    /// An id that matches no order.
    Missing,
    Unreadable,
    /// An entry of the Redis outbox.
    Redis,
}

#[derive(Debug, Serialize)]
pub struct ParkedEntry {
    pub id: String,
    pub kind: ParkedKind,
    pub reason: String,
    pub parked_at: Option<Time>,
    pub due_at: Option<Time>,
    #[serde(rename = "body_base64", serialize_with = "serialize_base64", skip_serializing_if = "Option::is_none")]
    pub body: Option<Vec<u8>>,
    /// The length of the original body. `body` may be truncated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub body_bytes: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Replay,
    Drop,
}

#[derive(Debug, Default, Serialize)]
pub struct ActionResult {
    pub done: usize,
    /// The id of each entry that was not changed, and the reason.
    pub refused: Vec<(String, String)>,
}

/// Returns up to `limit` entries, existing orders first, with the first `body_bytes` of each unreadable body.
pub async fn list(store: &Store, limit: usize, body_bytes: usize) -> Result<Vec<ParkedEntry>> {
    let conn = &mut store.db.connect().await?;
    let orders = timers::find_parked(conn, limit).await?.into_iter().map(|(id, timer)| ParkedEntry {
        id: id.to_string(),
        kind: if timer.schedule.state == State::Orphaned { ParkedKind::Missing } else { ParkedKind::Order },
        reason: timer.schedule.reason.unwrap_or_default(),
        parked_at: timer.schedule.since,
        due_at: timer.facts.deadline.map(|deadline| deadline.latest),
        body: None,
        body_bytes: None,
    });
    let messages = unreadable::list(conn, limit, body_bytes).await?.into_iter().map(|message| ParkedEntry {
        id: message.id,
        kind: ParkedKind::Unreadable,
        reason: message.reason,
        parked_at: Some(message.parked_at),
        due_at: message.due,
        body: Some(message.body),
        body_bytes: Some(message.size),
    });
    let mut entries: Vec<_> = orders.chain(messages).collect();
    if !store.mapping.redis_actions.is_empty() {
        entries.extend(redis::list_entries(conn, limit).await?);
    }
    entries.sort_by_key(|entry| {
        (entry.kind != ParkedKind::Order, entry.kind != ParkedKind::Redis, std::cmp::Reverse(entry.parked_at))
    });
    entries.truncate(limit);
    Ok(entries)
}

/// A replay schedules a new evaluation, and keeps the entry's due time. A drop changes no order.
pub async fn apply_action(
    store: &Store,
    config: &Config,
    action: Action,
    ids: &[String],
    by: Operator,
) -> Result<ActionResult> {
    let mut ids = ids.iter().map(|id| store.mapping.parse_id(id)).collect::<Result<Vec<_>, _>>()?;
    ids.sort_unstable();
    ids.dedup();
    let mut result = ActionResult::default();
    for ids in ids.chunks(BATCH_SIZE) {
        let batch =
            store.db.write(async |conn| apply_to_batch(conn, &store.mapping, config, action, ids, by).await).await?;
        result.done += batch.done;
        result.refused.extend(batch.refused);
    }
    Ok(result)
}

async fn apply_to_batch(
    conn: &mut Conn<'_>,
    mapping: &Mapping,
    config: &Config,
    action: Action,
    ids: &[OrderId],
    by: Operator,
) -> Result<ActionResult> {
    let now = state::read_clock(conn).await?.now;
    let mut done_ids = apply_to_timers(conn, action, &Vec::from_iter(ids), now).await?;
    if !mapping.redis_actions.is_empty() {
        done_ids.extend(redis::apply_action(conn, action, ids, by, now).await?);
    }
    let ids: Vec<_> = ids.iter().map(OrderId::as_str).collect();
    let messages = unreadable::read(conn, &ids, if action == Action::Replay { MAX_STORED_BYTES } else { 0 }).await?;
    let is_parked =
        |id: &str| done_ids.iter().any(|done| done == id) || messages.iter().any(|message| message.id == id);
    let unknown_ids = ids.iter().filter(|id| !is_parked(id));
    let mut refused: Vec<_> = unknown_ids.map(|id| (id.to_string(), "nothing with this id is parked".into())).collect();
    for message in messages {
        if action == Action::Replay {
            // A batch that an earlier version parked has several orders.
            let mut order_ids = Vec::new();
            visit_bodies(&message.body, None, &config.message.id_pointer, |_, id| order_ids.push(id));
            match order_ids.into_iter().collect::<Result<Vec<_>, _>>() {
                Ok(order_ids) => {
                    for id in order_ids {
                        replay_message(conn, &mapping.parse_id(&id)?, &message, now).await?;
                    }
                }
                Err(error) => {
                    refused.push((message.id, format!("it is still unreadable: {error}")));
                    continue;
                }
            }
        }
        unreadable::remove(conn, &[&message.id]).await?;
        done_ids.push(message.id);
    }
    let kind = if action == Action::Replay { Kind::Replayed } else { Kind::Dropped };
    log::append(conn, now, log_entries::make_action_entries(by, kind, &done_ids)).await?;
    Ok(ActionResult { done: done_ids.len(), refused })
}

/// Returns the ids that had a parked timer.
async fn apply_to_timers(conn: &mut Conn<'_>, action: Action, ids: &[&OrderId], now: Time) -> Result<Vec<String>> {
    let (mut changed, mut deleted) = (Vec::new(), Vec::new());
    for (id, timer) in ids.iter().zip(timers::read(conn, ids, Some(LockWait::SessionDefault)).await?) {
        let Some(mut timer) = timer.filter(|timer| timer.schedule.state.get_lane() == Lane::Parked) else { continue };
        match (action, timer.schedule.state) {
            (Action::Replay, _) => (timer.schedule, timer.answer) = (Schedule::wait_until(now), None),
            (Action::Drop, State::Orphaned) => {
                deleted.push(*id);
                continue;
            }
            (Action::Drop, _) => timer.schedule.state = State::Dropped,
        }
        changed.push((*id, timer));
    }
    timers::update(conn, &changed.iter().map(|(id, timer)| (*id, timer)).collect::<Vec<_>>()).await?;
    timers::remove(conn, &deleted).await?;
    Ok(changed.iter().map(|(id, _)| *id).chain(deleted).map(OrderId::to_string).collect())
}

async fn replay_message(conn: &mut Conn<'_>, id: &OrderId, message: &Unreadable, now: Time) -> Result<()> {
    let to_deadline = |source, latest| MessageDeadline { source, earliest: Time::UNIX_EPOCH, latest, window: None };
    let direct = message.is_direct.then(|| to_deadline(DeadlineSource::Direct, message.parked_at));
    let facts = DeadlineFacts {
        deadline: message.due.map(|due| to_deadline(DeadlineSource::Announcement, due)).or(direct),
        announcement_count: message.due.is_some().into(),
        announced_at: message.due.and(Some(message.parked_at)),
        ..DeadlineFacts::default()
    };
    timers::lock_and_add_facts(conn, id, facts, if facts.deadline.is_some() { now } else { now + DAY }).await
}

fn serialize_base64<S: serde::Serializer>(body: &Option<Vec<u8>>, serializer: S) -> Result<S::Ok, S::Error> {
    body.as_ref().map(|body| BASE64_STANDARD.encode(body)).serialize(serializer)
}
