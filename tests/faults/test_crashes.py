"""Processes that are slow, killed, paused or told to stop."""

import signal
import time

import httpx
import pytest

from checkvalve.engine.recovery import SWEEP_EVERY
from checkvalve.engine.state.ledger import LEASE
from tests.faults.fleet import (
    PATIENCE,
    caught,
    children,
    history,
    meanwhile,
    only_redis,
    only_sqlite,
    same_agent,
)
from tests.support.proxy import call_id, verdict
from tests.support.stores import events
from tests.support.waiting import accepts, until

POLICY = """
holds: {wait: 0s}
unmatched: {write: allow}
resources:
  charge: {read: "GET /charges/{id}", watch: [refunded]}
actions:
  refund:
    match: POST /refunds
    state: {charge: charge(args.charge)}
    rules:
      - {block: args.amount > 100 - state.charge.refunded, reason: Too little is left.}
      - {hold: args.amount > 90, reason: A person must agree.}
"""


def refund(agent, charge, amount):
    return agent.post("/refunds", json={"charge": charge, "amount": amount})


def refunds(api):
    return sorted((made["charge"], made["amount"]) for made in api.refunds)


class Midway:
    """Three calls that one server is in the middle of: unsent, sent, and approved but unsent."""

    def __init__(self, api, proxy):
        for charge in ("unsent", "sent", "approved"):
            api.records[f"/charges/{charge}"] = {"refunded": 0}
        self.agent = agent = proxy.agent(timeout=PATIENCE)
        self.held = call_id(refund(agent, "approved", 95))
        self._gates = [
            api.gate_next(method="GET", path="/charges/unsent"),
            api.gate_next(path="/refunds"),
            api.gate_next(method="GET", path="/charges/approved"),
        ]
        self.unsent = caught(self._gates[0], refund, agent, "unsent", 60)
        self.sent = caught(self._gates[1], refund, agent, "sent", 60)
        caught(self._gates[2], proxy.decide, "approve", self.held)

    def wait_until_taken_over(self, successor):
        """Returns the unknown call's id."""
        wanted = {"abandoned", "unknown", "applied"}
        until(lambda: wanted <= {event["kind"] for event in events(successor)}, PATIENCE)
        (item,) = successor.queue()
        assert (item["kind"], item["args"]["charge"]) == ("unknown", "sent")
        return item["id"]

    def open_gates(self):
        for gate in self._gates:
            gate.open()


def test_an_equal_post_waits_for_a_first_that_outlasts_its_lease(api, fleet):
    owner, other = fleet.start_two()
    agent, gate = owner.agent(timeout=PATIENCE), api.gate_next()
    first = caught(gate, agent.post, "/things", json={})
    time.sleep(LEASE + 2 * SWEEP_EVERY)
    again = meanwhile(same_agent(agent, other).post, "/things", json={})
    fleet.wait_for_calls(agent.run, 2)
    gate.open()
    replies = [first.result(), again.result()]
    assert list(map(verdict, replies)) == ["allowed", "replayed"]
    assert (replies[1].json(), len(api.writes)) == ({"effect": 1}, 1)
    assert history(other, call_id(replies[0])) == ["sending", "applied"]


@pytest.mark.parametrize(
    ("fleet", "heir"), [("redis", "a live replica"), ("sqlite", "a restart")], indirect=["fleet"]
)
def test_the_calls_of_a_killed_server_move_on(api, fleet, heir, record_property):
    victim, successor = fleet.start_two() if heir == "a live replica" else [fleet.start()] * 2
    calls = Midway(api, victim)
    killed_at = time.monotonic()
    victim.stop(signal.SIGKILL)
    calls.open_gates()
    if successor is victim:
        victim.start()
    unknown = calls.wait_until_taken_over(successor)
    record_property("seconds_to_recover", round(time.monotonic() - killed_at, 1))
    assert isinstance(calls.sent.exception(), httpx.TransportError)
    assert refunds(api) == [("approved", 95), ("sent", 60)]

    agent = same_agent(calls.agent, successor)
    assert verdict(refund(agent, "approved", 95)) == "replayed"
    retry = refund(agent, "sent", 60)
    assert (retry.status_code, verdict(retry), call_id(retry)) == (428, "unknown", unknown)
    assert successor.cli("queue", "resolve", unknown, "--applied").returncode == 0
    assert (refund(agent, "sent", 60).status_code, successor.queue()) == (424, [])
    assert verdict(refund(agent, "sent", 5)) == verdict(refund(agent, "unsent", 60)) == "allowed"
    assert refunds(api) == [("approved", 95), ("sent", 5), ("sent", 60), ("unsent", 60)]


def test_a_paused_server_cannot_undo_what_its_successor_did(api, fleet):
    sleeper, successor = fleet.start_two()
    calls, process = Midway(api, sleeper), sleeper.processes()[0]
    fleet.pause(process)
    calls.open_gates()
    unknown = calls.wait_until_taken_over(successor)
    successor.decide("resolve", unknown, outcome="failed")
    assert verdict(refund(successor.agent(), "unsent", 70)) == "allowed"

    process.resume()
    assert verdict(calls.unsent.result()) == "unavailable"
    assert verdict(calls.sent.result()) == "allowed"
    assert sleeper.stop() == 0  # so it has done all that it was going to
    assert refunds(api) == [("approved", 95), ("sent", 60), ("unsent", 70)]
    assert history(successor, unknown) == ["sending", "unknown", "failed", "late_reply"]
    assert history(successor, calls.held)[-2:] == ["sending", "applied"]


@only_redis
def test_a_paused_server_with_no_successor_does_not_send_on_old_checks(api, fleet):
    proxy = fleet.start()
    calls, process = Midway(api, proxy), proxy.processes()[0]
    fleet.pause(process)
    calls.open_gates()
    time.sleep(LEASE + SWEEP_EVERY)
    for charge in ("unsent", "approved"):
        api.records[f"/charges/{charge}"]["refunded"] = 100
    process.resume()
    assert verdict(calls.unsent.result()) == "unavailable"
    until(lambda: proxy.item(calls.held)["state"] == "refused")
    until(lambda: proxy.item(call_id(calls.sent.result()))["state"] == "applied")
    assert refunds(api) == [("sent", 60)]


@pytest.mark.parametrize(("fleet", "workers"), [("sqlite", 1), ("redis", 2)], indirect=["fleet"])
def test_sigterm_lets_writes_in_flight_finish(api, fleet, workers):
    proxy = fleet.start("--workers", workers)
    if workers > 1:
        fleet.pause(proxy.processes()[0])  # so that the other worker takes the calls
    gates, writes = [], []
    for door in ("gateway", "proxy"):
        gates.append(api.gate_next())
        writes.append(caught(gates[-1], proxy.agent(door).post, "/things", json={}))
    proxy.processes()[0].resume()
    proxy.process.terminate()
    until(lambda: not accepts(proxy.port("gateway")) and not accepts(proxy.port("proxy")))
    for gate in gates:
        gate.open()
    replies = [write.result() for write in writes]
    assert [reply.json() for reply in replies] == [{"effect": 1}, {"effect": 2}]
    assert proxy.process.wait(PATIENCE) == 0
    assert [history(proxy, call_id(reply)) for reply in replies] == [["sending", "applied"]] * 2


@only_sqlite
def test_killed_children_are_started_again(api, fleet):
    proxy = fleet.start("--workers", 2)
    main, *killed = proxy.processes()
    for child in killed:
        child.kill()
    until(
        lambda: len({*children(proxy, "interceptor"), *children(proxy, "gateway")} - {*killed}) == 3
    )
    assert verdict(proxy.agent("proxy").post("/things", json={})) == "allowed"
    fleet.pause(main)  # only the new worker is left to answer
    assert verdict(proxy.agent().post("/things", json={})) == "allowed"
    assert len(api.effects) == 2


@only_sqlite
def test_a_write_outlives_its_interceptor(api, fleet):
    proxy = fleet.start()
    agent, gate = proxy.agent("proxy"), api.gate_next()
    first = caught(gate, agent.post, "/things", json={})
    children(proxy, "interceptor")[0].kill()
    assert isinstance(first.exception(), httpx.TransportError)
    gate.open()
    retry = agent.post("/things", json={})
    assert (verdict(retry), retry.json(), len(api.writes)) == ("replayed", {"effect": 1}, 1)


@only_sqlite
def test_a_worker_that_finishes_for_a_killed_server_does_not_block_the_restart(api, fleet):
    proxy = fleet.start("--workers", 2)
    agent, gate = proxy.agent(timeout=PATIENCE), api.gate_next()
    fleet.pause(proxy.processes()[0])
    write = caught(gate, agent.post, "/things", json={})
    proxy.process.kill()
    proxy.process.wait()
    until(lambda: not accepts(proxy.port("gateway")) and not accepts(proxy.port("proxy")))
    proxy.start()
    gate.open()
    assert verdict(write.result()) == "allowed"
    assert (verdict(same_agent(agent, proxy).post("/things", json={})), len(api.writes)) == (
        "replayed",
        1,
    )
