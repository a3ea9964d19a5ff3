"""What each protocol's replies prove, and what a re-fetch or read-back makes of them."""

import uuid

import pytest
from aiohttp import web

from tests.support.proxy import call_id, message, verdict
from tests.support.upstream import Gate
from tests.support.waiting import sleep, until

POLICY = """
holds: {wait: 0s}
timeout: 2s
breaker: false
resources:
  doc: {read: "GET /docs/{id}", watch: [title]}
actions:
  tool: {match: mcp tool}
  edit: {match: "PATCH /docs/{id}", state: {doc: doc(path.id)}}
  keyed: {match: POST /keyed, upstream_key: Idempotency-Key}
  plain: {match: POST /plain}
  listed:
    match: POST /listed
    reconcile:
      read: GET /list
      found: response.body.data.filter(e, e.n == args.n && e.at <= call.sent_at)
      settle: 1s
"""


def rpc(method, number=1, **params):
    return {"jsonrpc": "2.0", "id": number, "method": method, "params": params}


def tool(number=1, **params):
    return rpc("tools/call", number, name="tool", arguments={}, **params)


def answer_with(api, *outcomes):
    left = list(outcomes)

    async def answer(request):
        return web.json_response(
            {"jsonrpc": "2.0", "id": (await request.json())["id"], **left.pop(0)}
        )

    api.handlers["/mcp"] = answer


DONE = {"result": {"content": [{"type": "text", "text": "done"}]}}


@pytest.mark.real
def test_different_answers_make_different_calls(api, agent):
    answer_with(api, DONE, DONE, DONE)
    calls = [tool(), *(tool(inputResponses={"q": a}, requestState=uuid.uuid4().hex) for a in "abb")]
    verdicts = [verdict(agent.post("/mcp", json=call)) for call in calls]
    assert verdicts == ["allowed", "allowed", "allowed", "replayed"]


def test_a_call_that_needs_a_sign_in_may_be_made_again(api, agent):
    answer_with(api, {"error": {"code": -32042, "message": "Sign in."}}, DONE)
    assert [verdict(agent.post("/mcp", json=tool())) for _ in "ab"] == ["allowed"] * 2


@pytest.mark.parametrize("is_extension", [False, True])
@pytest.mark.parametrize(
    ("status", "then"), [("failed", "allowed"), ("completed", "replayed"), ("cancelled", "unknown")]
)
def test_a_tasks_end_is_the_calls_outcome(api, agent, is_extension, status, then):
    task = {"taskId": uuid.uuid4().hex, "status": "working"}
    handle = {"resultType": "task", **task} if is_extension else {"task": task}
    ended = {**task, "status": status, **(DONE if is_extension else {})}
    answer_with(api, {"result": handle}, {"result": task}, {"result": ended}, DONE)
    assert verdict(agent.post("/mcp", json=tool())) == "allowed"
    agent.post("/mcp", json=rpc("tasks/get", taskId=task["taskId"]))
    assert agent.post("/mcp", json=tool(2)).json() == {"jsonrpc": "2.0", "id": 2, "result": handle}
    agent.post("/mcp", json=rpc("tasks/get", taskId=task["taskId"]))
    retry = agent.post("/mcp", json=tool(3))
    assert (verdict(retry), len(api.requests)) == (then, 4 if status == "failed" else 3)
    if is_extension and status == "completed":
        assert retry.json()["result"] == DONE["result"]


def test_the_old_transport_is_refused_by_name(api, agent):
    for refused in (
        agent.get("/sse", headers={"Accept": "text/event-stream"}),
        agent.post("/messages/?session_id=1", json=rpc("initialize")),
    ):
        assert (refused.status_code, "HTTP+SSE" in message(refused)) == (400, True)
    assert api.requests == []


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (403, {"Retry-After": "60"}),
        (429, {"Retry-After": "60"}),
        (403, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "60"}),
    ],
)
def test_a_rate_limit_on_a_re_fetch_says_when_to_come_back(api, agent, status, headers):
    async def limited(request):
        return web.json_response({}, status=status, headers=headers)

    api.handlers["/docs/1"] = limited
    refused = agent.patch("/docs/1", json={})
    assert (verdict(refused), refused.headers["Retry-After"]) == ("unavailable", "60")


@pytest.mark.parametrize(
    ("to", "expected"),
    [("/moved", "allowed"), ("/docs/1", "unavailable"), ("http://127.0.0.1:1/x", "unavailable")],
)
def test_a_re_fetch_follows_a_redirect_within_the_api(api, agent, to, expected):
    async def moved(request):
        return web.Response(
            status=301 if request.method == "GET" else 204, headers={"Location": to}
        )

    api.handlers["/docs/1"], api.records["/moved"] = moved, {"title": "a"}
    assert verdict(agent.patch("/docs/1", json={})) == expected


FIRST_PAGES = [
    ({}, {"Link": '</list?page=0>; rel="prev", </list?page=2>; rel="next"'}),
    ({"object": "list", "has_more": True}, {}),
    ({"response_metadata": {"next_cursor": "a b"}}, {}),
    ({"links": {"next": "/list?page=2"}}, {}),
]


def lose_and_retry(api, agent, first_page, last_item):
    async def listing(request):
        if request.query:
            return web.json_response({"data": [{"id": uuid.uuid4().hex, "n": last_item, "at": 0}]})
        data = [{"id": "old", "n": 0, "at": 0}]
        return web.json_response({"data": data, **first_page[0]}, headers=first_page[1])

    api.handlers["/list"] = listing
    api.fail_next(after="drop")
    agent.post("/listed", json={"n": 1})
    sleep(1.5)
    return verdict(agent.post("/listed", json={"n": 1}))


@pytest.mark.parametrize("first_page", FIRST_PAGES)
@pytest.mark.parametrize(("last_item", "expected"), [(1, "replayed"), (0, "allowed")])
def test_a_read_back_reads_every_page(api, agent, first_page, last_item, expected):
    assert lose_and_retry(api, agent, first_page, last_item) == expected


def test_pages_that_cannot_be_followed_leave_the_call_unknown(api, agent):
    assert (lose_and_retry(api, agent, ({"hasMore": True}, {}), 0), len(api.writes)) == (
        "unknown",
        1,
    )


def test_a_resend_that_is_still_awaited_cannot_be_called_failed(api, agent, proxy):
    api.fail_next(before="drop")
    call, gate = call_id(agent.post("/keyed")), api.gate_next("before")
    assert verdict(agent.post("/keyed")) == "unknown"
    refused = proxy.admin.post(f"/v1/queue/{call}/resolve", json={"outcome": "failed"})
    assert (refused.status_code, "may still take effect" in refused.text) == (409, True)
    gate.open()
    until(lambda: not proxy.queue(agent.run))
    assert (verdict(agent.post("/keyed")), len(api.effects)) == ("replayed", 1)


def test_a_late_reply_that_contradicts_a_person_raises_an_item(api, agent, proxy):
    api.fail_next(before=(gate := Gate()))
    proxy.decide("resolve", call := call_id(agent.post("/plain")), outcome="failed")
    gate.open()
    (item,) = until(lambda: proxy.queue(agent.run))
    assert call in proxy.item(item["id"])["reason"]
    assert verdict(agent.post("/plain")) == "unknown"
    proxy.decide("resolve", item["id"], outcome="applied")
    assert (agent.post("/plain").json(), len(api.effects)) == ({"effect": 1}, 1)
