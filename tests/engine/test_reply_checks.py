"""What is checked, shortened or metered in a reply."""

import json
import uuid

import pytest
from aiohttp import web

from tests.support.proxy import message, verdict
from tests.support.stores import events
from tests.support.waiting import until

POLICY = """
holds: {wait: 0s}
resources:
  charge:
    read: GET /charges/{id}
    invariants: [{expect: item.refunded <= 100, reason: "${item.refunded} is too much."}]
actions:
  refund:
    match: POST /refunds
    state: {charge: charge(args.charge)}
    verify:
      - expect: after.charge.refunded == state.charge.refunded + args.amount
        reason: The charge did not change as it should.
      - {expect: response.body.amount != 13, then: freeze}
    reconcile:
      read: GET /refunds?charge=${args.charge}
      found: response.body.data.filter(r, r.amount == args.amount)
  typed:
    match: [GET /typed, POST /typed, mcp typed, graphql typed]
    response_schema: {required: [id]}
  long:
    match: [GET /long, POST /long, mcp long]
    summary:
      name: ids
      value: "{'ids': response.body.rows.filter(r, r.open).map(r, r.id)}"
      preserves: [size(summary.ids) == size(response.body.rows)]
  tool: {match: [mcp tool, graphql tool]}
limits:
  tools: {actions: [tool], max: 2, per: run.id}
"""


def answer(api, path, **response):
    async def handler(request):
        return web.Response(**response)

    api.handlers[path] = handler


@pytest.fixture
def refund(api, agent):
    charge = uuid.uuid4().hex
    api.records[f"/charges/{charge}"] = {"refunded": 0}
    return lambda amount: agent.post("/refunds", json={"charge": charge, "amount": amount})


@pytest.mark.real
def test_a_success_that_changed_nothing_is_withheld_and_not_sent_again(api, agent, refund):
    assert verdict(refund(5)) == "allowed"
    answer(api, "/refunds", text='{"id": "made-up", "amount": 6}')
    for response in (refund(6), refund(5) and refund(6)):
        assert (response.status_code, verdict(response)) == (424, "unverified")
        assert "did not change as it should" in message(response) and "made-up" not in response.text
    assert [seen.method for seen in api.requests if seen.path == "/refunds"].count("POST") == 3
    assert verdict(agent.get("/x")) == "allowed"


@pytest.mark.parametrize(("amount", "why"), [(13, "amount != 13"), (101, "101 is too much")])
@pytest.mark.parametrize("reply_is_lost", [False, True])
def test_then_freeze_and_a_broken_invariant(api, agent, refund, amount, why, reply_is_lost):
    if reply_is_lost:
        api.fail_next(after="drop")
        refund(amount)
    assert why in message(refund(amount))
    assert (verdict(agent.get("/x")), len(api.writes)) == ("frozen", 1)


def test_state_that_cannot_be_read_back_leaves_it_unverified(api, refund, pool):
    gate = api.gate_next()
    call = pool.submit(refund, 5)
    gate.wait_until_reached()
    api.fail_next(method="GET", before=500)
    gate.open()
    assert verdict(call.result()) == "unverified"


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.real
def test_response_schema(api, proxy, method):
    for response, expected in [
        ({"text": '{"id": 1}'}, (200, "allowed")),
        ({"text": '{"other": "%s"}' % ("x" * 200_000)}, (424, "unverified")),
        ({"text": "<html>"}, (424, "unverified")),
        ({"body": b"x", "headers": {"Content-Encoding": "gzip"}}, (424, "unverified")),
        ({"text": "no", "status": 404}, (404, "allowed")),
    ]:
        answer(api, "/typed", **response)
        got = proxy.agent().request(method, "/typed")
        assert (got.status_code, verdict(got)) == expected


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.real
def test_a_summary_is_used_only_if_it_keeps_its_facts(api, proxy, method):
    for is_open in (True, False):
        full = {"rows": [{"id": 1, "open": True}, {"id": 2, "open": is_open}]}
        answer(api, "/long", text=json.dumps(full), headers={"ETag": '"full"', "X-Page": "1"})
        agent = proxy.agent()
        replies = [agent.request(method, "/long") for _ in "ab"]
        assert [reply.json() for reply in replies] == [{"ids": [1, 2]} if is_open else full] * 2
        assert (replies[0].headers["X-Page"], "ETag" in replies[0].headers) == ("1", not is_open)
        noted = until(
            lambda a=agent: [e["summary"] for e in events(proxy, a.run) if "summary" in e]
        )
        assert (noted[0]["name"], noted[0]["used"]) == ("ids", is_open)
        assert is_open or "size(summary.ids)" in noted[0]["lost"]


def tool_call(name, number=1):
    params = {"name": name, "arguments": {"n": number}}
    return {"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}


def test_limits_and_checks_cover_every_operation_of_a_request(api, agent):
    answer(api, "/graphql", text='{"data": {"a": 1}}')
    answer(api, "/mcp", text='{"jsonrpc": "2.0", "id": 1, "result": {}}')
    three = "mutation { a: tool(n: 1) b: tool(n: 2) c: tool(n: 3) }"
    assert verdict(agent.post("/graphql", json={"query": three})) == "blocked"
    both = agent.post("/graphql", json={"query": "mutation { a: tool typed }"})
    assert verdict(both) == "invalid" and "alone" in both.text
    assert verdict(agent.post("/graphql", json={"query": "mutation { typed }"})) == "unverified"
    assert verdict(agent.post("/graphql", json={"query": "mutation { a: tool }"})) == "allowed"
    assert [verdict(agent.post("/mcp", json=tool_call("tool", n))) for n in (1, 2)] == [
        "allowed",
        "blocked",
    ]


def sse(*bodies):
    return {
        "text": "".join(f"data: {json.dumps(b)}\n\n" for b in bodies),
        "content_type": "text/event-stream",
    }
