"""Equal meaning gives an equal fingerprint, and different meaning never does."""

import json
import random
from urllib.parse import urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkvalve.core.address import plain_segments
from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Bounds, Headers, Reply, Request
from checkvalve.core.ids import digest
from checkvalve.core.lifecycle import State
from checkvalve.core.values import canonical
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.request.routing import find_route
from checkvalve.wire.dialects import render
from checkvalve.wire.payload import FORM, Payload
from checkvalve.wire.protocols.detect import detect
from checkvalve.wire.protocols.sse import EventReader
from tests.fuzz.targets import PACKERS, POLICY
from tests.unit.wire.test_payload import JSON, shuffled

SHOP, TOOLS = "https://shop.test", "https://tools.test"
# Few names and values, so that two draws are often equal or nearly so.
names = st.sampled_from(["a", "b", "A"])
values = st.recursive(
    st.sampled_from([None, True, 0, 1, 0.5, "", "1", "true", "é", 'x"']),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=2),
    max_leaves=3,
)
arguments = st.dictionaries(names, values, max_size=2)
fields = st.dictionaries(names, st.sampled_from(["", "1", "é", "a=1&b", "\r\n--"]), min_size=1)
chances = st.integers(0, 2**32).map(random.Random)


def decode(origin, target, kind, body, **headers):
    body = body if isinstance(body, bytes) else body.encode()
    request = Request("POST", origin, target, Headers({"Content-Type": kind, **headers}), body)
    route, payload = find_route(POLICY, request), Payload(request, Bounds())
    below = route.base.below(plain_segments(request.path))
    return payload, detect(route.api, below, request, payload, Bounds())


def fingerprint(payload, message):
    assert message.problem is None
    return digest(message.meaning(payload, ()))


def spelt(value, chance):
    indent, escapes = chance.choice([None, 1]), chance.random() < 0.5
    return json.dumps(shuffled(value, chance), indent=indent, ensure_ascii=escapes)


def as_json(args, chance):
    charset, packing = chance.choice(["utf-8", "utf-16"]), chance.choice([*PACKERS, "identity"])
    body = PACKERS.get(packing, bytes)(spelt(args, chance).encode(charset))
    kind = f"{JSON}; charset={charset}"
    return decode(SHOP, "/orders", kind, body, **{"Content-Encoding": packing})


def as_mcp(args, chance):
    params = {"name": "cancel", "arguments": args, "_meta": {"progressToken": chance.random()}}
    call = {"jsonrpc": "2.0", "id": chance.randrange(9), "method": "tools/call", "params": params}
    return decode(TOOLS, "/mcp", JSON, spelt(call, chance), **{"Mcp-Session-Id": str(call["id"])})


def as_graphql(args, chance):
    variables = {}

    def literal(value):
        if chance.random() < 0.3:
            variables[name := f"v{len(variables)}"] = value
            return f"${name}"
        if isinstance(value, dict):
            return f"{{{pairs(value)}}}"
        return f"[{' '.join(map(literal, value))}]" if type(value) is list else json.dumps(value)

    def pairs(value):
        return ", ".join(f"{name}: {literal(v)}" for name, v in shuffled(value, chance).items())

    field = f"cancel{f'({pairs(args)})' if args else ''} {{ {chance.choice(['x y', 'y, x'])} }}"
    declared = f"({' '.join(f'${name}: T' for name in variables)})" if variables else ""
    body = chance.choice([f"{{ {field} }}", f"{{ ...F }} fragment F on Mutation {{ {field} }}"])
    query = f"mutation M{chance.randrange(9)} {declared} {body} # {chance.random()}"
    return decode(TOOLS, "/graphql", JSON, json.dumps({"query": query, "variables": variables}))


def as_aws(args, chance):
    token = f"{chance.getrandbits(32):08x}-1234-1234-1234-123456789abc"
    scope = f"AKID/2026010{chance.randrange(9)}/us-east-1/dynamodb/aws4_request"
    headers = {
        "Authorization": f"AWS4-HMAC-SHA256 Credential={scope}, Signature={chance.random()}",
        "X-Amz-Target": "DynamoDB_20120810.PutItem",
        "X-Amz-Date": str(chance.random()),
    }
    body = spelt({**args, "ClientRequestToken": token}, chance)
    origin = "https://dynamodb.us-east-1.amazonaws.com"
    return decode(origin, "/", "application/x-amz-json-1.0", body, **headers)


def as_form(args, chance):
    args = shuffled(args, chance)
    if chance.random() < 0.5:
        return decode(SHOP, "/orders", FORM, urlencode(args))
    boundary = f"b{chance.getrandbits(40)}"
    head = f"--{boundary}\r\nContent-Disposition: form-data; name="
    body = "".join(f'{head}"{name}"\r\n\r\n{value}\r\n' for name, value in args.items())
    kind = f"multipart/form-data; boundary={boundary}"
    return decode(SHOP, "/orders", kind, f"{body}--{boundary}--\r\n")


def as_push(refs, chance):
    lines = [
        f"{'0' * 40} {new * 40} refs/heads/{ref}" for ref, new in shuffled(refs, chance).items()
    ]
    lines[0] += f"\0report-status agent=git/{chance.random()} {chance.choice(['', 'side-band'])}"
    body = "".join(f"{len(line) + 4:04x}{line}" for line in lines) + f"0000PACK{chance.random()}"
    kind = "application/x-git-receive-pack-request"
    return decode("https://github.com", "/o/r.git/git-receive-pack", kind, body)


@pytest.mark.parametrize(
    ("write", "meanings"),
    [
        *((write, arguments) for write in (as_json, as_mcp, as_graphql, as_aws)),
        (as_form, fields),
        (as_push, st.dictionaries(names, st.sampled_from("0ab"), min_size=1)),
    ],
    ids=["json", "mcp", "graphql", "aws", "form", "git"],
)
def test_a_fingerprint_is_that_of_the_meaning(write, meanings):
    by_fingerprint = {}

    @given(meanings, chances)
    def check(meaning, chance):
        found = fingerprint(*write(meaning, chance))
        assert fingerprint(*write(meaning, chance)) == found
        assert by_fingerprint.setdefault(found, canonical(meaning)) == canonical(meaning)

    check()
    assert len(by_fingerprint) > 20


@given(arguments, fields, chances)
def test_rules_see_what_was_meant(args, form, chance):
    assert canonical(as_json(args, chance)[0].inputs({"args"})["args"]) == canonical(args)
    assert as_form(form, chance)[0].inputs({"args"})["args"] == form
    for write in (as_mcp, as_graphql):
        assert canonical(write(args, chance)[1].operations[0].args) == canonical(args)


@given(
    st.lists(st.text("a :", max_size=3), max_size=3), st.sampled_from(["\n", "\r", "\r\n"]), chances
)
def test_events_are_the_same_wherever_the_stream_is_cut(events, end, chance):
    stream = "".join(f": note{end}data: {data}{end}{end}" for data in events).encode()
    reader, found = EventReader(), []
    while stream:
        size = chance.randint(1, 4)
        found, stream = found + reader.feed(stream[:size]), stream[size:]
    assert found == [data.encode() for data in events]


_ONE, _TWO = "0.10000000000000000001", "0.10000000000000000002"


@pytest.mark.parametrize(
    ("origin", "target", "template", "first", "second"),
    [
        (SHOP, "/orders", '{"a/b": %s, "a": {"b": %s}}', (_ONE, _TWO), (_TWO, _ONE)),
        (TOOLS, "/graphql", '{"query": "mutation %s { cancel }"}', "@dryRun", ""),
        (TOOLS, "/graphql", '{"query": "mutation @in(shop: %s) { cancel }"}', "1", "2"),
        (TOOLS, "/graphql", '{"query": "mutation { ...F } fragment F on M %s { a }"}', "@d", ""),
        (
            TOOLS,
            "/graphql",
            '{"query": "mutation { a { ...F } } fragment F on M %s { a }"}',
            "@d",
            "",
        ),
        (TOOLS, "/graphql", '{"query": "mutation { cancel }", "tenant": %s}', "1", "2"),
        (TOOLS, "/mcp", '{"jsonrpc": "2.0", "method": "pay", "params": {"a": %s}}', _ONE, _TWO),
    ],
)
def test_these_differ(origin, target, template, first, second):
    one, other = (decode(origin, target, JSON, template % part) for part in (first, second))
    assert fingerprint(*one) != fingerprint(*other)


@pytest.mark.parametrize("charset", ["utf-7", "UTF7", "unicode_escape", "iso-2022-jp", "punycode"])
def test_a_charset_that_spells_syntax_in_plain_letters_is_unreadable(charset):
    # In UTF-7 this has a field `n`; a server that ignores the label reads one long note.
    body = '{"note": "+ACI-, +ACI-n+ACI-: +ACI-1"}'
    with pytest.raises(Unreadable, match="charset"):
        decode(SHOP, "/orders", f"{JSON}; charset={charset}", body)[0].inputs({"args"})


def test_a_refusal_can_quote_text_that_is_not_unicode():
    push = as_push({"main": "a"}, random.Random(0))[1]
    reply = render(Refusal(Verdict.BLOCKED, "It is \ud800."), "c_1", asked=push)
    assert b"It is \\ud800." in reply.body


@pytest.mark.parametrize("body", [b"\xff", b"[]", b"[1]", b"{}", b"[" * 9999], ids=len)
def test_an_upstream_cannot_pass_its_reply_off_as_a_stored_one(body):
    message = as_mcp({}, random.Random(0))[1]
    reply = Reply(200, Headers({"Content-Type": "application/x-checkvalve-responses"}), body)
    assert message.proof(reply, reply, Bounds()).state is State.UNKNOWN
