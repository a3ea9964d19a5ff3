"""Each step does what it says, and each check can fail."""

import json
import socket
from xml.etree import ElementTree

import pytest

SHOP = """
version: 1
api: shop
upstream: ${env.SHOP_URL}/v1
credentials: {headers: {Authorization: "Bearer ${env.SHOP_KEY}"}, inject: true}
holds: {expires: 2h}
resources:
  order: {read: "GET /orders/{id}", watch: [paid]}
  booking: {read: mcp get_booking, args: {id: "{id}"}}
  issue: {read: graphql issue, args: {id: "{id}"}, watch: [locked]}
actions:
  pay:
    match: POST /orders/{id}/pay
    state: {order: order(path.id)}
    rules:
      - {block: state.order.paid, reason: It is paid.}
      - {hold: args.amount > 100, reason: That is much.}
    verify:
      - {expect: "response.body.?ok.orValue(true)", reason: "${path.id} is wrong.", then: rollback}
    undo: {send: "POST /orders/${path.id}/refund"}
  note: {match: POST /notes, remember: {user: call.agent}}
  trial: {match: POST /trials, shadow: true, rules: [{block: true, reason: Not yet.}]}
  wipe:
    match: POST /wipe
    rules:
      - {require: "run.labels.?team.orValue('') == 'ops'", reason: Only for ops.}
      - {block: has(run.memory.user), reason: The run is bound.}
  cancel:
    match: mcp cancel_booking
    state: {booking: booking(args.id)}
    rules: [{block: state.booking.flown, reason: It has flown.}]
  close:
    match: graphql closeIssue
    state: {issue: issue(args.id)}
    rules: [{block: state.issue.locked, reason: It is locked.}]
  payout: {match: POST /payouts, rules: [{hold: true, reason: Two., approvals: 2}]}
limits:
  notes: {actions: [note], max: 3, per: call.agent, window: 1h}
workflows:
  review:
    key: args.id
    initial: open
    transitions: [{action: close, from: open, to: closed}]
"""
HEAD = """\
upstream:
  GET /orders/{id}: {paid: false}
  GET /orders/paid: {paid: true}
  mcp get_booking: {flown: false}
  mcp get_booking?id=2: {flown: true}
  graphql issue: {locked: false}
  graphql issue?id=I2: {locked: true}
tests:
  one:
"""
PAY = "call: POST /orders/1/pay, json: {amount: 5}"
HELD = "{call: POST /orders/1/pay, json: {amount: 500}, expect: held}"
NOTE = "call: POST /notes"


@pytest.fixture
def shop(write, monkeypatch):
    def no_network(*_):
        raise AssertionError("a test reached for the network")

    monkeypatch.setattr(socket.socket, "connect", no_network)
    monkeypatch.setattr(socket, "getaddrinfo", no_network)
    write("shop.yaml", SHOP)
    return lambda *steps: write("shop.test.yaml", HEAD + "".join(f"    - {s}\n" for s in steps))


@pytest.fixture
def failures(shop, command):
    def failures(*steps):
        shop(*steps)
        result = command("test", ".", "--json")
        report = json.loads(result.output)
        assert report["mistakes"] == []
        assert result.exit_code == (0 if report["ok"] else 1)
        return report["tests"][0]["failures"]

    return failures


def each(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=list(cases))


@each(
    {
        "the most exact reply counts": [
            f"{{{PAY}}}",
            "{call: POST /orders/paid/pay, expect: blocked, fired: pay#1}",
        ],
        "mcp": [
            "{call: mcp cancel_booking, args: {id: 1}, reply: {done: 1}, receives: {done: 1}}",
            "again: replayed",
            "{call: mcp cancel_booking, args: {id: 2}, expect: blocked, reason: flown}",
            "{call: mcp cancel_booking, args: {id: 3}, reply: {$error: No.}, expect: unknown}",
            "sent: {mcp cancel_booking: 2, 'mcp cancel_booking?id=2': 0}",
        ],
        "graphql": [
            "{call: graphql issue, args: {id: I1}, receives: {data: {issue: {locked: false}}}}",
            "{call: graphql closeIssue, args: {id: I1}, outcome: applied}",
            "{call: graphql closeIssue, args: {id: I2}, expect: blocked}",
            "{workflow: review, key: I1, state: closed}",
        ],
        "a lost reply waits for a person": [
            f"{{{NOTE}, reply: lost, expect: unknown, status: 502}}",
            "again: unknown",
            "queue: 1",
            "{resolve: last, as: failed}",
            "again: allowed",
            "sent: {POST /notes: 2}",
        ],
        "sent, whatever the reply": [f"{{{NOTE}, reply: 500, expect: sent}}"],
        "silence is a timeout": [f"{{{NOTE}, reply: silent, expect: unknown, status: 504}}"],
        "no connection sends nothing": [
            f"{{{NOTE}, reply: down, expect: unavailable}}",
            "sent: {POST /notes: 0}",
        ],
        "a reply that nobody heard is kept": [
            f"{{{NOTE}, hangs_up: true}}",
            "wait: 1h",
            "again: replayed",
            "wait: 2m",
            "again: allowed",
        ],
        "a hold expires": [HELD, "wait: 119m", "queue: 1", "wait: 1m", "queue: 0"],
        "ten years pass": [HELD, "wait: 3650d", "again: held"],
        "a named call is approved later": [
            "{call: POST /orders/1/pay, json: {amount: 500}, expect: held, name: a, reply: 402}",
            f"{{{NOTE}}}",
            "{approve: a, outcome: failed}",
        ],
        "beliefs belong to a run": [
            "{call: GET /orders/paid, run: a}",
            "edit: {GET /orders/paid: {paid: false}}",
            "{call: POST /orders/paid/pay, json: {amount: 1}, run: a, expect: stale}",
            "{again: allowed, run: b}",
        ],
        "limits belong to an agent, and slide": [
            f"{{{NOTE}, json: {{n: $n}}, times: 3}}",
            f"{{{NOTE}, expect: blocked, fired: notes}}",
            "{again: allowed, agent: other}",
            "wait: 61m",
            f"{{{NOTE}}}",
            "sent: {'POST /notes?n=3': 1}",
        ],
        "a call changes the upstream": [
            f"{{{PAY}, changes: {{GET /orders/1: {{paid: true}}}}}}",
            "{call: POST /orders/1/pay, json: {amount: 6}, expect: blocked}",
        ],
        "labels and memory": [
            "{call: POST /wipe, expect: blocked, reason: ops}",
            "label: {team: ops}",
            "remember: {user: ann}",
            "{again: blocked, reason: bound}",
        ],
        "a failed check rolls back": [
            "upstream: {POST /orders/1/refund: {}}",
            f"{{{PAY}, reply: {{ok: false}}, expect: unverified}}",
            "sent: {POST /orders/1/refund: 1}",
            f"{{{NOTE}, expect: frozen}}",
        ],
        "two approvals": [
            "{call: POST /payouts, expect: held}",
            "{approve: last, by: ann, expect: held}",
            "{approve: last, by: ann, expect: refused}",
            "sent: {POST /payouts: 0}",
            "{approve: last, by: bob}",
            "sent: {POST /payouts: 1}",
        ],
        "shadow": ["{call: POST /trials, shadow: blocked, reason: Not yet}"],
        "a host that no policy guards": [
            "{call: GET https://other.invalid/, expect: blocked, reason: No policy guards}"
        ],
    }
)
def test_steps_that_hold(failures, case):
    assert failures(*case) == []


@each(
    {
        "expect": (["{call: POST /orders/paid/pay}"], "allowed", "blocked: It is paid."),
        "again": ([f"{{{NOTE}}}", "again: allowed"], "allowed", "replayed"),
        "reason": ([HELD.replace("held", "held, reason: little")], "little", "That is much."),
        "fired": ([HELD.replace("held", "held, fired: pay#1")], "pay#1", "shop.pay#2"),
        "sent again": ([f"{{{NOTE}, reply: 500, expect: sent}}", "again: sent"], "sent", "unknown"),
        "action": ([f"{{{NOTE}, action: pay}}"], "action pay", "note"),
        "outcome": ([f"{{{NOTE}, reply: 400, outcome: applied}}"], "applied", "failed"),
        "status": ([f"{{{NOTE}, status: 201}}"], "201", "200"),
        "receives": ([f"{{{NOTE}, reply: {{a: 1}}, receives: {{a: true}}}}"], "true", '"a": 1'),
        "shadow": ([f"{{{NOTE}, shadow: blocked}}"], "blocked in shadow", "allowed"),
        "shadow unsaid": (["call: POST /trials"], "allowed", "blocked in shadow: Not yet."),
        "times": ([f"{{{NOTE}, json: [$n], times: 5}}"], "call 4 of 5", "The limit shop.notes"),
        "sent": ([f"{{{NOTE}}}", "sent: {POST /notes: 0}"], "0 of POST /notes", "1"),
        "queue": ([HELD, "queue: 0"], "0 in the queue", "That is much."),
        "workflow": (["{workflow: review, key: I1, state: closed}"], "closed", "open"),
        "approve": ([HELD, "deny: last", "approve: last"], "allowed", "is denied"),
        "deny": ([f"{{{NOTE}}}", "deny: last"], "to deny", "is applied, not held"),
        "rollback": ([f"{{{NOTE}}}", "rollback: [undone]"], "undone", "irreversible"),
        "an undo with no reply": ([f"{{{PAY}}}", "rollback: [undone]"], "undone", "/1/refund"),
        "a broken expression": (
            ["{call: POST /orders/1/pay, expect: blocked}"],
            "blocked by a rule",
            "there is no field `amount`",
        ),
    }
)
def test_checks_that_fail(failures, case):
    steps, wanted, got = case
    (failure,) = failures(*steps)
    assert wanted in failure["wanted"]
    assert got in failure["got"]
    assert failure["line"] == HEAD.count("\n") + len(steps)


def test_a_verdict_that_rests_on_a_missing_reply_fails(shop, write, command):
    write("shop.test.yaml", f"tests: {{one: [{{{PAY}, expect: unavailable}}]}}")
    result = command("test", "shop.yaml")
    assert result.exit_code == 1
    assert "asked for GET /orders/1; `upstream` has no reply" in result.output


def test_the_real_environment_is_not_read(shop, write, command, monkeypatch):
    monkeypatch.setenv("SHOP_URL", "not a URL")
    write("shop.test.yaml", "tests: {one: [{call: GET https://shop-url.invalid/v1/a}]}")
    write("b.test.yml", "{env: {SHOP_URL: 'http://b'}, tests: {one: [call: GET http://b/v1/a]}}")
    assert "\n2 passed" in command("test", ".").output


def test_rules_that_no_test_fired(shop, command):
    shop(
        HELD,
        f"{{{PAY}, run: c, reply: {{ok: false}}, expect: unverified}}",
        "{call: POST /trials, shadow: blocked}",
        "upstream: {mcp get_booking: {}}",
        "{call: mcp cancel_booking, args: {id: 1}, expect: blocked, reason: no field `flown`}",
    )
    report = json.loads(command("test", ".", "--json").output)
    assert report["ok"]
    assert [(rule["name"], rule["place"]) for rule in report["unfired"]] == [
        ("shop.pay#1", "shop.yaml:15"),
        ("shop.wipe#1", "shop.yaml:25"),
        ("shop.wipe#2", "shop.yaml:26"),
        ("shop.cancel#1", "shop.yaml:30"),
        ("shop.close#1", "shop.yaml:34"),
        ("shop.payout#1", "shop.yaml:35"),
        ("limit shop.notes", "shop.yaml"),
    ]
    assert command("test", ".", "--all-rules").exit_code == 1


def test_junit_and_the_terminal_keep_text_as_text(shop, write, command):
    write(
        "shop.test.yaml",
        r"""
        tests:
          "a <b> \e[2J": [{call: POST /notes, expect: held}]
          fine: [{call: POST /notes}]
        """,
    )
    write("broken.test.yaml", "tests: []")
    result = command("test", ".", "--junit", "out/junit.xml")
    assert result.exit_code == 1
    assert "\x1b" not in result.output
    assert result.output.splitlines()[-1].startswith("1 passed, 1 failed, 1 file(s) not run")
    root = ElementTree.parse("out/junit.xml").getroot()
    assert [root.get(name) for name in ("tests", "failures", "errors")] == ["3", "1", "1"]
    broken, failed, fine = root.iter("testcase")
    assert "must be a mapping" in broken.find("error").get("message")
    assert (failed.get("name"), failed.get("line")) == (r"a <b> \x1b[2J", "2")
    assert failed.find("failure").get("message") == "wanted held, got allowed"
    assert list(fine) == []


@each(
    {
        "key": ("{call: GET /a, expct: held}", "unknown key 'expct'", "'expect'"),
        "verdict": ("{call: GET /a, expect: block}", 'cannot be "block"', "'blocked'"),
        "step": ("aprove: last", "unknown step 'aprove'", "'approve'"),
        "text": ("GET /a", "a step is a mapping", "call"),
        "two in one": ("{call: GET /a, wait: 1s}", "both 'call' and 'wait'", "Start each step"),
        "duration": ("wait: 5 minutes", "cannot be", "10m"),
        "missing": ("resolve: last", "needs 'as'", "as: applied"),
        "reply": ("{call: GET /a, reply: hello}", 'cannot be "hello"', "$text"),
        "reply key": ("{call: GET /a, reply: {$stauts: 404}}", "unknown key", "'$status'"),
        "method": ("call: FETCH /a", "not an HTTP method", ""),
        "api": ("call: shp GET /a", "'shp' is no API", ""),
        "bodies": ("{call: POST /a, json: 1, text: b}", "only one of json and text", ""),
        "mcp body": ("{call: mcp a, json: {}}", "go in args", ""),
        "s3": ("call: aws s3:DeleteBucket", "by method and URL", ""),
        "agent": ("{call: GET /a, agent: a b}", "agent's name", ""),
        "pattern": ("sent: {'GET /{a': 1}", "{name}", ""),
        "too early": ("again: held", "no call comes before", ""),
        "limit": ("used: {note: 1}", "no limit 'note'", "shop.notes"),
        "state": ("{place: review, key: 1, state: close}", "no state 'close'", "'closed'"),
        "for ever": ("wait: 999999999d", "at most 100 years", ""),
        "memory": ("remember: {usr: ann}", "no action remembers 'usr'", "'user'"),
        "twice": ("{call: GET /a, call: GET /b}", "given twice", ""),
    }
)
def test_mistakes(shop, command, case):
    step, cause, hint = case
    shop(step)
    result = command("test", ".", "--json")
    (mistake,) = json.loads(result.output)["mistakes"]
    assert (result.exit_code, mistake["line"]) == (1, HEAD.count("\n") + 1)
    assert cause in mistake["cause"]
    assert hint in mistake["hint"]


def test_nothing_to_run_is_no_success(shop, refused):
    assert "has no tests" in refused("test", ".")
    shop(f"{{{NOTE}}}")
    assert "no test has 'two'" in refused("test", ".", "-k", "two")
    assert "no such file" in refused("test", "nowhere")


def test_another_policy_can_stand_in(shop, write, command):
    shop(HELD)
    write("next/shop.yaml", SHOP.replace("> 100", "> 1000"))
    assert command("test", "shop.test.yaml").exit_code == 0
    assert command("test", "shop.test.yaml", "--policies", "next").exit_code == 1
