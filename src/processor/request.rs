//! The processor's request and result types.

use std::time::Instant;

use crate::domain::OrderId;
use crate::domain::policy::Decision;
use crate::domain::signal::{DeadlineHint, DeadlineSignal};
use crate::domain::trigger::Trigger;
use crate::mapping::orders::OrderLookup;
use crate::storage::clock::ClockReading;

#[derive(Debug, Clone)]
pub struct EvaluationRequest {
    pub id: OrderId,
    pub trigger: Trigger,
    pub signal: Option<MessageSignal>,
    /// The W3C trace context of the message.
    pub trace: Option<String>,
}

/// A [`DeadlineSignal`] by the worker's monotonic clock.
#[derive(Debug, Clone, Copy)]
pub struct MessageSignal {
    pub hint: DeadlineHint,
    pub enqueued_after: Option<Instant>,
    pub received_at: Instant,
}

#[derive(Debug)]
pub struct EvaluationResult {
    pub id: OrderId,
    pub lookup: OrderLookup,
    pub decision: Decision,
    /// False if another transaction held or changed the timer. The request's message must then be kept, and retried.
    pub is_stored: bool,
}

impl EvaluationRequest {
    pub fn new(id: OrderId, trigger: Trigger) -> Self {
        Self { id, trigger, signal: None, trace: None }
    }
}

impl MessageSignal {
    pub fn to_database_time(self, reading: ClockReading) -> DeadlineSignal {
        DeadlineSignal {
            hint: self.hint,
            enqueued_after: self.enqueued_after.map(|instant| reading.to_database_time(instant)),
            received_at: reading.to_database_time(self.received_at),
        }
    }
}
