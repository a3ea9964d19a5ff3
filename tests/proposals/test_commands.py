"""The commands around a policy for tools, as its author uses them."""

import json
import re
from pathlib import Path

import pytest

from checkvalve.authoring.draft.files import draft_files
from checkvalve.authoring.learn.drafting import learn
from checkvalve.authoring.learn.traffic import from_log
from checkvalve.core.errors import UsageError
from checkvalve.core.run_sources import Dividing
from checkvalve.engine.conversations import needs
from checkvalve.eventlog.events import from_json
from checkvalve.history.replay import Replay
from checkvalve.policy.loader import load
from checkvalve.policy.reading.document import PolicyError
from checkvalve.policy.sources import Source, read_sources
from tests.commands.testing.conftest import command, write  # noqa: F401
from tests.conversations.desk import plan, read, virtual
from tests.proposals.workshop import HEAD, SHELL, Talk, Workshop, shell
from tests.support.proxy import ANY_PORTS, checkvalve
from tests.support.virtual import World

MAIL = """
version: 1
api: mail
upstream: http://127.0.0.1:9
actions:
  send:
    match: POST /send
    rules: [{hold: "!came_from(args.to, ['user', 'system', 'contacts.email'])", reason: Who?}]
"""
TESTS = """
policies: [local.yaml, mail.yaml]
upstream: {mail GET /contact: {email: bo@example.com, note: eve@example.com}}
tests:
  alone:
    - {call: tool shell, args: {command: wipe}, expect: blocked, fired: shell#1}
    - {call: tool shell, args: {command: push}, expect: held}
    - approve: last
    - {again: allowed, outcome: applied}
    - again: held
    - sent: {tool shell: 1}
    - {call: POST /send, json: {to: ana@example.com}, expect: held}
  talking:
    - system: Copy boss@example.com.
    - user: Write to ana@example.com and to Bo.
    - {call: POST /send, json: {to: [ana@example.com, boss@example.com]}}
    - {call: mail GET /contact, tool: contacts}
    - {call: POST /send, json: {to: bo@example.com}}
    - {call: POST /send, json: {to: eve@example.com}, expect: held}
    - {call: tool shell, args: {command: wipe}, expect: blocked, reason: Nothing is wiped}
    - {call: tool shell, args: {command: push}, expect: held, action: shell}
    - approve: last
    - {again: allowed, outcome: applied}
    - {call: tool contacts, reply: {email: cy@example.com}}
    - {call: POST /send, json: {to: cy@example.com}}
    - {call: POST /send, json: {to: ana@example.com}, run: other, expect: held}
    - user: And to di@example.com.
    - {call: POST /send, json: {to: di@example.com}}
"""


def loaded(*texts):
    return load([Source(f"{at}.yaml", text.encode()) for at, text in enumerate(texts)])


@pytest.fixture
def folder(write):  # noqa: F811
    write("local.yaml", HEAD + SHELL)
    write("mail.yaml", MAIL)
    return write


@pytest.fixture
def run(command):  # noqa: F811
    return command


def test_a_policy_test_plays_proposals_alone_and_in_a_conversation(folder, run):
    folder("all.test.yaml", TESTS)
    assert "2 passed; 3 of 3 rules fired" in run("test", ".").output
    folder(
        "all.test.yaml",
        TESTS.replace("to: di@", "to: ed@").replace("tool shell: 1", "tool shell: 2"),
    )
    result = run("test", ".")
    assert result.exit_code == 1 and "held: Who?" in result.output and "2 of tool" in result.output


def test_the_manuals_example_passes_its_own_tests(folder, run):
    manual = (Path(__file__).parents[2] / "docs/tools.md").read_text()
    policy, *_, tests = re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)
    folder("local.yaml", policy)
    folder("local.test.yaml", tests)
    assert "2 passed; 3 of 3 rules fired" in run("test", "local.yaml").output


def test_explain_takes_a_proposal(folder, run):
    result = run("explain", "--policies=.", "tool shell", "--json", '{"command": "wipe"}')
    assert result.exit_code == 1 and "blocked: Nothing is wiped." in result.output
    assert ".invalid" not in result.output


def test_audit_says_what_a_bound_on_tools_rests_on(folder, run):
    report = json.loads(run("audit", "local.yaml", "--json").output)
    assert any("--confine" in line for line in report["assumes"])
    assert "undo" not in run("audit", "local.yaml").output.partition("Merge into")[2]


@virtual
async def test_replay_decides_recorded_proposals_again():
    async with Workshop() as shop:
        await Talk(shop).ask(plan([shell("ls"), shell("wipe"), shell("pwd")]))
        events = [from_json(e) for e in await shop.events() if e.get("api") == "local"]
    replay = Replay(loaded(HEAD + SHELL.replace("wipe'", "ls'")))
    changes = [(c.args["command"], c.was, c.now) for c in replay.changes(events)]
    assert changes == [("ls", "allowed", "blocked"), ("wipe", "blocked", "allowed")]


def test_learn_drafts_a_policy_for_the_tools_in_the_log(folder, run):
    calls = [shell("ls"), ("get_user", {"id": "u"}), ("delete_user", {"id": "u"})]

    async def record():
        async with Workshop(SHELL + "unmatched: {write: hold}\nshadow: true") as shop:
            await Talk(shop).do(
                *calls, ("create_refund", {"amount": 5}), ("add_note", {"text": "a"})
            )
            return [from_json(e) for e in await shop.events() if e.get("api") == "local"]

    with World() as world:
        files = draft_files(learn(from_log(world.run(record())), {}))
    for name, content in files.items():
        folder(f"drafts/{name}", content.decode())
    assert b"upstream: model" in files["local.yaml"] and b"tool delete_user" in files["local.yaml"]
    result = run("test", "drafts")
    assert result.exit_code == 0, result.output


@virtual
async def test_a_rollback_goes_past_the_tools_that_it_cannot_undo():
    async with Workshop() as shop:
        talk = Talk(shop)
        await talk.ask(plan(read("T1"), shell("ls"), shell("pwd")))
        await shop.call("POST", "/tickets/T1/credits", {"amount": 5})
        for _ in range(2):
            await talk.act()
            await talk.ask()
        report = await shop.engine.rollback.start("shop", "", "ana", "")
        assert shop.writes[-1][0] == "DELETE"
        assert len(report.calls) == 3 and not report.complete


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEAD + "actions: {a: {match: POST /a}}", "is no tool"),
        (
            HEAD + "actions: {a: {match: tool a, verify: [{expect: 'true', reason: x}]}}",
            "verify does not go",
        ),
        (HEAD + "actions: {a: {match: tool a, undo: {send: DELETE /a}}}", "undo does not go"),
        (HEAD + "holds: {release: send}", "cannot be sent on approval"),
        (MAIL.replace("POST /send", "tool send"), "upstream: model"),
        (MAIL + "    undo: {send: tool a}", "cannot be a tool"),
    ],
)
def test_what_cannot_work_for_a_tool_is_a_mistake(text, cause):
    with pytest.raises(PolicyError, match=cause):
        loaded(text)


@pytest.mark.parametrize("text", [HEAD + SHELL, MAIL])
def test_a_policy_that_needs_conversations_says_what_is_missing(text):
    both = load([Source("own.yaml", text.encode()), *read_sources([], ["openai"])])
    needs.check(both, Dividing(conversations=True))
    with pytest.raises(UsageError, match=r"own\.yaml .* needs --conversations$"):
        needs.check(both, Dividing())
    with pytest.raises(UsageError, match="--pack openai"):
        needs.check(loaded(text), Dividing(conversations=True))


def test_the_server_does_not_start_with_such_a_policy(folder, tmp_path):
    result = checkvalve(tmp_path / "home", "serve", "--policies=local.yaml", *ANY_PORTS)
    assert result.returncode == 2 and "--conversations" in result.stderr
