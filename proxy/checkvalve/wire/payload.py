"""What a request carries: its query and body, read once."""

import hashlib
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import unquote

from werkzeug.http import parse_options_header

from checkvalve.core.call import Scope
from checkvalve.core.errors import TooLarge, Unreadable
from checkvalve.core.http import Bounds, Headers, Reply, Request, media_type
from checkvalve.core.values import canonical
from checkvalve.wire import forms
from checkvalve.wire.compression import decompress, stream_decoder, too_large
from checkvalve.wire.formtypes import typed
from checkvalve.wire.jsontext import given_twice, lost_digits, parse_json

FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"

# Many servers read JSON whatever the label says, and many clients put these labels on it.
_LOOSE_LABELS = ("", "text/plain", FORM)
_JSON_OBJECT = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")
_FORM_START = re.compile(rb"[\w.%\[\]-]+=")
_FIELDS_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:\{|\Z)|" + _FORM_START.pattern)
_LARGE = 4096
_METHOD_HEADERS = ("X-HTTP-Method-Override", "X-HTTP-Method", "X-Method-Override")
# Two requests with one body still do different things if these differ.
_MEANINGFUL_HEADERS = (
    *("Content-Range", "Upload-Offset", "Destination", "SOAPAction"),
    *("X-Amz-Target", "X-Amz-Copy-Source", "X-Amz-Copy-Source-Range"),
)


@dataclass(frozen=True)
class Digested:
    """A body that was too large to keep in memory."""

    sha256: str
    start: bytes  # its first bytes


class BodyHash:
    """Hashes a body without its multipart boundary, which is new on every attempt."""

    def __init__(self, headers: Headers) -> None:
        kind, options = parse_options_header(headers.get("Content-Type"))
        named = options.get("boundary") if kind.lower().startswith("multipart/") else None
        self._boundary = b"--" + named.encode(errors="replace") if named else b""
        self._hash = hashlib.sha256()
        self._tail = b""  # may be the start of a boundary

    def update(self, data: bytes | bytearray) -> None:
        if not self._boundary:
            self._hash.update(data)
            return
        *parts, rest = (self._tail + data).split(self._boundary)
        for part in parts:
            self._hash.update(part + b"--\0boundary\0")
        self._hash.update(rest[: -len(self._boundary)])
        self._tail = rest[-len(self._boundary) :]

    def hexdigest(self) -> str:
        final = self._hash.copy()
        final.update(self._tail)
        return final.hexdigest()


def is_json(kind: str) -> bool:
    return bool(re.search(r"[/+](x-)?json$|/x-amz-json-", kind))


def may_carry_fields(kind: str) -> bool:
    return kind in (*_LOOSE_LABELS, MULTIPART) or is_json(kind)


def header_map(headers: Headers) -> dict[str, str]:
    merged: dict[str, str] = {}
    for spelling, value in headers.items():
        name = spelling.lower()
        merged[name] = f"{merged[name]}, {value}" if name in merged else value
    return merged


def is_large(request: Request) -> bool:
    """Working on it may take long. Compression and GraphQL's fragments make much of little."""
    body = request.body if isinstance(request.body, bytes) else b""
    if len(body) + len(request.target) > _LARGE or (body and "Content-Encoding" in request.headers):
        return True
    return b"fragment" in body or b"\\u00" in body or "fragment" in unquote(request.query)


class Payload:
    """A body that cannot be read is no error until a policy asks for what is in it."""

    def __init__(self, request: Request, bounds: Bounds, digested: Digested | None = None) -> None:
        self._request = request
        self._bounds = bounds
        self._kind: Literal["json", "form", "opaque"] = "opaque"
        self._content = request.body if isinstance(request.body, bytes) else b""
        self._digested, self.is_digested = digested, digested is not None
        self.is_large = is_large(request)
        self._charset = "utf-8"
        self._json: Any = None
        self._problem: Unreadable | None = None
        self.form: forms.Pairs = []
        self.query = forms.parse_form(request.query.encode(errors="surrogateescape"))
        try:
            self._read_body(request.headers)
        except Unreadable as problem:
            self._problem = problem

    def _read_body(self, headers: Headers) -> None:
        label = media_type(headers)
        if self._digested and may_carry_fields(label):
            raise too_large(self._bounds.size)
        if not self._content:
            return
        labels = headers.getall("Content-Type", [""])
        if len(set(labels)) > 1:
            raise given_twice("Content-Type")
        options = parse_options_header(labels[0])[1] if ";" in labels[0] else {}
        content = self._content = decompress(self._content, headers, self._bounds.size)
        self._charset = options.get("charset", "utf-8")
        if is_json(label) or (label in _LOOSE_LABELS and _JSON_OBJECT.match(content)):
            if label == FORM and b"&" in content and b"=" in content:
                raise Unreadable("The body can be read as JSON or as a form; correct Content-Type.")
            self._json = _json(content, options, self._bounds, self._bounds.values)
            self._kind = "json"
        elif label == FORM or (not label and _FORM_START.match(content)):
            self.form = forms.parse_form(content, self._charset, self._bounds.values)
            self._kind = "form"
        elif label == MULTIPART:
            self.form = forms.parse_multipart(content, options.get("boundary", ""))
            self._kind = "form"

    @property
    def json(self) -> Any:
        """The body, if it is JSON that can be read."""
        return self._json

    def method_overrides(self) -> list[str]:
        headers = self._request.headers
        named = [value for name in _METHOD_HEADERS for value in headers.getall(name, ())]
        named += [value for name, value in (*self.query, *self.form) if name == "_method"]
        return sorted({v.strip().upper() for v in named if isinstance(v, str) and v.strip()})

    def inputs(self, needed: Collection[str], schema: Any = None) -> Scope:
        """The names that expressions see. Raises Unreadable only for those that are `needed`."""
        inputs: Scope = {"query": forms.flat(self.query) if self.query else {}}
        if "headers" in needed:
            inputs["headers"] = header_map(self._request.headers)
        if "body" in needed:
            inputs["body"] = self.body()
        try:
            inputs["args"] = self._args(schema)
        except Unreadable:
            if "args" in needed:
                raise
            inputs["args"] = {}
        return inputs

    def body(self) -> Any:
        """As JSON data, a form's fields, or text. Raises Unreadable."""
        if self._problem:
            raise self._problem
        if self._digested:
            raise too_large(self._bounds.size)
        if self._kind == "json":
            return self._json
        if self._kind == "form":
            return forms.nest(self.form, self._bounds.depth)
        if not self._content:
            return None
        return forms.decode_text(self._content, self._charset)

    def whole(self) -> bytes:
        """The decompressed body. Raises Unreadable."""
        if self._problem:
            raise self._problem
        return self._content

    def start(self) -> bytes:
        """The decompressed body; of one that is too large, its first bytes. Raises Unreadable."""
        if not self._digested and not self._problem:
            return self._content
        if self._problem and not isinstance(self._problem, TooLarge):
            raise self._problem
        sent = self._digested.start if self._digested else self._request.body
        if not isinstance(sent, bytes):
            raise too_large(self._bounds.size)
        return stream_decoder(self._request.headers, self._bounds.size)(sent)

    def display(self) -> Any:
        """The body for a person: its fields, else its text, else what it is."""
        try:
            return self.body()
        except Unreadable as problem:
            return f"({len(self._content)} bytes that cannot be shown. {problem})"

    def _args(self, schema: Any) -> dict[str, Any]:
        if self._problem:
            raise self._problem
        start = self._digested.start if self._digested else self._content
        if self._kind == "opaque" and start and _FIELDS_START.match(start):
            # Some servers would read these fields in spite of the label, and no rule has seen them.
            raise Unreadable(
                "The body looks like JSON or a form, but its Content-Type says otherwise."
            )
        args = self._json if isinstance(self._json, dict) else self._fields(self.form, schema)
        return _merged(self._fields(self.query, schema), args) if self.query else args

    def _fields(self, pairs: forms.Pairs, schema: Any) -> dict[str, Any]:
        fields = forms.nest(pairs, self._bounds.depth) if pairs else {}
        return typed(fields, schema) if schema and fields else fields

    def meaning(self, ignore: Sequence[str] = ()) -> list[Any]:
        """JSON data that is equal for two payloads exactly when they say the same."""
        dropped = [name.split(".") for name in ignore]
        body: Any
        if self._kind == "json":
            body = json_meaning(self._json, ignore)
        elif self._kind == "form":
            body = _ordered(self.form, dropped)
        elif self._digested:
            body = self._digested.sha256
        else:
            hasher = BodyHash(self._request.headers)
            hasher.update(self._content)
            body = hasher.hexdigest()
        headers = self._request.headers
        steering = [[name, headers[name]] for name in _MEANINGFUL_HEADERS if name in headers]
        return [self.query_meaning(ignore), self._kind, body, steering]

    def query_meaning(self, ignore: Sequence[str] = ()) -> forms.Pairs:
        return _ordered(self.query, [name.split(".") for name in ignore])


def json_meaning(value: Any, ignore: Sequence[str]) -> list[Any]:
    kept = _without(value, [name.split(".") for name in ignore])
    return [kept, sorted(lost_digits(kept))]


def _merged(query: dict[str, Any], body: dict[str, Any]) -> dict[str, Any]:
    merged = query | body
    for name in query.keys() & body.keys():
        in_query, in_body = query[name], body[name]
        if isinstance(in_query, dict) and isinstance(in_body, dict):
            merged[name] = _merged(in_query, in_body)
        elif canonical(in_body) not in (in_query, canonical(in_query)):  # `?a=1` is `{"a": 1}`
            raise given_twice(name)
    return merged


def _ordered(pairs: forms.Pairs, dropped: list[list[str]]) -> forms.Pairs:
    """Sorted by name. Within one list the order has meaning, and stays."""
    for path in dropped:
        pairs = [pair for pair in pairs if forms.name_path(pair[0])[: len(path)] != path]
    return sorted(pairs, key=lambda pair: pair[0].partition("[]")[0])


def _without(value: Any, dropped: list[list[str]]) -> Any:
    if not dropped:
        return value
    if isinstance(value, list):
        return [_without(item, dropped) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for name, item in value.items():
        if [name] not in dropped:
            inner = _without(item, [path[1:] for path in dropped if path[0] == name])
            if inner != {} or item == {}:  # a parent of ignored fields alone goes with them
                kept[name] = inner
    return kept


def _json(content: bytes, options: dict[str, str], bounds: Bounds, values: int = 0) -> Any:
    """With no label, the charset is the one that a server's json.loads would take."""
    charset = options.get("charset") or json.detect_encoding(content)
    return parse_json(forms.decode_text(content, charset), bounds.depth, values)


def reply_data(reply: Reply, bounds: Bounds) -> tuple[Any, bool]:
    """A reply's body as JSON data, else as text; and whether it is JSON."""
    content = decompress(reply.body, reply.headers, bounds.size)
    options = parse_options_header(reply.headers.get("Content-Type"))[1]
    try:
        return _json(content, options, bounds), True
    except TooLarge:
        raise
    except Unreadable:
        return content.decode(errors="replace"), False
