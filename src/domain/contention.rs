//! Chooses the stock rows to lock first when checkouts contend for them.
//!
//! Waiting for one row while holding no lock cannot deadlock with a checkout. Holding that row also frees the rows that
//! checkouts lock after it. So each contended row is first tried alone.

use std::collections::{BTreeMap, BTreeSet};

/// An order that a transaction skipped because one of its stock rows was locked.
#[derive(Debug, Clone)]
pub struct BlockedOrder<Row> {
    /// The rows that other transactions held.
    pub contended_rows: Vec<Row>,
    /// The rest of the rows that it needs.
    pub other_rows: Vec<Row>,
}

/// Returns the rows that the next transaction waits for, before it takes any other lock. `successful_rows` are the
/// previous transaction's prelock rows, if it released an order. `tried` collects the rows that have been tried alone.
pub fn choose_prelock_rows<Row: Ord + Clone>(
    blocked: &[BlockedOrder<Row>],
    successful_rows: &[Row],
    tried: &mut BTreeSet<Row>,
) -> Vec<Row> {
    // A row that succeeded alone may be tried alone again.
    if let [row] = successful_rows {
        tried.remove(row);
    }
    let mut order_counts = BTreeMap::new();
    for row in blocked.iter().flat_map(|order| &order.contended_rows).filter(|row| !tried.contains(row)) {
        *order_counts.entry(row).or_insert(0) += 1;
    }
    if let Some((row, _)) = order_counts.into_iter().max_by_key(|(_, orders)| *orders) {
        tried.insert(row.clone());
        return vec![row.clone()];
    }
    let required_rows = blocked.iter().take(1).flat_map(|order| order.contended_rows.iter().chain(&order.other_rows));
    let contended: BTreeSet<_> = required_rows.filter(|row| tried.contains(row)).cloned().collect();
    contended.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn make_order(contended_rows: &str, other_rows: &str) -> BlockedOrder<char> {
        BlockedOrder { contended_rows: contended_rows.chars().collect(), other_rows: other_rows.chars().collect() }
    }

    #[test]
    fn each_contended_row_is_tried_alone_before_several_are_locked_together() {
        let mut tried = BTreeSet::new();
        assert_eq!(choose_prelock_rows(&[make_order("ab", "z"), make_order("b", "")], &[], &mut tried), ['b']);
        assert_eq!(choose_prelock_rows(&[make_order("a", "bz")], &[], &mut tried), ['a']);
        assert_eq!(choose_prelock_rows(&[make_order("b", "az")], &[], &mut tried), ['a', 'b']);
    }

    #[test]
    fn a_row_that_succeeded_alone_is_tried_alone_again() {
        for (successful_rows, expected) in [(&['b'][..], &['b'][..]), (&['a', 'b'], &['a', 'b']), (&[], &['a', 'b'])] {
            assert_eq!(
                choose_prelock_rows(&[make_order("b", "a")], successful_rows, &mut BTreeSet::from(['a', 'b'])),
                expected
            );
        }
    }
}
