"""Alipay. The reference is the trade's `out_trade_no`. Not run against the real gateway."""

import json
from dataclasses import dataclass

from alipay.aop.api.DefaultAlipayClient import DefaultAlipayClient
from alipay.aop.api.domain.AlipayTradeCloseModel import AlipayTradeCloseModel
from alipay.aop.api.domain.AlipayTradeQueryModel import AlipayTradeQueryModel
from alipay.aop.api.request.AlipayTradeCloseRequest import AlipayTradeCloseRequest
from alipay.aop.api.request.AlipayTradeQueryRequest import AlipayTradeQueryRequest

from decision import PaymentState

SUCCESS_CODE = "10000"
TRADE_STATES = {
    "TRADE_SUCCESS": PaymentState.PAID,
    "TRADE_FINISHED": PaymentState.PAID,
    "WAIT_BUYER_PAY": PaymentState.OPEN,
    # Also after a full refund.
    "TRADE_CLOSED": PaymentState.CLOSED,
}


@dataclass
class AlipayGateway:
    # It signs each request, and verifies each response.
    client: DefaultAlipayClient

    def query_state(self, reference: str) -> PaymentState:
        model = AlipayTradeQueryModel()
        model.out_trade_no = reference
        response = json.loads(self.client.execute(AlipayTradeQueryRequest(biz_model=model)))
        if response.get("sub_code") == "ACQ.TRADE_NOT_EXIST":
            return PaymentState.NOT_FOUND
        require_success(response)
        return TRADE_STATES[response["trade_status"]]

    def close_payment(self, reference: str) -> None:
        model = AlipayTradeCloseModel()
        model.out_trade_no = reference
        require_success(json.loads(self.client.execute(AlipayTradeCloseRequest(biz_model=model))))


def require_success(response: dict[str, str]) -> None:
    if response["code"] != SUCCESS_CODE:
        raise RuntimeError(f"Alipay returned code {response['code']} and sub_code {response.get('sub_code')}")
