use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;
use crate::domain::order_id::validate_id;

const SAMPLES: [&[u8]; 4] = [
    include_bytes!("../../../../tests/samples/jdk-order.ser"),
    include_bytes!("../../../../tests/samples/jdk-linked-hash-map.ser"),
    include_bytes!("../../../../tests/samples/object-A1001.ser"),
    br#"{"schema":{"a":[1.5,null]},"payload":"{\"id\":7,\"order_id\":\"A\\u0031\"}"}"#,
];

/// Wraps `body` in envelopes and string encodings. Returns the result and the JSON pointer to the original.
fn wrap_body(mut body: String, layers: &[usize]) -> (String, String) {
    let mut pointer = String::new();
    for &layer in layers {
        body = match ENVELOPES.get(layer) {
            Some((marker, content)) => {
                pointer.insert_str(0, &format!("/{content}"));
                format!(r#"{{"id":"envelope","{marker}":"x","{content}":{body}}}"#)
            }
            None => json!(body).to_string(),
        };
    }
    (body, pointer)
}

fn has_valid_result(body: &[u8]) -> bool {
    [None, Some("/payload/id"), Some("/lines/0/order/id")].into_iter().all(|pointer| {
        match extract_order_id(body, pointer) {
            Ok(id) => validate_id(&id).is_ok(),
            Err(error) => validate_id(&error.to_string()).is_ok(),
        }
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn id_is_extracted_from_any_nesting_of_envelopes(
        id in "[ -~é订🍵]{1,60}",
        name in select(&["order_id", "orderId", "OrderNo", "order-sn", "id"][..]),
        layers in vec(0..=ENVELOPES.len(), 0..=MAX_LAYERS),
    ) {
        let (body, path) = wrap_body(json!({ name: id, "total": 1.5 }).to_string(), &layers);
        for pointer in [None, Some(&*format!("{path}/{name}"))] {
            prop_assert_eq!(extract_order_id(body.as_bytes(), pointer), Ok(id.clone()));
        }
    }

    #[test]
    fn integers_are_exact(id in "-?[1-9][0-9]{0,200}", layers in vec(0..=ENVELOPES.len(), 0..4)) {
        let (body, _) = wrap_body(format!(r#"{{"id":{id}}}"#), &layers);
        prop_assert_eq!(extract_order_id(body.as_bytes(), None), Ok(id));
    }

    #[test]
    fn truncated_json_is_rejected_without_quoting_the_body(
        layers in vec(0..=ENVELOPES.len(), 0..4),
        length: Index,
    ) {
        let (body, _) = wrap_body(r#"{"order_id":"secret","name":"secret"}"#.into(), &layers);
        let error = extract_order_id(&body.as_bytes()[..length.index(body.len())], None).unwrap_err();
        prop_assert!(!error.to_string().contains("secret"));
    }

    #[test]
    fn mutated_body_gives_a_valid_id_or_a_one_line_error(
        sample in select(&SAMPLES[..]),
        mutations in vec(any::<(Index, u8)>(), 1..6),
    ) {
        let mut body = sample.to_vec();
        for (index, byte) in mutations {
            *index.get_mut(&mut body) = byte;
        }
        prop_assert!(has_valid_result(&body));
    }

    #[test]
    fn random_bytes_give_a_valid_id_or_a_one_line_error(random_bytes in vec(any::<u8>(), 0..64)) {
        prop_assert!(has_valid_result(&random_bytes));
        prop_assert!(has_valid_result(&[&java::MAGIC[..], &random_bytes].concat()));
    }
}
