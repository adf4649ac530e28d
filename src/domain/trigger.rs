//! What caused an order to be evaluated.

/// The names are the `trigger` label of a metric, and are stored in the log.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, strum::IntoStaticStr)]
pub enum Trigger {
    #[strum(serialize = "dead_letter")]
    DeadLetter,
    #[strum(serialize = "direct")]
    Direct,
    /// An order-created message was routed to the release queue.
    #[strum(serialize = "misrouted")]
    Misrouted,
    #[strum(serialize = "timer")]
    Timer,
    #[strum(serialize = "sweep")]
    Sweep,
    #[strum(serialize = "payment_check")]
    PaymentCheck,
}

impl Trigger {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}
