use proptest::prelude::*;

use super::*;
use crate::domain::at;
use crate::domain::deadline::{DeadlineFacts, DeadlineSource, MessageDeadline};

const MINUTE: Duration = Duration::from_secs(60);
const POLICY: ExpiryPolicy = ExpiryPolicy {
    deadlines: DeadlineRules { default_window: MINUTE, unannounced_after: None, is_deadline_computed: false },
    outage: OutagePolicy { threshold: MINUTE, max_grace: MINUTE },
    grace: Duration::ZERO,
    park_after: MINUTE,
    has_payment_check: false,
    deletes_orders: false,
};
const UNPAID: Order = Order { unpaid: true, hold: false, created: None, deadline: None };

fn make_clock(now: i64) -> Clock {
    Clock { now: at(now), ..Clock::default() }
}

/// A stored timer whose message gave this deadline.
fn make_timer(due: i64, window: Option<Duration>) -> Timer {
    let deadline = MessageDeadline { source: DeadlineSource::Announcement, earliest: at(due), latest: at(due), window };
    let facts = DeadlineFacts { deadline: Some(deadline), announced_at: Some(at(-100)), ..DeadlineFacts::default() };
    Timer { facts, version: 1, ..Timer::new(at(due)) }
}

fn evaluate(policy: ExpiryPolicy, order: Order, timer: &Timer, now: i64) -> Decision {
    policy.evaluate_order(RowState::Order(order), timer, None, make_clock(now))
}

fn get_wait(decision: Decision) -> (State, i64) {
    match decision {
        Decision::Wait(timer) => (timer.schedule.state, timer.schedule.next_run_at.timestamp()),
        other => panic!("expected to wait: {other:?}"),
    }
}

#[test]
fn the_row_deadline_overrides_the_message_deadline() {
    let make_order = |deadline| Order { deadline: Some(at(deadline)), ..UNPAID };
    assert_eq!(get_wait(evaluate(POLICY, make_order(200), &make_timer(50, None), 100)), (State::Waiting, 200));
    assert_eq!(evaluate(POLICY, make_order(50), &make_timer(200, None), 100), Decision::Release(at(50)));
}

#[test]
fn a_due_order_waits_for_grace_extension_and_hold() {
    let mut extended = make_timer(50, None);
    extended.facts.not_before = Some(at(300));
    for (policy, order, timer, expected) in [
        (ExpiryPolicy { grace: MINUTE, ..POLICY }, UNPAID, make_timer(50, None), (State::Waiting, 110)),
        (POLICY, UNPAID, extended, (State::Deferred, 300)),
        (POLICY, Order { hold: true, ..UNPAID }, make_timer(50, None), (State::Deferred, 102)),
    ] {
        assert_eq!(get_wait(evaluate(policy, order, &timer, 100)), expected);
    }
}

#[test]
fn only_orders_that_were_due_in_a_pause_get_its_grace() {
    let pause = Some(Pause { since: at(10), until: Some(at(90)), grace: MINUTE });
    let evaluate = |due, now| {
        POLICY.evaluate_order(RowState::Order(UNPAID), &make_timer(due, None), None, Clock { pause, ..make_clock(now) })
    };
    assert_eq!(get_wait(evaluate(50, 80)).0, State::Deferred);
    assert_eq!(get_wait(evaluate(50, 100)), (State::Deferred, 150));
    assert_eq!(evaluate(50, 150), Decision::Release(at(150)));
    assert_eq!(evaluate(95, 100), Decision::Release(at(95)));
}

#[test]
fn a_gap_in_the_heartbeat_stops_a_release_before_any_grace_is_stored() {
    let clock = Clock { heartbeat_at: Some(at(0)), ..make_clock(3600) };
    assert_eq!(
        get_wait(POLICY.evaluate_order(RowState::Order(UNPAID), &make_timer(50, None), None, clock)),
        (State::Deferred, 3660)
    );
}

#[test]
fn an_order_without_a_deadline_is_released_only_with_unannounced_after() {
    let (order, timer) = (Order { created: Some(at(0)), ..UNPAID }, Timer { version: 1, ..Timer::new(at(50)) });
    assert_eq!(get_wait(evaluate(POLICY, order, &timer, 100)).0, State::Unannounced);
    let deadlines = DeadlineRules { unannounced_after: Some(Duration::from_secs(70)), ..POLICY.deadlines };
    assert_eq!(evaluate(ExpiryPolicy { deadlines, ..POLICY }, order, &timer, 100), Decision::Release(at(70)));
}

#[test]
fn an_order_that_its_release_deleted_is_never_parked() {
    let policy = ExpiryPolicy { deletes_orders: true, ..POLICY };
    let make_release =
        |time| Some(PreviousRelease { released_at: at(time), row_deadline: None, was_unannounced: true });
    let mut timer = make_timer(50, None);
    assert_eq!(
        policy.evaluate_order(RowState::Missing, &timer, make_release(0), make_clock(1)),
        Decision::Settled(None)
    );

    // The timer's message is newer than this release, so its order may still commit.
    let previous = make_release(-200);
    assert_eq!(
        policy.evaluate_order(RowState::Order(UNPAID), &timer, previous, make_clock(50)),
        Decision::Release(at(50))
    );
    let last_decision = loop {
        let clock = Clock { now: timer.schedule.next_run_at, ..Clock::default() };
        match policy.evaluate_order(RowState::Missing, &timer, previous, clock) {
            Decision::Wait(next) => timer = next,
            decision => break decision,
        }
    };
    assert_eq!(last_decision, Decision::Settled(None));
    assert!(timer.schedule.next_run_at >= at(50) + MINUTE);
}

#[test]
fn an_order_that_the_shop_deleted_is_retried_and_never_parked() {
    let (policy, mut timer) = (ExpiryPolicy { deletes_orders: true, ..POLICY }, make_timer(0, None));
    let last_decision = loop {
        let clock = Clock { now: timer.schedule.next_run_at, ..Clock::default() };
        match policy.evaluate_order(RowState::Missing, &timer, None, clock) {
            Decision::Wait(next) => timer = next,
            decision => break decision,
        }
    };
    assert_eq!(last_decision, Decision::Settled(None));
    assert!(timer.schedule.next_run_at >= at(0) + MINUTE);
}

#[test]
fn a_missing_order_is_retried_then_parked_then_released_if_it_appears() {
    let mut timer = make_timer(0, None);
    let parked = loop {
        let clock = Clock { now: timer.schedule.next_run_at, ..Clock::default() };
        match POLICY.evaluate_order(RowState::Missing, &timer, None, clock) {
            Decision::Wait(next) => timer = next,
            Decision::Park(parked) => break parked,
            other => panic!("{other:?}"),
        }
        let early = POLICY.evaluate_order(RowState::Missing, &timer, None, clock);
        assert_eq!(early, Decision::Wait(timer.clone()), "a second message must not count as an attempt");
    };
    assert_eq!((parked.schedule.state, parked.schedule.since.unwrap().timestamp()), (State::Orphaned, 61));
    assert_eq!(evaluate(POLICY, UNPAID, &parked, 62), Decision::Release(at(0)));
}

#[test]
fn an_order_that_appears_with_no_times_of_its_own_gets_a_whole_window() {
    let Decision::Wait(missing) =
        POLICY.evaluate_order(RowState::Missing, &make_timer(0, Some(MINUTE)), None, make_clock(1))
    else {
        panic!()
    };
    let Decision::Wait(timer) = evaluate(POLICY, UNPAID, &missing, 100) else { panic!() };
    assert_eq!(get_wait(evaluate(POLICY, UNPAID, &timer, 159)).1, 160);
    assert_eq!(evaluate(POLICY, UNPAID, &timer, 160), Decision::Release(at(160)));
}

#[test]
fn a_settled_order_keeps_its_timer_while_a_window_runs() {
    let cancelled = Order { unpaid: false, ..UNPAID };
    assert_eq!(
        evaluate(POLICY, cancelled, &make_timer(200, None), 100),
        Decision::Settled(Some(make_timer(200, None)))
    );
    assert_eq!(evaluate(POLICY, cancelled, &make_timer(200, None), 200), Decision::Settled(None));
}

#[test]
fn a_reopened_order_stays_parked_after_its_log_entry_is_deleted() {
    let parked = make_timer(0, None).with_schedule(Schedule::new(State::Parked, at(100), Some(at(50)), Some(REOPENED)));
    let make_order = |deadline| Order { deadline: Some(at(deadline)), ..UNPAID };
    assert_eq!(get_wait(evaluate(POLICY, make_order(10), &parked, 100)).0, State::Parked);
    assert_eq!(evaluate(POLICY, make_order(60), &parked, 100), Decision::Release(at(60)));
}

#[test]
fn an_outage_consumes_no_attempts() {
    let failure = ReleaseFailure::Failed("a trigger".into());
    let Decision::Wait(timer) = POLICY.evaluate_failure(&failure, &make_timer(0, None), at(0), at(0)) else { panic!() };
    assert_eq!(get_wait(POLICY.evaluate_failure(&failure, &timer, at(0), at(9000))).0, State::Failing);
}

#[test]
fn a_payment_check_result_applies_only_if_requested_after_the_deadline() {
    let policy = ExpiryPolicy { has_payment_check: true, ..POLICY };
    let evaluate = |answer| evaluate(policy, UNPAID, &Timer { answer, ..make_timer(50, None) }, 100);
    assert_eq!(get_wait(evaluate(None)).0, State::CheckingPayment);
    assert_eq!(get_wait(evaluate(Some((PaymentCheckResult::Release, at(40))))).0, State::CheckingPayment);
    assert_eq!(get_wait(evaluate(Some((PaymentCheckResult::Paid, at(60))))).0, State::Failing);
    assert_eq!(evaluate(Some((PaymentCheckResult::Release, at(60)))), Decision::Release(at(50)));
}

fn generate_seconds() -> impl Strategy<Value = Option<i64>> {
    proptest::option::of(0..200i64)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 5000,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn never_early_never_paid_never_forgotten(
        (unpaid, hold, is_paused) in any::<(bool, bool, bool)>(),
        (created, deadline, due, not_before) in (generate_seconds(), generate_seconds(), generate_seconds(), generate_seconds()),
        state in proptest::sample::select(vec![
            State::Waiting, State::Unannounced, State::Deferred, State::Contended, State::CheckingPayment,
            State::Missing, State::Failing, State::Parked, State::Orphaned, State::Dropped,
        ]),
        (next_run_at, grace, window) in (0..200i64, 0..20u64, proptest::option::of(0..50u64)),
    ) {
        let policy = ExpiryPolicy { grace: Duration::from_secs(grace), ..POLICY };
        let facts = due.map(|due| make_timer(due, window.map(Duration::from_secs)).facts).unwrap_or_default();
        let facts = DeadlineFacts { not_before: not_before.map(at), ..facts };
        let schedule = Schedule::new(state, at(next_run_at), None, None);
        let timer = Timer { facts, schedule, ..make_timer(0, None) };
        let pause = is_paused.then_some(Pause { since: at(0), until: None, grace: Duration::ZERO });
        let (order, now) = (Order { unpaid, hold, created: created.map(at), deadline: deadline.map(at) }, at(100));
        match policy.evaluate_order(RowState::Order(order), &timer, None, Clock { pause, ..make_clock(100) }) {
            Decision::Release(_) => {
                prop_assert!(unpaid && !hold && !is_paused);
                prop_assert!(at(deadline.or(due).unwrap()) + policy.grace <= now);
                prop_assert!(facts.not_before.is_none_or(|not_before| not_before <= now));
            }
            Decision::Settled(_) => prop_assert!(!unpaid),
            Decision::Wait(next) | Decision::Park(next) => {
                prop_assert_eq!((unpaid, next.facts), (true, facts));
                prop_assert!(next.schedule.next_run_at > now || is_paused, "it would be evaluated in a loop");
            }
        }
    }
}
