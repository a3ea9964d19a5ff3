"""Loops, the kill switch, regrounding, and a run's memory."""

import json

import pytest
from aiohttp import web

from tests.support.proxy import message, verdict

POLICY = """
holds: {wait: 0s}
unmatched: {write: allow}
loops: {reads: 20}
resources:
  doc: {read: "GET /docs/{id}"}
actions:
  edit: {match: "PUT /docs/{id}", state: {doc: doc(path.id)}}
  ask: {match: POST /ask, rules: [{hold: true}]}
  never: {match: POST /never, rules: [{block: true}]}
  beat: {match: GET /beat, loops: false}
  spin: {match: GET /spin, loops: {reads: 3, then: freeze}}
  log_in: {match: "GET /customers/{id}", remember: {seen: response.body.name}}
  serve:
    match: POST /serve
    rules:
      - require: args.customer == run.memory.?customer.orValue(args.customer)
      - require: args.customer == run.labels.?customer.orValue(args.customer)
      - block: run.memory.?seen.orValue('') == 'Mallory'
    remember: {customer: args.customer}
"""


def unchanging(api, *paths):
    async def same(request):
        return web.json_response({"ok": True})

    api.handlers |= dict.fromkeys(paths, same)


def test_honest_polling_passes(api, proxy):
    agent = proxy.agent()
    for progress in range(200):
        api.records["/job"] = {"progress": progress}
        assert verdict(agent.get("/job")) == "allowed"
    assert [verdict(agent.get("/job")) for _ in range(21)].count("allowed") == 19
    assert {verdict(agent.get("/beat")) for _ in range(30)} == {"allowed"}


@pytest.mark.real
def test_a_cycle_is_stopped_and_shown(api, agent):
    unchanging(api, "/a", "/b", "/c")
    replies = [
        agent.request(m, p)
        for _ in range(12)
        for m, p in [("GET", "/a"), ("POST", "/b"), ("POST", "/c")]
    ]
    assert list(map(verdict, replies)) == ["allowed"] * 30 + ["blocked"] * 6
    assert "[GET /a -> POST /b -> POST /c] 10 times" in message(replies[30])
    assert (len(api.requests), verdict(agent.post("/something-new"))) == (30, "allowed")


def test_cycles_of_up_to_8_calls(api, proxy):
    for length, stopped in ((8, True), (9, False)):
        agent = proxy.agent()
        replies = [agent.post("/never", json={"n": n}) for _ in range(11) for n in range(length)]
        assert ("in a loop" in message(replies[-1])) == stopped


def test_replays_count_and_waiting_does_not(api, agent):
    assert {verdict(agent.post("/ask")) for _ in range(15)} == {"held"}
    verdicts = [verdict(agent.post("/same")) for _ in range(11)]
    assert verdicts == ["allowed", *["replayed"] * 9, "blocked"]


def test_a_loop_can_freeze_and_resuming_starts_afresh(api, agent, proxy):
    assert [verdict(agent.get("/spin")) for _ in range(5)] == ["allowed"] * 3 + ["frozen"] * 2
    proxy.admin.post(f"/v1/runs/{agent.run}/resume").raise_for_status()
    assert verdict(agent.get("/spin")) == "allowed"


@pytest.mark.real
def test_a_freeze_stops_a_call_that_is_being_checked(api, agent, proxy, pool):
    gate = api.gate_next(method="GET")
    write = pool.submit(agent.put, "/docs/1", json={})
    gate.wait_until_reached()
    proxy.admin.post(f"/v1/runs/{agent.run}/freeze").raise_for_status()
    gate.open()
    assert (verdict(write.result()), api.writes) == ("frozen", [])


@pytest.mark.real
def test_memory_binds_a_run_and_its_children_to_one_customer(api, agent, proxy, pool):
    replies = list(pool.map(lambda c: agent.post("/serve", json={"customer": c}), "abcdef"))
    assert sorted(map(verdict, replies)) == ["allowed"] + ["blocked"] * 5
    bound = json.loads(api.effects[0].body)["customer"]
    child = proxy.agent(run=f"{agent.run}.1")
    assert [verdict(child.post("/serve", json={"customer": c})) for c in ("z", bound)] == [
        "blocked",
        "allowed",
    ]


def test_only_a_call_that_succeeded_is_remembered(api, agent):
    api.fail_next(before=400)
    agent.post("/serve", json={"customer": "a"})
    agent.get("/customers/1")
    assert verdict(agent.post("/serve", json={"customer": "b"})) == "allowed"
    api.records["/customers/1"] = {"name": "Mallory"}
    agent.get("/customers/1")
    assert verdict(agent.post("/serve", json={"customer": "b", "n": 2})) == "blocked"


@pytest.mark.real
def test_labels_that_are_given_at_once_are_all_kept(proxy, pool):
    agent, labels = proxy.agent(), {f"label{n}": "x" for n in range(8)}
    agent.get("/beat")
    path = f"/v1/runs/{agent.run}"
    list(pool.map(lambda name: proxy.admin.post(f"{path}/labels", json={name: "x"}), labels))
    assert proxy.admin.get(path).json()["labels"] == labels
