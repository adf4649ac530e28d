use futures_util::{AsyncReadExt, TryStreamExt, stream};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::*;

fn generate_random_bytes() -> impl Strategy<Value = Vec<u8>> {
    vec(any::<u8>(), 0..40)
}

fn generate_corrupt_properties() -> impl Strategy<Value = Vec<u8>> {
    (generate_random_bytes(), vec(any::<(Index, u8)>(), 0..5), any::<Option<Index>>()).prop_map(
        |(text, mutations, truncation)| {
            let headers = [encode_field(b"traceparent", b"S", &text), encode_deaths()].concat();
            let mut properties = encode_all_properties(&text, &headers);
            for (index, byte) in mutations {
                *index.get_mut(&mut properties) = byte;
            }
            properties.truncate(truncation.map_or(usize::MAX, |truncation| truncation.index(properties.len())));
            properties
        },
    )
}

fn generate_frames() -> impl Strategy<Value = Vec<u8>> {
    let kinds = select(&[METHOD, HEADER, BODY, HEARTBEAT, b'A'][..]);
    let one = prop_oneof![
        generate_corrupt_properties().prop_map(|p| encode_frame(HEADER, &[&HEADER_PREFIX[..], &p].concat())),
        generate_random_bytes().prop_map(|key| encode_frame(METHOD, &encode_deliver(&key))),
        (kinds, generate_random_bytes()).prop_map(|(kind, payload)| encode_frame(kind, &payload)),
    ];
    vec(one, 0..8).prop_map(|frames| frames.concat())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn lapin_parses_any_header(properties in prop_oneof![generate_random_bytes(), generate_corrupt_properties()]) {
        prop_assert!(parse_filtered_properties(&properties).message_id().is_none());
    }

    #[test]
    fn x_death_is_found_in_an_unparsable_table(text in generate_random_bytes(), before in generate_random_bytes()) {
        let headers = [before, encode_deaths()].concat();
        // The random bytes can form a valid table in which `x-death` is part of another field.
        let mut reader = table::Reader(&headers);
        while reader.read_field().is_some() {}
        prop_assume!(!reader.0.is_empty());
        let (actual, expected) = (parse_filtered_properties(&encode_all_properties(&text, &headers)), build_expected_dead_letter(&[]));
        prop_assert_eq!((actual.headers(), actual.expiration()), (expected.headers(), expected.expiration()));
    }

    #[test]
    fn lapin_parses_any_delivery_and_return(text in generate_random_bytes()) {
        let returned = [&b"\0\x3c\0\x32\x01\x38"[..], &encode_short(&text).repeat(3)].concat();
        prop_assert!(matches!(parse_filtered_method(&returned), basic::AMQPMethod::Return(_)));
        prop_assert!(matches!(parse_filtered_method(&encode_deliver(&text)), basic::AMQPMethod::Deliver(_)));
    }

    #[test]
    fn any_chunking_gives_the_same_output(input in generate_frames(), chunk_bytes in 1..300usize, read_bytes in 1..300usize) {
        // Each chunk is preceded by a `Pending`, as on a socket.
        let mut chunks = input.chunks(chunk_bytes).map(io::Result::Ok);
        let mut ready = true;
        let socket = stream::poll_fn(|_| {
            ready = !ready;
            if ready { Poll::Ready(chunks.next()) } else { Poll::Pending }
        });
        let mut stream = FilteredStream::new(socket.into_async_read());
        let (mut output, mut buffer) = (Vec::new(), vec![0; read_bytes]);
        loop {
            match stream.read(&mut buffer).now_or_never().transpose()? {
                Some(0) => break,
                Some(count) => output.extend_from_slice(&buffer[..count]),
                None => {}
            }
        }
        prop_assert_eq!(output, filter_stream(&input));
    }
}
