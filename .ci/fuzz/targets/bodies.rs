//! Any body gives a valid id or a one-line error, and an extracted id round-trips through JSON.
#![no_main]

#[path = "../../../src/ingest/decode"]
mod decode {
    pub mod body;
    mod compression;
    mod java;
    pub mod message;
}

#[path = "../../../src/domain"]
mod domain {
    #[expect(dead_code, reason = "the decoder only validates ids")]
    pub mod order_id;
}

use decode::body::extract_order_id;
use decode::message::visit_bodies;
use domain::order_id::validate_id;

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    for pointers in [&[][..], &["/payload/id".to_owned(), "/lines/0/order/id".to_owned()]] {
        visit_bodies(body, Some("br"), pointers, |_, id| match id {
            Ok(id) => {
                assert_eq!(validate_id(&id), Ok(()));
                let encoded = serde_json::json!({ "order_id": id }).to_string();
                assert_eq!(extract_order_id(encoded.as_bytes(), pointers.iter().map(String::as_str)), Ok(id));
            }
            Err(error) => {
                let message = error.to_string();
                assert!(message.len() < 400 && !message.contains(char::is_control));
            }
        });
    }
});
