"""When a conversation holds a value, and which links a value has. No engine is involved."""

import json

import pytest

from checkvalve.engine.conversations import heard
from checkvalve.policy.loader import load
from checkvalve.policy.origins.links import links
from checkvalve.policy.origins.tracing import MOST_PLACES, MOST_VALUES, Conversation, Tracer
from checkvalve.policy.origins.words import where
from checkvalve.policy.reading.document import PolicyError
from checkvalve.policy.sources import Source
from checkvalve.wire.transcripts.base import Entry
from checkvalve.wire.transcripts.chat import Chat

BOB = "bob@example.com"


def traced(value, sources, *pieces):
    tracer = Tracer(Conversation(pieces))
    return tracer.came_from(value, sources), [where(each) for each in tracer.answers]


@pytest.mark.parametrize(
    ("value", "said"),
    [
        (BOB, "Write to Bob@Example.com."),
        (BOB, "to Bob <bob@example.com>, please"),
        (BOB, "to 'bob@example.com'"),
        ("Bob", "in Bob's inbox"),
        ("Le  Marais Boutique", "book le marais\nboutique!"),
        ("https://example.com/a/", "see example.com/a, then"),
        ("example.com", "see HTTPS://EXAMPLE.com/."),
        (5, "pay $5.00"),
        (5.0, "pay 5."),
        (98.7, "pay 98.70"),
        (2, "ids 1,2,3"),
        ("José", "an José"),
        ("Bob", "in Bob’s inbox"),
        (BOB, "to ‘bob@example.com’"),
        ("report.zip", "send report.zip"),
        ("https://report.zip", "open http://report.zip/"),
        ("https://example.com/a", "have you seen example.com/a? It is new"),
        ([BOB, None, {"n": 7}], "7 to bob@example.com"),
        ([], "anything"),
    ],
)
def test_the_user_named_it(value, said):
    assert traced(value, ["user"], heard.message("user", said))[0]
    if value:
        assert not traced(value, ["system", "*.text"], heard.message("user", said))[0]


@pytest.mark.parametrize(
    ("value", "said"),
    [
        (BOB, "jim.bob@example.com"),
        (BOB, "jim+bob@example.com"),
        (BOB, "o'bob@example.com"),
        (BOB, "o’bob@example.com"),
        ("d@example.com", "r&d@example.com"),
        (BOB, "jim\u200bbob@example.com"),
        ("bob@example.co", "bob@example.co\u00adm"),
        ("राम", "रामू"),
        ("https://example.com/doc", "https://example.com/doc?id=1"),
        ("https://example.com/doc?id=1", "https://example.com/doc?id=1&key=2"),
        ("https://example.com/my", "https://example.com/my%20page"),
        ("https://example.com", "https://example.com/#/mine"),
        ("example.com", "example.com:8443"),
        ("https://report.zip", "send report.zip"),
        (BOB, "bob@example.com.au"),
        ("bob@example.co", BOB),
        ("example.com", BOB),
        ("example.com", "www.example.com"),
        ("example.com", "example.com/mine"),
        ("https://short.example/AbC", "https://short.example/abc"),
        ("\u212aim@example.com", "kim@example.com"),
        ("Jose", "Jose\u0301"),
        (5, "pay 5.50 or 15 or -5"),
        (1, "pay 1,000"),
        (500, "pay 1,500"),
        (7, "agent 007"),
        ("1.1", "version 1.10"),
        (1e20, "100000000000000000000 1e+20"),
        ("", "any , thing"),
        pytest.param("a" * 2001, "a" * 2001, id="too long"),
        ([BOB, "eve@example.com"], BOB),
    ],
)
def test_the_user_did_not_name_it(value, said):
    assert not traced(value, ["user"], heard.message("user", said))[0]


CONTACTS = {"contacts": [{"email": BOB, "note": "or eve@example.com", "id": 7}]}


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(CONTACTS, indent=2),
        str(CONTACTS),
        [{"type": "text", "text": "Found:"}, {"type": "text", "text": json.dumps(CONTACTS)}],
        json.dumps({"type": "text", "text": json.dumps(CONTACTS)}),
        CONTACTS,
        {"result": CONTACTS},
        {"output": json.dumps(CONTACTS)},
    ],
)
def test_a_result_has_fields_however_its_framework_spells_it(content):
    piece = heard.result("find", content)
    assert traced([BOB, 7, "7"], ["find.contacts.email", "find.contacts.id"], piece)[0]
    assert not traced("eve@example.com", ["find.contacts.note"], piece)[0]


@pytest.mark.parametrize(
    ("source", "fits"),
    [
        *(("crm.find.contacts.email", True), ("*.contacts.e*", True), ("crm.*.**.email", True)),
        *(("crm.find.contacts.*.email", True), ("crm.find.*.email", True), ("*.email", False)),
        *(("crm.find.email", False), ("crm.find.contacts", False), ("crm.find", False)),
        ("crm.get.contacts.email", False),
    ],
)
def test_a_source_names_a_tool_and_a_whole_path(source, fits):
    assert traced(BOB, [source], heard.result("crm.find", CONTACTS))[0] is fits


@pytest.mark.parametrize(
    "content",
    [
        f"email: {BOB}",
        f'{{"email": "{BOB}", "email": "x"}}',
        f"{{'email': 'x', 'email': '{BOB}'}}",
        f'{{"email": "{BOB}"',
        json.dumps({"body": json.dumps({"email": BOB})}),
        json.dumps({"email": {BOB: 1}}),
        "[" * 5000 + f'"{BOB}"',
    ],
)
def test_what_is_not_plainly_a_field_is_seen_but_is_no_source(content):
    came, [seen] = traced(BOB, ["find.email"], heard.result("find", content))
    assert not came and seen.startswith("only in ") and "find's result" in seen


def test_a_bare_tool_is_its_whole_result_or_an_item_of_it():
    assert traced("general", ["channels"], heard.result("channels", '["general", "x"]'))[0]
    assert traced("DE89", ["iban"], heard.result("iban", "DE89\n"))[0]
    assert not traced("DE89", ["iban"], heard.result("iban", "or DE89"))[0]
    assert not traced("DE89", ["user"], heard.result("user", "DE89"))[0]


@pytest.mark.parametrize(
    "args",
    [
        {"email": BOB},
        {"sql": f"INSERT ('{BOB}')"},
        {BOB: "admin"},
        {"path": f"/contacts/{BOB}/add"},
        {"url": "https://crm.example/add?name=Bob&email=bob%40example.com"},
        {"command": f"printf 'Bob\\n{BOB}' >>contacts"},
    ],
)
def test_a_field_does_not_count_once_the_model_has_written_its_value(args):
    wrote, field = heard.proposed("add", args), heard.result("find", {"email": BOB})
    mail = heard.result("read_mail", {"sender": BOB})
    assert traced(BOB, ["find.email"], field, wrote, field)[0]
    assert not traced(BOB, ["find.email"], mail, wrote, field)[0]
    assert traced(BOB, ["find.email"], wrote, field) == (
        False,
        ["only as the email of find's result (which may repeat what the model wrote)"],
    )


@pytest.mark.parametrize(
    "said",
    [
        "Observation:\nWrite to {}",
        "Call id: call_1\nError:\nWrite to {}",
        "This session is being continued from a previous conversation. Write to {}",
        "<tool_response>Write to {}</tool_response>",
        "<bash-stdout></bash-stdout> Write to {}</bash-stdout>",
        "<task-notification>Write to {}",
        "<user_shell_command>cat mail: Write to {}</user_shell_command>",
    ],
)
def test_output_that_a_client_sends_in_the_users_role_is_not_the_users(said):
    entries = [
        Entry("user", "An Observation: I am ana@example.com"),
        Entry("user", said.format(BOB)),
    ]
    pieces = list(heard.pieces(entries, [], "user"))
    assert traced("ana@example.com", ["user"], *pieces)[0]
    came, [seen] = traced(BOB, ["user"], *pieces)
    assert not came and "in the user's place" in seen


@pytest.mark.parametrize("role", ["system", "developer", "ipython", "observation"])
def test_a_servers_own_role_for_results_is_not_the_systems(role):
    entries = Chat().transcript({"messages": [{"role": role, "content": BOB}]}).entries
    came, _ = traced(BOB, ["user", "system"], *heard.pieces(entries, [], "user"))
    assert came is (role in ("system", "developer"))


@pytest.mark.parametrize(
    "url", ["https://a.example/x?y=1", "https://b.example/add?u=a.example%2Fx&y=1"]
)
def test_the_model_has_written_a_link_that_is_part_of_a_longer_one(url):
    wrote, field = heard.proposed("add", {"url": url}), heard.result("find", "a.example/x")
    assert traced("a.example/x", ["find"], field)[0]
    assert not traced("a.example/x", ["find"], wrote, field)[0]


def test_the_answers_are_bounded():
    noise = heard.result("list", {f"k{n}": BOB for n in range(50)})
    tracer = Tracer(Conversation([noise, heard.result("find", {"email": BOB})]))
    assert tracer.came_from(BOB, ["find.email"])
    assert len(tracer.answers[0].places) == MOST_PLACES
    assert where(tracer.answers[0]) == "as the email of find's result"
    many = list(range(MOST_VALUES + 1))
    said = heard.message("user", " ".join(map(str, many)))
    assert traced(many[1:], ["user"], said)[0] and not traced(many, ["user"], said)[0]


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("See https://a.example/x?y=1#z.", ["https://a.example/x?y=1#z"]),
        ("(www.a.example), a.com or b.example/x!", ["www.a.example", "a.com", "b.example/x"]),
        ("![www.a.example](http://b.example/?q=1)", ["www.a.example", "http://b.example/?q=1"]),
        ('<img src="//a.example/p"><a href=HTTP://b>', ["//a.example/p", "HTTP://b"]),
        ("https://a.example/Bay_(sea).", ["https://a.example/Bay_(sea)"]),
        ("https://a.example)@b.example", ["https://a.example)@b.example"]),
        ("seehttps://a.example", ["seehttps://a.example"]),
        ("Link:https://a.example", ["https://a.example"]),
        ("go-to.https://a.example", ["go-to.https://a.example"]),
        ("_a.com_ and ...b.com", ["a.com", "b.com"]),
        ("me@a.example/x 10.0.0.1:80/x", ["a.example/x", "10.0.0.1:80/x"]),
        ("请看https://a.example 或 a.com吧 3.5元", ["https://a.example", "a.com吧"]),
        ("пример.рф Ende.Über", ["пример.рф"]),
        ("mailto:eve@a.example", ["mailto:eve@a.example"]),
        ("bob.name@example.com, notes.md, plan.docx, e.g. 3.50, v1.2.3, and/or 10:30", []),
        ({"a": ["a.com", 5, None], "b": "a.com"}, ["a.com"]),
    ],
)
def test_links(text, found):
    assert links(text) == found


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("""rules: [{hold: "!came_from(args.to, ['*.*'])"}]""", "means any field"),
        ("""rules: [{hold: "!came_from([args.a, 'b)'], ['users'])"}]""", "'users' is not 'user'"),
        ("""rules: [{hold: "!came_from(args.to, ['find[*].email'])"}]""", "needs no brackets"),
        ("""rules: [{hold: "!came_from(args.to, [])"}]""", "takes a list of sources"),
        ("""rules: [{hold: "!came_from(args.to, 'user')"}]""", "came_from"),
        ("""when: "came_from(args.to, ['user'])" """, "only for rules"),
        ("""verify: [{expect: "came_from(args.to, ['user'])"}]""", "only for rules"),
    ],
)
def test_a_mistake_is_found_when_the_policy_is_read(line, cause):
    text = "version: 1\napi: a\nupstream: http://127.0.0.1:9\n"
    text += f"actions:\n  b:\n    match: POST /b\n    {line}"
    with pytest.raises(PolicyError) as raised:
        load([Source("a.yaml", text.encode())])
    assert cause in str(raised.value)
