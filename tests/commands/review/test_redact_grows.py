from types import SimpleNamespace

from checkvalve.core.masking import Masker
from checkvalve.engine.admin.sheet import Sheets


def test_a_field_that_is_redacted_later_is_masked_in_what_was_stored():
    policy = SimpleNamespace(apis={"shop": SimpleNamespace(masker=Masker(["iban"]))})
    sheets = Sheets(SimpleNamespace(context=SimpleNamespace(policy=policy)))
    stored = {"api": "shop", "args": {"iban": "DE22"}, "reason": "To DE22.", "url": "/a?iban=DE22"}
    assert sheets.masked_anew(stored) == {
        "api": "shop",
        "args": {"iban": "***"},
        "reason": "To ***.",
        "url": "/a?iban=***",
    }
