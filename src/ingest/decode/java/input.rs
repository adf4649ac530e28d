//! The primitives of Java's `DataInput`.

use std::rc::Rc;

use super::{ParseError, Value};

const TRUNCATED: ParseError = ParseError("is truncated");

/// A cursor over the remaining bytes.
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn read_bytes(&mut self, count: u64) -> Result<&'a [u8], ParseError> {
        let count = usize::try_from(count).map_err(|_| TRUNCATED)?;
        self.0.split_off(..count).ok_or(TRUNCATED)
    }

    /// Reads an unsigned big-endian integer of `width` bytes.
    pub fn read_number(&mut self, width: u64) -> Result<u64, ParseError> {
        let bytes = self.read_bytes(width)?.iter();
        Ok(bytes.fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    pub fn read_byte(&mut self) -> Result<u8, ParseError> {
        self.0.split_off_first().copied().ok_or(TRUNCATED)
    }

    /// Consumes the next byte if it is `tag`, and returns whether it was.
    pub fn consume_tag(&mut self, tag: u8) -> bool {
        self.0.first() == Some(&tag) && self.read_byte().is_ok()
    }

    /// Reads a length of `width` bytes, then that many bytes.
    pub fn read_length_prefixed(&mut self, width: u64) -> Result<&'a [u8], ParseError> {
        let count = self.read_number(width)?;
        self.read_bytes(count)
    }

    /// Reads length-prefixed modified UTF-8, which encodes each UTF-16 code unit separately, and NUL in two bytes.
    pub fn read_text(&mut self, width: u64) -> Result<Rc<str>, ParseError> {
        let mut bytes = self.read_length_prefixed(width)?;
        if let Ok(text) = str::from_utf8(bytes) {
            return Ok(text.into());
        }
        let low = |byte: u8| u16::from(byte & 0x3f);
        let mut units = Vec::new();
        while !bytes.is_empty() {
            let (unit, length) = match *bytes {
                [a @ ..0x80, ..] => (a.into(), 1),
                [a @ 0xc0..0xe0, b @ 0x80..0xc0, ..] => (low(a) << 6 | low(b), 2),
                [a @ 0xe0..0xf0, b @ 0x80..0xc0, c @ 0x80..0xc0, ..] => (low(a & 0x0f) << 12 | low(b) << 6 | low(c), 3),
                _ => return Err(ParseError("has text that is not modified UTF-8")),
            };
            units.push(unit);
            bytes = &bytes[length..];
        }
        Ok(String::from_utf16_lossy(&units).into())
    }

    /// Reads a primitive with the JVM type code `code`.
    pub fn read_primitive(&mut self, code: u8) -> Result<Value, ParseError> {
        let width = get_primitive_width(code)?;
        let unused_bits = 64 - 8 * width;
        let signed = (self.read_number(width)? << unused_bits).cast_signed() >> unused_bits;
        Ok(match code {
            b'B' | b'S' | b'I' | b'J' => Value::Integer(signed),
            b'F' | b'D' => Value::Float,
            _ => Value::Other,
        })
    }
}

pub fn get_primitive_width(code: u8) -> Result<u64, ParseError> {
    match code {
        b'B' | b'Z' => Ok(1),
        b'S' | b'C' => Ok(2),
        b'I' | b'F' => Ok(4),
        b'J' | b'D' => Ok(8),
        _ => Err(ParseError("has an unknown type")),
    }
}
