//! A seeded, deterministic simulation of the deadline logic, in steps of one second.
//!
//! A random shop publishes to a model of RabbitMQ, and a worker that is made of `domain` alone consumes from it.
//! The shop's model of each order's window decides whether a release is early or missing.
//! `SIMULATION_SEED=7 cargo test --lib simulation` repeats one seed.

mod broker;
mod shop;
mod worker;

use broker::Broker;
use shop::Shop;
use worker::{Defect, Worker};

const SEED_COUNT: u64 = 400;
const ACTIVE_SECONDS: i64 = 1200;
/// After this long without faults, every window, grace and retry is over.
const DRAIN_SECONDS: i64 = 900;

/// Returns the number of releases, or the first violation with the history of its order.
fn simulate(seed: u64, defect: Option<Defect>) -> Result<usize, String> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (mut shop, mut broker, mut worker) = (Shop::new(rng.bool()), Broker::default(), Worker::new(defect));
    let (mut restart_at, mut release_count) = (0, 0);
    for now in 0..ACTIVE_SECONDS + DRAIN_SECONDS {
        broker.expire_messages(now);
        if now < ACTIVE_SECONDS {
            shop.perform_random_action(&mut rng, &mut broker, &mut worker, now);
            if now >= restart_at && rng.u32(..120) == 0 {
                restart_at = now + rng.i64(5..150);
                worker.stop();
            }
        } else {
            shop.resume(&mut worker, 0, now);
            worker.replay_ambiguous_orders(now);
        }
        if now >= restart_at {
            shop.record_heartbeat(now);
            for id in worker.run_step(&mut rng, &mut broker, &mut shop, now) {
                shop.check_release(id, now)?;
                release_count += 1;
            }
        }
    }
    shop.check_nothing_is_forgotten().map(|()| release_count)
}

#[test]
fn no_order_is_released_early_or_forgotten() {
    let seeds = std::env::var("SIMULATION_SEED").map_or(0..SEED_COUNT, |seed| {
        let seed: u64 = seed.parse().expect("SIMULATION_SEED is a number");
        seed..seed + 1
    });
    let seed_count = seeds.clone().count();
    let run = |seed| simulate(seed, None).unwrap_or_else(|violation| panic!("SIMULATION_SEED={seed}: {violation}"));
    let release_count: usize = seeds.map(run).sum();
    assert!(release_count >= seed_count, "only {release_count} releases in {seed_count} runs");
}

#[test]
fn the_simulation_finds_each_known_defect() {
    for defect in
        [Defect::FirstMessageWins, Defect::DeadLetterOverrides, Defect::GraceByReceipt, Defect::MissingIsState]
    {
        assert!((0..SEED_COUNT).any(|seed| simulate(seed, Some(defect)).is_err()), "{defect:?} was not found");
    }
}
