//! Truncates large bodies before lapin buffers them, and charges each body to the connection's budget.
//!
//! A truncated body is its first [`MAX_STORED_BYTES`] and a trailer with the size and SHA-256 digest of the original. No
//! other body is longer than [`MAX_STORED_BYTES`], so a producer cannot forge a trailer.

use std::collections::HashMap;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::filter::{BODY, HEADER, HEARTBEAT, PREFIX_BYTES, parse_frame_length};
use super::table::write_length_prefixed;
use crate::amqp::budget::ByteBudget;

/// Equal to the size limit of a stored unreadable message.
const MAX_STORED_BYTES: usize = 4 << 20;
const TRAILER_BYTES: usize = 8 + 32;
/// The offset of the body size in a content header frame: after the class and the weight.
const SIZE_OFFSET: usize = PREFIX_BYTES + 4;
const FRAME_END: u8 = 0xce;

/// A body that has passed through a [`BodyLimiter`].
#[derive(Debug, Clone, Copy)]
pub struct Body<'a> {
    /// The first [`MAX_STORED_BYTES`] of the body, or all of a shorter one.
    pub prefix: &'a [u8],
    trailer: Option<&'a [u8; TRAILER_BYTES]>,
}

impl<'a> Body<'a> {
    pub fn parse(data: &'a [u8]) -> Self {
        let (prefix, trailer) = data.split_at(data.len().min(MAX_STORED_BYTES));
        Self { prefix, trailer: trailer.try_into().ok() }
    }

    /// Returns the length of the whole body.
    pub fn get_size(&self) -> usize {
        self.trailer
            .and_then(|trailer| trailer.first_chunk())
            .map_or(self.prefix.len(), |size| u64::from_be_bytes(*size) as usize)
    }

    /// Returns the SHA-256 digest of the whole body.
    pub fn compute_digest(&self) -> [u8; 32] {
        self.trailer
            .and_then(|trailer| trailer.last_chunk().copied())
            .unwrap_or_else(|| Sha256::digest(self.prefix).into())
    }
}

pub struct BodyLimiter {
    pub budget: Arc<ByteBudget>,
    /// Keyed by channel id.
    partial_bodies: HashMap<[u8; 2], PartialBody>,
}

struct PartialBody {
    size: usize,
    received_bytes: usize,
    /// Set only for a body that is being truncated.
    hasher: Option<Sha256>,
}

impl BodyLimiter {
    pub fn new(budget: Arc<ByteBudget>) -> Self {
        Self { budget, partial_bodies: HashMap::new() }
    }

    /// Appends `frames` to `output`, with large bodies truncated. An incomplete frame passes through.
    pub fn process_bytes(&mut self, mut frames: &[u8], output: &mut Vec<u8>) {
        while let Some(frame) = parse_frame_length(frames).and_then(|length| frames.split_off(..length)) {
            let channel = [frame[1], frame[2]];
            match frame[0] {
                HEADER => self.start_body(channel, frame, output),
                BODY => self.continue_body(channel, frame, output),
                _ => output.extend_from_slice(frame),
            }
        }
        output.extend_from_slice(frames);
    }

    fn start_body(&mut self, channel: [u8; 2], frame: &[u8], output: &mut Vec<u8>) {
        let size_index = output.len() + SIZE_OFFSET;
        output.extend_from_slice(frame);
        if let Some(field) = output.get_mut(size_index..).and_then(<[u8]>::first_chunk_mut) {
            let size = u64::from_be_bytes(*field) as usize;
            *field = (get_delivered_size(size) as u64).to_be_bytes();
            let hasher = (size > MAX_STORED_BYTES).then(Sha256::new);
            self.partial_bodies.insert(channel, PartialBody { size, received_bytes: 0, hasher });
        }
    }

    fn continue_body(&mut self, channel: [u8; 2], frame: &[u8], output: &mut Vec<u8>) {
        let Some(body) = self.partial_bodies.get_mut(&channel) else { return output.extend_from_slice(frame) };
        let payload = &frame[PREFIX_BYTES..frame.len() - 1];
        match &mut body.hasher {
            None => output.extend_from_slice(frame),
            Some(hasher) => {
                hasher.update(payload);
                match MAX_STORED_BYTES.saturating_sub(body.received_bytes).min(payload.len()) {
                    // Replace a discarded frame with a heartbeat, or lapin's heartbeat timeout could elapse.
                    0 => write_frame(output, HEARTBEAT, [0, 0], &[]),
                    kept_bytes => write_frame(output, BODY, channel, &payload[..kept_bytes]),
                }
            }
        }
        body.received_bytes += payload.len();
        if body.received_bytes >= body.size {
            if let Some(hasher) = body.hasher.take() {
                let trailer = [&(body.size as u64).to_be_bytes()[..], &hasher.finalize()].concat();
                write_frame(output, BODY, channel, &trailer);
            }
            self.budget.charge(get_delivered_size(body.size));
        }
    }
}

fn get_delivered_size(size: usize) -> usize {
    if size > MAX_STORED_BYTES { MAX_STORED_BYTES + TRAILER_BYTES } else { size }
}

fn write_frame(output: &mut Vec<u8>, kind: u8, channel: [u8; 2], payload: &[u8]) {
    output.extend_from_slice(&[kind, channel[0], channel[1]]);
    write_length_prefixed(output, |output| output.extend_from_slice(payload));
    output.push(FRAME_END);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn body_keeps_its_prefix_size_and_digest_around_the_limit() {
        for size in
            [0, 1, MAX_STORED_BYTES, MAX_STORED_BYTES + 1, MAX_STORED_BYTES + TRAILER_BYTES, MAX_STORED_BYTES + 300_000]
        {
            let original = vec![7; size];
            let (mut input, mut output) = (Vec::new(), Vec::new());
            write_frame(
                &mut input,
                HEADER,
                [0, 1],
                &[&[0, 60, 0, 0], &(size as u64).to_be_bytes()[..], &[0, 0]].concat(),
            );
            original.chunks(131_064).for_each(|chunk| write_frame(&mut input, BODY, [0, 1], chunk));

            BodyLimiter::new(Arc::default()).process_bytes(&input, &mut output);

            let (mut frames, mut data) = (&output[..], Vec::new());
            while let Some(frame) = parse_frame_length(frames).and_then(|length| frames.split_off(..length)) {
                if frame[0] == BODY {
                    data.extend_from_slice(&frame[PREFIX_BYTES..frame.len() - 1]);
                }
            }
            assert_eq!(output[SIZE_OFFSET..][..8], (data.len() as u64).to_be_bytes());
            let body = Body::parse(&data);
            assert!(body.prefix == &original[..size.min(MAX_STORED_BYTES)]);
            assert_eq!((body.get_size(), body.compute_digest()), (size, Sha256::digest(&original).into()));
        }
    }
}
