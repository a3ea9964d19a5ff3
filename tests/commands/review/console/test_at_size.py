"""A backlog, its history and waivers; and what each page says when there is much to say."""

import uuid

import pytest
from playwright.sync_api import expect

from tests.commands.review.calls import bearer, held, refund
from tests.support.proxy import verdict


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


@pytest.mark.phone
def test_one_agents_60_of_300_are_denied_and_an_approval_is_found(api, proxy, page, visit):
    names = ["support-bot", "support-bot-2", "billing", "sales", "ops"]
    agents = [proxy.agent(name=name) for name in names]
    api.records["/charges/ch_77"] = api.records["/charges/ch_1"]
    old = held(agents[2].post("/refunds", json={"charge": "ch_77", "amount": 777}))
    proxy.decide("approve", old, reviewer="ann", note="The customer called.")
    for n in range(300):
        held(agents[n % 5].post("/notes", json={"text": "x" * 400, "amount": 1234500 + n}))
    visit()
    expect(page.get_by_text("1 to 50 of 300")).to_be_visible()
    amount = page.locator("a.row .amount").first
    assert amount.evaluate("e => e.scrollWidth <= e.clientWidth && e.innerText") == "amount=1234500"
    button(page, "Next").click()
    expect(amount).to_have_text("amount=1234550")
    page.get_by_label("Filter").fill("nobody")
    expect(page.get_by_text("Others that wait: 300.")).to_be_visible()

    page.get_by_label("Filter").fill("support-bot")
    expect(page.get_by_text("60 of 300 match")).to_be_visible()
    page.reload()
    button(page, "Select all that match").click()
    button(page, "Deny 60 selected").click()
    expect(page.get_by_role("dialog")).to_contain_text("60 by support-bot")
    page.keyboard.type("It loops.\n")
    expect(page.get_by_role("status")).to_have_text("Denied 60 of 60.")
    left = [item["agent"] for item in proxy.queue()]
    assert (len(left), "support-bot" in left, len(api.effects)) == (240, False, 1)

    page.get_by_role("link", name="History").click()
    page.get_by_label("Search the history").fill("ch_77")
    expect(page.locator("a.row")).to_have_count(1)
    for told in ("by ann", "The customer called.", "777", "shop answered 200", "Trace"):
        expect(page.locator("article")).to_contain_text(told)


@pytest.mark.phone
def test_two_reviewers_make_a_waiver_from_an_item(
    api, agent, proxy, page, visit, confirm, token_of
):
    call = held(agent.post("/payouts", json={"amount": 5}))
    alice = bearer(token_of("alice"))
    proxy.admin.post(f"/v1/queue/{call}/approve", json={"note": "Seen it."}, headers=alice)
    visit(f"queue/{call}", alice)
    expect(page.get_by_text("You cannot give one.")).to_be_visible()
    expect(page.locator("article")).to_contain_text("Seen it.")
    expect(button(page, "Approve")).to_have_count(0)
    button(page, "Waive…").click()
    page.get_by_label("Only when").fill("args.amount <")
    confirm("Month end.")
    expect(page.get_by_role("dialog")).to_contain_text("does not compile")
    page.get_by_label("Only when").fill("args.amount < 10")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("status")).to_contain_text("is pending")
    held(agent.post("/payouts", json={"amount": 6}))

    visit("waivers", bearer(token_of("bob")))
    expect(page.get_by_text("Month end.")).to_be_visible()
    for label, state, amount, then in (
        ("Approve", "active", 7, "allowed"),
        ("Revoke", "revoked", 8, "held"),
    ):
        button(page, label).click()
        page.keyboard.press("Control+Enter")
        expect(page.get_by_role("status")).to_contain_text(f"is {state}")
        assert verdict(agent.post("/payouts", json={"amount": amount})) == then
    assert len(api.effects) == 1


def test_freezes_say_what_they_stop(api, proxy, page, visit, confirm):
    parent = proxy.agent(name=f"bot-{uuid.uuid4().hex[:6]}")
    child = proxy.agent(run=f"{parent.run}.child")
    call = held(refund(parent, 101))
    child.get("/customers/cus_1")
    visit(f"runs/{parent.name}")
    expect(page.get_by_text("There is no such run")).to_be_visible()
    expect(button(page, "Freeze")).to_have_count(0)
    page.get_by_role("link", name="search for its runs").click()
    expect(page.get_by_role("heading", name=parent.run)).to_be_visible()

    visit(f"queue/{call}")
    expect(button(page, "Approve")).to_be_enabled()
    for run, note in ((child.run, "It loops."), (parent.run, "A drill.")):
        proxy.admin.post(f"/v1/runs/{run}/freeze", json={"note": note})
    expect(page.locator("article")).to_contain_text("A drill.")
    expect(button(page, "Approve")).to_have_count(0)
    visit(f"runs/{child.run}")
    expect(page.get_by_text("Frozen by admin. It loops.")).to_be_visible()
    visit(f"runs/{parent.run}")
    expect(page.get_by_text("has a freeze of its own")).to_be_visible()
    button(page, "Resume").click()
    confirm()
    expect(page.get_by_role("status")).to_contain_text(f"Still frozen: {child.run}")
    assert (verdict(child.get("/customers/cus_1")), api.writes) == ("frozen", [])


def test_a_run_keeps_saying_what_its_rollback_left(agent, proxy, page, visit):
    for amount in range(1, 26):
        refund(agent, amount)
    proxy.admin.post(f"/v1/runs/{agent.run}/rollback")
    visit(f"runs/{agent.run}")
    expect(page.locator(".left tr")).to_have_count(25)
    expect(page.locator(".left tr").first).to_contain_text('charge="ch_1"  amount=25')
    expect(page.locator("article")).not_to_contain_text("It was rolled back.")
    visit("limits")
    expect(page.get_by_text("in 60h")).to_be_visible()


def test_the_overdue_entity_comes_first_and_can_be_moved(agent, proxy, page, visit, confirm):
    key = uuid.uuid4().hex[:8]
    agent.post(f"/cases/{key}/park")
    for n in range(52):
        agent.post(f"/cases/{key}-{n}/open")
    visit()
    expect(button(page, "Move…")).to_be_visible()
    visit("workflows")
    expect(page.locator("a.row").first).to_contain_text(f"{key}parkedoverdue")
    page.get_by_label("Search the entities").fill(f"{key}-0")
    expect(page.locator("a.row")).to_have_count(1)
    visit("queue")
    button(page, "Move…").click()
    page.get_by_label("New state").select_option("closed")
    confirm("Done by hand.")
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    assert proxy.admin.get("/v1/workflows/case", params={"key": key}).json()["state"] == "closed"


def test_exact_digits_an_upstreams_error_and_a_server_that_hangs(
    api, agent, proxy, page, visit, confirm
):
    held(agent.post("/notes", content='{"text": "a", "amount": 4.999999999999999999}'))
    page.clock.install()
    visit()
    button(page, "Approve").click()
    expect(page.get_by_role("dialog")).to_contain_text("4.999999999999999999")
    api.fail_next(before=402)
    confirm()
    expect(page.locator("article")).to_contain_text("fault 402")

    with page.expect_request("**/v1/console/session"):
        page.route("**/v1/**", lambda route: None)
    page.clock.run_for(6000)
    expect(page.locator("#banner")).to_contain_text("The server does not answer.")
