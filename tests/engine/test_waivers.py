import pytest

from checkvalve.authoring.audit.report import audit
from checkvalve.core.run_sources import Dividing
from checkvalve.engine.admin.views import WaiverView
from checkvalve.policy.sources import Source
from tests.commands.review.calls import bearer
from tests.support.proxy import call_id, verdict
from tests.support.waiting import sleep

POLICY = """
holds: {wait: 0s}
redact: [iban]
resources:
  charge: {read: "GET /charges/{id}", watch: [refunded]}
actions:
  pay:
    match: POST /pay
    rules:
      - {hold: true, reason: Pay?}
      - {hold: args.n >= 1000, approvals: 2}
      - {block: args.n < 0}
  wire: {match: POST /wire, rules: [{hold: true, reviewers: [dana]}]}
  once: {match: POST /once, dedupe: {window: 1h, then: hold}}
  capped: {match: POST /capped}
  pick: {match: POST /picks, remember: {n: args.n}}
  refund: {match: POST /refunds, state: {charge: charge(args.charge)}, rules: [{hold: true}]}
limits:
  cap: {actions: [capped], max: 1, then: hold}
"""


@pytest.fixture
def agent(proxy, request):
    return proxy.agent(name=request.node.originalname[:40])


@pytest.fixture
def ask(proxy, agent):
    def ask(action="shop.pay", by=None, **more):
        order = {"action": action, "agent": agent.name, "for": "1h", "note": "Incident.", **more}
        return proxy.admin.post("/v1/waivers", json=order, headers=by and token(proxy, by))

    return ask


def token(proxy, name):
    return bearer(proxy.admin.post("/v1/tokens", json={"reviewer": name}).json()["token"])


def pay(agent, n, **more):
    return verdict(agent.post("/pay", json={"n": n, **more}))


@pytest.mark.real
def test_calls_at_once_use_it_exactly_as_often_as_it_allows(api, agent, proxy, ask, pool):
    waiver = ask(uses=3).json()["id"]
    verdicts = list(pool.map(lambda n: pay(agent, n), range(12)))
    assert (verdicts.count("allowed"), verdicts.count("held"), len(api.effects)) == (3, 9, 3)
    (shown,) = [w for w in proxy.admin.get("/v1/waivers?all=1").json() if w["id"] == waiver]
    assert (shown["used"], shown["state"]) == (3, "used up")


def test_it_covers_only_its_scope_and_its_time(api, agent, proxy, ask):
    proxy.admin.post(f"/v1/runs/{agent.run}/labels", json={"team": "a"})
    ask(run=agent.run, when="args.n < 10 && run.labels.team == 'a' && headers['x-a'] == 'b'")
    child = proxy.agent(name=agent.name, run=f"{agent.run}.child")
    others = proxy.agent(run=agent.run), proxy.agent(name=agent.name, run=f"{agent.run}2")
    assert pay(agent, 0) == "held"  # the condition fails, as there is no such header
    for each in (agent, child, *others):
        each.headers["X-A"] = "b"
    assert [pay(agent, 1), pay(child, 2), pay(agent, 1)] == ["allowed", "allowed", "replayed"]
    assert {pay(agent, 10), pay(agent, 0), *(pay(other, 3) for other in others)} == {"held"}
    sleep(3600)
    assert (pay(agent, 4), len(api.effects), proxy.admin.get("/v1/waivers").json()) == (
        "held",
        2,
        [],
    )


def test_it_lifts_nothing_but_a_hold(api, agent, proxy, ask):
    for action in ("pay", "once", "refund", "capped"):
        ask(f"shop.{action}").raise_for_status()
    assert pay(agent, -1) == "blocked"
    assert [verdict(agent.post("/once")) for _ in "ab"] == ["allowed", "held"]
    api.records["/charges/c"] = {"refunded": 0}
    agent.get("/charges/c")
    api.records["/charges/c"] = {"refunded": 5}
    assert verdict(agent.post("/refunds", json={"charge": "c", "amount": 1})) == "stale"
    agent.get("/charges/c")
    api.fail_next(after="drop")
    sent = [agent.post("/refunds", json={"charge": "c", "amount": n}) for n in (2, 2, 3)]
    assert list(map(verdict, sent)) == ["unknown", "unknown", "held"]
    assert {verdict(agent.post("/capped", json={"n": n})) for n in range(2)} == {"allowed"}
    proxy.admin.post(f"/v1/runs/{agent.run}/freeze")
    assert (pay(agent, 1), len(api.effects)) == ("frozen", 4)


def test_it_needs_the_authority_of_the_hold(api, agent, proxy, ask):
    assert {ask("shop.wire", by).status_code for by in (None, "erik")} == {409}
    ask(reviewer="zoe")  # the admin token proves no name
    made = ask(by="ann").json()
    assert (made["needs"], pay(agent, 1), pay(agent, 1000)) == (["1 reviewer"], "allowed", "held")
    url = f"/v1/waivers/{made['id']}"
    for headers in (None, token(proxy, "ANN")):
        assert proxy.admin.post(f"{url}/approve", headers=headers).status_code == 409
    ask(by="Ann")
    assert pay(agent, 1001) == "held"
    proxy.admin.post(f"{url}/approve", headers=token(proxy, "bob")).raise_for_status()
    assert pay(agent, 1002) == "allowed"
    proxy.admin.post(f"{url}/revoke").raise_for_status()
    assert pay(agent, 1003) == "held"
    ask(by="carol", uses=1)  # with Ann's second one
    assert (pay(agent, 1004), pay(agent, 1005), len(api.effects)) == ("allowed", "held", 3)


def test_a_use_is_in_the_trace_and_a_secret_in_its_condition_is_not_shown(agent, proxy, ask):
    made = ask(when="args.iban == 'DE893704'").json()
    call = call_id(agent.post("/pay", json={"n": 1, "iban": "DE893704"}))
    steps = proxy.admin.get(f"/v1/trace/{call}").json()[0]["steps"]
    assert [step["kind"] for step in steps] == ["waived", "sending", "applied"]
    assert (steps[0]["waiver"], steps[0]["note"]) == (made["id"], "Incident.")
    logged = b"".join(entry.value for entry in proxy.world.run(proxy.store.log()))
    assert b"waiver_created" in logged and b"DE893704" not in logged
    assert made["when"] == "args.iban == ***"


@pytest.mark.parametrize(
    "when",
    [
        "args.payees.exists(p, p.iban == '893704x')",
        "args.payee == {'iban': '893704x'}",
        "args.iban == 893704u",
    ],
)
def test_a_secret_is_not_shown_however_the_condition_names_it(proxy, ask, when):
    made = ask(when=when)
    logged = b"".join(entry.value for entry in proxy.world.run(proxy.store.log()))
    assert "***" in made.json()["when"] and "893704" not in made.json()["when"]
    assert b"893704x" not in logged and b"893704u" not in logged


@pytest.mark.parametrize(
    ("given", "hint"),
    [
        ({"for": ""}, "--for 2h"),
        ({"for": "0s"}, "more than 0s"),
        ({"for": "soon"}, "24h or 7d"),
        ({"action": "shop.pya"}, "Did you mean 'shop.pay'?"),
        ({"action": "pay"}, "Did you mean 'shop.pay'?"),
        ({"when": "args.n <"}, "does not compile"),
        ({"when": ""}, "does not compile"),
        ({"when": "1 + 1"}, "true or false"),
        ({"when": "state.charge.ok"}, "no state.charge"),
        ({"agent": ""}, "agent's name"),
        ({"uses": 0}, "from 1"),
        ({"uses": "3"}, "uses"),
        ({"note": " "}, "needs a reason"),
        ({"amount": 5}, "no field 'amount'"),
    ],
)
def test_a_bad_one_is_refused_with_a_hint(proxy, ask, given, hint):
    reply = ask(**given)
    assert reply.status_code == 400 and hint in reply.json()["error"]
    assert proxy.admin.get("/v1/waivers?all=1").json() == []


def test_audit_counts_those_in_force(proxy, ask):
    def worst():
        source = Source(
            "shop.yaml", f"version: 1\napi: shop\nupstream: http://127.0.0.1:9{POLICY}".encode()
        )
        granted = [WaiverView(**each) for each in proxy.admin.get("/v1/waivers").json()]
        rows = {row.action: row.worst_case for row in audit([source], granted).rows}
        return rows["pay"], rows["capped"]

    assert worst() == ("0, always held", "1 call in all")
    for action in ("shop.pay", "shop.capped"):
        ask(action, uses=5)
    assert worst() == ("5 calls in all", "1 call in all; and 5 waived calls")
    for action in ("shop.pay", "shop.capped"):
        ask(action)
    assert worst() == ("unbounded", "unbounded")


def test_its_condition_sees_only_the_memory_that_a_rule_would(local_proxy):
    local_proxy.engine.context.dividing = Dividing(("header:X-Customer",))
    agent = local_proxy.agent()
    order = {"action": "shop.pay", "when": "args.n == run.memory.n", "for": "1h", "note": "Picked."}
    local_proxy.admin.post("/v1/waivers", json=order).raise_for_status()
    agent.post("/picks", json={"n": 1})
    agent.headers["X-Customer"] = "ann"
    assert pay(agent, 1) == "held"  # that was picked in the parent run
    agent.post("/picks", json={"n": 2})
    assert pay(agent, 2) == "allowed"


def test_a_waived_call_that_meets_a_401_fails_as_usual(api, agent, proxy, ask):
    ask()
    api.fail_next(before=401)
    reply = agent.post("/pay", json={"n": 1})
    assert (reply.status_code, proxy.queue(agent.run)) == (401, [])
    assert (pay(agent, 1), len(api.effects)) == ("allowed", 1)
