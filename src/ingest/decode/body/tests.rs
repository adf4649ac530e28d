use super::DecodeError::*;
use super::*;
use crate::domain::order_id::{self, MAX_ID_BYTES};

fn decode_body(body: impl AsRef<[u8]>) -> Result<String, DecodeError> {
    extract_order_id(body.as_ref(), None)
}

fn make_ambiguous_error(a: &str, b: &str) -> DecodeError {
    Ambiguous(a.into(), b.into())
}

#[test]
fn id_is_extracted_from_every_supported_format() {
    for body in [
        "A1001",
        "\"A1001\"",
        "\u{feff} A1001\r\n",
        "\u{feff}\t\"A1001\"\n",
        r#"{"order_id":"A1001"}"#,
        r#"{ "orderId" : "A1001", "id": 7, "orderSn": "x", "data": {"order_id": 8} }"#,
        r#"{"OrderID":"A1001","expires":"2020-01-01","\ud83c":1e999}"#,
        r#"{"order\u005fid":"\u00411001"}"#,
        r#"{"order_id":"A1001","ORDER-ID":"\u00411001","orderId":null}"#,
        r#"{"order_no":"A1001","data":{}}"#,
        r#"{"orderSn":"A1001","id":null,"order_id":null}"#,
        r#"{"ID":"A1001","data":"a note","pattern2":1}"#,
        r#"{"id":"A1001","pattern":"striped"}"#,
        r#""\"A1001\"""#,
        r#""{\"order_id\":\"A1001\"}""#,
        r#"{"specversion":"1.0","id":"e1","data":{"id":"A1001"}}"#,
        r#"{"pattern":"created","id":"e1","data":"A1001"}"#,
        r#"{"messageType":["urn:message:Created"],"message":{"orderId":"A1001"}}"#,
        r#"{"schema":null,"payload":"{\"id\":\"A1001\"}"}"#,
        r#"{"schema":{},"payload":{"specversion":"1.0","id":"e1","data":{"orderNo":"A1001"}}}"#,
    ] {
        assert_eq!(decode_body(body).as_deref(), Ok("A1001"), "{body}");
    }
}

#[test]
fn ids_are_kept_as_written() {
    let long = "9".repeat(MAX_ID_BYTES);
    for id in ["1001", "-5", "1538808276987285507", &long] {
        assert_eq!(decode_body(id).as_deref(), Ok(id));
        assert_eq!(decode_body(format!(r#"{{"id":{id}}}"#)).as_deref(), Ok(id));
    }
    for id in ["007", "123abc", "123e4567", "SO/2027/1", "shop:1", "#1001", "订单1", "1.2.3"] {
        assert_eq!(decode_body(id).as_deref(), Ok(id));
    }
    for id in [" a ", "1.50", "null", "{6F96}", "a;b"] {
        assert_eq!(decode_body(format!(r#"{{"id":"{id}"}}"#)).as_deref(), Ok(id));
    }
    assert_eq!(decode_body(r#"{"order_id":1,"orderId":"1"}"#).as_deref(), Ok("1"));
}

#[test]
fn invalid_or_ambiguous_body_gives_the_matching_error() {
    let make_conflict_error = |name: &str| Conflict(name.into(), name.into());
    for (body, expected_error) in [
        ("", Empty),
        ("\u{feff} \n", Empty),
        ("\"\"", InvalidId(order_id::InvalidId::Empty)),
        ("null", WrongType("null")),
        ("None", WrongType("null")),
        ("true", WrongType("a boolean")),
        ("7.385295279312694e17", Float),
        ("1E+21", Float),
        ("1e3", Float),
        ("NaN", Float),
        (r#"{"order_id":7.385295279312694e17}"#, Float),
        (r#"{"order_id":1001.0}"#, Float),
        (r#"{"order_id":false,"id":1}"#, WrongType("a boolean")),
        (r#"{"order_id":{"value":1}}"#, Composite),
        (r#"{"order_id":"A\u00001"}"#, InvalidId(order_id::InvalidId::ControlCharacter)),
        (r#"{"order_id":"A\ud83c"}"#, NotUtf8),
        ("A1\nA2", InvalidId(order_id::InvalidId::ControlCharacter)),
        (r#"{"order_id":"A1001""#, TruncatedJson),
        (r#""A1001"#, TruncatedJson),
        (r#"{"id":1}{"id":2}"#, InvalidJson { line: 1, column: 9 }),
        (r#"order_id":"A1001"}"#, UnknownFormat),
        (r#"a:1:{s:8:"extract_order_id";i:1001;}"#, UnknownFormat),
        ("```json", UnknownFormat),
        ("i:1001;", UnknownFormat),
        ("<id>1001</id>", UnknownFormat),
        ("order_id=1001", UnknownFormat),
        ("cancel 1001", UnknownFormat),
        ("[1001]", NoId),
        (r#"{"order_id":null}"#, NoId),
        (r#"{"data":{"order_id":1}}"#, NoId),
        (r#"{"specversion":"1.0","id":"e1"}"#, NoId),
        (r#"{"pattern":"p","id":"e1","data":null}"#, NoId),
        (r#"{"specversion":"1.0","id":"e1","data":{}}"#, NoId),
        (r#"{"id":1,"orderSn":"A"}"#, make_ambiguous_error("id", "orderSn")),
        (r#"{"order_no":1,"order_sn":2}"#, make_ambiguous_error("order_no", "order_sn")),
        (r#"{"id":1,"data":{"id":2}}"#, make_ambiguous_error("id", "data")),
        (r#"{"id":1,"data":[{"id":2}]}"#, make_ambiguous_error("id", "data")),
        (r#"{"id":1,"payload":"{\"id\":2}"}"#, make_ambiguous_error("id", "payload")),
        (r#"{"orderSn":1,"messageType":"t","message":"late"}"#, make_ambiguous_error("orderSn", "message")),
        (r#"{"pattern":0,"data":1,"schema":0,"payload":2}"#, make_ambiguous_error("data", "payload")),
        (r#"{"order_id":1,"order_id":2}"#, make_conflict_error("order_id")),
        (r#"{"pattern":0,"data":{"id":1},"data":{"id":2}}"#, make_conflict_error("data")),
    ] {
        assert_eq!(decode_body(body), Err(expected_error), "{body}");
    }
}

#[test]
fn ambiguity_error_names_both_fields_and_the_setting() {
    assert_eq!(
        decode_body(r#"{"id":1,"orderSn":"A"}"#).unwrap_err().to_string(),
        r#"the body has both "id" and "orderSn"; set message.id_pointer to the order id's field"#
    );
}

#[test]
fn utf16_is_decoded_and_invalid_bytes_fail_only_in_the_id() {
    assert_eq!(decode_body(b"{\"name\":\"\xd5\xc5\",\"id\":1}").as_deref(), Ok("1"));
    assert_eq!(decode_body(b"{\"id\":\"\xd5\xc5\"}"), Err(NotUtf8));
    assert_eq!(decode_body(b"A\xff"), Err(NotUtf8));
    assert_eq!(decode_body(b"\xff\xfeA\x001\0").as_deref(), Ok("A1"));
    assert_eq!(decode_body(b"\xfe\xff\0A\x001").as_deref(), Ok("A1"));
    assert_eq!(decode_body(b"\xff\xfeA\x001"), Err(NotUtf8));
}

#[test]
fn pointer_starts_at_the_root_and_replaces_the_search() {
    for (body, pointer, expected) in [
        (r#"{"id":1,"orderSn":"A"}"#, "/orderSn", Ok("A")),
        (r#"{"order_id":1,"o":{"n":2}}"#, "/o/n", Ok("2")),
        (r#"[[1,2],{}]"#, "/0/1", Ok("2")),
        (r#"{"a/b":{"~1":3}}"#, "/a~1b/~01", Ok("3")),
        (r#""{\"n\":4}""#, "/n", Ok("4")),
        (r#"{"schema":{},"payload":"{\"n\":5}"}"#, "/payload/n", Ok("5")),
        (r#"{"n":"{6F96}"}"#, "/n", Ok("{6F96}")),
        ("A", "/n", Ok("A")),
        (r#""A""#, "/n", Ok("A")),
        (r#"{"order_id":"A"}"#, "/n", Ok("A")),
        (r#"{"order_id":{"n":6}}"#, "/order_id/n", Ok("6")),
        (r#"{"order_id":1,"n":null}"#, "/n", Err(PointerNotFound)),
        (r#"{"schema":{},"payload":{"n":5}}"#, "/n", Err(PointerNotFound)),
        (r#"{"o":"A"}"#, "/o/n", Err(PointerNotFound)),
        (r#"{"N":1}"#, "/n", Err(PointerNotFound)),
        (r#"{"n":1}"#, "n", Err(PointerNotFound)),
        (r#"{"n":{"id":1}}"#, "/n", Err(Composite)),
        (r#"{"n":1,"n":2}"#, "/n", Err(Conflict("n".into(), "n".into()))),
    ] {
        let found = extract_order_id(body.as_bytes(), Some(pointer));
        assert_eq!(found, expected.map(String::from), "{body} at {pointer}");
    }
}

#[test]
fn first_pointer_with_a_value_applies() {
    for (body, expected) in [
        (r#"{"b":2,"a":1}"#, Ok("1")),
        (r#"{"a":null,"b":2}"#, Ok("2")),
        (r#"[null,3]"#, Ok("3")),
        (r#"{"order_id":{"n":4}}"#, Ok("4")),
        (r#"{"order_id":5}"#, Ok("5")),
        (r#"{"a":1.5,"b":2}"#, Err(Float)),
        (r#"{"id":1}"#, Err(PointerNotFound)),
    ] {
        let found = extract_order_id(body.as_bytes(), ["/a", "/b", "/0", "/1", "/order_id/n"]);
        assert_eq!(found, expected.map(String::from), "{body}");
    }
}

#[test]
fn limits_are_enforced_at_their_boundaries() {
    let padded = |length: usize| format!("A{}", " ".repeat(length - 1));
    let bytes = MAX_BODY_BYTES + 1;
    assert_eq!(decode_body(padded(MAX_BODY_BYTES)).as_deref(), Ok("A"));
    assert_eq!(decode_body(padded(bytes)), Err(TooLarge { bytes }));
    assert_eq!(decode_body("é".repeat(128)), Err(InvalidId(order_id::InvalidId::TooLong(256))));

    let wrapped = |n: usize| r#"{"pattern":0,"data":"#.repeat(n) + "1" + &"}".repeat(n);
    assert_eq!(decode_body(wrapped(MAX_LAYERS)).as_deref(), Ok("1"));
    assert_eq!(decode_body(wrapped(MAX_LAYERS + 1)), Err(TooManyLayers));

    let deep = "[".repeat(500_000) + &"]".repeat(500_000);
    assert_eq!(decode_body(format!(r#"{{"x":{deep},"id":1}}"#)).as_deref(), Ok("1"));
}
