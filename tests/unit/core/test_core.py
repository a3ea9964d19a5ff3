import pytest

from checkvalve.core.address import BaseUrl
from checkvalve.core.lifecycle import State, check_transition, diagram
from checkvalve.masking.masker import Masker, without


@pytest.mark.parametrize(
    ("url", "host", "port", "covered"),
    [
        ("https://api.shop.test", "API.Shop.Test.", 443, True),
        ("https://api.shop.test", "api.shop.test", 80, True),
        ("https://api.shop.test", "api.shop.test.evil.test", 443, False),
        ("https://api.shop.test", "apixshop.test", 443, False),
        ("https://*.shop.test", "a.b.shop.test", 443, True),
        ("https://*.shop.test", "shop.test", 443, False),
        ("https://bücher.test", "xn--bcher-kva.test", 443, True),
        ("http://127.0.0.1:81", "::ffff:127.0.0.1", 81, True),
        ("http://127.0.0.1:81", "127.0.0.1", 82, False),
    ],
)
def test_which_hosts_a_base_url_covers(url, host, port, covered):
    assert BaseUrl.parse(url).covers(host, port) == covered


def test_masking():
    masker = Masker(["user.ssn"])
    data = {
        "max_tokens": 5,
        "key": "k",
        "list": [{"apiKey": "abcd", "SSN": 12345}],
        "a[password]": "p",
    }
    assert masker.mask(data) == {
        **data,
        "list": [{"apiKey": "***", "SSN": "***"}],
        "a[password]": "***",
    }
    assert without({"why": "abcd or 12345", "n": 12345}, masker.secrets_in(data)) == {
        "why": "*** or ***",
        "n": "***",
    }
    assert masker.target("/a?x=1&access%5Ftoken=t&key=k") == "/a?x=1&access%5Ftoken=***&key=***"
    hidden = masker.mask({"card": {"number": "4242"}, "payload": '{"password": "x"}', "number": 1})
    assert hidden == {"card": {"number": "***"}, "payload": '{"password": "***"}', "number": 1}
    headers = [("X-Vendor-Key", "a"), ("Cookie", "b"), ("Idempotency-Key", "c")]
    assert [value for _, value in masker.headers(headers)] == ["***", "***", "c"]


def test_a_transition_outside_the_table_is_a_bug():
    with pytest.raises(RuntimeError, match="denied to approved"):
        check_transition(State.DENIED, State.APPROVED)


def test_the_diagram_in_the_docs_is_the_tables(request):
    assert diagram() in (request.config.rootpath / "docs/architecture.md").read_text()
