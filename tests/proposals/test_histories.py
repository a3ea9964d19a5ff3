"""After a refusal, a Responses provider gets a history that keeps its rules."""

import json

import pytest

from tests.conversations.desk import virtual
from tests.proposals.workshop import Talk, Workshop, shell
from tests.support.model import Say


def script(*commands):
    return lambda asked: Say("", [] if asked.history[1:] else list(map(shell, commands)), True)


def sent(shop):
    """What the provider got last."""
    items = json.loads(shop.questions[-1])["input"]
    assert "msg_checkvalve" not in json.dumps(items)
    return [(i.get("role") or i["type"], i.get("call_id", "")[-1:]) for i in items], items


@pytest.mark.parametrize("by_reference", [False, True])
@virtual
async def test_a_reasoning_item_goes_back_with_its_call_and_that_with_the_refusal(by_reference):
    async with Workshop(script=script("wipe", "ls")) as shop:
        talk = Talk(shop, "responses")
        await talk.ask("Go")
        if by_reference:
            talk.items[2] = {"type": "item_reference", "id": talk.items[2]["id"]}
        await talk.act()
        await talk.ask()
        kinds, items = sent(shop)
        assert kinds == [
            ("user", ""),
            ("reasoning", ""),
            *((kind, at) for kind in ("function_call", "function_call_output") for at in "01"),
        ]
        assert "Nothing is wiped." in items[4]["output"]
        await talk.ask("And then?")
        assert sent(shop)[1][:6] == items  # so the provider's cache still fits


@pytest.mark.parametrize("loss", ["its id", "the store"])
@virtual
async def test_a_refusal_that_cannot_be_traced_goes_back_as_text_alone(loss):
    async with Workshop(script=script("wipe")) as shop:
        talk = Talk(shop, "responses")
        await talk.ask("Go")
        talk.items[2]["id"] = None if loss == "its id" else "msg_checkvalve00"
        await talk.ask("Why not?")
        assert [kind for kind, _ in sent(shop)[0]] == ["user", "assistant", "user"]


@pytest.mark.parametrize("field", ["previous_response_id", "conversation"])
@virtual
async def test_a_history_that_the_provider_keeps_gets_an_output_for_the_call_once(field):
    async with Workshop(script=script("wipe")) as shop:
        talk = Talk(shop, "responses")
        talk.extra = {field: "conv_1"} if field == "conversation" else {}
        await talk.ask("Go")
        for owed in ([("function_call_output", "0")], []):
            talk.items = []
            talk.extra[field] = "conv_1" if field == "conversation" else talk.whole["id"]
            await talk.ask("Go on")
            assert sent(shop)[0] == [*owed, ("user", "")]
