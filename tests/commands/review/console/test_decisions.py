"""A decision is always the one that was meant."""

import asyncio
import random

from aiohttp import web
from playwright.sync_api import expect

from tests.commands.review.calls import held, refund
from tests.support.proxy import call_id
from tests.support.waiting import until


def slow_sheets(api):
    async def charge(request):
        await asyncio.sleep(0.7)
        return web.json_response(api.records["/charges/ch_1"])

    api.handlers["/charges/ch_1"] = charge


def test_denials_typed_in_a_row_send_nothing(api, agent, proxy, page, visit):
    calls = [held(refund(agent, amount)) for amount in (101, 102, 103, 104)]
    slow_sheets(api)
    visit()
    expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    for _ in range(3):
        page.keyboard.type("dnot a valid refund\n", delay=40)
    until(lambda: len(proxy.queue()) == 1)
    past = [proxy.admin.get(f"/v1/queue/history/{call}").json() for call in calls]
    assert [item["note"] for item in past] == ["not a valid refund"] * 3 + [None]
    assert api.writes == []


def test_no_stream_of_typing_approves_or_settles(api, agent, proxy, page, visit):
    call = held(refund(agent, 101))
    api.fail_next(after="drop")
    lost = call_id(agent.post("/pings"))
    noise = random.Random(1).choices(["Tab", "Enter", "Space", "a", "y", "n"], k=25)
    for item, label, key in ((call, "Approve", "a"), (lost, "It had no effect", "n")):
        visit(f"queue/{item}")
        expect(page.get_by_role("button", name=label)).to_be_enabled()
        page.keyboard.type("this is not a valid refund\n", delay=10)
        expect(page.locator("dialog")).to_have_count(0)
        page.keyboard.type(f"{key}lready refunded\n\n")
        page.get_by_role("dialog").get_by_role("button", name=label).focus()
        for pressed in ("Enter", "Space"):
            page.keyboard.press(pressed)
        expect(page.get_by_role("dialog")).to_be_visible()
        for pressed in noise:
            page.keyboard.press(pressed)
        page.keyboard.press("Escape")
    assert (proxy.item(lost)["state"], len(api.writes)) == ("unknown", 1)


def test_a_filter_takes_the_choice_with_it(api, proxy, page, visit, confirm):
    hidden = held(refund(proxy.agent(name="billing"), 101))
    wanted = held(refund(proxy.agent(name="support-bot"), 202))
    visit()
    expect(page.locator("article")).to_contain_text(hidden)
    page.get_by_label("Filter").fill("support-bot")
    expect(page.locator("a.row")).to_have_count(1)
    page.get_by_role("button", name="Deny", exact=True).click()
    for named in ("support-bot", "ch_1", "202"):
        expect(page.get_by_role("dialog")).to_contain_text(named)
    confirm()
    expect(page.get_by_role("status")).to_contain_text("denied")
    assert [proxy.item(call)["state"] for call in (hidden, wanted)] == ["held", "denied"]
