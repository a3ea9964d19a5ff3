import uuid

import pytest

from tests.support.proxy import call_id, message, verdict
from tests.support.waiting import sleep

POLICY = """
holds: {wait: 0s}
unmatched: {write: allow}
loops: false
actions:
  pay: {match: POST /pay, vars: {cents: args.amount}}
  gift: {match: POST /gift}
  ping: {match: POST /ping}
  wipe: {match: POST /wipe}
  export: {match: GET /export}
limits:
  spend: {actions: [pay], sum: vars.cents, max: 100, per: run.id}
  gifts: {actions: shop.gift, sum: args.amount, max: 100, per: args.to, window: 24h, then: hold}
  pings: {actions: [ping], max: 2, per: [run.id, call.agent], window: 2s}
  wipes: {actions: [wipe], max: 1, per: run.id, then: freeze}
  exports: {actions: [export], max: 3, per: run.id}
  writes: {max: 30, per: run.id}
"""


def pay(agent, amount):
    return agent.post("/pay", json={"amount": amount, "n": uuid.uuid4().hex})


@pytest.mark.real
def test_no_race_overshoots_a_sum(api, agent, pool):
    replies = list(pool.map(lambda _: pay(agent, 30), range(25)))
    assert (sorted(map(verdict, replies)), len(api.effects)) == (
        ["allowed"] * 3 + ["blocked"] * 22,
        3,
    )
    refusal = message(pay(agent, 10.5))
    assert "shop.spend is 100" in refusal and "90 is used, and this call adds 10.5" in refusal
    assert verdict(pay(agent, 10)) == "allowed"


@pytest.mark.real
def test_a_failed_call_gives_its_share_back_and_an_unknown_one_keeps_it(api, agent, proxy):
    api.fail_next(before=400)
    pay(agent, 100)
    api.fail_next(before="drop")
    unknown = pay(agent, 100)
    assert (verdict(unknown), verdict(pay(agent, 1))) == ("unknown", "blocked")
    proxy.decide("resolve", call_id(unknown), outcome="failed")
    assert verdict(pay(agent, 100)) == "allowed"


def test_a_replay_is_not_charged(agent):
    assert [verdict(agent.post("/pay", json={"amount": 60})) for _ in "ab"] == [
        "allowed",
        "replayed",
    ]


def test_the_window_slides(api, proxy):
    agent = proxy.agent()
    verdicts = [verdict(agent.post("/ping", json={"n": n})) for n in range(3)]
    sleep(2.1)
    assert verdict(agent.post("/ping", json={"n": 2})) == "allowed"
    assert verdicts == ["allowed", "allowed", "blocked"]


def test_an_approval_lifts_the_limit_and_the_call_still_counts(api, agent, proxy):
    to = uuid.uuid4().hex
    held = agent.post("/gift", json={"to": to, "amount": 500})
    assert (verdict(held), verdict(agent.post("/gift", json={"to": to, "amount": 1}))) == (
        "held",
        "allowed",
    )
    assert proxy.decide("approve", call_id(held))["state"] == "applied"
    assert "501 is used" in message(agent.post("/gift", json={"to": to, "amount": 2}))


def test_then_freeze(api, agent):
    verdicts = [verdict(agent.post("/wipe", json={"n": n})) for n in (1, 2)]
    assert [*verdicts, verdict(agent.get("/anything"))] == ["allowed", "frozen", "frozen"]


def test_a_limit_with_no_actions_counts_every_write_and_a_named_read_counts(api, agent, pool):
    api.records["/export"] = {}
    reads = pool.map(lambda _: verdict(agent.get("/export")), range(10))
    writes = pool.map(lambda n: verdict(agent.post("/other", json={"n": n})), range(35))
    assert (list(reads).count("allowed"), list(writes).count("allowed")) == (3, 30)
    assert (len(api.requests), verdict(agent.get("/other"))) == (33, "allowed")


@pytest.mark.parametrize(
    "body", [{"to": "a", "amount": a} for a in (-1, "5", True, None)] + [{"to": None, "amount": 1}]
)
def test_a_bad_sum_or_key_blocks_and_names_the_limit(api, proxy, body):
    response = proxy.agent().post("/gift", json=body)
    assert (verdict(response), "shop.gifts" in message(response), api.writes) == (
        "blocked",
        True,
        [],
    )
