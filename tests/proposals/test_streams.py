"""What the agent gets of a stream, and when. The makers' SDKs put the edited replies together."""

import asyncio
import gzip
import itertools
import json

import anthropic
import httpx2
import openai
import pytest

from checkvalve.authoring.testing.bench import Agent
from checkvalve.core.http import Bounds
from checkvalve.policy.loader import load
from checkvalve.policy.sources import Source
from checkvalve.wire.transcripts.formats import Chat, Gemini, Messages, Responses
from tests.conversations.desk import Pieces, verdict, virtual
from tests.proposals.workshop import HEAD, SHELL, Talk, Workshop, heard, shell
from tests.support.model import FORMATS, Say

every_format = pytest.mark.parametrize("form", FORMATS)
READERS = dict(zip(FORMATS, (Chat(), Responses(), Messages(), Gemini()), strict=True))


class Timed(Agent):
    def __init__(self, now):
        super().__init__()
        self.now, self.pieces = now, []

    async def write(self, piece):
        self.pieces.append((self.now(), piece))
        return await super().write(piece)


class Streamed(Talk):
    def __init__(self, shop, form):
        super().__init__(shop, form, stream=True)

    def whole_of(self, body):
        return self.desk.model.whole


def saying(*calls):
    return lambda asked: Say("Let me see.", list(calls), thinks=True)


def by_sdk(form, reply):
    """The text, the commands, and why the reply ended."""
    answer = httpx2.Response(200, headers=dict(reply.headers), content=reply.body)
    options = {"base_url": "http://127.0.0.1:9", "api_key": "dummy"}
    options["http_client"] = httpx2.Client(transport=httpx2.MockTransport(lambda _: answer))
    asked = {"model": "small", "messages": [], "max_tokens": 9}
    if form == "chat":
        with openai.OpenAI(**options).chat.completions.stream(**asked) as stream:
            (choice,) = stream.get_final_completion().choices
        calls = [json.loads(call.function.arguments) for call in choice.message.tool_calls or ()]
        return choice.message.content, calls, choice.finish_reason
    if form == "responses":
        with openai.OpenAI(**options).responses.stream(model="small", input="") as stream:
            events, whole = list(stream), stream.get_final_response()
        assert "".join(e.delta for e in events if "text.delta" in e.type) == whole.output_text
        numbers = [event.sequence_number for event in events]
        assert numbers == sorted(numbers)
        calls = [json.loads(i.arguments) for i in whole.output if i.type == "function_call"]
        return whole.output_text, calls, whole.status
    if form == "anthropic":
        with anthropic.Anthropic(**options).messages.stream(**asked) as stream:
            whole = stream.get_final_message()
        kinds = [block.type for block in whole.content]
        assert kinds == sorted(kinds, key=["thinking", "text", "tool_use"].index)
        assert whole.content[0].signature
        text = "".join(block.text for block in whole.content if block.type == "text")
        return text, [b.input for b in whole.content if b.type == "tool_use"], whole.stop_reason
    text, calls = heard(READERS[form], reply)
    return text, [args for _, args in calls], "STOP"


@every_format
@pytest.mark.parametrize("commands", ["wipe", "wipe ls", "ls wipe pwd", "wipe ls push"])
@virtual
async def test_a_stream_with_refusals_is_still_one_that_its_sdk_reads(form, commands):
    async with Workshop(script=saying(*map(shell, commands.split()))) as shop:
        reply = await Streamed(shop, form).ask("Go")
    text, calls, ending = by_sdk(form, reply)
    assert text.startswith("Let me see.\n\nThe tool shell was not run.")
    assert text.count("(Checkvalve: ") == len(commands.split()) - len(calls)
    assert calls == [{"command": word} for word in commands.split() if word in ("ls", "pwd")]
    assert ("tool" in ending) == (bool(calls) and form in ("chat", "anthropic"))
    assert heard(READERS[form], reply) == (text, [("shell", call) for call in calls])
    assert (b"thoughtSignature" in reply.body) == (form == "gemini" and bool(calls))


@every_format
@virtual
async def test_text_streams_and_a_held_call_waits_behind_empty_events(form):
    async with Workshop(SHELL.replace("0s", "5m"), script=saying(shell("push"))) as shop:
        agent = Timed(shop.store.now)
        asking = asyncio.ensure_future(Streamed(shop, form).ask("Go", agent=agent))
        await asyncio.sleep(60)
        so_far, times = agent.reply.body, [at for at, _ in agent.pieces]
        await shop.approve(*await shop.held())
        reply = await asking
    assert b"Let m" in so_far and b"shell" not in so_far and b"command" not in so_far
    assert max(b - a for a, b in itertools.pairwise(times)) < 6 < 50 < times[-1] - times[0]
    assert b"\n:" not in so_far  # some clients raise on comments
    assert by_sdk(form, reply)[:2] == ("Let me see.", [{"command": "push"}])


@pytest.mark.parametrize("commands", ["push", "wipe push", "push wipe ls"])
@pytest.mark.parametrize("is_approved", [True, False])
@virtual
async def test_a_long_wait_in_messages_has_deltas_since_pings_do_not_last(commands, is_approved):
    script = saying(*map(shell, commands.split()))
    async with Workshop(SHELL.replace("0s", "20m"), script=script) as shop:
        agent = Timed(shop.store.now)
        asking = asyncio.ensure_future(Streamed(shop, "anthropic").ask("Go", agent=agent))
        await asyncio.sleep(700)
        assert b"shell" not in agent.reply.body
        times = [at for at, piece in agent.pieces if b"_delta" in piece] + [shop.store.now()]
        (held,) = await shop.held()
        await (shop.approve(held) if is_approved else shop.review.deny(held, "ana", ""))
        text, calls, ending = by_sdk("anthropic", await asking)
    assert max(b - a for a, b in itertools.pairwise(times)) < 300
    staying = [
        word for word in commands.split() if word == "ls" or (is_approved and word == "push")
    ]
    assert calls == [{"command": word} for word in staying]
    assert ending == ("tool_use" if staying else "end_turn")
    assert text.count("until it has a verdict") == 1
    assert text.count("\n\nThe tool shell was not run") == len(commands.split()) - len(staying)


async def _in_shadow(kind, coding, pieces, size=2000):
    """What the agent gets when the model answers with these."""
    given = Pieces(200, kind, pieces)
    given.head.headers["Content-Encoding"] = coding
    model = b"{version: 1, api: model, upstream: 'http://127.0.0.1:11', transcript: anthropic, "
    model += b"actions: {ask: {match: POST /v1/messages, effect: read}}}"
    tools = (HEAD + SHELL + "shadow: true").encode()
    shop = Workshop(bounds=Bounds(size=size))
    shop._policy = load([Source("model.yaml", model), Source("tools.yaml", tools)])
    async with shop:
        shop.instead = lambda request: given
        return await shop.call("POST", "http://127.0.0.1:11/v1/messages", {"messages": []})


@pytest.mark.parametrize("kind", ["text/json", "text/event-stream"])
@pytest.mark.parametrize("coding", ["gzip", "zstd", "unheard-of"])
@pytest.mark.parametrize("step", [10, 1000])
@virtual
async def test_in_shadow_mode_a_reply_past_decoding_passes_as_it_came(kind, coding, step):
    body = gzip.compress(json.dumps({"content": [{"type": "text", "text": "a" * 9000}]}).encode())
    pieces = [body[at : at + step] for at in range(0, len(body), step)]
    reply = await _in_shadow(kind, coding, pieces)
    assert (reply.body, reply.headers.get("Content-Encoding")) == (body, coding)


PING = b'event: ping\ndata: {"type":"ping"}\n\n'


@virtual
async def test_a_long_stream_may_have_a_frame_for_each_event():
    reply = await _in_shadow("text/event-stream", "gzip", [gzip.compress(PING)] * 1100, 10**6)
    assert (reply.body, reply.headers.get("Content-Encoding")) == (PING * 1100, None)


@virtual
async def test_in_shadow_mode_a_stream_that_is_damaged_midway_does_not_look_whole(monkeypatch):
    heard = []
    monkeypatch.setattr(Agent, "abort", lambda agent: heard.append("abort"))
    monkeypatch.setattr(Agent, "end", lambda agent, piece: heard.append("end"))
    reply = await _in_shadow("text/event-stream", "gzip", [gzip.compress(PING), b"damaged"])
    assert (reply.body, heard) == (PING, ["abort"])


async def _pieces(shop, form):
    """Of the stream that the script gives."""
    talk = Streamed(shop, form)
    await talk.ask("Go")
    return [event + b"\n\n" for event in talk.last.body.split(b"\n\n")[:-1]]


@every_format
@pytest.mark.parametrize("shape", ["bytes", "crlf", "gzip", "sized"])
@virtual
async def test_how_a_stream_is_cut_or_packed_changes_nothing(form, shape):
    async with Workshop(script=saying(shell("ls é"))) as shop:
        allowed = b"".join(await _pieces(shop, form))
        allowed = allowed.replace(b"\n", b"\r\n") if shape == "crlf" else allowed
        for sent in (allowed, allowed.replace(b"ls ", b"wipe ")):
            body = gzip.compress(sent) if shape == "gzip" else sent
            given = Pieces(200, "text/event-stream", [body[i : i + 1] for i in range(len(body))])
            given.head.headers.update({"Content-Encoding": "gzip"} if shape == "gzip" else {})
            given.head.headers.update(
                {"Content-Length": str(len(body))} if shape == "sized" else {}
            )
            shop.instead = lambda request, given=given: given
            reply = await Streamed(shop, form).ask("Go")
            assert not {"Content-Encoding", "Content-Length"} & set(reply.headers)
            assert reply.body == sent if sent is allowed else by_sdk(form, reply)[1] == []


@every_format
@virtual
async def test_a_stream_that_ends_early_gives_no_call_and_says_why(form):
    async with Workshop(script=saying(shell("ls"))) as shop:
        pieces = await _pieces(shop, form)
        last = {"chat": 3, "responses": 1, "anthropic": 1}.get(form)
        cut = pieces[:-last] if last else [p.replace(b"finishReason", b"x") for p in pieces]
        shop.instead = lambda request: Pieces(200, "text/event-stream", cut)
        reply = await Streamed(shop, form).ask("Go")
        assert b"shell" not in reply.body and b"ended before its tool calls" in reply.body
        assert len(await shop.kinds()) == 1
        assert "unreadable" in [event["kind"] for event in await shop.events()]
    if form != "gemini":
        with pytest.raises((openai.APIError, anthropic.APIError), match="is withheld"):
            by_sdk(form, reply)


@virtual
async def test_the_providers_own_error_passes_without_the_calls_before_it():
    error = b'event: error\ndata: {"type":"error","error":{"type":"overloaded_error"}}\n\n'
    async with Workshop(script=saying(shell("ls"))) as shop:
        pieces = [*(await _pieces(shop, "anthropic"))[:-2], error]
        shop.instead = lambda request: Pieces(200, "text/event-stream", pieces)
        reply = await Streamed(shop, "anthropic").ask("Go")
    assert reply.body.endswith(error) and b"shell" not in reply.body


@pytest.mark.parametrize("kind", ["application/json", "text/event-stream"])
@pytest.mark.parametrize("shadow", [False, True])
@virtual
async def test_an_unreadable_reply_is_withheld_unless_in_shadow_mode(kind, shadow):
    sent = b'{"content": "secret"}' if "json" in kind else b'data: {"secret": 1}\n\n: more\n\n'
    async with Workshop(SHELL + f"shadow: {shadow}".lower()) as shop:
        shop.instead = lambda request: Pieces(200, kind, sent.splitlines(keepends=True))
        reply = await shop.call("POST", "http://127.0.0.1:11/v1/messages", {"messages": []})
    if shadow:
        assert reply.body == sent
    else:
        assert b"secret" not in reply.body and b"shape of Messages" in reply.body
        assert verdict(reply) == ("unverified" if "json" in kind else "allowed")
