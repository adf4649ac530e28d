//! The top-level key `name`.

use serde::Deserialize;

/// PostgreSQL truncates an identifier at 63 bytes, and MySQL refuses one above 64. With the prefix and the separator,
/// this leaves 23 for the name of a table or an index.
const MAX_LENGTH: usize = 24;

/// A pipeline's name, as part of unquoted identifiers. It has no capitals, because servers differ in how they fold them.
/// It has no `__` and no outer `_`, so that `__` separates it from a table's name unambiguously.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct PipelineName(String);

impl PipelineName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for PipelineName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let is_word =
            |word: &str| !word.is_empty() && word.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9'));
        if name.len() <= MAX_LENGTH && name.split('_').all(is_word) {
            return Ok(Self(name));
        }
        Err(format!(
            "{name:?} cannot be part of a table name. Use up to {MAX_LENGTH} characters: a-z and 0-9, with single \
             underscores between them, as in \"auto_confirm\""
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_that_give_distinct_identifiers_are_accepted() {
        let is_valid = |name: &str| PipelineName::try_from(name.to_owned()).is_ok();
        assert!(["auto_confirm", "0", "outbox", &"a".repeat(24)].into_iter().all(is_valid));
        assert!(
            !["", "Confirm", "a__b", "_a", "a_", "a-b", "a b", "a;", "é", &"a".repeat(25)].into_iter().any(is_valid)
        );
    }
}
