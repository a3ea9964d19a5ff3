"""The bounded engines give the results of the ones that they replace."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from checkvalve.core.errors import TooLarge
from checkvalve.policy.compiling.warnings import warnings_for
from checkvalve.policy.expressions import CompileError, EvaluationError, Language
from checkvalve.policy.loader import load
from checkvalve.policy.schemas import patterns
from checkvalve.policy.schemas.building import build_validator
from checkvalve.policy.sources import Source

PATTERNS = [
    r"^\w+$",
    r"^a$",
    r"\s",
    r"^\d{,2}$",
    r"(?i)^k",
    r"^.$",
    r"\ba\b",
    r"^[^a]+\Z",
    r"(a)\1",
]
SCHEMAS = [
    {"uniqueItems": True, "$schema": "https://json-schema.org/draft/2020-12/schema"},
    {"type": "integer", "maximum": 2**53},
    {"enum": [1, "a", [True]]},
    {"items": {"anyOf": [{"maxLength": 1, "type": "string"}, {"exclusiveMinimum": 0.1}]}},
    {"patternProperties": {"^a": {"type": "null"}}, "additionalProperties": False},
]
SCALARS = st.sampled_from([None, True, False, 0, 1, 1.0, 0.1, 2**53 + 1, "a", "😀", "\ud800", "1"])
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=5,
)


@given(st.text(st.sampled_from("aK1 \n\vé٣\u212a\ud800"), max_size=3))
def test_patterns(text):
    for pattern in PATTERNS:
        assert bool(patterns.search(pattern, text)) == bool(re.search(pattern, text)), pattern


@given(VALUES)
def test_schemas(value):
    for schema in SCHEMAS:
        assert build_validator(schema).is_valid(value) == Draft202012Validator(schema).is_valid(
            value
        )


def test_alternatives_that_refer_to_themselves_end():
    branch, value = {"type": "array", "items": {"$ref": "#"}}, 1
    for _ in range(40):
        value = [value]
    with pytest.raises(TooLarge, match="used up"):
        build_validator({"anyOf": [branch, branch]}).is_valid(value)


def value_of(source, **args):
    return Language(("args",)).compile(source).value({"args": args})


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("args.new - args.old > 100", False),
        ("args.old * 1.5 + 1.0", 70),
        ("args.new * 2 + args.old / args.half", 187),
        ("math.round(args.old) + math.ceil(args.new)", 94),
        ("args.old + duration('1m')", 106),
        ("timestamp(100) - args.old", 54),
        ("args.old < timestamp(47) && duration('1m') > args.old", True),
        ("[1, 2].map(n, n * args.half) + [args.old - 1]", [0.5, 1, 45]),
        ("json.decode(base64.decode('e30.eyJzdWIiOiI_Pz8ifQ.x'.split('.')[1])).sub", "???"),
        ("json.decode('[1.0, null]')", [1, None]),
    ],
)
def test_expressions(source, expected):
    assert value_of(source, new=47.5, old=46, half=0.5) == expected


@pytest.mark.parametrize(
    "source",
    [
        "args.n / 0",
        "args.n + 'a'",
        "base64.decode('%')",
        "base64.decode('AA')",
        "json.decode('NaN')",
    ],
)
def test_what_has_no_value_still_fails(source):
    with pytest.raises(EvaluationError):
        value_of(source, n=0.5)


@pytest.mark.parametrize(("more", "warns"), [("", 1), ("outcome: {failed: response.error}", 0)])
def test_tool_errors_that_will_be_unknown_are_warned_of(more, warns):
    text = (
        f"version: 1\napi: a\nupstream: http://127.0.0.1:9\n{more}\nactions:\n  t: {{match: mcp t}}"
    )
    assert len(warnings_for(load([Source("a.yaml", text.encode())]).apis["a"])) == warns


def test_the_limit_on_mapped_items_says_how_to_raise_it(monkeypatch):
    source, items = "size(args.items.filter(i, i > 0))", [0] * 1501
    with pytest.raises(EvaluationError, match=r"1,500 items .* CHECKVALVE_MAX_MAPPED raises"):
        value_of(source, items=items)
    monkeypatch.setenv("CHECKVALVE_MAX_MAPPED", "1501")
    assert value_of(source, items=items) == 0
    monkeypatch.setenv("CHECKVALVE_MAX_MAPPED", "many")
    with pytest.raises(CompileError, match="CHECKVALVE_MAX_MAPPED must be a whole number"):
        value_of(source, items=items)
