from types import SimpleNamespace

from checkvalve.engine.admin.items import item_of
from checkvalve.engine.state.records import Record
from checkvalve.policy.loader import load
from checkvalve.policy.sources import Source

POLICY = b"{version: 1, api: shop, upstream: 'http://127.0.0.1:1', redact: [iban]}"


def test_a_field_that_is_redacted_later_is_masked_in_what_was_stored():
    ctx = SimpleNamespace(policy=load([Source("shop.yaml", POLICY)]))
    stored = {"args": {"iban": "DE22"}, "reason": "To DE22.", "url": "/a?iban=DE22"}
    who = {"agent": "a", "run": "r", "api": "shop", "state": "held", "method": "POST"}
    item = item_of(ctx, Record(id="c", created_at=0, keep=0, **who, **stored))
    assert (item.args, item.reason, item.url) == ({"iban": "***"}, "To ***.", "/a?iban=***")
