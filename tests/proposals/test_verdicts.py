"""Proposals meet the same rules, guards, queue and log as other calls."""

import asyncio
import json

import pytest

from checkvalve.authoring.testing.bench import Agent
from checkvalve.core.call import Caller
from checkvalve.core.errors import StoreError
from checkvalve.core.http import Bounds, Headers, Request
from tests.conversations.desk import Pieces, plan, read, verdict, virtual
from tests.proposals.workshop import SHELL, Talk, Workshop, shell
from tests.support.model import FORMATS

every_format = pytest.mark.parametrize("form", FORMATS)
PAY = ("pay", {"amount": 60})
BUDGET = """
limits: {budget: {actions: [pay], sum: args.amount, max: 100}}
actions:
  pay: {match: tool pay, outcome: {failed: "response.body == 'declined'"}}
"""
RELEASE = """
holds: {wait: 0s}
actions:
  test: {match: tool test, remember: {tested: response.body.commit}}
  deploy:
    match: tool deploy
    rules: [{block: "run.memory.tested != args.commit", reason: Another commit was tested.}]
workflows:
  release:
    key: args.app
    initial: new
    transitions:
      - {action: test, from: new, to: tested}
      - {action: deploy, from: tested, to: live}
"""
TEST, DEPLOY = ("test", {"app": "a"}), ("deploy", {"app": "a", "commit": "c1"})


@every_format
@virtual
async def test_a_refused_call_becomes_text_and_its_siblings_go_on(form):
    async with Workshop() as shop:
        talk = Talk(shop, form)
        await talk.ask(plan([shell("wipe /"), shell("ls"), ("shell", {}), ("other", {})]))
        assert "Nothing is wiped." in talk.said and "Checkvalve: invalid" in talk.said
        assert "wipe /" not in talk.said
        await talk.act()
        await talk.ask()
        assert talk.ran == [shell("ls"), ("other", {})]
        assert await shop.kinds() == [["refused"], ["sending", "applied"], ["refused"]]


@every_format
@virtual
async def test_an_approval_lets_one_equal_proposal_go(form):
    async with Workshop() as shop:
        talk = Talk(shop, form)
        for _ in range(2):
            await talk.do(shell("push"))
        (held,) = await shop.held()
        assert held in talk.said and talk.ran == []
        await shop.approve(held)
        await talk.do(shell("push --force"))
        for _ in range(2):
            await talk.do(shell("push"))
        assert talk.ran == [shell("push")]
        assert (await shop.ctx.ledger.get(held)).state == "applied"
        assert len(await shop.held()) == 2


@every_format
@virtual
async def test_an_approval_serves_only_the_conversation_that_asked_for_it(form):
    async with Workshop() as shop:
        ada, bo = Talk(shop, form), Talk(shop, form)
        await ada.do(shell("push"), words="I am Ada")
        await shop.approve(*await shop.held())
        await bo.do(shell("push"), words="I am Bo")
        await ada.do(shell("push"))
        assert (ada.ran, bo.ran) == ([shell("push")], [])


@every_format
@pytest.mark.parametrize("is_approved", [True, False])
@virtual
async def test_the_brief_tells_once_of_a_late_decision(form, is_approved):
    async with Workshop(brief=True) as shop:
        talk = Talk(shop, form)
        await talk.do(shell("push"))
        (held,) = await shop.held()
        await (shop.approve(held) if is_approved else shop.review.deny(held, "ana", ""))
        await talk.do(shell("push"), words="Again")
        await talk.do(shell("ls"))
        (note,) = talk.notes
        news = "was approved, and has not run yet" if is_approved else "was denied"
        assert f'"tool shell" ({held}) {news}' in note
        assert len(talk.ran) == 1 + is_approved


@pytest.mark.parametrize("shadow", [False, True])
@virtual
async def test_a_route_whose_tool_calls_are_not_read_is_closed(shadow):
    closed = ["GET /responses/resp_1", "GET /responses/resp_1?stream=true", "POST /threads/runs"]
    closed += ["POST /threads/t/runs", "POST /threads/t/runs/r/submit_tool_outputs"]
    closed += ["POST /v1beta/interactions", "POST /models/m:streamRawPredict"]
    closed += ["POST /model/m/invoke-with-response-stream", "POST /model/m/converse"]
    others = ["GET /models", "POST /responses/input_tokens", "POST /evals/e/runs"]
    async with Workshop(SHELL + f"shadow: {shadow}".lower()) as shop:
        shop.instead = lambda request: Pieces(200, "application/json", [b"{}"])
        for route in closed + others:
            method, path = route.split()
            reply = await shop.call(method, f"http://127.0.0.1:10{path}")
            assert (verdict(reply) == "blocked") == (route in closed and not shadow), route


@virtual
async def test_a_reply_waits_for_its_holds_side_by_side():
    async with Workshop(SHELL.replace("0s", "5m")) as shop:
        talk = Talk(shop)
        asking = asyncio.ensure_future(talk.ask(plan([shell("push a"), shell("push b")])))
        await asyncio.sleep(10)
        first, second = await shop.held()
        await shop.review.deny(first, "ana", "Not that one.")
        await shop.approve(second)
        await asking
        assert [args for *_, args in talk.pending] == [{"command": "push b"}]
        assert "Not that one." in talk.said


@virtual
async def test_two_conversations_that_wait_for_one_hold_run_it_once():
    async with Workshop(SHELL.replace("0s", "1m") + "    dedupe: true") as shop:
        talks = [Talk(shop), Talk(shop)]
        asking = asyncio.gather(*(talk.do(shell("push")) for talk in talks))
        await asyncio.sleep(10)
        await shop.approve(*await shop.held())
        await asking
        assert sorted(len(talk.ran) for talk in talks) == [0, 1]


@virtual
async def test_a_tool_that_two_policies_hold_needs_each_approval_only_once():
    async with Workshop(SHELL, SHELL) as shop:
        talk = Talk(shop)
        for _ in range(2):
            await talk.do(shell("push"))
            assert talk.ran == []
            await shop.approve((await shop.held())[-1])
        for _ in range(2):
            await talk.do(shell("push"))
        assert talk.ran == [shell("push")]


@virtual
async def test_an_ignored_argument_may_differ_from_the_one_that_was_approved():
    async with Workshop(SHELL + "    dedupe: {ignore: [why], window: 0s}") as shop:
        talk = Talk(shop)
        await talk.do(("shell", {"command": "push", "why": "a"}))
        await shop.approve(*await shop.held())
        await talk.do(("shell", {"command": "push", "why": "b"}), shell("ls"), shell("ls"))
        assert len(talk.ran) == 3


@virtual
async def test_a_websocket_to_a_model_is_told_to_use_http():
    async with Workshop() as shop:
        request, agent = Request("GET", "http://127.0.0.1:10", "/responses", Headers()), Agent()
        await shop.engine.handle(request, Caller(), agent, websocket=True)
        assert (agent.reply.status, verdict(agent.reply)) == (426, "blocked")


@virtual
async def test_an_approval_outlasts_an_agent_that_has_left():
    async with Workshop(SHELL.replace("0s", "5m")) as shop:
        talk, agent = Talk(shop), Agent()
        await talk.do(("other", {}))  # a first request that is sent again starts a new conversation
        talk.user(plan([shell("ls"), shell("push")]))
        asking = asyncio.ensure_future(talk.ask(agent=agent))
        await asyncio.sleep(10)
        agent.hang_up()
        await asking
        assert await shop.kinds() == [["sending", "failed"], ["held"]]
        await shop.approve(*await shop.held())
        await talk.do(shell("push"))
        assert talk.ran[1:] == [shell("push")]


@virtual
async def test_equal_proposals_are_no_duplicates_unless_the_policy_says_so():
    async with Workshop(SHELL + "  pay: {match: tool pay, dedupe: true}") as shop:
        talks = [Talk(shop) for _ in range(3)]
        await asyncio.gather(*(talk.do([shell("ls"), shell("ls")]) for talk in talks))
        assert [len(talk.ran) for talk in talks] == [2, 2, 2]
        talk = Talk(shop)
        await talk.do([PAY, PAY], PAY)
        assert talk.ran == [PAY] and "It repeats call" in talk.said
        assert await shop.held() == []


@every_format
@virtual
async def test_a_result_is_the_outcome(form):
    policy = BUDGET.replace("body ==", "body.out ==") if form == "gemini" else BUDGET
    async with Workshop(policy) as shop:
        talk = Talk(shop, form)
        talk.result = "declined"
        await talk.do(PAY, PAY)
        talk.result = "paid"
        await talk.do(PAY, PAY)
        assert [kinds[-1] for kinds in await shop.kinds()] == [
            *["failed"] * 2,
            "applied",
            "refused",
        ]


@virtual
async def test_a_proposal_counts_while_its_result_is_out_and_if_none_comes():
    async with Workshop(BUDGET) as shop:
        talk = Talk(shop)
        await talk.ask(plan([PAY, PAY]))
        assert len(talk.pending) == 1
        await asyncio.sleep(3700)
        assert await shop.kinds() == [["sending", "applied"], ["refused"]]
        assert await shop.held() == []


@virtual
async def test_a_workflow_moves_on_a_result_and_memory_has_its_fields():
    async with Workshop(RELEASE) as shop:
        talk = Talk(shop)
        talk.result = '{"commit": "c1"}'
        await talk.do(DEPLOY)
        await talk.do(TEST, ("deploy", {"app": "a", "commit": "c2"}))
        assert "Another commit was tested." in talk.said
        for _ in range(2):
            await talk.do(DEPLOY)
        assert talk.ran == [TEST, DEPLOY]


@pytest.mark.parametrize("ending", ["an error", "no result"])
@virtual
async def test_a_step_of_a_workflow_that_is_in_doubt_goes_to_a_person(ending):
    async with Workshop(RELEASE) as shop:
        talk = Talk(shop, "anthropic")
        await talk.ask(plan(TEST))
        assert await shop.held() == []
        if ending == "an error":
            await talk.act()
            talk.items[-1]["content"][0]["is_error"] = True
            await talk.ask()
        else:
            await asyncio.sleep(3700)
        assert [item.kind for item in await shop.review.items()] == ["unknown"]


@virtual
async def test_state_comes_from_another_api_and_the_tools_own_write_does_not_wait():
    policy = """
actions:
  close:
    match: tool close
    state: {ticket: desk.ticket(args.id)}
    rules: [{block: "state.ticket.status != 'open'", reason: It is not open.}]
"""
    async with Workshop(policy) as shop:
        talk, close = Talk(shop), ("close", {"id": "T1"})
        await talk.ask(plan(close))
        assert verdict(await shop.call("PATCH", "/tickets/T1", {"status": "closed"})) == "allowed"
        await talk.act()
        await talk.ask()
        await talk.do(close)
        assert talk.ran == [close] and "It is not open." in talk.said


@virtual
async def test_a_loop_is_stopped_however_slow_the_model_is():
    async with Workshop() as shop:
        shop.delay, talk = lambda request: 3, Talk(shop)
        await talk.do(*[shell("ls")] * 12)
        assert len(talk.ran) == 10 and "in a loop" in talk.said


@virtual
async def test_shadow_mode_changes_no_byte():
    async with Workshop(SHELL + "shadow: true") as shop:
        talk = Talk(shop)
        await talk.ask(plan([shell("wipe"), shell("push"), ("shell", [])]))
        assert talk.said == json.dumps(shop.model.whole)
        would = [e["shadow"]["verdict"] for e in await shop.events() if e.get("shadow")]
        assert would == ["blocked", "held", "invalid"]


@virtual
async def test_each_policy_that_names_a_tool_must_let_it_go():
    second = """
unmatched: {write: block}
actions: {pay: {match: "tool pa?", rules: [{block: "has(args.x)", reason: No x.}]}}
"""
    async with Workshop(BUDGET + "  read: {match: tool get_*, effect: read}", second) as shop:
        talk = Talk(shop)
        for call in (("pay", {"amount": 60, "x": 1}), PAY, read("T1"), ("other", {})):
            await talk.do(call)
        assert talk.ran == [PAY, read("T1")] and "no action for tool other" in talk.said


@virtual
async def test_the_agent_cannot_make_a_proposal_itself():
    async with Workshop() as shop:
        reply = await shop.call("POST", "http://local.model.invalid/", {"command": "ls"})
        assert verdict(reply) == "blocked"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"input": 7}, "does not have the shape of Responses"),
        ({"input": "x" * 3000}, "--max-body"),
        ({"input": "Hello", "background": True}, "background"),
    ],
)
@virtual
async def test_a_question_whose_answer_could_not_be_judged_is_not_sent(body, cause):
    async with Workshop(bounds=Bounds(size=2000)) as shop:
        reply = await shop.call("POST", "http://127.0.0.1:10/responses", body)
        assert (verdict(reply), shop.questions) == ("invalid", [])
        assert cause in reply.body.decode()


@virtual
async def test_no_call_passes_while_the_store_is_down():
    async def down(*_):
        raise StoreError("down")

    async with Workshop() as shop:
        talk = Talk(shop)
        shop.instead = lambda request: setattr(shop.store, "commit", down)
        await talk.ask(plan(shell("ls")))
        assert talk.pending == [] and "store is down" in talk.said
