"""Queries, forms and multipart forms, with `a[b]=1` as nesting."""

import codecs
import hashlib
import re
from collections.abc import Iterator
from io import BytesIO
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.http import parse_options_header
from werkzeug.sansio import multipart

from checkvalve.core.errors import Unreadable
from checkvalve.core.values import Repeated, as_text
from checkvalve.wire.jsontext import given_twice, too_deep, too_many

Pairs = list[tuple[str, Any]]

MOST_FIELDS = 100_000
_NESTED_NAME = re.compile(r"([^\[\]]+)((?:\[[^\[\]]*\])+)")
# In these, plain letters can spell a quote or an `&`, or hide one. A server that ignores the label
# would read other fields than the rules did.
_ESCAPING_CHARSET = re.compile(r"utf-7|.*escape|iso2022.*|hz|punycode|idna")


class Echoed(str):
    """A field's one value, given `times` times. Only a schema can say whether that is a list."""

    times: int


def decode_text(data: bytes, charset: str) -> str:
    try:
        if charset != "utf-8" and _ESCAPING_CHARSET.fullmatch(codecs.lookup(charset).name):
            raise Unreadable(f"The charset {charset[:40]!r} is not accepted; use UTF-8.")
        return data.decode(charset)
    except (LookupError, ValueError):
        raise Unreadable(
            f"The request is not valid text in the charset {charset[:40]!r}."
        ) from None


def parse_form(data: bytes, charset: str = "utf-8", most: int = MOST_FIELDS) -> Pairs:
    """Bytes that are not text become lone surrogates, which no expression can read."""
    if data.count(b"&") >= most:
        raise too_many("fields", most)
    if decode_text(b"&=", charset) != "&=":
        raise Unreadable(f"A form cannot be in the charset {charset[:40]!r}.")

    def text(part: bytes) -> str:
        return unquote_to_bytes(part.replace(b"+", b" ")).decode(charset, "surrogateescape")

    fields = (field.partition(b"=") for field in data.split(b"&") if field)
    try:
        return [(text(name), text(value)) for name, _, value in fields]
    except ValueError:
        raise Unreadable(f"The form is not valid text in the charset {charset[:40]!r}.") from None


def parse_multipart(data: bytes, boundary: str) -> Pairs:
    if not boundary:
        raise Unreadable("The multipart body has no boundary.")
    decoder = multipart.MultipartDecoder(boundary.encode(errors="replace"), max_parts=10_000)
    pairs: Pairs = []
    try:
        decoder.receive_data(data)
        decoder.receive_data(None)
        while not isinstance(event := decoder.next_event(), multipart.Epilogue):
            if isinstance(event, multipart.Field | multipart.File):
                part, content = event, BytesIO()
            elif isinstance(event, multipart.Data):
                content.write(event.data)
                if not event.more_data:
                    pairs.append((part.name or "", _part_value(part, content.getvalue())))
    except (ValueError, RequestEntityTooLarge):
        raise Unreadable("The multipart body is broken or has too many parts.") from None
    return pairs


def _part_value(part: multipart.Field | multipart.File, content: bytes) -> Any:
    kind, options = parse_options_header(part.headers.get("Content-Type"))
    encoding = part.headers.get("Content-Transfer-Encoding", "binary").lower()
    if isinstance(part, multipart.File):
        sha256 = hashlib.sha256(content).hexdigest()
        about = {"filename": part.filename, "content_type": kind}
        return {**about, "size": len(content), "sha256": sha256}
    if encoding not in ("binary", "8bit", "7bit"):
        raise Unreadable(f"Servers disagree on how to read a field in {encoding[:40]!r}.")
    if "charset" in options:
        return decode_text(content, options["charset"])
    return content.decode(errors="surrogateescape")


def name_path(name: str) -> list[str]:
    """`a[b][]` as ["a", "b", ""]."""
    if "[" in name and (nested := _NESTED_NAME.fullmatch(name)):
        return [nested[1], *nested[2][1:-1].split("][")]
    return [name]


def flat(pairs: Pairs) -> dict[str, Any]:
    """The fields under their names as sent."""
    grouped: dict[str, list[Any]] = {}
    for name, value in pairs:
        grouped.setdefault(name, []).append(value)
    return {n: values if n.endswith("[]") else _leaf(values) for n, values in grouped.items()}


def _leaf(values: list[Any]) -> Any:
    if len(values) == 1:
        return values[0]
    if isinstance(values[0], str) and all(value == values[0] for value in values):
        echoed = Echoed(values[0])
        echoed.times = len(values)
        return echoed
    return Repeated(values)


def nest(pairs: Pairs, depth: int) -> dict[str, Any]:
    entries = [(name_path(name), value) for name, value in pairs]
    if any(len(path) > depth for path, _ in entries):
        raise too_deep(depth)
    return _fields(entries)


def _fields(entries: list[tuple[list[str], Any]]) -> dict[str, Any]:
    grouped: dict[str, list[tuple[list[str], Any]]] = {}
    for path, value in entries:
        grouped.setdefault(path[0], []).append((path[1:], value))
    return {name: _value(name, group) for name, group in grouped.items()}


def _value(name: str, entries: list[tuple[list[str], Any]]) -> Any:
    kinds = {"leaf" if not path else "map" if path[0] else "list" for path, _ in entries}
    if len(kinds) > 1:
        raise given_twice(name)
    if "leaf" in kinds:
        return _leaf([value for _, value in entries])
    if "list" in kinds:
        return [_value(name, item) for item in _list_items(entries)]
    fields = _fields(entries)
    indexes = [str(index) for index in range(len(fields))]
    return [fields[index] for index in indexes] if fields.keys() == set(indexes) else fields


def _list_items(entries: list[tuple[list[str], Any]]) -> Iterator[list[tuple[list[str], Any]]]:
    """In `a[][x]=1&a[][y]=2&a[][x]=3`, a new item starts where a name comes again."""
    item: list[tuple[list[str], Any]] = []
    seen: set[tuple[str, ...]] = set()
    for path, value in entries:
        rest = tuple(path[1:])
        if rest in seen and "" not in rest:
            yield item
            item, seen = [], set()
        item.append((path[1:], value))
        seen.add(rest)
    yield item


def encode_form(fields: dict[str, Any]) -> str:
    def escaped(text: str) -> str:
        return quote(text, safe="", errors="surrogatepass")

    pairs = [pair for name, value in fields.items() for pair in _flatten(name, value)]
    return "&".join(f"{escaped(name)}={escaped(value)}" for name, value in pairs)


def _flatten(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten(f"{name}[{key}]", item)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _flatten(f"{name}[{index}]", item)
    elif value is not None:
        yield name, as_text(value)
