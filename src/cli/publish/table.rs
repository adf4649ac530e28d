//! Finds the column of order ids in a CSV or TSV export.

use csv::{ReaderBuilder, StringRecord, Trim};

use super::export::{ExportError, get_line_number};
use crate::Config;

pub const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];
/// Normalized headers that usually mean the order id.
const COMMON_NAMES: [&str; 8] = ["id", "orderid", "orderno", "ordersn", "ordernumber", "订单id", "订单号", "订单编号"];
/// Those that usually mean the primary key, in a shop that also has order numbers.
const PRIMARY_KEY_NAMES: [&str; 3] = ["id", "orderid", "订单id"];
/// A header is looked for in this many rows, so that a title above it is reported as such.
const MAX_TITLE_ROWS: usize = 10;

/// The headers that select the id's column.
pub struct ColumnNames {
    /// `--column`, which replaces all others.
    required: Option<String>,
    /// Normalized names from the configuration, which take precedence over [`COMMON_NAMES`] in this order.
    preferred: Vec<String>,
    /// `orders.id`.
    mapped: String,
}

impl ColumnNames {
    pub fn new(config: &Config, required: Option<String>) -> Self {
        let pointers = config.message.id_pointer.iter().map(|pointer| normalize_name(&pointer[1..]));
        let mapped = config.get_mapping().orders.id.to_string();
        // Beside `order_id`, a column named `id` may belong to the order's lines.
        let names = pointers.chain(Some(normalize_name(&mapped)).filter(|name| name != "id"));
        Self { required, preferred: names.filter(|name| name.contains(char::is_alphabetic)).collect(), mapped }
    }

    /// Whether the column `header` may hold another key than `orders.id`, and `--column` does not confirm it.
    fn is_ambiguous(&self, header: &str) -> bool {
        let (name, mapped) = (normalize_name(header), normalize_name(&self.mapped));
        let is_same_key = name == mapped || mapped == "id" || (name != "id" && mapped.ends_with("id"));
        self.required.is_none() && PRIMARY_KEY_NAMES.contains(&&*name) && !is_same_key
    }

    /// Returns the indexes of the best candidates in `header`.
    fn find_candidates(&self, header: &StringRecord) -> Vec<usize> {
        let find_indexes = |is_match: &dyn Fn(&str) -> bool| -> Vec<_> {
            (0..header.len()).filter(|index| is_match(&normalize_name(&header[*index]))).collect()
        };
        if let Some(required) = &self.required {
            return find_indexes(&|name| name == normalize_name(required));
        }
        let mut preferred = self.preferred.iter().map(|preferred| find_indexes(&|name| name == preferred));
        preferred
            .find(|indexes| !indexes.is_empty())
            .unwrap_or_else(|| find_indexes(&|name| COMMON_NAMES.contains(&name)))
    }
}

fn normalize_name(name: &str) -> String {
    name.replace(['_', '-', ' ', '.', '"'], "").to_lowercase()
}

/// Returns the rows that are not blank, each with its byte offset in `text`.
fn read_rows(text: &str, delimiter: char) -> impl Iterator<Item = (usize, StringRecord)> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter as u8).has_headers(false).flexible(true).trim(Trim::All);
    let rows = builder.from_reader(text.as_bytes()).into_records();
    let rows = rows.map(|row| row.expect("a flexible reader of UTF-8 in memory cannot fail"));
    rows.filter(|row| count_cells(row) > 0).map(|row| {
        // The position precedes any empty lines that the reader skipped.
        let start = row.position().map_or(0, |position| position.byte() as usize);
        (text.len() - text[start..].trim_start_matches('\n').len(), row)
    })
}

/// The number of cells up to the last that is not empty.
fn count_cells(row: &StringRecord) -> usize {
    (0..row.len()).rfind(|index| !row[*index].is_empty()).map_or(0, |index| index + 1)
}

/// Returns each row's byte offset and id cell, or `None` if `text` has no header.
pub fn read_id_cells(text: &str, names: &ColumnNames) -> Result<Option<Vec<(usize, String)>>, ExportError> {
    let fail = |offset, message| Err(ExportError { offset, message });
    let find_header = |delimiter| {
        let mut rows = read_rows(text, delimiter).take(MAX_TITLE_ROWS + 1);
        rows.find(|(_, row)| !names.find_candidates(row).is_empty()).map(|(offset, row)| (offset, row, delimiter))
    };
    let headers = DELIMITERS.into_iter().filter_map(find_header);
    let Some((header_offset, header, delimiter)) =
        headers.min_by_key(|(offset, row, _)| (*offset, usize::MAX - row.len()))
    else {
        return names
            .required
            .as_ref()
            .map_or(Ok(None), |name| fail(0, format!("the header has no column {name:?}. Correct --column")));
    };
    // Excel's `sep=;` line names the delimiter, which is already known.
    let mut rows = read_rows(text, delimiter).skip_while(|(_, row)| row[0].starts_with("sep=")).peekable();
    if let Some((offset, _)) = rows.next().filter(|(offset, _)| *offset < header_offset) {
        return fail(
            offset,
            format!("it precedes the header in line {}. Remove it", get_line_number(text, header_offset)),
        );
    }
    let id_index = match names.find_candidates(&header)[..] {
        [first, second, ..] => {
            let (first, second) = (&header[first], &header[second]);
            return fail(
                header_offset,
                format!("both {first:?} and {second:?} could be the order id. Pass --column NAME"),
            );
        }
        [index] if names.is_ambiguous(&header[index]) => {
            let (name, mapped) = (&header[index], &names.mapped);
            return fail(
                header_offset,
                format!(
                    "{name:?} may be another key than orders.id = {mapped:?}. Export that column, or pass --column NAME"
                ),
            );
        }
        ref indexes => indexes[0],
    };
    let mut cells = Vec::new();
    while let Some((offset, row)) = rows.next() {
        let source = text[offset..rows.peek().map_or(text.len(), |(next_offset, _)| *next_offset)].trim();
        if source.contains('\n') && source.matches('"').count() % 2 == 1 {
            return fail(offset, "a quote is not closed".into());
        } else if row.len() < count_cells(&header) || count_cells(&row) > header.len() {
            let (count, expected) = (row.len(), header.len());
            return fail(
                offset,
                format!("the row has {count} columns, and the header has {expected}. Correct or remove it"),
            );
        }
        // Concatenated exports repeat the header.
        if row[id_index].trim_start_matches('\u{feff}') != &header[id_index] {
            cells.push((offset, row[id_index].trim_matches('"').to_owned()));
        }
    }
    Ok(Some(cells))
}
