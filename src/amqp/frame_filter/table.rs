//! Reads and writes AMQP field tables as bytes. A nested value is skipped by its length, without recursion.

pub const LONG_STRING: u8 = b'S';
pub const ARRAY: u8 = b'A';
pub const TABLE: u8 = b'F';
pub const BYTES: u8 = b'x';
pub const VOID: u8 = b'V';
pub const NUMERIC_TYPES: &[u8] = b"bBsuUIifDlLdT";

/// A cursor over the remaining bytes.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn read_bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    pub fn read_array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.read_bytes(N)?.try_into().ok()
    }

    pub fn read_short_string(&mut self) -> Option<&'a [u8]> {
        let [length] = self.read_array()?;
        self.read_bytes(length.into())
    }

    /// Reads a 32-bit length, then that many bytes.
    pub fn read_length_prefixed(&mut self) -> Option<&'a [u8]> {
        let length = u32::from_be_bytes(self.read_array()?);
        self.read_bytes(length as usize)
    }

    /// Reads a value's type tag and content. The tags are RabbitMQ's, which differ from the specification's.
    pub fn read_value(&mut self) -> Option<(u8, &'a [u8])> {
        let [kind] = self.read_array()?;
        let content = match kind {
            VOID => self.read_bytes(0),
            b't' | b'b' | b'B' => self.read_bytes(1),
            b's' | b'u' | b'U' => self.read_bytes(2),
            b'I' | b'i' | b'f' => self.read_bytes(4),
            b'D' => self.read_bytes(5),
            b'l' | b'L' | b'd' | b'T' => self.read_bytes(8),
            LONG_STRING | ARRAY | TABLE | BYTES => self.read_length_prefixed(),
            _ => None,
        };
        Some((kind, content?))
    }

    /// Reads a field's name, type tag and content. Consumes nothing if the field is malformed.
    pub fn read_field(&mut self) -> Option<(&'a [u8], u8, &'a [u8])> {
        let mut lookahead = Reader(self.0);
        let name = lookahead.read_short_string()?;
        let (kind, content) = lookahead.read_value()?;
        *self = lookahead;
        Some((name, kind, content))
    }
}

/// Appends a 32-bit length, then the bytes that `write` appends.
pub fn write_length_prefixed(output: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    output.extend_from_slice(&[0; 4]);
    let start = output.len();
    write(output);
    let length = (output.len() - start) as u32;
    output[start - 4..start].copy_from_slice(&length.to_be_bytes());
}

/// Appends a string of at most 255 bytes.
pub fn write_short_string(output: &mut Vec<u8>, text: &[u8]) {
    output.push(text.len() as u8);
    output.extend_from_slice(text);
}

/// Appends a field whose value is a long string, an array or a table.
pub fn write_field(output: &mut Vec<u8>, name: &[u8], kind: u8, write: impl FnOnce(&mut Vec<u8>)) {
    write_short_string(output, name);
    output.push(kind);
    write_length_prefixed(output, write);
}
