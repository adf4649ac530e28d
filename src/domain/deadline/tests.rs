use proptest::prelude::*;

use super::*;
use crate::domain::at;
use crate::domain::signal::SignalKind::{self, *};
use crate::domain::signal::{DeadlineHint, DeadlineSignal};

/// The kind, the window, the time after which the message was enqueued, and the time of its receipt.
type Message = (SignalKind, Option<u64>, Option<i64>, i64);

fn to_facts((kind, window, enqueued_after, received_at): Message, created: Option<i64>) -> DeadlineFacts {
    let hint = DeadlineHint::new(kind, window.map(Duration::from_secs));
    DeadlineSignal { hint, enqueued_after: enqueued_after.map(at), received_at: at(received_at) }
        .to_facts(created.map(at))
}

fn get_deadline(messages: &[Message], created: Option<i64>) -> Option<i64> {
    let facts =
        messages.iter().fold(DeadlineFacts::default(), |facts, message| facts.merge(to_facts(*message, created)));
    facts.get_message_deadline(created.map(at), false, at(5000)).map(|deadline| deadline.latest.timestamp())
}

#[test]
fn each_message_alone_gives_its_deadline() {
    for (kind, window, created, expected) in [
        (Announcement, Some(60), Some(0), Some(160)),
        (Announcement, None, Some(0), None),
        (WatchExpiry, Some(60), Some(0), Some(100)),
        (Expiry, Some(60), Some(0), Some(100)),
        (Expiry, Some(60), Some(99), Some(159)),
        (Expiry, Some(60), None, Some(160)),
        (Expiry, None, None, Some(100)),
        (Eviction, Some(60), Some(0), Some(160)),
        (Eviction, None, Some(0), None),
        (Direct, None, None, Some(100)),
    ] {
        assert_eq!(get_deadline(&[(kind, window, None, 100)], created), expected, "{kind:?} {window:?} {created:?}");
    }
}

#[test]
fn a_dead_letter_shortens_only_the_deadline_of_its_own_message() {
    let received_late = (Announcement, Some(60), None, 30);
    let dead_letter = (Expiry, Some(60), None, 61);
    for (case, messages, created, expected) in [
        ("its own", &[received_late, dead_letter][..], Some(0), 61),
        ("no creation time", &[received_late, dead_letter], None, 90),
        ("two messages", &[received_late, received_late, dead_letter], Some(0), 90),
        ("an older order", &[received_late, dead_letter], Some(-40), 90),
        ("another TTL", &[received_late, (Expiry, Some(5), None, 61)], Some(0), 90),
        ("no TTL", &[received_late, (Expiry, None, None, 61)], Some(0), 90),
        ("published after 10", &[(Announcement, Some(60), Some(10), 30), dead_letter], Some(0), 90),
        ("a direct message", &[received_late, (Direct, None, None, 31)], Some(0), 90),
        ("an evicted copy", &[received_late, (Eviction, Some(60), None, 50)], Some(0), 90),
    ] {
        assert_eq!(get_deadline(messages, created), Some(expected), "{case}");
    }
}

#[test]
fn the_last_of_several_messages_without_a_ttl_sets_the_deadline() {
    let messages = [(Announcement, None, None, 0), (Announcement, None, None, 50), (Expiry, None, None, 60)];
    assert_eq!(get_deadline(&messages[1..], Some(0)), Some(60));
    assert_eq!(get_deadline(&messages, Some(0)), Some(110));
    assert_eq!(get_deadline(&messages, None), Some(50 + 1800));
}

#[test]
fn an_order_that_is_newer_than_its_message_gets_a_whole_window() {
    let facts = to_facts((Announcement, Some(60), Some(1000), 1000), None);
    let missing = DeadlineFacts { missing_at: Some(at(1060)), found_at: Some(at(1090)), ..facts };
    for (facts, created, expected) in [
        (facts, Some(1001), 1060),
        (facts, Some(1030), 1090),
        (facts, Some(9000), 1060),
        (missing, Some(1070), 1130),
        (missing, Some(0), 1150),
        (missing, None, 1150),
    ] {
        let deadline = facts.get_message_deadline(created.map(at), false, at(1100));
        assert_eq!(deadline.map(|deadline| deadline.latest), Some(at(expected)), "{facts:?} {created:?}");
    }
}

#[test]
fn a_dead_letter_without_a_ttl_gives_a_window_only_to_an_order_that_may_be_newer() {
    let facts = to_facts((Expiry, None, None, 1000), None);
    let missing = DeadlineFacts { missing_at: Some(at(1000)), found_at: Some(at(1090)), ..facts };
    for (case, facts, created, was_released, expected) in [
        ("no evidence", facts, Some(990), false, 1000),
        ("created after the receipt", facts, Some(1050), false, 1050 + 1800),
        ("released before", facts, Some(990), true, 990 + 1800),
        ("released before, no creation time", facts, None, true, 1000 + 1800),
        ("found missing", missing, None, false, 1090 + 1800),
        ("a direct message", to_facts((Direct, None, None, 1000), None), Some(990), true, 1000),
    ] {
        let deadline = facts.get_message_deadline(created.map(at), was_released, at(1100));
        assert_eq!(deadline.map(|deadline| deadline.latest), Some(at(expected)), "{case}");
    }
}

#[test]
fn an_order_created_after_the_timestamp_of_a_dead_letter_gets_its_age_as_the_window() {
    let hint = DeadlineHint { published_at: Some(at(400)), ..DeadlineHint::new(Expiry, None) };
    for (created, expected) in [(None, 1000), (Some(401), 1000), (Some(990), 1590)] {
        let facts = DeadlineSignal { hint, enqueued_after: None, received_at: at(1000) }.to_facts(created.map(at));
        let deadline = facts.get_message_deadline(created.map(at), false, at(1000));
        assert_eq!(deadline.map(|deadline| deadline.latest), Some(at(expected)), "{created:?}");
    }
}

fn generate_facts() -> impl Strategy<Value = DeadlineFacts> {
    use proptest::option::of;
    let kind = proptest::sample::select(vec![Announcement, WatchExpiry, Expiry, Eviction, Direct]);
    let time = || of((0..9i64).prop_map(at));
    ((kind, of(0..4u64), of(0..4i64), 4..9i64), of(0..9i64), time(), time(), time()).prop_map(
        |(message, created, missing_at, found_at, not_before)| DeadlineFacts {
            missing_at,
            found_at,
            not_before,
            ..to_facts(message, created)
        },
    )
}

proptest! {
    #[test]
    fn the_merge_is_commutative_and_associative(a in generate_facts(), b in generate_facts(), c in generate_facts()) {
        prop_assert_eq!(a.merge(b), b.merge(a));
        prop_assert_eq!(a.merge(b).merge(c), a.merge(b.merge(c)));
        prop_assert_eq!(a.merge(DeadlineFacts::default()), a);
    }
}
