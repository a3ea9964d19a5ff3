"""Rollback, with effects counted at the upstream."""

import pytest
from aiohttp import web

from tests.support.proxy import (
    call_id,
    verdict,
)
from tests.support.waiting import until

POLICY = """
holds: {wait: 0s}
redact: [pin]
resources:
  doc: {read: "GET /docs/{id}", watch: [title]}
  file: {read: "GET /files/{id}"}
  safe: {read: "GET /safes/{id}", watch: [pin], precondition: etag}
actions:
  edit:
    match: PATCH /docs/{id}
    state: {doc: doc(path.id)}
    rules: [{hold: "args.?title.orValue('') == 'ask'"}]
    verify: {expect: "after.doc.title != 'ruin'", then: rollback}
    undo:
      send: PATCH /docs/${path.id}
      json: {title: "${state.doc.title}", owner: "${state.doc.owner}"}
  create:
    match: PUT /files/{id}
    undo: {send: "DELETE /files/${path.id}"}
  rekey:
    match: PATCH /safes/{id}
    state: {safe: safe(path.id)}
    undo: {send: "PATCH /safes/${path.id}", json: {pin: "${state.safe.pin}"}}
  tag:
    match: POST /tags
    undo: {each: args.tags, send: "DELETE /tags/${item}", when: "!has(args.locked)"}
    irreversible: A locked tag stays.
  brief: {match: POST /brief, undo: {send: "POST /unbrief/${response.body.effect}", within: 1ms}}
  sloppy: {match: POST /sloppy, undo: {send: "DELETE /x/${response.body.nothing}"}}
  mail: {match: POST /mail, irreversible: It has been read.}
  spin:
    match: POST /spin
    loops: {writes: 2, then: rollback}
    undo: {send: "POST /unspin/${response.body.effect}"}
  refund:
    match: POST /refunds
    reconcile: {read: "GET /refunds?charge=${args.charge}", found: response.body.data}
    undo: {send: "POST /cancel/${response.body.id}"}
  mutate:
    match: graphql star
    undo: {send: graphql unstar, args: {id: "${args.id}"}, fields: [id]}
  approve: {match: POST /approve, undo: {send: POST /unapprove, json: {t: "${args.t}"}}}
  grant: {match: POST /grant, undo: {send: POST /revoke, json: {t: "${args.t}"}}}
workflows:
  access:
    key: args.t
    initial: new
    transitions:
      - {action: approve, from: new, to: approved, remember: {days: args.days}}
      - {action: grant, from: approved, to: granted, remember: {days: "0"}}
"""
ORIGINAL = {"title": "first", "owner": "ann", "updated_at": 1}


@pytest.fixture
def agent(proxy, api):
    api.records["/docs/1"] = dict(ORIGINAL)
    yield proxy.agent()
    proxy.close_clients()


def roll_back(proxy, run, **body):
    return proxy.admin.post(f"/v1/runs/{run}/rollback", json=body).raise_for_status().json()


def plan(proxy, run):
    return proxy.admin.get(f"/v1/runs/{run}/rollback").raise_for_status().json()


def statuses(report):
    return [call["status"] for call in report["calls"]]


def effects(api, start=0):
    return [f"{seen.method} {seen.path}" for seen in api.effects[start:]]


@pytest.mark.real
def test_writes_are_undone_newest_first_and_once(proxy, api, agent):
    child = proxy.agent(run=f"{agent.run}.child", key=agent.key)
    agent.patch("/docs/1", json={"title": "second"})
    child.put("/files/a", json={"text": "x"})
    agent.patch("/docs/1", json={"title": "third", "updated_at": 2})
    held = call_id(agent.patch("/docs/1", json={"title": "ask"}))
    proxy.agent(run=agent.run + "2").put("/files/other", json={"text": "x"})

    planned = plan(proxy, agent.run)
    assert statuses(planned) == ["undo"] * 3 and planned["cancelled"] == [held]
    assert len(api.effects) == 4 and verdict(agent.get("/files/a")) == "allowed"

    report = roll_back(proxy, agent.run)
    assert statuses(report) == ["undone"] * 3 and report["complete"]
    assert effects(api, 4) == ["PATCH /docs/1", "DELETE /files/a", "PATCH /docs/1"]
    assert api.records["/docs/1"]["title"] == "first" and "/files/other" in api.records
    assert {seen.header("Authorization") for seen in api.effects[4:]} == {f"Bearer {agent.key}"}
    assert proxy.item(held)["state"] == "denied" and not proxy.queue(agent.run)
    assert verdict(child.put("/files/b", json={})) == "frozen"
    assert roll_back(proxy, agent.run)["complete"] and len(api.effects) == 7


@pytest.mark.parametrize(
    ("path", "change", "status"),
    [
        ("/docs/1", {"title": "theirs"}, "changed"),
        ("/docs/1", {"owner": "bob"}, "changed"),  # not watched, but the undo would write it
        ("/docs/1", {"views": 3}, "undone"),
        ("/files/a", {"note": "theirs"}, "changed"),
        ("/files/a", {"updated_at": 9}, "undone"),
    ],
)
def test_what_someone_else_changed_is_left_alone(proxy, api, agent, path, change, status):
    agent.request("PATCH" if "docs" in path else "PUT", path, json={"title": "mine"})
    agent.put("/files/z", json={})
    api.records[path] |= change
    theirs = dict(api.records[path])
    assert statuses(plan(proxy, agent.run))[1] == status.replace("undone", "undo")
    report = roll_back(proxy, agent.run)
    assert statuses(report) == ["undone", status] and report["complete"] == (status == "undone")
    if status == "changed":
        assert api.records[path] == theirs and next(iter(change)) in report["calls"][1]["reason"]


def test_an_edit_while_the_reply_was_on_its_way_is_not_taken_for_ours(proxy, api, agent):
    async def edited_at_once(request):
        if request.method == "GET":
            return web.json_response({"id": "a", "text": "theirs"})
        return web.json_response({"id": "a", "text": "mine"})

    api.handlers["/files/a"] = edited_at_once
    agent.put("/files/a", json={"text": "mine"})
    assert statuses(roll_back(proxy, agent.run)) == ["changed"] and len(api.writes) == 1


def test_it_says_what_it_could_not_undo(proxy, api, agent):
    agent.post("/mail")
    agent.post("/tags", json={"tags": ["a"], "locked": True})
    agent.post("/brief")
    agent.post("/sloppy")
    api.fail_next(before=400)
    agent.put("/files/refused", json={})
    api.fail_next(after="drop")
    agent.put("/files/lost", json={})
    agent.put("/files/stuck", json={})
    made = len(api.effects)
    api.fail_next(before=403)
    report = roll_back(proxy, agent.run)
    assert statuses(report) == [
        *("failed", "unknown", "unknown", "too late", "irreversible", "irreversible")
    ]
    assert [c["reason"] for c in report["calls"][-2:]] == [
        "A locked tag stays.",
        "It has been read.",
    ]
    assert len(api.effects) == made and not report["complete"]
    assert statuses(roll_back(proxy, agent.run))[0] == "undone"
    assert effects(api, made) == ["DELETE /files/stuck"]


@pytest.mark.real
def test_it_waits_for_a_call_in_flight(proxy, api, agent, pool):
    gate = api.gate_next("before")
    pool.submit(agent.put, "/files/a", json={})
    gate.wait_until_reached()
    reports = [pool.submit(roll_back, proxy, agent.run) for _ in range(3)]
    until(lambda: verdict(agent.get("/docs/1")) == "frozen")
    assert proxy.admin.post(f"/v1/runs/{agent.run}/resume").status_code == 409
    gate.open()
    assert [statuses(report.result()) for report in reports] == [["undone"]] * 3
    assert effects(api) == ["PUT /files/a", "DELETE /files/a"]


def test_an_undo_whose_reply_is_lost_is_not_sent_again(proxy, api, agent):
    agent.patch("/docs/1", json={"title": "second"})
    agent.patch("/docs/1", json={"title": "third"})
    api.fail_next(after="drop")
    for _ in range(2):
        assert statuses(roll_back(proxy, agent.run)) == ["unknown", "unknown"]
    (item,) = proxy.queue(agent.run)
    assert len(api.effects) == 3
    proxy.decide("resolve", item["id"], outcome="applied")
    assert statuses(roll_back(proxy, agent.run)) == ["undone", "undone"]
    assert len(api.effects) == 4 and api.records["/docs/1"] == ORIGINAL


def test_a_call_found_by_its_read_back_is_undone(proxy, api, agent):
    api.records["/charges/c"] = {"refunded": 0}
    api.fail_next(after="drop")
    assert verdict(agent.post("/refunds", json={"charge": "c", "amount": 1})) == "unknown"
    assert statuses(roll_back(proxy, agent.run)) == ["undone"]
    assert effects(api) == ["POST /refunds", "POST /cancel/re_1"]


def test_after_a_resume_beliefs_are_back_and_the_call_can_be_made_again(proxy, api, agent):
    agent.get("/docs/1")
    agent.patch("/docs/1", json={"title": "second"})
    roll_back(proxy, agent.run)
    proxy.admin.post(f"/v1/runs/{agent.run}/resume").raise_for_status()
    assert verdict(agent.patch("/docs/1", json={"title": "second"})) == "allowed"
    assert api.records["/docs/1"]["title"] == "second"


def test_workflow_steps_go_back_unless_another_has_followed(proxy, api, agent):
    def machine(key):
        return proxy.admin.get("/v1/workflows/access", params={"key": key}).json()

    approved = call_id(agent.post("/approve", json={"t": "mine", "days": 3}))
    agent.post("/grant", json={"t": "mine"})
    roll_back(proxy, agent.run, to=approved)
    assert (machine("mine")["state"], machine("mine")["flow"]) == ("approved", {"days": 3})
    assert roll_back(proxy, agent.run)["complete"]
    assert (machine("mine")["state"], machine("mine")["flow"]) == ("new", {})

    first = proxy.agent()
    first.post("/approve", json={"t": "shared", "days": 3})
    proxy.agent().post("/grant", json={"t": "shared"})
    assert statuses(roll_back(proxy, first.run)) == ["changed"]
    assert machine("shared")["state"] == "granted" and effects(api)[-1] == "POST /grant"


def test_a_graphql_mutation_is_undone_by_one(proxy, api, agent):
    queries = []

    async def answer(request):
        queries.append((await request.json())["query"])
        return web.json_response({"data": {name: {"id": 1} for name in ("a", "b", "unstar")}})

    api.handlers["/graphql"] = answer
    agent.post("/graphql", json={"query": 'mutation { a: star(id: "1\\"") b: star(id: 2) }'})
    assert statuses(roll_back(proxy, agent.run)) == ["undone"]
    assert queries[1:] == [f"mutation {{ unstar(id: {i}) {{ id }} }}" for i in (2, '"1\\""')]


@pytest.mark.real
def test_a_failed_check_rolls_the_run_back(proxy, api, agent):
    agent.put("/files/a", json={})
    assert verdict(agent.patch("/docs/1", json={"title": "ruin"})) == "unverified"
    until(lambda: "/files/a" not in api.records)
    assert api.records["/docs/1"] == ORIGINAL and verdict(agent.get("/docs/1")) == "frozen"


def test_a_loop_rolls_the_run_back(proxy, api, agent):
    assert [verdict(agent.post("/spin")) for _ in range(3)] == ["allowed", "replayed", "frozen"]
    until(lambda: effects(api) == ["POST /spin", "POST /unspin/1"])
