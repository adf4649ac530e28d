//! Tracks which deliveries of one channel may be acknowledged. Nothing here does I/O.

use std::collections::BTreeMap;

/// The state of one part of a delivery: of an order, or of all its unreadable bodies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PartState {
    Pending,
    /// Another transaction holds its order's timer, so it is being retried.
    Blocked,
}

/// The parts of a delivery that are not stored yet.
#[derive(Debug, Default)]
struct PartCounts {
    pending: usize,
    blocked: usize,
}

/// The unacknowledged deliveries, by tag.
#[derive(Debug, Default)]
pub struct AckTracker {
    deliveries: BTreeMap<u64, PartCounts>,
    part_count: usize,
}

impl PartCounts {
    fn get_mut(&mut self, state: PartState) -> &mut usize {
        match state {
            PartState::Pending => &mut self.pending,
            PartState::Blocked => &mut self.blocked,
        }
    }

    fn is_stored(&self) -> bool {
        self.pending + self.blocked == 0
    }
}

impl AckTracker {
    pub fn add_part(&mut self, tag: u64, state: PartState) {
        *self.deliveries.entry(tag).or_default().get_mut(state) += 1;
        self.part_count += 1;
    }

    /// A delivery is stored when its last part is removed.
    pub fn remove_part(&mut self, tag: u64, state: PartState) {
        *self.deliveries.get_mut(&tag).expect("the part was added").get_mut(state) -= 1;
        self.part_count -= 1;
    }

    /// The number of deliveries.
    pub fn len(&self) -> usize {
        self.deliveries.len()
    }

    pub fn get_part_count(&self) -> usize {
        self.part_count
    }

    pub fn has_pending_through(&self, tag: u64) -> bool {
        self.deliveries.range(..=tag).any(|(_, parts)| parts.pending > 0)
    }

    /// Returns each tag to acknowledge, and whether with `multiple`. That is one for the stored prefix and,
    /// behind a blocked delivery, one for each stored delivery, so that it does not exhaust the prefetch window.
    pub fn take_acks(&mut self) -> Vec<(u64, bool)> {
        let mut prefix_end = None;
        while let Some(entry) = self.deliveries.first_entry().filter(|entry| entry.get().is_stored()) {
            prefix_end = Some(entry.remove_entry().0);
        }
        let mut acks = Vec::from_iter(prefix_end.map(|tag| (tag, true)));
        if self.deliveries.first_key_value().is_some_and(|(_, parts)| parts.blocked > 0) {
            acks.extend(self.deliveries.extract_if(.., |_, parts| parts.is_stored()).map(|(tag, _)| (tag, false)));
        }
        acks
    }
}

#[cfg(test)]
mod tests {
    use super::PartState::*;
    use super::*;

    #[test]
    fn only_deliveries_whose_parts_are_all_stored_are_acknowledged() {
        const STORED: &[PartState] = &[];
        for (deliveries, expected) in [
            (&[STORED, STORED, &[Pending], STORED][..], &[(2, true)][..]),
            (&[&[Pending], STORED], &[]),
            (&[STORED, &[Blocked], STORED, &[Blocked, Pending], STORED], &[(1, true), (3, false), (5, false)]),
        ] {
            let mut tracker = AckTracker::default();
            for (unstored_parts, tag) in deliveries.iter().zip(1..) {
                tracker.add_part(tag, Pending);
                unstored_parts.iter().for_each(|state| tracker.add_part(tag, *state));
                tracker.remove_part(tag, Pending);
            }
            assert_eq!(tracker.take_acks(), expected, "{deliveries:?}");
            assert_eq!(tracker.take_acks(), []);
            assert!(tracker.has_pending_through(4));
        }
    }
}
