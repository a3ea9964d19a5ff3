"""The openai and anthropic packs, with their SDKs."""

import json
import uuid

import anthropic
import openai
import pytest
from aiohttp import web

from tests.integrations.packs.serving import named_call, roll_back, serve_packs
from tests.support.upstream import Gate

ASKED = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}


class OpenAi:
    path, error = "/openai/v1/chat/completions", openai.APIStatusError

    def __init__(self, gateway):
        self.client = openai.OpenAI(base_url=f"{gateway}/openai", api_key=uuid.uuid4().hex)

    def event(self, text):
        return f"data: {json.dumps({'choices': [{'index': 0, 'delta': {'content': text}}]})}\n\n"

    def stream(self):
        events = self.client.chat.completions.create(**ASKED, stream=True)
        return (event.choices[0].delta.content for event in events)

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
        events = self.client.messages.create(**ASKED, max_tokens=9, stream=True)
        return (event.delta.text for event in events)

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

    async def events(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(sdk.event("one").encode())
        await gate.passage()
        await response.write(sdk.event("two").encode())
        return response

    api.handlers[sdk.path] = events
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
