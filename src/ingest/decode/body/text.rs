//! Classifies a text body as JSON or as a bare id.

use super::DecodeError;

/// How programming languages print a null value.
const NULL_LITERALS: [&str; 4] = ["null", "nil", "none", "undefined"];
/// Characters that indicate another format: invalid JSON, XML, PHP's `serialize`, a form, a list or Markdown.
const RESERVED_CHARS: &[u8] = b"\"'\\{}[]()<>;,=&` ";

fn trim_bom_and_whitespace(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim_ascii()
}

/// Returns `text`, trimmed, if it starts like a JSON object, array or string.
pub fn detect_json(text: &str) -> Option<&str> {
    Some(trim_bom_and_whitespace(text)).filter(|text| text.starts_with(['{', '[', '"']))
}

pub fn is_integer(token: &str) -> bool {
    let digits = token.strip_prefix('-').unwrap_or(token);
    digits.bytes().all(|byte| byte.is_ascii_digit())
}

/// Accepts unquoted `text` as an id, unless it is a null, a boolean or a float, or contains `RESERVED_CHARS`.
pub fn parse_bare_id(text: &str) -> Result<&str, DecodeError> {
    let token = trim_bom_and_whitespace(text);
    let is_keyword = |keyword: &str| token.eq_ignore_ascii_case(keyword);
    // A hexadecimal id such as `123e4567` parses as a float, but no serializer formats a float that way.
    let is_hex = || token.len() >= 8 && token.bytes().all(|byte| byte.is_ascii_hexdigit());
    if token.is_empty() {
        Err(DecodeError::Empty)
    } else if token.bytes().any(|byte| RESERVED_CHARS.contains(&byte)) {
        Err(DecodeError::UnknownFormat)
    } else if NULL_LITERALS.into_iter().any(is_keyword) {
        Err(DecodeError::WrongType("null"))
    } else if is_keyword("true") || is_keyword("false") {
        Err(DecodeError::WrongType("a boolean"))
    } else if !is_integer(token) && !is_hex() && token.parse::<f64>().is_ok() {
        Err(DecodeError::Float)
    } else {
        Ok(token)
    }
}
