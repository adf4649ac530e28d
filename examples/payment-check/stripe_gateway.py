"""Stripe. The reference is the id of a Checkout Session or a PaymentIntent. Not run against the real gateway."""

from dataclasses import dataclass

from stripe import StripeClient

from decision import PaymentState

SESSION_PREFIX = "cs_"
INTENT_STATES = {
    "succeeded": PaymentState.PAID,
    "requires_capture": PaymentState.PAID,
    "processing": PaymentState.PROCESSING,
    "requires_payment_method": PaymentState.OPEN,
    "requires_confirmation": PaymentState.OPEN,
    "requires_action": PaymentState.OPEN,
    "canceled": PaymentState.CLOSED,
}


@dataclass
class StripeGateway:
    client: StripeClient

    def query_state(self, reference: str) -> PaymentState:
        if not reference.startswith(SESSION_PREFIX):
            return INTENT_STATES[self.client.v1.payment_intents.retrieve(reference).status]
        session = self.client.v1.checkout.sessions.retrieve(reference)
        match session.status, session.payment_status:
            case "open", _:
                return PaymentState.OPEN
            case "expired", "unpaid" | "no_payment_required":
                # The recovery URL creates another session, which may be paid even if the URL has since expired.
                recovery = session.after_expiration.recovery if session.after_expiration else None
                if recovery and recovery.enabled:
                    raise ValueError(f"{reference} has after_expiration.recovery.enabled, so a copy of it may be paid")
                return PaymentState.CLOSED
            case "complete", "paid" | "no_payment_required":
                return PaymentState.PAID
            case "complete", "unpaid" if isinstance(session.payment_intent, str):
                # A delayed method, such as a bank debit. If it has failed, a complete session accepts no other.
                status = self.client.v1.payment_intents.retrieve(session.payment_intent).status
                if status == "requires_payment_method":
                    return PaymentState.CLOSED
                return PaymentState.PROCESSING if INTENT_STATES[status] is PaymentState.OPEN else INTENT_STATES[status]
        raise ValueError(f"{reference} has status {session.status!r} and payment_status {session.payment_status!r}")

    def close_payment(self, reference: str) -> None:
        if reference.startswith(SESSION_PREFIX):
            self.client.v1.checkout.sessions.expire(reference)
        else:
            self.client.v1.payment_intents.cancel(reference)
