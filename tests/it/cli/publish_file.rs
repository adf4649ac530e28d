//! `publish --file` on exports.

use serde_json::Value;

use crate::harness::*;

async fn create_context() -> TestContext {
    let context = TestContext::new(Engine::Sqlite).await.with_config("broker.queue_type = 'classic'");
    context.program.run("topology --apply").await;
    context
}

async fn publish_file(program: &Program, content: &[u8], options: &str) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    program.try_run(&format!("publish --file {} {options}", file.path().display())).await
}

/// Empties the watch queue, and returns the id in each message.
async fn take_published_ids(context: &TestContext) -> Vec<String> {
    let mut ids = Vec::new();
    while let Some(delivery) = context.broker().try_get_message(WATCH_QUEUE).await {
        let text = String::from_utf8(delivery.data).unwrap();
        let body = serde_json::from_str(&text).unwrap_or(Value::String(text));
        let id = body.get("order_id").unwrap_or(&body);
        ids.push(id.as_str().map_or_else(|| id.to_string(), str::to_owned));
    }
    ids
}

#[tokio::test]
async fn export_gives_exactly_its_ids() {
    let context = create_context().await;
    let utf16: Vec<_> = "\u{feff}Name\tOrder ID\r\n茶\tA1\r\n\t\r\nB\t738529527931269425\r\n"
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let files: [(&[u8], &str); 12] = [
        (b"order_id\nA1\n738529527931269425\n", ""),
        (b"\xef\xbb\xbf\r\n\"ID\"\r\n\"A1\"\r\n\r\n\"738529527931269425\"", ""),
        (b"note,orderSn,total\n\"a, \"\"b\"\"\nc\",A1,1.5\n,,\nnote,orderSn,total\n,738529527931269425\t,2\n", ""),
        (b"sep=;\rtotal;order_no;\r1,50;A1;\r2,00;738529527931269425;\r", ""),
        (b"id,name\nA1,\xb6\xa9\n738529527931269425,\n", ""),
        ("订单编号,状态\nA1,待付款\n738529527931269425,待付款".as_bytes(), ""),
        (&utf16, ""),
        (b"id,order_sn\n1,A1\n2,738529527931269425\n", "--column order_sn"),
        (b"Nummer\nA1\n738529527931269425\n", "--column Nummer"),
        (br#"["A1", 738529527931269425]"#, ""),
        (b"[\r\n  {\r\n    \"order_id\": \"A1\"\r\n  },\r\n  {\"order_id\": 738529527931269425}\r\n]\r\n", ""),
        (b"{\"id\":1,\"order_id\":\"A1\"}\n\n738529527931269425", ""),
    ];

    for (content, options) in files {
        let output = publish_file(&context.program, content, options).await;
        let ids = take_published_ids(&context).await;
        assert_eq!(ids, ["A1", "738529527931269425"], "{}: {output:?}", content.escape_ascii());
    }
}

#[tokio::test]
async fn ambiguous_export_names_the_line_and_publishes_nothing() {
    let context = create_context().await;
    for (content, line, cause) in [
        ("order_id\r\nA1\r\n\r\n1.23E+17\r\n", 4, "\"1.23E+17\" is a number that a spreadsheet"),
        ("\"A1\"\n\"1.23E+17\"", 2, "spreadsheet"),
        ("id;total\nA1;1\n1,23E+17;2", 3, "spreadsheet"),
        ("id\n738529527931269000\n738529527931271000", 2, "15 digits"),
        ("[\"A1\",\n 1.5]", 2, "spreadsheet"),
        ("[\"A1\",\n \"A2\"\n \"A3\"]", 3, "JSON is invalid"),
        ("\nid,order_sn\n1,A1", 2, "--column"),
        ("A1,pending\nA2,pending", 1, "header"),
        ("Nummer\nA1\nA2", 1, "--column"),
        ("Report 2027\norder_id,total\nA1,2", 1, "header in line 2"),
        ("order_id,total\nA1,2\nA2,3\nTotal,5", 4, "\"Total\""),
        ("name,order_id\nLi,A1\nLi, Jr,A2", 3, "3 columns"),
        ("name,order_id\nLi,A1\nLi,", 3, "empty"),
        ("order_id,note\nA1,\"open\nA2,b\n", 2, "quote"),
        ("order_id\n--------\nA1", 2, "\"--------\""),
        ("order_id\nA1\nNULL", 3, "\"NULL\""),
    ] {
        let output = publish_file(&context.program, content.as_bytes(), "A0").await;
        output.assert_failed(2, &format!("line {line}: "));
        output.assert_failed(2, cause);
    }
    publish_file(&context.program, b"id\nA1", "--column no").await.assert_failed(2, "no column \"no\"");
    assert!(take_published_ids(&context).await.is_empty());
}

#[tokio::test]
async fn pointer_selects_the_column_and_reads_an_array_as_one_body() {
    let context = create_context().await;
    let program = context.program.with_config("message.id_pointer = ['/0/0', '/ticket']");

    publish_file(&program, b"id,ticket\n1,A1", "").await;
    publish_file(&program, br#"[["A2"],{},{}]"#, "").await;

    assert_eq!(take_published_ids(&context).await, ["A1", r#"[["A2"],{},{}]"#]);
}

#[tokio::test]
async fn primary_key_column_is_not_published_as_order_numbers() {
    let context = create_context().await;
    let mapping = "[orders]\ntable = 'orders'\nid = 'order_sn'\nunpaid = 'status = 0'\ncancel = 'status = 4'";
    let program = context.program.with_config(mapping);

    for content in ["id,amount\n1,5", "ID\n1", "order_id,amount\n1,5"] {
        publish_file(&program, content.as_bytes(), "").await.assert_failed(2, "--column");
    }
    publish_file(&program, b"id,order_id,order_sn\n1,1,A1", "").await;
    publish_file(&program, b"order_no,amount\nA2,5", "").await;
    publish_file(&program, b"id,amount\nA3,5", "--column id").await;

    assert_eq!(take_published_ids(&context).await, ["A1", "A2", "A3"]);
}
