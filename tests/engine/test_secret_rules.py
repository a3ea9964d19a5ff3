"""Top-level rules, and `secrets()` in them."""

import base64
import gzip
import json

import pytest

from checkvalve.authoring.audit.report import audit
from checkvalve.authoring.explain.given import Given, judge
from checkvalve.authoring.explain.steps import explain
from checkvalve.core.call import Caller
from checkvalve.eventlog.events import from_json
from checkvalve.history.replay import Replay
from checkvalve.masking.masker import Masker
from checkvalve.policy.loader import load
from checkvalve.policy.reading.document import PolicyError
from checkvalve.policy.sources import Source
from tests.support.in_process import LocalApi, LocalProxy, engine_request, policy_of
from tests.support.made_up import KEYS
from tests.support.proxy import call_id, message, verdict
from tests.support.stores import events

OWN = "opens-the-shop-1"
POLICY = f"""
holds: {{wait: 0s}}
credentials: {{headers: {{Authorization: Bearer {OWN}, Shop-Version: 2030-01-01.beta}}}}
rules:
  - hold: "'card-number' in secrets()"
  - block: secrets().exists(kind, kind != 'card-number')
    reason: "It carries: ${{secrets().join(', ')}}."
actions:
  note: {{match: POST /notes}}
  search: {{match: POST /search, effect: read}}
  tool: {{match: mcp say}}
"""
KEY, CARD = KEYS["github-token"], KEYS["card-number"]
ENCODED = base64.b64encode(f"token={KEY}".encode()).decode()
AS_JSON = {"Content-Type": "application/json"}
SAY = {"name": "say", "arguments": {"text": KEY}}
CARRIERS = {
    "path": {"method": "GET", "url": f"/other/{KEY}"},
    "query": {"method": "GET", "params": {"q": f"is {KEY}"}},
    "encoded query": {"method": "GET", "params": {"q": ENCODED}},
    "token beside a credential": {"params": {"token": KEY}},
    "header": {"headers": {"X-Note": KEY}},
    "second credential": {"headers": {"X-Api-Key": KEY}},
    "cookie": {"headers": {"Cookie": f"a={KEY}"}},
    "json": {"json": {"a": [{"b": f"see\n{ENCODED}"}]}},
    "json escapes": {"content": json.dumps([KEY]).replace("g", "\\u0067"), "headers": AS_JSON},
    "form": {"data": {"a": KEY}},
    "file": {"files": {"f": ("f.bin", b"\xff\0" + KEY.encode())}},
    "bytes": {"content": b"\xff\0" + KEY.encode()},
    "utf-16": {
        "content": KEY.encode("utf-16"),
        "headers": {"Content-Type": "text/csv; charset=utf-16"},
    },
    "gzip": {"content": gzip.compress(KEY.encode()), "headers": {"Content-Encoding": "gzip"}},
    "a read's body": {"url": "/search", "content": KEY},
    "unmatched write": {"url": "/other", "json": {"a": KEY}},
    "mcp": {
        "url": "/mcp",
        "json": {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": SAY},
    },
}


def test_a_secret_leaves_by_no_part_of_a_request(api, proxy, door):
    for name, carrier in CARRIERS.items():
        reply = proxy.agent(door).request(**{"method": "POST", "url": "/notes", **carrier})
        assert (name, verdict(reply)) == (name, "blocked")
        assert "It carries: github-token." in reply.text
    assert api.requests == []
    assert not any(secret in json.dumps(events(proxy)) for secret in (KEY, ENCODED))


def test_a_calls_own_credential_passes_but_not_a_copy_of_it(local_proxy):
    agent, nobody = local_proxy.agent(key=KEY), local_proxy.agent(key=None)
    for reply in (
        agent.post("/notes", json={"version": "2030-01-01.beta"}),
        agent.get("/other", headers={"X-Api-Key": KEY}),
        nobody.get("/other", headers={"X-Api-Key": KEY}),
        nobody.get("/other", params={"access_token": KEY}),
        nobody.post("/notes", data={"token": KEY}),
        nobody.get("/other", headers={"Cookie": f"session={KEYS['jwt']}"}),
    ):
        assert verdict(reply) in (None, "allowed"), reply.text
    assert verdict(agent.post("/notes", json={"a": KEY})) == "blocked"
    assert verdict(nobody.get("/other", params={"token": KEY, "q": KEY})) == "blocked"


def test_what_credentials_holds_is_found_and_masked(local_proxy):
    reply = local_proxy.agent().post("/notes", json={"text": f"it is {OWN}"})
    assert "It carries: credential." in message(reply)
    assert events(local_proxy)[-1]["facts"]["args"] == {"text": "it is ***(credential)"}


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_a_held_call_is_shown_masked_and_sent_whole(local_api, local_proxy, method):
    def call():
        return agent.request(method, "/notes", params={"text": f"pay {CARD}"})

    agent = local_proxy.agent()
    held = call()
    assert verdict(held) == "held"
    shown = json.dumps(local_proxy.item(call_id(held)))
    assert "pay ***(card-number)" in shown and CARD not in shown
    local_proxy.decide("approve", call_id(held))
    call()
    assert [CARD in str(request) for request in local_api.requests] == [True]


def test_a_body_that_cannot_be_read_does_not_pass(local_api, local_proxy):
    reply = local_proxy.agent().post("/notes", content=b"x", headers={"Content-Encoding": "gzip"})
    assert (verdict(reply), local_api.requests) == ("invalid", [])


def test_explain_shows_the_rule_and_what_was_found(world, local_proxy):
    request = engine_request(local_proxy.agent().build_request("GET", f"/other?q={KEY}"))
    judged, trace = world.run(judge(local_proxy.policy, request, Caller("a", "r"), Given({}), 0))
    [step] = [s for s in explain(local_proxy.policy, request, judged, trace).steps if s.stops]
    assert step.text.startswith("shop#2 block: secrets()")
    assert step.values == {"secret_kinds": ["github-token"]}


def test_replay_rests_on_what_was_recorded_and_never_on_a_mask(world, local_api):
    def replayed(then, now, text=f"pay {CARD} now"):
        with LocalProxy(world, local_api, then) as proxy:
            proxy.agent().post("/notes", json={"text": text})
            replay = Replay(policy_of(LocalApi.url, now))
            changes = [change.now for change in replay.changes(map(from_json, events(proxy)))]
        return changes, [gap.problem for gap in replay.summary().not_recorded]

    plain = "unmatched: {write: allow}\n"
    blocking = plain + "rules: [{block: size(secrets(%s)) > 0}]"
    assert replayed(POLICY, blocking % "") == (["blocked"], [])
    assert replayed(POLICY, blocking % "", "nothing") == ([], [])
    assert replayed(plain, blocking % "") == ([], ["secrets() was not recorded"])
    assert replayed(plain, blocking % "args.text") == ([], ["args.text is masked in the log"])


def test_secrets_of_a_value_knows_every_apis_credentials():
    def source(name, rest):
        return Source(name, f"version: 1\napi: {name}\nupstream: http://{name}\n{rest}".encode())

    rule = """rules: [{block: "secrets(args.a) == ['credential'] && 'secrets()'.size() == 9"}]"""
    keeper = source("b", "credentials: {headers: {X-Shop: 'v=${env.SHOP}'}}")
    for value, expected in ((OWN, True), ("another-value", False)):
        policy = load([source("a", rule), keeper], environ={"SHOP": value})
        condition = policy.apis["a"].default_action.rules[0].condition
        assert condition.holds({"args": {"a": {"b": [OWN]}}}) is expected


def test_a_resource_may_still_be_called_secrets(world, local_api):
    policy = """
resources: {secrets: {read: "GET /secrets/{id}"}}
actions: {a: {match: POST /a, state: {it: secrets(args.id)}, rules: [{block: state.it.v == 1}]}}
"""
    local_api.records["/secrets/x"] = {"v": 1}
    with LocalProxy(world, local_api, policy) as proxy:
        assert "state.it.v == 1` applies" in message(proxy.agent().post("/a", json={"id": "x"}))


def test_audit_counts_a_top_level_rule_for_every_write():
    def worst(rule):
        rest = f"unmatched: {{write: allow}}\nrules: [{rule}]\nactions: {{a: {{match: POST /a}}}}"
        text = f"version: 1\napi: a\nupstream: http://a\n{rest}"
        return [row.bounded for row in audit([Source("a", text.encode())]).rows]

    assert worst("{hold: true}") == [True, True]
    assert worst("{block: size(secrets()) > 0}") == [False, False]


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ("rules: [{block: vars.a}]", "undeclared reference to 'vars.a'"),
        ("rules: [{block: path.id == 'a'}]", "path.id is not defined"),
        ("identity: secrets()", "secrets() is not known here"),
    ],
)
def test_mistakes(policy, cause):
    with pytest.raises(PolicyError) as caught:
        policy_of(LocalApi.url, policy)
    assert cause in str(caught.value)


def test_ids_that_are_masked_alike_stay_apart(world, local_api):
    ids = ["4242424242424242", "4000000000024242"]
    assert len(set(map(Masker().mask, ids))) == 1
    policy = 'actions: {a: {match: "POST /orders/{id}", rules: [%s]}}'
    with LocalProxy(world, local_api, "holds: {wait: 0s}\n" + policy % "{hold: 'true'}") as proxy:
        held = [proxy.agent().post(f"/orders/{one}", json={"n": int(one)}) for one in ids]
        assert len(set(map(call_id, held))) == 2
        proxy.decide("approve", call_id(held[0]))
        again = [proxy.agent().post(f"/orders/{one}", json={"n": int(one)}) for one in ids]
        assert verdict(again[1]) == "held"
        assert [ids[0] in str(request) for request in local_api.requests] == [True]
        for rule in (f"path.id == '{ids[0]}'", f"args.n == {ids[0]}"):
            replay = Replay(policy_of(LocalApi.url, policy % f'{{block: "{rule}"}}'))
            assert list(replay.changes(map(from_json, events(proxy)))) == []
            assert "masked" in replay.summary().not_recorded[0].problem
