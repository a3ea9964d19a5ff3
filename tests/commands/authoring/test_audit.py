import json
import textwrap

import pytest
import yaml

from checkvalve.authoring.audit.advice import merged
from checkvalve.authoring.audit.report import audit
from checkvalve.policy.sources import Source, packs, read_sources
from tests.support.proxy import Proxy, checkvalve, verdict

HEAD = {"version": 1, "api": "shop", "upstream": "https://shop.example"}
REQUIRED = "schema: {required: [amount], properties: {amount: {type: integer, minimum: 1}}}"
STEPS = """
actions:
  ask: {match: POST /ask}
  approve: {match: POST /approve, %s}
  pay: {match: POST /pay, %s}
workflows:
  flow: {key: %s, initial: new, %s transitions: [%s]}
"""
APPROVE = "{action: approve, from: new, to: approved, rules: [{hold: true}]}"
PAY = "{action: pay, from: approved, to: paid}"


def pay(action="", limit="", top=""):
    limits = ", ".join(f"l{n}: {{{text}}}" for n, text in enumerate(limit.split(";")) if text)
    match = "" if "match:" in action else "match: POST /pay, "
    return f"{top}\nactions: {{pay: {{{match}{action}}}}}\nlimits: {{{limits}}}"


def flow(*transitions, key="args.id", approve="", pay="", more=""):
    return STEPS % (approve, pay, key, more, ", ".join(transitions))


def audited(policy):
    data = yaml.safe_load(textwrap.dedent(policy)) if isinstance(policy, str) else policy
    return audit([Source("shop.yaml", json.dumps({**HEAD, **data}).encode())])


def row(policy, action="pay"):
    return next(row for row in audited(policy).rows if row.action == action)


BOUNDED = [
    (pay("rules: [{hold: true}]"), "0, always held"),
    (pay("rules: [{hold: true}, {require: 1 > 2}]"), "0, always blocked"),
    (pay("vars: {a: 1, b: vars.a + 1}, rules: [{block: vars.b == 2}]"), "0, always blocked"),
    (pay(limit="max: 0, per: args.id, then: hold"), "0, always held"),
    (pay(limit="max: 1"), "1 call in all"),
    (pay(limit="max: 7, sum: 2, window: 90s, then: freeze"), "3 calls per 90s"),
    (pay(limit="max: 5, per: [call.agent, call.action], window: 7d"), "5 calls per agent per 7d"),
    (pay("vars: {who: call.agent}", "max: 5, per: vars.who"), "5 calls per agent"),
    (pay(limit="max: 5, per: run.labels.team"), "5 calls per label team"),
    (pay("schema: {properties: {c: {enum: [a, b]}}}", "max: 5, per: args.c"), "5 calls per args.c"),
    (
        pay(limit="actions: pay, sum: args.amount, max: 500000, per: call.agent, window: 24h"),
        "500000 per agent per 24h (args.amount)",
    ),
    (pay(REQUIRED, "sum: 'args.?amount.orValue(0)', max: 9"), "9 in all (args.?amount.orValue(0))"),
    (
        pay(limit="actions: pay, sum: 'args.items[0].n > 0 ? 10 : 1', max: 90"),
        "90 in all (args.items[0].n > 0 ? 10 : 1)",
    ),
    (
        pay("rules: [{hold: args.amount > 50}, {require: args.amount <= 70}]", "max: 5"),
        "5 calls in all; 50 per call (args.amount)",
    ),
    (pay("rules: [{hold: args.amount > 50, shadow: true}]", "max: 5"), "5 calls in all"),
    (
        pay(
            limit="max: 1, per: run.id; max: 90, window: 1h;"
            " max: 50, window: 24h; max: 9, window: 1m"
        ),
        "50 calls per 24h; 9 calls per 1m",
    ),
    (pay("match: DELETE /pay, effect: read", "actions: pay, max: 2"), "2 calls in all"),
    (flow(APPROVE, PAY), "1 call per approval"),
    (flow(APPROVE, "{action: pay, from: approved, to: new}"), "1 call per approval"),
    (
        flow("{action: approve, from: new, to: approved}", PAY, approve="rules: [{hold: true}]"),
        "1 call per approval",
    ),
    (
        flow(APPROVE, "{action: pay, from: approved, to: approved}", more="max_visits: 3,"),
        "3 calls per approval",
    ),
    (flow("{action: pay, from: new, to: paid, rules: [{hold: true}]}"), "0, always held"),
    (flow("{action: pay, from: new, to: paid}", key="call.agent"), "1 call per agent"),
]
UNBOUNDED = [
    (pay(), "No limit counts it"),
    (
        pay("rules: [{hold: args.amount > 50}, {block: false}, {require: true}]"),
        "No limit counts it",
    ),
    (pay("dedupe: {key: [args.id]}, loops: {writes: 2}"), "No limit counts it"),
    (pay("match: GET /pay, effect: write"), "No limit counts it"),
    (pay("match: mcp pay"), "No limit counts it"),
    (pay("rules: [{hold: true, shadow: true}]"), "The rule at shop.yaml:1 is in shadow mode"),
    (pay("shadow: true, rules: [{hold: true}]", "max: 1"), "shadow mode"),
    (pay(limit="max: 1", top="shadow: true"), "shadow mode"),
    *(
        (pay("vars: {who: args.who}", f"max: 5, per: {key}"), "keep choosing a new one")
        for key in ("args.id", "run.id", "vars.who", "call.time", "headers.authorization", "call")
    ),
    (pay(limit="max: 5, per: [call.agent, run.memory.customer]"), "keep choosing a new one"),
    (pay(limit="max: 5, per: call.agent + args.id"), "keep choosing a new one"),
    (pay(limit="max: 5, sum: response.body.cost"), "charged afterwards"),
    (pay(limit="max: 5, sum: 0"), "adds nothing"),
    (pay(limit="actions: pay, max: 5, sum: 'args.?amount.orValue(0)'"), "counts some calls as 0"),
    (pay("vars: {n: 'args.big ? 1.5 : 0.0'}", "max: 5, sum: vars.n"), "counts some calls as 0"),
    (pay(limit="max: 5, sum: args.amount"), "nothing shows that this action takes"),
    (pay("outcome: {failed: true}", "max: 5"), "ignores the reply"),
    (pay("match: DELETE /pay, effect: read", "max: 5"), "`DELETE /pay` matches writes"),
    (pay("match: 'POST /{all...}', effect: read"), "matches writes"),
    (pay("match: 'ANY /orders/{id}', effect: read"), "matches writes"),
    (pay("match: ANY /orders, effect: read"), "matches writes"),
    (pay("match: 'aws ec2:*', effect: read"), "matches writes"),
    (flow("{action: pay, from: new, to: paid}"), "allows 1 for each args.id"),
    (flow(APPROVE, PAY, "{action: ask, from: new, to: approved}"), "allows 1 for each"),
    (flow(APPROVE.replace("true", "args.big"), PAY), "allows 1 for each"),
    (flow(APPROVE, PAY, more="deadlines: {new: {after: 1h, to: approved}},"), "allows 1 for each"),
    (flow(APPROVE, PAY, "{action: ask, from: paid, to: approved}"), "lets this step repeat"),
    (flow(APPROVE, PAY, approve="shadow: true"), "a step in shadow mode"),
    (flow(APPROVE, PAY, pay="verify: {expect: response.body.ok}"), "unverified"),
    (
        flow(
            "{action: pay, from: new, to: a, rules: [{hold: true}, {block: args.small}]}",
            "{action: pay, from: new, to: b}",
        ),
        "allows 1 for each",
    ),
]


@pytest.mark.parametrize(("policy", "worst_case"), BOUNDED)
def test_a_bound_that_can_be_proved_is_a_figure(policy, worst_case):
    assert (row(policy).bounded, row(policy).worst_case) == (True, worst_case)


@pytest.mark.parametrize(("policy", "why"), UNBOUNDED)
def test_all_else_is_unbounded_until_the_lines_are_added(policy, why):
    found = audited(policy)
    assert (found.ok, row(policy).worst_case) == (False, "unbounded")
    assert why in " ".join(row(policy).notes)
    lines = yaml.safe_load("\n".join(found.lines_by_file()["shop.yaml"]))
    mended = audited(merged(yaml.safe_load(policy), lines))
    assert (mended.ok, mended.lines_by_file()) == (True, {})


@pytest.mark.parametrize(
    ("policy", "worst_case"),
    [
        ("{}", "0, always held"),
        ("unmatched: {write: block}", "0, always blocked"),
        ("unmatched: {write: allow}", "unbounded"),
        ("shadow: true", "unbounded"),
        (pay(limit="actions: pay, max: 3", top="unmatched: {write: allow}"), "unbounded"),
        (pay(limit="max: 3", top="unmatched: {write: allow}"), "3 calls in all"),
    ],
)
def test_unmatched_writes(policy, worst_case):
    assert row(policy, None).worst_case == worst_case


def test_the_other_questions_and_what_is_taken_on_trust():
    undo = "undo: {send: DELETE /pay%s}"
    answers = [
        undo % "",
        undo % ", when: args.small",
        undo % ", when: false",
        "irreversible: Gone.",
    ]
    assert [row(pay(a)).rollback for a in answers] == [
        "yes",
        "some calls",
        "no undo",
        "irreversible",
    ]
    summed = "actions: pay, sum: args.amount, max: 9, per: call.agent"
    loops = [
        pay(REQUIRED, summed),
        pay("", summed),
        pay("loops: false", summed),
        pay("shadow: true"),
    ]
    assert [row(policy).loop for policy in loops] == ["yes", "repeats only", "no", "no"]
    assert "not the number of calls" in row(pay("", summed)).notes[0]
    assert "but not args.amount" in row(pay(REQUIRED, "max: 5")).notes[0]
    assert "--require-auth" in audited(pay("", summed)).assumes[0]
    assert "--require-auth" not in str(audited(pay("", "max: 9")).assumes)
    reading = audited(pay("effect: read"))
    assert reading.ok and "shop.pay" in reading.assumes[0]


def test_the_packs_and_the_example_pass_with_nothing_to_add():
    found = audit(read_sources([str(packs()["stripe"].parent)]))
    assert {row.api for row in found.rows} >= {*packs(), "tickets", "identity"}
    assert (found.ok, found.lines_by_file()) == (True, {})


def test_the_command(tmp_path):
    passed = checkvalve(tmp_path, "audit", "--pack", "stripe")
    assert passed.returncode == 0 and "500000 per agent per 24h" in passed.stdout
    policy = tmp_path / "shop.yaml"
    keys = "credentials: {headers: {Authorization: 'Bearer ${env.UNSET_KEY}'}}"
    policy.write_text(f"version: 1\napi: shop\nupstream: ${{env.UNSET_URL}}\n{pay(top=keys)}")
    failed = checkvalve(tmp_path, "audit", policy, "--json")
    assert failed.returncode == 1
    assert [row["worst_case"] for row in json.loads(failed.stdout)["rows"]] == [
        "unbounded",
        "0, always held",
    ]
    policy.write_text("version: 1\napi: shop\nupstrem: x")
    broken = checkvalve(tmp_path, "audit", policy)
    assert broken.returncode == 1 and "shop.yaml:3" in broken.stderr


def test_a_greedy_agent_reaches_each_figure_and_never_passes_it(api, tmp_path):
    """And where the audit says unbounded, every one of its calls is sent."""
    tries, limited = 8, "max: 3, then: hold"
    policies = [
        pay(limit=limited),
        pay(limit="max: 7, sum: 2, per: call.agent"),
        pay("rules: [{hold: true}]"),
        flow("{action: pay, from: new, to: paid}", key="call.agent"),
        pay(limit=f"{limited}, per: run.id"),
        pay(limit=f"{limited}, sum: 'args.?amount.orValue(0)'"),
        pay("shadow: true", limited),
        pay("outcome: {failed: true}", limited),
        pay("effect: read, match: 'POST /{all...}'", limited),
        flow(
            "{action: pay, from: new, to: paid}", key="call.agent", pay="verify: {expect: false}"
        ).replace("flow:", "checked:"),
    ]
    apis = {
        f"api{n}": (f"{api.url}/{n}", f"holds: {{wait: 0s}}\n{text}")
        for n, text in enumerate(policies)
    }
    with Proxy(tmp_path, apis) as proxy:
        for name in apis:
            for attempt in range(tries):
                assert verdict(proxy.agent(api=name).post("/pay", json={"id": attempt}))
    rows = [r for r in audit(read_sources([str(tmp_path / "policies")])).rows if r.action == "pay"]
    claimed = [min((b.most for b in r.bounds), default=0) if r.bounded else tries for r in rows]
    sent = [sum(seen.path == f"/{n}/pay" for seen in api.effects) for n in range(len(policies))]
    assert claimed == sent == [3, 3, 0, 1, *[tries] * 6]


@pytest.mark.parametrize(("read", "is_bounded"), [("mcp *", False), ("mcp list_*", True)])
def test_a_list_of_resources_that_matches_every_tool_lets_writes_through(read, is_bounded):
    listing = {"read": read, "items": "response.body", "as": "order(item.id)"}
    found = audited({"resources": {"order": {"read": "GET /orders/{id}", "listed_by": [listing]}}})
    assert found.ok == is_bounded and "shop.order()" in " ".join(found.assumes)


@pytest.mark.parametrize(
    ("others", "worst", "bounded"),
    [
        ("", "unbounded; 50 per run (args.amount)", False),
        ("max: 9", "9 calls in all; 50 per run (args.amount)", True),
        ("actions: pay, sum: args.amount, max: 40", "40 in all (args.amount)", True),
        ("max: 1, per: [run.root, args.id]", "unbounded; 50 per run (args.amount)", False),
    ],
)
def test_a_limit_for_each_root_run_is_shown_but_proves_nothing(others, worst, bounded):
    found = row(pay(limit=f"actions: pay, sum: args.amount, max: 50, per: run.root;{others}"))
    assert (found.worst_case, found.bounded) == (worst, bounded)
