//! Pins the values and JSON fields that are stored or published. Changing one breaks existing installations.

use serde_json::value::RawValue;
use serde_json::{json, to_string, to_value};

use super::at;
use super::deadline::DeadlineSource;
use super::event::{Cause, Event, FIELDS, Field, Object, OutboxEvent};
use super::policy::{Decision, IMPLAUSIBLE};
use super::timer::{Lane, PaymentCheckResult, REOPENED, State, Timer, UNREADABLE_ROW};
use super::trigger::Trigger;

#[test]
fn timer_states_have_stable_names_and_lanes() {
    for (state, name, lane) in [
        (State::Waiting, "waiting", 0),
        (State::Unannounced, "unannounced", 0),
        (State::Deferred, "deferred", 0),
        (State::Contended, "contended", 1),
        (State::CheckingPayment, "asking", 2),
        (State::Missing, "missing", 3),
        (State::Failing, "failing", 3),
        (State::Shadowed, "shadowed", 3),
        (State::Parked, "parked", 4),
        (State::Orphaned, "stray", 4),
        (State::Dropped, "dropped", 4),
    ] {
        assert_eq!((state.into(), name.parse(), json!(state)), (name, Ok(state), json!(name)));
        assert_eq!(state.get_lane() as i64, lane, "{name}");
    }
    // A lane's number is also its index in `ScheduleSnapshot::next_runs`.
    assert_eq!(Lane::ALL.map(|lane| lane as usize), [0, 1, 2, 3, 4]);
}

#[test]
fn payment_check_answers_have_stable_names() {
    for (answer, name) in [(PaymentCheckResult::Release, "release"), (PaymentCheckResult::Paid, "paid")] {
        assert_eq!((answer.into(), name.parse(), json!(answer)), (name, Ok(answer), json!(name)));
    }
}

#[test]
fn deadline_sources_have_stable_numbers() {
    use DeadlineSource::{Announcement, DeadLetter, Direct};
    let expected = [Some(Direct), Some(DeadLetter), Some(Announcement), None];
    assert_eq!([0, 1, 2, 3].map(DeadlineSource::from_repr), expected);
}

#[test]
fn metric_labels_are_stable() {
    use Trigger::{DeadLetter, Direct, Misrouted, PaymentCheck, Sweep};
    assert_eq!(
        [DeadLetter, Direct, Misrouted, Trigger::Timer, Sweep, PaymentCheck].map(Trigger::as_str),
        ["dead_letter", "direct", "misrouted", "timer", "sweep", "payment_check"]
    );
    let timer = Timer::new(at(0));
    let decisions =
        [Decision::Release(at(0)), Decision::Settled(None), Decision::Wait(timer.clone()), Decision::Park(timer)];
    assert_eq!(decisions.each_ref().map(Decision::as_str), ["release", "settled", "wait", "park"]);
}

#[test]
fn the_reasons_that_are_compared_with_stored_text_are_stable() {
    assert_eq!(IMPLAUSIBLE, "the deadline in its row is implausible. Check database.time_zone and orders.deadline");
    assert_eq!(UNREADABLE_ROW, "the sweep cannot read its row");
    assert_eq!(
        REOPENED,
        "it is unpaid again after its release, with no new deadline or message. \
         Releasing it again would restore its stock twice"
    );
}

#[test]
fn the_event_has_stable_fields() {
    let item = Object(vec![("sku", Field::Text(Some("A"))), ("quantity", Field::from_digits("2.50"))]);
    let event = Event {
        event_id: "e1",
        order_id: "A1",
        cause: Cause::Expired,
        released_at: "T",
        items: std::slice::from_ref(&item),
        restored: Some([("points", &[][..])].into()),
        fields: Object(vec![("buyer", Field::from_digits("7"))]),
    };
    assert_eq!(
        to_string(&event).unwrap(),
        r#"{"event_id":"e1","order_id":"A1","cause":"expired","released_at":"T","items":[{"sku":"A","quantity":2.50}],"restored":{"points":[]},"buyer":7}"#
    );
    assert!(to_value(&event).unwrap().as_object().unwrap().keys().take(FIELDS.len()).eq(FIELDS));
    assert_eq!(json!(Cause::Cancelled), "cancelled");
}

#[test]
fn stored_outbox_events_round_trip() {
    for stored in [
        r#"{"id":"e1","body":{"quantity":2.50}}"#,
        r#"{"id":"e1","body":{"quantity":2.50},"text":"A1"}"#,
        r#"{"id":"e1","body":{"quantity":2.50},"trace":{"context":"00-ab","order_id":"A1","released_at":"1970-01-01T00:00:01Z"}}"#,
    ] {
        let event: OutboxEvent = serde_json::from_str(stored).unwrap();
        assert_eq!(RawValue::get(&event.body), r#"{"quantity":2.50}"#);
        assert_eq!(to_string(&event).unwrap(), stored);
    }
}
