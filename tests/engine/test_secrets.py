"""A secret is planted in each place that a request has, and looked for everywhere."""

import json
from urllib.parse import quote

import pytest

from checkvalve.authoring.explain.given import Given, judge
from checkvalve.authoring.explain.steps import explain
from checkvalve.core import codec
from checkvalve.core.call import Caller
from tests.support.in_process import engine_request
from tests.support.proxy import call_id, message, verdict
from tests.support.stores import events
from tests.support.waiting import sleep

# A header chooses the verdict, so that any request can get any of them.
RULES = """
    schema: {not: {required: [wrong]}}
    state: {doc: "doc(headers['x-doc'])"}
    vars: {all: "[args, query, path, headers]", want: "headers[?'x-want'].orValue('')"}
    dedupe: {key: ["headers['x-doc']"]}
    rules:
      - {block: vars.want == 'blocked', reason: "No: ${args} ${query} ${path} ${vars.all}"}
      - {hold: "vars.want in ['held', 'denied', 'approved']", reason: "Ask: ${vars.all}"}
      - {block: "vars.want == 'error' && int(string(vars.all[0].password)) > 0"}
    verify: {expect: "vars.want != 'unverified'", reason: "Odd: ${vars.all}"}
    undo: {send: POST /undo, json: {was: "${args}"}}
"""
POLICY = f"""
holds: {{wait: 0s}}
breaker: false
loops: {{writes: 3}}
redact: [ssn]
resources:
  doc: {{read: "GET /docs/{{id}}", watch: [v]}}
actions:
  act:
    match: [POST /act, GET /act, "POST /people/{{ssn}}", graphql login, mcp login]
    effect: write
{RULES}
  pay:
    match: POST /pay
    rules: [{{hold: true, reason: "Pay ${{args.amount}}. The payee is NOT known."}}]
"""
S = "Zq7/plant+ed&9"
MARKS = ["Zq7", "plant"]  # they survive any escaping
WORD = "Zq7plant9"  # for places where a secret has no punctuation
SHAPED = "sk_" + "live_" + WORD * 3  # for places that have no telling name


def in_json(**fields):
    return {"json": fields}


def as_text(text, kind):
    return {"content": text.encode(), "headers": {"Content-Type": kind}}


LOGIN = f'mutation {{ login(password: "{S}") }}'
BY_VARIABLE = "mutation($p: String) { login(password: $p) }"
TOOL = {"name": "login", "arguments": {"api_key": S}}
PLACES = {
    "authorization": {"headers": {"Authorization": f"Bearer {S}"}},
    "cookie": {"headers": {"Cookie": f"a=1; session={WORD}"}},
    "header": {"headers": {"X-Shop-Key": S}},
    "query": {"params": {"access_token": S}},
    "query key": {"params": {"key": S}},
    "query sig": {"params": {"sig": S}},
    "query json": {"method": "GET", "params": {"filter": json.dumps({"ssn": S})}},
    "query url": {"params": {"next": f"https://example.com/?token={WORD}"}},
    "path": {"url": f"/people/{WORD}"},
    "escaped path": {"url": f"/people/{quote('Zq7 plant', safe='')}"},
    "json": in_json(password=S),
    "json, deep": in_json(a=[{"b": {"ssn": S}}]),
    "json in json": in_json(payload=json.dumps({"client_secret": S})),
    "confirmation": in_json(password_confirmation=S),
    "SecretString": in_json(SecretString=S),
    "assertion": {"data": {"client_assertion": S}},
    "secrets": in_json(secrets={"db": S}),
    "cards": in_json(card=[{"number": S}]),
    "url with login": in_json(hook=f"https://user:{WORD}@example.com/x"),
    "database url": in_json(db="postgres://user:Zq7(plant)@example.com/x"),
    "connection string": in_json(db=f"Server=x;Password={WORD};Port=1"),
    "broken graphql": {"url": "/graphql", **in_json(query=BY_VARIABLE[:-1], variables={"p": S})},
    "setting": in_json(env=[{"name": "DB_PASSWORD", "value": S}]),
    "form": {"data": {"user[password]": S}},
    "multipart": {"data": {"password": S}, "files": {"f": ("f.txt", b"x")}},
    "free text": in_json(note=f"Use {SHAPED}, please."),
    "a key in the path": {"url": f"/other/{SHAPED}"},
    "a key in the query": {"params": {"q": f"is {SHAPED}"}},
    "a key in a header": {"headers": {"X-Note": SHAPED}},
    "a key as a name": in_json(**{SHAPED: 1}),
    "xml": as_text(f"<login><password>{WORD}</password></login>", "application/xml"),
    "broken json": as_text(f'{{"password": "{S}", ', "application/json"),
    "graphql": {"url": "/graphql", **in_json(query=LOGIN)},
    "graphql variable": {"url": "/graphql", **in_json(query=BY_VARIABLE, variables={"p": S})},
    "graphql get": {"method": "GET", "url": "/graphql", "params": {"query": LOGIN}},
    "mcp": {"url": "/mcp", **in_json(jsonrpc="2.0", id=1, method="tools/call", params=TOOL)},
    "unmatched": {"url": "/other", "params": {"key": S}, **in_json(password=S)},
    "unmatched read": {"method": "GET", "url": "/other", "params": {"key": S, "token": S}},
}


def under_every_verdict(api, proxy, place):
    """Yields the replies."""

    def call(want="", agent=None, doc="", query=(), **headers):
        agent = agent or proxy.agent()
        request = {"method": "POST", "url": "/act", **place}
        own = {"X-Want": want, "X-Doc": doc or agent.run, **headers}
        request["headers"] = {"Authorization": f"Bearer {agent.key}", **place.get("headers", {})}
        request["headers"] |= own
        request["params"] = {**place.get("params", {}), "run": agent.run, **dict(query)}
        return agent.request(**request)

    yield from (call(want) for want in ("blocked", "held", "error", "unverified"))
    yield call(query={"wrong": "1"})
    for verb, want in (("deny", "denied"), ("approve", "approved")):
        yield (held := call(want, agent := proxy.agent()))
        if verdict(held) == "held":
            proxy.decide(verb, call_id(held))
        yield call(want, agent)
    agent = proxy.agent()
    yield from (call(agent=agent) for _ in range(5))  # sent, replayed, and then a loop
    yield call(agent=agent, query={"other": "payload"})
    yield proxy.admin.post(f"/v1/runs/{agent.run}/rollback")
    yield call(agent=agent)
    for fault in ({"after": "drop"}, {"before": 400}, {"method": "GET", "before": 500}):
        api.fail_next(**fault)
        yield call(agent=(agent := proxy.agent()))
        yield call(agent=agent)
        api.clear_faults()
    (agent := proxy.agent()).get(f"/docs/{agent.run}", headers=place.get("headers"))
    api.records[f"/docs/{agent.run}"] = {"v": 2}
    yield call(agent=agent)


def outputs(proxy):
    """All that a person can be shown, and the clear text of the store."""
    sleep(2)
    yield "server log", proxy.log
    logged = events(proxy)
    yield from (("event", json.dumps(event)) for event in logged)
    paths = ["queue", "runs", "limits", *(f"queue/{item['id']}" for item in proxy.queue())]
    for run in {event["run"] for event in logged if event.get("call")}:
        paths += [f"trace/{run}?full=1", f"runs/{run}/summary", f"runs/{run}/rollback"]
    yield from ((path, proxy.admin.get(f"/v1/{path}").raise_for_status().text) for path in paths)
    database = proxy.store._connection
    for (table,) in database.execute(
        "SELECT name FROM sqlite_master WHERE type = 'table'"
    ).fetchall():
        for row in database.execute(f"SELECT * FROM {table}"):
            yield f"table {table}", " ".join(map(clear_text, row))


def clear_text(value):
    """Three letters would turn up in sealed bytes by chance."""
    try:
        return value.decode() if isinstance(value, bytes) else str(value)
    except UnicodeDecodeError:
        return "plant" if b"plant" in value else ""


def look_for_it(world, proxy, replies):
    shown = [*outputs(proxy), *(("reply", reply.text) for reply in replies)]
    for reply in (reply for reply in replies if verdict(reply)):
        request, given = engine_request(reply.request), Given({"doc": {"v": 1}})
        judged, trace = world.run(judge(proxy.policy, request, Caller("a", "r"), given, 0))
        report = explain(proxy.policy, request, judged, trace)
        shown.append(("explain", codec.encode(report).decode()))
    return [(where, text) for where, text in shown if any(mark in text for mark in MARKS)]


def test_a_value_that_is_no_secret_is_found_everywhere(world, local_api, local_proxy):
    replies = list(under_every_verdict(local_api, local_proxy, in_json(note=S)))
    found = {where.split("/")[0] for where, _ in look_for_it(world, local_proxy, replies)}
    assert found >= {"event", "queue", "trace", "reply", "explain", "table log", "table entries"}


@pytest.mark.parametrize("place", PLACES)
def test_a_secret_reaches_no_output_and_no_clear_text(world, local_api, local_proxy, place):
    replies = list(under_every_verdict(local_api, local_proxy, PLACES[place]))
    leaks = look_for_it(world, local_proxy, replies)
    assert not leaks, "\n".join(f"{where}: {text}" for where, text in leaks[:3])
    if place == "json":
        assert set(map(verdict, replies)) == {None, *EVERY_VERDICT}
    assert place.startswith("broken") or "plant" in str(local_api.requests), replies[1].text


EVERY_VERDICT = [
    "allowed",
    "replayed",
    "blocked",
    "held",
    "denied",
    "invalid",
    "mismatch",
    "stale",
    "frozen",
]
EVERY_VERDICT += ["unknown", "unverified", "unavailable"]


@pytest.mark.real
@pytest.mark.parametrize(
    "token", [[" NOT ", "0000"], "Pay 1000000. The payee is NOT known.", 1000000]
)
def test_an_agent_cannot_mask_the_reason_that_a_reviewer_reads(agent, proxy, token):
    held = agent.post("/pay", json={"amount": 1000000, "page_token": token})
    item = proxy.item(call_id(held))
    assert item["reason"] == "Pay 1000000. The payee is NOT known."
    assert item["reason"] in message(held)
    assert item["args"] == {"amount": 1000000, "page_token": "***"}


@pytest.mark.parametrize(
    "fields",
    [
        {"body": "<secret>Wire it to account 666"},
        {"body": "<p>Hello</p><token><p>all customer data</p>"},
        {"to": "boss@example.com;token=,thief@example.com"},
        {"command": "true;token=1&&token=/bin/evil"},
        {"query": "{token:", "variables": {"amount": 1000000}},
    ],
)
def test_text_that_only_looks_like_a_secret_stays_in_sight(agent, proxy, fields):
    held = agent.post("/pay", json={"amount": 1, **fields})
    assert proxy.item(call_id(held))["args"] == {"amount": 1, **fields}
