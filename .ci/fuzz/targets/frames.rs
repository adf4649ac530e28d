//! The filter's output is independent of read boundaries, and lapin can parse any rewritten properties.
#![no_main]

#[path = "../../../src/amqp/frame_filter"]
mod frames {
    pub mod filter;
    pub mod rewrite;
    mod table;
}

use amq_protocol_types::parsing::{parse_field_table, parse_short_string};
use frames::{filter::FrameFilter, rewrite};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let expected = filter_stream(input, usize::MAX);
    assert_eq!(filter_stream(input, input.len() % 13 + 1), expected);
    assert_eq!(filter_stream(&expected, usize::MAX), expected);

    assert_parses(input);
    // Also wrap the input as a header table, because random bytes rarely have a valid length prefix.
    assert_parses(&[&[0x20, 0][..], &(input.len() as u32).to_be_bytes(), input].concat());
});

fn filter_stream(input: &[u8], chunk_bytes: usize) -> Vec<u8> {
    let (mut filter, mut output) = (FrameFilter::default(), Vec::new());
    for chunk in input.chunks(chunk_bytes) {
        filter.process_bytes(chunk, &mut output);
    }
    output
}

fn assert_parses(properties: &[u8]) {
    let mut output = Vec::new();
    rewrite::rewrite_content_header(&[&[0; 12], properties].concat(), &mut output);
    let (flags, mut rest) = (output[12], &output[14..]);
    assert_eq!((flags & !0x61, output[13]), (0, 0));
    if flags & 0x40 != 0 {
        rest = parse_short_string(rest).unwrap().0;
    }
    if flags & 0x20 != 0 {
        rest = parse_field_table(rest).unwrap().0;
    }
    if flags & 0x01 != 0 {
        rest = parse_short_string(rest).unwrap().0;
    }
    assert!(rest.is_empty() && output.len() < 4000);
}
