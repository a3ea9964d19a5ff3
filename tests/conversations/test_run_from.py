"""Child runs from headers, traces and the requests that the agent's own server takes."""

import asyncio
import re
import sys
from pathlib import Path

import httpx
import pytest

from tests.conversations.serving import events, service
from tests.support.model import Model, Say
from tests.support.ports import free_port
from tests.support.proxy import Proxy, call_id, message, verdict
from tests.support.upstream import Api
from tests.support.waiting import until

TESTS = Path(__file__).parents[1]
POLICY = """
unmatched: {write: allow}
resources: {ticket: {read: "GET /tickets/{id}", watch: [status]}}
limits: {gifts: {actions: [gift], max: 2, per: run.root}}
actions:
  update: {match: "PATCH /tickets/{id}", state: {ticket: ticket(path.id)}}
  gift: {match: POST /gifts}
  pick: {match: POST /picks, remember: {pick: args.pick}}
  tell:
    match: POST /facts
    rules:
      - block: true
        reason: ${run.labels.team} ${run.writes} ${run.memory.?pick.orValue('none')}.
"""
SOURCES = ["header:X-Customer", "header:X-Session-Token", "baggage:user", "trace", "request"]


@pytest.fixture(scope="module")
def site(shared_api, upstream_tls, tmp_path_factory):
    context, ca = upstream_tls
    with Api(context) as secure, Api(context) as unguarded:
        notes = ("stdio", "command: ['*stdio_server.py*']\nunmatched: {write: allow}")
        policies = {"shop": (shared_api.url, POLICY), "safe": (secure.url, ""), "notes": notes}
        args = ["--upstream-ca", ca, *(f"--run-from={source}" for source in SOURCES)]
        with Proxy(tmp_path_factory.mktemp("runs"), policies, *args) as proxy:
            yield proxy, secure, unguarded


@pytest.mark.parametrize(
    ("headers", "child"),
    [
        ({"Checkvalve-Run": "a"}, r"\.a"),
        ({"Checkvalve-Run": "R"}, ""),
        ({"Checkvalve-Run": "R.a"}, r"\.a"),
        ({"x-customer": "cus_1", "baggage": "user=u"}, r"\.cus_1"),
        ({"X-Customer": "a.b@example.com"}, r"\.a-b@example-com-\w{16}"),
        ({"X-Session-Token": "hunter2"}, r"\.[0-9a-f]{16}"),
        ({"baggage": "k=v, user = u%31;p=1"}, r"\.u1"),
        ({"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}, r"\.a{32}"),
        ({"traceparent": "nonsense"}, ""),
    ],
)
def test_a_value_makes_a_child(site, api, headers, child):
    reply = site[0].agent("proxy", run="R").post("/notes", json={}, headers=headers)
    assert re.fullmatch(f"R{child}", site[0].item(call_id(reply))["run"])


def test_each_child_has_its_own_beliefs_and_retries(site, api):
    agent = site[0].agent()
    a, b, c = ({"headers": {"X-Customer": name}} for name in "abc")
    api.records["/tickets/1"] = {"status": "open"}
    agent.get("/tickets/1", **a)
    api.records["/tickets/1"] = {"status": "escalated"}
    agent.get("/tickets/1", **b)
    assert verdict(agent.patch("/tickets/1", json={"status": "closed"}, **a)) == "stale"
    api.records["/tickets/1"] = {"status": "waiting"}
    assert verdict(agent.patch("/tickets/1", json={"status": "done"}, **c)) == "allowed"
    for path, who in (("/credits", a), ("/notes", b), ("/credits", a)):
        agent.post(path, json={}, **who)
    assert [seen.path for seen in api.effects] == ["/tickets/1", "/credits", "/notes"]


def test_a_child_has_its_own_memory_and_counts_and_its_parents_labels_and_limits(site, api):
    proxy, agent = site[0], site[0].agent("proxy")
    a, b, c = {"X-Customer": "a"}, {"Checkvalve-Run": "b"}, {"baggage": "user=c"}
    proxy.admin.post(f"/v1/runs/{agent.run}/labels", json={"team": "red"}).raise_for_status()
    agent.post("/picks", json={"pick": "parent"})
    agent.post("/picks", json={"pick": "apple"}, headers=a)
    assert "red 1 apple." in message(agent.post("/facts", headers=a))
    assert "red 0 none." in message(agent.post("/facts", headers=b))
    gifts = [verdict(agent.post("/gifts", json=who, headers=who)) for who in (a, b, c)]
    assert gifts == ["allowed", "allowed", "blocked"]
    proxy.admin.post(f"/v1/runs/{agent.run}/freeze", json={}).raise_for_status()
    assert verdict(agent.post("/notes", json={}, headers={"X-Customer": "new"})) == "frozen"


@pytest.mark.parametrize(("kind", "calls"), [("wsgi", 2), ("asgi", 5), ("node", 4)])
def test_the_shims_follow_a_request(site, upstream_tls, threads, tmp_path, kind, calls):
    (proxy, secure, unguarded), port = site, free_port()
    (tmp_path / "tools.json").write_text("[]")
    (tmp_path / "note").write_text("")
    start = [sys.executable, TESTS / "conversations/plain_service.py", kind]
    start = ["node", TESTS / "node/plain_service.mjs"] if kind == "node" else start
    mcp = [sys.executable, TESTS / "support/stdio_server.py", tmp_path]
    command = [*start, port, secure.url, unguarded.url, *mcp]
    with service(proxy, kind, port, command, SSL_CERT_FILE=str(upstream_tls[1])) as url:

        def ask(number):
            return httpx.post(f"{url}/who{number}", trust_env=False, timeout=60).text

        assert [ask(0), *threads.map(ask, range(1, 4))] == ["done"] * 4

    def seen():
        found = ((re.search(r"/(who\d)/(\w+)", str(e)), e["run"]) for e in events(proxy, kind))
        return {(*named.groups(), run) for named, run in found if named}

    until(lambda: len(seen()) >= 4 * calls)
    assert len({(who, run) for who, _, run in seen()}) == len({run for *_, run in seen()}) == 4
    received = (tmp_path / "received").read_text() if calls > 2 else ""
    assert unguarded.requests
    assert "req_" not in f"{secure.requests} {unguarded.requests} {received}"


def test_a_crowded_run_is_reported_once_and_a_batch_is_not(api, tmp_path):
    with Proxy(tmp_path, {"shop": (api.url, POLICY)}) as proxy:
        batch, crowd = proxy.agent(), proxy.agent()
        for number in range(18):
            batch.post("/notes", json={"customer": f"cus_{number // 2}", "n": number})
            crowd.post("/notes", json={"customer": f"cus_{number % 6}", "n": number})
        until(lambda: "--run-from" in proxy.log)
        assert proxy.log.count("--run-from") == 1 and crowd.run in proxy.log
        assert "--run-from request" in proxy.cli("run", "--run", crowd.run, "true").stderr


def test_many_open_questions_to_a_model_are_reported(threads, tmp_path):
    all_open = asyncio.Barrier(5)

    async def script(asked):
        await all_open.wait()
        return Say("Hello.")

    def ask(number):
        messages = [{"role": "user", "content": f"I am customer {number}."}]
        return agent.post("/chat/completions", json={"messages": messages}).status_code

    policy = "transcript: openai\nactions: {ask: {match: POST /chat/completions, effect: read}}"
    with Model(script) as model, Proxy(tmp_path, {"model": (model.url, policy)}) as proxy:
        agent = proxy.agent()
        assert list(threads.map(ask, range(5))) == [200] * 5
        until(lambda: "--run-from request or --conversations" in proxy.log)
