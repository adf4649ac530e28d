//! Unpacks a message into one body per order: decompresses it, and splits a Spring batch.

use super::body::{self, DecodeError, MAX_BODY_BYTES};
use super::compression::decompress;

/// Encodings that leave a body's bytes as they are. kombu labels every binary serialization `binary`.
const IDENTITY_ENCODINGS: [&str; 4] = ["identity", "binary", "7bit", "8bit"];

/// Calls `visit` with each order's uncompressed body and its id, or once with all of `message` if it cannot be unpacked.
///
/// The result depends only on the bytes, so a replay needs no headers. `encoding` is only named in errors.
pub fn visit_bodies(
    message: &[u8],
    encoding: Option<&str>,
    pointers: &[String],
    mut visit: impl FnMut(&[u8], Result<String, DecodeError>),
) {
    let mut remaining_bytes = MAX_BODY_BYTES;
    let unpacked = match body::check_size(message.len()).and_then(|()| decompress(message, &mut remaining_bytes)) {
        Ok(unpacked) => unpacked,
        Err(error) => return visit(message, Err(error)),
    };
    let extract_id = |body: &[u8]| body::extract_order_id(body, pointers.iter().map(String::as_str));
    match split_batch(&unpacked) {
        Err(error) => visit(message, Err(error)),
        Ok(None) => {
            let encoding = encoding.filter(|_| remaining_bytes == MAX_BODY_BYTES);
            visit(&unpacked, extract_id(&unpacked).map_err(|error| explain_encoding(error, encoding)));
        }
        Ok(Some(fragments)) => {
            for fragment in fragments {
                match decompress(fragment, &mut remaining_bytes) {
                    Ok(body) => visit(&body, extract_id(&body)),
                    Err(error) => visit(fragment, Err(error)),
                }
            }
        }
    }
}

/// Splits Spring's `lengthHeader4` format, in which each fragment follows its big-endian length.
///
/// The lengths must add up exactly. Otherwise no fragment is reliable: a wrong length could truncate one id to another.
fn split_batch(mut rest: &[u8]) -> Result<Option<Vec<&[u8]>>, DecodeError> {
    // These are the lengths below `MAX_BODY_BYTES`. No other readable body starts with a zero byte.
    if !matches!(rest, [0, 0..0x10, _, _, ..]) {
        return Ok(None);
    }
    let mut fragments = Vec::new();
    while !rest.is_empty() {
        if fragments.len() == body::MAX_FRAGMENTS {
            return Err(DecodeError::TooManyFragments);
        }
        let split = rest
            .split_first_chunk()
            .and_then(|(length, rest)| rest.split_at_checked(u32::from_be_bytes(*length) as usize));
        let (fragment, remainder) = split.ok_or(DecodeError::InvalidBatch)?;
        fragments.push(fragment);
        rest = remainder;
    }
    Ok(Some(fragments))
}

/// Replaces a syntax error if `encoding`, a list such as `br, UTF-8` or `br:UTF-8`, has an item that is not a charset.
fn explain_encoding(error: DecodeError, encoding: Option<&str>) -> DecodeError {
    use DecodeError::{InvalidId, InvalidJson, NotUtf8, TruncatedJson, UnknownFormat};
    let is_unknown = |name: &&str| {
        !name.is_empty()
            && encoding_rs::Encoding::for_label(name.as_bytes()).is_none()
            && !IDENTITY_ENCODINGS.iter().any(|identity| identity.eq_ignore_ascii_case(name))
    };
    match (&error, encoding.unwrap_or_default().split([',', ':']).map(str::trim).find(is_unknown)) {
        (UnknownFormat | NotUtf8 | InvalidId(_) | InvalidJson { .. } | TruncatedJson, Some(name)) => {
            DecodeError::UnknownEncoding(name.chars().take(32).collect())
        }
        _ => error,
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use flate2::Compression;
    use flate2::read::{GzEncoder, ZlibEncoder};

    use super::*;

    fn read_all(mut reader: impl Read) -> Vec<u8> {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).unwrap();
        bytes
    }

    fn compress_padded_id(length: usize) -> Vec<u8> {
        read_all(GzEncoder::new(format!("A{}", " ".repeat(length - 1)).as_bytes(), Compression::fast()))
    }

    fn decode_ids(message: &[u8]) -> Vec<Result<String, DecodeError>> {
        let mut ids = Vec::new();
        visit_bodies(message, None, &[], |_, id| ids.push(id));
        ids
    }

    #[test]
    fn limits_apply_to_the_whole_message() {
        assert_eq!(decode_ids(&compress_padded_id(MAX_BODY_BYTES)), [Ok("A".into())]);
        assert_eq!(decode_ids(&compress_padded_id(MAX_BODY_BYTES + 1)), [Err(DecodeError::TooLargeDecompressed)]);
        let fragment = compress_padded_id(MAX_BODY_BYTES / 2 + 1);
        let batch = [&(fragment.len() as u32).to_be_bytes()[..], &fragment].concat().repeat(2);
        assert_eq!(decode_ids(&batch), [Ok("A".into()), Err(DecodeError::TooLargeDecompressed)]);
        assert_eq!(decode_ids(&[0; 4].repeat(body::MAX_FRAGMENTS)).len(), body::MAX_FRAGMENTS);
        assert_eq!(decode_ids(&[0; 4].repeat(body::MAX_FRAGMENTS + 1)), [Err(DecodeError::TooManyFragments)]);
    }

    #[test]
    fn no_truncation_gives_another_id() {
        let id = b"738529527931269425";
        let mut messages = vec![[&[0, 0, 0, id.len() as u8], &id[..]].concat()];
        for level in (0..=9).map(Compression::new) {
            messages.extend([read_all(GzEncoder::new(&id[..], level)), read_all(ZlibEncoder::new(&id[..], level))]);
        }
        for message in messages {
            assert_eq!(decode_ids(&message), [Ok("738529527931269425".into())]);
            for length in 8..message.len() {
                assert!(matches!(decode_ids(&message[..length])[..], [Err(_)]), "{message:?} at {length}");
            }
        }
    }
}
