"""One service, many customers: what each conversation has of its own."""

import asyncio
import itertools

import pytest

from checkvalve.engine.conversations.linking import MOST_FITS
from checkvalve.engine.guards import freezes
from tests.conversations.desk import (
    POLICY,
    Chat,
    Desk,
    credit,
    note,
    plan,
    read,
    set_status,
    verdict,
    virtual,
)
from tests.support.model import FORMATS

every_format = pytest.mark.parametrize(
    ("form", "stream"), [(form, stream) for form in FORMATS for stream in (False, True)]
)


@every_format
@virtual
async def test_a_write_is_stale_for_the_conversation_that_read_before_the_edit(form, stream):
    async with Desk() as desk:
        a, b, c = (Chat(desk, form, stream=stream) for _ in range(3))
        await a.do(read("T1"), words="I am A")
        desk.tickets["T1"]["status"] = "escalated"
        await b.do(read("T1"), words="I am B")
        assert verdict(await a.do(credit("T1", 5))) == "stale"
        assert verdict(await b.do(credit("T1", 6))) == "allowed"
        desk.tickets["T1"]["status"] = "closed"
        assert verdict(await c.do(credit("T1", 7))) == "allowed"
        runs = [{await desk.run_of(r) for r in (*chat.replies, chat.last)} for chat in (a, b, c)]
        assert [len(each) for each in runs] == [1, 1, 1]
        assert len({run for (run,) in runs if run.startswith("shop.chat_")}) == 3


@pytest.mark.parametrize("others", ["T1", "T2"])
@virtual
async def test_a_retry_after_another_customers_write_is_paid_once(others):
    async with Desk() as desk:
        a, b = Chat(desk), Chat(desk)
        await a.do(credit("T1", 5))
        await b.do(note(others, "Hello"))
        assert verdict(await a.do(credit("T1", 5))) == "replayed"
        assert [path for _, path, _ in desk.writes].count("/tickets/T1/credits") == 1


@virtual
async def test_a_field_that_another_has_set_can_be_set_back():
    async with Desk() as desk:
        a, b = Chat(desk), Chat(desk)
        await a.do(set_status("T1", "pending"))
        await b.do(set_status("T1", "closed"))
        assert verdict(await a.do(set_status("T1", "pending"))) == "allowed"


@pytest.mark.parametrize(("then", "stop"), [("block", "blocked"), ("freeze", "frozen")])
@virtual
async def test_a_loop_stops_only_its_own_conversation(then, stop):
    async with Desk(policy=f"{POLICY}loops: {{then: {then}}}") as desk:
        a, b = Chat(desk), Chat(desk)
        for turn in range(14):
            await a.do(note("T1", "Again"))
            assert verdict(await b.do(note("T1", f"Note {turn}"))) == "allowed"
        assert verdict(a.replies[-1]) == stop


@every_format
@virtual
async def test_a_conversation_that_resumes_has_the_beliefs_of_its_checkpoint(form, stream):
    async with Desk() as desk:
        chat = Chat(desk, form, stream=stream)
        await chat.do(read("T1"))
        checkpoint = chat.fork()
        desk.tickets["T1"]["status"] = "escalated"
        assert verdict(await chat.do(credit("T1", 5))) == "stale"
        await chat.do(read("T1"), words="Look again")
        # The new branch grows deeper than the turn at which the old one read again.
        await checkpoint.do(*(read(f"T{other}") for other in range(2, 9)))
        assert verdict(await checkpoint.do(set_status("T1", "closed"))) == "stale"
        assert verdict(await chat.do(credit("T1", 6))) == "allowed"
        assert verdict(await checkpoint.do(read("T1"), set_status("T1", "closed"))) == "allowed"


@virtual
async def test_beliefs_outlast_a_restart_under_a_new_run():
    async with Desk() as desk:
        chat = Chat(desk)
        first = await desk.run_of(await chat.do(read("T1")))
        desk.tickets["T1"]["status"] = "escalated"
        chat.caller = {"run": "again"}
        assert verdict(refused := await chat.do(credit("T1", 5))) == "stale"
        assert await desk.run_of(refused) == first.replace("shop", "again")


@virtual
async def test_a_caller_that_names_no_run_is_followed_across_its_credentials():
    async with Desk() as desk:
        chat = Chat(desk, run=None)
        run = await desk.run_of(await chat.do(read("T1")))
        assert ".chat_" in run
        assert run == await desk.run_of(chat.last)


@virtual
async def test_calls_that_are_not_linked_are_checked_as_they_were_in_one_run():
    async with Desk() as desk:
        chat = Chat(desk)
        await chat.do(read("T1"))
        await desk.call("GET", "/tickets/T2")
        for ticket in desk.tickets.values():
            ticket["status"] = "closed"
        unlinked = await desk.call("POST", "/tickets/T1/credits", {"amount": 5})
        assert (verdict(unlinked), await desk.run_of(unlinked)) == ("stale", "shop")
        assert verdict(await chat.do(credit("T2", 5))) == "stale"


async def _both_propose(desk, call, first=()):
    a, b = Chat(desk), Chat(desk)
    await a.do(*first, words="I am A")
    await a.ask(plan(call))
    await b.ask(plan(call, words="I am B"))
    return a, b


@virtual
async def test_an_ambiguous_write_gets_the_strictest_verdict():
    async with Desk() as desk:
        a, b = await _both_propose(desk, credit("T1", 5), first=[read("T1")])
        desk.tickets["T1"]["status"] = "closed"
        event = await desk.event(await b.act())
        assert (event["verdict"], event["run"], event["link"]["by"]) == (
            "stale",
            "shop",
            "ambiguous",
        )
        assert set(event["link"]["among"]) == {await desk.run_of(c.last) for c in (a, b)}
        desk.tickets["T1"]["status"] = "open"
        await desk.store.commit(freezes.freeze(desk.ctx, await desk.run_of(a.last), "ana", ""))
        assert verdict(await b.act()) == "frozen"
        assert desk.writes == []


@virtual
async def test_an_ambiguous_call_counts_against_each_limit_and_freezes_nobody():
    limits = """limits:
      own: {actions: [credit], sum: args.amount, max: 10, per: run.id, then: freeze}"""
    async with Desk(policy=POLICY + limits) as desk:
        a, b = await _both_propose(desk, credit("T1", 11))
        assert verdict(await a.act()) == "blocked"
        assert (await a.ask()).status == 200
        a, b = await _both_propose(desk, credit("T2", 8))
        for chat in (a, b):
            await chat.act()
        for chat in (a, b):
            await chat.ask()
            assert verdict(await chat.do(credit("T3", 3))) == "frozen"


@virtual
async def test_an_ambiguous_hold_is_judged_in_each_again_after_its_approval():
    async with Desk() as desk:
        a, _ = await _both_propose(desk, credit("T1", 500))
        held = (await a.act()).headers["Checkvalve-Call"]
        await desk.store.commit(freezes.freeze(desk.ctx, await desk.run_of(a.last), "ana", ""))
        await desk.review.approve(held, "ana", "")
        await asyncio.sleep(5)
        assert ((await desk.ctx.ledger.get(held)).verdict, desk.writes) == ("frozen", [])


@virtual
async def test_an_ambiguous_read_is_believed_by_whoever_was_shown_it():
    async with Desk() as desk:
        a, b = await _both_propose(desk, read("T1"))
        await a.act()
        desk.tickets["T1"]["status"] = "escalated"
        await b.act()
        await asyncio.gather(a.ask(), b.ask())
        assert verdict(await a.do(credit("T1", 5))) == "stale"
        assert verdict(await b.do(credit("T1", 6))) == "allowed"


@virtual
async def test_anothers_read_does_not_refresh_the_belief_of_a_write_that_is_open():
    async with Desk() as desk:
        a, b = Chat(desk), Chat(desk)
        await a.do(read("T1"))
        desk.tickets["T1"]["status"] = "escalated"
        await a.ask(plan(credit("T1", 5)))
        await b.ask(plan(read("T1"), words="I am B"))
        await b.act()
        event = await desk.event(await a.act())
        assert (event["verdict"], event["run"]) == ("stale", await desk.run_of(a.last))


@virtual
async def test_twenty_who_read_one_record_are_in_no_loop_but_one_who_keeps_at_it_is():
    async with Desk() as desk:
        chats = [Chat(desk) for _ in range(20)]
        for number, chat in enumerate(chats):
            await chat.ask(plan(read("T1"), words=f"I am {number}"))
        assert {verdict(await chat.act()) for chat in chats} == {"allowed"}
        _, looping = await _both_propose(desk, note("T2", "Again"))
        assert verdict(await looping.do(*[note("T2", "Again")] * 14)) == "blocked"


@virtual
async def test_a_write_that_fits_too_many_waits_for_fewer_and_such_a_read_still_counts():
    async with Desk() as desk:
        chats = [Chat(desk) for _ in range(MOST_FITS + 1)]
        for number, chat in enumerate(chats):
            await chat.ask(plan(credit("T1", 5), words=f"I am {number}"))
        event = await desk.event(await desk.call("GET", "/tickets/T1"))
        assert (event["verdict"], event["run"]) == ("allowed", "shop")
        assert event["link"]["by"] == "crowded"
        refused = await chats[0].act()
        assert (verdict(refused), desk.writes) == ("unavailable", [])
        assert b"too many conversations" in refused.body
        await chats[0].ask()
        desk.tickets["T1"]["status"] = "closed"
        assert verdict(await chats[1].act()) == "stale"
        desk.tickets["T1"]["status"] = "open"
        assert verdict(await chats[1].act()) == "allowed"


@pytest.mark.parametrize("ways", list(itertools.product(["linked", "ambiguous", "none"], repeat=2)))
@virtual
async def test_a_retry_is_paid_once_however_it_and_its_first_try_are_linked(ways):
    async with Desk() as desk:
        a, b, verdicts = Chat(desk), Chat(desk), []
        for number, way in enumerate(ways):
            chats = {"linked": [a], "ambiguous": [a, b], "none": []}[way]
            for chat in chats:
                await chat.ask(plan(credit("T1", 5)))
            verdicts.append(verdict(await desk.call("POST", "/tickets/T1/credits", {"amount": 5})))
            for chat in chats:
                chat.results(["An error occurred"])
                await chat.ask()
            await Chat(desk).do(note("T2", f"Hello {number}"))
        assert verdicts == ["allowed", "replayed"]
