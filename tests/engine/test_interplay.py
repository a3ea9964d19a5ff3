"""Where workflows, checks and memory meet holds, batches, streams and each other."""

import pytest
from aiohttp import web

from tests.support.proxy import call_id, verdict
from tests.support.waiting import sleep, until

POLICY = """
holds: {wait: 0s}
resources:
  doc: {read: "GET /docs/{id}", watch: [v], must_read: 1h}
  order: {read: "GET /orders/{id}", invariants: [{expect: item.n >= 0}]}
  user: {read: "GET /users/{id}"}
actions:
  classify: {match: POST /classify}
  approve: {match: POST /approve}
  start: {match: POST /start}
  finish: {match: mcp finish}
  look: {match: GET /look, remember: {customer: args.customer}}
  customer:
    match: GET /customers/{id}
    rules: [{require: "run.memory.?who.orValue(path.id) == path.id"}]
    remember: {who: path.id}
  bad: {match: [mcp bad, graphql bad], verify: {expect: "false"}}
  bad_read: {match: mcp bad_read, effect: read, verify: {expect: "false"}}
  costly: {match: mcp costly}
  typed: {match: GET /typed, response_schema: {properties: {note: {pattern: "^a$"}}}}
  open: {match: "GET /docs/{id}"}
  edit: {match: "PUT /docs/{id}", state: {doc: doc(path.id)}}
  remove: {match: "DELETE /orders/{id}", state: {o: order(path.id), u: user(state.o.user)}}
limits:
  cost: {actions: [costly], max: 100, sum: response.body.used}
workflows:
  access:
    key: args.ticket
    initial: new
    transitions:
      - {action: classify, from: [new, classified], to: classified, remember: {days: args.days}}
      - {action: approve, from: classified, to: approved, rules: [{hold: true}]}
  job:
    key: args.job
    initial: idle
    transitions:
      - {action: start, from: idle, to: working}
      - {action: finish, from: working, to: done}
    deadlines: {working: {after: 3s}}
  review:
    key: path.id
    initial: new
    transitions: [{action: open, from: [new, seen], to: seen}]
"""


def tool(name, number=1, /, **args):
    params = {"name": name, "arguments": args}
    return {"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}


def sent(api, path):
    return sum(request.path == path for request in api.requests)


def test_an_approval_does_not_outlast_what_the_machine_remembered(api, proxy):
    agent = proxy.agent()
    agent.post("/classify", json={"ticket": "t", "days": 1})
    held = call_id(agent.post("/approve", json={"ticket": "t"}))
    agent.post("/classify", json={"ticket": "t", "days": 30})
    assert (proxy.decide("approve", held)["state"], sent(api, "/approve")) == ("held", 0)
    assert (proxy.decide("approve", held)["state"], sent(api, "/approve")) == ("applied", 1)


def test_a_step_is_sent_again_after_a_person_sets_the_machine_back(proxy):
    agent = proxy.agent()
    agent.post("/start", json={"job": "j"})
    change = {"key": "j", "state": "idle", "by": "me", "note": ""}
    proxy.admin.post("/v1/workflows/job", json=change).raise_for_status()
    verdicts = [verdict(agent.post("/start", json={"job": "j"})) for _ in range(2)]
    assert verdicts == ["allowed", "replayed"]


def test_a_quiet_unknown_step_enters_the_queue_at_the_deadline(api, proxy):
    async def failing(_):
        result = {"isError": True, "content": []}
        return web.json_response({"jsonrpc": "2.0", "id": 1, "result": result})

    api.handlers["/mcp"] = failing
    agent = proxy.agent()
    agent.post("/start", json={"job": "q"})
    step = call_id(agent.post("/mcp", json=tool("finish", job="q")))
    (item,) = until(lambda: [item for item in proxy.queue() if item["id"] == step])
    assert item["state"] == "unknown"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        *(("/mcp", [tool(n), tool(n, 2, n=2)]) for n in ("bad", "bad_read", "costly")),
        ("/graphql", [{"query": "{ bad }"}, {"query": "{ other }"}]),
        ("/graphql", {"query": "{ other bad }"}),
    ],
)
def test_a_checked_or_charged_call_cannot_share_a_request(api, proxy, path, body):
    before = sent(api, path)
    reply = proxy.agent().post(path, json=body)
    assert (verdict(reply), sent(api, path)) == ("invalid", before)
    assert "alone" in reply.text


def test_a_schema_refusal_quotes_nothing_of_the_reply(api, proxy):
    api.records["/typed"] = {"note": "SECRET"}
    reply = proxy.agent().get("/typed")
    assert (verdict(reply), "SECRET" in reply.text) == ("unverified", False)
    assert "properties.note.pattern" in reply.text


def test_overlapping_reads_bind_a_run_to_one_value(api, proxy, pool):
    api.records.update({"/customers/1": {"n": 1}, "/customers/2": {"n": 2}})
    agent, gate = proxy.agent(), api.gate_next(method="GET", path="/customers/1")
    first = pool.submit(agent.get, "/customers/1")
    gate.wait_until_reached()
    second = pool.submit(agent.get, "/customers/2")
    sleep(0.5)
    gate.open()
    assert [verdict(first.result()), verdict(second.result())] == ["allowed", "blocked"]
    api.records["/customers/1"] = {"n": 3}
    assert agent.get("/customers/1").json() == {"n": 3}


def test_a_read_that_cannot_remember_is_not_sent(api, proxy):
    assert (verdict(proxy.agent().get("/look")), sent(api, "/look")) == ("blocked", 0)


def test_a_read_that_is_a_step_counts_as_a_read(api, proxy):
    api.records["/docs/1"], agent = {"v": 1}, proxy.agent()
    assert verdict(agent.put("/docs/1", json={"v": 2})) == "stale"
    agent.get("/docs/1")
    assert verdict(agent.put("/docs/1", json={"v": 2})) == "allowed"


def test_invariants_survive_the_deletion_of_a_link(api, proxy):
    api.records.update({"/orders/1": {"n": 1, "user": "u"}, "/users/u": {}})
    assert verdict(proxy.agent().delete("/orders/1")) == "allowed"
