"""Writes to one resource go in the order of their arrival."""

import json
from collections import Counter

import pytest

from tests.support.in_process import LocalProxy
from tests.support.proxy import call_id, message, verdict
from tests.support.stores import wait_for_calls
from tests.support.waiting import sleep, until

POLICY = """
holds: {wait: 0s}
breaker: false
loops: false
resources:
  order: {read: "GET /orders/{id}"}
actions:
  set:
    match: PATCH /orders/{id}
    state: {order: order(path.id)}
    rules: [{block: args.status == 'bad'}]
  both:
    match: POST /both
    state: {first: order(args.first), second: order(args.second)}
"""


def statuses(api):
    return [json.loads(seen.body)["status"] for seen in api.effects]


@pytest.mark.real
@pytest.mark.parametrize("outcome", ["applied", "failed"])
@pytest.mark.parametrize("pause", [0, 0.4, 1.1])
def test_a_late_write_does_not_pass_one_that_waited_behind_an_unknown_call(
    api, agent, proxy, outcome, pause
):
    path = f"/orders/{agent.run}"
    api.fail_next(after="drop")
    paid = agent.patch(path, json={"status": "paid"})
    packed = agent.patch(path, json={"status": "packed"})
    assert (verdict(paid), verdict(packed)) == ("unknown", "held")
    proxy.decide("resolve", call_id(paid), outcome=outcome)
    sleep(pause)
    assert verdict(agent.patch(path, json={"status": "shipped"})) == "allowed"
    assert statuses(api) == ["paid", "packed", "shipped"]


def test_many_held_behind_an_unknown_call_keep_their_order(api, agent, proxy):
    api.fail_next(after="drop")
    replies = [agent.patch("/orders/1", json={"status": n}) for n in range(12)]
    proxy.decide("resolve", call_id(replies[0]), outcome="applied")
    until(lambda: len(api.effects) == 12)
    assert statuses(api) == list(range(12))


def test_a_denied_waiter_is_out_of_the_way(api, agent, proxy):
    api.fail_next(after="drop")
    first, second, _ = (call_id(agent.patch("/orders/1", json={"status": n})) for n in range(3))
    proxy.decide("deny", second)
    proxy.decide("resolve", first, outcome="applied")
    assert verdict(agent.patch("/orders/1", json={"status": 3})) == "allowed"
    assert statuses(api) == [0, 2, 3]


@pytest.mark.real
def test_waiting_writes_are_served_first_come_first(api, agent, proxy, pool):
    gate, calls = api.gate_next(), []
    for n in range(12):
        calls.append(pool.submit(agent.patch, f"/orders/{agent.run}", json={"status": n}))
        wait_for_calls(proxy, agent.run, n + 1)
    gate.open()
    assert {verdict(call.result()) for call in calls} == {"allowed"}
    assert statuses(api) == list(range(12))


def test_a_write_to_two_busy_resources_is_not_starved(api, agent, proxy, pool):
    def keep_busy(order):
        for n in range(40):
            proxy.agent().patch(f"/orders/{order}", json={"status": n})

    busy = [pool.submit(keep_busy, order) for order in "aabb"]
    until(lambda: api.effects)
    reply = agent.post("/both", json={"first": "a", "second": "b", "status": "both"})
    for job in busy:
        job.result()
    assert verdict(reply) == "allowed" and statuses(api).index("both") < 80


def test_a_write_to_two_resources_has_its_place_at_both(api, agent, proxy):
    api.fail_next(after="drop")
    unknown = call_id(agent.patch("/orders/a", json={"status": "paid"}))
    early = agent.post("/both", json={"first": "a", "second": "b", "status": "early"})
    late = agent.patch("/orders/b", json={"status": "late"})
    assert (verdict(late), call_id(early) in message(late)) == ("held", True)
    proxy.decide("resolve", unknown, outcome="applied")
    assert verdict(agent.patch("/orders/b", json={"status": "late"})) == "replayed"
    assert statuses(api) == ["paid", "early", "late"]


def test_a_later_write_that_is_not_sent_passes_nobody(api, agent, proxy):
    api.fail_next(after="drop")
    unknown, _ = (call_id(agent.patch("/orders/1", json={"status": n})) for n in range(2))
    api.go_down()
    proxy.decide("resolve", unknown, outcome="applied")
    sleep(9)
    assert verdict(proxy.agent().patch("/orders/1", json={"status": 2})) == "unavailable"
    api.listen()
    sleep(30)
    assert statuses(api) == [0, 1]


def test_stalled_writes_are_passed_all_at_once_and_are_then_stale(world, local_api):
    api, policy = local_api, POLICY.replace("wait: 0s", "wait: 0s, release: retry")
    with LocalProxy(world, api, policy) as proxy:
        agent = proxy.agent()

        def write(status):
            return verdict(agent.patch("/orders/1", json={"status": status}))

        api.fail_next(after="drop")
        assert list(map(write, range(15))) == ["unknown"] + ["held"] * 14
        proxy.decide("resolve", proxy.queue()[0]["id"], outcome="applied")
        sleep(300)
        assert (write("bad"), write(1)) == ("blocked", "allowed")
        began = api.now()
        assert (write("late"), write("later"), write(2)) == ("allowed", "allowed", "stale")
        assert (statuses(api), api.now() - began < 6) == ([0, 1, "late", "later"], True)


def test_a_write_costs_the_same_in_a_long_queue(world, local_api, monkeypatch):
    def store_operations_per_write(agents):
        counts = Counter()
        with LocalProxy(world, local_api, POLICY) as proxy:
            for name in ("read", "commit", "members", "wait"):
                real = getattr(proxy.store, name)
                counted = lambda *a, real=real, **k: counts.update("n") or real(*a, **k)  # noqa: E731
                monkeypatch.setattr(proxy.store, name, counted)
            calls = []
            for n in range(agents):
                calls.append(world.submit(proxy.agent().patch, "/orders/1", json={"status": n}))
                sleep(0.0002)  # a twentieth of what a write takes
            assert {verdict(call.result()) for call in calls} == {"allowed"}
        return counts["n"] / agents

    assert store_operations_per_write(300) < 1.2 * store_operations_per_write(20)
