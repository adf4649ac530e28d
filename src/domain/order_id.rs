//! The id of an order, validated and in its canonical spelling.

use std::fmt;
use std::ops::Deref;

use serde::Serialize;
use uuid::Uuid;

pub const MAX_ID_BYTES: usize = 255;
/// Starts the text form of a binary value that is not printable.
pub const HEX_PREFIX: &str = "\\x";

/// Two ids name the same order only if they are equal.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct OrderId(String);

/// Which spellings of an id name the same value of the `orders.id` column.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IdFormat {
    /// Each value has one spelling.
    Exact,
    Uuid,
    /// A UUID for 16 bytes, and otherwise hexadecimal.
    UuidOrHex,
    /// [`HEX_PREFIX`] and hexadecimal.
    PrefixedHex,
    /// The text itself if it is printable UTF-8, and otherwise as `PrefixedHex`.
    TextOrPrefixedHex,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum InvalidId {
    #[error("the order id is empty")]
    Empty,
    #[error("the order id has {0} bytes, over the limit of {MAX_ID_BYTES}")]
    TooLong(usize),
    #[error("the order id has a control character")]
    ControlCharacter,
}

impl OrderId {
    pub fn parse(text: &str, format: IdFormat) -> Result<Self, InvalidId> {
        validate_id(text)?;
        Ok(Self(canonicalize(text, format).unwrap_or_else(|| text.into())))
    }

    /// Wraps a key that was read from the database, without canonicalizing it, so that it still matches its row.
    pub fn from_stored(text: &str) -> Self {
        Self(text.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Deref for OrderId {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for OrderId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// Checks that `text` has 1 to [`MAX_ID_BYTES`] bytes, and no control character.
pub fn validate_id(text: &str) -> Result<(), InvalidId> {
    match text.len() {
        0 => Err(InvalidId::Empty),
        length if length > MAX_ID_BYTES => Err(InvalidId::TooLong(length)),
        _ if text.contains(char::is_control) => Err(InvalidId::ControlCharacter),
        _ => Ok(()),
    }
}

/// The spelling that the database returns for `text`. `None` if `text` does not have the `format`.
fn canonicalize(text: &str, format: IdFormat) -> Option<String> {
    let parse_uuid = || Uuid::try_parse(text).ok().map(|uuid| uuid.to_string());
    let decode_prefixed = || decode_hex(text.strip_prefix(HEX_PREFIX)?);
    match format {
        IdFormat::Exact => None,
        IdFormat::Uuid => parse_uuid(),
        IdFormat::UuidOrHex => parse_uuid().or_else(|| decode_hex(text).map(|_| text.to_lowercase())),
        IdFormat::PrefixedHex => decode_prefixed().map(|_| text.to_lowercase()),
        IdFormat::TextOrPrefixedHex => {
            let is_text = |decoded: &String| !decoded.starts_with(HEX_PREFIX) && validate_id(decoded).is_ok();
            Some(String::from_utf8(decode_prefixed()?).ok().filter(is_text).unwrap_or_else(|| text.to_lowercase()))
        }
    }
}

pub fn decode_hex(hex: &str) -> Option<Vec<u8>> {
    let (pairs, []) = hex.as_bytes().as_chunks::<2>() else { return None };
    let parse_digit = |digit: u8| char::from(digit).to_digit(16);
    pairs.iter().map(|&[high, low]| Some((parse_digit(high)? * 16 + parse_digit(low)?) as u8)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_binary_id_has_one_spelling() {
        for (format, text, expected) in [
            (IdFormat::UuidOrHex, "00FF", "00ff"),
            (IdFormat::UuidOrHex, "0198A7F200FF7C3E9A105BE2C4D80001", "0198a7f2-00ff-7c3e-9a10-5be2c4d80001"),
            (IdFormat::UuidOrHex, "XYZ", "XYZ"),
            (IdFormat::PrefixedHex, r"\x00FF", r"\x00ff"),
            (IdFormat::TextOrPrefixedHex, r"\x00FF", r"\x00ff"),
            (IdFormat::TextOrPrefixedHex, r"\x4142", "AB"),
            (IdFormat::TextOrPrefixedHex, r"\x", r"\x"),
            (IdFormat::TextOrPrefixedHex, "00FF", "00FF"),
            (IdFormat::Exact, r"\x00FF", r"\x00FF"),
        ] {
            assert_eq!(OrderId::parse(text, format).unwrap().as_str(), expected);
        }
    }

    #[test]
    fn an_invalid_id_is_refused() {
        for (text, expected) in
            [("", InvalidId::Empty), (&*"é".repeat(128), InvalidId::TooLong(256)), ("a\n", InvalidId::ControlCharacter)]
        {
            assert_eq!(OrderId::parse(text, IdFormat::Exact), Err(expected));
        }
    }
}
