"""The slack pack, with slack_sdk against a server that answers as Slack's documentation says."""

import subprocess
import time
import uuid
from pathlib import Path

import httpx
import pytest
from aiohttp import web
from slack_sdk import WebClient
from slack_sdk.errors import SlackApiError

from tests.integrations.packs.serving import named_call, roll_back, serve_packs
from tests.support.proxy import call_id, clean_environment, verdict
from tests.support.upstream import Threaded


class Slack(Threaded):
    def __init__(self):
        app = web.Application()
        app.router.add_route("*", "/api/{method}", self._handle)
        app.router.add_post("/api/upload/v1/{ticket}", self._upload)
        super().__init__(app)
        self.reset()

    def reset(self):
        self.methods, self.messages, self.calls = [], [], []
        self.refuse_next = self.spoil_next = None  # an error before the effect, or after it

    async def _upload(self, request):
        self.methods.append("upload")
        return web.Response(text=f"OK - {len(await request.read())}")

    async def _handle(self, request):
        is_json = request.content_type == "application/json"
        args = {**request.query, **(await request.json() if is_json else await request.post())}
        self.methods.append(method := request.match_info["method"])
        self.calls.append((method, args))
        reply = {"ok": True}
        if method in ("conversations.history", "conversations.replies"):
            reply["messages"] = [m for m in self.messages if m["thread_ts"] == args.get("ts")]
        elif method == "files.getUploadURLExternal":
            reply |= {"file_id": "F1", "upload_url": f"{self.front}/upload/v1/{uuid.uuid4().hex}"}
        elif method == "files.completeUploadExternal":
            reply["files"] = [{"id": "F1"}]
        elif method.endswith("Stream"):
            reply |= {"channel": "C1", "ts": "2.000001"}
        elif method == "auth.test":
            reply |= {"bot_id": "B1", "user_id": "U1"}
        elif method == "chat.scheduleMessage":
            reply |= {"channel": args["channel"], "scheduled_message_id": "Q1"}
        elif method == "chat.delete" and "ts" in args:
            kept = [
                m for m in self.messages if (m["channel"], m["ts"]) != (args["channel"], args["ts"])
            ]
            reply = reply if kept != self.messages else {"ok": False, "error": "message_not_found"}
            self.messages = kept
        elif method == "chat.postMessage":
            if not self.refuse_next:
                reply["ts"] = f"{time.time():.6f}"
                reply["channel"] = args["channel"].replace("#general", "C1")
                made = {**reply, "bot_id": "B1", "text": args.get("text", "")}
                self.messages.append({**made, "thread_ts": args.get("thread_ts")})
            if error := self.refuse_next or self.spoil_next:
                reply = {"ok": False, "error": error}
            self.refuse_next = self.spoil_next = None
        return web.json_response(reply)


@pytest.fixture(scope="module")
def shared_api():
    with Slack() as server:
        yield server


@pytest.fixture(scope="module")
def proxy(shared_api, tmp_path_factory):
    with serve_packs(tmp_path_factory.mktemp("slack"), slack=f"{shared_api.url}/api") as server:
        shared_api.front = f"{server.about['gateway']}/slack"
        yield server


@pytest.fixture
def sdk(proxy):
    return WebClient(f"xoxb-{uuid.uuid4().hex}", base_url=proxy.about["gateway"] + "/slack/")


@pytest.fixture
def raw(proxy):
    with httpx.Client(base_url=proxy.about["gateway"] + "/slack", trust_env=False) as client:
        yield client


def error(call, **args):
    with pytest.raises(SlackApiError) as caught:
        call(**args)
    return caught.value.response["error"]


TURN = ["reactions.add", "chat.startStream", *["chat.appendStream"] * 2, "chat.stopStream"]
TURN += ["files.getUploadURLExternal", "upload", "files.completeUploadExternal"]


def test_a_bot_streams_a_reply_and_uploads_a_file_with_no_person(api, sdk, proxy):
    sdk.reactions_add(channel="C1", timestamp="1.000001", name="eyes")
    stream = sdk.chat_stream(channel="C1", thread_ts="1.000001", buffer_size=1)
    for piece in ("Here ", "it ", "is"):
        stream.append(markdown_text=piece)
    stream.stop()
    sdk.files_upload_v2(channel="C1", filename="report.txt", content="All is well.")
    assert (api.methods, proxy.queue()) == (TURN, [])


def test_so_does_one_in_node_which_throws_at_once_when_refused(api, proxy):
    command = ["node", Path(__file__).parents[2] / "node/slack_bot.mjs", f"{api.front}/"]
    printed = subprocess.check_output(command, env=clean_environment(proxy.home), timeout=60)
    assert api.methods == TURN
    assert b"chat.delete takes something away" in printed
    assert [item["id"] for item in proxy.queue()] == [named_call(printed, "held")]


def test_a_message_is_posted_once_in_each_place(api, sdk):
    first = sdk.chat_postMessage(channel="C1", text="Deployed")["ts"]
    sdk.chat_postMessage(channel="C2", text="Deployed")
    sdk.chat_postMessage(channel="C1", text="Deployed", thread_ts=first)
    sdk.chat_postMessage(channel="C1", text="Deployed", blocks=[{"type": "divider"}])
    assert sdk.chat_postMessage(channel="C1", text="Deployed")["ts"] == first
    assert len(api.messages) == 4


def test_a_get_writes_too_and_the_token_may_be_a_parameter(api, raw):
    mine, theirs = ({"token": uuid.uuid4().hex, "channel": "C1", "text": "Hi"} for _ in range(2))
    answers = [raw.get("/chat.postMessage", params=params) for params in (mine, mine, theirs)]
    answers.append(raw.post("/chat.postMessage", data=mine))
    assert list(map(verdict, answers)) == ["allowed", "replayed", "allowed", "mismatch"]
    assert len(api.messages) == 2


@pytest.mark.parametrize("method", ["auth.revoke", "chat.delete", "admin.users.setOwner"])
def test_a_get_does_not_slip_past_a_hold(api, raw, proxy, method):
    token = f"xoxb-{uuid.uuid4().hex}"
    held = raw.get(f"/{method}", params={"token": token})
    assert (verdict(held), api.methods) == ("held", [])
    assert token not in str(proxy.item(call_id(held)))
    proxy.decide("approve", call_id(held))
    assert api.methods == [method]


def test_reads_by_post_are_all_sent(api, sdk):
    for _ in range(2):
        sdk.auth_test()
        sdk.api_call("conversations.list")
    assert api.methods == ["auth.test", "conversations.list"] * 2


def test_an_error_is_not_replayed(api, sdk):
    api.refuse_next = "not_in_channel"
    assert error(sdk.chat_postMessage, channel="C1", text="Hi") == "not_in_channel"
    assert sdk.chat_postMessage(channel="C1", text="Hi")["ok"]
    assert len(api.messages) == 1


@pytest.mark.parametrize("where", [{}, {"thread_ts": "1.000001"}])
def test_after_an_internal_error_the_message_is_found(api, sdk, where):
    api.spoil_next = "internal_error"
    assert error(sdk.chat_postMessage, channel="C1", text="Hi", **where) == "internal_error"
    again = sdk.chat_postMessage(channel="C1", text="Hi", **where)
    assert [message["ts"] for message in api.messages] == [again["ts"]]


def test_after_a_fatal_error_with_nothing_to_find_a_person_decides(api, sdk):
    api.refuse_next = "fatal_error"
    assert error(sdk.chat_postMessage, channel="C9", text="Lost") == "fatal_error"
    assert named_call(error(sdk.chat_postMessage, channel="C9", text="Lost"), "unknown")
    assert api.methods.count("chat.postMessage") == 1


@pytest.mark.parametrize(
    "content",
    [
        {"text": "<!channel> lunch"},
        {"text": "@here lunch", "link_names": True},
        {"blocks": [{"type": "section", "text": {"type": "mrkdwn", "text": "<!everyone>"}}]},
        {"blocks": [{"type": "rich_text", "elements": [{"type": "broadcast", "range": "here"}]}]},
    ],
)
def test_notifying_everyone_waits(api, sdk, content):
    message = {"channel": "C1", "text": "Lunch", **content}
    assert named_call(error(sdk.chat_postMessage, **message), "held")
    assert named_call(error(sdk.chat_scheduleMessage, post_at=2_000_000_000, **message), "held")
    assert api.methods == []


def test_a_rollback_deletes_messages_and_reactions(api, proxy):
    agent, token = proxy.agent(api="slack", key=None), uuid.uuid4().hex

    def call(method, **args):
        return agent.post(f"/{method}", data={"token": token, "channel": "C1", **args}).json()

    first = call("chat.postMessage", channel="#general", text="Deployed")["ts"]
    api.spoil_next = "internal_error"
    call("chat.postMessage", text="Found by a read-back", thread_ts=first)
    call("chat.postMessage", text="Deleted by a person")
    api.messages.pop()
    call("chat.scheduleMessage", text="Later", post_at=2_000_000_000)
    call("reactions.add", timestamp=first, name="eyes")
    call("reactions.remove", timestamp=first, name="wave")
    call("chat.postEphemeral", text="Only for you", user="U1")
    statuses, report = roll_back(proxy, agent.run)
    assert statuses == [
        ("other_message", "irreversible"),
        ("unreact", "undone"),
        ("react", "undone"),
        ("schedule", "undone"),
        ("post", "failed"),
        ("reply", "undone"),
        ("post", "undone"),
    ], report
    assert api.messages == []
    where = {"token": token, "channel": "C1"}
    # An earlier test's unknown call is still being read back.
    writes = [call for call in api.calls if not call[0].startswith(("conversations.", "auth."))]
    assert len(writes) == 7 + 6
    assert writes[7:10] == [
        ("reactions.add", {**where, "timestamp": first, "name": "wave"}),
        ("reactions.remove", {**where, "timestamp": first, "name": "eyes"}),
        ("chat.deleteScheduledMessage", {**where, "scheduled_message_id": "Q1"}),
    ]
    assert token not in str(report)
