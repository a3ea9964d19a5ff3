"""The requests that Checkvalve makes itself, in whichever protocol the policy wrote them."""

from dataclasses import replace

from checkvalve.core.address import BaseUrl
from checkvalve.core.http import Headers, Request
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.turn import Turn
from checkvalve.engine.upstream.mcp_sessions import McpSessions
from checkvalve.policy.model import Api
from checkvalve.policy.requests import Read
from checkvalve.wire.credentials import credential, key_headers, token_params
from checkvalve.wire.forms import Pairs
from checkvalve.wire.protocols.base import PLAIN, Answer, Message
from checkvalve.wire.reads import client_headers, graphql_query, http_read

_TIMEOUT = 30.0  # locks are held meanwhile


class OwnReads:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.sessions = McpSessions(context)

    async def ask(
        self, turn: Turn, api: Api, read: Read, *, timeout: float = _TIMEOUT, breaker: bool = True
    ) -> Answer:
        """Raises NotSent, Broken or Unreadable."""
        if read.method == "mcp":
            endpoint = _mcp_endpoint(turn, api)
            return await self.sessions.call_tool(api, endpoint, read, timeout, breaker)
        request, message = self._over_http(turn, api, read, "query")
        reply = await self._context.exchanges.fetch(api, request, timeout=timeout, breaker=breaker)
        return message.answer(reply, self._context.bounds, next(iter(message.operations), None))

    async def as_write(self, turn: Turn, read: Read) -> tuple[Request, Message]:
        """An undo's request, ready to be sent."""
        if read.method == "mcp":
            return await self.sessions.tool_request(turn.api, _mcp_endpoint(turn, turn.api), read)
        return self._over_http(turn, turn.api, read, "mutation")

    def _over_http(self, turn: Turn, api: Api, read: Read, kind: str) -> tuple[Request, Message]:
        base, headers, tokens = _access(turn, api)
        path, message = base.path, PLAIN
        if read.method == "graphql":
            from checkvalve.wire.protocols.graphql import GraphqlMessage  # slow to load

            path = _endpoint(turn, api, base, "graphql").partition("?")[0]
            read = replace(read, method="POST", path="", query={}, json=graphql_query(read, kind))
            message = GraphqlMessage(read.json, self._context.bounds)
        return http_read(read, base.origin, path, headers, tokens), message


def _mcp_endpoint(turn: Turn, api: Api) -> Request:
    base, headers, _ = _access(turn, api)
    return Request("POST", base.origin, _endpoint(turn, api, base, "mcp"), headers)


def credentials_of(turn: Turn) -> tuple[Headers, Pairs]:
    """The headers and parameters that say who the call's client is."""
    given, fields = turn.call.request.headers, [*turn.payload.query, *turn.payload.form]
    return client_headers(given), [] if key_headers(given) else list(
        dict(token_params(fields)).items()
    )


def _access(turn: Turn, api: Api) -> tuple[BaseUrl, Headers, Pairs]:
    """The call's credential goes only to the call's own API."""
    if api is not turn.api:
        if api.default_base is None or api.credentials is None:
            raise Refusal(Verdict.BLOCKED, f"{api.name} has no fixed host or no credentials.")
        return api.default_base, Headers(api.credentials), []
    headers, tokens = credentials_of(turn)
    fields = [*turn.payload.query, *turn.payload.form]
    if api.credentials and not credential(turn.call.request.headers, fields):
        headers.update(api.credentials)
    return turn.base, headers, tokens


def _endpoint(turn: Turn, api: Api, base: BaseUrl, protocol: str) -> str:
    """Where the call itself went, if it speaks this protocol. Otherwise the usual place."""
    operation = turn.call.operation
    if api is turn.api and operation and operation.protocol == protocol:
        return turn.call.request.target
    is_endpoint = base.path.endswith(protocol) or (protocol == "mcp" and base.path)
    return base.as_written if is_endpoint else f"{base.path}/{protocol}"
