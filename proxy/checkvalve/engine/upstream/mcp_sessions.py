"""Checkvalve's own MCP sessions, for when the agent's is gone or is for another server."""

import json
from dataclasses import replace
from typing import Any

from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Reply, Request
from checkvalve.core.ids import digest
from checkvalve.core.values import compact, dig
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.ports import Broken, NotSent
from checkvalve.engine.turn import Turn
from checkvalve.policy.model import Api
from checkvalve.policy.requests import Read
from checkvalve.wire.protocols.base import Answer
from checkvalve.wire.protocols.mcp import SESSION_HEADER, SESSIONLESS, VERSION_HEADER, McpMessage
from checkvalve.wire.reads import CLIENT_INFO, client_headers, mcp_request, set_length

_LAST_WITH_SESSIONS = "2025-11-25"
_NO_SUCH_SESSION = (400, 404)  # the specification says 404; some servers say 400
_MOST_KEPT = 256
_TIMEOUT = 30.0


class McpSessions:
    """One is kept for each server and credential, and opened anew once it has ended."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._kept: dict[str, dict[str, str]] = {}

    async def _send(
        self, api: Api, endpoint: Request, method: str, params: dict[str, Any], **how: Any
    ) -> tuple[Reply, McpMessage]:
        request, body = mcp_request(endpoint, method, params)
        how.setdefault("timeout", _TIMEOUT)
        return await self._context.exchanges.fetch(api, request, **how), McpMessage(
            body, request.headers
        )

    async def call_tool(
        self, api: Api, endpoint: Request, read: Read, timeout: float, breaker: bool
    ) -> Answer:
        params = {"name": read.path, "arguments": read.query}
        how = {"timeout": timeout, "breaker": breaker}
        borrowed = SESSION_HEADER in endpoint.headers or VERSION_HEADER in endpoint.headers
        if borrowed:
            reply, message = await self._send(api, endpoint, "tools/call", params, **how)
        if not borrowed or (
            SESSION_HEADER in endpoint.headers and reply.status in _NO_SUCH_SESSION
        ):
            own = await self._own_session(api, endpoint)
            reply, message = await self._send(api, own, "tools/call", params, **how)
        return message.answer(reply, self._context.bounds, message.operations[0])

    async def tool_request(
        self, api: Api, endpoint: Request, read: Read
    ) -> tuple[Request, McpMessage]:
        """A write, which cannot be tried twice, and so goes to a session that is known to live."""
        try:
            if endpoint.headers.get(VERSION_HEADER, "") < SESSIONLESS:
                endpoint = await self._own_session(api, endpoint)
        except (NotSent, Broken, Unreadable) as error:
            raise Refusal(Verdict.UNAVAILABLE, f"Could not open an MCP session: {error}.") from None
        params = {"name": read.path, "arguments": read.query}
        request, body = mcp_request(endpoint, "tools/call", params)
        return request, McpMessage(body, request.headers)

    async def readdress(self, turn: Turn) -> None:
        """Moves an approved call to a session of our own, if the agent's has ended."""
        request, message = turn.call.request, turn.message
        if not isinstance(message, McpMessage) or SESSION_HEADER not in request.headers:
            return
        endpoint = replace(request, headers=client_headers(request.headers))
        try:
            if await self._is_alive(turn.api, endpoint):
                return
            own = await self._own_session(turn.api, endpoint)
        except (NotSent, Broken, Unreadable) as error:
            raise Refusal(Verdict.UNAVAILABLE, f"Could not open an MCP session: {error}.") from None
        # Other approved calls share that session, and their ids may be the same.
        entries = json.loads(compact(message.entries))
        for number, entry in enumerate(entries):
            if "method" in entry and "id" in entry:
                entry["id"] = f"{turn.call.id}-{number}"
        body = entries if message.is_batch else entries[0]
        own.headers.update({"Content-Type": "application/json"})
        turn.sent_as = replace(own, body=compact(body).encode())
        set_length(turn.sent_as)
        turn.message = McpMessage(body, own.headers)

    async def _is_alive(self, api: Api, endpoint: Request) -> bool:
        reply, _ = await self._send(api, endpoint, "ping", {})
        return reply.status not in _NO_SUCH_SESSION

    async def _own_session(self, api: Api, endpoint: Request) -> Request:
        bare = replace(endpoint, headers=endpoint.headers.copy())
        bare.headers.popall(SESSION_HEADER, None)
        version = bare.headers.popall(VERSION_HEADER, [_LAST_WITH_SESSIONS])[0]
        name = digest(bare.origin, bare.target, version, sorted(bare.headers.items()))
        session = self._kept.get(name)
        if session is None or (
            SESSION_HEADER in session and not await self._is_alive(api, _within(bare, session))
        ):
            session = await self._initialize(api, bare, version)
            if len(self._kept) >= _MOST_KEPT:
                del self._kept[next(iter(self._kept))]
            self._kept[name] = session
        return _within(bare, session)

    async def _initialize(self, api: Api, endpoint: Request, version: str) -> dict[str, str]:
        params = {"protocolVersion": version, "capabilities": {}, "clientInfo": CLIENT_INFO}
        reply, message = await self._send(api, endpoint, "initialize", params)
        responses = list(message.responses(reply, self._context.bounds).values())
        agreed = dig(responses, "0.result.protocolVersion")
        if not isinstance(agreed, str) or not agreed.isprintable():
            sessionless = {VERSION_HEADER: SESSIONLESS}
            found, probe = await self._send(
                api, _within(endpoint, sessionless), "server/discover", {}
            )
            if any("result" in r for r in probe.responses(found, self._context.bounds).values()):
                return sessionless
            raise Broken(f"{api.name} refused initialize, with status {reply.status}")
        session = {VERSION_HEADER: agreed}
        if SESSION_HEADER in reply.headers:
            session[SESSION_HEADER] = reply.headers[SESSION_HEADER]
        await self._send(api, _within(endpoint, session), "notifications/initialized", {})
        return session


def _within(endpoint: Request, session: dict[str, str]) -> Request:
    headers = endpoint.headers.copy()
    headers.update(session)
    return replace(endpoint, headers=headers)
