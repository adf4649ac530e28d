//! Splits a byte stream into frames, independently of read boundaries.

use super::rewrite;
use super::table::write_length_prefixed;

pub const METHOD: u8 = 1;
pub const HEADER: u8 = 2;
pub const BODY: u8 = 3;
pub const HEARTBEAT: u8 = 8;
/// A frame's type, channel and payload size.
pub const PREFIX_BYTES: usize = 7;

/// Rewrites the frames of one connection.
#[derive(Default)]
pub struct FrameFilter {
    /// An incomplete frame. It grows with the bytes received; the declared frame size is never preallocated.
    partial: Vec<u8>,
    /// The peer does not speak AMQP 0-9-1. Its bytes then pass through, so that lapin reports the error immediately.
    is_other_protocol: bool,
}

impl FrameFilter {
    /// Buffers `input`, and appends each completed frame, rewritten, to `output`.
    pub fn process_bytes(&mut self, input: &[u8], output: &mut Vec<u8>) {
        self.partial.extend_from_slice(input);
        let mut rest = &self.partial[..];
        while let Some(&kind) = rest.first() {
            self.is_other_protocol |= !matches!(kind, METHOD | HEADER | BODY | HEARTBEAT);
            if self.is_other_protocol {
                output.extend_from_slice(std::mem::take(&mut rest));
            } else if let Some(frame) = parse_frame_length(rest).and_then(|n| rest.split_off(..n)) {
                rewrite_frame(frame, output);
            } else {
                break;
            }
        }
        let consumed_bytes = self.partial.len() - rest.len();
        self.partial.drain(..consumed_bytes);
    }
}

pub fn parse_frame_length(bytes: &[u8]) -> Option<usize> {
    let &[_, _, _, size @ ..] = bytes.first_chunk::<PREFIX_BYTES>()?;
    (u32::from_be_bytes(size) as usize).checked_add(PREFIX_BYTES + 1)
}

fn rewrite_frame(frame: &[u8], output: &mut Vec<u8>) {
    let end = frame.len() - 1;
    let payload = &frame[PREFIX_BYTES..end];
    output.extend_from_slice(&frame[..3]);
    write_length_prefixed(output, |output| match frame[0] {
        METHOD => rewrite::rewrite_method(payload, output),
        HEADER => rewrite::rewrite_content_header(payload, output),
        _ => output.extend_from_slice(payload),
    });
    output.push(frame[end]);
}
