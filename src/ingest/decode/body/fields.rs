//! Looks up an object's fields by exact or normalized name, and detects duplicates with different values.

use super::DecodeError;
use super::node::{Fields, Node};

/// A longer field name is truncated in errors, and never matches a normalized name.
const MAX_NAME_LENGTH: usize = 64;

/// A field that is not null.
#[derive(Clone, Copy)]
pub struct Field<'n, 'a> {
    name: &'n str,
    pub value: Node<'a>,
}

impl<'a> Fields<'a> {
    pub fn has_only_field(&self, name: &str) -> bool {
        matches!(&self.0[..], [(field_name, _)] if field_name == name)
    }

    /// Whether a field matches `normalized_name`, even if its value is null.
    pub fn has_field(&self, normalized_name: &str) -> bool {
        self.0.iter().any(|(name, _)| matches_normalized(name, normalized_name))
    }

    /// Finds the field that matches `normalized_name`, which is in lower case without `_`, `-` and spaces.
    pub fn find_normalized(&self, normalized_name: &str) -> Result<Option<Field<'_, 'a>>, DecodeError> {
        self.find_consistent(|name| matches_normalized(name, normalized_name))
    }

    pub fn find_exact(&self, expected_name: &str) -> Result<Option<Field<'_, 'a>>, DecodeError> {
        self.find_consistent(|name| name == expected_name)
    }

    fn find_consistent(&self, matches: impl Fn(&str) -> bool) -> Result<Option<Field<'_, 'a>>, DecodeError> {
        let mut found = (self.0.iter())
            .filter(|(name, value)| matches(name) && !value.is_null())
            .map(|&(ref name, value)| Field { name, value });
        let Some(first) = found.next() else {
            return Ok(None);
        };
        let mut others = found.filter(|other| !other.value.is_identical(first.value)).peekable();
        if others.peek().is_some() {
            // `1001` and `"1001"` differ as JSON, but are the same order id.
            let id = first.to_id().ok();
            if let Some(other) = others.find(|other| id.is_none() || other.to_id().ok() != id) {
                return Err(DecodeError::Conflict(first.format_name(), other.format_name()));
            }
        }
        Ok(Some(first))
    }
}

impl Field<'_, '_> {
    pub fn to_id(self) -> Result<String, DecodeError> {
        self.value.parse_top_level()?.into_id()
    }

    pub fn format_name(self) -> String {
        self.name.chars().take(MAX_NAME_LENGTH).collect()
    }
}

fn matches_normalized(name: &str, normalized_name: &str) -> bool {
    let letters = name.bytes().filter(|byte| !b"_- ".contains(byte));
    name.len() <= MAX_NAME_LENGTH && letters.map(|b| b.to_ascii_lowercase()).eq(normalized_name.bytes())
}
