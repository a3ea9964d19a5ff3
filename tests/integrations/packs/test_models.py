"""The openai and anthropic packs, with their SDKs."""

import asyncio
import json
import subprocess
import uuid
from pathlib import Path

import aiohttp
import anthropic
import openai
import pytest
from aiohttp import web

from tests.conversations.serving import events
from tests.integrations.packs.serving import named_call, roll_back, serve_packs
from tests.support.proxy import clean_environment, verdict
from tests.support.upstream import Gate
from tests.support.waiting import until

ASKED = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}


class OpenAi:
    path, error = "/openai/v1/chat/completions", openai.APIStatusError

    def __init__(self, gateway):
        self.client = openai.OpenAI(base_url=f"{gateway}/openai", api_key=uuid.uuid4().hex)

    def event(self, text):
        return f"data: {json.dumps({'choices': [{'index': 0, 'delta': {'content': text}}]})}\n\n"

    def stream(self):
        chunks = self.client.chat.completions.create(**ASKED, stream=True)
        return (event.choices[0].delta.content for event in chunks)

    def ask(self):
        return self.client.chat.completions.create(**ASKED)

    def batch(self):
        return self.client.batches.create(
            input_file_id="file-1", endpoint="/v1/responses", completion_window="24h"
        )

    def delete(self):
        return self.client.files.delete("file-1")


class Anthropic:
    path, error = "/anthropic/v1/messages", anthropic.APIStatusError

    def __init__(self, gateway):
        self.client = anthropic.Anthropic(base_url=f"{gateway}/anthropic", api_key=uuid.uuid4().hex)

    def event(self, text):
        delta = {"type": "text_delta", "text": text}
        data = {"type": "content_block_delta", "index": 0, "delta": delta}
        return f"event: content_block_delta\ndata: {json.dumps(data)}\n\n"

    def stream(self):
        chunks = self.client.messages.create(**ASKED, max_tokens=9, stream=True)
        return (event.delta.text for event in chunks)

    def ask(self):
        return self.client.messages.create(**ASKED, max_tokens=9)

    def batch(self):
        params = {**ASKED, "max_tokens": 9}
        return self.client.messages.batches.create(requests=[{"custom_id": "a", "params": params}])

    def delete(self):
        return self.client.messages.batches.delete("batch_1")


@pytest.fixture(scope="module")
def proxy(shared_api, tmp_path_factory):
    urls = {"openai": f"{shared_api.url}/openai/v1", "anthropic": f"{shared_api.url}/anthropic"}
    with serve_packs(tmp_path_factory.mktemp("models"), **urls) as server:
        yield server


@pytest.fixture(params=[OpenAi, Anthropic])
def sdk(request, proxy):
    sdk = request.param(proxy.about["gateway"])
    with sdk.client:
        yield sdk


def test_the_first_event_arrives_before_the_second_is_sent(api, sdk):
    gate = Gate()

    async def stream(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(sdk.event("one").encode())
        await gate.passage()
        await response.write(sdk.event("two").encode())
        return response

    api.handlers[sdk.path] = stream
    first, equal = sdk.stream(), sdk.stream()
    assert (next(first), next(equal)) == ("one", "one")
    gate.open()
    assert (list(first), list(equal), len(api.requests)) == (["two"], ["two"], 2)


def test_equal_calls_are_all_sent(api, sdk):
    assert [sdk.ask().effect for _ in range(3)] == [1, 2, 3]
    assert len(api.effects) == 3


@pytest.mark.parametrize("fault", ["drop", 529])
def test_after_a_fault_the_retry_goes_through_and_nobody_is_asked(api, sdk, proxy, fault):
    waiting = len(proxy.queue())
    api.fail_next(after=fault)
    assert (sdk.ask().effect, len(proxy.queue())) == (2, waiting)


def test_a_batch_is_sent_once_and_a_deletion_waits(api, sdk):
    assert sdk.batch().effect == sdk.batch().effect == 1
    with pytest.raises(sdk.error) as caught:
        sdk.delete()
    assert named_call(caught.value, "held")
    assert len(api.effects) == 1


def test_a_rollback_deletes_what_was_stored_and_cancels_batches(api, proxy):
    async def made(request):
        return web.json_response({"id": "x_1", "data": [{"id": "i_1"}, {"id": "i_2"}]})

    paths = [
        "/openai/files",
        "/openai/batches",
        "/openai/conversations",
        "/openai/conversations/c/items",
    ]
    paths += ["/anthropic/v1/files", "/anthropic/v1/messages/batches"]
    agent = proxy.agent(api="openai")
    for path in paths:
        api.handlers[path.replace("/openai", "/openai/v1")] = made
        agent.post(proxy.about["gateway"] + path, json={}).raise_for_status()
    assert [status for _, status in roll_back(proxy, agent.run)[0]] == ["undone"] * 6
    assert [f"{seen.method} {seen.path}" for seen in api.effects] == [
        "POST /anthropic/v1/messages/batches/x_1/cancel",
        "DELETE /anthropic/v1/files/x_1",
        "DELETE /openai/v1/conversations/c/items/i_1",
        "DELETE /openai/v1/conversations/c/items/i_2",
        "DELETE /openai/v1/conversations/x_1",
        "POST /openai/v1/batches/x_1/cancel",
        "DELETE /openai/v1/files/x_1",
    ]


def agents_client(proxy):
    agent = proxy.agent(api="openai")
    client = openai.OpenAI(
        base_url=f"{proxy.about['gateway']}/openai",
        api_key=uuid.uuid4().hex,
        default_headers={"Checkvalve-Run": agent.run},
    )
    return agent, client


def is_spent(agent):
    return verdict(agent.post("/responses", json={})) == "blocked"


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_a_compressed_stream_is_counted(api, proxy, coding):
    async def stream(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        response.enable_compression(web.ContentCoding(coding))
        await response.prepare(request)
        await response.write(b'data: {"choices": [], "usage": {"total_tokens": 50000000}}\n\n')
        return response

    api.handlers[OpenAi.path] = stream
    agent, client = agents_client(proxy)
    assert len(list(client.chat.completions.create(**ASKED, stream=True))) == 1
    assert is_spent(agent)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_embeddings_too_large_to_read_pass_and_count_by_the_request(api, proxy, is_compressed):
    async def embeddings(request):
        await request.read()
        response = web.json_response({"data": "0" * 17_000_000})
        if is_compressed:
            response.enable_compression(web.ContentCoding.gzip)
        return response

    api.handlers["/openai/v1/embeddings"] = embeddings
    agent = proxy.agent(api="openai")
    reply = agent.post("/embeddings", content=b'{"input": "%s"}' % (b"a" * 387))
    assert len(reply.json()["data"]) == 17_000_000
    assert until(lambda: [e["adds"] for e in events(proxy, agent.run) if "adds" in e]) == [100]


def test_a_websocket_is_counted_and_closed_once_the_budget_is_spent(api, proxy):
    answered = []

    async def socket(request):
        await (talk := web.WebSocketResponse()).prepare(request)
        async for _ in talk:
            answered.append(done := {"background": False, "usage": {"total_tokens": 20_000_000}})
            await talk.send_json({"type": "response.output_text.delta", "delta": "Hi"})
            await talk.send_json({"type": "response.completed", "response": done})
        return talk

    async def converse(agent):
        url, heard = f"{proxy.about['gateway']}/openai/responses", []
        async with aiohttp.ClientSession(headers={"Checkvalve-Run": agent.run}) as session:
            async with session.ws_connect(url) as talk:
                for _ in range(3):
                    await talk.send_json({"type": "response.create"})
                    heard += [(await talk.receive_json())["type"] for _ in range(2)]
                closing = await talk.receive()
            with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
                await session.ws_connect(url)
        return heard.count("response.completed"), closing.data, closing.extra

    api.handlers["/openai/v1/responses"] = socket
    agent = proxy.agent(api="openai")
    reason = "Checkvalve: the limit openai.tokens is used up."
    assert asyncio.run(converse(agent)) == (3, 1008, reason)
    assert (len(answered), is_spent(agent)) == (3, True)


AGENT = """
import os
from agents import Agent, Runner
from agents.tracing.processors import default_exporter

default_exporter().endpoint = os.environ["OPENAI_BASE_URL"] + "/traces/ingest"
print(Runner.run_sync(Agent("helper"), "Hello").final_output)
"""


def test_the_agents_sdk_needs_no_person_with_its_default_settings(api, proxy):
    async def answer(request):
        text = {"type": "output_text", "text": "Hi", "annotations": []}
        said = {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
        return web.json_response({"id": "r", "model": "m", "output": [{**said, "content": [text]}]})

    api.handlers["/openai/v1/responses"], waiting = answer, proxy.queue()
    python, url = Path(__file__).parents[2] / "frameworks/.venv/bin/python", proxy.about["gateway"]
    env = clean_environment(proxy.home, OPENAI_BASE_URL=f"{url}/openai", OPENAI_API_KEY="dummy")
    assert subprocess.check_output([python, "-c", AGENT], env=env, timeout=120) == b"Hi\n"
    assert {seen.path for seen in api.requests} == {
        "/openai/v1/responses",
        "/openai/v1/traces/ingest",
    }
    assert proxy.queue() == waiting
