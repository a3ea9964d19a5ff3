"""A released policy may use any name that expressions have been given since."""

import pytest

from checkvalve.core.verdicts import Ref
from checkvalve.policy.functions.declared import as_ref
from checkvalve.policy.loader import load
from checkvalve.policy.sources import Source

NAMES = [
    *(("shop", name) for name in ("came_from", "links", "secrets", "secret_kinds")),
    *(("shell", name) for name in ("commands", "in_javascript", "patched", "below")),
    ("json", "decode"),
    ("base64", "decode"),
]


def action_of(api, rest):
    text = f"version: 1\napi: {api}\nupstream: http://127.0.0.1\n{rest}"
    return load([Source(api, text.encode())]).apis[api].actions["a"]


@pytest.mark.parametrize(("api", "name"), NAMES)
def test_a_resource_keeps_its_name(api, name):
    policy = f"""
resources: {{{name}: {{read: "GET /things/{{id}}"}}}}
actions: {{a: {{match: POST /a, state: {{short: {name}(args.id), long: {api}.{name}(args.id)}}}}}}
"""
    state = action_of(api, policy).state.values()
    named = [as_ref(entry.value({"args": {"id": "x"}})) for entry in state]
    assert named == [Ref(api, name, ("x",))] * 2
    assert not any(entry.asks_origins for entry in state)


def test_a_loop_may_call_its_variable_came_from():
    policy = """actions: {a: {match: POST /a, when: "args.a.all(came_from, came_from > 1)"}}"""
    assert action_of("shop", policy).when.holds({"args": {"a": [2]}})
