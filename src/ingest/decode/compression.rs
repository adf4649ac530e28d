//! Decompresses a body. The format is identified by its first bytes, which a parked message keeps, and not by its label,
//! which differs by producer: kombu's `application/x-gzip` is zlib.

use std::borrow::Cow;
use std::io::{self, Read};

use flate2::CrcReader;
use flate2::bufread::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};

use super::body::DecodeError;

/// The maximum number of times that one body may be compressed.
const MAX_LAYERS: usize = 4;
const ZIP_HEADER_BYTES: usize = 30;
const ZIP_DESCRIPTOR_SIGNATURE: &[u8] = b"PK\x07\x08";

type Reader = fn(&[u8], u64, &mut Vec<u8>) -> io::Result<usize>;

/// Removes every layer of compression, and subtracts all output from `remaining_bytes`, even after an error.
pub fn decompress<'a>(body: &'a [u8], remaining_bytes: &mut usize) -> Result<Cow<'a, [u8]>, DecodeError> {
    let mut body = Cow::Borrowed(body);
    for _ in 0..=MAX_LAYERS {
        let Some((format, read)) = identify_format(&body) else { return Ok(body) };
        let mut output = Vec::new();
        let result = read(&body, *remaining_bytes as u64 + 1, &mut output);
        let is_too_large = output.len() > *remaining_bytes;
        *remaining_bytes = remaining_bytes.saturating_sub(output.len());
        match result {
            _ if is_too_large => return Err(DecodeError::TooLargeDecompressed),
            Ok(_) => body = Cow::Owned(output),
            Err(_) => return Err(DecodeError::InvalidCompression(format)),
        }
    }
    Err(DecodeError::TooManyCompressions)
}

fn identify_format(body: &[u8]) -> Option<(&'static str, Reader)> {
    let is_text = || str::from_utf8(body).is_ok_and(|text| !text.trim_ascii().contains(char::is_control));
    match body {
        [0x1f, 0x8b, ..] => {
            Some(("gzip", |body, limit, output| MultiGzDecoder::new(body).take(limit).read_to_end(output)))
        }
        [b'P', b'K', 3, 4, ..] => Some(("zip", read_zip)),
        // A bare id can start with a zlib header, such as `x^`.
        [b'x', 0x01 | 0x5e | 0x9c | 0xda, ..] if !is_text() => {
            Some(("deflate", |body, limit, output| ZlibDecoder::new(body).take(limit).read_to_end(output)))
        }
        _ => None,
    }
}

/// Reads an archive's first entry, which must be deflated. Spring writes exactly one.
fn read_zip(body: &[u8], limit: u64, output: &mut Vec<u8>) -> io::Result<usize> {
    let header: &[u8; ZIP_HEADER_BYTES] = body.first_chunk().ok_or(io::ErrorKind::UnexpectedEof)?;
    let read_u16 = |offset: usize| usize::from(u16::from_le_bytes([header[offset], header[offset + 1]]));
    let (flags, name_length, extra_length) = (read_u16(6), read_u16(26), read_u16(28));
    let mut rest = body.get(ZIP_HEADER_BYTES + name_length + extra_length..).ok_or(io::ErrorKind::UnexpectedEof)?;
    let mut reader = CrcReader::new(DeflateDecoder::new(&mut rest).take(limit));
    let byte_count = reader.read_to_end(output)?;
    let checksum = reader.crc().sum().to_le_bytes();
    // With flag bit 3, the CRC-32 follows the data.
    let expected =
        if flags & 8 == 0 { &header[14..] } else { rest.strip_prefix(ZIP_DESCRIPTOR_SIGNATURE).unwrap_or(rest) };
    if expected.starts_with(&checksum) { Ok(byte_count) } else { Err(io::ErrorKind::InvalidData.into()) }
}
