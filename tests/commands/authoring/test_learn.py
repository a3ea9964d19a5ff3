import json

import pytest
from aiohttp import web
from mitmproxy import http, io
from mitmproxy.test import tflow

from checkvalve.authoring.learn.paths import template
from checkvalve.authoring.learn.shapes import Shape
from checkvalve.core.errors import CheckvalveError
from checkvalve.masking.masker import Masker
from checkvalve.wire.forms import nest
from checkvalve.wire.jsontext import number
from tests.commands.authoring.drafting import all_text, drafted, held, run
from tests.support.proxy import Proxy, verdict
from tests.support.upstream import Api


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("v1/payment_intents/pi_3Nx9/confirm", "/v1/payment_intents/{payment_intent_id}/confirm"),
        ("v1/billing/meters/search", "/v1/billing/meters/search"),
        ("api/chat.postMessage", "/api/chat.postMessage"),
        ("orders/17/expedite", "/orders/{order_id}/expedite"),
        ("orders/17.json", "/orders/{order_id}.json"),
        ("repos/ann/plans/issues/5", "/repos/{repo_id}/{id}/issues/{issue_id}"),
        ("users/james/keys", "/users/{user_id}/keys"),
        ("user/james", "/user/{user_id}"),
        ("lists/7/ann@example.com", "/lists/{list_id}/{id}"),
        ("bot123:AAHdqTcv/sendMessage", "/{id}/sendMessage"),
        ("hooks/XkQpLmWzRtVbNcYd", "/hooks/{hook_id}"),
    ],
)
def test_path_templates(path, expected):
    assert template(tuple(path.split("/"))) == expected


def test_an_id_that_was_masked_as_a_card_is_not_taken_for_text():
    shape = Shape()
    shape.add(Masker().mask(4242424242424242), "order")
    assert shape.schema() == {}


def test_a_field_given_twice_and_a_number_with_many_digits_have_their_usual_types():
    shape = Shape()
    shape.add(nest([("tag", "a"), ("tag", "a")], 5) | {"amount": number("0.10000000000000001")})
    amount = {"type": "number", "minimum": 0}
    assert shape.schema()["properties"] == {"tag": {"type": "string"}, "amount": amount}


JSON, FORM = "application/json", "application/x-www-form-urlencoded"
SHOP = "https://api.shop.example"
PERSONAL = ("ann", "hunter2", "4242", "Lisbon", "ch_1", "ch_2", "731")
ORDER = {"id": "ch_1", "status": "paid", "city": "Lisbon", "lines": []}
NOTE = {"text": "Lisbon", "password": "hunter2", "scores": {"ann": 1}, "ann@example.com": 4242}
TOOL = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
TRAFFIC = [
    ("GET", f"{SHOP}/charges/ch_1?token=hunter2", "", "", 200, JSON, ORDER),
    *(
        ("POST", f"{SHOP}/refunds", FORM, f"charge=ch_{n}&amount={731 * n}", 200, JSON, {})
        for n in range(1, 7)
    ),
    ("POST", f"{SHOP}/refunds", FORM, "amount=999999", 400, JSON, {}),
    ("POST", f"{SHOP}/users/ann/notes", JSON, json.dumps(NOTE), 201, JSON, {}),
    ("DELETE", f"{SHOP}/charges/ch_2", "", "", 204, "", ""),
    ("GET", "https://cdn.example/logo.png", "", "", 200, "image/png", ""),
    *(
        ("POST", "https://desk.example/api/tools", JSON, json.dumps(body), 200, JSON, {})
        for body in (
            {**TOOL, "method": "tools/list"},
            {**TOOL, "params": {"name": "reply", "arguments": {"to": "ann"}}},
        )
    ),
]


def har(file):
    entries = [
        {
            "startedDateTime": "2026-03-01T10:00:00.000Z",
            "request": {
                "method": method,
                "url": url,
                "headers": [{"name": "Authorization", "value": "Bearer hunter2"}],
                "postData": {"mimeType": kind, "text": body},
            },
            "response": {"status": status, "content": {"mimeType": got, "text": json.dumps(reply)}},
        }
        for method, url, kind, body, status, got, reply in TRAFFIC
    ]
    file.write_text(json.dumps({"log": {"entries": entries}}), "utf-8-sig")


def flows(file):
    with file.open("wb") as out:
        for method, url, kind, body, status, got, reply in TRAFFIC:
            request = http.Request.make(method, url, body, {"Content-Type": kind})
            response = http.Response.make(status, json.dumps(reply), {"Content-Type": got})
            io.FlowWriter(out).add(tflow.tflow(req=request, resp=response))


@pytest.mark.parametrize("save", [har, flows])
def test_a_recorded_file(tmp_path, save):
    save(tmp_path / "calls")
    shop, desk = drafted(tmp_path / "out", "learn", tmp_path / "calls").values()
    assert {name: action["match"] for name, action in shop["actions"].items()} == {
        "get_charge": "GET /charges/{charge_id}",
        "delete_charge": "DELETE /charges/{charge_id}",
        "create_refund": "POST /refunds",
        "create_user_note": "POST /users/{user_id}/notes",
    }
    refund = shop["actions"]["create_refund"]
    assert refund["schema"]["required"] == ["charge", "amount"]
    assert refund["state"] == {"charge": "charge(args.charge)"}
    assert [rule["hold"] for rule in refund["rules"]] == ["double(args.amount) > 5000.0"]
    assert (held(shop), shop["resources"]["charge"]["watch"]) == (
        {"delete_charge"},
        ["status", "city"],
    )
    limits = {name: limit["max"] for name, limit in shop["limits"].items() if "refund" in name}
    assert limits == {"create_refund_per_hour": 20, "create_refund_amount_per_day": 50000}
    assert [action["match"] for action in desk["actions"].values()] == ["mcp reply"]
    assert desk["upstream"] == "https://desk.example/api/tools"
    assert [word for word in PERSONAL if word in all_text(tmp_path / "out")] == []
    assert list(drafted(tmp_path / "one", "learn", tmp_path / "calls", "--host", "desk.*")) == [
        "desk"
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no HAR or mitmproxy"),
        (b"[]", "no log.entries"),
        (b'{"log": {"entries": [{}]}}', "entry 1: it has no 'request'"),
        (b'{"log": {"entries": []}}', "no such successful call"),
        (b"900:cut", "not a whole mitmproxy"),
    ],
)
def test_a_file_that_cannot_be_used(tmp_path, content, cause):
    (tmp_path / "calls").write_bytes(content)
    with pytest.raises(CheckvalveError, match=cause):
        drafted(tmp_path / "out", "learn", tmp_path / "calls")


POLICY = """
holds: {wait: 0s}
redact: [phone]
actions:
  pay:
    match: POST /payments
    shadow: true
    schema: {required: [amount]}
    rules:
      - {block: args.amount > 900, reason: "${args.amount} is too much."}
  note:
    match: POST /notes
    rules:
      - {hold: has(args.phone), shadow: true}
      - {block: has(args.rude)}
"""


def test_the_shadow_report_and_a_draft_from_the_log(tmp_path, monkeypatch):
    async def answer(request):
        return web.json_response({}, status=400 if b"oops" in await request.read() else 200)

    calls = [("payments", {"amount": n}) for n in (10, 10, 950, 1800)]
    calls += [("payments", {"oops": 1}), ("notes", {"phone": "555-0100"}), ("notes", {"rude": 1})]
    with Api() as api, Proxy(tmp_path, {"shop": (f"{api.url}/v1", POLICY)}) as proxy:
        for name in ("payments", "notes"):
            api.handlers[f"/v1/{name}"] = answer
        agent = proxy.agent("gateway")
        verdicts = [verdict(agent.post(f"/{name}", json=body)) for name, body in calls]
        assert verdicts == ["allowed"] * 6 + ["blocked"]
    monkeypatch.setenv("CHECKVALVE_HOME", str(proxy.home))
    monkeypatch.chdir(tmp_path)

    report = json.loads(run("shadow", "--json", "--examples", 1))
    assert (report["calls"], report["stopped"]) == (7, 5)
    assert [(r["rule"], r["verdict"], r["count"], len(r["examples"])) for r in report["rules"]] == [
        ("shop.pay#1", "blocked", 2, 1),
        ("duplicate", "replayed", 1, 1),
        ("schema or format", "invalid", 1, 1),
        ("shop.note#1", "held", 1, 1),
    ]
    text = run("shadow")
    assert "1800 is too much." in text and "555-0100" not in text

    shop = drafted(tmp_path / "drafts", "learn")["shop"]
    assert shop["upstream"] == f"{api.url}/v1"
    assert {a["match"]: a["schema"]["properties"] for a in shop["actions"].values()} == {
        "POST /notes": {"phone": {}},
        "POST /payments": {"amount": {"type": "integer", "minimum": 0}},
    }


@pytest.mark.parametrize("content", [b"1:a;", b"29:7:version;2:21#4:type;4:http;}"])
def test_a_flow_file_of_the_wrong_shape(tmp_path, content):
    (tmp_path / "flows").write_bytes(content)
    with pytest.raises(CheckvalveError, match="mitmproxy flow file"):
        run("learn", tmp_path / "flows", "--out", tmp_path)
