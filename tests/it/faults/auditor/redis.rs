//! Checks that Redis reflects each release exactly once, and nothing else.

use std::collections::HashSet;

use super::{Audit, find_release};
use crate::faults::history::{History, SKU_COUNT, format_buyer, format_sku};
use crate::faults::redis::RedisSnapshot;
use crate::faults::snapshot::DatabaseSnapshot;

impl Audit {
    pub(super) fn check_redis(&mut self, history: &History, snapshot: &DatabaseSnapshot, redis: &RedisSnapshot) {
        let (mut expected_counters, mut released_buyers) = (vec![0; SKU_COUNT], HashSet::new());
        for (index, (order, row)) in history.orders.iter().zip(&snapshot.orders).enumerate() {
            let predecessor =
                order.predecessor.as_deref().zip(row.reopening.as_ref().map(|reopening| &reopening.predecessor));
            let generations = predecessor.into_iter().chain([(order, row)]).enumerate();
            let releases: Vec<_> = generations.filter(|(_, (_, row))| find_release(row).is_some()).collect();
            if releases.len() == 2 {
                self.count_outcome("released twice");
            }
            for (generation, (order, _)) in releases {
                released_buyers.insert(format_buyer(index, generation));
                order.lines.iter().for_each(|(sku_index, quantity)| expected_counters[*sku_index] += quantity);
            }
        }
        for (sku_index, (actual, expected)) in redis.counters.iter().zip(expected_counters).enumerate() {
            self.check("a Redis counter equals the released quantity", *actual == Some(expected), || {
                format!("{} is {actual:?}, expected {expected}", format_sku(sku_index))
            });
        }
        for buyer in
            (0..history.orders.len()).flat_map(|index| [0, 1].map(|generation| format_buyer(index, generation)))
        {
            let is_member = redis.buyers.contains(&buyer);
            if released_buyers.contains(&buyer) {
                self.check("a release removes its buyer from the Redis set", !is_member, || buyer);
            } else {
                self.check("only a release removes a buyer from the Redis set", is_member, || buyer);
            }
        }
    }
}
