mod properties;

use futures_util::{AsyncWriteExt, FutureExt};
use lapin::BasicProperties;
use lapin::protocol::{AMQPClass, basic, parse_class};
use lapin::types::{AMQPValue, FieldTable};

use super::filter::{BODY, HEADER, HEARTBEAT, METHOD};
use super::*;

const GBK: &[u8] = b"\xb6\xa9\xb5\xa5";
const HEADER_PREFIX: [u8; 12] = [0, 60, 0, 0, 0, 0, 0, 0, 0, 0, 0, 5];

fn encode_short(text: &[u8]) -> Vec<u8> {
    [&[text.len() as u8], text].concat()
}

fn encode_sized(prefix: &[u8], content: &[u8]) -> Vec<u8> {
    [prefix, &(content.len() as u32).to_be_bytes(), content].concat()
}

fn encode_field(name: &[u8], kind: &[u8], content: &[u8]) -> Vec<u8> {
    [encode_short(name), encode_sized(kind, content)].concat()
}

fn encode_frame(kind: u8, payload: &[u8]) -> Vec<u8> {
    [encode_sized(&[kind, 0, 1], payload), vec![0xce]].concat()
}

/// Encodes every property, with `text` in each short string except `expiration`.
fn encode_all_properties(text: &[u8], headers: &[u8]) -> Vec<u8> {
    let text = encode_short(text);
    let headers = encode_sized(&[], headers);
    let two = text.repeat(2);
    let parts: [&[u8]; 9] =
        [b"\xff\xfc", &two, &headers, &[2, 0], &two, b"\x041500", &text, &[0xff; 8], &text.repeat(4)];
    parts.concat()
}

fn encode_deaths() -> Vec<u8> {
    let latest = [
        b"\x05countl\0\0\0\0\0\0\0\x01".to_vec(),
        encode_field(b"routing-keys", b"A", &encode_sized(b"S", GBK)),
        encode_field(b"reason", b"S", b"expired"),
        encode_field(b"queue", b"S", b"delay"),
        encode_field(b"original-expiration", b"S", b"900"),
    ];
    let earlier = encode_sized(b"F", &encode_field(b"reason", b"S", b"rejected"));
    encode_field(b"x-death", b"A", &[encode_sized(b"F", &latest.concat()), earlier].concat())
}

fn build_string_table(fields: &[(&str, &str)]) -> FieldTable {
    let mut table = FieldTable::default();
    for &(name, text) in fields {
        table.insert(name.into(), AMQPValue::LongString(text.into()));
    }
    table
}

/// Returns the filtered form of `encode_all_properties` with `encode_deaths` among its headers.
fn build_expected_dead_letter(other_headers: &[(&str, &str)]) -> BasicProperties {
    let death = build_string_table(&[("reason", "expired"), ("queue", "delay"), ("original-expiration", "900")]);
    let deaths = AMQPValue::FieldArray(vec![AMQPValue::FieldTable(death)].into());
    let mut headers = build_string_table(other_headers);
    headers.insert("x-death".into(), deaths);
    BasicProperties::default().with_headers(headers).with_expiration("1500".into()).with_timestamp(u64::MAX)
}

fn filter_stream(input: &[u8]) -> Vec<u8> {
    let mut output = Vec::new();
    FrameFilter::default().process_bytes(input, &mut output);
    output
}

fn rewrite_payload(kind: u8, payload: &[u8]) -> Vec<u8> {
    let output = filter_stream(&encode_frame(kind, payload));
    let payload = &output[7..output.len() - 1];
    assert_eq!(output, encode_frame(kind, payload));
    payload.to_vec()
}

/// Filters `properties`, then parses them with lapin's parser.
fn parse_filtered_properties(properties: &[u8]) -> BasicProperties {
    let payload = rewrite_payload(HEADER, &[&HEADER_PREFIX, properties].concat());
    assert!(payload.len() < 4000);
    let (rest, parsed) = basic::parse_properties(payload.strip_prefix(&HEADER_PREFIX).unwrap()).unwrap();
    assert!(rest.is_empty());
    parsed
}

fn parse_filtered_method(payload: &[u8]) -> basic::AMQPMethod {
    match parse_class(&rewrite_payload(METHOD, payload)[..]).unwrap() {
        ([], AMQPClass::Basic(method)) => method,
        other => panic!("{other:?}"),
    }
}

fn encode_deliver(key: &[u8]) -> Vec<u8> {
    [&b"\0\x3c\0\x3c\x01c\0\0\0\0\0\0\0\xff\x01"[..], &encode_short(key).repeat(2)].concat()
}

#[test]
fn a_time_header_of_any_type_is_kept_in_a_form_that_lapin_parses() {
    let get_delay = |kind: u8, content: &[u8]| {
        let value = if b"xF".contains(&kind) { encode_sized(&[kind], content) } else { [&[kind], content].concat() };
        let properties =
            parse_filtered_properties(&encode_all_properties(b"", &[encode_short(b"x-delay"), value].concat()));
        properties.headers().as_ref().unwrap().inner().get("x-delay").cloned()
    };
    for (kinds, length) in [(&b"bB"[..], 1), (b"suU", 2), (b"Iif", 4), (b"D", 5), (b"lLdT", 8)] {
        for kind in kinds {
            assert!(get_delay(*kind, &vec![1; length]).is_some_and(|delay| delay.as_long_string().is_none()), "{kind}");
        }
    }
    assert_eq!(get_delay(b'x', b"7000"), Some(AMQPValue::LongString("7000".into())));
    assert_eq!(get_delay(b'F', b""), Some(AMQPValue::LongString("".into())));
    assert_eq!(get_delay(b'V', b""), None);
}

#[test]
fn unused_properties_and_headers_are_removed() {
    let headers = [
        encode_field(GBK, b"S", GBK),
        encode_field(b"traceparent", b"S", b"00-ab"),
        encode_field(b"traceparent", b"S", b"again"),
        encode_field(b"tracestate", b"S", &[b'a'; 513]),
        encode_field(b"tracestate", b"x", b"bytes"),
        encode_field(b"tracestate", b"S", b"a=1"),
        encode_deaths(),
    ];
    let properties = encode_all_properties(GBK, &headers.concat());
    assert!(basic::parse_properties(&properties[..]).is_err());
    let trace = [("traceparent", "00-ab"), ("tracestate", "a=1")];
    assert_eq!(
        parse_filtered_properties(&properties),
        build_expected_dead_letter(&trace).with_content_encoding("????".into())
    );
    assert_eq!(parse_filtered_properties(&[0, 0]), BasicProperties::default());
}

#[test]
fn x_death_is_kept_beside_any_malformed_header() {
    let levels = (0..50_000u32).rev().map(|n| [&b"A"[..], &(n * 5).to_be_bytes()].concat());
    for other in [
        encode_field(b"deep", b"A", &levels.flatten().collect::<Vec<_>>()),
        encode_field(b"huge", b"x", &vec![0; 1 << 20]),
        encode_field(b"broken inside", b"F", b"\xff?"),
        encode_field(b"x-death", b"S", b"not an array"),
        encode_field(b"x-death", b"A", b""),
        b"\x07unknown?abc".to_vec(),
        b"\x63\0".to_vec(),
        b"\x07overrunS\xff\xff\xff\xff".to_vec(),
    ] {
        for headers in [[&other[..], &encode_deaths()].concat(), [&encode_deaths()[..], &other].concat()] {
            assert_eq!(
                parse_filtered_properties(&encode_all_properties(b"", &headers)),
                build_expected_dead_letter(&[])
            );
        }
    }
}

#[test]
fn x_death_nested_in_another_header_is_ignored() {
    let headers = encode_field(b"original-headers", b"F", &encode_deaths());
    let properties = parse_filtered_properties(&encode_all_properties(b"", &headers));
    assert_eq!(properties.headers(), &Some(FieldTable::default()));
}

#[test]
fn headers_of_every_type_are_skipped() {
    let widths = [("V", 0), ("tbB", 1), ("suU", 2), ("IifSAFx", 4), ("D", 5), ("lLdT", 8)];
    for (kinds, width) in widths {
        for kind in kinds.bytes() {
            let trace = encode_field(b"traceparent", b"S", b"t");
            let headers = [vec![1, b'a', kind], vec![0; width], trace, encode_deaths()].concat();
            assert_eq!(
                parse_filtered_properties(&encode_all_properties(b"", &headers)),
                build_expected_dead_letter(&[("traceparent", "t")])
            );
        }
    }
}

#[test]
fn invalid_utf8_in_routing_keys_is_replaced() {
    let basic::AMQPMethod::Deliver(delivery) = parse_filtered_method(&encode_deliver(b"\xc3\xa9.\xb6\xa9")) else {
        panic!("not a delivery");
    };
    assert_eq!((delivery.delivery_tag, delivery.redelivered), (255, true));
    assert_eq!(delivery.routing_key.as_str(), "é.??");
}

#[test]
fn other_frames_and_other_protocols_pass_unchanged() {
    let ack = encode_frame(METHOD, b"\0\x3c\0\x50\xff\xff\xff\xff\xff\xff\xff\xff\0");
    let frames = [ack, encode_frame(BODY, &encode_deliver(GBK)), encode_frame(HEARTBEAT, b"")].concat();
    for input in [&frames[..], b"AMQP\0\0\x09\x01", b"HTTP/1.1 400"] {
        assert_eq!(filter_stream(input), input);
    }
}

#[test]
fn writes_pass_through() {
    let header = encode_frame(HEADER, &[&HEADER_PREFIX[..], &encode_all_properties(GBK, b"")].concat());
    let mut stream = FilteredStream::new(Vec::new());
    stream.write_all(&header).now_or_never().unwrap().unwrap();
    assert_eq!(stream.inner, header);
}
