"""MCP messages that no SDK would write, and replies that no healthy server would give."""

import asyncio
import json
import time

import pytest
from aiohttp import web

from checkvalve.wire.protocols.sse import EventReader
from tests.support.proxy import Proxy, call_id, hang_up, verdict
from tests.support.stores import wait_for_calls
from tests.support.upstream import Gate
from tests.support.waiting import until

POLICY = """
holds: {wait: 0s}
actions:
  wipe: {match: mcp wipe, rules: [{block: true, reason: No wiping.}]}
  note: {match: mcp note, dedupe: {ignore: [sent]}}
  clean: {match: mcp clean, outcome: {failed: response.error}}
  ask: {match: mcp ask, rules: [{hold: true}]}
  rest: {match: POST /rest}
"""
MODERN = {"MCP-Protocol-Version": "2026-07-28"}


def call(name, number=1, **arguments):
    params = {"name": name, "arguments": arguments}
    return {"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}


def answer_with(api, outcome):
    async def answer(request):
        body = await request.json()
        replies = [
            {"jsonrpc": "2.0", "id": entry["id"], **outcome(entry)}
            for entry in (reversed(body) if isinstance(body, list) else [body])
        ]
        data = replies if isinstance(body, list) else replies[0]
        return web.json_response(data, headers={"Mcp-Session-Id": "first"})

    api.handlers["/mcp"] = answer


def echo(entry):
    return {"result": {"content": [], "structuredContent": entry["params"]["arguments"]}}


def text_of(response):
    assert response.status_code == 200 and response.json()["result"]["isError"]
    return response.json()["result"]["content"][0]["text"]


def test_a_replay_has_the_callers_id_and_no_other_session(api, agent):
    answer_with(api, echo)
    agent.post("/mcp", json=call("note", 1, a=1, sent=1), headers={"Mcp-Session-Id": "first"})
    again = call("note", "two", a=1, sent=2)
    again["params"]["_meta"] = {"progressToken": 9}
    replay = agent.post("/mcp", json=again, headers=MODERN)
    assert (verdict(replay), replay.json()["id"], len(api.requests)) == ("replayed", "two", 1)
    assert replay.json()["result"]["resultType"] == "complete"
    assert "Mcp-Session-Id" not in replay.headers


def test_a_batch_is_judged_and_replayed_as_a_whole(api, agent):
    answer_with(api, echo)
    refused = agent.post("/mcp", json=[call("note", 1), call("wipe", 2)])
    assert (verdict(refused), api.requests) == ("blocked", [])
    assert [(r["id"], r["result"]["isError"]) for r in refused.json()] == [(1, True), (2, True)]
    agent.post("/mcp", json=[call("note", 1, a=1), call("note", 2, a=2)])
    replay = agent.post("/mcp", json=[call("note", 7, a=1), call("note", 8, a=2)])
    assert [(r["id"], r["result"]["structuredContent"]["a"]) for r in replay.json()] == [
        (7, 1),
        (8, 2),
    ]
    assert verdict(agent.post("/mcp", json=[call("note", 1), call("note", 2)])) == "invalid"
    assert len(api.requests) == 1


def test_malformed_messages_are_invalid_in_json_rpc(api, agent):
    broken = agent.post("/mcp", content=b"{", headers={"Content-Type": "application/json"})
    assert (broken.status_code, broken.json()["error"]["code"]) == (400, -32700)
    for body in (
        *([], "text", {"method": "ping", "id": 1}, {"jsonrpc": "2.0", "id": 1}),
        {**call("note"), "id": None},
        {**call("note"), "Method": "ping"},
        {**call("note"), "params": {"name": "note", "Name": "wipe"}},
        {**call("note"), "params": {"name": "note", "arguments": []}},
        [call("note", 1, a=1), call("note", 1, a=2)],
    ):
        response = agent.post("/mcp", json=body)
        assert (verdict(response), '"jsonrpc":"2.0"' in response.text) == ("invalid", True), body
    assert api.requests == []


def test_headers_must_agree_with_the_body(api, agent):
    answer_with(api, echo)
    for headers in ({"Mcp-Name": "wipe"}, {"Mcp-Method": "ping"}, {"Mcp-Param-Zone": "eu"}):
        response = agent.post("/mcp", json=call("note", zone="ü"), headers=MODERN | headers)
        error = response.json()["error"]
        assert (verdict(response), response.status_code, error["code"]) == ("invalid", 400, -32020)
        assert "disagrees" in error["message"]
    agreeing = {"Mcp-Name": "note", "Mcp-Method": "tools/call", "Mcp-Param-Zone": "=?base64?w7w=?="}
    assert verdict(agent.post("/mcp", json=call("note", zone="ü"), headers=agreeing)) == "allowed"


def test_an_envelope_turns_no_other_call_into_a_read(api, agent):
    ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
    assert verdict(agent.post("/users/1/ban", json=ping)) == "held"
    assert verdict(agent.delete("/users/1", headers={"Mcp-Session-Id": "s"})) == "held"
    for method in ("eth_send", "resources/delete", "tasks/send"):
        assert verdict(agent.post("/mcp", json={**ping, "method": method})) == "held"
    assert verdict(agent.post("/mcp?_method=PUT", json=ping)) == "held"
    assert "No wiping" in text_of(agent.post("/rest", json=call("wipe")))
    assert api.requests == []


@pytest.mark.parametrize(
    ("tool", "outcome", "sent"),
    [
        ("note", {"error": {"code": -32602, "message": "bad"}}, 2),
        ("note", {"error": {"code": -32603, "message": "crashed"}}, 1),
        ("note", {"result": {"content": [], "isError": True}}, 1),
        ("clean", {"result": {"content": [], "isError": True}}, 2),
    ],
)
def test_what_an_error_proves(api, agent, tool, outcome, sent):
    answer_with(api, lambda entry: outcome)
    verdicts = [verdict(agent.post("/mcp", json=call(tool, number))) for number in (1, 2)]
    assert (verdicts, len(api.requests)) == (["unknown" if sent == 1 else "allowed"] * 2, sent)


def stream(api, work):
    async def answer(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await work(request, response)
        return response

    api.handlers["/mcp"] = answer


def test_a_stream_that_breaks_ends_with_an_answer_under_the_callers_id(api, agent):
    async def breaks(request, response):
        await response.write(b": working\n\n")
        await asyncio.sleep(0.05)
        request.transport.abort()

    stream(api, breaks)
    first = agent.post("/mcp", json=call("note", 5))
    (event,) = map(json.loads, EventReader().feed(first.content))
    assert (event["id"], event["result"]["isError"]) == (5, True)
    assert call_id(first) in text_of(agent.post("/mcp", json=call("note", 6)))
    assert len(api.requests) == 1


@pytest.mark.parametrize("headers", [{}, MODERN])
def test_a_client_that_lost_its_stream_and_asks_again_gets_the_reply(
    api, agent, proxy, pool, headers
):
    gate = Gate()

    async def slowly(request, response):
        await gate.passage()
        await response.write(
            b'data: {"jsonrpc": "2.0", "id": 1,\r\ndata: "result": {"n": 1}}\r\n\r\n'
        )
        await asyncio.sleep(60)  # a server need not close the stream

    stream(api, slowly)
    hang_up(agent, gate, "/mcp", json=call("note", 1), headers=headers)
    retry = pool.submit(agent.post, "/mcp", json=call("note", 2), headers=headers)
    wait_for_calls(proxy, agent.run, 2)
    time.sleep(2.5 if headers else 0)  # longer than a hang-up takes to count as cancelling
    gate.open()
    assert (retry.result().json()["id"], retry.result().json()["result"]["n"]) == (2, 1)
    assert len(api.requests) == 1


def test_a_cancelled_call_that_is_never_answered_does_not_keep_its_retry_waiting(api, agent, pool):
    gate = api.gate_next()
    first = pool.submit(agent.post, "/mcp", json=call("note", 1))
    gate.wait_until_reached()
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
    agent.post("/mcp", json=cancel)
    assert "cancelled" in text_of(agent.post("/mcp", json=call("note", 2)))
    assert (verdict(first.result()), len(api.requests)) == ("unknown", 2)
    gate.open()


def test_one_tools_ignored_fields_are_not_anothers(api, agent):
    answer_with(api, echo)
    for sent in (1, 2):
        agent.post("/mcp", json=[call("note", 1), call("clean", 2, sent=sent)])
    assert len(api.requests) == 2


def test_an_error_that_quotes_the_credential_is_masked(api, agent):
    answer_with(api, lambda entry: {"error": {"code": 1, "message": f"bad key {agent.key}"}})
    agent.post("/mcp", json=call("note"))
    assert "bad key ***" in text_of(agent.post("/mcp", json=call("note")))


def test_an_approved_call_waits_while_no_session_can_be_opened(api, proxy):
    held = call_id(proxy.agent().post("/mcp", json=call("ask"), headers={"Mcp-Session-Id": "s"}))

    async def gone(request):
        return web.Response(status=404)

    api.handlers["/mcp"] = gone
    assert proxy.decide("approve", held)["state"] == "approved"
    answer_with(api, lambda entry: {"result": {}})
    until(lambda: proxy.item(held)["state"] == "applied")


def test_under_release_retry_one_approval_covers_every_round(api, tmp_path):
    def rounds(entry):
        done = "inputResponses" in entry["params"]
        return {"result": {"resultType": "complete" if done else "input_required"}}

    answer_with(api, rounds)
    policy = POLICY.replace("wait: 0s", "wait: 0s, release: retry")
    with Proxy(tmp_path, {"desk": (api.url, policy)}) as proxy:
        agent, second = proxy.agent(), call("ask", 3)
        proxy.decide("approve", call_id(agent.post("/mcp", json=call("ask"))))
        second["params"]["inputResponses"] = {}
        results = [agent.post("/mcp", json=b).json()["result"] for b in (call("ask", 2), second)]
        assert results == [{"resultType": "input_required"}, {"resultType": "complete"}]
        assert proxy.queue() == []


def test_events_are_read_however_the_stream_is_cut():
    text = b"\xef\xbb\xbfdata: a\r\ndata:b\r\n\r\n: note\n\nevent: x\rdata: c\r\rdata: unfinished"
    for cut in range(len(text)):
        reader = EventReader()
        assert reader.feed(text[:cut]) + reader.feed(text[cut:]) == [b"a\nb", b"c"]
