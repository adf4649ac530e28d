"""Sends signed requests to the server on loopback. Each gateway's transport is replaced by scripted responses."""

import base64
import hmac
import io
import json
import re
import tempfile
import threading
import time
import unittest
from collections.abc import Mapping, Sequence
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import parse_qs

import requests
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.asymmetric.padding import PKCS1v15
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from server import create_server, load_gateways

SECRET = b"0123456789abcdef0123456789abcdef"
MERCHANT_KEY, GATEWAY_KEY = (rsa.generate_private_key(65537, 2048) for _ in range(2))
# The expected request, and the status and body of its response.
Exchange = tuple[str, int, Mapping[str, object] | None]


class PaymentCheckTest(unittest.TestCase):
    def setUp(self) -> None:
        self.exchanges: list[Exchange] = []
        self.request_lines: list[str] = []
        self.signing_key = GATEWAY_KEY
        self.enterContext(patch("requests.adapters.HTTPAdapter.send", self.respond_to_https_request))
        self.enterContext(patch("alipay.aop.api.DefaultAlipayClient.do_post", self.respond_to_alipay_request))
        self.enterContext(patch("sys.stderr", io.StringIO()))
        directory = Path(self.enterContext(tempfile.TemporaryDirectory()))
        private_path, public_path = directory / "private.pem", directory / "public.pem"
        private_path.write_bytes(
            MERCHANT_KEY.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption())
        )
        public_path.write_bytes(GATEWAY_KEY.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo))
        settings = {"STRIPE_API_KEY": "sk_test", "ALIPAY_APP_ID": "1", "WECHAT_MERCHANT_ID": "7"}
        settings |= {"WECHAT_CERTIFICATE_SERIAL": "AB", "WECHAT_PUBLIC_KEY_ID": "PUB_KEY_ID_1"}
        for name in ("ALIPAY", "WECHAT"):
            settings |= {f"{name}_PRIVATE_KEY_FILE": str(private_path), f"{name}_PUBLIC_KEY_FILE": str(public_path)}
        secret = f"whsec_{base64.b64encode(SECRET).decode()}"
        self.gateways = load_gateways(settings)
        self.server = self.enterContext(create_server(0, secret, self.gateways))
        threading.Thread(target=self.server.serve_forever, args=[0.01]).start()
        self.addCleanup(self.server.shutdown)

    def take_response(self, request_line: str) -> tuple[int, str]:
        self.request_lines.append(request_line)
        _, status, body = self.exchanges[len(self.request_lines) - 1]
        return status, "" if body is None else json.dumps(body)

    def sign_message(self, message: str) -> str:
        return base64.b64encode(self.signing_key.sign(message.encode(), PKCS1v15(), SHA256())).decode()

    def respond_to_https_request(self, request: requests.PreparedRequest, **_: object) -> requests.Response:
        if fields := dict(re.findall(r'(\w+)="([^"]*)"', str(request.headers["Authorization"]))):
            lines = [request.method, request.path_url, fields["timestamp"], fields["nonce_str"], request.body or ""]
            message = "".join(f"{line!s}\n" for line in lines).encode()
            MERCHANT_KEY.public_key().verify(base64.b64decode(fields["signature"]), message, PKCS1v15(), SHA256())
        response, timestamp = requests.Response(), int(time.time())
        response.status_code, body = self.take_response(f"{request.method} {request.path_url}")
        response.raw = io.BytesIO(body.encode())
        response.headers["Wechatpay-Timestamp"], response.headers["Wechatpay-Nonce"] = str(timestamp), "nonce"
        response.headers["Wechatpay-Signature"] = self.sign_message(f"{timestamp}\nnonce\n{body}\n")
        return response

    def respond_to_alipay_request(
        self, _url: str, query: str, _headers: object, form: dict[str, str], *_: object
    ) -> bytes:
        method = parse_qs(query)["method"][0]
        body = self.take_response(f"{method} {json.loads(form['biz_content'])['out_trade_no']}")[1]
        return f'{{"{method.replace(".", "_")}_response":{body},"sign":"{self.sign_message(body)}"}}'.encode()

    def assert_outcome(
        self, fields: dict[str, Any], exchanges: list[Exchange], expected: str | int, key: bytes = SECRET
    ) -> None:
        """`expected` is a decision, or the status of a failure."""
        self.exchanges, self.request_lines = exchanges, []
        order = {"order_id": "A1", "stripe_id": None, "alipay_out_trade_no": None, "wechat_out_trade_no": None} | fields
        body, timestamp = (
            json.dumps({name: value for name, value in order.items() if value is not ...}),
            str(int(time.time())),
        )
        signature = base64.b64encode(hmac.digest(key, f"msg_1.{timestamp}.{body}".encode(), "sha256")).decode()
        connection = HTTPConnection("127.0.0.1", self.server.server_port)
        self.addCleanup(connection.close)
        headers = {"webhook-id": "msg_1", "webhook-timestamp": timestamp, "webhook-signature": f"v1,{signature}"}
        connection.request("POST", "/", body, headers)
        response = connection.getresponse()
        outcome = json.load(response)["decision"] if response.status == 200 else response.status
        self.assertEqual((outcome, self.request_lines), (expected, [line for line, _, _ in exchanges]), exchanges)

    def assert_only_closed_payment_is_released(
        self,
        fields: dict[str, Any],
        query: str,
        bodies: Sequence[Mapping[str, object]],
        close: Exchange,
        error: tuple[int, dict[str, str]],
    ) -> None:
        """`bodies` are the responses to `query` for an open, a closed, a paid and an unknown payment."""
        opened, closed, paid, unknown = ((query, 200, body) for body in bodies)
        self.assert_outcome(fields, [opened, close, closed], "release")
        self.assert_outcome(fields, [closed], "release")
        self.assert_outcome(fields, [paid], "paid")
        self.assert_outcome(fields, [opened, close, paid], "paid")
        self.assert_outcome(fields, [opened, close, opened], "wait")
        self.assert_outcome(fields, [opened, (close[0], *error)], 503)
        self.assert_outcome(fields, [(query, *error)], 503)
        self.assert_outcome(fields, [unknown], 503)

    def test_stripe_checkout_session(self) -> None:
        fields, query = {"stripe_id": "cs_1"}, "GET /v1/checkout/sessions/cs_1"
        states = [("open", "unpaid"), ("expired", "unpaid"), ("complete", "paid"), ("new", "unpaid")]
        bodies = [{"status": status, "payment_status": payment, "after_expiration": None} for status, payment in states]
        close = ("POST /v1/checkout/sessions/cs_1/expire", 200, bodies[1])
        self.assert_only_closed_payment_is_released(fields, query, bodies, close, (404, {}))
        delayed = (query, 200, {"status": "complete", "payment_status": "unpaid", "payment_intent": "pi_1"})
        outcomes = {
            "processing": "wait",
            "requires_action": "wait",
            "requires_capture": "paid",
            "requires_payment_method": "release",
        }
        for status, expected in outcomes.items():
            self.assert_outcome(fields, [delayed, ("GET /v1/payment_intents/pi_1", 200, {"status": status})], expected)

    def test_expired_stripe_session_with_recovery_is_not_released(self) -> None:
        outcomes: list[tuple[object, str | int]] = [
            ({"enabled": True}, 503),
            ({"enabled": True, "expires_at": 1}, 503),
            ({"enabled": False}, "release"),
            (None, "release"),
        ]
        for recovery, expected in outcomes:
            body = {"status": "expired", "payment_status": "unpaid", "after_expiration": {"recovery": recovery}}
            self.assert_outcome({"stripe_id": "cs_1"}, [("GET /v1/checkout/sessions/cs_1", 200, body)], expected)

    def test_stripe_payment_intent(self) -> None:
        bodies = [{"status": status} for status in ("requires_action", "canceled", "succeeded", "new")]
        query, close = "GET /v1/payment_intents/pi_1", ("POST /v1/payment_intents/pi_1/cancel", 200, bodies[1])
        self.assert_only_closed_payment_is_released({"stripe_id": "pi_1"}, query, bodies, close, (400, {}))

    def test_alipay_trade(self) -> None:
        fields, query = {"alipay_out_trade_no": "A1"}, "alipay.trade.query A1"
        bodies = [
            {"code": "10000", "trade_status": status}
            for status in ("WAIT_BUYER_PAY", "TRADE_CLOSED", "TRADE_SUCCESS", "NEW")
        ]
        close, error = (
            ("alipay.trade.close A1", 200, {"code": "10000"}),
            {"code": "40004", "sub_code": "ACQ.SYSTEM_ERROR"},
        )
        self.assert_only_closed_payment_is_released(fields, query, bodies, close, (200, error))
        not_found = (query, 200, {"code": "40004", "sub_code": "ACQ.TRADE_NOT_EXIST"})
        self.assert_outcome(fields | {"payable_until": time.time()}, [not_found], "wait")
        self.assert_outcome(fields | {"payable_until": time.time() - 61}, [not_found], "release")
        self.assert_outcome(fields, [not_found], 503)
        self.signing_key = MERCHANT_KEY
        self.assert_outcome(fields, [(query, 200, bodies[1])], 503)

    def test_wechat_transaction(self) -> None:
        fields, path = {"wechat_out_trade_no": "A|1"}, "/v3/pay/transactions/out-trade-no/A%7C1"
        query, close = f"GET {path}?mchid=7", (f"POST {path}/close", 204, None)
        bodies = [{"trade_state": state} for state in ("NOTPAY", "CLOSED", "SUCCESS", "NEW")]
        self.assert_only_closed_payment_is_released(fields, query, bodies, close, (500, {"code": "SYSTEM_ERROR"}))
        self.assert_outcome(fields, [(query, 200, {"trade_state": "USERPAYING"})], "wait")
        self.assert_outcome(
            fields | {"payable_until": time.time()}, [(query, 404, {"code": "ORDER_NOT_EXIST"})], "wait"
        )
        self.signing_key = MERCHANT_KEY
        self.assert_outcome(fields, [(query, 200, bodies[1])], 503)

    def test_order_is_paid_if_any_gateway_has_its_payment(self) -> None:
        closed = ("GET /v1/payment_intents/pi_1", 200, {"status": "canceled"})
        paid = ("alipay.trade.query A1", 200, {"code": "10000", "trade_status": "TRADE_FINISHED"})
        self.assert_outcome({"stripe_id": "pi_1", "alipay_out_trade_no": "A1"}, [closed, paid], "paid")

    def test_null_reference_is_released_and_absent_field_is_an_error(self) -> None:
        self.assert_outcome({}, [], "release")
        self.assert_outcome({"stripe_id": ...}, [], 503)

    def test_reference_of_unconfigured_gateway_is_an_error(self) -> None:
        for field in list(self.gateways):
            with patch.dict(self.gateways):
                del self.gateways[field]
                self.assert_outcome({field: "A1"}, [], 503)
                self.assert_outcome({field: ...}, [], "release")

    def test_invalid_payable_until_is_an_error(self) -> None:
        not_found = ("alipay.trade.query A1", 200, {"code": "40004", "sub_code": "ACQ.TRADE_NOT_EXIST"})
        for value in (0, "0", -1, None, ..., True, 1800, "-inf", "nan", "", time.time() * 1000):
            self.assert_outcome({"alipay_out_trade_no": "A1", "payable_until": value}, [not_found], 503)

    def test_request_with_wrong_signature_reaches_no_gateway(self) -> None:
        self.assert_outcome({"stripe_id": "pi_1"}, [], 401, key=b"another key")
