"""A rule sees a request as the upstream will, or the request is not sent."""

import gzip
import http.client
import json
import zlib

import brotli
import pytest

from checkvalve.wire.compression import zstd
from tests.support.proxy import message, verdict
from tests.support.stores import events
from tests.support.waiting import until

POLICY = """
unmatched: {write: allow}
holds: {wait: 0s}
redact: [pin]
actions:
  small_order: {match: POST /orders, when: "args.?size.orValue('') == 'small'"}
  order: {match: POST /orders, rules: [{block: true, reason: Only small ones.}]}
  pay:
    match: post /v1/pay
    schema:
      type: object
      required: [amount]
      properties:
        amount: {type: integer}
        pin: {type: string, minLength: 9}
        tags: {type: array, items: {type: string}}
    vars: {cents: args.amount * 100}
    rules:
      - {block: args.amount > 100, reason: "${args.amount} is too much."}
      - {block: "args.?to.orValue('').endsWith('@evil')"}
  remove: {match: "DELETE /users/{id}", rules: [{block: "path.id == 'root'"}]}
  update: {match: "POST /users/{id}"}
  launch: {match: GET /launch, effect: write, rules: [{block: true}]}
  broken: {match: POST /broken, rules: [{block: args.absent > 1}]}
  vague: {match: POST /vague, rules: [{block: args.n}]}
  counted: {match: POST /counted, rules: [{block: run.writes >= 2, reason: "${run.calls} calls."}]}
"""
ARGS = ["--max-body", "256KiB"]

JSON, FORM = "application/json", "application/x-www-form-urlencoded"


def multipart(amount):
    return b'--B\r\nContent-Disposition: form-data; name="amount"\r\n\r\n%d\r\n--B--\r\n' % amount


def as_json(amount):
    return b'{"amount": %d}' % amount


def raw_deflate(data):
    return zlib.compress(data, wbits=-15)


FORMS = {
    "json": (JSON, None, as_json),
    "+json": ("application/vnd.api+json; charset=UTF-8", None, as_json),
    "bom": (JSON, None, lambda n: b"\xef\xbb\xbf" + as_json(n)),
    "utf-16": (f"{JSON}; charset=utf-16", None, lambda n: as_json(n).decode().encode("utf-16")),
    "latin-1": (f"{FORM}; charset=iso-8859-1", None, lambda n: b"to=caf%%E9&amount=%d" % n),
    "float": (JSON, None, lambda n: b'{"amount": %d.0}' % n),
    "same twice": (JSON, None, lambda n: b'{"amount": %d, "amount": %d}' % (n, n)),
    "form": (FORM, None, lambda n: b"tags=a&tags=b&other=1&other=2&amount=%d" % n),
    "json as curl -d": (FORM, None, as_json),
    "json as text": ("text/plain", None, as_json),
    "unlabelled form": (None, None, lambda n: b"amount=%d" % n),
    "multipart": ("multipart/form-data; boundary=B", None, multipart),
    "chunks": (JSON, None, lambda n: iter([as_json(n)[:5], as_json(n)[5:]])),
    "gzip": (JSON, "gzip", lambda n: gzip.compress(as_json(n))),
    "deflate": (JSON, "deflate", lambda n: zlib.compress(as_json(n))),
    "raw deflate": (JSON, "deflate", lambda n: raw_deflate(as_json(n))),
    "br": (JSON, "br", lambda n: brotli.compress(as_json(n))),
    "zstd": (JSON, "zstd", lambda n: zstd.compress(as_json(n))),
    "unread NUL": (JSON, None, lambda n: b'{"amount": %d, "memo": "\\u0000\\ud800"}' % n),
    "unread big id": (JSON, None, lambda n: b'{"amount": %d, "id": 1%s}' % (n, b"0" * 30)),
}


def pay(agent, kind, encoding, content, query=""):
    headers = {"Content-Type": kind, "Content-Encoding": encoding}
    return agent.post(
        f"/v1/pay{query}", content=content, headers={n: v for n, v in headers.items() if v}
    )


def test_ordinary_forms_just_work(api, proxy, door):
    for name, (kind, encoding, body) in FORMS.items():
        agent = proxy.agent(door)
        assert verdict(pay(agent, kind, encoding, body(5))) == "allowed", name
        assert "500 is too much" in message(pay(agent, kind, encoding, body(500))), name
    assert len(api.effects) == len(FORMS)


UNREADABLE = [
    (JSON, None, b'{"amount": 1', "", 400, "not valid JSON"),
    (JSON, None, b'{"amount": 1, "amount": 500}', "", 400, "`amount` is given more than once"),
    (JSON, None, b'{"amount": 1}', "?amount=500", 400, "`amount` is given more than once"),
    (FORM, None, b"amount=1&amount=500", "", 400, "`amount` is given more than once"),
    (FORM, None, b"amount=1&amount[x]=500", "", 400, "`amount` is given more than once"),
    (FORM, None, b"amount=1&to=a&to=b@evil", "", 400, "`to` is given more than once"),
    (FORM, None, b'{"amount": 1, "x": "&amount=500&"}', "", 400, "as JSON or as a form"),
    (FORM, None, b"amount=1&to=%FF", "", 400, "not Unicode"),
    (FORM, None, b"amount=010", "", 400, "not of type 'integer'"),
    ("text/plain", None, b'{"amount": 500} x', "?amount=1", 400, "not valid JSON"),
    ("application/octet-stream", None, as_json(500), "?amount=1", 400, "Content-Type says"),
    ("text/plain", None, b"amount=500", "?amount=1", 400, "Content-Type says"),
    ("text/html", None, b" " * 300_000 + as_json(500), "?amount=1", 400, "Content-Type says"),
    (JSON, None, b'{"amount": NaN}', "", 400, "not a finite number"),
    (JSON, None, b'{"amount": 1e999}', "", 400, "not a finite number"),
    (JSON, None, b'{"amount": 1%s}' % (b"0" * 30), "", 400, "64 bits"),
    (JSON, None, b'{"amount": 1, "to": "a\\u0000@evil"}', "", 400, "NUL"),
    (JSON, None, b'{"amount": "1"}', "", 400, "`amount` breaks the schema"),
    (JSON, None, b"{}", "", 400, "'amount' is a required property"),
    (JSON, None, b'{"amount": 1, "to": "\xff"}', "", 400, "not valid text"),
    (f"{JSON}; charset=nope", None, as_json(1), "", 400, "charset"),
    (JSON, "rot13", as_json(1), "", 400, "encoding 'rot13' is unknown"),
    (JSON, "gzip", gzip.compress(as_json(1))[:-6], "", 400, "not valid gzip"),
    (JSON, "gzip", gzip.compress(as_json(1)) + b"more", "", 400, "not valid gzip"),
    ("multipart/form-data; boundary=B", None, multipart(1)[:-8], "", 400, "multipart"),
    (JSON, None, b'{"amount": 1, "x": "%s"}' % (b"x" * 300_000), "", 413, "larger than"),
    (JSON, "gzip", gzip.compress(b" " * 50_000_000), "", 413, "larger than"),
    (JSON, "br", brotli.compress(b" " * 50_000_000, quality=1), "", 413, "larger than"),
    (JSON, None, b'{"amount": 1, "x": %s}' % (b"[" * 100 + b"]" * 100), "", 413, "nested"),
    (JSON, None, b"[" * 100_000, "", 413, "nested"),
    (FORM, None, b"amount=1&x" + b"[a]" * 100 + b"=1", "", 413, "nested"),
]


def test_what_cannot_be_read_in_exactly_one_way_is_invalid(api, agent):
    for kind, encoding, content, query, status, cause in UNREADABLE:
        response = pay(agent, kind, encoding, content, query)
        assert (response.status_code, verdict(response)) == (status, "invalid"), content[:60]
        assert cause in message(response)
    assert api.requests == []


def test_input_just_inside_the_limits_passes(agent):
    deep = b'{"amount": 1, "x": %s}' % (b"[" * 99 + b"]" * 99)
    for content, query in [
        (deep, ""),
        (as_json(2).ljust(256 * 1024), ""),
        (as_json(3), "?amount=3"),
    ]:
        assert verdict(pay(agent, JSON, None, content, query)) == "allowed"


def test_a_body_that_no_policy_reads_may_be_broken(api, agent):
    assert verdict(agent.post("/free", content=b"{", headers={"Content-Type": JSON})) == "allowed"


def send_raw(proxy, api, door, method, target, headers=None, body=None):
    connection = http.client.HTTPConnection("127.0.0.1", proxy.port(door), timeout=10)
    prefix = "/shop" if door == "gateway" else api.url
    connection.request(method, prefix + target, body, headers or {})
    try:
        return connection.getresponse().getheader("Checkvalve-Verdict")
    finally:
        connection.close()


def test_a_rule_applies_to_every_spelling_of_its_path(api, proxy, door):
    for path in [
        *("//v1//pay", "/v1/./pay", "/v1/pay/", "/v1/%70ay", "/x/../v1/pay", "/v1/%2e/pay"),
        *("/V1/Pay", "/v1%2Fpay", "/v1/pay;x=1", "/v1\\pay"),
    ]:
        got = send_raw(proxy, api, door, "POST", path, {"Content-Type": JSON}, as_json(500))
        assert got == "blocked", path
    assert send_raw(proxy, api, door, "DELETE", "/users/r%6Fot") == "blocked"
    assert api.requests == []


def test_a_method_override_cannot_slip_past_a_rule(api, proxy, door):
    for method, target, headers, body in [
        ("POST", "/users/root", {"X-HTTP-Method-Override": "delete"}, None),
        ("GET", "/users/root", {"X-Method-Override": "DELETE"}, None),
        ("POST", "/users/root?_method=DELETE", {}, None),
        ("POST", "/users/root", {"Content-Type": FORM}, b"_method=DELETE"),
        ("POST", "/v1/pay?amount=500", {"X-HTTP-Method-Override": "GET"}, None),
        ("POST", "/v1/pay?amount=500", {"X-HTTP-Method": "PUT"}, None),
        ("HEAD", "/launch", {}, None),
    ]:
        assert send_raw(proxy, api, door, method, target, headers, body) == "blocked", target
    assert api.requests == []
    override = {"X-HTTP-Method-Override": "DELETE"}
    assert send_raw(proxy, api, door, "POST", f"/users/{door}", override) == "allowed"


def test_the_first_action_that_matches_is_the_calls(agent):
    sizes = [verdict(agent.post("/orders", json={"size": size})) for size in ("small", "large")]
    assert sizes == ["allowed", "blocked"]


def test_an_expression_that_fails_blocks_and_names_itself(api, agent):
    assert "`args.absent > 1` failed: there is no field `absent`" in message(agent.post("/broken"))
    assert "neither true nor false" in message(agent.post("/vague", json={"n": 0}))
    assert api.requests == []


def test_a_refusal_has_the_generic_shape(agent):
    response = agent.post("/v1/pay", json={"amount": 500})
    text = message(response)
    error = {"type": "checkvalve_error", "code": "blocked", "message": text}
    assert response.json() == {"ok": False, "message": text, "error": error}
    assert "not sent" in text and response.headers["Checkvalve-Call"] in text


def test_a_run_knows_its_counts(agent):
    replies = [agent.post("/counted", json={"n": n}) for n in range(4)]
    assert list(map(verdict, replies)) == ["allowed", "allowed", "blocked", "blocked"]
    assert "3 calls." in message(replies[3])


@pytest.mark.parametrize("name", ["a b", "a<b", "x" * 200])
def test_a_callers_name_must_be_plain(api, proxy, name):
    assert (verdict(proxy.agent(name=name).get("/x")), api.requests) == ("invalid", [])


def test_the_log_has_each_decision_with_its_facts_and_no_secret(api, agent, proxy):
    body = {"amount": 5, "pin": "pin-12345", "password": "hunter2-x"}
    agent.post("/v1/pay?api_key=key-in-url", json=body)
    agent.post("/v1/pay?api_key=key-in-url", json=body)
    agent.post("/v1/pay", json={"amount": 500})
    short_pin = agent.post("/v1/pay", json={"amount": 1, "pin": "pin-12"})
    agent.get("/things")
    log = until(lambda: len(found := events(proxy, agent.run)) == 6 and found)
    assert [(event["kind"], event.get("verdict")) for event in log] == [
        *[("sending", "allowed"), ("applied", None), ("replayed", "replayed")],
        *[("refused", "blocked"), ("refused", "invalid"), ("read", "allowed")],
    ]
    assert (log[0]["policy"], log[0]["agent"]) == (proxy.about["policy"], "agent")
    assert (log[0]["facts"]["vars"], log[3]["facts"]["args"]) == ({"cents": 500}, {"amount": 500})
    assert "too short" in message(short_pin)
    files = [*proxy.home.glob("store.sqlite*"), *proxy.folder.parent.glob("redis*/**/*.aof")]
    stored = b"".join(file.read_bytes() for file in files).decode("latin-1")
    assert agent.run in stored
    for secret in ("pin-12", "hunter2-x", "key-in-url", agent.key, '"effect"'):
        assert secret not in json.dumps(log) + proxy.log + stored
