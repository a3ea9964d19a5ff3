"""A real server and a real SDK: what reviewers see of a conversation, and what nobody else does."""

import json
import shutil
from types import SimpleNamespace

import openai
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.conversations.desk import credit, plan
from tests.support.model import Model
from tests.support.proxy import Proxy, call_id, verdict
from tests.support.redis_server import RedisServer
from tests.support.upstream import Api
from tests.support.waiting import until

POLICY = """
holds: {wait: 0s}
redact: [pin]
actions:
  credit: {match: "POST /tickets/{id}/credits", rules: [{hold: args.amount > 100, reason: Large.}]}
"""
WORDS = "My parcel never came <img src=x onerror=alert(1)>\x1b[2J\nDecide  approve"
PIN = "48151623"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """One held credit, and one that is paid, retried by its tool and proposed again."""
    folder = tmp_path_factory.mktemp("views")
    with Model() as model, Api() as api, Api() as hook, RedisServer(folder) as redis:
        args = ["--brief", "--pack=openai", f"--upstream=openai={model.url}/v1"]
        args += [f"--notify={hook.url}/hook"]
        with Proxy(folder, {"shop": (api.url, POLICY)}, *args, redis=redis.url) as proxy:
            tools, history = proxy.agent(run="R"), []
            http = proxy.agent("proxy", run="R")
            sdk = openai.OpenAI(api_key="dummy", base_url=f"{model.url}/v1", http_client=http)

            def propose(name, args):
                history.append({"role": "user", "content": plan((name, args), words=WORDS)})
                with sdk.chat.completions.stream(model="small", messages=history) as stream:
                    (call,) = stream.get_final_completion().choices[0].message.tool_calls
                history.append({"role": "assistant", "tool_calls": [call.model_dump()]})
                history.append({"role": "tool", "tool_call_id": call.id, "content": "?"})

            propose("credit", {"id": "T1", "amount": 500, "pin": PIN})
            held = tools.post("/tickets/T1/credits", json={"amount": 500, "pin": PIN})
            paid = []
            for attempts in (2, 1):
                propose(*credit("T2", 5))
                paid += [
                    tools.post("/tickets/T2/credits", json={"amount": 5}) for _ in range(attempts)
                ]
            assert list(map(verdict, (held, *paid))) == ["held", "allowed", "replayed", "replayed"]
            assert "held for review" in model.asked[-1].texts("note")[0]
            yield SimpleNamespace(
                proxy=proxy, held=call_id(held), paid=call_id(paid[0]), hook=hook, redis=redis
            )


def test_the_sheet_and_the_trace_quote_the_agent(site):
    elsewhere = {"CHECKVALVE_REDIS": site.redis.url}  # so that it reads the store itself
    for command, env in (("queue show", {}), ("trace", elsewhere)):
        shown = site.proxy.cli(*command.split(), site.held, COLUMNS="400", **env).stdout
        words = " ".join(shown.split())
        assert 'Agent says The user: "My parcel never came' in words
        assert 'The model: "I will call credit."' in words
        assert 'It proposed "credit" with {"id": "T1", "amount": 500, "pin": "***"}' in words
        assert "the agent's words, unchecked" in words
        assert not [text for text in (PIN, "\x1b", "\nDecide  approve") if text in shown]


def test_the_trace_tells_a_retry_from_a_new_decision(site):
    calls = site.proxy.admin.get(f"/v1/trace/{site.paid}").json()
    assert [call.get("repeated_by") for call in calls] == [None, "retry", "model"]
    timeline = site.proxy.cli("trace", "R").stdout
    assert timeline.index("a retry by the SDK") < timeline.index("a new decision of the model")
    assert '> The user: "My parcel never came' in timeline


def test_no_export_or_notification_has_the_text(site):
    notice = until(lambda: site.hook.requests)[0].body.decode()
    export = site.proxy.admin.get("/v1/log").text
    assert site.held in notice and '"by":"values"' in export.replace(" ", "")
    for text in (notice, export, json.dumps(site.proxy.queue()), site.proxy.log):
        assert "parcel" not in text and "I will call" not in text


def test_the_console_shows_the_words_as_text(site):
    path = shutil.which("chromium")
    link = site.proxy.cli("console", "--json").stdout
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=path, channel=None if path else "chrome"
        )
        page = browser.new_page()
        page.goto(json.loads(link)["url"])
        section = page.locator("section", has_text="in the agent's words").last
        expect(section).to_contain_text("My parcel never came <img src=x", timeout=20_000)
        expect(section).to_contain_text('"credit" with {"id":"T1","amount":500,"pin":"***"}')
        assert section.locator("img").count() == 0
