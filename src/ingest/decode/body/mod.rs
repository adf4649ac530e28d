//! Extracts the order id from a message body. `content_type` is ignored, and an ambiguous body is an error.
//!
//! A body is a bare id, JSON or Java serialization. A string that contains JSON is parsed as JSON. In an object the id
//! is the field `order_id`; otherwise it is in the content of a known envelope; otherwise it is the only one present of
//! `order_no`, `order_sn` and `id`. A JSON pointer replaces that search.

mod error;
mod fields;
mod node;
#[cfg(test)]
mod property_tests;
#[cfg(test)]
mod tests;
mod text;

use super::java::{self, Graph};
pub use error::DecodeError;
use fields::Field;
use node::{Fields, Node, ParsedNode};

/// The largest body that is read.
pub const MAX_BODY_BYTES: usize = 1 << 20;
/// The maximum number of bodies in a batch.
pub const MAX_FRAGMENTS: usize = 50_000;
/// The maximum nesting of envelopes and JSON-in-string encodings. Each layer costs one pass over the body.
const MAX_LAYERS: usize = 8;

/// The field that marks an envelope, and the field that holds its content.
const ENVELOPES: [(&str, &str); 4] = [
    ("specversion", "data"),    // CloudEvents
    ("pattern", "data"),        // NestJS
    ("messagetype", "message"), // MassTransit
    ("schema", "payload"),      // Debezium
];

/// Fails if a body of `bytes` is too large to be decoded.
pub fn check_size(bytes: usize) -> Result<(), DecodeError> {
    if bytes > MAX_BODY_BYTES { Err(DecodeError::TooLarge { bytes }) } else { Ok(()) }
}

/// Returns the order id in `body`.
///
/// `pointers` are JSON pointers from the root of the body, envelopes included. The first that has a value applies. Even
/// with pointers, a bare id and exactly `{"order_id": …}`, which `publish` sends, are accepted.
pub fn extract_order_id<'a>(body: &[u8], pointers: impl IntoIterator<Item = &'a str>) -> Result<String, DecodeError> {
    check_size(body.len())?;
    let pointers = Vec::from_iter(pointers);
    let lookup = if pointers.is_empty() { Lookup::Search } else { Lookup::Pointers(&pointers) };
    if body.starts_with(&java::MAGIC) {
        let graph = Graph::parse(body).map_err(|error| DecodeError::InvalidJava(error.0))?;
        return find_id(Node::Java(&graph, graph.root), lookup, 0);
    }
    // A byte-order mark selects UTF-16. Invalid bytes become U+FFFD, so they are an error only inside the id.
    let (text, ..) = encoding_rs::UTF_8.decode(body);
    match text::detect_json(&text) {
        Some(json) => find_id(Node::Json(json), lookup, 0),
        None => parse_bare_id(&text),
    }
}

/// Returns unquoted `text` as an id, unless it looks like another format.
pub fn parse_bare_id(text: &str) -> Result<String, DecodeError> {
    ParsedNode::Text(text::parse_bare_id(text)?.into()).into_id()
}

/// How to find the id in a value.
#[derive(Clone, Copy)]
enum Lookup<'a> {
    Search,
    Pointers(&'a [&'a str]),
    /// The remainder of the pointer after at least one segment.
    PointerRemainder(&'a str),
}

fn find_id(node: Node, lookup: Lookup, layer_count: usize) -> Result<String, DecodeError> {
    if layer_count > MAX_LAYERS {
        return Err(DecodeError::TooManyLayers);
    }
    let parsed = node.parse_top_level()?;
    if let Lookup::PointerRemainder("") = lookup {
        return parsed.into_id();
    }
    if let Some(json) = parsed.as_encoded_json() {
        return find_id(Node::Json(json), lookup, layer_count + 1);
    }
    match (parsed, lookup) {
        (ParsedNode::Object(fields), Lookup::Search) => search_fields(&fields, layer_count),
        (parsed @ (ParsedNode::Object(_) | ParsedNode::List(_)), Lookup::Pointers(paths)) => {
            let mut results = paths.iter().map(|path| follow_pointer(&parsed, path, layer_count));
            results.find(|result| *result != Err(DecodeError::PointerNotFound)).unwrap_or_else(|| match &parsed {
                ParsedNode::Object(fields) if fields.has_only_field("order_id") => search_fields(fields, layer_count),
                _ => Err(DecodeError::PointerNotFound),
            })
        }
        (parsed, Lookup::PointerRemainder(path)) => follow_pointer(&parsed, path, layer_count),
        (ParsedNode::List(_), Lookup::Search) => Err(DecodeError::NoId),
        (parsed, _) => parsed.into_id(),
    }
}

/// A null value counts as absent.
fn follow_pointer(parsed: &ParsedNode, path: &str, layer_count: usize) -> Result<String, DecodeError> {
    let child = resolve_segment(parsed, path)?.filter(|(child, _)| !child.is_null());
    let (child, rest) = child.ok_or(DecodeError::PointerNotFound)?;
    find_id(child, Lookup::PointerRemainder(rest), layer_count)
}

/// Returns the child that the first segment of the JSON pointer `path` selects, and the remainder of `path`.
fn resolve_segment<'a, 'p>(parsed: &ParsedNode<'a>, path: &'p str) -> Result<Option<(Node<'a>, &'p str)>, DecodeError> {
    let Some(path) = path.strip_prefix('/') else {
        return Ok(None);
    };
    let (segment, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
    let child = match parsed {
        ParsedNode::Object(fields) => {
            let name = segment.replace("~1", "/").replace("~0", "~");
            fields.find_exact(&name)?.map(|field| field.value)
        }
        ParsedNode::List(items) => segment.parse().ok().and_then(|i: usize| items.get(i).copied()),
        _ => None,
    };
    Ok(child.map(|child| (child, rest)))
}

fn search_fields(fields: &Fields, layer_count: usize) -> Result<String, DecodeError> {
    if let Some(field) = fields.find_normalized("orderid")? {
        return field.to_id();
    }
    let order_number = require_at_most_one(fields.find_normalized("orderno")?, fields.find_normalized("ordersn")?)?;

    // `specversion` occurs only in CloudEvents, so it marks an envelope even if `data` is missing.
    let mut envelopes = ENVELOPES.iter().filter(|(marker, content)| {
        fields.has_field(marker) && (fields.has_field(content) || *marker == "specversion")
    });
    if let Some((_, name)) = envelopes.next() {
        let content = fields.find_normalized(name)?.ok_or(DecodeError::NoId)?;
        require_at_most_one(order_number, Some(content))?;
        for (_, other) in envelopes.filter(|(_, other)| other != name) {
            require_at_most_one(Some(content), fields.find_normalized(other)?)?;
        }
        return find_id(content.value, Lookup::Search, layer_count + 1);
    }

    let id = fields.find_normalized("id")?;
    if id.is_some() {
        // Next to a composite `data` or `payload`, `id` may be the id of an unknown envelope instead of the order.
        for name in ["data", "payload"] {
            require_at_most_one(id, fields.find_normalized(name)?.filter(|field| field.value.is_composite()))?;
        }
    }
    require_at_most_one(id, order_number)?.ok_or(DecodeError::NoId)?.to_id()
}

/// Returns whichever of `a` and `b` is present. Fails with [`DecodeError::Ambiguous`] if both are.
fn require_at_most_one<'n, 'a>(
    a: Option<Field<'n, 'a>>,
    b: Option<Field<'n, 'a>>,
) -> Result<Option<Field<'n, 'a>>, DecodeError> {
    match (a, b) {
        (Some(a), Some(b)) => Err(DecodeError::Ambiguous(a.format_name(), b.format_name())),
        _ => Ok(a.or(b)),
    }
}
