"""Every mistake in one go, and none that only follows from another."""

import copy
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from checkvalve.policy.reading.document import PolicyError
from checkvalve.policy.sources import pack_file
from tests.unit.policy.test_loader import HEAD, action, load_text, mistakes

MANY = """\
version: 1
api: shop
upstream: http://127.0.0.1:9
timeout: 10
resources:
  charge:
    read: GET /charges/{id}
    wach: [amount]
actions:
  any:
    match: POST /refunds/{rest...}
  refund:
    mach: POST /refunds/{id}
    schema: {requird: [a], properties: {a: {type: int}, b: {maximun: 1}}}
    stat:
      charge: charge(path.idd)
    vars:
      left: state.chrge.amount
      left: 2
    rules:
      - block: ! state.charge.paid
      - block: !has(args.a) && args.b
      - hold: vars.lft > 1
        reason: Note: large
"""


def test_yaml_shape_schema_expression_and_order_mistakes_come_together():
    assert [(m.line, m.cause[:24]) for m in mistakes(MANY)] == [
        (4, "'timeout' must be a dura"),
        (8, "unknown key 'wach' in 'c"),
        (13, "'refund' is hidden: 'any"),
        (13, "unknown key 'mach' in 'r"),
        (14, "unknown schema keyword '"),
        (14, "this is not a valid JSON"),
        (14, "unknown schema keyword '"),
        (15, "unknown key 'stat' in 'r"),
        (16, "path.idd is not defined"),
        (18, "state.chrge is not defin"),
        (19, "the key 'left' is given "),
        (21, "YAML takes a leading ! f"),
        (22, "YAML takes a leading ! f"),
        (23, "vars.lft is not defined"),
        (24, "this is not valid YAML: "),
    ]


@pytest.mark.parametrize(
    "text",
    [
        action("state: [a]", "rules: [{block: state.a.paid}]"),
        action("vars: {a: [1]}", "rules: [{block: vars.a > 1}]"),
        action("rules: [{block: path.id == ''}]").replace("POST", "POTS"),
        action("state: {c: charge(path.id)}").replace("{read: 'GET /c/{id}'}", "{}"),
        action("state: {c: charge(path.id)}").replace("resources", "resorces"),
        HEAD + "actions: []\nlimits: {l: {max: 1, actions: [a]}}",
        action() + "workflows: {w: {key: '1', transitions: [{action: a, from: b, to: c}]}}",
    ],
)
def test_a_mistake_causes_no_others(text):
    assert len(mistakes(text)) == 1


def test_an_unreadable_file_hides_no_mistake_of_another_and_causes_none():
    shop = action("state: {t: desk.ticket(path.id)}", "when: a >")
    shop += "limits: {l: {max: 1, actions: [desk.close]}}"
    assert [(m.file, m.line) for m in mistakes(shop, "[")] == [("0.yaml", 10), ("1.yaml", 2)]


@pytest.mark.parametrize(
    ("first", "second", "is_hidden"),
    [
        ("POST /a", "post /A/", True),
        ("ANY /a/{x}", "DELETE /a/b", True),
        ("POST /a/{x}", "POST /a/{y}.json", True),
        ("POST /{x...}", "POST /a/{y...}/b", True),
        ("POST /chat.*", "POST /chat.post*", True),
        ("mcp get_*", "mcp get_?x*", True),
        ("aws S3:*", "aws s3:PutObject", True),
        ("POST /a/b", "POST /a/{x}", False),
        ("POST /a", "ANY /a", False),
        ("POST /a/{x}", "POST /a/{y...}", False),
        ("POST /a/{x}/{y...}", "POST /a/{y...}", False),
        ("POST /a{x}", "POST /a*", False),
        ("mcp get_?", "mcp get_*", False),
        ("mcp a", "graphql a", False),
    ],
)
def test_an_action_that_an_earlier_one_hides(first, second, is_hidden):
    text = HEAD + f"actions:\n  a:\n    match: {first}\n  b:\n    match:\n    - PUT /z\n"
    text += f"    - {second}\n"
    if is_hidden:
        (found,) = mistakes(text)
        assert (found.line, "'a' on line 5" in found.cause) == (10, True)
    else:
        assert list(load_text(text).apis["shop"].actions) == ["a", "b"]


def test_a_condition_hides_only_the_same_condition():
    text = action("when: args.x") + "  b: {match: POST /a/1, when: args.%s}"
    assert load_text(text % "y").apis and "hidden" in mistakes(text % "x")[0].cause


@pytest.mark.parametrize(
    "line",
    [
        "credentials: {headers: {Authorization: Bearer hunter2}, injct: true}",
        "credentials: {headers: Bearer hunter2}",
        "credentials:\n  headers:\n    X Account: hunter2",
        "credentials:\n  headers:\n    X-Api-Key: hunter2: x",
        "upstream: https://me:hunter2@a.example",
    ],
)
def test_the_line_that_is_shown_has_no_secret(line):
    (found,) = mistakes(HEAD + line)
    assert "***" in found.source and "hunter2" not in repr(found)


RING = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {"d40": {}}


@pytest.mark.parametrize("schema", [{"$ref": "#"}, {"$ref": "#/$defs/d0", "$defs": RING}])
def test_a_schema_that_expands_without_bound(schema):
    assert "without bound" in mistakes(action(f"schema: {json.dumps(schema)}"))[0].cause
    assert load_text(action("schema: {properties: {parent: {$ref: '#'}}}")).apis


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


PACK = yaml.safe_load(pack_file("openai").read_text()) | yaml.safe_load(
    action("state: {c: charge(path.id)}", "schema: {properties: {a: {enum: [1]}}}", "dedupe: {}")
    + "  b: {match: [mcp b], reconcile: {read: GET /b, found: '[]'}, rules: [{hold: true}]}\n"
    + "limits: {l: {max: 1, actions: [a], window: 1h}}\n"
    + "workflows: {w: {key: '1', initial: s, transitions: [{action: a, from: s, to: t}]}}"
)
WRONG = st.sampled_from([None, 0, -1, True, "", "a b", [], [None], [[]], {}, {"a b": {}}, ...])


@settings(max_examples=80)
@given(st.lists(st.tuples(st.integers(0, 999), WRONG), min_size=1, max_size=4))
def test_whatever_is_wrong_is_a_mistake_with_a_place_and_no_crash(changes):
    data = copy.deepcopy(PACK)
    for number, value in changes:
        spots = list(places(data))
        owner, key = spots[number % len(spots)]
        owner[key] = copy.deepcopy(value)
        if value is ...:
            del owner[key]
    text = yaml.safe_dump(data)
    try:
        assert load_text(text).apis
    except PolicyError as error:
        assert error.mistakes and all(0 < m.line <= text.count("\n") for m in error.mistakes)
