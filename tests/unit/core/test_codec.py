import hashlib
import hmac
import json
import math

from hypothesis import example, given, settings
from hypothesis import strategies as st

from checkvalve.core import codec
from checkvalve.core.values import Redacted
from checkvalve.store.vault import Vault

TEXT = st.text(st.characters(max_codepoint=127)) | st.text(st.characters(exclude_categories=()))
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | TEXT | TEXT.map(Redacted)
VALUES = st.recursive(LEAVES, lambda v: st.lists(v) | st.dictionaries(TEXT, v), max_leaves=4)


@settings(derandomize=True, deadline=None, database=None)
@given(VALUES)
@example(["\ud800"])
@example(["\x7f"])
@example([math.inf])
@example([1e16, 1e-7, -0.0, 2**70])
@example({Redacted("a"): 1})
def test_stored_text_is_printable_ascii_and_means_what_pythons_own_does(value):
    text = codec.encode(value)
    assert text.decode("ascii").isprintable()
    assert repr(json.loads(text)) == repr(json.loads(json.dumps(value)))


def test_keyed_names_stay_those_that_a_released_version_has_stored():
    key = hashlib.scrypt(b"secret", salt=b"checkvalve", n=2**13, r=8, p=1, dklen=96)[32:64]
    vault = Vault("secret")
    for text in ("a", "b"):
        assert vault.name(text) == hmac.digest(key, b'["%b"]' % text.encode(), "sha256").hex()[:40]
