"""The official SDKs, against real servers."""

import asyncio
import contextlib
import json
import uuid

import anyio
import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import ElicitResult

from tests.support.mcp_servers import NODE, Desk, Everything
from tests.support.proxy import Proxy
from tests.support.waiting import until

POLICY = """
holds: {wait: 0s}
resources:
  booking:
    read: mcp get_booking
    args: {booking_id: "{id}"}
    watch: [status]
    missing: response.error && response.body.contains('no such booking')
actions:
  cancel:
    match: mcp cancel_booking
    schema: {required: [booking_id], properties: {booking_id: {type: integer}}}
    state: {booking: booking(args.booking_id)}
    rules:
      - {require: state.booking != null, reason: There is no such booking.}
      - {hold: state.booking.price > 100, reason: It is a dear one.}
  order:
    match: mcp order
    reconcile:
      read: mcp list_orders
      found: response.body.orders.filter(o, o.id == args.text)
  free: {match: [mcp note, mcp slow, mcp confirm]}
  lists: {match: mcp list_*, effect: read}
"""
EVERYTHING = """
holds: {wait: 0s}
resources:
  weather: {read: mcp get-structured-content, args: {location: "{city}"}}
actions:
  echo:
    match: mcp echo
    state: {weather: "weather('Chicago')"}
    rules:
      - {block: "args.message == 'cold' && state.weather.temperature > -100", reason: It is not.}
      - {hold: args.message == 'ask'}
  triggers: {match: mcp trigger-*}
"""
SHOP = """
actions:
  refund:
    match: POST /refunds
    state: {booking: desk.booking(args.booking)}
    rules: [{require: state.booking.status != 'open'}]
"""


@pytest.fixture(scope="module")
def servers(shared_api, tmp_path_factory):
    with Desk() as sse, Desk(json_response=True) as plain, Everything() as everything:
        policies = {
            "desk": (sse.url, POLICY + "credentials: {headers: {}}"),
            "plain": (plain.url, POLICY),
            "everything": (everything.url, EVERYTHING),
            "shop": (shared_api.url, SHOP),
        }
        with Proxy(tmp_path_factory.mktemp("mcp"), policies) as proxy:
            yield proxy, {"desk": sse, "plain": plain}


class Setting:
    def __init__(self, proxy, api, door, mode):
        self.proxy, self.api, self.door, self.mode = proxy, api, door, mode
        self.key, self.run = uuid.uuid4().hex, uuid.uuid4().hex

    @contextlib.asynccontextmanager
    async def connect(self, **options):
        about, headers = self.proxy.about, {"Authorization": self.key, "Checkvalve-Run": self.run}
        via = about["proxy"] if self.door == "proxy" else None
        url = self.proxy.upstreams[self.api] if via else f"{about['gateway']}/{self.api}/"
        async with (
            httpx2.AsyncClient(proxy=via, headers=headers, trust_env=False, timeout=30) as http,
            Client(
                streamable_http_client(url, http_client=http), mode=self.mode, **options
            ) as client,
        ):
            yield client

    def queue(self):
        return self.proxy.queue(self.run)


@pytest.fixture(
    params=[
        ("desk", "gateway", "legacy"),
        ("desk", "proxy", "legacy"),
        ("plain", "proxy", "legacy"),
        ("desk", "gateway", "auto"),
        ("desk", "proxy", "auto"),
    ],
    ids="-".join,
)
def setting(request, servers):
    setting = Setting(servers[0], *request.param)
    yield setting
    for item in setting.queue():  # an unknown call would keep its booking locked
        if item["kind"] == "unknown":
            setting.proxy.decide("resolve", item["id"], outcome="failed")


@pytest.fixture
def desk(servers, setting):
    servers[1][setting.api].reset()
    return servers[1][setting.api]


def needs_a_stream(setting):
    """With JSON replies, a server can neither report progress nor ask."""
    return setting.api == "desk"


async def error_of(call):
    result = await call
    assert result.is_error, result
    return result.content[0].text


async def test_under_the_default_policy_a_client_connects_and_only_a_tool_call_is_held(tmp_path):
    with Desk() as desk:
        root = desk.url.removesuffix("/mcp")
        for upstream in (desk.url, root):
            with Proxy(tmp_path, {"desk": (upstream, "holds: {wait: 0s}")}) as proxy:
                proxy.upstreams["desk"] = desk.url
                for mode in ("legacy", "auto"):
                    setting = Setting(proxy, "desk", "proxy", mode)
                    async with setting.connect() as client:
                        assert "wipe" in [tool.name for tool in (await client.list_tools()).tools]
                        assert "no action for mcp wipe" in await error_of(client.call_tool("wipe"))
                    assert [item["operation"] for item in setting.queue()] == ["mcp wipe"]
        assert desk.effects == []


async def test_equal_calls_in_two_sessions_have_one_effect(setting, desk):
    results = []
    for _ in range(2):
        async with setting.connect() as client:
            calls = [client.call_tool("note", {"text": "a"}) for _ in range(3)]
            results += await asyncio.gather(*calls)
    assert desk.effects == [("note", "a")]
    assert [r.structured_content for r in results] == [{"id": 1, "what": "note", "text": "a"}] * 6


async def test_a_b_a_is_sent_in_full(setting, desk):
    async with setting.connect() as client:
        for text in "aabab":
            await client.call_tool("note", {"text": text})
    assert [text for _, text in desk.effects] == list("abab")


async def test_rules_and_beliefs_work_through_a_read_tool(setting, desk):
    async with setting.connect() as client:

        def cancel(booking_id, why=""):
            return client.call_tool("cancel_booking", {"booking_id": booking_id, "why": why})

        assert "breaks the schema" in await error_of(cancel("one"))
        assert "There is no such booking" in await error_of(cancel(2))
        await client.call_tool("get_booking", {"booking_id": 1})
        desk.bookings[1]["status"] = "flown"
        stale = await error_of(cancel(1))
        assert 'status was "open" and is now "flown"' in stale and "tool get_booking" in stale
        assert desk.effects == []
        await client.call_tool("get_booking", {"booking_id": 1})
        assert not any(r.is_error for r in [await cancel(1, "a"), await cancel(1, "b")])
    assert len(desk.effects) == 2


@pytest.mark.parametrize("changed", [False, True])
async def test_an_approval_after_the_agents_session_has_ended(setting, desk, changed):
    desk.bookings[1]["price"] = 500
    async with setting.connect() as client:
        assert "dear one" in await error_of(client.call_tool("cancel_booking", {"booking_id": 1}))
    (item,) = setting.queue()
    if changed:
        desk.bookings[1]["status"] = "flown"
    assert setting.proxy.item(item["id"])["resources"][0]["state"] == desk.bookings[1]
    decided = setting.proxy.decide("approve", item["id"])
    if changed:
        assert (decided["verdict"], desk.effects) == ("stale", [])
        return
    async with setting.connect() as client:
        result = await client.call_tool("cancel_booking", {"booking_id": 1})
    assert (result.structured_content["what"], desk.effects) == ("cancel", [("cancel", 1)])


async def test_a_tools_error_is_never_replayed_and_is_queued_only_when_in_the_way(setting, desk):
    desk.fails = "before"
    async with setting.connect() as client:
        assert "try later" in await error_of(client.call_tool("note", {"text": "a"}))
        desk.fails = None
        assert setting.queue() == []
        assert "not known whether" in await error_of(client.call_tool("note", {"text": "a"}))
        (item,) = setting.queue()
        assert (item["kind"], "try later" in item["reason"]) == ("unknown", True)
        setting.proxy.decide("resolve", item["id"], outcome="failed")
        assert not (await client.call_tool("note", {"text": "a"})).is_error
    assert len(desk.effects) == 1


async def test_a_read_back_through_a_tool(setting, desk):
    desk.fails = "after"
    async with setting.connect() as client:
        assert "lost track" in await error_of(client.call_tool("order", {"text": setting.run}))
        retry = await client.call_tool("order", {"text": setting.run})
    assert (retry.structured_content, len(desk.effects)) == ({"id": setting.run}, 1)


async def test_progress_passes_live(setting, desk):
    async def on_progress(*_):
        desk.go_on.set()  # the tool cannot finish before this

    if not needs_a_stream(setting):
        desk.go_on.set()
    async with setting.connect() as client:
        result = await client.call_tool("slow", {"text": "a"}, progress_callback=on_progress)
    assert (result.is_error, len(desk.effects)) == (False, 1)


async def test_cancellation_reaches_the_tool(setting, desk):
    try:
        async with setting.connect() as client:
            call = asyncio.create_task(client.call_tool("slow", {"text": "a"}))
            await asyncio.to_thread(until, desk.started.is_set)
            call.cancel()
            await asyncio.to_thread(until, desk.cancelled.is_set)
    except* (anyio.ClosedResourceError, anyio.BrokenResourceError):
        pass  # the SDK raises one if the cancelled call's answer comes while it is closing
    assert (desk.cancelled.is_set(), desk.effects) == (True, [])


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_elicitation_and_input_required_pass_and_are_no_duplicates(servers, door, mode):
    asked, desk = [], servers[1]["desk"]
    desk.reset()

    async def consent(context, params):
        asked.append(params.message)
        return ElicitResult(action="accept", content={"sure": True})

    async with Setting(servers[0], "desk", door, mode).connect(
        elicitation_callback=consent
    ) as client:
        results = [await client.call_tool("confirm", {"text": "a"}) for _ in range(2)]
    assert [result.structured_content["what"] for result in results] == ["confirm"] * 2
    # Where the answer is part of the call, it takes the answer to know a retry.
    assert (asked, desk.effects) == (
        ["Sure?"] * (2 if mode == "auto" else 1),
        [("confirm", True, "a")],
    )


def test_an_http_action_can_read_state_from_an_mcp_server(servers, api):
    proxy, desk = servers[0], servers[1]["desk"]
    desk.reset()
    agent = proxy.agent(api="shop")
    assert agent.post("/refunds", data={"booking": 1}).status_code == 403
    desk.bookings[1]["status"] = "cancelled"
    assert agent.post("/refunds", data={"booking": 1}).status_code == 200


async def test_the_python_sdk_against_server_everything(servers, door):
    setting = Setting(servers[0], "everything", door, "auto")
    async with setting.connect() as client:
        assert (await client.call_tool("echo", {"message": "hi"})).content[0].text == "Echo: hi"
        assert "It is not." in await error_of(client.call_tool("echo", {"message": "cold"}))
        assert "held" in await error_of(client.call_tool("echo", {"message": "ask"}))
    assert setting.proxy.decide("approve", setting.queue()[0]["id"])["state"] == "applied"


def typescript(proxy, api, door, calls):
    url = proxy.upstreams[api] if door == "proxy" else f"{proxy.about['gateway']}/{api}"
    command = ["node", NODE / "mcp_agent.mjs", url, json.dumps(calls)]
    result = proxy.cli("run", "--agent", uuid.uuid4().hex, "--", *command)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()], result.stderr


def test_the_typescript_sdk_against_the_python_server(servers, door):
    desk = servers[1]["desk"]
    desk.reset()
    calls = [["note", {"text": "a"}]] * 2 + [["wipe", {}], ["confirm", {"text": "b"}]]
    results, _ = typescript(servers[0], "desk", door, calls)
    assert [result["error"] for result in results] == [False, False, True, False]
    assert (results[0], "held for review" in results[2]["text"]) == (results[1], True)
    assert desk.effects == [("note", "a"), ("confirm", True, "b")]


def test_the_typescript_sdk_against_server_everything(servers, door):
    calls = [["echo", {"message": text}] for text in ("hi", "hi", "cold")]
    calls += [["trigger-long-running-operation", {"duration": 0.6, "steps": 3}]]
    calls += [["trigger-elicitation-request", {}]]
    (first, again, cold, long, asked), summary = typescript(servers[0], "everything", door, calls)
    assert first == again == {"error": False, "text": "Echo: hi", "progress": 0}
    assert (cold["error"], long["progress"] >= 2, "Ada" in asked["text"]) == (True, True, True)
    assert "3 sent, 1 replayed, 1 refused, 0 waiting" in summary
