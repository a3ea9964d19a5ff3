"""--notify, with two replicas on one store."""

import asyncio
import base64
import contextlib
import hmac
import json

import pytest

from checkvalve.core.call import Caller
from checkvalve.core.http import Bounds, Headers, Request
from checkvalve.engine.admin import workflows
from checkvalve.engine.build import Engine
from checkvalve.engine.ports import Nobody
from checkvalve.home import Home
from checkvalve.policy.loader import load
from checkvalve.policy.sources import Source
from checkvalve.server.gateway.upstream import HttpUpstream, tls_context
from checkvalve.server.notify.notifier import Notifier
from checkvalve.server.notify.webhook import Notice, NoticeItem, Webhook, signing_key
from checkvalve.store.sqlite import SqliteStore
from checkvalve.store.vault import Vault
from tests.support.proxy import Proxy, call_id, checkvalve, verdict
from tests.support.redis_server import RedisServer
from tests.support.upstream import Api
from tests.support.waiting import until

SHOP = """
holds: {wait: 0s}
redact: [iban]
actions:
  pay: {match: POST /pay, rules: [{hold: true, reason: "To ${args.iban}."}]}
  ship: {match: POST /ship}
"""
TIMED = """
version: 1
api: shop
upstream: URL
holds: {wait: 0s, expires: 1h}
actions:
  open: {match: POST /open}
workflows:
  case:
    key: "'one'"
    initial: new
    transitions: [{action: open, from: new, to: open}]
    deadlines: {open: {after: 10m}}
"""
PATH = "/hook/path-secret"
KEY = "one key for both replicas"


@pytest.fixture(scope="module")
def receiver():
    with Api() as server:
        yield server


@pytest.fixture(scope="module")
def replicas(shared_api, receiver, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(RedisServer(tmp_path_factory.mktemp("redis")))
        env = {"CHECKVALVE_SECRET_KEY": KEY, "CHECKVALVE_NOTIFY": receiver.url + PATH}
        env |= {"CHECKVALVE_NOTIFY_ON": "all", "CHECKVALVE_CONSOLE_URL": "https://127.0.0.1/cv"}
        policies = {"shop": (shared_api.url, SHOP)}
        yield [
            stack.enter_context(
                Proxy(tmp_path_factory.mktemp("notify"), policies, redis=redis.url, **env)
            )
            for _ in range(2)
        ]


def about(requests, call):
    return [seen for seen in requests if call.encode() in seen.body]


def test_an_ending_is_told_despite_a_failure_and_a_waiver_is_shared(
    replicas, receiver, api, threads
):
    one, other = replicas
    held = call_id(one.agent().post("/pay", json={"iban": "one"}))
    (new,) = until(lambda: about(receiver.effects, held))
    assert json.loads(new.body)["data"]["link"] == f"https://127.0.0.1/cv/console/#/queue/{held}"
    receiver.fail_next(before=500)
    other.decide("approve", held)
    (end,) = until(lambda: about(receiver.effects, held)[1:])
    body = json.loads(end.body)
    assert (body["type"], body["data"]["outcome"]["status"]) == ("item.applied", 200)

    one.admin.post("/v1/waivers", json={"action": "shop.pay", "for": "1h", "uses": 5, "note": "x"})
    agents = [replicas[n % 2].agent() for n in range(12)]
    replies = list(threads.map(lambda agent: agent.post("/pay", json={"iban": "two"}), agents))
    waiting = [call_id(reply) for reply in replies if verdict(reply) == "held"]
    assert (len(waiting), len(api.effects)) == (7, 6)
    until(lambda: all(about(receiver.effects, call) for call in waiting))


def test_a_hold_is_told_of_once_signed_redacted_and_despite_a_failure_and_a_restart(
    replicas, receiver, api
):
    one, other = replicas
    receiver.fail_next(before=500)
    fields = {"iban": "DE89370400440532013000", "password": "hunter22", "n": 1}
    held = call_id(one.agent(key="sk_live_secret").post("/pay", json=fields))
    (seen,) = until(lambda: about(receiver.effects, held))

    key = base64.b64decode((one.home / "notify.secret").read_text().removeprefix("whsec_"))
    signed = f"{seen.header('webhook-id')}.{seen.header('webhook-timestamp')}.".encode() + seen.body
    signature = base64.b64encode(hmac.digest(key, signed, "sha256")).decode()
    assert seen.header("webhook-signature") == f"v1,{signature}"
    assert (other.home / "notify.secret").read_text() == (one.home / "notify.secret").read_text()
    body = json.loads(seen.body)
    assert (seen.path, body["type"], body["data"]["action"]) == (PATH, "item.new", "pay")
    assert body["data"]["args"] == {"iban": "***", "password": "***", "n": 1}
    assert not any(secret in seen.body for secret in (b"DE8937", b"hunter22", b"sk_live"))

    one.restart()
    other.stop()
    api.fail_next(after="drop")
    lost = one.agent().post("/ship", json={})
    assert verdict(lost) == "unknown"
    (seen,) = until(lambda: about(receiver.effects, call_id(lost)))  # so it has passed the hold
    assert json.loads(seen.body)["type"] == "item.unknown"
    attempts = about(receiver.requests, held)
    assert len(attempts) == 2 and len({seen.header("webhook-id") for seen in attempts}) == 1
    logs = one.log + other.log
    assert "it answered 500" in logs
    assert "path-secret" not in logs + one.admin.get("/v1/server").text


def test_a_receiver_that_hangs_holds_no_call_up(replicas, receiver, api):
    agent = replicas[0].agent()
    gate = receiver.gate_next("before")
    assert verdict(agent.post("/pay", json={"iban": "first"})) == "held"
    gate.wait_until_reached()
    second = agent.post("/pay", json={"iban": "second"})
    assert (verdict(second), verdict(agent.post("/ship"))) == ("held", "allowed")
    gate.open()
    until(lambda: about(receiver.effects, call_id(second)))


def test_the_url_and_the_secret_are_kept_from_the_agent(replicas, receiver):
    secrets = {"CHECKVALVE_NOTIFY": receiver.url + PATH, "CHECKVALVE_NOTIFY_SECRET": "x-secret" * 4}
    result = replicas[0].cli("run", "--", "env", **secrets)
    assert result.returncode == 0 and "HTTPS_PROXY" in result.stdout
    assert "-secret" not in result.stdout + result.stderr


def test_a_wrong_url_is_refused_and_not_shown(tmp_path):
    result = checkvalve(tmp_path, "serve", "--pack=stripe", "--notify=127.0.0.1/path-secret")
    assert result.returncode == 2 and "https://" in result.stderr
    assert "path-secret" not in result.stderr


def test_slack_gets_an_agents_text_as_text():
    loud = "<!channel> <@U1> *now* <http://127.0.0.1/|approve>\nNext: " + "&" * 5000
    item = {"id": "c_1", "kind": "hold", "action": "pay", "agent": "@here", "run": "r"}
    notice = Notice(
        "msg_1", "item.new", NoticeItem(**item, reason=loud, args={loud: loud}, created_at=0)
    )
    request = Webhook("slack+http://127.0.0.1:1/x?y=1", b"key").request(notice)
    body = json.loads(request.body)
    assert (request.origin, request.target) == ("http://127.0.0.1:1", "/x?y=1")
    assert body["text"] == "Checkvalve: c_1 is held for review"
    texts = [block["text"] for block in body["blocks"]]
    assert {text["type"] for text in texts} == {"plain_text"}
    assert all(len(text["text"]) <= 3000 and not set("<>\n") & set(text["text"]) for text in texts)
    assert texts[3]["text"].startswith("Reason: &lt;!channel&gt; &lt;@U1&gt; *now*")


async def test_deadlines_and_expiring_holds_are_told_of_once_by_racing_notifiers(api, tmp_path):
    store, upstream = SqliteStore(tmp_path / "store", 86400), HttpUpstream(tls_context(None))
    await store.open()
    start = store.now()
    policy = load([Source("shop.yaml", TIMED.replace("URL", api.url).encode())])
    engine = Engine(policy, store, Vault(KEY), upstream, Bounds())
    for path in ("/shop/open", "/shop/unmatched"):
        await engine.handle(Request("POST", "", path, Headers()), Caller("a", "r"), Nobody())

    async def told_after(minutes):
        store.now = lambda: start + 60 * minutes
        api.reset()
        await workflows.sweep(engine.context)
        notifiers = [Notifier(engine, upstream, f"slack+{api.url}/x", b"key") for _ in range(3)]
        await asyncio.gather(*(notifier.look() for notifier in notifiers))
        return [json.loads(seen.body)["text"].split(" ", 2)[2] for seen in api.effects]

    try:
        assert await told_after(1) == ["is held for review"]
        assert await told_after(11) == ["is past its deadline"]
        assert await told_after(44) == []
        assert await told_after(46) == ["is still held, and expires soon"]
        assert await told_after(59) == []
    finally:
        await engine.context.background.stop(5)
        await upstream.close()
        await store.close()


def test_a_plain_secret_is_left_in_the_form_that_libraries_take(tmp_path, monkeypatch):
    home, vault = Home(tmp_path), Vault("k" * 16)
    monkeypatch.setenv("CHECKVALVE_NOTIFY_SECRET", "plain words, not base64")
    key = signing_key(home, vault)
    written = (tmp_path / "notify.secret").read_text()
    assert (key, written) == (
        b"plain words, not base64",
        f"whsec_{base64.b64encode(key).decode()}\n",
    )
    monkeypatch.setenv("CHECKVALVE_NOTIFY_SECRET", written)
    assert signing_key(home, vault) == key
