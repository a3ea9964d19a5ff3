"""What drafts do to real calls. The calls and replies are written here, and not by the drafter."""

import json

import aiohttp
import pytest
import yaml

from checkvalve.authoring.draft import mcp_tools
from tests.commands.authoring.drafting import drafted, run
from tests.support.proxy import Proxy

SHOP = "https://api.shop.example"
TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def thing(*required, **fields):
    return {"type": "object", "required": list(required), "properties": fields}


def many(items):
    return {"type": "array", "items": items}


def operation(takes=None, gives=None, label="application/json", needed=True, **more):
    if takes:
        more["requestBody"] = {"required": needed, "content": {label: {"schema": takes}}}
    if gives:
        more["responses"] = {"200": {"content": {"application/json": {"schema": gives}}}}
    return more


def listed(**more):
    fields = {"title": TEXT, "tags": many(TEXT)}
    items = many(thing(id=NUMBER, **fields, **more))
    return {"get": operation(gives=items), "post": operation(thing("title", **fields))}


TAGS = [{"name": "tag", "in": "query", "schema": many(TEXT)}]
WHEN = {"type": "string", "format": "date-time"}
NOTE = thing(id=NUMBER, title=TEXT, body=TEXT, created_at=WHEN, folderId=TEXT, seen=WHEN)
SPEC = thing(replicas=NUMBER, restartedAt=TEXT)
APP = thing(kind=TEXT, region=TEXT, spec=SPEC)
DESK = thing(sid=TEXT, friendly_name=TEXT, date_updated=TEXT, current_size=NUMBER)
FILE = thing(sha=TEXT, content=TEXT)
PORT = {"type": "string", "format": "int-or-string"}
SERVICE = thing(apiVersion=TEXT, metadata=thing(name=TEXT, creationTimestamp=WHEN), port=PORT)
DRY_RUN = {"name": "dryRun", "in": "query", "schema": TEXT}
COMMAND = {"name": "command", "in": "query", "schema": TEXT}
FLAG = {"name": "all", "in": "query", "schema": {"type": "boolean"}}
FORM = "application/x-www-form-urlencoded"
PATHS = {
    "/notes": {
        "get": operation(gives=thing(items=many(NOTE), next_page=TEXT), parameters=TAGS),
        "post": operation(thing("title", title=TEXT, body=TEXT), NOTE, parameters=TAGS),
        "delete": {},
    },
    "/notes/{id}": {
        "get": operation(gives=NOTE),
        "patch": operation(thing("title", title=TEXT, body=TEXT), NOTE),
        "delete": {},
    },
    "/photos": {"post": operation(TEXT, label="image/png", parameters=TAGS)},
    "/jobs": {"post": operation(thing("name", name=TEXT, size=NUMBER), needed=False)},
    "/pods": {"post": operation(thing("name", name=TEXT), label="*/*")},
    "/apps/{name}": {"get": operation(gives=APP), "put": operation(thing(spec=SPEC), APP)},
    "/apps/{name}/exec": {"get": {}, "post": {}, "parameters": [COMMAND]},
    "/apps/{name}/console": {"get": {"responses": {"101": {}}}, "post": {}},
    "/apps/{name}/restart": {"get": {"operationId": "again"}, "post": {"operationId": "again"}},
    "/Desks/{id}.json": {
        "get": operation(gives=DESK),
        "post": operation(thing(FriendlyName=TEXT), DESK, FORM),
    },
    "/files/{name}": {
        "get": operation(gives={"oneOf": [many(FILE), FILE]}),
        "put": operation(FILE),
    },
    "/users/{id}": {"patch": operation(thing(name=TEXT, role=TEXT))},
    "/users/{id}/role": {"put": operation(thing(name=TEXT))},
    "/credits": {"post": operation(thing(sum=NUMBER))},
    "/orders": {"post": operation(thing("price", price=NUMBER))},
    "/emails": {"post": operation(thing(to=TEXT), thing(id=NUMBER))},
    "/emails/{id}": {"delete": {}},
    "/hooks/{id}/config": {"patch": {}},
    "/payment_intents/{id}/confirm": {"post": {}},
    "/customers/{id}/bank_accounts": {"post": {}},
    "/people": {"post": operation(thing(relation=thing(owner=TEXT, title=many(TEXT))), label=FORM)},
    "/teams": {"post": operation(thing(role=TEXT), label="*/*")},
    "/phones/{phone_number}": {
        "get": operation(gives=thing(number=TEXT, name=TEXT, voice_url=TEXT, self_url=TEXT)),
        "patch": operation(thing(name=TEXT, voice_url=TEXT), label="application/merge-patch+json"),
    },
    "/services": {
        "post": operation(SERVICE, SERVICE, "*/*", parameters=[DRY_RUN]),
    },
    "/services/{name}": {"delete": {}},
    "/motd": {"get": {"responses": {"200": {"content": {"text/plain": {}}}}}, "put": {}},
    "/stars/{id}": {"get": {"responses": {"204": {}, "404": {}}}, "put": {}},
    "/topics": {"get": operation(gives=many(TEXT)), "put": operation(many(TEXT))},
    "/pins": {"get": operation(gives=many(NOTE)), "put": operation(many(NUMBER))},
    "/notes/search": {"post": operation(parameters=[FLAG])},
    "/users/me": {"get": operation(gives=thing(id=NUMBER, email=TEXT))},
    "/tickets": listed(author_id=NUMBER, created_at=WHEN),
    "/posts": listed(user=thing(id=NUMBER)),
    "/memos": listed(creator=thing(nick=TEXT)),
    "/tickets/search": {"post": operation(thing(q=TEXT), many(NOTE), summary="Search Tickets")},
    "/tickets/count": {"post": operation(gives=NUMBER, summary="Counts the tickets")},
    "/tickets/filter": {"post": operation(gives=many(NOTE), summary="Save Filter")},
    "/tickets/list": {"post": operation(gives=many(NOTE), summary="Get or create a list")},
    "/users/batch": {"post": operation(many(thing(name=TEXT, role=TEXT)))},
    "/carts": {"post": operation(thing(lines=many(thing(price=NUMBER))))},
    "/probes": {"post": operation(thing(size={"type": "number"}), label=FORM)},
}
TOOL_NOTE = thing(id=NUMBER, title=TEXT, body=TEXT)
TOOLS = [
    {"name": name, "inputSchema": takes, "outputSchema": gives}
    for name, takes, gives in [
        ("get_note", thing("note_id", note_id=NUMBER), TOOL_NOTE),
        ("list_notes", thing(), thing(result=many(TOOL_NOTE))),
        ("create_note", thing("title", title=TEXT), TOOL_NOTE),
        ("update_note", thing("note_id", note_id=NUMBER, title=TEXT, body=TEXT), TOOL_NOTE),
        ("delete_note", thing("note_id", note_id=NUMBER), None),
        ("get_app", thing("name", name=TEXT), APP),
        ("scale_app", thing("name", name=TEXT, spec=thing(replicas=NUMBER)), None),
        ("set_role", thing(user=TEXT), None),
        ("issue_credit", thing(user=TEXT), None),
        ("send_email", thing(to=TEXT), None),
    ]
]
A_NOTE = {"id": 7, "title": "a", "body": "b"}
AN_APP = {"kind": "App", "spec": {"replicas": 1}}
SEEN = [
    ("GET /notes", None, [A_NOTE]),
    *[("POST /notes?tag=a&tag=b", {"title": "a"}, A_NOTE)] * 3,
    ("POST /notes?tag=c", {"title": "a"}, A_NOTE),
    ("DELETE /notes/7", None, {}),
    ("GET /apps/7", None, AN_APP),
    ("PUT /apps/7", {"spec": {"replicas": 1}}, AN_APP),
    ("GET /apps/7/exec", None, {}),
    ("POST /apps/7/exec", {}, {}),
    ("GET /Desks/7.json", None, {"friendly_name": "a"}),
    ("POST /Desks/7.json", {"FriendlyName": "a"}, {}),
    ("PUT /users/7/role", {"name": "a"}, {}),
    ("POST /credits", {"sum": 1}, {}),
    ("POST /emails", {"to": "a"}, {}),
]

HTTP = """
an array in the query:
  - call: GET /notes?tag=a&tag=b
  - {call: "POST /notes?tag=a&tag=b", json: {title: a}}
  - {call: "POST /notes?tag=a", json: {title: b}}
  - sent: {POST /notes: 2}
a nested change is stale:
  - upstream: {GET /apps/7: {kind: App, spec: {replicas: 1}}}
  - call: GET /apps/7
  - edit: {GET /apps/7: {spec: {replicas: 2}}}
  - {call: PUT /apps/7, json: {spec: {replicas: 3}}, expect: stale}
  - sent: {PUT /apps/7: 0}
an update by POST is paired:
  - upstream: {GET /Desks/7.json: {friendly_name: a}}
  - call: GET /Desks/7.json
  - edit: {GET /Desks/7.json: {friendly_name: b}}
  - {call: POST /Desks/7.json, form: {FriendlyName: c}, expect: stale}
a shell is held under each method:
  - upstream: {GET /apps/7: {}}
  - {call: POST /apps/7/exec, expect: held}
  - {call: "GET /apps/7/exec?command=ls&command=-l", expect: held}
access and money are held:
  - {call: PUT /users/7/role, json: {name: admin}, expect: held}
  - {call: POST /credits, json: {sum: 1}, expect: held}
  - sent: {PUT /users/7/role: 0, POST /credits: 0}
mail is bounded:
  - {call: POST /emails, json: {to: a$n}, times: 10}
  - {call: POST /emails, json: {to: b}, expect: held}
  - sent: {POST /emails: 10}
a create is undone:
  - upstream: {GET /notes: [], GET /notes/9: {title: a}, DELETE /notes/9: {}}
  - {call: "POST /notes?tag=a", json: {title: a}, reply: {id: 9}}
  - rollback: [undone]
  - sent: {DELETE /notes/9: 1}
"""
OPENAPI = """
a file with an array in the query:
  - {call: "POST /photos?tag=a&tag=b", text: png, headers: {Content-Type: image/png}}
a body of any type:
  - {call: POST /pods, text: k8s, headers: {Content-Type: application/vnd.kubernetes.protobuf}}
  - {call: POST /pods, json: {size: 1}, expect: invalid}
a body that may be left out is whole or absent:
  - call: POST /jobs
  - {call: POST /jobs, json: {size: 1}, expect: invalid, reason: name}
ids, times and measures are not watched:
  - upstream: {GET /notes/7: {title: a, folderId: a, seen: a}, GET /Desks/7.json: {current_size: 1}}
  - call: GET /notes/7
  - call: GET /Desks/7.json
  - edit: {GET /notes/7: {folderId: b, seen: b}, GET /Desks/7.json: {current_size: 2}}
  - {call: PATCH /notes/7, json: {body: c}}
  - {call: POST /Desks/7.json, form: {FriendlyName: c}}
what may be a list or one thing is paired:
  - upstream: {GET /files/a: {sha: a}}
  - call: GET /files/a
  - edit: {GET /files/a: {sha: b}}
  - {call: PUT /files/a, json: {content: c}, expect: stale}
an upgrade is held with its write:
  - upstream: {GET /apps/7: {}}
  - {call: GET /apps/7/console, expect: held}
  - {call: POST /apps/7/console, expect: held}
one operation is a write under each method:
  - upstream: {GET /apps/7: {}}
  - call: GET /apps/7/restart
  - again: replayed
a field that gives access or names money is held:
  - {call: PATCH /users/7, json: {name: a}}
  - {call: PATCH /users/7, json: {Role: admin}, expect: held}
  - {call: POST /orders, json: {price: 1}, expect: held}
what is below access, completes a payment or redirects one is held:
  - {call: PATCH /hooks/7/config, expect: held}
  - {call: POST /payment_intents/7/confirm, expect: held}
  - {call: POST /customers/7/bank_accounts, expect: held}
a nested field of a form that gives access is held:
  - {call: POST /people, form: {"relation[title]": a}}
  - call: POST /people
    text: relation[title]=a&relation[title]=b
    headers: {Content-Type: application/x-www-form-urlencoded}
  - {call: POST /people, form: {"relation[owner]": a}, expect: held}
a field that gives access cannot hide in another format:
  - {call: POST /teams, text: "role: admin", headers: {Content-Type: text/yaml}, expect: held}
what real clients send beyond the description:
  - {call: POST /services, json: {port: 80, metadata: {creationTimestamp: null}}}
  - {call: POST /services, json: {port: true}, expect: invalid}
  - upstream: {GET /phones/7: {}}
  - {call: PATCH /phones/7, json: {name: null}}
  - call: POST /notes/search?all=True
  - call: POST /notes/search?all=1
a link is watched only if a write sets it:
  - upstream: {GET /phones/7: {number: a, voice_url: a, self_url: a}}
  - call: GET /phones/7
  - edit: {GET /phones/7: {number: b, self_url: b}}
  - {call: PATCH /phones/7, json: {name: a}}
  - edit: {GET /phones/7: {voice_url: b}}
  - {call: PATCH /phones/7, json: {name: b}, expect: stale}
a reply with no fields is compared whole:
  - upstream: {GET /motd: {$text: a}, GET /stars/7: 204, GET /topics: [a]}
  - call: GET /motd
  - call: GET /stars/7
  - call: GET /topics
  - {call: PUT /topics, json: [c]}
  - call: PUT /stars/7
  - upstream: {GET /motd: {$text: b}, GET /stars/7: 404, GET /topics: [a, b]}
  - {call: PUT /motd, text: c, expect: stale}
  - {call: PUT /stars/7, json: {a: 1}, expect: stale}
  - {call: PUT /topics, json: [d], expect: stale}
a create is undone by the name in its metadata, but a dry run is not:
  - upstream: {DELETE /services/a: {}, DELETE /services/b: {}}
  - {call: POST /services, json: {port: 1}, reply: {metadata: {name: a}}}
  - {call: "POST /services?dryRun=All", json: {port: 2}, reply: {metadata: {name: b}}}
  - rollback: [irreversible, undone]
  - sent: {DELETE /services/a: 1, DELETE /services/b: 0}
a mail has no undo:
  - {call: POST /emails, json: {to: a}, reply: {id: 1}}
  - rollback: [irreversible]
an update is undone with the old value:
  - upstream: {GET /notes/7: {title: old, body: b}, PATCH /notes/7: {}}
  - {call: PATCH /notes/7, json: {title: new}, changes: {GET /notes/7: {title: new}}}
  - rollback: [undone]
  - sent: {"PATCH /notes/7?title=old": 1}
a lost create is found, but not in an older or another item:
  - upstream: {GET /notes: {items: [{id: 1, title: a, created_at: "2001-01-01T00:00:00Z"}]}}
  - {call: POST /notes, json: {title: a}, reply: lost, expect: unknown}
  - upstream:
      GET /notes:
        items:
          - {id: 1, title: a, created_at: "2001-01-01T00:00:00Z"}
          - {id: 2, title: b, created_at: "2100-01-01T00:00:00Z"}
  - again: unknown
  - upstream: {GET /notes: {items: [{id: 3, title: a, created_at: "2100-01-01T00:00:00Z"}]}}
  - wait: 1m
  - again: replayed
  - sent: {POST /notes: 1}
a lost create is found where the upstream's clock is behind:
  - upstream: {GET /notes: {items: []}}
  - call: POST /notes
    json: {title: a}
    reply: lost
    changes: {GET /notes: {items: [{id: 1, title: a, created_at: "2001-01-01T00:00:00Z"}]}}
    expect: sent
  - again: replayed
  - sent: {POST /notes: 1}
another's equal item is not ours, and a time may have no zone:
  - upstream: {GET /tickets: [], GET /users/me: {id: 5, email: null}}
  - {call: POST /tickets, json: {title: a, tags: [x]}, reply: lost, expect: unknown}
  - upstream:
      GET /tickets:
        - {id: 1, title: a, tags: [x], author_id: 6, created_at: "2100-01-01T00:00:00"}
        - {id: 2, title: a, tags: [x], author_id: null, created_at: "2100-01-01T00:00:00"}
        - {id: 3, title: a, tags: [y], author_id: 5, created_at: "2100-01-01T00:00:00"}
  - again: unknown
  - upstream:
      GET /tickets: [{id: 4, title: a, tags: [x], author_id: 5, created_at: "2100-01-01T00:00:00"}]
  - again: replayed
  - sent: {POST /tickets: 1}
an item is ours only once the caller is known:
  - upstream: {GET /posts: [], GET /users/me: 403}
  - {call: POST /posts, json: {title: a}, reply: lost, expect: unknown}
  - upstream: {GET /posts: [{id: 1, title: a, user: {id: 5}}]}
  - again: unknown
  - upstream: {GET /users/me: {id: 6}}
  - again: unknown
  - upstream: {GET /users/me: {id: 5}}
  - again: replayed
an author that cannot be compared leaves the call to a person:
  - upstream: {GET /memos: []}
  - {call: POST /memos, json: {title: a}, reply: lost, expect: unknown}
  - upstream: {GET /memos: [{id: 1, title: a, creator: {nick: b}}]}
  - again: unknown
a search by POST is sent each time, and what only looks like one is not:
  - {call: POST /tickets/search, json: {q: a}}
  - again: allowed
  - call: POST /tickets/count
  - again: allowed
  - call: POST /tickets/filter
  - again: replayed
  - call: POST /tickets/list
  - again: replayed
a batch does not hide access or money:
  - {call: POST /users/batch, json: [{name: a, role: admin}], expect: held}
  - {call: POST /carts, json: {lines: [{price: 1}]}, expect: held}
  - {call: POST /carts, json: {}}
a number in a form has any exponent that a float has:
  - {call: POST /probes, form: {size: "1.5e-300"}}
  - {call: POST /probes, form: {size: "1e999"}, expect: invalid}
a lost update that did not land stays open:
  - upstream: {GET /notes/7: {id: 7, title: old}}
  - {call: PATCH /notes/7, json: {title: new}, reply: lost, expect: unknown}
  - wait: 1m
  - queue: 1
"""
MCP = """
access and money are held:
  - {call: mcp set_role, expect: held}
  - {call: mcp issue_credit, expect: held}
mail is bounded:
  - {call: mcp send_email, args: {to: a$n}, times: 10}
  - {call: mcp send_email, args: {to: b}, expect: held}
a nested change is stale:
  - upstream: {mcp get_app: {kind: App, spec: {replicas: 1}}}
  - {call: mcp get_app, args: {name: a}}
  - edit: {mcp get_app: {spec: {replicas: 2}}}
  - {call: mcp scale_app, args: {name: a}, expect: stale}
a create is undone:
  - upstream: {mcp list_notes: {result: []}, mcp delete_note: {}, mcp get_note: {title: a}}
  - {call: mcp create_note, args: {title: a}, reply: {id: 9}}
  - rollback: [undone]
  - sent: {"mcp delete_note?note_id=9": 1}
an update is undone with the old value:
  - upstream: {mcp get_note: {title: old, body: b}, mcp update_note: {}}
  - {call: mcp update_note, args: {note_id: 7, title: new}, changes: {mcp get_note: {title: new}}}
  - rollback: [undone]
  - sent: {"mcp update_note?note_id=7&title=old&body=b": 1}
a lost create is found:
  - upstream: {mcp list_notes: {result: [{id: 1, title: a}]}}
  - call: mcp create_note
    args: {title: a}
    reply: lost
    changes: {mcp list_notes: {result: [{id: 1, title: a}, {id: 2, title: a}]}}
    expect: sent
  - again: replayed
  - sent: {mcp create_note: 1}
"""


def from_openapi(folder, _):
    (folder / "api.json").write_text(json.dumps({"openapi": "3.1.0", "paths": PATHS}))
    return "init", "--openapi", folder / "api.json", "--url", SHOP


def from_traffic(folder, _):
    def content(value):
        return {"mimeType": "application/json", "text": json.dumps(value)} if value else {}

    entries = [
        {
            "request": {"method": method, "url": SHOP + path, "postData": content(body)},
            "response": {"status": 200, "content": content(reply)},
        }
        for call, body, reply in SEEN
        for method, path in [call.split()]
    ]
    (folder / "seen.har").write_text(json.dumps({"log": {"entries": entries}}))
    return "learn", folder / "seen.har"


def from_tools(_, monkeypatch):
    async def listed(*_):
        return "shop", TOOLS

    monkeypatch.setattr(mcp_tools, "over_http", listed)
    return "init", "--mcp", SHOP + "/mcp"


@pytest.mark.parametrize(
    ("source", "tests"),
    [(from_openapi, HTTP + OPENAPI), (from_traffic, HTTP), (from_tools, MCP)],
    ids=["openapi", "traffic", "mcp"],
)
def test_calls_through_a_draft(tmp_path, monkeypatch, source, tests):
    policy = drafted(tmp_path / "out", *source(tmp_path, monkeypatch))["shop"]
    limited = {name for limit in policy["limits"].values() for name in limit.get("actions", ())}
    for name, action in policy["actions"].items():
        is_read = action.get("effect", "read" if action["match"][:3] == "GET" else "") == "read"
        is_held = any(rule["hold"] is True for rule in action.get("rules", ()))
        assert is_read or is_held or name in limited
    assert policy["resources"]["app"]["watch"] in (["spec.replicas"], ["spec"])  # no constants
    assert "notes" not in policy["resources"]  # a page of a list is no thing to watch
    file = tmp_path / "out" / "shop.test.yaml"
    file.write_text(yaml.safe_dump({"tests": yaml.safe_load(tests)}))
    run("test", file)


def test_the_summary_counts_what_the_policy_has(tmp_path):
    command = from_openapi(tmp_path, None)
    (api,) = json.loads(run(*command, "--out", tmp_path / "a", "--json"))["apis"]
    text = (tmp_path / "a" / "shop.yaml").read_text()
    actions = yaml.safe_load(text)["actions"].values()
    counts = [sum(key in action for action in actions) for key in ("state", "reconcile", "undo")]
    writes = api["writes"]
    assert [writes["refetch"], writes["read_back"], writes["undo"]] == counts and all(counts)
    assert writes["held"] + writes["limited"] == writes["total"] == 43
    tunes = ["no re-fetch", "no read-back", "add `ours`", "if this only reads", "its name and"]
    assert [text.count(f"# Tune: {tune}") for tune in tunes] == [1, 1, 1, 3, 2]
    assert "# Writes: 43." in text and "Writes: 43." in run(*command, "--out", tmp_path / "b")


@pytest.mark.parametrize(("more", "upstream"), [((), SHOP), (("--url", SHOP + ":8"), SHOP + ":8")])
def test_a_server_with_no_scheme(tmp_path, more, upstream):
    servers = [{"url": SHOP.removeprefix("https:")}]
    file = tmp_path / "api.json"
    file.write_text(
        json.dumps({"openapi": "3.0.0", "servers": servers, "paths": {"/a": {"get": {}}}})
    )
    policy = drafted(tmp_path / "out", "init", "--openapi", file, *more)["shop"]
    assert policy["upstream"] == upstream


async def test_a_drafted_read_opens_no_websocket(tmp_path, api):
    run(*from_openapi(tmp_path, None), "--out", tmp_path / "out")
    rest = (tmp_path / "out" / "shop.yaml").read_text().partition(f"upstream: {SHOP}\n")[2]
    api.records["/notes"] = {"items": []}
    with Proxy(tmp_path, {"shop": (api.url, rest)}) as proxy:
        doors = (None, proxy.about["gateway"] + "/shop"), (proxy.about["proxy"], api.url)
        for through, base in doors:
            async with aiohttp.ClientSession(proxy=through) as session:
                with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
                    await session.ws_connect(base + "/notes")
                assert (await session.get(base + "/notes?tag=a&tag=b")).status == 200
    assert [request.target for request in api.requests] == ["/notes?tag=a&tag=b"] * 2
