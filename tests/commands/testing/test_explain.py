import json
import shlex
import subprocess
from pathlib import Path

import pytest

from checkvalve.authoring.explain import given

EXAMPLE = Path(__file__).parents[3] / "policies/examples/access-request"
POLICY = """
version: 1
api: shop
upstream: {url}
redact: [iban]
resources:
  charge: {{read: "GET /charges/{{id}}", must_read: 1h}}
actions:
  bulk:
    match: POST /refunds
    when: has(args.charges)
    state: {{all: "args.charges.map(c, charge(c))"}}
    rules: [{{block: "state.all.exists(c, c.disputed)", reason: One is disputed.}}]
  refund:
    match: POST /refunds
    schema: {{properties: {{amount: {{type: integer, minimum: 1}}}}}}
    state: {{charge: charge(args.charge)}}
    vars: {{left: state.charge.amount}}
    rules:
      - {{block: args.amount > vars.left, reason: "Only ${{vars.left}}."}}
      - {{hold: args.amount > 100, reason: That is much.}}
  copy:
    match: POST /copy
    vars: {{a: args.iban, b: "headers.authorization.substring(7)", c: "headers['x-shop-key']"}}
    rules: [{{hold: "vars.a + vars.b != vars.c", reason: "${{vars.a}} ${{vars.b}} ${{vars.c}}"}}]
  trial: {{match: POST /trials, shadow: true, rules: [{{block: true, reason: Not yet.}}]}}
  cancel: {{match: mcp cancel, rules: [{{hold: args.id == 7, reason: Seven.}}]}}
limits:
  daily: {{actions: [refund], sum: args.amount, max: 1000, window: 24h}}
"""
CHARGE = """--state 'charge={"amount": 500}'"""


@pytest.fixture
def words(api, write):
    write("shop.yaml", POLICY.format(url=api.url))
    return lambda line: ["explain", "--policies", "shop.yaml", *shlex.split(line)]


@pytest.fixture
def explain(words, command):
    def explain(line):
        result = command(*words(line), "--json")
        report = json.loads(result.output)
        assert result.exit_code == (0 if report["verdict"] == "allowed" else 1)
        return report

    return explain


def results(report, step):
    return [one["result"] for one in report["steps"] if one["step"] == step]


def test_each_step_shows_what_it_saw(explain, api):
    report = explain(f"/refunds -d charge=ch_1 -d amount=600 {CHARGE}")
    assert (report["verdict"], report["reason"]) == ("blocked", "Only 500.")
    assert [(step["step"], step["result"], step["values"]) for step in report["steps"]] == [
        ("route", "shop", {}),
        ("match", "false", {"args.charges": "(absent)"}),
        ("match", "the action refund, a write", {"args": {"charge": "ch_1", "amount": 600}}),
        ("schema", "fit", {}),
        ("state", "given", {"state.charge": {"amount": 500}}),
        ("vars", "", {"vars.left": 500}),
        ("rule", "blocks the call: Only 500.", {"args.amount": 600, "vars.left": 500}),
        ("rule", "not reached", {}),
    ]
    assert report["steps"][-2]["place"] == "shop.yaml:19"
    assert api.requests == []


@pytest.mark.parametrize(
    ("line", "verdict", "step", "result"),
    [
        (f"/refunds -d charge=c -d amount=5 {CHARGE}", "allowed", "limit", "passes"),
        (f"/refunds -d 'charge=c&amount=5' {CHARGE} --used daily=996", "blocked", "limit", "exc"),
        ("/refunds -d charge=c -d amount=0", "invalid", "schema", "do not fit"),
        ("/refunds -d charge=c -d amount=5 --state charge={}", "blocked", "vars", "no field"),
        ("/refunds -d charge=c -d amount=5", None, "state", "not known"),
        ("DELETE /charges/c", "held", "match", "an unmatched write is to hold"),
        ("https://elsewhere.invalid/", "allowed", "route", "no API"),
        ("http://localhost:1/shop/charges/c", "allowed", "match", "needs no action"),
        ("""mcp cancel -d '{"id": 7}'""", "held", "rule", "Seven."),
        (
            """/refunds --json '{"charges": ["a", "b"]}' --state 'charge(b)={"disputed": true}'"""
            """ --state 'all=[{"disputed": false}, {"disputed": false}]'""",
            "blocked",
            "rule",
            "One is disputed.",
        ),
    ],
)
def test_verdicts(explain, api, line, verdict, step, result):
    report = explain(line)
    assert report["verdict"] == verdict
    assert result in results(report, step)[-1]
    assert api.requests == []


def test_a_host_that_no_policy_names_passes_unguarded(explain):
    assert "passes unguarded" in explain("https://elsewhere.invalid/")["reason"]
    assert explain("http://localhost:1/no-such-api/x")["verdict"] == "blocked"


def test_fetch_reads_with_the_calls_credential_and_writes_nothing(explain, api):
    api.records["/charges/ch_1"] = {"amount": 50, "refunded": 0}
    report = explain("/refunds -d charge=ch_1 -d amount=5 -H 'Authorization: Bearer k' --fetch")
    assert (report["verdict"], results(report, "state")) == ("allowed", ["fetched"])
    seen = [(r.method, r.path, r.header("Authorization")) for r in api.requests]
    assert seen == [("GET", "/charges/ch_1", "Bearer k")]


def test_it_counts_the_requests_of_a_call_that_may_be_sent(explain):
    sent = explain(f"/refunds -d charge=c -d amount=5 {CHARGE}")["requests"]
    assert [(each["count"], each["purpose"], bool(each["only_if"])) for each in sent] == [
        (1, "for state", False),
        (1, "for the call", False),
        (1, "to read state again", True),
    ]
    assert explain(f"/refunds -d charge=c -d amount=600 {CHARGE}")["requests"] == []


def test_shadow_mode_is_named(explain):
    report = explain("-X POST /trials")
    assert (report["verdict"], report["shadow"]) == ("blocked", True)


def test_a_workflow_step(command):
    line = f"""explain --policies {EXAMPLE} /tickets/T1/approve --json '{{"days": 1}}' --json
        --agent coordinator --state 'ticket={{"days": 1}}' --remember risk=low"""
    closed = json.loads(command(*shlex.split(line)).output)
    assert results(closed, "workflow") == ["approve is not allowed now."]
    opened = json.loads(command(*shlex.split(line), "--workflow", "access=classified").output)
    assert (opened["verdict"], results(opened, "workflow")) == ("allowed", ["open"])


@pytest.mark.parametrize("output", ["", "--json"])
def test_no_secret_or_escape_code_is_printed(words, command, output):
    line = "'/copy?token=SECRET1' -d iban=SECRET2 -d note=%1b[2J -H 'Authorization: Bearer SECRET3'"
    printed = command(*words(f"{line} -H 'X-Shop-Key: SECRET4' {output}")).output
    assert "*** *** ***" in printed
    assert "SECRET" not in printed
    assert "\x1b" not in printed


@pytest.mark.parametrize(
    "options",
    [
        "-sS -d a=1 -d 'b=x y'",
        "-XPUT -H 'content-type: application/json' --data-raw '{\"a\": \"@b\"}'",
        "--json '{\"a\": 1}' -u ann:pw",
        "--json @body.txt",
        "-d @body.txt",
        "--data-binary @body.txt --request PATCH",
        "--data-urlencode 'a=é &' --data-urlencode b@body.txt",
        "-G -d a=1 -b c=2",
        "-d -h -H 'Content-Type:'",
    ],
)
def test_a_pasted_command_is_the_request_that_curl_sends(
    api, words, write, command, monkeypatch, options
):
    write("body.txt", '{"a":\n1}\n')
    pasted = f"curl '{api.url}/x?q=1' \\\n {options}"
    args = shlex.split(pasted.replace("\\\n", ""))
    subprocess.run(["curl", "-q", "--noproxy", "*", *args[1:]], check=True, capture_output=True)
    (sent,) = api.requests
    judged, judge = [], given.judge
    monkeypatch.setattr(given, "judge", lambda *asked: judged.append(asked[1]) or judge(*asked))
    command(*words(""), pasted)
    command(*words(""), *args)
    assert len(judged) == 2
    for request in judged:
        assert (request.method, request.target) == (sent.method, sent.target)
        assert request.body.lower() == sent.body.lower()  # escapes may differ in case
        for name in ("Content-Type", "Authorization", "Cookie"):
            assert request.headers.get(name) == sent.header(name)


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(("program", "q"), [("curl", '^"'), ("curl.exe", '^"'), ("curl", '"')])
def test_a_command_that_was_copied_for_windows(api, words, command, monkeypatch, program, q, end):
    lines = [
        f"{program} {q}{api.url}/x?a=1^&b=^%^20{q} ^",
        f"  -H {q}content-type: application/json{q} ^",
        f"  --data-raw {q}^{{^",
        "",
        r"""^\^"a^\^":^\^"2^^3 'x'^\^\n^\^"^}""" + q,
    ]
    judged, judge = [], given.judge
    monkeypatch.setattr(given, "judge", lambda *asked: judged.append(asked[1]) or judge(*asked))
    command(*words(""), end.join(lines))
    (request,) = judged
    assert (request.target, request.body) == ("/x?a=1&b=%20", b"""{\n"a":"2^3 'x'\\n"}""")
    assert request.headers["Content-Type"] == "application/json"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "give a call"),
        ("/a /b", "one URL"),
        ("/a -H nonsense", "Name: value"),
        ("/a -d @nowhere", "cannot read nowhere"),
        ("/a -d a -F b=c", "only one way"),
        ("/a --state chrge={}", "Did you mean 'charge'"),
        ("/a --state charge={", "is not JSON"),
        ("/a --used daily=much", "takes a number"),
        ("/a --workflow w=s", "no workflow 'w'"),
        ("mcp cancel -d id=7", "JSON object"),
        ('curl ^"http://127.0.0.1/a^" -H ^"a: b^"', "cmd on Windows"),
        ('curl "http://127.0.0.1/a" ^', "cmd on Windows"),
        ("'Invoke-WebRequest -Uri http://127.0.0.1/a'", "PowerShell"),
        ('''"curl /a -d 'b"''', "no closing quotation"),
        ("""/refunds --json '{"charges": ["a"]}' --state all={}""", "a list of 1"),
    ],
)
def test_wrong_usage(words, refused, line, cause):
    assert cause in refused(*words(line))
