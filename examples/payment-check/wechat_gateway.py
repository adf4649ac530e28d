"""WeChat Pay API v3, for a direct merchant. The reference is `out_trade_no`. Not run against the real gateway.

There is no official Python SDK, so this module signs requests and verifies responses itself.
"""

import base64
import json
import secrets
import time
from dataclasses import dataclass
from urllib.parse import quote

import requests
from cryptography.hazmat.primitives.asymmetric.padding import PKCS1v15
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey, RSAPublicKey
from cryptography.hazmat.primitives.hashes import SHA256

from decision import PaymentState

MAX_RESPONSE_AGE_SECONDS = 300
TRADE_STATES = {
    "SUCCESS": PaymentState.PAID,
    # The refund may be partial or unfinished.
    "REFUND": PaymentState.PAID,
    "USERPAYING": PaymentState.PROCESSING,
    "ACCEPT": PaymentState.PROCESSING,
    "NOTPAY": PaymentState.OPEN,
    "PAYERROR": PaymentState.OPEN,
    "CLOSED": PaymentState.CLOSED,
    "REVOKED": PaymentState.CLOSED,
}


@dataclass
class WechatGateway:
    merchant_id: str
    certificate_serial: str
    private_key: RSAPrivateKey
    public_key_id: str
    public_key: RSAPublicKey
    timeout_seconds: float
    base_url: str = "https://api.mch.weixin.qq.com"

    def query_state(self, reference: str) -> PaymentState:
        response = self.send_request("GET", f"{build_path(reference)}?mchid={self.merchant_id}", "")
        if response.status_code == 404 and response.json()["code"] == "ORDER_NOT_EXIST":
            return PaymentState.NOT_FOUND
        self.verify_response(response)
        return TRADE_STATES[response.json()["trade_state"]]

    def close_payment(self, reference: str) -> None:
        body = json.dumps({"mchid": self.merchant_id})
        self.verify_response(self.send_request("POST", f"{build_path(reference)}/close", body))

    def send_request(self, method: str, path: str, body: str) -> requests.Response:
        timestamp, nonce = int(time.time()), secrets.token_hex(16)
        message = f"{method}\n{path}\n{timestamp}\n{nonce}\n{body}\n".encode()
        signature = base64.b64encode(self.private_key.sign(message, PKCS1v15(), SHA256())).decode()
        headers = {
            "Authorization": f'WECHATPAY2-SHA256-RSA2048 mchid="{self.merchant_id}",nonce_str="{nonce}",'
            f'timestamp="{timestamp}",serial_no="{self.certificate_serial}",signature="{signature}"',
            "Wechatpay-Serial": self.public_key_id,
            "Accept": "application/json",
            "Content-Type": "application/json",
        }
        return requests.request(method, self.base_url + path, data=body, headers=headers, timeout=self.timeout_seconds)

    def verify_response(self, response: requests.Response) -> None:
        response.raise_for_status()
        timestamp, nonce = response.headers["Wechatpay-Timestamp"], response.headers["Wechatpay-Nonce"]
        if abs(time.time() - int(timestamp)) >= MAX_RESPONSE_AGE_SECONDS:
            raise ValueError(f"Wechatpay-Timestamp {timestamp} is over {MAX_RESPONSE_AGE_SECONDS} s from this clock")
        message = f"{timestamp}\n{nonce}\n".encode() + response.content + b"\n"
        self.public_key.verify(base64.b64decode(response.headers["Wechatpay-Signature"]), message, PKCS1v15(), SHA256())


def build_path(reference: str) -> str:
    return f"/v3/pay/transactions/out-trade-no/{quote(reference, safe='')}"
