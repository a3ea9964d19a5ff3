"""What a released version showed and stored, a later one still does.

One story is played through a real server. `released.json` has what it left behind at e4fc395:
every store key, and every field of the events, the stored values and the admin API's replies, with
its type. Fields may be added. None may go or change its type, so that file is never written again.
"""

import contextlib
import json
import re
import sqlite3
import sys
import tempfile
from pathlib import Path

import pytest

from checkvalve.core.errors import StoreError
from checkvalve.eventlog.seals import SEALS
from checkvalve.store.vault import Vault
from tests.support import pinned
from tests.support.proxy import Proxy, call_id
from tests.support.stores import events
from tests.support.upstream import Api
from tests.support.waiting import until

RELEASED = Path(__file__).with_name("released.json")
KEY = "the key of the pinned story"
POLICY = """
holds: {wait: 0s}
reground: {after: 50, then: hold}
approved_models: [good]
resources:
  doc: {read: "GET /docs/{id}", watch: [title]}
  charge: {read: "GET /charges/{id}", watch: [refunded]}
actions:
  edit:
    match: PATCH /docs/{id}
    schema: {properties: {title: {type: string}}}
    state: {doc: doc(path.id)}
    vars: {old: state.doc.title}
    rules:
      - {block: args.title == 'bad', reason: Bad.}
      - {hold: args.title == 'ask', approvals: 2}
      - {hold: "headers[?'x-odd'].hasValue() || run.writes > 99", shadow: true}
    undo: {send: "PATCH /docs/${path.id}", json: {title: "${state.doc.title}"}}
  look: {match: "GET /docs/{id}", remember: {seen: path.id}}
  refund:
    match: POST /refunds
    state: {charge: charge(args.charge)}
    upstream_key: Idempotency-Key
    reconcile: {read: "GET /refunds?charge=${args.charge}", found: "[]"}
  pay:
    match: POST /pay
    rules: [{hold: args.amount == 50}]
    dedupe: {key: [args.invoice]}
    undo: {send: POST /unpay}
  park: {match: POST /park, irreversible: It is parked.}
  think: {match: GET /think, model: response.body.model, summary: {value: "'short'"}}
  tried: {match: POST /tried, shadow: true, rules: [{block: args.n > 0}]}
  checked: {match: POST /checked, verify: {expect: "false"}}
  tool: {match: mcp tool, rules: [{block: true}]}
limits:
  total: {actions: pay, sum: args.amount, max: 500, per: run.id, window: 1h}
  tokens: {actions: think, sum: response.body.used, max: 500}
workflows:
  order:
    key: args.invoice
    initial: new
    transitions:
      - {action: pay, from: new, to: paid, remember: {amount: args.amount}}
      - {action: park, from: new, to: parked}
    deadlines: {parked: {after: 1ms}}
"""
# Each is a way to say who calls, or what is asked for. Each is held, under its fingerprint.
SPELLINGS = [
    {"headers": {"Authorization": "token abc"}},
    {"headers": {"X-Api-Key": "abc", "X-CSRF-Token": "new each time"}},
    {"headers": {"Authorization": "AWS4-HMAC-SHA256 Credential=AKID/2030/x, Signature=1"}},
    {"headers": {"Authorization": 'OAuth oauth_token="t", oauth_nonce="1"'}},
    {"headers": {"Cookie": "b=2; a=1"}},
    {"params": {"access_token": "abc", "b": "é"}},
    {"content": '{"b": [1.50, 1e2, 4.999999999999999999], "a": "é😀\\ud800"}'.encode()},
    {"data": {"a[]": ["2", "1"], "_method": "PUT"}},
    {"files": {"f": ("f.bin", b"\x00\x01")}},
    {"content": b"\xff\x00", "headers": {"Content-Type": "image/png", "Content-Range": "0-1"}},
]
_ID = re.compile(r"(?<![a-z])(c|u|t|run)_[0-9a-f]{16}")


def fields(value, path):
    """Each field below a JSON value, with its type. A short list's places are told apart."""
    if isinstance(value, dict):
        yield f"{path} object"
        for name, item in value.items():
            yield from fields(item, f"{path}.{name}")
    elif isinstance(value, list):
        yield f"{path} list"
        is_tuple = not any(isinstance(item, dict) for item in value[:1])
        for at, item in enumerate(value):
            yield from fields(item, f"{path}[{at if is_tuple else ''}]")
    else:
        yield f"{path} {'number' if type(value) in (int, float) else type(value).__name__}"


def act(proxy, api, ask):
    agent = proxy.agent(run="story.child", key="sk_story")
    api.records |= {"/docs/1": {"title": "a"}, "/docs/2": {"title": "a"}}
    api.records |= {"/charges/c": {"refunded": 0}, "/think": {"model": "good", "used": 3}}
    ask("POST", "/v1/runs/story/labels", json={"team": "a"})
    until(lambda: events(proxy, SEALS))
    yield
    for path in ("/docs/1", "/charges/c", "/think"):
        agent.get(path)
    for title in ("b", "b", "bad"):
        agent.patch("/docs/1", json={"title": title}, headers={"Idempotency-Key": title})
    agent.post("/tried", json={"n": 1})
    agent.post("/tried", content=b"{", headers={"Content-Type": "application/json"})
    agent.post("/checked")
    calls = [
        {"method": "tools/call", "params": {"name": name}, "id": name} for name in ("tool", "x")
    ]
    agent.post("/mcp", json=[{"jsonrpc": "2.0", **call} for call in calls])
    agent.post("/park", json={"invoice": 9})
    asked = call_id(agent.patch("/docs/1", json={"title": "ask"}))
    held = [call_id(agent.post("/pay", json={"invoice": n, "amount": 50})) for n in (1, 2, 3)]
    api.fail_next(after="drop", times=2)
    unknown = call_id(agent.patch("/docs/2", json={"title": "lost"}))
    agent.post("/refunds", json={"charge": "c", "amount": 1})
    stranger = proxy.agent(run="spellings", key=None)
    for spelling in SPELLINGS:
        stranger.post("/things", **spelling)
    stranger.post("/mcp", json={"jsonrpc": "2.0", **calls[1]})
    proxy.agent(run=None, key="sk_story").get("/docs/1")

    until(lambda: any(item["kind"] == "deadline" for item in proxy.queue()))
    ask("GET", "/v1/queue")
    for call in (asked, held[0], unknown):
        ask("GET", f"/v1/queue/{call}")
    made = ask("POST", "/v1/tokens", json={"reviewer": "ann", "expires_in": 60})
    ask("POST", f"/v1/queue/{asked}/approve", headers={"Authorization": f"Bearer {made['token']}"})
    ask("POST", f"/v1/queue/{held[0]}/approve", json={"note": "Fine."})
    ask("POST", f"/v1/queue/{held[1]}/deny")
    agent.post("/pay", json={"invoice": 2, "amount": 50})
    ask("POST", f"/v1/tokens/{made['id']}/renew", json={"expires_in": 60})
    ask("POST", "/v1/workflows/order", json={"key": "7", "state": "paid"})
    ask("POST", "/v1/runs/other/freeze")
    ask("GET", proxy.about["gateway"] + "/_checkvalve/state", headers=agent.headers)
    for path in (
        *("server", "tokens", "runs", "runs/story.child/summary", "runs/story/rollback", "limits"),
        *("workflows", "workflows/order", "workflows/order?key=1", "diagrams", "console/session"),
        *("log/size", "trace/story", "trace/story?full=1", f"trace/{held[0]}?full=1"),
    ):
        ask("GET", f"/v1/{path}")
    yield
    ask("POST", f"/v1/queue/{unknown}/resolve", json={"outcome": "applied"})
    ask("POST", "/v1/runs/story/rollback")
    ask("POST", "/v1/runs/story/resume")
    ask("POST", f"/v1/tokens/{made['id']}/revoke")
    yield


def stored(proxy):
    vault = Vault(KEY)
    with contextlib.closing(sqlite3.connect(proxy.home / "store.sqlite")) as database:
        for key, value in database.execute("SELECT key, value FROM entries").fetchall():
            yield f"key {key}"
            name = f"value of {key.partition(':')[0]}"
            with contextlib.suppress(StoreError):
                yield from fields(vault.open(key, value)[0], name)
            with contextlib.suppress(ValueError):
                yield from fields(json.loads(value), name)
        yield from (f"index {name}" for (name,) in database.execute("SELECT name FROM members"))
        yield from (f"tag {tag}" for (tag,) in database.execute("SELECT tag FROM log"))


def play(folder):
    found = set()

    def ask(method, path, **request):
        reply = proxy.admin.request(method, path, **request).raise_for_status().json()
        found.update(fields(reply, f"{method} {path.removeprefix(proxy.about['gateway'])}"))
        return reply

    with Api() as api:
        env = {"CHECKVALVE_SECRET_KEY": KEY, "UPSTREAM_PORT": str(api.port)}
        proxy = Proxy(folder, {"shop": (pinned.URL, POLICY)}, **env)
        proxy.command = pinned.COMMAND
        with proxy:
            for _ in act(proxy, api, ask):
                found.update(stored(proxy))
        found.update(stored(proxy))
        for event in events(proxy):
            found.update(fields(event, f"event {event['kind']}"))
    return {_ID.sub(r"\1_ID", line) for line in found}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return play(tmp_path_factory.mktemp("story"))


@pytest.mark.parametrize("part", ["key", "index", "tag", "value", "event", "GET", "POST"])
def test_nothing_is_missing(found, part):
    wanted = {line for line in json.loads(RELEASED.read_text()) if line.startswith(part)}
    assert wanted and sorted(wanted - found) == []


if __name__ == "__main__":  # for a later release: writes what several plays have in common
    plays = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as scratch:
            plays.append(play(Path(scratch)))
    Path(sys.argv[1]).write_text(json.dumps(sorted(set.intersection(*plays)), indent=0) + "\n")
