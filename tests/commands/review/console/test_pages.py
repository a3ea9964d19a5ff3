import re

import pytest
from aiohttp import web
from playwright.sync_api import Error, expect

from tests.commands.review.calls import held, refund
from tests.support.proxy import message, verdict

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script>\u202e\u3164"


def test_a_reviewer_decides_by_keyboard_as_items_come(api, agent, proxy, page, visit, confirm):
    visit()
    assert "ticket" not in page.url and page.context.cookies() == []
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    first = held(agent.patch("/customers/cus_1", json={"plan": "free", "seats": 2**53 + 1}))
    second = held(refund(agent, 101))
    expect(page.locator("a.row")).to_have_count(2)
    expect(page.locator(".diff tbody tr")).to_have_text(['plan"team""free"', f"seats5{2**53 + 1}"])

    page.keyboard.press("j")
    expect(page.get_by_role("meter")).to_have_attribute("aria-valuetext", "0 + 101 of 50,000")
    page.keyboard.press("a")
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_have_count(0)
    page.keyboard.press("d")
    confirm("Ask billing.")
    expect(page.get_by_role("status")).to_have_text(f"{second}: denied, and not sent.")
    assert ("Ask billing." in message(refund(agent, 101)), api.writes) == (True, [])

    expect(page.get_by_role("heading", name="update_customer")).to_be_visible()
    expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    page.keyboard.press("a")
    confirm()
    expect(page.get_by_role("status")).to_contain_text("sent and applied")
    assert (len(api.effects), proxy.item(first)["reviewer"]) == (1, "olga")


def test_a_confirmation_is_for_the_reason_that_it_showed(
    api, agent, proxy, page, visit, charge, confirm
):
    call = held(refund(agent, 101))
    visit()
    page.get_by_role("button", name="Approve").click()
    charge["flagged"] = True
    proxy.decide("approve", call, reviewer="olga")
    confirm()
    expect(page.get_by_role("status")).to_contain_text("was not approved")
    expect(page.get_by_text("Held again, for a new reason.")).to_be_visible()
    assert api.writes == []


@pytest.mark.phone
def test_a_pasted_token_signs_in_and_is_not_kept(api, agent, proxy, page, token_of, confirm):
    held(refund(agent, 5000))
    page.goto(proxy.site + "/")
    for token, then in (("wrong", "That token is wrong"), (token_of("bob"), "bob (reviewer)")):
        expect(page.locator("a.row")).to_have_count(0)
        page.get_by_label("Admin or reviewer token").fill(token)
        page.keyboard.press("Enter")
        expect(page.get_by_text(then)).to_be_visible()
    assert token not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    expect(page.locator("#tabs a")).to_have_text(["Queue1", "History", "Waivers"])
    page.get_by_role("button", name="Approve").click()
    confirm()
    expect(page.get_by_role("status")).to_contain_text("It still needs 1 reviewer.")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert api.writes == []


@pytest.mark.phone
def test_an_agents_text_stays_text_on_every_page(agent, page, visit):
    call = held(agent.post("/notes", json={"text": HOSTILE, HOSTILE: 1}, headers={"X": "<b>"}))
    agent.post("/cases/<img src=x onerror=alert(1)>/open")
    for place in (f"queue/{call}", f"runs/{agent.run}", "workflows"):
        visit(place)
        expect(page.locator("#tabs [aria-current]")).to_contain_text(place[1:4])
        expect(page.locator("article")).to_contain_text("<img src=x onerror=alert(1)>")
        assert page.locator("main img, main script, main b").count() == 0
        assert not {"\u202e", "\u3164"} & set(page.locator("main").text_content())
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")


def test_a_header_that_may_change_the_call_is_in_plain_view(agent, proxy, page, visit):
    call = held(agent.post("/notes", json={"text": "a"}, headers={"Accept-Data-Loss": "gladly"}))
    visit(f"queue/{call}")
    expect(page.get_by_text("gladly").first).to_be_visible()
    sheet = proxy.cli("queue", "show", call).stdout
    assert "Accept-Data-Loss: gladly" in sheet and "user-agent" not in sheet.lower()


@pytest.mark.phone
def test_another_site_can_neither_frame_it_nor_call_it(api, agent, proxy, browser):
    admin, call = proxy.about["admin"], held(refund(agent, 101))

    async def other_site(request):
        return web.Response(
            text=f'<iframe src="{admin}/console/">x</iframe>', content_type="text/html"
        )

    api.handlers["/site"] = other_site
    with browser.new_page() as page:
        page.goto(f"{api.url}/site")
        assert page.frames[1].url.startswith("chrome-error:")
        url, token = f"{admin}/v1/queue/{call}/approve", proxy.admin.headers["Authorization"]
        with pytest.raises(Error, match="Failed to fetch"):
            page.evaluate(
                "([url, Authorization]) => fetch(url, {method: 'POST', headers: {Authorization}})",
                [url, token],
            )
    assert (proxy.item(call)["state"], api.writes) == ("held", [])


def test_a_run_shows_its_causes_and_is_frozen_and_rolled_back(api, agent, page, visit, confirm):
    agent.get("/customers/cus_1")
    agent.patch("/customers/cus_1", json={"seats": 50})
    visit(f"runs/{agent.run}")
    page.get_by_text("Because of").get_by_role("link").click()
    expect(page.locator("li[aria-current]")).to_contain_text("GET /customers/cus_1")

    page.keyboard.press("f")
    confirm("Looks wrong.")
    expect(page.get_by_text("Frozen by olga. Looks wrong.")).to_be_visible()
    assert verdict(agent.post("/pings")) == "frozen"

    page.keyboard.press("b")
    expect(page.get_by_role("dialog")).to_contain_text("PATCH /customers/cus_1")
    assert api.records["/customers/cus_1"]["seats"] == 50
    confirm()
    expect(page.get_by_role("dialog", name="Rolled back")).to_contain_text("undone")
    assert (api.records["/customers/cus_1"]["seats"], len(api.effects)) == (5, 2)
    page.keyboard.press("Escape")
    expect(page.get_by_text("Takes back")).to_be_visible()


def test_a_rollback_is_not_made_on_a_plan_that_is_out_of_date(api, agent, page, visit, confirm):
    agent.patch("/customers/cus_1", json={"seats": 50})
    visit(f"runs/{agent.run}")
    expect(page.get_by_role("heading", name=agent.run)).to_be_visible()
    page.keyboard.press("b")
    expect(page.get_by_role("dialog")).to_be_visible()
    agent.patch("/customers/cus_1", json={"seats": 60})
    confirm()
    expect(page.get_by_role("status")).to_contain_text("Nothing was sent")
    assert len(api.effects) == 2


def test_limits_workflows_and_the_kill_switch(agent, page, visit, confirm):
    refund(agent, 42)
    for step in ("open", "escalate"):
        agent.post(f"/cases/k1/{step}")
    visit()
    page.keyboard.press("3")
    gauge = page.get_by_role("meter", name=agent.headers["Checkvalve-Agent"])
    expect(gauge).to_have_attribute("aria-valuetext", "42 of 50,000")

    page.keyboard.press("4")
    page.get_by_role("link", name="k1").click()
    expect(page.locator(".state.current")).to_have_text(re.compile("^escalated"))
    assert (page.locator(".state").count(), page.locator(".way").count()) == (5, 8)

    for action, wanted in (("Freeze everything", "frozen"), ("Resume everything", "allowed")):
        page.get_by_role("button", name=action).click()
        confirm()
        expect(page.get_by_role("button", name=action)).to_have_count(0)
        assert verdict(refund(agent, 1)) == wanted
