"""Runs from requests: each value of a `--run-from` source makes a child of the caller's run."""

import contextlib
import logging
import re
from collections import deque
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from checkvalve.core.call import Call, Caller
from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Request
from checkvalve.core.run_sources import REQUEST_META
from checkvalve.core.values import dig
from checkvalve.engine.context import Context
from checkvalve.engine.observing import Handled
from checkvalve.engine.state import keys
from checkvalve.policy.model import Api
from checkvalve.store.base import Conflict, Expect, Put
from checkvalve.wire.protocols.base import Message
from checkvalve.wire.protocols.mcp import McpMessage

log = logging.getLogger(__name__)

_LONGEST_RUN = 128
_PLAIN_NAME = re.compile(r"[\w@-]{1,48}")
_TRACE = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-")
_MEMBER = rb'"%b"\s*:\s*"(\w{0,32})"' % REQUEST_META.encode()
_STAMP = re.compile(rb",\s*%b|%b\s*,?" % (_MEMBER, _MEMBER))
_PER_REQUEST = ("request", "trace")

_CUSTOMER = re.compile(r"(?i)(x-)?(customer|tenant|user|session|conversation|thread)([-_]?id)?")
_IN_PATH = re.compile(r"/(?:customers|tenants|users)/([^/]+)")
_MANY, _RETURNING, _MOST_WATCHED = 5, 3, 1000


@dataclass(frozen=True, slots=True)
class Origin:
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


def origin_of(ctx: Context, api: Api, request: Request, message: Message, caller: Caller) -> Origin:
    """`_meta` comes first: on a shared MCP connection, the headers may be another request's."""
    meta = dig(message.entries, "0.params._meta") if isinstance(message, McpMessage) else None
    meta = meta if isinstance(meta, dict) else {}

    def carried(name: str) -> str:
        return str(meta.get(name) or ",".join(request.headers.getall(name, ())))

    trace = found[1] if (found := _TRACE.match(carried("traceparent").strip())) else ""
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
    return Origin(caller.request, trace, next(iter(names.values()), ""), lasting, meta)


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


@dataclass
class _Customers:
    """Of one run. A batch takes its customers one by one, and a service comes back to them."""

    seen: set[str] = field(default_factory=set)
    returned: set[str] = field(default_factory=set)
    last: str = ""
    answered: deque[float] = field(default_factory=lambda: deque(maxlen=_MANY))  # by a model


class _Crowds(dict[str, _Customers]):
    is_logged = False

    def __init__(self) -> None:
        self.reported: set[str] = set()

    def of(self, run: str) -> _Customers:
        if run not in self and len(self) >= _MOST_WATCHED:
            self.reported.discard(oldest := next(iter(self)))
            del self[oldest]
        return self.get(run) or self.setdefault(run, _Customers())


def watch_customers(ctx: Context, call: Call) -> None:
    """For a call that nothing has given a run of its own."""
    headers = call.request.headers
    named = [(n, v) for n, v in (*call.args.items(), *headers.items()) if _CUSTOMER.fullmatch(n)]
    found = _IN_PATH.search(call.path) or _TRACE.match(headers.get("traceparent", ""))
    field_name, value = named[0] if named else ("", found and found[1])
    if type(value) not in (str, int) or call.run in (crowds := ctx.local(_Crowds)).reported:
        return
    run, who = crowds.of(call.run), str(value)[:64]
    if who in run.seen and who != run.last:
        run.returned.add(who)
    if len(run.seen) < _MOST_WATCHED:
        run.seen.add(who)
    run.last = who
    if len(run.seen) >= _MANY and len(run.returned) >= _RETURNING:
        is_header = field_name in headers and field_name not in call.args
        _report(ctx, call.run, f"header:{field_name}" if is_header else "request")


def watch_models(ctx: Context, handled: Handled) -> None:
    """Many questions to a model at once are many conversations."""
    record = handled.record
    api = ctx.policy.apis.get(record.api) if record else None
    if (
        record
        and api
        and api.transcript
        and not ctx.dividing.conversations
        and "." not in record.run
    ):
        answered = ctx.local(_Crowds).of(record.run).answered
        answered.append(handled.ended)
        if len(answered) == _MANY and handled.started < answered[0]:
            _report(ctx, record.run, "request")


def _report(ctx: Context, run: str, source: str) -> None:
    if run in (crowds := ctx.local(_Crowds)).reported or ctx.dividing.sources:
        return
    crowds.reported.add(run)
    advice = (
        f"the run {run} seems to hold many customers' work, so they share its beliefs, loop stops "
        f"and rollback; give each a run of its own with --run-from {source}"
        + ("" if ctx.dividing.conversations else " or --conversations")
    )

    async def say_once() -> None:
        key = keys.advice(run)
        with contextlib.suppress(Conflict):
            await ctx.store.commit([Expect(key, None), Put(key, advice.encode(), ctx.keep)])
            if not crowds.is_logged:
                crowds.is_logged = True
                log.warning("%s", advice)

    ctx.background.spawn(say_once())
