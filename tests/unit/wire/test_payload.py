import contextlib
import json
import random
from urllib.parse import urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Bounds, Headers, Request
from checkvalve.core.values import canonical
from checkvalve.wire.credentials import credential
from checkvalve.wire.payload import FORM, Payload

JSON = "application/json"


def payload(body, kind=JSON, query="", **headers):
    body = body if isinstance(body, bytes) else body.encode()
    request = Request("POST", "", f"/?{query}", Headers({"Content-Type": kind, **headers}), body)
    return Payload(request, Bounds())


def meaning(*args, **options):
    return canonical(payload(*args, **options).meaning())


def shuffled(value, chance):
    if isinstance(value, dict):
        return {k: shuffled(value[k], chance) for k in chance.sample(sorted(value), len(value))}
    return [shuffled(item, chance) for item in value] if isinstance(value, list) else value


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3) | st.sampled_from([0.5, 0.1]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3)
    ),
    max_leaves=8,
)
forms = st.dictionaries(
    st.text("ab =&%+é", min_size=1, max_size=3), st.text(max_size=3), min_size=1
)


@given(json_values, json_values, st.integers())
def test_json_is_equal_exactly_when_its_meaning_is(first, second, seed):
    respelt = json.dumps(shuffled(first, random.Random(seed)), indent=2, ensure_ascii=False)
    assert meaning(json.dumps(first)) == meaning(respelt)
    same = meaning(json.dumps(first)) == meaning(json.dumps(second))
    assert same == (canonical(first) == canonical(second))


@given(forms, forms, st.integers())
def test_forms_are_equal_exactly_when_their_meaning_is(first, second, seed):
    respelt = urlencode(shuffled(first, random.Random(seed))).replace("+", "%20")
    assert meaning(urlencode(first), FORM) == meaning(respelt, FORM)
    assert (meaning(urlencode(first), FORM) == meaning(urlencode(second), FORM)) == (
        first == second
    )
    assert payload(respelt, FORM).inputs({"args"})["args"] == first


@given(
    st.binary(max_size=40) | st.text('a0[]=&{}":,\\ue-', max_size=30).map(str.encode),
    st.sampled_from([JSON, FORM, "", "multipart/form-data; boundary=a", f"{FORM}; charset=utf-16"]),
    st.sampled_from(["identity", "identity", "gzip", "br", "zstd", "deflate"]),
)
def test_any_body_is_read_or_called_unreadable_and_has_a_meaning(body, kind, encoding):
    found = payload(body, kind, **{"Content-Encoding": encoding})
    with contextlib.suppress(Unreadable):
        assert isinstance(found.inputs({"args", "body"})["args"], dict)
    assert canonical(found.meaning())


@pytest.mark.parametrize(
    ("first", "second", "kind"),
    [
        ('{"a": 1}', '{"a": true}', JSON),
        ('{"a": 1}', '{"a": "1"}', JSON),
        ('{"a": 0.10000000000000000001}', '{"a": 0.10000000000000000002}', JSON),
        ('{"a": 9007199254740993}', '{"a": 9007199254740992.0}', JSON),
        ('{"a": 1, "a": 2}', '{"a": 2}', JSON),
        ("a[]=1&a[]=2", "a[]=2&a[]=1", FORM),
        ("a[][x]=1&a[][y]=2&a[][x]=3", "a[][x]=1&a[][x]=3&a[][y]=2", FORM),
        ("a=%FF", "a=%FE", FORM),
    ],
)
def test_these_differ(first, second, kind):
    assert meaning(first, kind) != meaning(second, kind)


def test_equal_pieces_of_one_upload_differ_by_their_range():
    first, second = (meaning("0", "", **{"Content-Range": f"bytes {n}-{n}/2"}) for n in (0, 1))
    assert first != second


@pytest.mark.parametrize(
    ("form", "properties", "expected"),
    [
        ("a[b]=1&a[c][]=2&a[c][]=3", {}, {"a": {"b": "1", "c": ["2", "3"]}}),
        ("a[1][x]=2&a[0][x]=1", {}, {"a": [{"x": "1"}, {"x": "2"}]}),
        ("a[][x]=1&a[][y]=2&a[][x]=3", {}, {"a": [{"x": "1", "y": "2"}, {"x": "3"}]}),
        ("a[0]=1", {"a": {"type": "object"}}, {"a": {"0": "1"}}),
        (
            "a=1&b=1.5&c=True&d=",
            {
                "a": {"type": "integer"},
                "b": {"maximum": 1},
                "c": {"type": "boolean"},
                "d": {"type": ["integer", "null"]},
            },
            {"a": 1, "b": 1.5, "c": True, "d": None},
        ),
        ("a=1", {"a": {"type": "array", "items": {"$ref": "#/$defs/n"}}}, {"a": [1]}),
        ("a=1&a=1", {"a": {"type": "array"}}, {"a": ["1", "1"]}),
        ("a=1&a=1", {"a": {"anyOf": [{"enum": [1]}]}}, {"a": 1}),
        ("a=007", {"a": {"type": "string"}}, {"a": "007"}),
    ],
)
def test_form_text_nests_and_takes_the_schemas_types(form, properties, expected):
    schema = {"properties": properties, "$defs": {"n": {"type": "integer"}}}
    for source in (payload(form, FORM), payload("", query=form)):
        assert canonical(source.inputs({"args"}, schema)["args"]) == canonical(expected)


def test_the_default_identity():
    def of(fields=(), **headers):
        return credential(Headers(headers), list(fields))

    signed = "AWS4-HMAC-SHA256 Credential=AKID/20260101/r/s/aws4_request, Signature={}"
    assert of(Authorization=signed.format(1)) == of(Authorization=signed.format(2))
    assert of(Authorization="Bearer a", Cookie="s=1") == of(
        [("token", "x")], authorization="bearer a"
    )
    assert of(Cookie="a=1; b=2") == of(Cookie="b=2; a=1") != of(Cookie="a=2")
    assert of(**{"X-Api-Key": "a"}) != of(**{"X-Api-Key": "b"})
    assert of([("access_token", "a")]) != of([("access_token", "b")])
    oauth = 'OAuth oauth_nonce="{0}", oauth_token="{1}", oauth_signature="{0}"'
    first, retry, other = (of(Authorization=oauth.format(*parts)) for parts in ("1a", "2a", "1b"))
    assert first == retry != other
    assert of(**{"Idempotency-Key": "a"}) == []
