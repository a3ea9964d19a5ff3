"""Writes whose reply was lost, and how each is settled."""

import time

import pytest
from aiohttp import web

from tests.support.proxy import call_id, message, verdict
from tests.support.waiting import until

POLICY = """
timeout: 2s
holds: {wait: 0s}
breaker: false
unmatched: {write: allow}
resources:
  charge: {read: "GET /charges/{id}", watch: [refunded]}
actions:
  unlocked:
    match: POST /refunds
    when: has(args.unlocked)
    reconcile: &read_back
      read: GET /refunds?charge=${args.charge}
      found: response.body.data.filter(r, r.amount == args.amount && r.created >= call.sent_at - 5)
  settling:
    match: POST /refunds
    when: has(args.settle)
    reconcile: {<<: *read_back, settle: 1s}
  refund:
    match: POST /refunds
    state: {charge: charge(args.charge)}
    rules: [{block: args.amount > 100 - state.charge.refunded, reason: Too little is left.}]
    reconcile: *read_back
  close:
    match: PATCH /tickets/{id}
    reconcile:
      read: GET /tickets/${path.id}
      found: "[response.body].filter(t, t.status == args.status)"
  risky:
    match: PATCH /charges/{id}
    idempotent: true
    state: {charge: charge(path.id)}
    rules: [{hold: true}]
  set: {match: "PUT /flags/{id}", idempotent: true}
  edit: {match: "PUT /charges/{id}", idempotent: true, state: {charge: charge(path.id)}}
  keyed: {match: POST /keyed, upstream_key: Request-Key}
  chatty:
    match: POST /chatty
    outcome:
      applied: response.body.ok
      failed: "!response.body.ok && response.body.error != 'fatal'"
  busy: {match: POST /busy, outcome: {failed: response.status == 503}}
"""


@pytest.fixture
def charge(api):
    """A new id for each test, as an unknown call keeps its resource locked."""
    name = f"c{time.monotonic_ns()}"
    api.records[f"/charges/{name}"] = {"refunded": 0}
    return name


def refund(agent, charge, amount, **extra):
    return agent.post("/refunds", json={"charge": charge, "amount": amount, **extra})


@pytest.mark.parametrize("fault", ["drop", 500])
@pytest.mark.real
def test_a_retry_gets_what_the_read_back_found(api, agent, proxy, charge, fault):
    agent.get(f"/charges/{charge}")
    api.fail_next(after=fault)
    assert verdict(refund(agent, charge, 60)) == "unknown"
    retry = refund(agent, charge, 60)
    assert (verdict(retry), retry.json(), len(api.writes)) == ("replayed", api.refunds[0], 1)
    assert (proxy.queue(agent.run), verdict(refund(agent, charge, 5))) == ([], "allowed")


def test_read_backs_go_on_in_the_background_after_an_error(api, proxy, charge):
    gate = api.gate_next()
    first = refund(proxy.agent(), charge, 60)
    assert (first.status_code, verdict(first)) == (504, "unknown")
    api.fail_next(method="GET", path="/refunds", before=500)
    until(lambda: proxy.item(call_id(first))["state"] == "applied")
    assert "answered 500" in proxy.item(call_id(first))["evidence"]
    gate.open()


@pytest.mark.real
def test_a_late_reply_settles_the_call(api, agent, proxy):
    gate = api.gate_next()
    first = agent.post("/slow", json={})
    assert (first.status_code, proxy.queue(agent.run)[0]["kind"]) == (504, "unknown")
    gate.open()
    until(lambda: not proxy.queue(agent.run))
    assert (agent.post("/slow", json={}).json(), len(api.writes)) == ({"effect": 1}, 1)


@pytest.mark.parametrize("earlier", ["through the proxy", "by someone else", "with no baseline"])
@pytest.mark.parametrize("landed", [True, False])
def test_an_earlier_refund_of_the_same_amount_is_not_mistaken(api, proxy, charge, earlier, landed):
    agent = proxy.agent()
    if earlier == "by someone else":
        api.refund(charge, 20)
    else:
        refund(agent, charge, 20, note="first")
    if earlier == "with no baseline":
        api.fail_next(method="GET", path="/refunds", before=500)
    api.fail_next(**{"after" if landed else "before": "drop"})
    refund(agent, charge, 20)
    retry = refund(agent, charge, 20)
    if landed:
        assert (verdict(retry), retry.json()) == ("replayed", api.refunds[1])
    else:
        assert (verdict(retry), len(api.refunds)) == ("unknown", 1)


def test_an_item_that_a_call_in_flight_may_have_made_is_not_taken(api, proxy, charge, pool):
    agent = proxy.agent()
    api.fail_next(before="drop")
    refund(agent, charge, 20, unlocked="lost")
    gate = api.gate_next()
    other = pool.submit(refund, agent, charge, 20, unlocked="landed")
    gate.wait_until_reached()
    assert "another open call" in message(refund(agent, charge, 20, unlocked="lost"))
    gate.open()
    other.result()
    assert verdict(refund(agent, charge, 20, unlocked="lost")) == "unknown"


def test_finding_nothing_means_failed_only_after_settle(api, agent, proxy, charge):
    api.fail_next(before="drop")
    first = refund(agent, charge, 20, settle=True)
    assert verdict(refund(agent, charge, 20, settle=True)) == "unknown"
    until(lambda: proxy.item(call_id(first))["state"] == "failed")
    assert (verdict(refund(agent, charge, 20, settle=True)), len(api.effects)) == ("allowed", 1)


@pytest.mark.parametrize(("outcome", "ends"), [("applied", "refused"), ("failed", "applied")])
@pytest.mark.real
def test_50_is_held_while_60_of_100_is_unknown(api, agent, proxy, charge, outcome, ends):
    api.fail_next(before="drop")
    first = call_id(refund(agent, charge, 60))
    second = refund(proxy.agent(), charge, 50)
    assert (verdict(second), first in message(second)) == ("held", True)
    assert proxy.admin.post(f"/v1/queue/{call_id(second)}/approve").status_code == 409
    if outcome == "applied":
        api.records[f"/charges/{charge}"]["refunded"] = 60
    proxy.decide("resolve", first, outcome=outcome)
    until(lambda: proxy.item(call_id(second))["state"] == ends)
    assert api.records[f"/charges/{charge}"]["refunded"] == (60 if outcome == "applied" else 50)


def test_an_idempotent_call_is_resent_for_a_retry_and_a_failed_resend_proves_nothing(api, agent):
    api.fail_next(after="drop")
    api.fail_next(before=409)
    replies = [agent.put("/flags/a", json={"on": True}) for _ in range(4)]
    assert list(map(verdict, replies)) == ["unknown", "unknown", "allowed", "replayed"]
    assert (len(set(map(call_id, replies))), len(api.writes)) == (1, 3)


def test_a_resend_is_judged_on_fresh_state(api, agent, charge):
    path = f"/charges/{charge}"
    agent.get(path)
    api.fail_next(before="drop")
    agent.put(path, json={"refunded": 1})
    api.records[path]["refunded"] = 99
    retry = agent.put(path, json={"refunded": 1})
    assert (verdict(retry), len(api.writes)) == ("unknown", 1)
    assert "is now 99" in message(retry)
    agent.get(path)
    assert verdict(agent.put(path, json={"refunded": 1})) == "allowed"


@pytest.mark.parametrize("first_key", [{}, {"Request-Key": "first"}])
def test_a_resend_goes_under_the_first_attempts_key(api, agent, first_key):
    api.fail_next(after="drop")
    first = agent.post("/keyed", json={}, headers=first_key)
    assert verdict(agent.post("/keyed", json={}, headers={"Request-Key": "second"})) == "allowed"
    keys = [seen.header("Request-Key") for seen in api.writes]
    assert keys == [first_key.get("Request-Key", call_id(first))] * 2


@pytest.mark.parametrize(
    ("faults", "statuses"),
    [([500] * 3, [500, 428, 428]), (["drop", 500, 500], [502, 500, 428]), ([503] * 3, [503] * 3)],
)
def test_a_500_that_comes_again_under_one_key_stops_the_retries(api, agent, faults, statuses):
    for fault in faults:
        api.fail_next(after=fault)
    replies = [agent.post("/keyed", json={}) for _ in faults]
    assert [(r.status_code, verdict(r)) for r in replies] == [(s, "unknown") for s in statuses]
    assert all("Stop retrying" in message(r) for r in replies if r.status_code == 428)
    assert verdict(agent.post("/keyed", json={})) == "allowed"  # it was not stored after all
    assert [seen.header("Request-Key") for seen in api.writes] == [call_id(replies[0])] * 4


@pytest.mark.parametrize(
    ("body", "verdicts"),
    [
        ({"ok": True}, ["allowed", "replayed"]),
        ({"ok": False, "error": "no"}, ["allowed", "allowed"]),
        ({"ok": False, "error": "fatal"}, ["unknown", "unknown"]),
        ({"surprise": 1}, ["unknown", "unknown"]),
    ],
)
def test_outcome_conditions_read_the_reply(api, agent, body, verdicts):
    async def answer(request):
        return web.json_response(body)

    api.handlers["/chatty"] = answer
    assert [verdict(agent.post("/chatty", json={})) for _ in "ab"] == verdicts
    assert len(api.writes) == max(1, verdicts.count("allowed"))


@pytest.mark.parametrize(
    ("path", "status", "again"),
    [
        *[("/plain", status, "replayed") for status in (201, 301, 303)],
        *[("/plain", status, "allowed") for status in (307, 308, 400, 429)],
        *[("/plain", status, "unknown") for status in (300, 500, 503)],
        *[("/busy", 503, "allowed"), ("/busy", 400, "unknown"), ("/busy", 200, "replayed")],
    ],
)
def test_what_a_status_proves(api, proxy, path, status, again):
    agent = proxy.agent()
    api.fail_next(before=status)
    assert agent.post(path, json={}).status_code == status
    assert verdict(agent.post(path, json={})) == again


def test_an_item_that_a_resolved_call_may_have_made_is_not_taken(api, proxy, charge):
    agent = proxy.agent()
    api.fail_next(before="drop")
    refund(agent, charge, 20, unlocked="lost")
    api.fail_next(after="drop")
    proxy.decide(
        "resolve", call_id(refund(agent, charge, 20, unlocked="landed")), outcome="applied"
    )
    assert verdict(refund(agent, charge, 20, unlocked="lost")) == "unknown"


def test_an_item_that_another_action_made_is_not_taken(api, proxy, charge):
    agent = proxy.agent()
    api.fail_next(before="drop")
    refund(agent, charge, 20, unlocked="lost")
    refund(agent, charge, 20)
    assert verdict(refund(agent, charge, 20, unlocked="lost")) == "unknown"


def test_a_second_update_of_one_record_is_read_back_too(api, agent, charge):
    path = f"/tickets/{charge}"
    api.records[path] = {"id": 1, "status": "new"}
    for status in ("open", "closed"):
        api.fail_next(after="drop")
        agent.patch(path, json={"status": status})
        assert agent.patch(path, json={"status": status}).json() == {"id": 1, "status": status}
    assert len(api.writes) == 2


def test_an_approval_does_not_cover_a_resend_on_changed_state(api, agent, proxy, charge):
    path = f"/charges/{charge}"
    held = call_id(agent.patch(path, json={"refunded": 1}))
    api.fail_next(before="drop")
    proxy.decide("approve", held)
    api.records[path]["refunded"] = 99
    assert (verdict(agent.patch(path, json={"refunded": 1})), len(api.writes)) == ("unknown", 1)
