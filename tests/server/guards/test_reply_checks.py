"""What tests/engine/test_reply_checks.py cannot show without a real server."""

import json

import pytest
from aiohttp import web

from checkvalve.policy.sources import pack_file
from checkvalve.wire.protocols.sse import EventReader
from tests.engine import test_reply_checks as in_process
from tests.support.proxy import Proxy, call_id, message, verdict
from tests.support.stores import events
from tests.support.upstream import Gate

POLICY = in_process.POLICY
answer = in_process.answer
tool_call = in_process.tool_call
sse = in_process.sse


def model_replies(pack, model):
    """Each uses 60 tokens."""
    if pack == "anthropic":
        start = {"message": {"model": model, "usage": {"input_tokens": 60, "output_tokens": 1}}}
        whole = {"text": json.dumps(start["message"])}
        return "/v1/messages", [
            whole,
            sse({"type": "ping"}, start, {"usage": {"input_tokens": 60}}),
        ]
    used = {"model": model, "usage": {"total_tokens": 60}}
    early = {"model": model, "usage": None}
    streams = [sse(early, used), sse({"response": early}, {"delta": "x"}, {"response": used})]
    return "/chat/completions", [{"text": json.dumps(used)}, *streams]


@pytest.mark.parametrize(
    ("tool", "shown"), [("typed", "does not fit its schema"), ("long", '"ids"')]
)
def test_an_mcp_stream_passes_live_and_its_result_is_replaced(api, agent, tool, shown):
    gate = Gate()
    result = {"structuredContent": {"rows": [{"id": 1, "open": True, "note": "withheld"}]}}

    async def stream(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        last = json.dumps({"jsonrpc": "2.0", "id": 1, "result": result}).encode()
        await response.write(b'data: {"method": "notifications/progress"}\n\ndata: ' + last[:-2])
        await gate.passage()
        await response.write(last[-2:] + b"\n\n")
        return response

    api.handlers["/mcp"] = stream
    with agent.stream("POST", "/mcp", json=tool_call(tool)) as response:
        pieces = response.iter_raw()
        first = next(pieces)
        gate.open()
        content = first + b"".join(pieces)
    progress, last = EventReader().feed(content)
    assert (b"progress" in progress, shown in last.decode(), json.loads(last)["id"]) == (
        True,
        True,
        1,
    )
    assert b"rows" not in content


@pytest.mark.parametrize("pack", ["openai", "anthropic"])
def test_the_model_packs_keep_a_budget_and_notice_another_model(api, pack, own_redis_url, tmp_path):
    text = pack_file(pack).read_text().replace("50000000", "100").replace('["*"]', "[good-*]")
    (tmp_path / "model.yaml").write_text(text)
    policies = {"shop": (f"{api.url}/shop", "unmatched: {write: allow}\nholds: {wait: 0s}")}
    args = ["--policies", tmp_path / "model.yaml", "--upstream", f"{pack}={api.url}"]
    with Proxy(tmp_path, policies, *args, redis=own_redis_url) as proxy:
        for model in ("good-1", "other-2"):
            path, replies = model_replies(pack, model)
            for reply in replies:
                answer(api, path, **reply)
                thinker = proxy.agent(api=pack)
                verdicts = [verdict(thinker.post(path, json={})) for _ in range(3)]
                assert verdicts == ["allowed", "allowed", "blocked"]
                write = proxy.agent(run=thinker.run).post("/x")
                assert verdict(write) == ("allowed" if model == "good-1" else "held")
        assert "other-2" in message(write)
        assert proxy.decide("approve", call_id(write))["state"] == "applied"
        assert proxy.admin.get("/v1/runs").json()[0]["model"] == "other-2"

        answer(api, path, **sse({"no": "usage"}))
        thinker = proxy.agent(api=pack)
        thinker.post(path, json={})
        assert "unmetered" in [event["kind"] for event in events(proxy, thinker.run)]
        assert "(unnamed)" in message(proxy.agent(run=thinker.run).post("/x"))
