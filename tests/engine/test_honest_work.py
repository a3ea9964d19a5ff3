"""What is not refused, and what one caller cannot do to the others."""

import dataclasses
import gzip
import json

import pytest
from aiohttp import web

from checkvalve.history.trace.finding import trace
from checkvalve.history.trace.why import why
from tests.support.proxy import call_id, message, verdict
from tests.support.waiting import sleep

POLICY = r"""
holds: {wait: 0s}
unmatched: {write: allow}
resources:
  charge: {read: "GET /charges/{id}", watch: [refunded]}
actions:
  close: {match: "POST /close/{id}", state: {charge: charge(path.id)}}
  receive: {match: POST /receive, dedupe: false}
  ask: {match: POST /ask, rules: [{hold: true}]}
  each: {match: POST /each, rules: [{block: "args.items.exists(i, i < 0)"}]}
  summed: {match: POST /summed, rules: [{block: "sum(args.items.map(i, i)) < 0"}]}
  query: {match: graphql things}
  checked:
    match: POST /checked
    schema:
      properties:
        mail: {pattern: '^([a-z0-9]+[._-]?)+@[a-z]+$'}
        ahead: {pattern: '^(?=a)(a|aa)+$'}
        items: {maxItems: 3000, uniqueItems: true, items: {type: object}}
"""


def always(api, path, status=200, **headers):
    async def answer(request):
        return web.json_response({}, status=status, headers=headers)

    api.handlers[path] = answer


@pytest.mark.parametrize(
    ("method", "path", "status", "times"),
    [("POST", "/busy", 429, 15), ("POST", "/receive", 200, 15), ("GET", "/batch", 200, 105)],
)
@pytest.mark.parametrize(("pause", "last"), [(1, "allowed"), (0, "blocked")])
def test_waiting_is_no_loop(local_api, local_proxy, method, path, status, times, pause, last):
    always(local_api, path, status, **{"Retry-After": "1"})
    agent, verdicts = local_proxy.agent(), []
    for _ in range(times):
        verdicts.append(verdict(agent.request(method, path)))
        sleep(pause)
    assert verdicts[-1] == last


def test_a_slow_loop_with_a_write_in_it_is_still_stopped(local_api, local_proxy):
    always(local_api, "/bad", 400)
    agent = local_proxy.agent()
    for _ in range(12):
        agent.get("/batch")
        last = agent.post("/bad")
        sleep(5)
    assert verdict(last) == "blocked"


@pytest.mark.real
def test_one_runs_failures_trip_only_its_own_breaker(api, agent, proxy, door):
    always(api, "/broken", 500)
    assert [verdict(agent.get("/broken")) for _ in range(11)][-2:] == ["allowed", "unavailable"]
    assert verdict(proxy.agent(door).post("/things")) == "allowed"
    assert f"the breaker stops agent+{agent.run}" in proxy.log
    if door != "memory":
        assert 'breaker_trips_total{api="shop"} 1' in proxy.admin.get("/metrics").text


@pytest.mark.real
def test_plain_json_rpc_is_retried_under_the_callers_id(api, agent):
    async def answer(request):
        entries = reversed(await request.json())
        results = [
            f'{{"id": {e["id"]}, "result": {e["params"][0]}.10000000000000000001}}' for e in entries
        ]
        return web.Response(text=f"[{','.join(results)}]", content_type="application/json")

    def batch(*ids):
        return [
            {"jsonrpc": "2.0", "id": n, "method": "pay", "params": [at]} for at, n in enumerate(ids)
        ]

    api.handlers["/rpc"] = answer
    agent.post("/rpc", json=batch(1, 2))
    retry = agent.post("/rpc", json=batch("x", 4))
    assert [(r["id"], int(r["result"])) for r in retry.json()] == [("x", 0), (4, 1)]
    assert (len(api.requests), "10000000000000000001" in retry.text) == (1, True)


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [("POST", "/refunds", {"charge": "c", "amount": 1}), ("PATCH", "/charges/c", {"refunded": 1})],
)
@pytest.mark.parametrize(("outside_edit", "expected"), [(0, "allowed"), (5, "stale")])
def test_a_runs_own_write_moves_a_belief_that_it_did_not_name(
    api, agent, method, path, body, outside_edit, expected
):
    api.records["/charges/c"] = {"refunded": 0}
    agent.get("/charges/c")
    api.records["/charges/c"]["refunded"] += outside_edit
    agent.request(method, path, json=body)
    assert verdict(agent.post("/close/c")) == expected


def test_trace_names_the_write_that_could_not_be_known(local_api, local_proxy, world):
    agent, local_api.records["/charges/c"] = local_proxy.agent(), {"refunded": 0}
    agent.get("/charges/c")
    write = call_id(agent.post("/credits", json={"against": "c"}))
    agent.post("/notes")
    local_api.records["/charges/c"]["refunded"] = 1
    stale = call_id(agent.post("/close/c"))
    sheet = "\n".join(why(world.run(trace(local_proxy.store, stale))))
    assert f"Own write  {write}" in sheet and "charge: charge(args.against)" in sheet


@pytest.mark.parametrize(
    ("path", "body", "said"),
    [
        ("/checked", {"mail": "a" * 40}, "does not match"),
        ("/checked", {"ahead": "a" * 80 + "b"}, "has used up its 20 ms"),
        ("/checked", {"items": [{"n": n % 1999} for n in range(2000)]}, "non-unique"),
        ("/checked", {"items": [1] * 250_000}, "100000 JSON values; --max-values"),
        ("/checked", {"items": [{}] * 2_000_000}, "--max-values"),
        ("/each", {"items": [1] * 10_000}, "limit of 10,000 steps"),
        ("/summed", {"items": [1] * 5000}, "limit of 1,500 items"),
        ("/graphql", {"query": "{things {" + " a" * 50_000 + "}}"}, "tokens in a GraphQL query"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.real
def test_a_costly_request_is_judged_or_refused_by_name(api, agent, path, body, said):
    headers = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
    refused = agent.post(path, content=gzip.compress(json.dumps(body).encode()), headers=headers)
    assert (said in refused.text, api.requests) == (True, [])


def test_commas_in_a_text_are_no_values(api, agent):
    assert verdict(agent.post("/checked", json={"text": '\\",[{' * 60_000})) == "allowed"


@pytest.mark.parametrize(
    ("bound", "flag"), [({"holds": 3}, "holds"), ({"held_size": 4000}, "held")]
)
def test_holds_have_a_quota_for_each_agent(local_proxy, world, bound, flag):
    ctx, agent = local_proxy.engine.context, local_proxy.agent()
    ctx.bounds = dataclasses.replace(ctx.bounds, **bound)

    def ask(number, who=agent):
        return who.post("/ask", json={"n": number, "text": "x" * 1000})

    held = [ask(number) for number in range(3)]
    refused = world.map(ask, range(3, 6))
    assert [verdict(r) for r in held + refused] == ["held"] * 3 + ["unavailable"] * 3
    assert f"--max-{flag} raises it" in message(refused[0])
    assert (verdict(ask(0)), verdict(ask(9, local_proxy.agent(name="other")))) == ("held", "held")
    local_proxy.decide("deny", call_id(held[0]))
    assert verdict(ask(3)) == "held"
