//! Binds rows on MySQL 5.7, which has no `JSON_TABLE`.
//!
//! Each column is bound as one byte string, with the offsets and lengths of its cells as fixed-width digits, and a
//! generated series of row numbers indexes them. Unlike a `UNION ALL` with one `SELECT` per row, the statement has only
//! a few forms, so it stays prepared, and its placeholder count does not depend on the row count.

use std::borrow::Cow;
use std::fmt::Write;

use crate::db::params::Value;
use crate::db::{Cells, Params, ROWS};

/// The number of rows in each table of the cross join that generates the series.
const RADIX: usize = 8;
/// The width of an offset or a length. `max_allowed_packet` is at most 1 GiB.
const FIELD_WIDTH: usize = 10;

/// Binds `columns` as a derived table. Its first row has the position `first_index + 1`.
pub fn bind_packed_rows(params: &mut Params, columns: &[Cells], first_index: usize) -> String {
    let position = format!("i_ + {} AS n_", params.int(first_index as i64 + 1));
    let bind = |(index, cells)| format!(", {} AS c{index}_", bind_column(params, cells));
    let cells: String = columns.iter().enumerate().map(bind).collect();
    format!("(SELECT {position}{cells} FROM {}) AS {ROWS}", bind_series(params, columns[0].len()))
}

/// An expression for the cell of row `i_`. Substrings of byte strings take constant time, unlike those of text.
fn bind_column(params: &mut Params, cells: &Cells) -> String {
    let (mut bytes, mut offsets, mut lengths) = (Vec::new(), String::new(), String::new());
    for index in 0..cells.len() {
        let cell = match cells {
            Cells::Keys(keys) => Some(Cow::from(&keys[index])),
            Cells::Text(texts) => texts[index].as_deref().map(Cow::from),
            Cells::Int(ints) => ints[index].map(|int| int.to_string().into()),
        };
        let length = cell.as_ref().map_or(-1, |text| text.len() as i64);
        write!(offsets, "{:0FIELD_WIDTH$}", bytes.len() + 1)
            .and_then(|()| write!(lengths, "{length:0FIELD_WIDTH$}"))
            .expect("a string accepts any text");
        bytes.extend_from_slice(cell.unwrap_or_default().as_bytes());
    }
    let [bytes, offsets, lengths] =
        [bytes, offsets.into_bytes(), lengths.into_bytes()].map(|value| params.bind(Value::Bytes(value)));
    let read_field = |fields| format!("CAST(SUBSTRING({fields}, i_ * {FIELD_WIDTH} + 1, {FIELD_WIDTH}) AS SIGNED)");
    let cell = format!("SUBSTRING({bytes}, {}, NULLIF({}, -1))", read_field(offsets), read_field(lengths));
    match cells {
        Cells::Int(_) => format!("CAST({cell} AS SIGNED)"),
        Cells::Keys(_) | Cells::Text(_) => format!("CONVERT({cell} USING utf8mb4)"),
    }
}

/// A derived table with the ascending numbers `i_` in `0..row_count`. Without its LIMIT, the server could drop the order.
fn bind_series(params: &mut Params, row_count: usize) -> String {
    let digit_count = row_count.saturating_sub(1).checked_ilog(RADIX).unwrap_or(0) + 1;
    let (mut terms, mut tables) = (Vec::new(), Vec::new());
    for digit in 0..digit_count {
        let values: Vec<_> = (0..RADIX).map(|value| format!("SELECT {} AS v_", value * RADIX.pow(digit))).collect();
        terms.push(format!("d{digit}_.v_"));
        tables.push(format!("({}) AS d{digit}_", values.join(" UNION ALL ")));
    }
    let (sum, row_count) = (terms.join(" + "), params.int(row_count as i64));
    format!(
        "(SELECT {sum} AS i_ FROM {} WHERE {sum} < {row_count} ORDER BY 1 LIMIT {}) AS s_",
        tables.join(", "),
        RADIX.pow(digit_count)
    )
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::db::dialect::mysql::MySql;

    #[test]
    fn thousands_of_row_counts_share_four_statements() {
        let namespace = crate::db::Namespace::from_config(&crate::Config::from_toml("").unwrap());
        let build_statement = |row_count| {
            let namespace = namespace.clone();
            let mut params = Params { dialect: &MySql::V57, namespace, values: Vec::new(), bound_rows: None };
            (params.bind_rows(vec![Cells::Int(vec![None; row_count])]), params.values.len())
        };
        assert_eq!((0..4096).step_by(7).map(build_statement).collect::<BTreeSet<_>>().len(), 4);
    }
}
