"""Calls that were seen to work: in the log, a HAR file or a mitmproxy flow file."""

import base64
import contextlib
import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

from checkvalve.authoring.draft.openapi_schemas import mapping, sequence
from checkvalve.core.address import BaseUrl, plain_segments
from checkvalve.core.errors import CheckvalveError, Unreadable
from checkvalve.core.http import Bounds, Headers, Reply, Request, media_type
from checkvalve.eventlog.events import CallEvent, LoggedFacts
from checkvalve.policy.loader import load
from checkvalve.policy.model import Api
from checkvalve.policy.routes import READ_METHODS
from checkvalve.policy.sources import Source
from checkvalve.wire.payload import FORM, Payload, reply_data
from checkvalve.wire.protocols.detect import detect

_PAGE_PARTS = re.compile(r"(image|font|audio|video)/.*|.*/(html|css|(x-)?javascript|wasm)")
_OPERATION = re.compile(r"(mcp|graphql|tool) [\w./:-]+", re.ASCII)
_MOST_OPEN = 10_000


@dataclass(frozen=True)
class Seen:
    """One call that was observed to work."""

    api: str  # empty unless it is from the log
    origin: BaseUrl
    method: str
    path: str
    is_read: bool
    at: float
    args: dict[str, Any] | None  # None: they could not be read
    operation: str = ""  # such as `mcp cancel`
    reply: Any = None
    is_repeat: bool = False  # enforcement would not have sent it


def from_log(events: Iterable[CallEvent]) -> Iterator[Seen]:
    """A write counts once it is known not to have failed."""
    unsettled: dict[str, CallEvent] = {}
    for event in events:
        kind, call = event.kind, event.call
        if kind == "read" and (event.status or 0) < 400:
            yield from _of_event(event)
        elif kind == "sending" and not event.undoes and event.attempt == 1:
            unsettled[call] = event
            if len(unsettled) > _MOST_OPEN:
                del unsettled[next(iter(unsettled))]
        elif (sent := unsettled.pop(call, None)) and kind in ("applied", "unknown"):
            yield from _of_event(sent)
        elif sent and kind != "failed":
            unsettled[call] = sent


def _of_event(event: CallEvent) -> Iterator[Seen]:
    url, facts = urlsplit(event.url), event.facts or LoggedFacts()
    seen = Seen(
        api=event.api,
        origin=BaseUrl.parse(f"{url.scheme}://{url.netloc}"),
        method=event.method,
        path=url.path,
        is_read=event.kind == "read",
        at=event.at,
        args=None if facts.omitted_bytes else event.args,
        is_repeat=bool(event.shadow and event.shadow.about),
    )
    if not event.operation:
        yield seen
        return
    for operation, args in (
        (event.operation, seen.args),
        *((o.operation, o.args) for o in facts.others),
    ):
        if _OPERATION.fullmatch(operation):
            yield replace(seen, operation=operation, args=args)


def from_file(file: str) -> Iterator[Seen]:
    try:
        content = Path(file).read_bytes()
    except OSError as error:
        raise CheckvalveError(f"cannot read {file}: {error.strerror}") from None
    is_flows = re.match(rb"[0-9]+:", content)
    for request, reply, at in _flows(file, content) if is_flows else _har(file, content):
        is_page = request.method == "GET" and _PAGE_PARTS.fullmatch(media_type(reply.headers))
        is_call = request.method not in ("OPTIONS", "CONNECT") and not is_page
        is_aws = request.headers.get("Authorization", "").startswith("AWS4-")
        if is_call and not is_aws and 200 <= reply.status < 400:
            yield from _of_exchange(request, reply, at)


def _request(method: str, url: str, headers: Headers, body: bytes) -> Request:
    parts = urlsplit(url)
    origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    target = (parts.path or "/") + (parts.query and f"?{parts.query}")
    return Request(method.upper(), origin, target, headers, body)


def _flows(file: str, content: bytes) -> Iterator[tuple[Request, Reply, float]]:
    from mitmproxy import exceptions, http
    from mitmproxy.io import FlowReader

    try:
        for flow in FlowReader(io.BytesIO(content)).stream():
            if isinstance(flow, http.HTTPFlow) and flow.response:
                sent: Any = flow.request
                got: Any = flow.response
                headers = Headers(sent.headers.items())
                yield (
                    _request(sent.method, sent.pretty_url, headers, sent.raw_content or b""),
                    Reply(got.status_code, Headers(got.headers.items()), got.raw_content or b""),
                    sent.timestamp_start,
                )
    except exceptions.FlowReadException as error:
        raise CheckvalveError(f"{file} is not a whole mitmproxy flow file: {error}") from None
    except (AssertionError, AttributeError, LookupError, TypeError, ValueError, RecursionError):
        # mitmproxy's reader trusts the shape of what it has parsed.
        raise CheckvalveError(f"{file} is a damaged mitmproxy flow file") from None


def _har(file: str, content: bytes) -> Iterator[tuple[Request, Reply, float]]:
    try:
        entries = mapping(mapping(json.loads(content)).get("log")).get("entries")
    except (ValueError, RecursionError) as error:
        raise CheckvalveError(f"{file} is no HAR or mitmproxy flow file: {error}") from None
    if not isinstance(entries, list):
        raise CheckvalveError(f"{file} is no HAR file: it has no log.entries")
    for number, entry in enumerate(entries, 1):
        try:
            yield _har_entry(entry)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else "a value is malformed"
            raise CheckvalveError(f"{file}: cannot read entry {number}: {cause}") from None


def _har_entry(entry: Any) -> tuple[Request, Reply, float]:
    sent, got = entry["request"], mapping(entry.get("response"))
    posted, content = mapping(sent.get("postData")), mapping(got.get("content"))
    fields = [(field["name"], field.get("value", "")) for field in sequence(posted.get("params"))]
    if fields and not posted.get("text"):
        posted = {"text": urlencode(fields), "mimeType": FORM}
    started = entry.get("startedDateTime")
    return (
        _request(sent["method"], sent["url"], _har_headers(sent, posted), _har_body(posted)),
        Reply(int(got.get("status", 200)), _har_headers(got, content), _har_body(content)),
        datetime.fromisoformat(started).timestamp() if started else 0,
    )


def _har_headers(message: dict[str, Any], body: dict[str, Any]) -> Headers:
    headers = Headers((h["name"], str(h["value"])) for h in sequence(message.get("headers")))
    headers.popall("Content-Encoding", None)  # a HAR holds bodies decoded
    if body.get("mimeType"):
        headers["Content-Type"] = str(body["mimeType"])
    return headers


def _har_body(body: dict[str, Any]) -> bytes:
    text: str = body.get("text") or ""
    is_packed = body.get("encoding") == "base64"
    return base64.b64decode(text) if is_packed else text.encode(errors="replace")


@cache
def _bare_api() -> Api:
    return load([Source("", b"{version: 1, api: a, upstream: 'http://a'}")]).apis["a"]


def _of_exchange(request: Request, reply: Reply, at: float) -> Iterator[Seen]:
    try:
        origin = BaseUrl.parse(request.origin)
    except ValueError:  # such as data: and wss:
        return
    is_read = request.method in READ_METHODS
    seen = Seen("", origin, request.method, request.path, is_read, at, None)
    segments = plain_segments(request.path)
    operations: Any = ()
    with contextlib.suppress(Unreadable):
        payload = Payload(request, Bounds())
        if "jsonrpc" in mapping(payload.display()):
            segments = ()  # as if this were the base URL, where MCP is looked for
        elif segments[-1:] in (("mcp",), ("graphql",)):
            segments = segments[-1:]
        operations = detect(_bare_api(), segments, request, payload, Bounds()).operations
        seen = replace(seen, args=payload.inputs({"args"})["args"])
        if not operations:
            seen = replace(seen, reply=reply_data(reply, Bounds())[0])
    if not operations:
        yield seen
    for operation in operations:
        if _OPERATION.fullmatch(str(operation)):
            args = seen.args if operation.args is None else operation.args
            is_read = operation.effect == "read"
            yield replace(seen, operation=str(operation), args=args, is_read=is_read)
