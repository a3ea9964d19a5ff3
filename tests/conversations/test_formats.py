"""The readers of the four formats, on replies that are cut anywhere and on damaged JSON."""

import asyncio
import json
import random

import pytest

from checkvalve.core.http import Bounds, Headers
from checkvalve.wire.transcripts import anthropic, chat, gemini, responses
from checkvalve.wire.transcripts.replies import Incoming
from tests.conversations.desk import Chat, Desk, Pieces, credit, read, virtual
from tests.support.model import Say, ScriptedModel

FORMS = {
    "chat": (chat.Chat(), "/chat/completions"),
    "responses": (responses.Responses(), "/responses"),
    "anthropic": (anthropic.Messages(), "/messages"),
    "gemini": (gemini.Gemini(), ":generateContent"),
}
CALLS = [("get", {"id": "é \U0001f600"}), ("none", {})]


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_reads_the_same_however_it_is_cut(name, stream):
    (form, path), dice = FORMS[name], random.Random(1)
    model = ScriptedModel(lambda asked: Say("One moment.", CALLS, thinks=True))
    kind, pieces = asyncio.run(model.answer(path, {}, {"stream": stream}))
    for line_end in (b"\n", b"\r\n"):
        data = b"".join(pieces).replace(b"\n", line_end)
        incoming = Incoming(form, Headers({"Content-Type": kind}), Bounds())
        while data:
            incoming.feed(data[: (size := dice.randint(1, 9))])
            data = data[size:]
        incoming.end()
        reader = incoming.reader
        assert [(each.name, each.args) for each in reader.proposals] == CALLS
        assert (reader.text, reader.is_finished) == ("One moment.", True)


def _damaged(value, dice):
    if not value or not isinstance(value, dict | list) or dice.random() < 0.1:
        return dice.choice([None, 7, "x", [], {}, [None], {"text": 1}, True, [[]]])
    copy = value.copy()
    at = dice.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[at] = _damaged(copy[at], dice)
    return copy


@pytest.mark.parametrize("name", FORMS)
@virtual
async def test_damaged_traffic_passes_and_causes_no_internal_error(name, caplog):
    async with Desk(brief=True) as desk:
        talk, dice = Chat(desk, name), random.Random(2)
        talk.swallows = True
        await talk.do(read("T1"), credit("T1", 5000))
        await talk.ask('[[["get_ticket", {"id": "T2"}]]]')
        talk.results(["done"])
        items, whole, sent = talk.items, talk.whole, []

        def instead(request):
            field = next(
                key for key in ("choices", "output", "content", "candidates") if key in whole
            )
            sent.append(json.dumps({**whole, field: _damaged(whole[field], dice)}).encode())
            desk.wholes[sent[-1]] = whole
            return Pieces(200, "application/json", sent[-1:])

        desk.instead = instead
        for _ in range(80):
            talk.items = [*items[:-3], *(_damaged(item, dice) for item in items[-3:])]
            talk.items = dice.choice([talk.items, [*talk.items[:-2], *items[-2:]], list(items)])
            assert (await talk.ask()).body == sent[-1]
        assert "unreadable" in {event["kind"] for event in await desk.events()}
        assert [record.exc_info for record in caplog.records if record.exc_info] == []
