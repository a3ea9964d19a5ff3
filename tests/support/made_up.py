"""Secrets that open nothing. They are put together here so that no scanner finds one in a file."""

import base64
import random
import string

_random = random.Random(7)


def chars(count, alphabet=string.ascii_letters + string.digits):
    return "".join(_random.choices(alphabet, k=count))


def _json_part(text):
    return base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")


_HEX, _UPPER = "0123456789abcdef", string.ascii_uppercase + "234567"
_LABEL = "RSA PRIVATE" + " KEY-----"
KEYS = {
    "anthropic-key": "sk-" + "ant-api03-" + chars(95),
    "aws-key": "AK" + "IA" + chars(16, _UPPER),
    "aws-secret": "aws_secret" + "_access_key = " + chars(40),
    "azure-key": "Account" + "Key=" + chars(86) + "==",
    "card-number": "4242" * 4,
    "digitalocean-token": "dop" + "_v1_" + chars(64, _HEX),
    "github-token": "gh" + "p_" + chars(36),
    "gitlab-token": "gl" + "pat-" + chars(20),
    "google-key": "AI" + "za" + chars(35),
    "huggingface-token": "hf" + "_" + chars(34),
    "jwt": ".".join([_json_part('{"alg":"HS256"}'), _json_part('{"sub":"ada1"}'), chars(43)]),
    "npm-token": "np" + "m_" + chars(36),
    "openai-key": "sk-" + "proj-" + chars(120),
    "private-key": "\n".join(
        [f"-----BEGIN {_LABEL}", chars(64), chars(64), "Zq==", f"-----END {_LABEL}"]
    ),
    "pypi-token": "pypi" + "-AgE" + chars(100),
    "sendgrid-key": ".".join(["SG", chars(22), chars(43)]),
    "shopify-token": "shp" + "at_" + chars(32, _HEX),
    "slack-token": "xo" + "xb-" + chars(12, string.digits) + "-" + chars(24),
    "stripe-key": "sk_" + "live_" + chars(24),
}
