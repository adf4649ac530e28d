//! Computes the quantity to restore, which never exceeds what is reserved.

use rust_decimal::Decimal;

/// The numeric type of a counter, in descending order of precision.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Precision {
    Exact,
    Double,
    Single,
}

impl Precision {
    /// The deficit that rounding can explain when `quantity` is taken from a counter.
    ///
    /// The absolute term covers errors from when the counter was larger. The result is at most 1% of `quantity`.
    fn get_tolerance(self, quantity: Decimal) -> Decimal {
        let (relative, absolute) = match self {
            Self::Exact => return Decimal::ZERO,
            Self::Double => (Decimal::new(1, 14), Decimal::new(1, 6)),
            Self::Single => (Decimal::new(5, 7), Decimal::new(1, 3)),
        };
        (quantity * relative).max(absolute).min(quantity / Decimal::ONE_HUNDRED)
    }
}

/// A stock row under the transaction's lock.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Counter {
    /// The value of the `lower` column, if the mapping has one.
    reserved: Option<Decimal>,
    precision: Precision,
    /// The sum of what this batch restores, so that the row is written once.
    pub restored: Decimal,
}

impl Counter {
    pub fn new(reserved: Option<Decimal>, precision: Precision) -> Self {
        Self { reserved, precision, restored: Decimal::ZERO }
    }

    /// Restores `quantity`, or what remains reserved if that is less by more than rounding. Returns the amount.
    pub fn restore_quantity(&mut self, quantity: Decimal) -> Decimal {
        let remaining = self.reserved.map_or(quantity, |reserved| reserved - self.restored).max(Decimal::ZERO);
        let is_covered = remaining >= quantity || quantity - remaining <= self.precision.get_tolerance(quantity);
        let amount = if is_covered { quantity } else { remaining };
        self.restored += amount;
        amount
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_restored_quantity_is_capped_at_the_reserved_quantity() {
        for (reserved, expected) in [(Some(5), 2), (Some(1), 1), (Some(0), 0), (Some(-3), 0), (None, 2)] {
            let amount = Counter::new(reserved.map(Decimal::from), Precision::Exact).restore_quantity(2.into());
            assert_eq!(amount, expected.into(), "{reserved:?}");
        }
    }

    #[test]
    fn only_a_deficit_within_rounding_is_ignored() {
        for (precision, reserved, quantity, expected) in [
            (Precision::Single, "0.09997559", "0.1", "0.1"),
            (Precision::Single, "1234566", "1234567", "1234566"),
            (Precision::Single, "0", "0.0001", "0"),
            (Precision::Double, "0.29999999999995", "0.3", "0.3"),
            (Precision::Double, "0.2999", "0.3", "0.2999"),
            (Precision::Exact, "0.29999999999995", "0.3", "0.29999999999995"),
        ] {
            let amount = Counter::new(reserved.parse().ok(), precision).restore_quantity(quantity.parse().unwrap());
            assert_eq!(amount.to_string(), expected);
        }
    }

    proptest! {
        #[test]
        fn a_batch_restores_the_minimum_of_its_total_and_the_reserved_quantity(
            reserved in -5..60i64,
            orders in proptest::collection::vec(1..9i64, 0..12),
        ) {
            let mut counter = Counter::new(Some(reserved.into()), Precision::Exact);
            let sum: Decimal = orders.iter().map(|quantity| counter.restore_quantity((*quantity).into())).sum();
            prop_assert_eq!(sum, counter.restored);
            prop_assert_eq!(sum, orders.iter().sum::<i64>().min(reserved).max(0).into());
        }
    }
}
