//! Rekeys the log when the mapping changes. Evaluations read it by id, and a previous id may name another order.

use std::collections::HashMap;

use super::MappingIdentity;
use super::id_pairs::find_id_pairs;
use crate::Result;
use crate::db::{Cells, Conn, Join, format_cell};
use crate::domain::order_id::MAX_ID_BYTES;
use crate::mapping::Mapping;
use crate::storage::log::{self, OPERATOR, TABLE};

const PAGE_SIZE: usize = 1000;
/// Marks the id of an entry whose order is unknown under the current mapping.
const PREVIOUS_ID_PREFIX: &str = "previous-mapping:";

/// Gives each entry the new id of its order, or else its previous id with [`PREVIOUS_ID_PREFIX`].
pub async fn transfer_log(
    conn: &mut Conn<'_>,
    mapping: &Mapping,
    previous: &MappingIdentity,
    current: &MappingIdentity,
) -> Result<()> {
    let table = conn.namespace.qualify(TABLE);
    let new_ids: HashMap<_, _> = find_id_pairs(conn, mapping, previous, current, &table).await?.into_iter().collect();
    let get_new_id = |id: &str| match new_ids.get(id) {
        Some(new_id) => new_id.clone(),
        None if id == OPERATOR || id.starts_with(PREVIOUS_ID_PREFIX) => id.into(),
        None => {
            format!("{PREVIOUS_ID_PREFIX}{}", &id[..id.floor_char_boundary(MAX_ID_BYTES - PREVIOUS_ID_PREFIX.len())])
        }
    };
    let mut end_id = i64::MAX;
    loop {
        let entries = log::find_before(conn, end_id, PAGE_SIZE).await?;
        let Some(oldest) = entries.last() else { return Ok(()) };
        end_id = oldest.id;
        let mut params = conn.params();
        let rows = params.bind_rows(vec![
            Cells::int(entries.iter().map(|entry| entry.id)),
            Cells::Keys(entries.iter().map(|entry| get_new_id(&entry.order_id)).collect()),
        ]);
        let join =
            Join { rows, table: table.clone(), on: format!("{table}.id = {}", format_cell(0)), is_primary_key: true };
        conn.execute(conn.dialect.build_update(&join, &format!("order_id = {}", format_cell(1))), params).await?;
    }
}
