use super::*;
use crate::domain::order_id;
use crate::ingest::decode::body::{DecodeError, extract_order_id};

fn read_sample(name: &str) -> Vec<u8> {
    let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples");
    std::fs::read(format!("{directory}/{name}.ser")).unwrap()
}

fn encode_stream(parts: &[&[u8]]) -> Vec<u8> {
    [&MAGIC[..], &parts.concat()].concat()
}

/// Encodes the description of a class with no fields. The superclass description must follow it.
fn encode_class(name: &str, flags: u8) -> Vec<u8> {
    let rest = [0, 0, 0, 0, 0, 0, 0, 0, flags, 0, 0, 0x78];
    [&[0x72, 0, name.len() as u8], name.as_bytes(), &rest].concat()
}

fn encode_reference(index: u8) -> [u8; 5] {
    [0x71, 0, 0x7e, 0, index]
}

#[test]
fn id_is_extracted_from_jdk_samples() {
    for (name, pointer, id) in [
        ("integer-87", None, "87"),
        ("long-738529527931269425", None, "738529527931269425"),
        ("long-738529527931269425", Some("/id"), "738529527931269425"),
        ("string-A1001", None, "A1001"),
        ("object-A1001", None, "A1001"),
        ("jdk-order", None, "738529527931269425"),
        ("jdk-order", Some("/lines/0/id"), "-3"),
        ("jdk-order", Some("/lines/0/order/lines/0/sku"), "TEA-1"),
        ("jdk-order", Some("/notes/1/0"), "twice"),
        ("jdk-both", Some("/orderSn"), "A1001"),
        ("jdk-shadowing", None, "1001"),
        ("jdk-linked-hash-map", None, "1001"),
        ("jdk-tree-map", None, "1001"),
        ("jdk-hashtable", None, "1001"),
        ("jdk-concurrent-map", None, "1001"),
        ("jdk-uuid", None, "f23e4567-e89b-12d3-a456-426614174000"),
        ("jdk-unicode", None, "订单é🍵"),
        ("jdk-json", None, "A1001"),
        ("jdk-json", Some("/orderId"), "A1001"),
    ] {
        assert_eq!(extract_order_id(&read_sample(name), pointer).as_deref(), Ok(id), "{name}");
    }
}

#[test]
fn sample_without_a_unique_valid_id_is_rejected() {
    use DecodeError::*;
    for (name, pointer, expected_error) in [
        ("jdk-both", None, Ambiguous("id".into(), "orderSn".into())),
        ("jdk-loop", None, TooManyLayers),
        ("jdk-double", None, Float),
        ("jdk-enum", None, WrongType("a Java enum, class or array")),
        ("jdk-order", Some("/buyer"), InvalidId(order_id::InvalidId::ControlCharacter)),
        ("jdk-order", Some("/total"), Composite),
    ] {
        assert_eq!(extract_order_id(&read_sample(name), pointer), Err(expected_error), "{name}");
    }
}

#[test]
fn stream_truncated_at_any_offset_is_rejected() {
    let bytes = read_sample("jdk-order");
    for length in MAGIC.len()..bytes.len() {
        let error = Graph::parse(&bytes[..length]).err();
        assert_eq!(error, Some(ParseError("is truncated")), "{length}");
    }
}

#[test]
fn malformed_stream_gives_the_matching_error() {
    let objects = [&b"\x75"[..], &encode_class("[Lx;", 2), b"\x70"].concat();
    let longs = [&b"\x75"[..], &encode_class("[J", 2), b"\x70"].concat();
    let nested = [&b"\0\0\0\x01\x75"[..], &encode_reference(0)].concat().repeat(50_000);
    let plain = encode_class("A", 2);
    for (parts, expected_error) in [
        (&[&b"\x7c"[..], &[0xff; 8]][..], "is truncated"),
        (&[&objects, &[0xff; 4]], "is truncated"),
        (&[&longs, &[0xff; 4]], "is truncated"),
        (&[&objects, &nested], "is nested too deeply"),
        (&[&[0x73; 100_000]], "is nested too deeply"),
        (&[b"\x73", &plain.repeat(40), b"\x70"], "is nested too deeply"),
        (&[b"\x73", &plain, &encode_reference(0)], "lacks a class description"),
        (&[&encode_reference(0)], "refers to a value that it does not have"),
        (&[b"\x73", &encode_class("A", 4), b"\x70"], "has data that only its own class can read"),
        (&[b"\x74\0\x01\xff"], "has text that is not modified UTF-8"),
        (&[b"\x74\0\x01A\x74\0\x01B"], "has trailing data after its first value"),
        (&[b"\x79"], "has an unknown tag"),
    ] {
        assert_eq!(Graph::parse(&encode_stream(parts)).err(), Some(ParseError(expected_error)));
    }
}

#[test]
fn repeatedly_referenced_key_is_stored_once() {
    let key = [&b"\x7c"[..], &400_000u64.to_be_bytes(), &[b'_'; 400_000]].concat();
    let entries = encode_reference(2).repeat(100_001);
    let map = encode_class("java.util.HashMap", 3);
    let body = encode_stream(&[b"\x73", &map, b"\x70", &key, &entries, b"\x78"]);

    let graph = Graph::parse(&body).unwrap();
    assert!(matches!(&graph.entries[2], Entry::Text(key) if Rc::strong_count(key) == 50_002));
    assert_eq!(extract_order_id(&body, None), Err(DecodeError::NoId));
}
