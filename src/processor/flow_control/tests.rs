use super::Observation::*;
use super::*;

const PLAIN: MappingProfile = MappingProfile { is_batchable: true, has_order_statements: false, has_counters: true };
const UNBATCHABLE: MappingProfile = MappingProfile { is_batchable: false, ..PLAIN };
const FULL: Observation = BatchStarted { order_count: 125 };
const ALL_DUE: Observation = BatchFinished { order_count: 100, released_count: 100 };

fn to_duration(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Records each observation at its time in milliseconds, and returns the instant of `now`.
fn replay(profile: MappingProfile, observations: &[(u64, Observation)], now: u64) -> (FlowController, Instant) {
    let start = Instant::now();
    let mut controller = FlowController::new(profile, start);
    for (time, observation) in observations {
        controller.record_observation(*observation, start + to_duration(*time));
    }
    (controller, start + to_duration(now))
}

#[test]
fn only_a_backlog_without_lock_contention_is_unthrottled() {
    for (profile, observations, now, (size, concurrency)) in [
        (PLAIN, &[][..], 0, (125, 1)),
        (PLAIN, &[(0, FULL), (50, FULL)], 99, (125, 1)),
        (PLAIN, &[(0, FULL), (50, FULL)], 100, (500, 3)),
        (PLAIN, &[(0, BatchStarted { order_count: 124 })], 100, (125, 1)),
        (PLAIN, &[(0, FULL), (1000, StockContended), (2000, FULL)], 3999, (125, 1)),
        (PLAIN, &[(0, FULL), (1000, StockContended), (2000, FULL)], 4000, (500, 3)),
        (PLAIN, &[(0, FULL), (50, FULL)], 3050, (125, 1)),
        (PLAIN, &[(0, FULL), (5000, FULL)], 5099, (125, 1)),
        (MappingProfile { has_order_statements: true, ..PLAIN }, &[(0, FULL)], 100, (100, 3)),
        (UNBATCHABLE, &[(0, FULL)], 100, (100, 1)),
    ] {
        let (controller, instant) = replay(profile, observations, now);
        assert_eq!(controller.plan_batches(instant), BatchLimits { size, concurrency }, "{observations:?} at {now}");
    }
}

#[test]
fn throttled_batches_grow_with_a_consistently_long_round_trip() {
    for (round_trips, size) in [([1, 1, 1], 125), ([1, 90, 90], 125), ([4, 5, 4], 250), ([90, 90, 90], 500)] {
        let (controller, now) = replay(PLAIN, &round_trips.map(|time| (0, RoundTrip(to_duration(time)))), 0);
        assert_eq!(controller.plan_batches(now), BatchLimits { size, concurrency: 1 });
    }
}

#[test]
fn a_timeout_halves_the_transaction_size_and_fast_commits_raise_it() {
    let (mut controller, now) = replay(PLAIN, &[], 0);
    let time_out = |order_count| StatementTimedOut { order_count, elapsed: to_duration(1000) };
    let commit = |order_count, elapsed| Committed { order_count, elapsed: to_duration(elapsed) };
    for (observation, expected) in [
        (time_out(1), usize::MAX),
        (time_out(125), 62),
        (commit(62, 620), 62),
        (commit(10, 100), 62),
        (commit(62, 300), 124),
        (commit(124, 5), 248),
    ] {
        controller.record_observation(observation, now);
        assert_eq!(controller.get_transaction_size(), expected, "{observation:?}");
    }
    assert_eq!(replay(UNBATCHABLE, &[], 0).0.get_transaction_size(), 1);
}

#[test]
fn stock_is_locked_last_unless_that_has_just_failed_or_the_mapping_forbids_it() {
    let [optimistic, conditional] =
        [false, true].map(|use_conditional_update| LockStrategy::Optimistic { use_conditional_update });
    for (profile, observations, order_count, now, expected) in [
        (PLAIN, &[][..], 500, 0, optimistic),
        (PLAIN, &[(0, FULL)], 50, 100, conditional),
        (PLAIN, &[(0, FULL)], 49, 100, optimistic),
        (PLAIN, &[(0, FULL), (0, StockContended)], 50, 100, optimistic),
        (PLAIN, &[(0, StockConflict)], 1, 249, LockStrategy::Pessimistic),
        (PLAIN, &[(0, StockConflict)], 1, 250, optimistic),
        (UNBATCHABLE, &[], 1, 0, LockStrategy::Pessimistic),
        (MappingProfile { has_counters: false, ..UNBATCHABLE }, &[], 1, 0, optimistic),
    ] {
        let (controller, instant) = replay(profile, observations, now);
        assert_eq!(controller.plan_transaction(order_count, instant).strategy, expected, "{observations:?} at {now}");
    }
}

#[test]
fn other_workers_are_bypassed_for_a_second_after_their_stock_lock_times_out() {
    for (now, expected) in [(999, None), (1000, Some(to_duration(250)))] {
        let (controller, instant) = replay(PLAIN, &[(0, StockLockTimedOut)], now);
        assert_eq!(controller.plan_transaction(1, instant).stock_lock_timeout, expected);
    }
}

#[test]
fn the_prefilter_is_skipped_only_while_large_batches_are_mostly_due() {
    let mostly_paid = BatchFinished { order_count: 100, released_count: 74 };
    for (profile, observations, order_count, now, expected) in [
        (PLAIN, &[(0, ALL_DUE)][..], 50, 999, true),
        (PLAIN, &[(0, ALL_DUE)], 49, 0, false),
        (PLAIN, &[(0, ALL_DUE)], 50, 1000, false),
        (PLAIN, &[(0, ALL_DUE), (1, mostly_paid)], 50, 1, false),
        (PLAIN, &[(0, ALL_DUE), (1, BatchFinished { order_count: 1, released_count: 0 })], 50, 1, true),
        (UNBATCHABLE, &[(0, ALL_DUE)], 50, 0, false),
    ] {
        let (controller, instant) = replay(profile, observations, now);
        assert_eq!(controller.should_skip_prefilter(order_count, instant), expected, "{observations:?} at {now}");
    }
}

#[test]
fn events_wait_for_any_backlog_and_dead_letters_for_one_of_timers() {
    let unknown_ids = BatchFinished { order_count: 500, released_count: 0 };
    for (profile, observation, work, now, expected) in [
        (PLAIN, ALL_DUE, DeferrableWork::Events, 249, true),
        (PLAIN, ALL_DUE, DeferrableWork::Events, 250, false),
        (PLAIN, unknown_ids, DeferrableWork::Events, 0, false),
        (MappingProfile { has_counters: false, ..PLAIN }, ALL_DUE, DeferrableWork::Events, 0, false),
        (PLAIN, ALL_DUE, DeferrableWork::DeadLetters, 0, false),
        (PLAIN, TimerBacklog, DeferrableWork::DeadLetters, 149, true),
    ] {
        let (controller, instant) = replay(profile, &[(0, observation)], now);
        assert_eq!(controller.get_deferral(work, instant).is_some(), expected, "{observation:?} {work:?} at {now}");
    }
}
