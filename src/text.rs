//! Text decoding, terminal escaping and version parsing.

use std::io;

/// Decodes `bytes` as UTF-8, or as UTF-16 if they start with its byte-order mark.
pub fn decode(bytes: &[u8]) -> io::Result<String> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(io::Error::new(io::ErrorKind::InvalidData, "the text is not UTF-8. Save it as UTF-8")),
    }
}

/// Escapes control characters, including newlines, and bidirectional overrides, so that `text` is safe on a terminal.
pub fn escape_control_chars(text: &str) -> String {
    let needs_escape = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if needs_escape(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// Returns the major and minor number at the start of `version`.
pub fn parse_version(version: &str) -> (u32, u32) {
    let mut numbers = version.split(|c: char| !c.is_ascii_digit()).map(|n| n.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}
