//! The rows of a statement, kept so that it can be repeated for a part of them.

use std::ops::Range;

use super::{Cells, Params};

/// The rows that [`Params::bind_rows`] has bound.
pub struct BoundRows {
    pub columns: Vec<Cells>,
    /// The indexes of their values among the statement's.
    pub value_indexes: Range<usize>,
}

impl BoundRows {
    pub fn get_row_count(&self) -> usize {
        self.columns[0].len()
    }

    /// The text cells of the row at `index`.
    pub fn get_key(&self, index: usize) -> Vec<String> {
        let get_part = |cells: &Cells| match cells {
            Cells::Keys(keys) => Some(keys[index].clone()),
            Cells::Text(texts) => texts[index].clone(),
            Cells::Int(_) => None,
        };
        self.columns.iter().filter_map(get_part).collect()
    }

    pub fn select_rows(&self, indexes: &[usize]) -> Vec<Cells> {
        let select = |cells: &Cells| match cells {
            Cells::Keys(keys) => Cells::Keys(indexes.iter().map(|index| keys[*index].clone()).collect()),
            Cells::Text(texts) => Cells::text(indexes.iter().map(|index| texts[*index].clone())),
            Cells::Int(ints) => Cells::int(indexes.iter().map(|index| ints[*index])),
        };
        self.columns.iter().map(select).collect()
    }

    /// Returns the derived table and the values of the statement of `params`, with only the rows in `range`.
    /// They keep their positions.
    pub fn rebind_range(&self, params: &Params, range: Range<usize>) -> (String, Params) {
        let (values, Range { start, end }) = (&params.values, self.value_indexes.clone());
        let namespace = params.namespace.clone();
        let mut params =
            Params { dialect: params.dialect, namespace, values: values[..start].to_vec(), bound_rows: None };
        let sql = params.dialect.bind_rows(&mut params, self.select_rows(&Vec::from_iter(range.clone())), range.start);
        params.values.extend_from_slice(&values[end..]);
        (sql, params)
    }
}
