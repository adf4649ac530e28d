//! Names an entry's idempotency marker, in the hash slot of its key.

use redis::cluster_routing::Slot;

/// The hash tag is the key's own, or else the whole key. If the key's braces allow neither, it is the first number
/// that hashes to the same slot.
pub fn build_marker_key(key: &str, entry_id: &str) -> String {
    let own_tag = key.split_once('{').and_then(|(_, rest)| rest.split_once('}')).map(|(tag, _)| tag);
    let slot = Slot::for_key(key);
    let tag = (own_tag.into_iter().chain([key]).map(str::to_owned))
        .filter(|tag| !tag.is_empty() && !tag.contains('}'))
        .chain((0..u32::MAX).map(|number| number.to_string()))
        .find(|tag| Slot::for_key(tag) == slot)
        .expect("some number hashes to each slot");
    format!("order-release:{{{tag}}}:{entry_id}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_keys_own_tag_is_preferred() {
        assert_eq!(build_marker_key("stock:7", "id"), "order-release:{stock:7}:id");
        assert_eq!(build_marker_key("sale:{7}:stock", "id"), "order-release:{7}:id");
    }

    proptest::proptest! {
        #[test]
        fn a_marker_is_in_the_slot_of_any_key(key in "[{}aé]{0,6}") {
            assert_eq!(Slot::for_key(build_marker_key(&key, "id")), Slot::for_key(&key));
        }
    }
}
