"""MCP over streamable HTTP, revisions 2025-03-26 to 2026-07-28. The body decides."""

import base64
import contextlib
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from checkvalve.core.call import Operation
from checkvalve.core.errors import TooLarge, Unreadable
from checkvalve.core.http import Bounds, Headers, Reply, media_type
from checkvalve.core.lifecycle import State
from checkvalve.core.values import as_text, canonical, compact, dig, shown
from checkvalve.core.verdicts import Refusal
from checkvalve.policy.templates import leaves
from checkvalve.wire.compression import decompress
from checkvalve.wire.jsontext import parse_json
from checkvalve.wire.payload import Payload, json_meaning
from checkvalve.wire.protocols.base import (
    MOST_OPERATIONS,
    Answer,
    Message,
    Proof,
    Watcher,
    json_reply,
    status_proof,
)
from checkvalve.wire.protocols.jsonrpc import NEVER_RAN
from checkvalve.wire.protocols.sse import EventReader

SESSION_HEADER = "Mcp-Session-Id"
VERSION_HEADER = "MCP-Protocol-Version"
SESSIONLESS = "2026-07-28"  # and later

_TOOL_CALL = "tools/call"
_ENVELOPE = {"jsonrpc", "id", "method", "params", "result", "error"}
_NAMED_BY = {_TOOL_CALL: "name", "prompts/get": "name", "resources/read": "uri"}
# Without these no client can connect, so they pass whatever `unmatched` says.
_PROTOCOL_ONLY = (
    *("initialize", "ping", "server/discover", "logging/setLevel", "subscriptions/listen"),
    *("tools/list", "prompts/list", "resources/list", "resources/templates/list", "tasks/list"),
)
_READS = (
    *("prompts/get", "resources/read", "resources/subscribe", "resources/unsubscribe"),
    *("completion/complete", "tasks/get", "tasks/result", "tasks/update", "tasks/cancel"),
)
# The parts of `params` that differ between the rounds or attempts of one call.
_INCIDENTAL = ("_meta", "arguments", "inputResponses", "requestState")
_STORED = "application/x-checkvalve-responses"
_HEADER_MISMATCH = -32020
# Beside JSON-RPC's own: the client lacks a capability or the revision, or must sign in first.
_NEVER_RAN = (*NEVER_RAN, _HEADER_MISMATCH, -32021, -32022, -32042)
_PARSE_ERROR, _INVALID_REQUEST, _SERVER_ERROR = -32700, -32600, -32000


def is_mcp_method(method: Any) -> bool:
    named = method in (_TOOL_CALL, *_PROTOCOL_ONLY, *_READS)
    return named or (isinstance(method, str) and method.startswith("notifications/"))


class _HeaderMismatch(Unreadable):
    pass


class SessionTraffic(Message):
    """The long GET, and the DELETE that ends a session."""

    operations = (Operation("mcp", "", "read", {}, label="MCP session", plumbing=True),)


class McpMessage(Message):
    proves_by_body = True

    def __init__(self, body: Any, headers: Headers, problem: Unreadable | None = None) -> None:
        self.is_batch = isinstance(body, list)
        self.entries: list[Any] = body if self.is_batch else [body]
        self.headers = headers
        self.is_sessionless = headers.get(VERSION_HEADER, "") >= SESSIONLESS
        self.hanging_up_cancels = self.is_sessionless
        self._requests = [
            entry
            for entry in self.entries[:MOST_OPERATIONS]
            if isinstance(entry, dict) and "method" in entry and type(entry.get("id")) in (str, int)
        ]
        self._is_json = problem is None
        session = headers.get(SESSION_HEADER, "")
        self.names = [f"{session} {request['id']}" for request in self._requests]
        self.cancels = [
            f"{session} {dig(entry, 'params.requestId')}"
            for entry in self.entries[:MOST_OPERATIONS]
            if dig(entry, "method") == "notifications/cancelled"
        ]
        try:
            if problem:
                raise problem
            self._check_batch()
            self.operations = [self._operation(entry) for entry in self.entries]
            self.is_later_round = any(self._answers)
        except Unreadable as malformed:
            self.problem = malformed

    def _check_batch(self) -> None:
        if len(self.entries) > MOST_OPERATIONS:
            raise TooLarge(f"The batch has more than {MOST_OPERATIONS} messages.")
        if not self.entries:
            raise Unreadable("The JSON-RPC batch is empty.")
        if len({as_text(request["id"]) for request in self._requests}) < len(self._requests):
            raise Unreadable("Two requests in the batch have the same id.")

    def _operation(self, entry: Any) -> Operation:
        if not isinstance(entry, dict) or entry.get("jsonrpc") != "2.0" or entry.keys() - _ENVELOPE:
            raise Unreadable("The body is not a JSON-RPC 2.0 message.")
        if "method" not in entry:
            if ("result" in entry) == ("error" in entry):
                raise Unreadable("A JSON-RPC message needs a method, a result or an error.")
            return Operation("mcp", "", "read", {}, label="MCP response", plumbing=True)
        method, params = entry["method"], entry.get("params")
        params = {} if params is None else params
        if not isinstance(method, str) or not isinstance(params, dict):
            raise Unreadable("A JSON-RPC method must be text, and its params an object.")
        # Some decoders ignore case, and would take `Name` for the name.
        if len({name.casefold() for name in params}) < len(params) or any(
            name != "arguments" and name.casefold() == "arguments" for name in params
        ):
            raise Unreadable("The params have a field that differs from another only by case.")
        self._check_headers(method, params)
        if method != _TOOL_CALL:
            plumbing = method in _PROTOCOL_ONLY or method.startswith("notifications/")
            effect: Any = "read" if is_mcp_method(method) else "write"
            return Operation("mcp", "", effect, params, label=f"MCP {method}", plumbing=plumbing)
        name, arguments = params.get("name"), params.get("arguments")
        if not name or not isinstance(name, str) or not isinstance(arguments, dict | None):
            raise Unreadable("A tools/call needs the tool's name, and its arguments as an object.")
        if type(entry.get("id")) not in (str, int):
            raise Unreadable("A tools/call needs an id that is text or a whole number.")
        return Operation("mcp", name, "write", arguments or {}, slot=self._requests.index(entry))

    def _check_headers(self, method: str, params: dict[str, Any]) -> None:
        """A server, or a router before it, may act on the headers alone."""
        meta = params.get("_meta")
        version = (
            meta.get("io.modelcontextprotocol/protocolVersion") if isinstance(meta, dict) else None
        )
        stated = {"mcp-method": method, "mcp-name": params.get(_NAMED_BY.get(method, ""))}
        stated[VERSION_HEADER.lower()] = version
        for spelling, value in self.headers.items():
            name = spelling.lower()
            if name.startswith("mcp-param-"):
                # Which argument it mirrors is in the tool's schema, which we may never have seen.
                agrees = _header_text(value) in set(map(as_text, leaves(params.get("arguments"))))
            else:
                agrees = stated.get(name) is None or _header_text(value) == stated[name]
            if not agrees:
                raise _HeaderMismatch(f"The header {spelling[:100]} disagrees with the body.")

    @property
    def _answers(self) -> list[Any]:
        return [(request.get("params") or {}).get("inputResponses") for request in self._requests]

    def meaning(self, payload: Payload, ignore: Sequence[str]) -> Any:
        asked = self._asked(payload, ignore)
        return [*asked, json_meaning(self._answers, ())] if self.is_later_round else asked

    def released_meaning(self, payload: Payload, ignore: Sequence[str]) -> Any:
        return self._asked(payload, ignore) if self.is_later_round else None

    def _asked(self, payload: Payload, ignore: Sequence[str]) -> list[Any]:
        said: list[Any] = []
        for entry, operation in zip(self.entries, self.operations, strict=True):
            if operation.name:
                rest = {k: v for k, v in entry["params"].items() if k not in _INCIDENTAL}
                said.append([json_meaning(rest, ()), json_meaning(operation.args, ignore)])
            else:
                said.append(json_meaning(entry, ["id"]))
        return [payload.query_meaning(), "mcp", self.is_batch, said]

    def _envelope(self, responses: list[Any]) -> Any:
        return responses if self.is_batch else responses[0]

    def refusal(self, refusal: Refusal, text: str) -> Reply:
        code = _INVALID_REQUEST if self._is_json else _PARSE_ERROR
        error = {"code": code if self.problem else _SERVER_ERROR, "message": text}
        error["data"] = {"verdict": refusal.verdict}
        if not self._requests:
            return json_reply({"jsonrpc": "2.0", "id": None, "error": error}, refusal.status)
        if isinstance(self.problem, _HeaderMismatch):
            error["code"] = _HEADER_MISMATCH
        # The revision has a status of its own for this, and a client signs in again only on a 401.
        if error["code"] == _HEADER_MISMATCH or refusal.status == 401:
            errors = [{"jsonrpc": "2.0", "id": r["id"], "error": error} for r in self._requests]
            return json_reply(self._envelope(errors), refusal.status)
        result = {
            "content": [{"type": "text", "text": text}],
            "isError": True,
            "resultType": "complete",
        }
        responses = [
            {"jsonrpc": "2.0", "id": request["id"]}
            | ({"result": result} if request["method"] == _TOOL_CALL else {"error": error})
            for request in self._requests
        ]
        # 200: with any other status, clients lose the message.
        return json_reply(self._envelope(responses))

    def _collect(self, data: Any, found: dict[str, Any]) -> bool:
        """Notes the responses to our requests, and says whether all have come."""
        wanted = {as_text(request["id"]) for request in self._requests}
        for entry in data if isinstance(data, list) else [data]:
            is_response = isinstance(entry, dict) and "method" not in entry
            if is_response and as_text(entry.get("id")) in wanted:
                found[as_text(entry["id"])] = entry
        return len(found) == len(wanted)

    def responses(self, reply: Reply, bounds: Bounds) -> dict[str, Any]:
        """By id. Raises Unreadable."""
        reply = self.from_store(reply)
        content = decompress(reply.body, reply.headers, bounds.size)
        found: dict[str, Any] = {}
        for text in EventReader().feed(content) if _is_stream(reply) else [content]:
            with contextlib.suppress(Unreadable):
                self._collect(parse_json(text.decode(errors="replace"), bounds.depth), found)
        return found

    def watcher(self, head: Reply) -> Watcher | None:
        if not _is_stream(head) or not self._requests:
            return None
        reader, found = EventReader(), dict[str, Any]()

        def is_complete(piece: bytes) -> bool:
            for text in reader.feed(piece):
                with contextlib.suppress(ValueError, RecursionError):
                    self._collect(json.loads(text), found)
            return self._collect([], found)

        return is_complete

    def last_words(self, sent: Reply | None, refusal: Reply) -> bytes | None:
        if sent:
            reader = EventReader()
            reader.feed(sent.body)
            if reader.has_ids:  # it was closed on purpose, and the client will resume it
                return b""
        return b"\n\nevent: message\ndata: " + refusal.body + b"\n\n"

    def answer(self, reply: Reply, bounds: Bounds, operation: Operation | None) -> Answer:
        response = None
        if operation and operation.slot is not None:
            response = self.responses(reply, bounds).get(
                as_text(self._requests[operation.slot]["id"])
            )
        if response is None:
            return replace(
                super().answer(reply, bounds, operation), error=True, is_data=False, absent=False
            )
        result = response.get("result")
        if not isinstance(result, dict):
            return Answer(reply, response.get("error"), error=True)
        body, is_json = _tool_output(result, bounds)
        error = bool(result.get("isError"))
        is_data = is_json and not error and result.get("resultType", "complete") == "complete"
        return Answer(reply, body, error, is_data, body)

    def proof(self, head: Reply, whole: Reply | None, bounds: Bounds) -> Proof:
        by_status = status_proof(head.status)
        if by_status.state is not State.APPLIED or not self._requests:
            return by_status
        if whole is None:
            return Proof(State.UNKNOWN, "its reply broke off, or is too large to inspect")
        found = self.responses(whole, bounds)
        writes = [request for request in self._requests if request["method"] == _TOOL_CALL]
        proofs = [_proof(found.get(as_text(r["id"]))) for r in writes or self._requests]
        if len({proof.state for proof in proofs}) == 1:
            return replace(proofs[0], task="") if self.is_batch else proofs[0]
        return Proof(State.UNKNOWN, "only some calls of the batch succeeded")

    def to_store(self, reply: Reply, bounds: Bounds) -> Reply:
        """Only the responses, in the order of the requests: no progress, id or session."""
        found = self.responses(reply, bounds)
        if not self._requests or len(found) < len(self._requests):
            reply = replace(reply, headers=reply.headers.copy())
            reply.headers.popall(SESSION_HEADER, None)
            return reply
        return _stored([found[as_text(request["id"])] for request in self._requests])

    def from_store(self, reply: Reply) -> Reply:
        stored = _stored_responses(reply)
        if not stored or len(stored) != len(self._requests):
            return reply
        responses = []
        for request, response in zip(self._requests, stored, strict=True):
            if self.is_sessionless and isinstance(response.get("result"), dict):
                response["result"].setdefault("resultType", "complete")
            responses.append({**response, "id": request["id"]})
        return json_reply(self._envelope(responses))

    def summarised(self, reply: Reply, value: Any) -> Reply:
        return self.from_store(self.reply_of(value))

    def reply_of(self, item: Any) -> Reply:
        result: dict[str, Any] = {"content": [{"type": "text", "text": compact(item)}]}
        if isinstance(item, dict):
            result["structuredContent"] = item
        return stored_response({"result": result})


def stored_response(response: dict[str, Any]) -> Reply:
    """From a result or an error, for whichever request comes to ask."""
    return _stored([{"jsonrpc": "2.0", **response}])


def _stored(responses: list[Any]) -> Reply:
    return Reply(200, Headers({"Content-Type": _STORED}), compact(responses).encode())


def _stored_responses(reply: Reply) -> list[dict[str, Any]]:
    """An upstream can use our label too, so the label alone proves nothing about the shape."""
    if media_type(reply.headers) == _STORED:
        with contextlib.suppress(ValueError, RecursionError):
            found = json.loads(reply.body)
            if isinstance(found, list) and all(isinstance(item, dict) for item in found):
                return found
    return []


def _is_stream(reply: Reply) -> bool:
    return media_type(reply.headers) == "text/event-stream"


def _header_text(value: str) -> str | None:
    if not (value.startswith("=?base64?") and value.endswith("?=")):
        return value
    try:
        return base64.b64decode(value[9:-2], validate=True).decode()
    except ValueError:
        return None


def _tool_output(result: dict[str, Any], bounds: Bounds) -> tuple[Any, bool]:
    """The structured result, else the text as JSON, else the text; and whether it is JSON."""
    blocks = result.get("content") if isinstance(result.get("content"), list) else []
    text = "\n".join(
        str(b.get("text")) for b in blocks or () if isinstance(b, dict) and "text" in b
    )
    structured = result.get("structuredContent")
    # The Python SDK wraps a tool's text as {"result": text}, which adds nothing.
    if structured is not None and canonical(structured) != canonical({"result": text}):
        return structured, True
    try:
        return parse_json(text, bounds.depth), True
    except Unreadable:
        return text, False


def _proof(response: Any) -> Proof:
    if response is None:
        return Proof(State.UNKNOWN, "its reply held no result")
    result, error = response.get("result"), response.get("error")
    if not isinstance(result, dict):
        never_ran = isinstance(error, dict) and error.get("code") in _NEVER_RAN
        return Proof(State.FAILED if never_ran else State.UNKNOWN, f"the error {shown(error)}")
    if result.get("resultType") == "input_required":
        return Proof(State.FAILED, "it needs input from the client first", continues=True)
    task = result if result.get("resultType") == "task" else result.get("task")
    if isinstance(task_id := dig(task, "taskId"), str):
        return Proof(State.APPLIED, task=task_id)
    if result.get("isError"):
        said = shown(_tool_output(result, Bounds())[0])
        return Proof(State.UNKNOWN, f"the tool reported the error {said}", quiet=True)
    return Proof(State.APPLIED)
