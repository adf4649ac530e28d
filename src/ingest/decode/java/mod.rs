//! Parses Java serialization as plain data: no class is loaded and no code runs.
//!
//! Objects refer to each other by handle and are never copied, and no declared length is preallocated, so time and
//! memory are linear in the input size.

mod input;
mod jdk_types;
mod parser;
#[cfg(test)]
mod tests;

use std::rc::Rc;

/// The first bytes of every stream: its magic number and version.
pub const MAGIC: [u8; 4] = [0xac, 0xed, 0, 5];

/// Why a stream is invalid. The text completes the sentence "the body's Java serialization …".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ParseError(pub &'static str);

/// The value of a field, or an element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value {
    Null,
    Integer(i64),
    Float,
    /// A boolean or a character.
    Other,
    Handle(Handle),
}

/// An index into [`Graph::entries`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle(usize);

/// The target of a handle.
pub enum Entry {
    /// A `String`, or a `UUID` in its usual form.
    Text(Rc<str>),
    /// The primitive in a `Long`, an `Integer` or the like.
    Boxed(Value),
    /// An object's fields, inherited ones included, or a map's entries that have text keys.
    Object(Vec<(Rc<str>, Value)>),
    List(Vec<Value>),
    Class(Rc<parser::Class>),
    /// A value that cannot contain an id, or that is still being parsed.
    Opaque,
}

/// One serialized value and everything that it refers to.
pub struct Graph {
    entries: Vec<Entry>,
    pub root: Value,
}

impl Graph {
    /// Reads a stream that holds exactly one value.
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        let content = bytes.strip_prefix(&MAGIC);
        parser::parse_graph(content.ok_or(ParseError("has no header"))?)
    }

    pub fn get_entry(&self, handle: Handle) -> &Entry {
        &self.entries[handle.0]
    }
}
