//! Finds the id that an order of the previous mapping has under the current one.

use std::collections::HashMap;

use super::MappingIdentity;
use crate::Result;
use crate::db::Conn;
use crate::domain::order_id::MAX_ID_BYTES;
use crate::mapping::{Mapping, table};

/// The previous and the new id of each order that `worker_table` names, where both are unambiguous.
pub async fn find_id_pairs(
    conn: &mut Conn<'_>,
    mapping: &Mapping,
    previous: &MappingIdentity,
    current: &MappingIdentity,
    worker_table: &str,
) -> Result<Vec<(String, String)>> {
    if previous.table != current.table || table::find_column(&mapping.table.columns, &previous.id_column).is_err() {
        return Ok(Vec::new());
    }
    let previous_column = mapping.table.describe_column(conn, &previous.id_column).await?;
    let (dialect, filter) = (conn.dialect, mapping.get_filter());
    let [previous_id, new_id] = [&previous_column, &mapping.id].map(|column| dialect.as_text(&column.sql, &column.ty));
    // If the filter has changed, any row of the table may be the one that a previous id named.
    let previous_filter = if previous.filter == current.filter { filter } else { "1 = 1" };
    let sql = format!(
        "SELECT {previous_id}, CASE WHEN {filter} THEN {new_id} END FROM {} \
         WHERE {previous_filter} AND {} IN (SELECT order_id FROM {worker_table})",
        mapping.table.sql,
        dialect.as_stored_id(&previous_id)
    );
    let rows = conn.fetch(sql, conn.params()).await?;
    let pairs = rows.iter().map(|row| Ok((row.text(0)?, row.text(1)?))).collect::<Result<Vec<_>>>()?;
    Ok(filter_unambiguous_pairs(&pairs))
}

fn filter_unambiguous_pairs(pairs: &[(&str, &str)]) -> Vec<(String, String)> {
    let (mut previous_counts, mut new_counts) = (HashMap::<_, usize>::new(), HashMap::<_, usize>::new());
    for (previous_id, new_id) in pairs {
        *previous_counts.entry(previous_id).or_default() += 1;
        *new_counts.entry(new_id).or_default() += 1;
    }
    let usable_pairs = pairs.iter().filter(|(previous_id, new_id)| {
        previous_counts[previous_id] == 1 && new_counts[new_id] == 1 && (1..MAX_ID_BYTES).contains(&new_id.len())
    });
    usable_pairs.map(|&(previous_id, new_id)| (previous_id.into(), new_id.into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_that_is_ambiguous_or_null_is_not_rekeyed() {
        let pairs = [("1", "a"), ("2", "b"), ("2", "c"), ("3", "d"), ("4", "d"), ("5", "")];
        assert_eq!(filter_unambiguous_pairs(&pairs), [("1".to_owned(), "a".to_owned())]);
    }
}
