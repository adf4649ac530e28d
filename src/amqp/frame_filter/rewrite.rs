//! Rewrites the frame payloads that contain producer-controlled bytes, so that lapin can parse them.

use std::iter;

use super::table::{
    ARRAY, BYTES, LONG_STRING, NUMERIC_TYPES, Reader, TABLE, VOID, write_field, write_length_prefixed,
    write_short_string,
};

const TEXT_FIELDS: [&[u8]; 3] = [b"traceparent", b"tracestate", b"compression"];
const TIME_FIELDS: [&[u8]; 3] = [b"x-delay", b"x-opt-delivery-time", b"eta"];
const DEATH_HEADER: &[u8] = b"x-death";
const DEATH_FIELDS: [&[u8]; 3] = [b"reason", b"queue", b"original-expiration"];
/// A longer string is dropped, so that a rewritten header fits the smallest `frame_max`, 4096.
const MAX_STRING_BYTES: usize = 512;
const MAX_TIME_BYTES: usize = 64;

// The flags of the properties up to `timestamp`. All but that, the headers and two octets are short strings.
const CONTENT_TYPE: u16 = 1 << 15;
const CONTENT_ENCODING: u16 = 1 << 14;
const HEADERS: u16 = 1 << 13;
const DELIVERY_MODE: u16 = 1 << 12;
const PRIORITY: u16 = 1 << 11;
const CORRELATION_ID: u16 = 1 << 10;
const REPLY_TO: u16 = 1 << 9;
const EXPIRATION: u16 = 1 << 8;
const MESSAGE_ID: u16 = 1 << 7;
const TIMESTAMP: u16 = 1 << 6;

/// Appends a method, with the short strings of `basic.deliver` and `basic.return` made valid UTF-8.
pub fn rewrite_method(payload: &[u8], output: &mut Vec<u8>) {
    // How many bytes of other arguments come before each string.
    let skip_lengths = match payload {
        [0, 60, 0, 60, ..] => [4, 9, 0], // consumer tag, exchange, routing key
        [0, 60, 0, 50, ..] => [6, 0, 0], // reply text, exchange, routing key
        _ => return output.extend_from_slice(payload),
    };
    let mut rest = Reader(payload);
    for skip_length in skip_lengths {
        let mut lookahead = Reader(rest.0);
        let (Some(other), Some(text)) = (lookahead.read_bytes(skip_length), lookahead.read_short_string()) else {
            break;
        };
        output.extend_from_slice(other);
        write_utf8_short_string(output, text);
        rest = lookahead;
    }
    output.extend_from_slice(rest.0);
}

/// Appends a short string, with a `?` for each byte that is not UTF-8.
fn write_utf8_short_string(output: &mut Vec<u8>, text: &[u8]) {
    let mut index = output.len() + 1;
    write_short_string(output, text);
    while let Err(error) = str::from_utf8(&output[index..]) {
        index += error.valid_up_to();
        output[index] = b'?';
    }
}

/// Appends a content header that has only the properties that the worker reads.
pub fn rewrite_content_header(payload: &[u8], output: &mut Vec<u8>) {
    // The broker writes the first 12 bytes: class, weight and body size. A shorter payload cannot be repaired.
    let Some((fixed, properties)) = payload.split_at_checked(12) else {
        return output.extend_from_slice(payload);
    };
    let mut kept = Properties::default();
    // Properties that were read before a parse error are kept.
    let _ = kept.read_from(Reader(properties));

    let flags = kept.encoding.map_or(0, |_| CONTENT_ENCODING)
        | kept.headers.map_or(0, |_| HEADERS)
        | kept.expiration.map_or(0, |_| EXPIRATION)
        | kept.timestamp.map_or(0, |_| TIMESTAMP);
    output.extend_from_slice(fixed);
    output.extend_from_slice(&flags.to_be_bytes());
    if let Some(encoding) = kept.encoding {
        write_utf8_short_string(output, encoding);
    }
    if let Some(headers) = kept.headers {
        write_length_prefixed(output, |output| write_headers(output, headers));
    }
    if let Some(expiration) = kept.expiration {
        write_utf8_short_string(output, expiration);
    }
    output.extend_from_slice(kept.timestamp.unwrap_or_default());
}

#[derive(Default)]
struct Properties<'a> {
    encoding: Option<&'a [u8]>,
    headers: Option<&'a [u8]>,
    expiration: Option<&'a [u8]>,
    timestamp: Option<&'a [u8]>,
}

impl<'a> Properties<'a> {
    fn read_from(&mut self, mut reader: Reader<'a>) -> Option<()> {
        let flags = u16::from_be_bytes(reader.read_array()?);
        let order = [
            CONTENT_TYPE,
            CONTENT_ENCODING,
            HEADERS,
            DELIVERY_MODE,
            PRIORITY,
            CORRELATION_ID,
            REPLY_TO,
            EXPIRATION,
            MESSAGE_ID,
            TIMESTAMP,
        ];
        for flag in order.into_iter().filter(|flag| flags & flag != 0) {
            match flag {
                HEADERS => {
                    // If the table's declared length exceeds the frame, use the rest of the frame.
                    self.headers = reader.0.get(4..);
                    self.headers = Some(reader.read_length_prefixed()?);
                }
                CONTENT_ENCODING => self.encoding = Some(reader.read_short_string()?).filter(|text| !text.is_empty()),
                EXPIRATION => self.expiration = reader.read_short_string(),
                TIMESTAMP => self.timestamp = reader.read_bytes(8),
                DELIVERY_MODE | PRIORITY => _ = reader.read_bytes(1)?,
                _ => _ = reader.read_short_string()?,
            }
        }
        Some(())
    }
}

fn write_headers(output: &mut Vec<u8>, headers: &[u8]) {
    write_string_fields(output, headers, TEXT_FIELDS);
    write_time_fields(output, headers);
    if let Some(death) = find_latest_death(headers) {
        write_field(output, DEATH_HEADER, ARRAY, |output| {
            output.push(TABLE);
            write_length_prefixed(output, |output| write_string_fields(output, death, DEATH_FIELDS));
        });
    }
}

/// Appends the first string value that `table` has for each of `names`.
fn write_string_fields<const N: usize>(output: &mut Vec<u8>, table: &[u8], names: [&[u8]; N]) {
    let mut pending_names = names.map(Some);
    let mut reader = Reader(table);
    while let Some((name, kind, text)) = reader.read_field() {
        if kind == LONG_STRING
            && text.len() <= MAX_STRING_BYTES
            && let Some(slot) = pending_names.iter_mut().find(|slot| **slot == Some(name))
        {
            *slot = None;
            write_field(output, name, LONG_STRING, |output| output.extend_from_slice(text));
        }
    }
}

/// Appends the first value of each of `TIME_FIELDS`. A value that is neither a number nor a string of up to
/// `MAX_TIME_BYTES` becomes an empty string, so that it is reported as malformed instead of absent.
fn write_time_fields(output: &mut Vec<u8>, table: &[u8]) {
    for name in TIME_FIELDS {
        let mut reader = Reader(table);
        match iter::from_fn(|| reader.read_field()).find(|(field, ..)| *field == name) {
            None | Some((_, VOID, _)) => {}
            Some((_, kind, number)) if NUMERIC_TYPES.contains(&kind) => {
                write_short_string(output, name);
                output.push(kind);
                output.extend_from_slice(number);
            }
            Some((_, LONG_STRING | BYTES, text)) if text.len() <= MAX_TIME_BYTES => {
                write_field(output, name, LONG_STRING, |output| output.extend_from_slice(text));
            }
            Some(_) => write_field(output, name, LONG_STRING, |_| {}),
        }
    }
}

/// Returns the first table in `x-death`.
///
/// Without it a dead letter would be treated as a directly published message. So if `headers` cannot be parsed to its
/// end, every offset is searched for the name: the parser may have been misaligned before it failed.
fn find_latest_death(headers: &[u8]) -> Option<&[u8]> {
    let mut reader = Reader(headers);
    let death = iter::from_fn(|| reader.read_field()).find_map(parse_first_death);
    if death.is_some() || reader.0.is_empty() {
        return death;
    }
    let mut fields = (0..headers.len()).filter_map(|index| Reader(&headers[index..]).read_field());
    parse_first_death(fields.find(|&(name, kind, _)| name == DEATH_HEADER && kind == ARRAY)?)
}

fn parse_first_death<'a>((name, kind, content): (&[u8], u8, &'a [u8])) -> Option<&'a [u8]> {
    if name != DEATH_HEADER || kind != ARRAY {
        return None;
    }
    let mut items = Reader(content);
    iter::from_fn(|| items.read_value()).find_map(|(kind, table)| (kind == TABLE).then_some(table))
}
