import pytest

from checkvalve.core.errors import Unreadable
from checkvalve.policy.expressions import EvaluationError, Language
from checkvalve.policy.routes import Pattern, Router
from checkvalve.policy.templates import Template
from checkvalve.wire.jsontext import parse_json

LANGUAGE = Language(("args", "state"))
ARGS = {"a": 1, "b": {"c": 2, "d": None}, "size": 3, "s": "x", "l": [1, 2], "k-1": 4, "a'b": 5}


def value(source, args=ARGS, **more):
    return LANGUAGE.compile(source).value({"args": args, "state": {}, **more})


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("sum(args.l) + sum([])", 3),
        ("sum([0.5, 1.5])", 2),
        ("coalesce(args.b.d, 'else')", "else"),
        ("coalesce(0, 1)", 0),
        ("pick(args, ['a', 'absent'])", {"a": 1}),
        ("args.?absent.orValue('A').lowerAscii()", "a"),
        ("math.greatest(args.l) + [[1], [2]].flatten().size()", 4),
        ("timestamp('1970-01-01T00:01:00Z')", 60),
        # An expression is given only what it names. None of these may hide a name.
        ("args.size() + args.size", 10),
        ("args.size ()", 7),
        ("has(args.a) && has(args . s) && has(args.b\n.c)", True),
        ("args.a == 1 && 's' in args", True),
        ('args[\'k-1\'] + args[?"a"].orValue(0) + args["a\'b"]', 10),
        ("args.a == 1 && args[?args.s + ''].orValue(7) == 7 && args['s' + ''] == 'x'", True),
        ("args.a == 1 && \"it's\" != '' && has(args.s) && '\"' != ''", True),
        (r"args.a == 1 && r'\d' != '' && has(args.s) && '\'' != ''", True),
        (r"args.a == 1 && br'\d' != b'' && has(args.s) && '''a'b''' != ''", True),
        ("args.a == 1 // it's so\n && has(args.s)", True),
        ("args.a == 1 && has((args).s) && has(.args.l)", True),
        ("args.b.c == 2 && args.b.exists(k, k == 'd')", True),
        ("args.a == 1 && 1 in[args.l[0]] && (true?args.?s.hasValue():false)", True),
    ],
)
def test_values(source, expected):
    assert (value(source), type(value(source))) == (expected, type(expected))


@pytest.mark.parametrize(
    "source",
    [
        "args.absent",
        "args.s > 1",
        "args.b.d.e",
        "args.?a",
        "0.0 / 0.0",
        "sum(['a'])",
        "b'x'",
        "1 / 0",
    ],
)
def test_a_failure_is_never_a_value(source):
    with pytest.raises(EvaluationError, match="failed"):
        value(source)


@pytest.mark.parametrize("bad", ["a\0b", "\ud800", 2**63, [{"k\0": 1}]])
def test_what_cel_would_misread_fails_only_where_it_is_read(bad):
    assert value("args.a", {"a": 1, "bad": bad}) == 1
    with pytest.raises(Unreadable):
        value("args.bad == 1", {"bad": bad})
    with pytest.raises(EvaluationError):
        value("state.bad == 1", state={"bad": bad})


def test_templates():
    scope = {"args": ARGS}
    text = Template.parse("${args.l} ${ {'k': '}'}.k } $5 ${args.b.d}", LANGUAGE).text(scope)
    assert text == "[1, 2] } $5 null"
    assert Template.parse("${args.l}", LANGUAGE).value(scope) == [1, 2]


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("/a/{x}", "a/1", {"x": "1"}),
        ("/a/{x}", "a/1/2", None),
        ("/a/{x}", "a", None),
        ("/a/{x}.json", "A/b.c.json", {"x": "b.c"}),
        ("/a/{x}:cancel", "a/1:stop", None),
        ("/a/{x...}", "a/1/2", {"x": "1/2"}),
        ("/{x...}", "", {"x": ""}),
        ("/{x...}/refs/{y}", "o/r/refs/main", {"x": "o/r", "y": "main"}),
        ("/api/chat.*", "api/chat.delete", {}),
        ("/api/chat.*", "api/chatXdelete", None),
    ],
)
def test_patterns(pattern, path, expected):
    router = Router()
    router.add(Pattern.parse("ANY", pattern), "it")
    found = router.find("GET", tuple(filter(None, path.split("/"))))
    assert found == ([] if expected is None else [("it", expected)])


def test_the_router_keeps_the_files_order():
    router = Router()
    for number, path in enumerate(["/{x}/b", "/{rest...}", "/a/b", "/a/{y}", "/a/c"]):
        router.add(Pattern.parse("GET", path), number)
    assert [target for target, _ in router.find("GET", ("a", "b"))] == [0, 1, 2, 3]
    assert router.find("POST", ("a", "b")) == []


def test_a_number_with_more_digits_than_a_float_holds_is_read_rounded():
    args = parse_json('{"a": 0.10000000000000001, "l": [{"b": 4.999999999999999999}]}', 5)
    assert value("args", args) == {"a": 0.1, "l": [{"b": 5}]}
    assert value("args.a > 0.05 && args.l[0].b < 6", args) is True
