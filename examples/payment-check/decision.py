"""Maps the state of an order's payments to a decision. Any exception leaves the order unreleased."""

import time
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, Protocol

WAIT_SECONDS = 60
# Allows for clock skew between this host and a gateway.
EXPIRY_MARGIN_SECONDS = 60
# Unix seconds from 2001 to 2286. A value outside is a placeholder, a duration or in another unit.
MIN_TIMESTAMP, MAX_TIMESTAMP = 1e9, 1e10
# Every field that can hold a reference, whether or not its gateway is configured.
REFERENCE_FIELDS = ("stripe_id", "alipay_out_trade_no", "wechat_out_trade_no")


class PaymentState(Enum):
    PAID = auto()
    PROCESSING = auto()
    OPEN = auto()
    CLOSED = auto()
    NOT_FOUND = auto()


class Gateway(Protocol):
    def query_state(self, reference: str) -> PaymentState:
        """Raises an exception for an error or an unknown status."""

    def close_payment(self, reference: str) -> None:
        """Asks the gateway to accept no further payment for `reference`."""


def decide_order(gateways: Mapping[str, Gateway], order: Mapping[str, Any]) -> dict[str, object]:
    """`gateways` is keyed by the field of `order` that holds the payment's reference, or null if none was started."""
    for field in REFERENCE_FIELDS:
        if field not in gateways and order.get(field) is not None:
            raise ValueError(f"{field} is {order[field]!r}, but its gateway is not configured")
    references = [(gateway, order[field]) for field, gateway in gateways.items()]
    states = {close_if_open(gateway, str(reference)) for gateway, reference in references if reference is not None}
    if PaymentState.PAID in states:
        return {"decision": "paid"}
    # A payment link that the buyer has not opened cannot be closed, and stays payable until it expires.
    if PaymentState.NOT_FOUND in states and time.time() > read_payable_until(order) + EXPIRY_MARGIN_SECONDS:
        states.remove(PaymentState.NOT_FOUND)
    if states <= {PaymentState.CLOSED}:
        return {"decision": "release"}
    return {"decision": "wait", "seconds": WAIT_SECONDS}


def read_payable_until(order: Mapping[str, Any]) -> float:
    value = order.get("payable_until")
    if value is None or not MIN_TIMESTAMP <= float(value) < MAX_TIMESTAMP:
        raise ValueError(f"payable_until is {value!r}, expected a time in Unix seconds")
    return float(value)


def close_if_open(gateway: Gateway, reference: str) -> PaymentState:
    state = gateway.query_state(reference)
    if state is not PaymentState.OPEN:
        return state
    gateway.close_payment(reference)
    # The buyer can pay between the two calls, so only a second query proves that the payment is closed.
    return gateway.query_state(reference)
