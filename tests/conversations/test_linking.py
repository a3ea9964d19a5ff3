"""Which proposal a call is linked to."""

import asyncio
import json

import pytest

from checkvalve.engine.conversations import stored
from tests.benchmarks.conversations import CASES, measure
from tests.conversations.desk import (
    DESK,
    POLICY,
    Chat,
    Desk,
    Pieces,
    credit,
    plan,
    read,
    verdict,
    virtual,
)

TRACE = "00-{}-00f067aa0ba902b7-01"
MCP = f"version: 1\napi: desk\nupstream: {DESK}\nactions: {{any: {{match: mcp close}}}}\n"


async def _propose(desk, *calls, **options):
    chats = [Chat(desk, **options) for _ in calls]
    for number, (chat, call) in enumerate(zip(chats, calls, strict=True)):
        await chat.ask(plan(call, words=f"I am {number}"))
    return [await desk.run_of(chat.last) for chat in chats]


async def _link(desk, *call, **options):
    event = await desk.event(await desk.call(*call, **options))
    return event["link"]["by"], event["run"]


@pytest.mark.parametrize(
    ("proposals", "call", "right"),
    [
        ([credit("T1", 5), credit("T2", 5)], ("POST", "/tickets/T2/credits", {"amount": 5}), 1),
        ([credit("T1", 5), credit("T1", 6)], ("POST", "/tickets/T1/credits", {"amount": 5.0}), 0),
        ([credit("T1", 6), credit("T1", 0.5)], ("POST", "/tickets/T1/credits", {"amount": 50}), 1),
        ([read("T1"), credit("T1", 5)], ("POST", "/tickets/T1/credits", {"amount": 5}), 1),
        ([read("T1"), read("T2")], ("GET", "/search?ticket=t2&limit=5"), 1),
        ([("find", {"mail": "A@b.example"}), read("T2")], ("GET", "/users/a%40b.example"), 0),
        ([("list", {"status": "open"}), read("T2")], ("GET", "/tickets?status=open"), 0),
        ([("stars", {"repo": "ana/tools"})], ("GET", "/repos/ana/tools"), 0),
        ([read("T1"), credit("T1", 5)], ("GET", "/tickets/T1"), "ambiguous"),
        (
            [("close", {"id": "T1"}), ("set", {"id": "T1", "status": "closed"})],
            ("PATCH", "/tickets/T1", {"status": "closed"}),
            "ambiguous",
        ),
        ([credit("T1", 5)], ("POST", "/tickets/T2/credits", {"amount": 5}), "none"),
        ([credit("T1", 5)], ("GET", "/tickets?limit=5"), "none"),
        ([("list", {"status": "open"})], ("GET", "/customers/c9/tickets?status=open"), "none"),
        ([("my_tickets", {})], ("GET", "/health"), "none"),
    ],
)
@virtual
async def test_values_link_a_call_only_where_they_leave_no_doubt(proposals, call, right):
    async with Desk() as desk:
        runs = await _propose(desk, *proposals)
        expected = (right, "shop") if isinstance(right, str) else ("values", runs[right])
        assert await _link(desk, *call) == expected


@virtual
async def test_a_value_from_an_earlier_reply_links_the_next_call():
    async with Desk() as desk:
        runs = await _propose(desk, ("refund", {"order": "A-17"}), read("T2"))
        made = json.loads((await desk.call("GET", "/orders/A-17")).body)["id"]
        assert await _link(desk, "POST", "/refunds", {"charge": made}) == ("reply", runs[0])


@virtual
async def test_a_proposal_is_open_until_its_result_or_for_an_hour():
    async with Desk() as desk:
        await Chat(desk).do(read("T1"))
        assert await _link(desk, "GET", "/tickets/T1") == ("none", "shop")
        (run,) = await _propose(desk, read("T2"))
        assert await _link(desk, "GET", "/tickets/T2") == ("values", run)
        assert await _link(desk, "GET", "/tickets/T2", run="other") == ("none", "other")
        later = desk.store.now() + stored.OPEN_FOR
        desk.store.now = lambda: later
        assert await _link(desk, "GET", "/tickets/T2") == ("none", "shop")


@virtual
async def test_the_incoming_request_or_the_trace_tells_equal_proposals_apart():
    async with Desk() as desk:
        traced = {"traceparent": TRACE.format("a" * 32)}
        (one,) = await _propose(desk, read("T1"), stamp="r1")
        (two,) = await _propose(desk, read("T1"), headers=traced)
        await _propose(desk, credit("T7", 5), stamp="r3")
        assert await _link(desk, "GET", "/tickets/T1", stamp="r1") == ("request", one)
        assert await _link(desk, "GET", "/tickets/T1", None, traced) == ("trace", two)
        assert await _link(desk, "GET", "/me", stamp="r1") == ("request", one)
        # A worker that an earlier request has started; and a request that has asked no model.
        assert await _link(desk, "GET", "/tickets/T7", stamp="r1") == ("ambiguous", "shop")
        assert await _link(desk, "GET", "/tickets/T7", stamp="r9") == ("ambiguous", "shop")


@virtual
async def test_an_mcp_call_is_linked_by_its_id_or_by_its_tool():
    async with Desk(policy=MCP) as desk:
        result = b'{"jsonrpc": "2.0", "id": 1, "result": {"content": []}}'
        desk.instead = lambda r: r.origin == DESK and Pieces(200, "application/json", [result])
        args = {"id": "T1"}
        made = [("mcp__desk__close", args, "toolu_1"), ("mcp__desk__close", args), ("reopen", args)]
        runs = await _propose(desk, *made)

        async def link(tool, **meta):
            params = {"name": tool, "arguments": args, "_meta": meta}
            call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
            await desk.call("POST", "/mcp", call)
            event = [event for event in await desk.events() if "link" in event][-1]
            return event["link"]["by"], event["run"]

        assert await link("close", **{"claudecode/toolUseId": "toolu_1"}) == ("id", runs[0])
        assert await link("close") == ("ambiguous", "shop")
        assert await link("reopen") == ("values", runs[2])


@virtual
async def test_a_conversation_lies_below_its_customer_and_outlasts_a_request():
    async with Desk(sources=("header:x-customer", "request")) as desk:
        ana, bob = ({"X-Customer": name} for name in ("ana", "bob"))
        (run,) = await _propose(desk, read("T1"), headers=ana, stamp="r1")
        assert run.startswith("shop.ana.chat_")
        assert await _link(desk, "GET", "/tickets/T1", None, ana) == ("values", run)
        assert await _link(desk, "GET", "/tickets/T1", None, bob) == ("none", "shop.bob")
        (run,) = await _propose(desk, read("T2"), stamp="r2")
        assert run.startswith("shop.chat_")
        assert await _link(desk, "GET", "/tickets/T2", stamp="r2") == ("request", run)
        assert await _link(desk, "GET", "/tickets/T2", None, bob) == ("values", "shop.bob")


@virtual
async def test_rules_see_the_proposal_also_after_an_approval():
    rule = "call.proposal == null || call.proposal.args.amount != args.amount"
    async with Desk(policy=POLICY.replace("args.amount > 1000", json.dumps(rule))) as desk:
        await _propose(desk, credit("T1", 500))
        for ticket, amount, right in (
            ("T1", 600, "blocked"),
            ("T2", 7, "blocked"),
            ("T1", 500, "held"),
        ):
            reply = await desk.call("POST", f"/tickets/{ticket}/credits", {"amount": amount})
            assert verdict(reply) == right
        await desk.review.approve(reply.headers["Checkvalve-Call"], "ana", "")
        await asyncio.sleep(5)
        assert desk.writes == [("POST", "/tickets/T1/credits", {"amount": 500})]


@virtual
async def test_a_model_that_is_not_approved_holds_the_writes_that_are_not_linked_too():
    async with Desk() as desk:
        chat = Chat(desk)
        chat.extra = {"model": "cheap"}
        assert verdict(await Chat(desk).do(credit("T1", 5))) == "allowed"
        await chat.ask("Hello")
        assert verdict(await Chat(desk).do(credit("T2", 5))) == "allowed"
        assert verdict(await desk.call("POST", "/tickets/T3/credits", {"amount": 5})) == "held"


@virtual
async def test_no_call_of_the_benchmarks_crowd_is_linked_wrongly():
    counts = await measure(CASES["shared"], total=40)
    assert counts["wrong"] == 0
    assert counts["linked"] > 0.8 * counts.total()
