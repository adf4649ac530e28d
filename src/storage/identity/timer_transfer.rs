//! Rekeys or parks the timers, and rekeys their reminders, when the mapping changes.

use serde::Serialize;

use super::MappingIdentity;
use super::id_pairs::find_id_pairs;
use crate::Result;
use crate::db::{Cells, Conn, Join, format_cell};
use crate::domain::Time;
use crate::mapping::Mapping;
use crate::storage::timers::{self, TABLE};
use crate::storage::unreadable::{self, Unreadable};
use crate::storage::{reminders, state};

const CHUNK_SIZE: usize = 1000;
/// Distinguishes new ids from previous ones until all are replaced. No valid id has a control character.
const NEW_ID_PREFIX: char = '\u{1}';

#[derive(Debug, Default, Serialize)]
pub struct TimerTransfer {
    /// How many timers now have the new id of their order.
    pub rekeyed_count: usize,
    pub parked: Vec<ParkedTimer>,
}

/// A timer whose order is unknown under the new mapping. It is the body of a parked entry,
/// in which no field reads as an order id, so that no replay can apply it to another order.
#[derive(Debug, Serialize)]
pub struct ParkedTimer {
    pub previous_table: String,
    pub previous_column: String,
    pub previous_value: String,
    pub due_at: Option<Time>,
    pub not_before: Option<Time>,
}

/// Gives each timer the new id of its order if `orders.table` is unchanged, and parks every other one.
pub async fn transfer_timers(
    conn: &mut Conn<'_>,
    mapping: &Mapping,
    previous: &MappingIdentity,
    current: &MappingIdentity,
) -> Result<TimerTransfer> {
    let table = conn.namespace.qualify(TABLE);
    let now = state::read_clock(conn).await?.now;
    // An order may have an extension in the log, and no timer yet.
    timers::move_extensions(conn, i64::MAX, now).await?;
    let rekeyed_count = assign_prefixed_ids(conn, mapping, previous, current, TABLE).await?;
    let parked = park_remaining_timers(conn, previous, now).await?;
    conn.execute(format!("UPDATE {table} SET order_id = SUBSTR(order_id, 2)"), conn.params()).await?;
    Ok(TimerTransfer { rekeyed_count, parked })
}

/// Gives each reminder the new id of its order, and deletes every other one, whose id may now name another order.
pub async fn transfer_reminders(
    conn: &mut Conn<'_>,
    mapping: &Mapping,
    previous: &MappingIdentity,
    current: &MappingIdentity,
) -> Result<()> {
    let table = conn.namespace.qualify(reminders::TABLE);
    assign_prefixed_ids(conn, mapping, previous, current, reminders::TABLE).await?;
    conn.execute(format!("DELETE FROM {table} WHERE SUBSTR(order_id, 1, 1) <> '{NEW_ID_PREFIX}'"), conn.params())
        .await?;
    conn.execute(format!("UPDATE {table} SET order_id = SUBSTR(order_id, 2)"), conn.params()).await.map(drop)
}

/// Replaces each id in `table_name` that has a new id by [`NEW_ID_PREFIX`] and that id. Returns the order count.
async fn assign_prefixed_ids(
    conn: &mut Conn<'_>,
    mapping: &Mapping,
    previous: &MappingIdentity,
    current: &MappingIdentity,
    table_name: &'static str,
) -> Result<usize> {
    let table = conn.namespace.qualify(table_name);
    let id_pairs = find_id_pairs(conn, mapping, previous, current, &table).await?;
    for chunk in id_pairs.chunks(CHUNK_SIZE) {
        let mut params = conn.params();
        let previous_ids = Cells::keys(chunk.iter().map(|(previous_id, _)| previous_id.as_str()));
        let new_ids = Cells::Keys(chunk.iter().map(|(_, new_id)| format!("{NEW_ID_PREFIX}{new_id}")).collect());
        let join = Join::from_worker_table(&mut params, table_name, "order_id", vec![previous_ids, new_ids]);
        conn.execute(conn.dialect.build_update(&join, &format!("order_id = {}", format_cell(1))), params).await?;
    }
    Ok(id_pairs.len())
}

/// Replaces each timer that has no [`NEW_ID_PREFIX`] by a parked entry.
async fn park_remaining_timers(conn: &mut Conn<'_>, previous: &MappingIdentity, now: Time) -> Result<Vec<ParkedTimer>> {
    let table = conn.namespace.qualify(TABLE);
    let remaining = format!("FROM {table} WHERE SUBSTR(order_id, 1, 1) <> '{NEW_ID_PREFIX}'");
    let mut timers = Vec::new();
    for row in conn.fetch(format!("SELECT order_id, due_at, not_before {remaining} ORDER BY 1"), conn.params()).await? {
        timers.push(ParkedTimer {
            previous_table: previous.table.clone(),
            previous_column: previous.id_column.clone(),
            previous_value: row.text(0)?.into(),
            due_at: row.get_optional_time(1)?,
            not_before: row.get_optional_time(2)?,
        });
    }
    let build_entry = |timer: &ParkedTimer| {
        let reason =
            format!("the timer of order {:?} under the previous mapping, with {previous}", timer.previous_value);
        let mut entry = Unreadable::new(&serde_json::to_vec(timer).expect("a timer serializes"), reason);
        entry.parked_at = now;
        entry
    };
    for chunk in timers.chunks(CHUNK_SIZE) {
        unreadable::park(conn, chunk.iter().map(build_entry).collect()).await?;
    }
    conn.execute(format!("DELETE {remaining}"), conn.params()).await?;
    Ok(timers)
}
