"""In shadow mode every call arrives as it was sent, and the log says what would have happened."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from checkvalve.history.source import open_log
from tests.support.proxy import Proxy, call_id, verdict
from tests.support.redis_server import RedisServer

GUARDS = """
holds: {wait: 0s}
resources:
  doc: {read: "GET /docs/{id}", watch: [title], precondition: etag}
actions:
  edit:
    match: PATCH /docs/{id}
    schema: {properties: {title: {type: string}}}
    state: {doc: doc(path.id)}
    upstream_key: Idempotency-Key
    rules:
      - {block: args.title == 'bad', reason: That is bad.}
      - {hold: args.title == 'ask'}
    verify: {expect: args.title != 'ruin', then: rollback}
    summary: {value: "'short'"}
    undo: {send: "PATCH /docs/${path.id}", json: {title: "${state.doc.title}"}}
    SHADOW
  pay: {match: POST /pay, loops: {writes: 2, then: freeze}, SHADOW}
  peek: {match: GET /secret, rules: [{hold: true}], SHADOW}
  ship: {match: POST /ship, SHADOW}
  tried:
    match: POST /tried
    rules:
      - {block: args.missing == 1, shadow: true}
      - {block: args.n > 1, shadow: true}
      - {block: args.n > 2}
limits:
  once: {actions: pay, max: 2, per: run.id, then: freeze}
workflows:
  order: {key: run.id, initial: new, transitions: [{action: ship, from: new, to: shipped}]}
"""
POLICY = GUARDS.replace("SHADOW", "shadow: true")


@pytest.fixture
def logged(proxy, monkeypatch):
    monkeypatch.setenv("CHECKVALVE_HOME", str(proxy.home))

    def logged(run):
        with open_log() as log:
            return list(log.export(run=run))

    return logged


def would(events):
    return [event["shadow"]["verdict"] for event in events if "shadow" in event]


def test_each_guard_is_recorded_and_none_is_enforced(proxy, api, agent, logged):
    api.records["/docs/1"] = {"title": "first"}
    agent.get("/docs/1")
    bodies = [{"title": title} for title in ("fine", "fine", "fine", "bad", "ask", 7, "ruin")]
    replies = [agent.patch("/docs/1", json=body) for body in bodies]
    api.records["/docs/1"] = {"title": "theirs"}
    replies.append(agent.patch("/docs/1", json={"title": "late"}))
    broken = {"content": b"{", "headers": {"Content-Type": "application/json"}}
    replies.append(agent.patch("/docs/1", **broken))
    replies += [agent.post("/ship", json={"n": n}) for n in (1, 2)]
    replies += [agent.post("/pay", json={"n": n}) for n in (1, 2, 3, 3, 3)]
    assert agent.get("/secret").status_code == 404

    assert [reply.json() for reply in replies] == [{"effect": n + 1} for n in range(16)]
    assert {verdict(reply) for reply in replies} == {"allowed"} and not proxy.queue(agent.run)
    assert [json.loads(seen.body) for seen in api.effects[:7]] == bodies
    assert not any(s.header("If-Match") or s.header("Idempotency-Key") for s in api.effects)
    assert verdict(agent.get("/docs/1")) == "allowed"
    assert would(logged(agent.run)) == [
        *("replayed", "replayed", "blocked", "held", "invalid", "unverified", "stale", "invalid"),
        *("blocked", "frozen", "frozen", "frozen", "held"),
    ]


def test_a_shadowed_rule_is_recorded_beside_the_enforced_ones(api, agent, logged):
    replies = [agent.post("/tried", json={"n": n}) for n in (2, 3)]
    assert list(map(verdict, replies)) == ["allowed", "blocked"] and len(api.effects) == 1
    fired = [
        [(f["name"], f["shadow"]) for f in e["fired"]] for e in logged(agent.run) if "fired" in e
    ]
    shadowed = [("shop.tried#1", True), ("shop.tried#2", True)]
    assert fired == [shadowed, [*shadowed, ("shop.tried#3", False)]]
    assert verdict(agent.post("/other")) == "held"


def test_an_operator_can_still_roll_the_run_back(proxy, api, agent):
    api.records["/docs/1"] = {"title": "first"}
    made = call_id(agent.patch("/docs/1", json={"title": "bad"}))
    report = proxy.admin.post(f"/v1/runs/{agent.run}/rollback").json()
    assert [(call["id"], call["status"]) for call in report["calls"]] == [(made, "undone")]
    broken = {"content": b"{", "headers": {"Content-Type": "application/json"}}
    assert {verdict(agent.post("/pay")), verdict(agent.patch("/docs/1", **broken))} == {"frozen"}
    assert api.records["/docs/1"] == {"title": "first"} and len(api.effects) == 2


def test_a_whole_server_in_shadow_is_not_in_the_way_even_without_its_store(api, tmp_path):
    policies = {"shop": (api.url, GUARDS.replace("SHADOW", "shadow: false"))}
    with (
        RedisServer(tmp_path / "redis") as redis,
        Proxy(tmp_path, policies, "--shadow", "--max-body=1KiB", redis=redis.url) as proxy,
    ):
        agent = proxy.agent()
        replies = [agent.post("/other"), agent.post("/tried", json={"n": 9, "pad": "x" * 5000})]
        redis.kill()
        replies += [agent.post("/other"), agent.post("/tried", json={"n": 9})]
        redis.start()
    assert [reply.json() for reply in replies] == [{"effect": n + 1} for n in range(4)]


def test_a_body_that_overload_cut_short_is_not_sent_in_shadow_mode(api, tmp_path):
    limits = ("--shadow", "--max-body=64KiB", "--max-buffered=128KiB")
    with Proxy(tmp_path, {"shop": (api.url, "")}, *limits) as proxy:
        agent, gate = proxy.agent(), api.gate_next()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(agent.post, "/first", content=b"x" * 60_000)
            gate.wait_until_reached()
            try:
                reply = agent.post("/second", content=iter([b"y" * 60_000]))
            finally:
                gate.open()
    assert (verdict(reply), [seen.path for seen in api.writes]) == ("unavailable", ["/first"])
