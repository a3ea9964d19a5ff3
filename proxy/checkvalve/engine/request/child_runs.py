"""Runs from requests: each value of a `--run-from` source makes a child of the caller's run."""

import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from checkvalve.core.call import Caller
from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Request
from checkvalve.core.run_sources import REQUEST_META
from checkvalve.core.values import dig
from checkvalve.engine.context import Context
from checkvalve.policy.model import Api
from checkvalve.wire.protocols.base import Message
from checkvalve.wire.protocols.mcp import McpMessage

_LONGEST_RUN = 128
_PLAIN_NAME = re.compile(r"[\w@-]{1,48}")
TRACE = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-")
_MEMBER = rb'"%b"\s*:\s*"(\w{0,32})"' % REQUEST_META.encode()
_STAMP = re.compile(rb",\s*%b|%b\s*,?" % (_MEMBER, _MEMBER))
_PER_REQUEST = ("request", "trace")


@dataclass(frozen=True, slots=True)
class Hints:
    """What a call says about the work that it is part of."""

    request: str = ""  # the shim's name for the request that the agent's server took
    trace: str = ""
    child: str = ""  # from the first source that the call has
    lasting: str = ""  # the same, without the sources that end with one request
    meta: dict[str, Any] = field(default_factory=dict)  # MCP's


def take_stamp(request: Request) -> str | None:
    """Takes the shim's entry out of an MCP message, and leaves every other byte as it is."""
    body = request.body
    if not isinstance(body, bytes) or REQUEST_META.encode() not in body or b'"_meta"' not in body:
        return None
    if not (found := _STAMP.search(body, body.index(b'"_meta"'))):
        return None
    request.body = body[: found.start()] + body[found.end() :]
    if "Content-Length" in request.headers:
        request.headers["Content-Length"] = str(len(request.body))
    return (found[1] or found[2] or b"").decode()


def hints_of(ctx: Context, api: Api, request: Request, message: Message, caller: Caller) -> Hints:
    """`_meta` comes first: on a shared MCP connection, the headers may be another request's."""
    meta = dig(message.entries, "0.params._meta") if isinstance(message, McpMessage) else None
    meta = meta if isinstance(meta, dict) else {}

    def carried(name: str) -> str:
        return str(meta.get(name) or ",".join(request.headers.getall(name, ())))

    trace = found[1] if (found := TRACE.match(carried("traceparent").strip())) else ""
    names: dict[str, str] = {}
    for source in ctx.dividing.sources:
        kind, _, name = source.partition(":")
        value = {"request": caller.request, "trace": trace}.get(kind, "")
        if kind == "header":
            value = request.headers.get(name, "").strip()
        elif kind == "baggage":
            pairs = (item.partition(";")[0].partition("=") for item in carried(kind).split(","))
            value = next((unquote(v.strip()) for key, _, v in pairs if key.strip() == name), "")
        if value:
            is_secret = (
                bool(name) and api.masker.mask({name: value}, parent="headers")[name] != value
            )
            names[source] = _name(ctx, value, is_secret)
    lasting = next((name for source, name in names.items() if source not in _PER_REQUEST), "")
    return Hints(caller.request, trace, next(iter(names.values()), ""), lasting, meta)


def _name(ctx: Context, value: str, is_secret: bool) -> str:
    """A dot would make one customer's run the child of another's."""
    if _PLAIN_NAME.fullmatch(value) and not is_secret:
        return value
    readable = "" if is_secret else re.sub(r"[^\w@-]", "-", value[:32]) + "-"
    return readable + ctx.vault.name("run", value)[:16]


def below(run: str, name: str) -> str:
    if len(child := f"{run}.{name}" if name else run) > _LONGEST_RUN:
        raise Unreadable(
            f"The run's name leaves no room for a child within {_LONGEST_RUN} letters."
        )
    return child
