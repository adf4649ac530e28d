"""Serves `payment_check.url` on loopback. docs/payment-check.md lists the environment variables."""

import json
import logging
import os
import sys
from collections.abc import Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import stripe
from alipay.aop.api.AlipayClientConfig import AlipayClientConfig
from alipay.aop.api.DefaultAlipayClient import DefaultAlipayClient
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey, RSAPublicKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key, load_pem_public_key
from standardwebhooks.webhooks import Webhook, WebhookVerificationError

from alipay_gateway import AlipayGateway
from decision import Gateway, decide_order
from stripe_gateway import StripeGateway
from wechat_gateway import WechatGateway

GATEWAY_TIMEOUT_SECONDS = 3
MAX_REQUEST_BYTES = 1 << 16


def create_server(port: int, secret: str, gateways: Mapping[str, Gateway]) -> ThreadingHTTPServer:
    if not gateways:
        raise ValueError("no gateway is configured: set STRIPE_API_KEY, ALIPAY_APP_ID or WECHAT_MERCHANT_ID")
    webhook = Webhook(secret)

    class RequestHandler(BaseHTTPRequestHandler):
        timeout = 10

        def do_POST(self) -> None:
            try:
                length = int(self.headers.get("Content-Length", 0))
                if not 0 <= length <= MAX_REQUEST_BYTES:
                    return self.send_error(413)
                order = webhook.verify(self.rfile.read(length), dict(self.headers.items()))
                body = json.dumps(decide_order(gateways, order)).encode()
            except WebhookVerificationError:
                return self.send_error(401)
            except Exception:
                # The worker retries, and does not release the order.
                logging.exception("the payment check failed")
                return self.send_error(503)
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    return ThreadingHTTPServer(("127.0.0.1", port), RequestHandler)


def load_gateways(settings: Mapping[str, str]) -> dict[str, Gateway]:
    """Returns each configured gateway, keyed by the request field that holds its reference."""
    gateways: dict[str, Gateway] = {}
    if "STRIPE_API_KEY" in settings:
        http_client = stripe.RequestsClient(timeout=GATEWAY_TIMEOUT_SECONDS)
        client = stripe.StripeClient(settings["STRIPE_API_KEY"], http_client=http_client, max_network_retries=0)
        gateways["stripe_id"] = StripeGateway(client)
    if "ALIPAY_APP_ID" in settings:
        config = AlipayClientConfig()
        config.app_id = settings["ALIPAY_APP_ID"]
        config.app_private_key = Path(settings["ALIPAY_PRIVATE_KEY_FILE"]).read_text().strip()
        config.alipay_public_key = Path(settings["ALIPAY_PUBLIC_KEY_FILE"]).read_text().strip()
        config.timeout = GATEWAY_TIMEOUT_SECONDS
        gateways["alipay_out_trade_no"] = AlipayGateway(DefaultAlipayClient(config))
    if "WECHAT_MERCHANT_ID" in settings:
        private_key = load_pem_private_key(Path(settings["WECHAT_PRIVATE_KEY_FILE"]).read_bytes(), None)
        public_key = load_pem_public_key(Path(settings["WECHAT_PUBLIC_KEY_FILE"]).read_bytes())
        if not isinstance(private_key, RSAPrivateKey) or not isinstance(public_key, RSAPublicKey):
            raise ValueError("WECHAT_PRIVATE_KEY_FILE and WECHAT_PUBLIC_KEY_FILE must hold RSA keys")
        gateways["wechat_out_trade_no"] = WechatGateway(
            merchant_id=settings["WECHAT_MERCHANT_ID"],
            certificate_serial=settings["WECHAT_CERTIFICATE_SERIAL"],
            private_key=private_key,
            public_key_id=settings["WECHAT_PUBLIC_KEY_ID"],
            public_key=public_key,
            timeout_seconds=GATEWAY_TIMEOUT_SECONDS,
        )
    return gateways


if __name__ == "__main__":
    create_server(int(sys.argv[1]), os.environ["PAYMENT_CHECK_SECRET"], load_gateways(os.environ)).serve_forever()
