"""Services on four real frameworks, each with 20 conversations open at once.

The conversations come in pairs, and each pair works on one ticket.
"""

import contextlib
import functools
import json
import re
import uuid
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from checkvalve.launch.recipes import find_recipes
from tests.conversations.serving import events, service
from tests.frameworks.chats import SERVICES, Chat, script, together, verdicts
from tests.support.model import Model
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.waiting import until

PAIRS = 10
POLICY = """
holds: {wait: 0s}
resources: {ticket: {read: "GET /tickets/{id}", watch: [status]}}
actions:
  update: {match: "PATCH /tickets/{id}", state: {ticket: ticket(path.id)}}
  credit:
    match: POST /credits
    rules: [{hold: args.amount > 100, reason: A large credit needs a person.}]
  note: {match: POST /notes, undo: {send: "DELETE /notes/${args.text}"}}
  remind: {match: POST /reminders, loops: {then: freeze}}
"""
# The services that meet each option by default. With --every-pair, all four do.
OPTIONS = {"--brief": SERVICES, "--conversations": ["langgraph"], "--run-from=request": ["ai-sdk"]}


def pytest_generate_tests(metafunc):
    if "running" in metafunc.fixturenames:
        every = metafunc.config.getoption("--every-pair")
        # A run that ends with its request has no beliefs to resume.
        resumes = "resumes" in metafunc.function.__name__
        cases = [
            (option, framework)
            for option, usual in OPTIONS.items()
            for framework in (SERVICES if every else usual)
            if not (resumes and option == "--run-from=request")
        ]
        metafunc.parametrize("running", cases, indirect=True, scope="module", ids="-".join)


@pytest.fixture(scope="module")
def site(shared_api, tmp_path_factory):
    """A framework is slow to load, so each service is started once and outlives the server."""
    with contextlib.ExitStack() as stack:
        models = {pack: stack.enter_context(Model(script)).url for pack, _ in SERVICES.values()}
        args = ["--brief", "--unknown-hosts=block"]
        for pack, url in models.items():
            args += [f"--pack={pack}", f"--upstream={pack}={url}{'/v1' * (pack == 'openai')}"]
        policies = {"helpdesk": (shared_api.url, POLICY)}
        proxy = stack.enter_context(Proxy(tmp_path_factory.mktemp("services"), policies, *args))

        @functools.cache
        def client_of(framework):
            (pack, command), port = SERVICES[framework], free_port()
            command = [*command, port, shared_api.url, models[pack]]
            url = stack.enter_context(service(proxy, framework, port, command))
            return stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=170))

        yield proxy, client_of


@pytest.fixture(scope="module")
def running(request, site):
    (proxy, client_of), (option, framework) = site, request.param
    if proxy.args[0] != option:
        proxy.args[0] = option
        proxy.admin.close()
        proxy.restart()
    client = client_of(framework)
    return SimpleNamespace(proxy=proxy, option=option, framework=framework, client=client)


@pytest.fixture
def open_chats(running, threads):
    opened = []

    def post(turn):
        return threads.submit(running.client.post, "/chat", json=turn)

    def open_them(count, **options):
        opened.extend(together(Chat(post, **options).start_turn() for _ in range(count)))
        assert [chat.ended.text for chat in opened if chat.ended] == []
        return opened[-count:]

    yield open_them
    together(chat.end_turn() for chat in opened if not chat.ended)


@pytest.fixture
def pairs(open_chats, api):
    chats = open_chats(2 * PAIRS)
    for first, second in zip(chats[:PAIRS], chats[PAIRS:], strict=True):
        first.ticket = second.ticket = f"T{uuid.uuid4().hex[:8]}"
    edit(api, chats, "open")
    return chats[:PAIRS], chats[PAIRS:]


def edit(api, chats, status):
    api.records |= {f"/tickets/{chat.ticket}": {"status": status} for chat in chats}


def read(chats):
    return set(verdicts(c.calls("get_ticket", ticket=c.ticket) for c in chats))


def close(chats):
    return set(verdicts(c.calls("set_status", ticket=c.ticket, status="closed") for c in chats))


def write(chats, kind="notes", text=""):
    calls = (c.calls("write", ticket=c.ticket, kind=kind, text=c.name + text) for c in chats)
    return set(verdicts(calls))


def sent(api, path, field):
    return sorted(json.loads(seen.body)[field] for seen in api.effects if seen.path == path)


def test_a_retry_after_anothers_note_is_paid_once(pairs, api):
    a, b = pairs
    for _ in range(2):
        assert set(verdicts(c.calls("credit", ticket=c.ticket, amount=5) for c in a)) == {"ok"}
        assert len(api.effects) > PAIRS or write(b) == {"ok"}
    assert sent(api, "/credits", "ticket") == sorted(chat.ticket for chat in a)
    assert len(sent(api, "/notes", "text")) == PAIRS
    assert "req_" not in str(api.requests)


def test_each_writes_on_what_it_has_read_itself(pairs, api):
    a, b = pairs
    readers, blind = b[:5], b[5:]
    assert read(a) == {"ok"}
    edit(api, a, "escalated")
    assert read(readers) == {"ok"}
    assert (close(a), api.effects) == ({"stale"}, [])
    assert close(readers + blind) == {"ok"}
    assert sorted(seen.path for seen in api.effects) == sorted(f"/tickets/{c.ticket}" for c in b)


def test_a_loop_is_stopped_and_the_others_go_on(pairs, api):
    (blocked, frozen, *a), b = pairs
    told = []
    for number in range(14):
        assert write([b[number % 2]], text=str(number)) == {"ok"}
        told += write([blocked])
        if not frozen.ended:
            write([frozen], "reminders")
    assert told == ["ok"] * 10 + ["blocked"] * 4
    assert "frozen" in frozen.ended.text  # its next question to the model was refused too
    assert write(a + b, "reminders") == {"ok"}
    assert sent(api, "/reminders", "text") == sorted(chat.name for chat in (frozen, *a, *b))


def test_a_rollback_undoes_one_conversation(running, pairs, api):
    (undone, *a), b = pairs
    assert write([undone, *a, *b]) == {"ok"}
    found = until(
        lambda: [
            event["run"]
            for event in events(running.proxy, running.framework)
            if event.get("action") == "note" and undone.name in str(event)
        ]
    )
    result = running.proxy.cli("rollback", found[0], "--yes")
    assert result.returncode == 0, result.stdout + result.stderr
    assert [s.path for s in api.effects if s.method == "DELETE"] == [f"/notes/{undone.name}"]
    assert write(b[:1], text="again") == {"ok"}


def test_a_conversation_that_resumes_has_the_beliefs_of_its_checkpoint(pairs, api):
    a, b = pairs
    assert read(a) == {"ok"}
    together(chat.end_turn() for chat in a)
    edit(api, a, "escalated")
    assert read(b) == {"ok"}
    together(chat.start_turn() for chat in a)
    assert (close(a), read(a)) == ({"stale"}, {"ok"})
    assert {chat.ended.status_code for chat in together(chat.crash() for chat in a)} == {500}
    together(chat.start_turn() for chat in a)
    assert (close(a), api.effects) == ({"stale"}, [])
    assert (read(a), close(a), len(api.effects)) == ({"ok"}, {"ok"}, PAIRS)


def test_a_hold_is_found_again_in_a_later_turn(running, open_chats, api):
    (chat,), ticket = open_chats(1), f"T{uuid.uuid4().hex[:8]}"
    assert verdicts([chat.calls("credit", ticket=ticket, amount=500)]) == ["held"]
    (held,) = re.findall(r"c_[0-9a-f]+", chat.asked.results[-1])[:1]
    assert (chat.name in str(running.proxy.item(held))) == (running.option != "--run-from=request")
    chat.end_turn().wait()
    assert running.proxy.decide("approve", held)["state"] == "applied"
    chat.start_turn().wait()
    assert ("was approved" in str(chat.asked.texts("note"))) == (running.option == "--brief")
    assert verdicts([chat.calls("credit", ticket=ticket, amount=500)]) == ["ok"]
    assert sent(api, "/credits", "ticket") == [ticket]


def test_the_recipe_tells_the_model_what_the_default_hides(running, open_chats, api):
    chats = open_chats(1) + open_chats(1, recipe=False)
    told, plain = together(c.calls("credit", ticket=c.name, amount=500) for c in chats)
    assert told.verdict == "held" and "A large credit needs a person." in told.asked.results[-1]
    if running.framework in ("langgraph", "pydantic-ai"):
        assert "HTTPStatusError" in plain.ended.text
    else:
        assert "person" not in plain.asked.results[-1]
        assert ("needs a person" in str(plain.asked.texts("note"))) == (running.option == "--brief")
    assert told.asked.texts("note") == []
    assert api.effects == []


def test_the_recipes_in_the_manual_are_those_of_the_services():
    manual = (Path(__file__).parents[2] / "docs/frameworks.md").read_text()
    recipes = re.findall(r"```(?:python|js)\n(.*?)```", manual, re.DOTALL)
    for recipe, (_, command) in zip(recipes, SERVICES.values(), strict=True):
        assert recipe in command[-1].read_text()


def test_doctor_points_to_each_recipe(monkeypatch):
    root = Path(__file__).parents[2]
    monkeypatch.chdir(root / "tests/node")
    found = find_recipes({"python": str(SERVICES["langgraph"][1][0]), "node": "node"})
    headings = re.findall(r"^## (.*)", (root / "docs/frameworks.md").read_text(), re.MULTILINE)
    anchors = [f"docs/frameworks.md#{heading.lower().replace(' ', '-')}" for heading in headings]
    assert [row["recipe"] for row in found] == anchors[:4]
