"""What a guarded write asks of a far upstream, and which of that the agent waits for."""

import asyncio

import pytest
from aiohttp import web

from checkvalve.engine.state import keys
from checkvalve.engine.state.ledger import LEASE
from checkvalve.store.sqlite import SqliteStore
from tests.support.proxy import message, verdict
from tests.support.waiting import sleep

TRIP = 0.1
POLICY = """
holds: {wait: 0s}
breaker: false
resources:
  charge: {read: "GET /charges/{id}", watch: [refunded]}
  node: {read: "GET /nodes/{id}"}
actions:
  unasked:
    match: POST /refunds
    when: has(args.unasked)
    state: {charge: charge(args.charge)}
    reconcile:
      read: GET /refunds?charge=${args.charge}
      found: response.body.data.filter(r, r.?unasked.orValue('') == args.unasked)
      before: false
  by_state:
    match: POST /refunds
    when: has(args.by_state)
    state: {charge: charge(args.charge)}
    reconcile:
      read: GET /refunds?charge=${state.charge.id}
      found: &equal response.body.data.filter(r, r.amount == args.amount)
  keyed: {match: POST /refunds, when: has(args.keyed), upstream_key: Idempotency-Key}
  nearby: {match: POST /refunds, when: has(args.nearby)}
  refund:
    match: POST /refunds
    state: {charge: charge(args.charge)}
    reconcile: {read: "GET /refunds?charge=${args.charge}", found: *equal}
  edit: {match: "PUT /charges/{id}", state: {charge: charge(path.id)}}
  link:
    match: POST /link
    state: {a: "node('a')", left: node(state.a.left), b: "node('b')", right: node(state.a.right)}
"""


@pytest.fixture
def api(local_api):
    near = local_api.open

    async def far(*request):
        await asyncio.sleep(TRIP / 2)
        response = await near(*request)
        await asyncio.sleep(TRIP / 2)
        return response

    local_api.open = far
    local_api.records["/charges/c"] = {"id": "c", "refunded": 0}
    return local_api


@pytest.fixture
def agent(api, local_proxy):
    agent = local_proxy.agent()
    agent.get("/charges/c")
    api.requests.clear()
    return agent


@pytest.fixture
def trips(world):
    def trips(call, *args, **options):
        began = world.loop.time()
        assert verdict(call(*args, **options)) == "allowed"
        return round((world.loop.time() - began) / TRIP)

    return trips


def refund(agent, amount, **extra):
    return agent.post("/refunds", json={"charge": "c", "amount": amount, **extra})


def asked(api):
    sleep(1)
    return sorted(f"{seen.method} {seen.path}" for seen in api.requests)


def gate_the_read_after(api, world, agent):
    write = api.gate_next()
    first = world.submit(refund, agent, 1)
    write.wait_until_reached()
    read = api.gate_next("before", method="GET", path="/charges/c")
    write.open()
    assert verdict(first.result()) == "allowed"
    read.wait_until_reached()
    return read


def test_state_and_reconcile_take_two_round_trips(api, agent, trips):
    assert trips(refund, agent, 1) == 2
    assert asked(api) == ["GET /charges/c", "GET /charges/c", "GET /refunds", "POST /refunds"]
    assert trips(refund, agent, 2) == 2


def test_a_read_back_that_needs_the_state_follows_it(agent, trips):
    assert trips(refund, agent, 1, by_state=True) == 3


def test_entries_wait_only_for_those_that_they_name(api, agent, trips):
    api.records |= {f"/nodes/{name}": {"left": "l", "right": "r"} for name in "ablr"}
    assert trips(agent.post, "/link", json={}) == 3
    assert asked(api) == [*(f"GET /nodes/{name}" for name in "ablr"), "POST /link"]


def test_a_read_back_beside_the_re_fetch_rules_older_items_out(api, agent):
    api.refund("c", 20)
    agent.get("/charges/c")
    api.fail_next(before="drop")
    assert [verdict(refund(agent, 20)) for _ in range(2)] == ["unknown", "unknown"]


def test_it_is_made_again_after_a_slow_re_fetch(api, local_proxy, world):
    agent, gate = local_proxy.agent(), api.gate_next(method="GET", path="/charges/c")
    api.fail_next(before="drop")
    first = world.submit(refund, agent, 20)
    sleep(1)
    api.refund("c", 20)  # someone else's
    gate.open()
    assert [verdict(first.result()), verdict(refund(agent, 20))] == ["unknown", "unknown"]


def test_before_false_saves_that_read_and_still_finds_the_effect(api, agent):
    api.fail_next(after="drop")
    assert verdict(refund(agent, 1, unasked="k")) == "unknown"
    assert "/refunds" not in [seen.path for seen in api.requests if seen.method == "GET"]
    assert (verdict(refund(agent, 1, unasked="k")), len(api.effects)) == ("replayed", 1)


def test_the_upstreams_key_takes_the_place_of_every_read_back(api, local_proxy):
    agent = local_proxy.agent()
    api.fail_next(before="drop")
    assert [verdict(refund(agent, 1, keyed=True)) for _ in range(2)] == ["unknown", "allowed"]
    assert asked(api) == ["POST /refunds"] * 2
    assert len({dict(seen.headers)["Idempotency-Key"] for seen in api.requests}) == 1


def test_a_write_with_no_state_reads_the_store_once(api, local_proxy, monkeypatch):
    agent, reads, read = local_proxy.agent(), [], SqliteStore.read
    refund(agent, 1, nearby=True)
    monkeypatch.setattr(SqliteStore, "read", lambda *args: reads.append(args[1]) or read(*args))
    assert verdict(refund(agent, 2, nearby=True)) == "allowed"
    of_the_call = [names for names in reads if any(n.startswith("belief:") for n in names)]
    assert [keys.loop(agent.run) in names for names in of_the_call] == [True]


@pytest.mark.parametrize("extra", [{}, {"nearby": True}])
def test_a_runs_next_write_waits_for_its_belief_to_move(api, agent, extra):
    replies = [refund(agent, 1), refund(agent, 2, **extra), refund(agent, 3)]
    assert list(map(verdict, replies)) == ["allowed"] * 3
    sleep(1)
    api.records["/charges/c"]["refunded"] = 60
    assert "was 6 and is now 60" in message(refund(agent, 4))


def test_another_runs_write_waits_too_and_is_not_taken_in(api, agent, local_proxy, world):
    read = gate_the_read_after(api, world, agent)
    other = world.submit(refund, local_proxy.agent(), 2)
    sleep(LEASE / 2)
    assert len(api.effects) == 1
    read.open()
    assert verdict(other.result()) == "allowed"
    assert "was 1 and is now 3" in message(refund(agent, 4))


def test_a_read_that_outlasts_the_lock_moves_no_belief(api, agent, local_proxy, world):
    read = gate_the_read_after(api, world, agent)
    assert verdict(refund(local_proxy.agent(), 2)) == "allowed"
    read.open()
    sleep(1)
    assert "was 0 and is now 3" in message(refund(agent, 4))


def test_the_runs_own_later_read_is_not_overwritten(api, agent, world):
    read = gate_the_read_after(api, world, agent)
    agent.get("/charges/c")
    api.records["/charges/c"]["refunded"] = 50
    read.open()
    assert "was 1 and is now 50" in message(refund(agent, 4))


@pytest.mark.parametrize(
    ("differs", "reads"), [({}, 1), ({"id": "d"}, 2), ({"more": 1}, 2), ({"refunded": "5"}, 2)]
)
def test_a_reply_that_is_the_resource_saves_the_read_after(api, agent, differs, reads):
    charge = api.records["/charges/c"]

    async def handle(request):
        if request.method == "GET":
            return web.json_response(charge)
        charge.update(await request.json())
        return web.json_response(charge | differs)

    api.handlers["/charges/c"] = handle
    agent.put("/charges/c", json={"refunded": 5})
    assert asked(api).count("GET /charges/c") == reads
    assert verdict(agent.put("/charges/c", json={"refunded": 6})) == "allowed"


def test_resends_keep_the_first_key_and_do_not_prolong_its_life(api, local_proxy):
    agent = local_proxy.agent()
    body = {"charge": "c", "keyed": True}
    for key, hours in ("a", 0), ("b", 12), ("c", 12):
        sleep(hours * 3600)
        api.fail_next(before="drop")
        reply = agent.post("/refunds", json=body, headers={"Idempotency-Key": key})
        assert verdict(reply) == "unknown"
    assert [dict(seen.headers)["Idempotency-Key"] for seen in api.requests] == ["a", "a"]
