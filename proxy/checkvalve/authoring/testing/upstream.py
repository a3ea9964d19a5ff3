"""An upstream that gives a script's replies, and notes what reaches it."""

import asyncio
import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from checkvalve.authoring.testing.requests import Line
from checkvalve.core.address import BaseUrl, Segments, plain_segments
from checkvalve.core.call import Operation
from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Bounds, Headers, Reply, Request
from checkvalve.core.values import as_text, compact, dig
from checkvalve.engine.ports import Broken, NotSent, Response
from checkvalve.engine.request.routing import find_route
from checkvalve.policy.model import Policy
from checkvalve.policy.routes import Router
from checkvalve.policy.templates import map_leaves
from checkvalve.wire.forms import encode_form
from checkvalve.wire.payload import Payload
from checkvalve.wire.protocols.base import PLAIN, Message
from checkvalve.wire.protocols.detect import detect
from checkvalve.wire.protocols.mcp import McpMessage
from checkvalve.wire.protocols.tool import result_reply

# Tells the agent's calls from Checkvalve's own requests, which never copy this header.
MARK = "X-Request-Id"
NOW = "$now"
NO_REPLY = "no reply is given for"

_NOT_BODY = ("$status", "$headers", "$body", "$text", "$events", "$error")

Replies = dict[Line, Any]


@dataclass(frozen=True)
class Arrival:
    """A request as the upstream reads it; one for each operation in it."""

    api: str
    request: Request
    segments: Segments | None  # below the API's base URL
    operation: Operation | None
    fields: dict[str, Any]  # of its query and body

    def fits(self, line: Line) -> bool:
        segments = self.segments
        if line.origin:
            if BaseUrl.parse(line.origin).site != BaseUrl.parse(self.request.origin).site:
                return False
            segments = plain_segments(self.request.path)
        router: Router[None] = Router()
        router.add(line.pattern, None)
        return (
            line.api in ("", self.api)
            and bool(router.find(self.request.method, segments, self.operation))
            and all(self._has(line, name, value) for name, value in line.fields.items())
        )

    @property
    def args(self) -> dict[str, Any]:
        own = self.operation.args if self.operation else None
        return self.fields if own is None else own

    def _has(self, line: Line, name: str, value: str) -> bool:
        args = self.args if line.operation else self.fields
        given = args.get(name, dig(args, name.replace("]", "").replace("[", ".")))
        return isinstance(given, str | int | float) and as_text(given) == value

    def __str__(self) -> str:
        """As a key of `upstream` would name it."""
        if self.operation and self.operation.name:
            return f"{self.operation}?{encode_form(self.args)}".rstrip("?")
        path = self.request.path if self.segments is None else "/" + "/".join(self.segments)
        return f"{self.request.method} {path}"


@dataclass
class Planned:
    """What a step says of its own call."""

    replies: list[Any] = field(default_factory=list)  # its `reply`, if it has one
    changes: Replies = field(default_factory=dict)
    on_arrival: Callable[[], None] | None = None


class Whole:
    def __init__(self, reply: Reply) -> None:
        self.head, self._left = replace(reply, body=b""), reply.body

    async def read(self) -> bytes:
        piece, self._left = self._left, b""
        return piece

    def close(self) -> None:
        return


class ScriptedUpstream:
    def __init__(self, policy: Policy, replies: Replies, now: Callable[[], float]) -> None:
        self._policy = policy
        self._now = now
        self._replies: Replies = {}
        self.planned: dict[str, Planned] = {}  # by mark
        self.arrived: list[Arrival] = []
        self.unanswered: list[Arrival] = []
        self.set(replies)

    def set(self, replies: Replies) -> None:
        for line, reply in replies.items():
            self._replies.pop(line, None)  # the later of two equally exact ones counts
            self._replies[line] = self._stamped(reply)

    def edit(self, changes: Replies) -> None:
        self.set({line: _merged(self._replies.get(line), new) for line, new in changes.items()})

    def _stamped(self, reply: Any) -> Any:
        return map_leaves(reply, lambda leaf: int(self._now()) if leaf == NOW else leaf)

    async def open(self, request: Request, connect_timeout: float) -> Response:
        message, arrivals = self.read(request)
        first, planned = arrivals[0], self.planned.get(request.headers.get(MARK, ""))
        given = self._stamped(planned.replies) if planned else []
        if not given and (lines := [line for line in self._replies if first.fits(line)]):
            line = max(reversed(lines), key=_exactness)
            given, message = [self._replies[line]], message if line.operation else PLAIN
        if not given and not planned and not (first.operation and first.operation.plumbing):
            self.unanswered.append(first)
            raise NotSent(f"{NO_REPLY} {first}")
        reply = given[0] if given else {}
        if reply == "down":
            raise NotSent("the test has it down")
        self.arrived += arrivals
        if planned:
            self.edit(planned.changes)
            if planned.on_arrival:
                planned.on_arrival()
        if reply == "silent":
            await asyncio.Event().wait()
        if reply == "lost":
            raise Broken("the connection was closed")
        return Whole(_rendered(reply, message))

    def read(self, request: Request) -> tuple[Message, list[Arrival]]:
        route = find_route(self._policy, replace(request, headers=request.headers.copy()))
        segments = route.base.below(plain_segments(request.path))
        payload, args = Payload(request, Bounds()), {}
        with contextlib.suppress(Unreadable):
            args = payload.inputs(())["args"]
        message = detect(route.api, segments, request, payload, Bounds())
        if message.is_guess or message.problem:
            message = PLAIN
        operations: list[Operation | None] = [*message.operations] or [None]
        return message, [Arrival(route.api.name, request, segments, o, args) for o in operations]


def _exactness(line: Line) -> tuple[Any, ...]:
    wildcards = line.name.count("{") + line.name.count("*") + (line.method == "ANY")
    return "...}" not in line.name, -wildcards, len(line.fields), bool(line.api or line.origin)


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {name: _merged(old.get(name), value) for name, value in new.items()}


def _rendered(reply: Any, message: Message) -> Reply:
    if not isinstance(reply, dict):
        reply = {"$status" if isinstance(reply, int | float) else "$body": reply}
    status = int(reply.get("$status", 200))
    value = reply.get("$body", {k: v for k, v in reply.items() if k not in _NOT_BODY})
    protocol = message.operations[0].protocol if message.operations and status < 300 else ""
    if "$events" in reply:
        kind = "text/event-stream"
        text = "".join(f"data: {as_text(event)}\n\n" for event in reply["$events"])
    elif protocol == "mcp" and isinstance(message, McpMessage):
        kind, text = "application/json", compact(_mcp_responses(message, reply, value))
    elif "$text" in reply:
        kind, text = "text/plain", reply["$text"]
    elif protocol == "graphql":
        data = {"data": {operation.slot[1]: value for operation in message.operations}}
        errors = {"errors": [{"message": reply.get("$error")}]}
        kind, text = "application/json", compact(errors if "$error" in reply else data)
    else:
        error = {"error": reply["$error"]} if "$error" in reply else None
        kind, text = "application/json", compact(error or value)
    body = b"" if status in (204, 304) else text.encode(errors="replace")
    headers = Headers({"Content-Type": kind, "Content-Length": str(len(body))})
    headers.update({name: as_text(given) for name, given in reply.get("$headers", {}).items()})
    return Reply(status, headers, body)


def tool_result(reply: Any) -> Reply | None:
    """What a tool gave that the agent ran itself. None if the model never hears of it."""
    if reply in ("lost", "silent", "down"):
        return None
    reply = reply if isinstance(reply, dict) else {"$body": reply}
    value = reply.get("$body", {k: v for k, v in reply.items() if k not in _NOT_BODY})
    text = reply.get("$error", reply.get("$text", compact(value)))
    return result_reply(text, is_error="$error" in reply)


def _mcp_responses(message: McpMessage, reply: dict[str, Any], value: Any) -> Any:
    text = reply.get("$error", reply.get("$text", json.dumps(value)))
    result = {"content": [{"type": "text", "text": text}], "isError": "$error" in reply}
    responses = []
    for entry in message.entries:
        own = {"protocolVersion": dig(entry, "params.protocolVersion")}
        is_start = entry.get("method") == "initialize"
        responses.append(
            {"jsonrpc": "2.0", "id": entry.get("id"), "result": own if is_start else result}
        )
    return responses if message.is_batch else responses[0]
