//! Reads the file of `publish --file`: one body per line, a JSON array, or a table with a header.

use serde_json::value::RawValue;

use super::table::{self, ColumnNames};
use crate::ingest::decode::body::{self, DecodeError};

/// A spreadsheet keeps this many significant digits of a number.
const SPREADSHEET_DIGITS: usize = 15;
/// With fewer zeros beyond [`SPREADSHEET_DIGITS`] in the whole file, they may be a coincidence.
const MIN_ROUNDED_DIGITS: usize = 6;
const JSON_HINT: &str = "If it is an id, write it as {\"order_id\": \"…\"} in a file with one body per line";

/// An order in the file.
pub struct Entry {
    /// Its byte offset in the text.
    offset: usize,
    pub id: String,
    /// The message body, if the file has one for it. A table has only ids.
    pub body: Option<String>,
}

pub struct ExportError {
    pub offset: usize,
    pub message: String,
}

/// Returns every order in `bytes`, or an error that starts with the number of the first ambiguous line.
pub fn read_entries(bytes: &[u8], pointers: &[String], columns: &ColumnNames) -> Result<Vec<Entry>, String> {
    // As in a message, bytes of another charset are an error only inside an id.
    let text = encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n").replace('\r', "\n");
    let entries = read_text(&text, pointers, columns).and_then(|entries| check_values(&entries).map(|()| entries));
    entries.map_err(|error| format!("line {}: {}", get_line_number(&text, error.offset), error.message))
}

pub fn get_line_number(text: &str, offset: usize) -> usize {
    text[..offset].split('\n').count()
}

fn read_text(text: &str, pointers: &[String], columns: &ColumnNames) -> Result<Vec<Entry>, ExportError> {
    let is_json = text.trim_start().starts_with(['[', '{']);
    if !is_json && let Some(cells) = table::read_id_cells(text, columns)? {
        let read_cell = |(offset, cell): (usize, String)| match body::parse_bare_id(&cell) {
            Ok(id) => Ok(Entry { offset, id, body: None }),
            Err(error) => Err(ExportError { offset, message: describe_invalid_value(&cell, &error) }),
        };
        return cells.into_iter().map(read_cell).collect();
    }
    let extract_id = |body: &str| body::extract_order_id(body.as_bytes(), pointers.iter().map(String::as_str));
    let lines = || text.lines().map(str::trim).filter(|line| !line.is_empty());
    let bodies: Vec<&str> = match is_json.then(|| serde_json::from_str::<&RawValue>(text).map(RawValue::get)) {
        // With a pointer such as `/0/0`, an array is one body.
        Some(Ok(json)) => match serde_json::from_str::<Vec<&RawValue>>(json) {
            Ok(elements) if extract_id(json).is_err() => elements.into_iter().map(RawValue::get).collect(),
            _ => vec![json],
        },
        Some(Err(error)) if lines().next().is_some_and(|line| extract_id(line) == Err(DecodeError::TruncatedJson)) => {
            let offset = text.split_inclusive('\n').take(error.line().saturating_sub(1)).map(str::len).sum();
            return Err(ExportError { offset, message: format!("the JSON is invalid: {error}") });
        }
        _ => lines().collect(),
    };
    let read_body = |body: &str| {
        let offset = body.as_ptr().addr() - text.as_ptr().addr();
        match extract_id(body) {
            Ok(id) => Ok(Entry { offset, id, body: Some(body.into()) }),
            Err(error) => Err(ExportError { offset, message: describe_invalid_line(body, &error) }),
        }
    };
    bodies.into_iter().map(read_body).collect()
}

fn describe_invalid_line(line: &str, error: &DecodeError) -> String {
    if line.starts_with(['[', '{']) {
        match error {
            DecodeError::InvalidJson { column, .. } => format!("the JSON is invalid at column {column}"),
            _ => error.to_string(),
        }
    } else if line.contains(char::REPLACEMENT_CHARACTER) {
        describe_invalid_value(line, &DecodeError::NotUtf8)
    } else if line.contains(table::DELIMITERS) && !has_exponent(line) {
        "it has several columns, and no header names the id's column. Name it order_id, or pass --column NAME".into()
    } else {
        describe_invalid_value(line, error)
    }
}

fn describe_invalid_value(value: &str, error: &DecodeError) -> String {
    match error {
        _ if has_exponent(value) || *error == DecodeError::Float => describe_formatted_number(value),
        DecodeError::Empty => "the id's column is empty. Remove the row".into(),
        DecodeError::NotUtf8 => "the text is not UTF-8. Save the file as CSV in UTF-8".into(),
        DecodeError::InvalidId(error) => format!("{error}. The file must be CSV, JSON or plain text"),
        _ => format!("{} is not a plain id. Remove the line. {JSON_HINT}", quote_value(value)),
    }
}

fn describe_formatted_number(value: &str) -> String {
    format!(
        "{} is a number that a spreadsheet has formatted and may have rounded. Export the ids as text",
        quote_value(value)
    )
}

fn quote_value(value: &str) -> String {
    format!("{:?}", value.chars().take(60).collect::<String>())
}

/// Whether `value` is like `1.23E+17` or `1,23E+17`.
fn has_exponent(value: &str) -> bool {
    value.contains('+') && !value.starts_with('+') && value.replace(',', ".").parse::<f64>().is_ok()
}

/// Rejects values that are valid ids, but more likely a header, a footer or a spreadsheet's damage.
/// An id inside a JSON object is explicit, so it is exempt.
fn check_values(entries: &[Entry]) -> Result<(), ExportError> {
    let is_object = |entry: &Entry| entry.body.as_ref().is_some_and(|body| body.starts_with(['[', '{']));
    let values: Vec<_> = entries.iter().filter(|entry| !is_object(entry)).collect();
    let fail = |entry: &Entry, message| Err(ExportError { offset: entry.offset, message });
    let has_digit = |entry: &&Entry| entry.id.contains(|c: char| c.is_ascii_digit());
    let digit_id_count = values.iter().copied().filter(has_digit).count();
    let is_invisible = |c: char| c != ' ' && c.is_whitespace() || matches!(c, '\u{200b}'..='\u{200f}' | '\u{feff}');
    for (index, entry) in values.iter().enumerate() {
        let is_outer = index == 0 || index == values.len() - 1;
        if has_exponent(&entry.id) {
            return fail(entry, describe_formatted_number(&entry.id));
        } else if !entry.id.contains(char::is_alphanumeric) || entry.id.contains(is_invisible) {
            return fail(entry, describe_invalid_value(&entry.id, &DecodeError::UnknownFormat));
        } else if is_outer && !has_digit(entry) && digit_id_count >= values.len().saturating_sub(2).max(2) {
            let fix = if index == 0 { "Remove it, or pass it as --column if it is the header" } else { "Remove it" };
            return fail(
                entry,
                format!("{} has no digit, unlike the other ids. {fix}. {JSON_HINT}", quote_value(&entry.id)),
            );
        }
    }
    let is_long_number =
        |entry: &&Entry| entry.id.len() > SPREADSHEET_DIGITS && entry.id.bytes().all(|byte| byte.is_ascii_digit());
    let long_numbers: Vec<_> = values.into_iter().filter(is_long_number).collect();
    let last_digits: String = long_numbers.iter().map(|entry| &entry.id[SPREADSHEET_DIGITS..]).collect();
    if last_digits.len() >= MIN_ROUNDED_DIGITS && last_digits.bytes().all(|digit| digit == b'0') {
        let message = format!(
            "{} and every other long id have only zeros after {SPREADSHEET_DIGITS} digits, as a spreadsheet rounds them. \
             Export the ids as text. {JSON_HINT}",
            quote_value(&long_numbers[0].id)
        );
        return fail(long_numbers[0], message);
    }
    Ok(())
}
