//! The fast path through a backlog: the release transaction runs first, and the prefilter processes the remaining orders.

use std::time::Duration;

use super::transaction::Outcome;
use super::{EvaluatedOrder, OrderProcessor, OrderRequests};
use crate::{Fault, Result};

impl OrderProcessor {
    /// Runs one release transaction, which evaluates each order under its row lock.
    /// Returns the orders that it released, and those that are left for the prefilter.
    pub(super) async fn release_without_prefilter<'a>(
        &self,
        orders: Vec<OrderRequests<'a>>,
    ) -> Result<(Vec<EvaluatedOrder<'a>>, Vec<OrderRequests<'a>>)> {
        let keys = orders.iter().map(|requests| self.store.mapping.derive_primary_key(&requests[0].id));
        let Some(keys) = keys.collect::<Option<Vec<_>>>() else { return Ok((Vec::new(), orders)) };
        let keyed: Vec<_> = orders.iter().copied().zip(&keys).collect();
        let outcomes = match self.run_transaction(&keyed, &[], Duration::ZERO).await {
            Ok(outcomes) => outcomes,
            Err(error) if matches!(error.fault(), Fault::Outage | Fault::Setup) => return Err(error),
            Err(_) => return Ok((Vec::new(), orders)),
        };
        let (mut released, mut remaining) = (Vec::with_capacity(orders.len()), Vec::new());
        for (requests, outcome) in orders.into_iter().zip(outcomes) {
            match outcome {
                Outcome::Evaluated(order) if order.is_due() => released.push(order),
                _ => remaining.push(requests),
            }
        }
        Ok((released, remaining))
    }
}
