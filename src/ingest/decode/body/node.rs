//! A common view of JSON and Java values, parsed one level at a time, so that the id search is written once.
//!
//! Nested values are skipped without recursion, at any depth.

use std::{borrow::Cow, fmt};

use encoding_rs::UTF_8;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::java::{Entry, Graph, Value};
use super::{DecodeError, text};
use crate::domain::order_id::validate_id;

/// An unparsed value.
#[derive(Clone, Copy)]
pub enum Node<'a> {
    Json(&'a str),
    Java(&'a Graph, Value),
}

/// An object's fields in their original order, including duplicate names.
pub struct Fields<'a>(pub Vec<(Cow<'a, str>, Node<'a>)>);

/// The top level of a value.
pub enum ParsedNode<'a> {
    /// Text, or an integer's digits.
    Text(Cow<'a, str>),
    Object(Fields<'a>),
    List(Vec<Node<'a>>),
    Float,
    Other(&'static str),
}

impl<'a> Node<'a> {
    pub fn parse_top_level(self) -> Result<ParsedNode<'a>, DecodeError> {
        match self {
            Self::Json(json) => Ok(parse_json_node(json)?),
            Self::Java(graph, value) => Ok(parse_java_node(graph, value)),
        }
    }

    pub fn is_null(self) -> bool {
        matches!(self, Self::Json("null") | Self::Java(_, Value::Null))
    }

    /// Whether `self` and `other` have the same serialized form.
    pub fn is_identical(self, other: Self) -> bool {
        match (self, other) {
            (Self::Json(a), Self::Json(b)) => a == b,
            (Self::Java(_, a), Self::Java(_, b)) => a == b,
            _ => false,
        }
    }

    /// Whether this is an object or a list, or a string that holds JSON.
    pub fn is_composite(self) -> bool {
        self.parse_top_level().is_ok_and(|parsed| {
            matches!(parsed, ParsedNode::Object(_) | ParsedNode::List(_)) || parsed.as_encoded_json().is_some()
        })
    }
}

impl ParsedNode<'_> {
    pub fn as_encoded_json(&self) -> Option<&str> {
        match self {
            Self::Text(text) => text::detect_json(text),
            _ => None,
        }
    }

    pub fn into_id(self) -> Result<String, DecodeError> {
        match self {
            Self::Text(id) if id.contains(char::REPLACEMENT_CHARACTER) => Err(DecodeError::NotUtf8),
            Self::Text(id) => Ok(validate_id(&id).map(|()| id.into_owned())?),
            Self::Object(_) | Self::List(_) => Err(DecodeError::Composite),
            Self::Float => Err(DecodeError::Float),
            Self::Other(kind) => Err(DecodeError::WrongType(kind)),
        }
    }
}

fn parse_java_node(graph: &Graph, value: Value) -> ParsedNode<'_> {
    let node = |value: &Value| Node::Java(graph, *value);
    match value {
        Value::Null => ParsedNode::Other("null"),
        Value::Integer(integer) => ParsedNode::Text(integer.to_string().into()),
        Value::Float => ParsedNode::Float,
        Value::Other => ParsedNode::Other("a Java boolean or character"),
        Value::Handle(handle) => match graph.get_entry(handle) {
            Entry::Text(text) => ParsedNode::Text(Cow::Borrowed(text)),
            Entry::Boxed(primitive) => parse_java_node(graph, *primitive),
            Entry::List(items) => ParsedNode::List(items.iter().map(node).collect()),
            Entry::Object(fields) => {
                let fields = fields.iter().map(|(k, v)| (Cow::Borrowed(&**k), node(v)));
                ParsedNode::Object(Fields(fields.collect()))
            }
            Entry::Class(_) | Entry::Opaque => ParsedNode::Other("a Java enum, class or array"),
        },
    }
}

/// Keeps an integer as its digits, so it is exact at any length.
fn parse_json_node(json: &str) -> serde_json::Result<ParsedNode<'_>> {
    Ok(match json.as_bytes().first() {
        Some(b'{') => ParsedNode::Object(serde_json::from_str(json)?),
        Some(b'"') => ParsedNode::Text(serde_json::from_str::<Text>(json)?.0),
        Some(b'[') => {
            let items: Vec<&RawValue> = serde_json::from_str(json)?;
            ParsedNode::List(items.iter().map(|item| Node::Json(item.get())).collect())
        }
        Some(b'n') => ParsedNode::Other("null"),
        Some(b't' | b'f') => ParsedNode::Other("a boolean"),
        _ if text::is_integer(json) => ParsedNode::Text(json.into()),
        _ => ParsedNode::Float,
    })
}

impl<'a> Deserialize<'a> for Fields<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Fields(Vec::new()))
    }
}

impl<'a> Visitor<'a> for Fields<'a> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some((Text(name), value)) = map.next_entry::<_, &RawValue>()? {
            self.0.push((name, Node::Json(value.get())));
        }
        Ok(self)
    }
}

/// A JSON string, read as bytes so that an unpaired surrogate does not fail the whole document.
struct Text<'a>(Cow<'a, str>);

impl<'a> Deserialize<'a> for Text<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(TextVisitor)
    }
}

struct TextVisitor;

impl<'a> Visitor<'a> for TextVisitor {
    type Value = Text<'a>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a string")
    }

    fn visit_borrowed_bytes<E>(self, bytes: &'a [u8]) -> Result<Text<'a>, E> {
        Ok(Text(UTF_8.decode_without_bom_handling(bytes).0))
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Text<'a>, E> {
        Ok(Text(UTF_8.decode_without_bom_handling(bytes).0.into_owned().into()))
    }
}
