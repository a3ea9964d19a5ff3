"""Targets for what is read beside a call: models' transcripts, AWS's event streams, tokens, a
reply's hints, links, secrets, shell scripts and MCP's lines."""

import base64
import contextlib
import json
import math
import struct
from urllib.parse import quote

from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Bounds, Headers, Request
from checkvalve.core.ids import digest
from checkvalve.masking.scanner import CREDENTIAL, Scanner
from checkvalve.policy.origins.links import links
from checkvalve.policy.shell import functions as shell
from checkvalve.server.stdio import messages
from checkvalve.wire import hints
from checkvalve.wire.jsontext import parse_json
from checkvalve.wire.payload import Payload
from checkvalve.wire.protocols import oauth
from checkvalve.wire.protocols.aws_events import FrameReader
from checkvalve.wire.transcripts.anthropic import Messages
from checkvalve.wire.transcripts.base import reading
from checkvalve.wire.transcripts.chat import Chat
from checkvalve.wire.transcripts.editing import stand_ins
from checkvalve.wire.transcripts.editing.drafts import Draft
from checkvalve.wire.transcripts.formats import own_names
from checkvalve.wire.transcripts.gemini import Gemini
from checkvalve.wire.transcripts.replies import Incoming
from checkvalve.wire.transcripts.responses import Responses
from tests.fuzz import model_seeds
from tests.fuzz.inputs import BOUNDS, cut, http_message, http_reply, places
from tests.fuzz.seeds import FORM, JSON, THEN

FORMATS = {"chat": Chat(), "responses": Responses(), "messages": Messages(), "gemini": Gemini()}
_ODD_VALUES = (None, True, 0, 1.5, "", "\ud83d", [], {}, [None], [[]], [{}], {"text": 1})


def _seen(proposals):
    assert all(isinstance(text, str) for p in proposals for text in (p.id, p.name, p.other_id))
    return [(p.id, p.name, p.args) for p in proposals]


def _entries(transcript):
    assert all(isinstance(entry.text, str) for entry in transcript.entries)
    kept = [entry for entry in transcript.entries if entry.role == "model" or entry.id]
    return [(entry.role, entry.id, _seen(entry.proposals)) for entry in kept]


def _model_request(form, body):
    """A note may add to what the user said or a tool gave, and must change no proposal."""
    try:
        data = parse_json(body.decode(errors="replace"), BOUNDS.depth, BOUNDS.values)
        with reading(form, "request"):
            transcript = form.transcript(data)
    except Unreadable:
        return
    assert all(isinstance(name, str) for name in own_names(Headers(), transcript))
    before = _entries(transcript)
    if isinstance(form, Responses):
        owed = [stand_ins.StandIn("m", {"type": "shell_call"}, "No.")]
        with contextlib.suppress(Unreadable), reading(form, "request"):
            form.with_messages(body, lambda items: stand_ins.restored(items, {"i": owed[0]}, owed))
    last = [e.at for e in transcript.news if e.role in ("user", "result")][-1:]
    try:
        with reading(form, "request"):
            noted = form.with_notes(body, [(at, "A note.") for at in last])
    except Unreadable:
        return
    if last:
        assert b"A note." in noted
        after = form.transcript(parse_json(noted.decode(errors="replace"), Bounds().depth))
        assert _entries(after) == before


def _model_reply(form, kind, pieces):
    incoming = Incoming(form, Headers({"Content-Type": kind}), BOUNDS)
    try:
        for piece in pieces:
            incoming.feed(piece)
        incoming.end()
    except Unreadable:
        return None
    reader = incoming.reader
    return reader.id, reader.text, _seen(reader.proposals), reader.is_finished


def _refused(form, kind, pieces):
    """The calls of a reply. Once all of them are refused, none may be left in what passes."""
    draft = Draft(form, Headers({"Content-Type": kind}), BOUNDS)
    try:
        passed = b"".join(map(draft.feed, pieces))
        calls = draft.calls()
        passed += draft.rest(["No."] * len(calls))
    except Unreadable:
        return None
    if heard := _model_reply(form, kind, [passed]):
        assert not heard[2]
    return _seen(calls)


def transcript(data):
    """A byte for the format, one for the cuts, and then a request, a reply or a stream."""
    if len(data) < 2:
        return
    form, (body, pieces) = list(FORMATS.values())[data[0] % len(FORMATS)], cut(data[1:])
    _model_request(form, body)
    _model_reply(form, JSON, [body])
    _refused(form, JSON, [body])
    stream = "text/event-stream"
    assert _refused(form, stream, pieces) == _refused(form, stream, [body])
    assert _model_reply(form, stream, pieces) == _model_reply(form, stream, [body])


def transcript_value(data):
    """Most changed bytes only break the JSON. This puts values of odd types in a valid message."""
    if not data:
        return
    name, is_stream, example = model_seeds.EXAMPLES[data[0] % len(model_seeds.EXAMPLES)]
    example = json.loads(json.dumps(example))
    for where, what in zip(data[1::2], data[2::2], strict=False):
        if found := list(places(example)):
            parent, key = found[where % len(found)]
            if what % 16 < len(_ODD_VALUES):
                parent[key] = json.loads(json.dumps(_ODD_VALUES[what % 16]))
            else:
                del parent[key]
    transcript(_spelt(name, is_stream, example))


def _spelt(name, is_stream, example):
    events = (f"data: {json.dumps(event)}\n\n" for event in example)
    text = "".join(events) if is_stream else json.dumps(example)
    return bytes([list(FORMATS).index(name), 8]) + text.encode()


def _frame(payload, headers=b""):
    length = 16 + len(headers) + len(payload)
    return struct.pack(">III", length, len(headers), 0) + headers + payload + bytes(4)


def aws_events(data):
    def payloads(pieces):
        reader, found = FrameReader(BOUNDS.size), []
        with contextlib.suppress(Unreadable):
            for piece in pieces:
                found += reader.feed(piece)
        return found

    whole, pieces = cut(data)
    assert payloads(pieces) == payloads([whole])
    assert payloads([_frame(whole, data[:3]) * 2]) == [whole] * 2


def _jwt(claims):
    return f"eyJ9.{base64.urlsafe_b64encode(claims).decode().rstrip('=')}.x"


def sign_in(data):
    """A request for a token and its reply; and the same bytes as a JWT, and as a JWT's claims."""
    asked, _, answered = data.partition(THEN)
    target, headers, body = http_message(asked)
    request = Request("POST", "https://shop.test", f"/{target}", headers, body)
    with contextlib.suppress(Unreadable):
        payload = Payload(request, BOUNDS)
        digest(oauth.token_request(request, payload))
        oauth.registers_client(request, payload, ("register",))
    for token in (*oauth.issued(http_reply(answered), BOUNDS), _jwt(data)):
        digest(oauth.claimed_account(token), oauth.lasting_claims(token))


def reply_hints(data):
    reply = http_reply(data)
    wait = hints.retry_after(reply, 1.8e9)
    assert wait is None or 0 <= wait < math.inf
    with contextlib.suppress(Unreadable):
        body = parse_json(reply.body.decode(errors="replace") or "null", BOUNDS.depth)
        if (page := hints.next_page(reply, body)) and page.startswith("&"):
            assert page.count("&") == 1 and quote(page, safe="&=%") == page


def links_in_text(data):
    text = data.decode(errors="surrogateescape")
    assert all(link and link in text for link in links(text))
    assert "https://a.test/b" in links(f"{text} https://a.test/b")


def secrets_in_text(data):
    text, scanner = data.decode(errors="surrogateescape"), Scanner()
    scanner.know(["own-credential"])
    scanner.is_asked = True
    assert all(0 <= hit.start < hit.end <= len(text) for hit in scanner.to_mask(text))
    assert CREDENTIAL in scanner.kinds([text, base64.b64encode(data + b" own-credential").decode()])


def shell_script(data):
    text = data.decode(errors="surrogateescape")
    digest(shell.commands(text), shell.commands(text.split(" ")))
    digest(shell.in_javascript(text), shell.patched(text))


def stdio_line(data):
    """The id that is found in a long line's two ends must be the one that the whole line has."""
    message, found = messages.parse(data), messages.id_in(data)
    messages.has_method(data)
    assert isinstance(messages.meta_of(message), dict)
    assert json.loads(messages.error(found, "Too long."))["id"] == found
    if (asked := messages.request_id(message)) is not None:
        line = json.dumps({"jsonrpc": "2.0", "id": asked, "method": "m", "params": message})
        assert messages.id_in(line.encode()) == asked


def _http(first, kind, body, *headers):
    text = body if isinstance(body, str) else json.dumps(body)
    return "\n".join([first, f"Content-Type: {kind}", *headers, "", text]).encode()


_CLAIMS = b'{"sub": "ann", "iss": "shop", "aud": ["a"], "exp": 1.5e9}'
_SIGN_INS = [
    _http("oauth/token", FORM, "grant_type=refresh_token&refresh_token=r")
    + THEN
    + _http("200", JSON, {"access_token": _jwt(_CLAIMS), "refresh_token": "r"}),
    _http("register", JSON, {"redirect_uris": ["x"]}) + THEN + _http("200", FORM, "token=a%20"),
    _CLAIMS,
]
_HINTS = [
    _http("429", JSON, "", "Retry-After: Wed, 21 Oct 2026 07:28:00 +0100"),
    _http("429", JSON, "", "Retry-After: 1 Oct 2026 07:99999999999 GMT"),
    _http("403", JSON, '"rate limit"', "X-RateLimit-Remaining: 0", "X-RateLimit-Reset: 1800000009"),
    _http("200", JSON, [], 'Link: </a?p=2>; rel="prev next"', "X-Next-Page: 2"),
    _http("200", JSON, {"object": "list", "has_more": True, "data": [{"id": "a/b"}]}),
    _http("200", JSON, {"a": [], "meta": {"next_cursor": "c", "next": {"href": "/b"}}}),
    _http("200", JSON, {"a": [], "page": 1, "total_pages": 2}),
]
_LINES = [
    b'{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"_meta": {"a": 1}}}',
    b'{"method":"ping","params":{"id":2},"id":"a\\"\\ud83d","jsonrpc":"2.0"}\r',
]
_SCRIPTS = [
    b"cd a && X=1 sudo -u b rm -rf \"$X\"/{c,d} $'\\x41' 2>e | xargs git -C f push $(ls `pwd`)",
    b"for a in *; do bash -c 'find . -exec rm {} +'; done; cat <<E >f\n$(g)\nE\n",
    b"await tools.exec({cmd: `rm ${a}`, workdir: '\\u00e9', command: ['sh', '-c', \"ls\"]})",
    b"*** Begin Patch\n*** Update File: a\n*** Move to: ../b\n--- a/c\n+++ b/c\n",
]
DECODERS = {
    "transcripts": (transcript, [_spelt(*example) for example in model_seeds.EXAMPLES]),
    "transcript-values": (
        transcript_value,
        [bytes([number, 3, 0]) for number in range(len(model_seeds.EXAMPLES))],
    ),
    "aws-events": (aws_events, [b"\2" + _frame(b"{}", b"\5:type\7\0\1x") + _frame(b"")]),
    "sign-in": (sign_in, _SIGN_INS),
    "hints": (reply_hints, _HINTS),
    "links": (links_in_text, [b"[a](//b.example/c_(d)), www.e.com:1/f. g@h.org <mailto:i> j.py"]),
    "secrets": (
        secrets_in_text,
        [b"4242 4242 4242 4242 a=own%2Dcredential+b b3duLWNyZWRlbnRpYWw="],
    ),
    "shell": (shell_script, _SCRIPTS),
    "stdio": (stdio_line, _LINES),
}
