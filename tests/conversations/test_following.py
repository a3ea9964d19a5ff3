"""Which conversation a request to a model belongs to, and what passes when it cannot be read."""

import asyncio
import gzip
import json

import pytest

from checkvalve.authoring.testing.bench import Agent
from checkvalve.core.errors import StoreError
from checkvalve.core.http import Bounds
from checkvalve.engine.conversations import stored
from tests.conversations.desk import DESK, Chat, Desk, Pieces, credit, plan, read, verdict, virtual
from tests.support.model import FORMATS, Say, follow_plan

CHAT = "http://127.0.0.1:10/chat/completions"


async def _run(desk, chat, text=None):
    return await desk.run_of(await chat.ask(text))


@virtual
async def test_a_history_that_is_trimmed_or_keeps_only_its_text_is_followed():
    async with Desk() as desk:
        chat = Chat(desk)
        run = await desk.run_of(await chat.do(read("T1"), read("T2")))
        trimmed, texts = chat.fork(), chat.fork()
        trimmed.items = [{"role": "user", "content": "A summary"}, *chat.items[3:5]]
        texts.items = [chat.items[0], chat.items[-1]]
        assert await _run(desk, trimmed, "Go on") == run
        desk.tickets["T1"]["status"] = "closed"
        assert verdict(await texts.do(credit("T1", 5))) == "stale"


@virtual
async def test_two_customers_who_open_alike_never_share_a_run():
    async with Desk() as desk:
        a, b = Chat(desk), Chat(desk)
        first = {await _run(desk, chat, "Hello") for chat in (a, b)}
        runs = [await desk.run_of(await c.do(read(t))) for c, t in ((a, "T1"), (b, "T2"))]
        assert len({*first, *runs}) == 4
        assert [await _run(desk, chat, "Thanks") for chat in (a, b)] == runs


@virtual
async def test_a_server_that_gives_every_proposal_one_id_does_not_merge_conversations():
    def script(asked):
        say = follow_plan(asked)
        return Say(say.text, [(*call, "call_0") for call in say.calls])

    async with Desk(script) as desk:
        a, b = Chat(desk), Chat(desk)
        runs = [await _run(desk, c, plan(read(t))) for c, t in ((a, "T1"), (b, "T2"))]
        assert [await desk.run_of(await chat.act()) for chat in (a, b)] == runs
        assert [await _run(desk, chat) for chat in (a, b)] == runs


@pytest.mark.parametrize("field", ["previous_response_id", "conversation"])
@virtual
async def test_a_history_that_the_provider_keeps_is_followed(field):
    async with Desk() as desk:
        chat = Chat(desk, "responses", stream=True)
        chat.extra = {"conversation": "conv_1"} if field == "conversation" else {}

        async def ask(text=None):
            run = await _run(desk, chat, text)
            chat.items, chat.extra = [], {field: chat.extra.get("conversation", chat.whole["id"])}
            return run

        runs = {await ask("Hello"), await ask(plan(read("T1")))}
        await chat.act()
        desk.tickets["T1"]["status"] = "closed"
        runs |= {await ask(), await ask(plan(credit("T1", 5)))}
        assert (verdict(await chat.act()), len(runs)) == ("stale", 1)


@pytest.mark.parametrize(
    ("form", "own", "below"),
    [
        ("anthropic", {"X-Claude-Code-Session-Id": "s1"}, {"X-Claude-Code-Agent-Id": "a1"}),
        ("responses", {"Thread-Id": "t1"}, {"Thread-Id": "t2", "X-Codex-Parent-Thread-Id": "t1"}),
    ],
)
@virtual
async def test_a_clients_own_name_outlasts_compaction_and_places_its_sub_agents(form, own, below):
    async with Desk() as desk:
        chat = Chat(desk, form, headers=own)
        run = await desk.run_of(await chat.do(read("T1")))
        desk.tickets["T1"]["status"] = "closed"
        chat.items = []
        assert verdict(await chat.do(credit("T1", 5))) == "stale"
        assert (await _run(desk, Chat(desk, form, headers=own | below), "Hi")).startswith(f"{run}.")


@virtual
async def test_a_sub_agent_is_a_child_of_the_conversation_that_gave_it_its_task():
    async with Desk() as desk:
        task, parent = plan(credit("T1", 5), words="Make it good"), Chat(desk)
        run = await _run(desk, parent, plan(("delegate", {"input": task})))
        child = await desk.run_of(await Chat(desk).do(credit("T1", 5), words="Make it good"))
        assert child.rpartition(".")[0] == run
        assert (await _run(desk, Chat(desk), "Something else entirely")).count(".") == 1


@virtual
async def test_a_retry_of_a_later_turn_stays_in_its_conversation():
    async with Desk() as desk:
        chat = Chat(desk)
        run = await desk.run_of(await chat.do(read("T1")))
        chat.user(plan(credit("T1", 5)))
        assert await _run(desk, chat.fork()) == await _run(desk, chat) == run
        link = (await desk.event(await chat.act()))["link"]
        assert (link["by"], link["proposal"]) == ("values", chat.pending[0][0])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"messages": [', "not valid JSON"),
        (b'{"messages": [{"content": "secret words"}]}', "it lacks 'role'"),
        (b'{"messages": "secret words"}', "wrong type"),
        (b'{"messages": [], "messages": [1]}', "more than once"),
        (b"[]", "wrong type"),
        (b'{"messages": ["%b"]}' % (b"secret words" * 400), "--max-body"),
    ],
)
@virtual
async def test_a_request_that_cannot_be_read_passes_unchanged(body, cause):
    async with Desk(bounds=Bounds(size=4000), brief=True) as desk:
        desk.instead = lambda request: Pieces(200, "application/json", [b"{}"])
        reply = await desk.call("POST", CHAT, body)
        assert (reply.body, desk.questions, await desk.run_of(reply)) == (b"{}", [body], "shop")
        (event,) = [event for event in await desk.events() if event["kind"] == "unreadable"]
        assert cause in event["reason"]
        assert "secret words" not in json.dumps(await desk.events())


@pytest.mark.parametrize("kind", ["application/json", "text/event-stream"])
@virtual
async def test_a_reply_that_cannot_be_read_passes_unchanged(kind):
    async with Desk() as desk:
        pieces = [b'data: {"choices": 7}\n\n'] * 2 if "stream" in kind else [b'{"choices": 7}']
        desk.instead = lambda request: request.origin != DESK and Pieces(200, kind, pieces)
        reply = await desk.call("POST", CHAT, {"messages": []})
        assert reply.body == b"".join(pieces)
        assert [event["kind"] for event in await desk.events()].count("unreadable") == 1
        assert await desk.run_of(await desk.call("GET", "/tickets/T1")) == "shop"


@virtual
async def test_compressed_traffic_and_lone_surrogates_are_read():
    async with Desk() as desk:
        question = {"messages": [{"role": "user", "content": plan(read("T1"), words="\ud83d")}]}
        _, (answer,) = await desk.model.answer("/chat/completions", {}, question)
        packed = Pieces(200, "application/json", [gzip.compress(answer)])
        packed.head.headers["Content-Encoding"] = "gzip"
        desk.instead = lambda request: request.origin != DESK and packed
        body = gzip.compress(json.dumps(question).encode())
        run = await desk.run_of(await desk.call("POST", CHAT, body, {"Content-Encoding": "gzip"}))
        assert await desk.run_of(await desk.call("GET", "/tickets/T1")) == run != "shop"


@virtual
async def test_with_the_store_down_a_model_is_asked_as_it_is_without_the_option():
    async def down(*args, **options):
        raise StoreError("down")

    answers = []
    for is_on in (True, False):
        async with Desk(brief=True) as desk:
            chat = Chat(desk)
            await chat.do(read("T1"))
            if not is_on:
                desk.ctx.dividing = desk.other.context.dividing = type(desk.ctx.dividing)()
            desk.store.read = desk.store.commit = desk.store.members = down
            calls = [
                chat.ask("Hello"),
                desk.call("GET", "/tickets/T1"),
                desk.call("POST", "/x", {}),
            ]
            answers.append([verdict(await call) for call in calls])
    assert answers[0] == answers[1]
    assert answers[0][1:] == ["allowed", "unavailable"]


@pytest.mark.parametrize("form", FORMATS)
@virtual
async def test_streamed_text_waits_for_nothing_and_a_proposal_is_stored_before_it_arrives(form):
    async with Desk() as desk:
        commit, is_writable, heard = desk.store.commit, asyncio.Event(), []

        async def slow_commit(ops):
            if any("proposal:" in getattr(op, "key", "") for op in ops):
                heard.append(agent.reply.body)
                await is_writable.wait()
            return await commit(ops)

        desk.store.commit, agent = slow_commit, Agent()
        asking = asyncio.create_task(
            Chat(desk, form, stream=True).ask(plan(read("T1")), agent=agent)
        )
        await asyncio.sleep(1)
        assert heard == [agent.reply.body]
        assert b"get_ticket." in heard[0]
        assert not asking.done()
        is_writable.set()
        assert len((await asking).body) > len(heard[0])


@virtual
async def test_no_text_is_stored_in_the_clear_and_nothing_stays_listed():
    async with Desk(brief=True) as desk:
        commit, written = desk.store.commit, []
        desk.store.commit = lambda ops: written.extend(ops) or commit(ops)
        chat = Chat(desk)
        await chat.do(read("T1"), credit("T1", 500), words="my private words")
        await chat.ask(plan(read("T2")))
        assert not [op for op in written if "private words" in repr(op) or "I will" in repr(op)]
        ours = ("turn", "mark", "proposal", "proposed", "cause", "outcome")
        assert {op.ttl for op in written if hasattr(op, "ttl") and op.key.startswith(ours)} == {
            86400
        }
        indexes = {op.name for op in written if getattr(op, "name", "").startswith(ours)}
        assert any([await desk.store.members(name) for name in indexes])
        later = desk.store.now() + stored.KEEP + 1
        desk.store.now = lambda: later
        await stored.sweep(desk.ctx)
        assert not any([await desk.store.members(name) for name in indexes])
