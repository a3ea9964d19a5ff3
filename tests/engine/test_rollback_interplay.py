"""Where rollback and shadow mode meet the other guards, and upstreams that misbehave."""

import pytest
from aiohttp import web

from tests.support.proxy import verdict

POLICY = """
holds: {wait: 0s}
redact: [pin]
resources:
  doc: {read: "GET /docs/{id}", watch: [title]}
  app: {read: "GET /apps/{id}"}
  file: {read: "GET /files/{id}"}
  safe: {read: "GET /safes/{id}", watch: [pin]}
actions:
  deploy:
    match: PATCH /apps/{id}
    state: {app: app(path.id)}
    undo: {send: "PATCH /apps/${path.id}", json: {version: "${state.app.version}"}}
  bulk:
    match: POST /bulk
    undo: {each: args.ids, send: "DELETE /files/${item}"}
  create:
    match: PUT /files/{id}
    undo: {send: "DELETE /files/${path.id}"}
  rekey:
    match: PATCH /safes/{id}
    state: {safe: safe(path.id)}
    undo: {send: "POST /safes/${path.id}/set", json: {field: pin, value: "${state.safe.pin}"}}
  addpin:
    match: POST /pins
    undo: {send: "DELETE /pins/${args.pin}"}
  post:
    match: POST /post
    outcome: {failed: "!response.body.ok"}
    undo: {send: POST /unpost, outcome: {failed: "!response.body.ok"}}
  credit:
    match: POST /credit
    shadow: true
    outcome: {failed: "!response.body.ok"}
    rules: [{block: "args.amount > 10"}]
    undo: {send: POST /debit, json: {amount: "${args.amount}"}}
  note:
    match: POST /notes/{id}
    shadow: true
    rules: [{block: "args.text == 'x'"}]
    undo: {send: POST /unnote}
  wipe:
    match: DELETE /notes/{id}
    schema: {type: object, required: [confirm]}
    rules: [{block: "true"}]
  look:
    match: GET /look
    shadow: true
    remember: {who: args.who}
  varred:
    match: POST /varred
    shadow: true
    vars: {n: args.n}
    undo: {send: "POST /unvar/${vars.n}"}
"""


@pytest.fixture
def agent(proxy, api):
    yield proxy.agent()
    proxy.close_clients()


def roll_back(proxy, run):
    return proxy.admin.post(f"/v1/runs/{run}/rollback", json={}).raise_for_status().json()


def statuses(report):
    return [call["status"] for call in report["calls"]]


def writes(api):
    return [f"{s.method} {s.path}" for s in api.writes]


def test_a_shadow_path_is_no_way_past_an_enforced_action(proxy, api, agent):
    headers = {"X-HTTP-Method-Override": "DELETE"}
    fits = agent.post("/notes/1", json={"text": "a", "confirm": 1}, headers=headers)
    assert verdict(fits) == "blocked"
    reply = agent.post("/notes/1", json={"text": "a"}, headers=headers)
    assert not api.writes, verdict(reply)


def test_a_field_that_the_undo_writes_counts_whatever_its_name(proxy, api, agent):
    api.records["/apps/1"] = {"name": "web", "version": "1.0"}
    agent.patch("/apps/1", json={"version": "2.0"})
    api.records["/apps/1"]["version"] = "3.0-theirs"
    report = roll_back(proxy, agent.run)
    assert api.records["/apps/1"]["version"] == "3.0-theirs", statuses(report)


def test_each_notices_a_change_to_a_later_item(proxy, api, agent, pool):
    api.records |= {"/files/a": {"t": "mine"}, "/files/b": {"t": "mine"}}
    agent.post("/bulk", json={"ids": ["a", "b"]})
    gate = api.gate_next("before", path="/files/a")
    report = pool.submit(roll_back, proxy, agent.run)
    gate.wait_until_reached()
    api.records["/files/b"] = {"t": "theirs"}
    gate.open()
    report = report.result()
    assert "/files/b" in api.records, statuses(report)


def test_an_undo_has_its_own_outcome(proxy, api, agent):
    async def yes(_):
        return web.json_response({"ok": True})

    async def no(_):
        return web.json_response({"ok": False, "error": "cant_delete"})

    api.handlers |= {"/post": yes, "/unpost": no}
    agent.post("/post", json={})
    assert statuses(roll_back(proxy, agent.run)) == ["failed"]


@pytest.mark.parametrize("amount", [5, 50])
def test_a_shadow_write_that_failed_is_not_undone(proxy, api, agent, amount):
    async def no(_):
        return web.json_response({"ok": False})

    api.handlers["/credit"] = no
    agent.post("/credit", json={"amount": amount})
    roll_back(proxy, agent.run)
    assert writes(api) == ["POST /credit"]


def test_an_unread_shadow_write_is_reported(proxy, api, agent):
    agent.post(
        "/notes/1", content=b'{"text":"a","text":"b"}', headers={"Content-Type": "application/json"}
    )
    assert len(api.effects) == 1
    report = roll_back(proxy, agent.run)
    assert statuses(report) == ["unknown"]


def test_a_shadow_read_passes_though_it_cannot_remember(proxy, api, agent):
    reply = agent.get("/look")
    assert verdict(reply) == "allowed", reply.text


def test_a_shadow_repeat_has_its_vars(proxy, api, agent):
    agent.post("/varred", json={"n": 1})
    agent.post("/varred", json={"n": 1})
    report = roll_back(proxy, agent.run)
    assert statuses(report) == ["undone"] * 2, report["calls"][0]["reason"]


def test_a_read_that_lags_behind_a_create_is_made_again(proxy, api, agent):
    async def lag(request):
        if request.method == "GET":
            del api.handlers["/files/n"]
            return web.json_response({}, status=404)
        api.records["/files/n"] = {"id": "n", "t": "mine"}
        return web.json_response(api.records["/files/n"])

    api.handlers["/files/n"] = lag
    agent.put("/files/n", json={"t": "mine"})
    report = roll_back(proxy, agent.run)
    assert statuses(report) == ["undone"], report["calls"][0]["reason"]


def test_one_failed_read_does_not_cost_the_undo(proxy, api, agent):
    api.fail_next(method="GET", before=503)
    agent.put("/files/n", json={"t": "mine"})
    report = roll_back(proxy, agent.run)
    assert statuses(report) == ["undone"], report["calls"][0]["reason"]
