"""Live traffic, `explain` and `replay` agree, on policies and calls that are made from a seed."""

import json
import random
from collections import Counter

import pytest

from checkvalve.authoring.explain.given import Given, judge
from checkvalve.authoring.explain.steps import explain
from checkvalve.core.call import Caller
from checkvalve.eventlog.events import from_json
from checkvalve.history.replay import Replay
from tests.support.in_process import LocalProxy, engine_request, policy_of
from tests.support.proxy import verdict
from tests.support.stores import events

CONDITIONS = [
    "args.amount > 50",
    "args.amount > state.charge.left",
    "state.charge == null",
    "state.charge.disputed",
    "has(args.customer)",
    "args.customer == 'ann'",
    "args.?note.orValue('').contains('x')",
    "size(args.tags) > 1",
    "query.?fast.orValue('') == '1'",
    "headers[?'x-team'].orValue('') == 'ops'",
    "call.agent == 'intern'",
]
KEYS = {
    "schema": [{"required": ["amount"]}, {"properties": {"amount": {"type": "integer"}}}],
    "vars": [{"twice": "args.amount * 2"}, {"who": "args.customer"}],
    "remember": [{"who": "args.customer"}, {"id": "response.body.effect"}],
    "dedupe": [{"key": ["args.customer"]}, False],
    "reconcile": [{"read": "GET /found/${args.customer}", "found": "[]"}],
    "undo": [{"send": "POST /unpay/${args.customer}"}],
    "when": ["has(args.amount)", "args.amount != 7"],
}
ARGS = {
    "amount": [1, 7, 60, 500, -1, 2.5, "9", None],
    "customer": ["ann", "bob", "", "..", None],
    "note": ["x", "y"],
    "tags": [[], ["a", "b"], "ab"],
}
CHARGES = [{"left": 100, "disputed": False}] * 3 + [{"left": 5, "disputed": True}, {}, None]
PAY = {"match": "POST /charges/{id}/pay", "state": {"charge": "charge(path.id)"}}
BASE = {"holds": {"wait": "0s"}, "resources": {"charge": {"read": "GET /charges/{id}"}}}
# It lets every call through, and reads each fact, so that the log has it.
READS_ALL = [{"hold": condition, "shadow": True} for condition in CONDITIONS]
OPEN = {**BASE, "actions": {"pay": {**PAY, "rules": READS_ALL}}}


def make_policy(rng):
    def rules():
        kinds = ["block", "hold", "hold", "require"]
        return [
            {rng.choice(kinds): condition, "shadow": rng.random() < 0.15}
            for condition in rng.sample(CONDITIONS, rng.randint(0, 2))
        ]

    keys = {key: rng.choice(values) for key, values in KEYS.items() if rng.random() < 0.25}
    policy = {**BASE, "actions": {"pay": {**PAY, **keys, "rules": rules()}}}
    policy["unmatched"] = {"write": rng.choice(["allow", "hold", "block"])}
    if rng.random() < 0.3:
        limit = {"actions": ["pay"], "sum": "args.amount", "max": 5, "per": "run.id"}
        policy["limits"] = {
            "spend": {**limit, "then": rng.choice(["freeze", "block", "hold", "freeze"])}
        }
    if rng.random() < 0.3:
        step = {"action": "pay", "from": "new", "to": "paid", "rules": rules()}
        if rng.random() < 0.4:
            step["remember"] = {"note": "args.note"}
        key = rng.choice(["run.id", "[run.id, args.customer]"])
        policy["workflows"] = {"order": {"key": key, "initial": "new", "transitions": [step]}}
    return policy


def make_call(rng):
    body = {name: rng.choice(values) for name, values in ARGS.items() if rng.random() < 0.8}
    request = {"json": body, "params": rng.choice([{}, {"fast": "1"}])}
    request["headers"] = rng.choice([{}, {"X-Team": "ops"}])
    return rng.choice(["agent", "intern"]), rng.choice(CHARGES), request


def as_yaml(policy):
    return "".join(f"{key}: {json.dumps(value)}\n" for key, value in policy.items())


def play(world, api, policy, calls):
    """For each call: its live verdict, its request, and the event that has the decision."""
    with LocalProxy(world, api, as_yaml(policy)) as proxy:
        for name, charge, request in calls:
            api.records = {} if charge is None else {"/charges/c": charge}
            agent, effects = proxy.agent(name=name), len(api.effects)
            reply = agent.post("/charges/c/pay", **request)
            assert len(api.effects) - effects == (verdict(reply) == "allowed")
            event = next(e for e in events(proxy, agent.run) if "verdict" in e)
            yield verdict(reply), reply.request, from_json(event)


def compare(world, api, policy, calls):
    """Yields each verdict, and whether `replay` had the facts to give one."""
    compiled = policy_of.__wrapped__(api.url, as_yaml(policy))
    loose = {name: {**limit, "max": 10**6} for name, limit in policy.get("limits", {}).items()}
    earlier = {**OPEN, "limits": loose}
    live, before = (list(play(world, api, each, calls)) for each in (policy, earlier))
    for (name, charge, _), (said, sent, event), (*_, older) in zip(
        calls, live, before, strict=True
    ):
        why = as_yaml(policy), sent.url, sent.content, charge, event.reason
        request, given = engine_request(sent), Given({"charge(c)": charge})
        judged, trace = world.run(
            judge(compiled, request, Caller(name, event.run), given, event.at)
        )
        assert explain(compiled, request, judged, trace).verdict == said, why
        replay = Replay(policy_of.__wrapped__(api.url, as_yaml(policy)))
        if event.decided:
            assert list(replay.changes([event])) == [], why
        replayed = replay.decide(older)
        assert replayed is None or replayed.verdict == said, why
        yield said, replayed is not None


def test_on_generated_policies_and_calls(world, local_api):
    seen = Counter()
    for seed in range(80):
        rng = random.Random(seed)
        seen.update(compare(world, local_api, make_policy(rng), [make_call(rng) for _ in range(6)]))
    replayed = {said for said, was_replayed in seen if was_replayed}
    assert replayed == {"allowed", "blocked", "held", "invalid", "frozen"}, seen
    assert sum(n for (_, was_replayed), n in seen.items() if was_replayed) > 0.8 * seen.total(), (
        seen
    )


@pytest.mark.parametrize("key", ["remember", "dedupe", "reconcile"])
def test_a_value_that_is_needed_after_the_rules_and_is_missing(world, local_api, key):
    policy = {**BASE, "actions": {"pay": {**PAY, key: KEYS[key][0]}}}
    calls = [("agent", {}, {"json": body}) for body in ({}, {"customer": "ann"})]
    assert list(compare(world, local_api, policy, calls)) == [("blocked", True), ("allowed", True)]
