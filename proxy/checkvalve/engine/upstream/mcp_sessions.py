"""Checkvalve's own MCP sessions, for when the agent's is gone or is for another server."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Reply, Request
from checkvalve.core.ids import digest
from checkvalve.core.values import compact, dig
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.ports import Broken, NotSent
from checkvalve.engine.stages import Matched
from checkvalve.engine.upstream import exchanges
from checkvalve.policy.model import Api
from checkvalve.policy.requests import Read
from checkvalve.wire.protocols.base import Answer
from checkvalve.wire.protocols.mcp import SESSION_HEADER, SESSIONLESS, VERSION_HEADER, McpMessage
from checkvalve.wire.reads import CLIENT_INFO, client_headers, mcp_request, set_length

_LAST_WITH_SESSIONS = "2025-11-25"
_NO_SUCH_SESSION = (400, 404)  # the specification says 404; some servers say 400
_MOST_KEPT = 256
_TIMEOUT = 30.0


class _Sessions(dict[str, dict[str, str]]):
    """The headers of one for each server and credential. It is opened anew once it has ended."""


async def _send(
    ctx: Context,
    api: Api,
    endpoint: Request,
    method: str,
    params: dict[str, Any],
    timeout: float = _TIMEOUT,
    breaker: bool = True,
) -> tuple[Reply, McpMessage]:
    request, body = mcp_request(endpoint, method, params)
    reply = await exchanges.fetch(ctx, api, request, timeout, breaker)
    return reply, McpMessage(body, request.headers)


async def call_tool(
    ctx: Context, api: Api, endpoint: Request, read: Read, timeout: float, breaker: bool
) -> Answer:
    params = {"name": read.path, "arguments": read.query}
    reply, message = await _ask(ctx, api, endpoint, "tools/call", params, timeout, breaker)
    return message.answer(reply, ctx.bounds, message.operations[0])


async def result_of(
    ctx: Context, api: Api, endpoint: Request, method: str, params: dict[str, Any]
) -> Any:
    reply, message = await _ask(ctx, api, endpoint, method, params, _TIMEOUT, breaker=False)
    return dig(list(message.responses(reply, ctx.bounds).values()), "0.result")


async def _ask(
    ctx: Context,
    api: Api,
    endpoint: Request,
    method: str,
    params: dict[str, Any],
    timeout: float,
    breaker: bool,
) -> tuple[Reply, McpMessage]:
    """In the agent's session, while that lasts."""
    asked = method, params, timeout, breaker
    in_session = SESSION_HEADER in endpoint.headers
    borrowed = in_session or VERSION_HEADER in endpoint.headers
    if borrowed:
        reply, message = await _send(ctx, api, endpoint, *asked)
    if not borrowed or (in_session and reply.status in _NO_SUCH_SESSION):
        reply, message = await _send(ctx, api, await _own_session(ctx, api, endpoint), *asked)
    return reply, message


@contextlib.contextmanager
def _opening() -> Iterator[None]:
    try:
        yield
    except (NotSent, Broken, Unreadable) as error:
        raise Refusal(Verdict.UNAVAILABLE, f"Could not open an MCP session: {error}.") from None


async def tool_request(
    ctx: Context, api: Api, endpoint: Request, read: Read
) -> tuple[Request, McpMessage]:
    """A write cannot be tried twice, and so goes to a session that is known to live."""
    if endpoint.headers.get(VERSION_HEADER, "") < SESSIONLESS:
        with _opening():
            endpoint = await _own_session(ctx, api, endpoint)
    request, body = mcp_request(
        endpoint, "tools/call", {"name": read.path, "arguments": read.query}
    )
    return request, McpMessage(body, request.headers)


async def readdressed(ctx: Context, matched: Matched) -> Matched:
    """An approved call, moved to a session of our own if the agent's has ended."""
    request, message = matched.call.request, matched.message
    if not isinstance(message, McpMessage) or SESSION_HEADER not in request.headers:
        return matched
    endpoint = replace(request, headers=client_headers(request.headers))
    with _opening():
        if await _is_alive(ctx, matched.api, endpoint):
            return matched
        own = await _own_session(ctx, matched.api, endpoint)
    # Other approved calls share that session, and their ids may be the same.
    entries = json.loads(compact(message.entries))
    for number, entry in enumerate(entries):
        if "method" in entry and "id" in entry:
            entry["id"] = f"{matched.call.id}-{number}"
    body = entries if message.is_batch else entries[0]
    own.headers["Content-Type"], own.body = "application/json", compact(body).encode()
    set_length(own)
    return replace(matched, sent_as=own, message=McpMessage(body, own.headers))


async def _is_alive(ctx: Context, api: Api, endpoint: Request) -> bool:
    reply, _ = await _send(ctx, api, endpoint, "ping", {})
    return reply.status not in _NO_SUCH_SESSION


async def _own_session(ctx: Context, api: Api, endpoint: Request) -> Request:
    bare, kept = _within(endpoint, {}), ctx.local(_Sessions)
    bare.headers.popall(SESSION_HEADER, None)
    version = bare.headers.popall(VERSION_HEADER, [_LAST_WITH_SESSIONS])[0]
    name = digest(bare.origin, bare.target, version, sorted(bare.headers.items()))
    session = kept.get(name)
    if session is None or (
        SESSION_HEADER in session and not await _is_alive(ctx, api, _within(bare, session))
    ):
        session = await _initialize(ctx, api, bare, version)
        if len(kept) >= _MOST_KEPT:
            del kept[next(iter(kept))]
        kept[name] = session
    return _within(bare, session)


async def _initialize(ctx: Context, api: Api, endpoint: Request, version: str) -> dict[str, str]:
    params = {"protocolVersion": version, "capabilities": {}, "clientInfo": CLIENT_INFO}
    reply, message = await _send(ctx, api, endpoint, "initialize", params)
    agreed = dig(list(message.responses(reply, ctx.bounds).values()), "0.result.protocolVersion")
    if not isinstance(agreed, str) or not agreed.isprintable():
        sessionless = {VERSION_HEADER: SESSIONLESS}
        found, probe = await _send(ctx, api, _within(endpoint, sessionless), "server/discover", {})
        if any("result" in r for r in probe.responses(found, ctx.bounds).values()):
            return sessionless
        raise Broken(f"{api.name} refused initialize, with status {reply.status}")
    session = {VERSION_HEADER: agreed}
    if SESSION_HEADER in reply.headers:
        session[SESSION_HEADER] = reply.headers[SESSION_HEADER]
    await _send(ctx, api, _within(endpoint, session), "notifications/initialized", {})
    return session


def _within(endpoint: Request, session: dict[str, str]) -> Request:
    headers = endpoint.headers.copy()
    headers.update(session)
    return replace(endpoint, headers=headers)
