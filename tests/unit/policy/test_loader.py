import pytest

from checkvalve.core.errors import CheckvalveError
from checkvalve.policy.loader import load
from checkvalve.policy.reading.document import PolicyError
from checkvalve.policy.sources import Source, packs, read_sources

HEAD = "version: 1\napi: shop\nupstream: http://127.0.0.1:9\n"
RESOURCE = "resources:\n  charge: {read: 'GET /c/{id}'}\n"


def action(*lines):
    """Its first line is line 9."""
    return (
        HEAD
        + RESOURCE
        + "actions:\n  a:\n    match: POST /a/{id}\n"
        + "".join(f"    {x}\n" for x in lines)
    )


def load_text(*texts, **environ):
    sources = [
        Source(f"{n}.yaml", t if isinstance(t, bytes) else t.encode()) for n, t in enumerate(texts)
    ]
    return load(sources, environ=environ)


def mistakes(*texts):
    with pytest.raises(PolicyError) as caught:
        load_text(*texts)
    return caught.value.mistakes


BOMB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{b}: &{b} [{', '.join(['*' + a] * 9)}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)
)

FLOW = "workflows:\n  w:\n    initial: new\n    transitions:\n"
FLOW += "      - {{action: {}, from: {}, to: done, {}}}\n"

MISTAKES = [
    ("", 1, "empty", "version"),
    ("- a", 1, "must be a mapping", "indentation"),
    ("version: 1\napi: shop\n", 1, "needs 'upstream'", "base URL"),
    (HEAD.replace("1\n", "2\n", 1), 1, "'version' cannot be 2", "1"),
    (HEAD + "api: other\n", 4, "given twice", "line 2"),
    (HEAD + "---\n" + HEAD, 5, "second document", "one API"),
    (HEAD + "holds:\n\twait: 1s\n", 5, "not valid YAML", "tabs"),
    (f"```yaml\n{HEAD}```\n", 1, "not valid YAML", "Markdown"),
    (HEAD + "\x1b\n", 4, "control character U+001B", "UTF-8"),
    (action("when: args.a\xa0> 1"), 9, "Syntax error", "no-break"),
    (action("when: args.a == “b”"), 9, "Syntax error", "curly"),
    (action("when: double(args.a) > 5"), 9, "overload", "5000.0"),
    (HEAD + "timeout: 10\n", 4, "must be a duration", "30s"),
    (HEAD + "timeout: 0s\n", 4, "cannot be zero", "30s"),
    (HEAD + "unmatched: {write: deny}\n", 4, "cannot be", "allow, hold, block"),
    (HEAD + "redact: !!set {a}\n", 4, "tag", "quotes"),
    (HEAD + "x: &x [*x]\n", 4, "without bound", "aliases"),
    (HEAD + BOMB, 9, "without bound", "aliases"),
    (HEAD.encode() + b"# caf\xe9\n", 4, "not readable text", "UTF-8"),
    (HEAD.replace("http://", ""), 3, "starts with http", "https://"),
    (HEAD.replace("127.0.0.1:9", "${env.NOPE}"), 3, "NOPE is not set", "Set it"),
    (HEAD + "resources:\n  r: {read: DELETE /a}\n", 5, "cannot be DELETE", "change nothing"),
    (HEAD + "resources:\n  size: {read: 'GET /a/{id}'}\n", 4, "name of a CEL function", "Rename"),
    (HEAD + "actions:\n  a: {match: POTS /a}\n", 5, "not an HTTP method", "METHOD /path"),
    (HEAD + "actions:\n  a: {match: 'POST /a?b=1'}\n", 5, "no query", "METHOD /path"),
    (action() + "limits:\n  l: {max: 1, actions: [b]}", 10, "no action 'b'", "a"),
    (action() + "limits:\n  l: {max: 1, sum: vars.x}", 10, "vars.x is not", "before"),
    (action() + FLOW.format("b", "new", "key: '1'"), 13, "no action 'b'", "a"),
    (action() + FLOW.format("a", "[new, nwe]", "key: '1'"), 13, "'nwe' cannot be reached", "new"),
    (action() + FLOW.format("a", "new", ""), 13, "has no key", "args.ticket"),
    (action("rulez: []"), 9, "unknown key 'rulez'", "'rules'"),
    (action("idempotent: yes"), 9, "must be true or false", "Only true and false"),
    (action("rules:", "  - block: ! state.x.paid"), 10, "leading !", "quotes"),
    (action("rules:", "  - block: !has(args.x)"), 10, "leading !", "quotes"),
    (action("rules:", "  - {block: true, hold: true}"), 10, "exactly one", "- "),
    (action("rules:", "  - block: args.a >"), 10, "Syntax error", "CEL"),
    (action("rules:", "  - block: arg.a > 1"), 10, "undeclared", "'args'"),
    (action("rules:", "  - block: size(args)"), 10, "true or false", "CEL"),
    (action("rules:", "  - block: response.status > 1"), 10, "undeclared", "Known here"),
    (action("rules:", "  - {block: true, reason: '${vars.x'}"), 10, "never closed", "CEL"),
    (action("rules:", "  - block: path.idd == 'a'"), 10, "path.idd is not defined", "'id'"),
    (action("rules:", "  - block: call.agnt == 'a'"), 10, "call.agnt is not", "'agent'"),
    (action("rules:", '  - block: "has(headers.Admin)"'), 10, "has no 'Admin'", "'admin'"),
    (action("vars:", "  a: vars.b", "  b: 1"), 10, "vars.b is not defined", "before"),
    (action("when: state.c.paid"), 9, "undeclared", "Known here"),
    (action("state: {c: chrge(path.id)}"), 9, "undeclared", "'charge'"),
    (action("state: {c: 'charge(path.id, 1)'}"), 9, "do not fit", "charge(id)"),
    (action("schema:", "  properties:", "    a: {type: int}"), 11, "JSON Schema", "integer"),
    (action("schema:", "  properties:", "    a: {maximun: 5}"), 11, "'maximun'", "'maximum'"),
    (action("schema: {$ref: 'http://127.0.0.1:9/s'}"), 9, "leads nowhere", "same schema"),
]


@pytest.mark.parametrize(("text", "line", "cause", "hint"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_has_its_line_cause_and_hint(text, line, cause, hint):
    (mistake,) = mistakes(text)
    assert (mistake.line, cause in mistake.cause, hint in mistake.hint) == (line, True, True), (
        mistake
    )


def test_all_mistakes_are_reported_together():
    found = mistakes(action("when: a >", "vars: {x: nope}"), HEAD)
    assert [(m.file, m.line) for m in found] == [("0.yaml", 9), ("0.yaml", 10), ("1.yaml", 2)]


def test_another_apis_resource_needs_that_apis_credentials():
    desk = "version: 1\napi: desk\nupstream: http://127.0.0.1:8\n" + RESOURCE
    shop = action("state: {t: desk.charge(path.id)}")
    assert "cannot be sent to desk" in mistakes(shop, desk)[0].cause
    assert list(load_text(shop, desk + "credentials: {headers: {}}").apis) == ["shop", "desk"]


def test_only_true_and_false_are_booleans_and_numbers_are_decimal():
    text = action("schema: {enum: [on, No, 010, 1_0, 2026-01-01, 1:30, true, 1.5, -2, null]}")
    enum = load_text(text).apis["shop"].actions["a"].validator.schema["enum"]
    assert enum == ["on", "No", "010", "1_0", "2026-01-01", "1:30", True, 1.5, -2, None]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r").encode("utf-32"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: f"---\n{text}...\n".replace("POST", "post").encode(),
    ],
)
def test_files_as_people_save_them(save):
    text = action("<<: {effect: read, irreversible: overridden}", "irreversible: déjà vu")
    found = load_text(save(text)).apis["shop"].actions["a"]
    assert (found.irreversible, found.effect, found.patterns[0].method) == (
        "déjà vu",
        "read",
        "POST",
    )


def test_the_defaults():
    api = load_text(action("dedupe: {}")).apis["shop"]
    assert (api.dialect, api.unmatched) == ("generic", {"read": "allow", "write": "hold"})
    assert (api.timeout, api.hold_wait, api.hold_expires) == (600, 10, 86400)
    assert (api.breaker.failures, api.breaker.cooldown) == (10, 30)
    assert (api.actions["a"].dedupe.window, api.actions["a"].dedupe.then) == (86400, "replay")


def test_a_folder_gives_its_policies_but_not_its_tests(tmp_path):
    with pytest.raises(CheckvalveError, match="holds no policy"):
        read_sources([str(tmp_path)])
    for name in ("a.yaml", "sub/b.yml", "a.test.yaml", "notes.md", ".git/c.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(HEAD)
    found = read_sources([str(tmp_path), str(tmp_path / "a.yaml")])
    assert [source.file for source in found] == [str(tmp_path / n) for n in ("a.yaml", "sub/b.yml")]


def test_the_packs_load_together():
    assert list(load(read_sources([], packs())).apis) == list(packs()) != []
