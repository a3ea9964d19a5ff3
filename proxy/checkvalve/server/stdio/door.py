"""Accepts the links of `mcp run`, and sends the engine's requests for stdio APIs along them."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from aiohttp import StreamReader, web
from aiohttp.http import HttpProcessingError

from checkvalve.core import stdio
from checkvalve.core.call import Caller
from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Headers, Reply, Request
from checkvalve.core.ids import new_id
from checkvalve.core.values import compact, dig
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.build import Engine
from checkvalve.engine.errors import refusal_for
from checkvalve.engine.ports import Client, NotSent, Response, Upstream
from checkvalve.engine.send.relay import refusal_reply
from checkvalve.server.capacity.admission import Admission
from checkvalve.server.stdio import letters, messages
from checkvalve.server.stdio.link import Link, current
from checkvalve.server.stdio.messages import Whole
from checkvalve.wire.protocols.mcp import SESSION_HEADER


class StdioDoor:
    """Also the engine's upstream: what is not for a stdio API goes on to `http`."""

    engine: Engine  # it is built on this, and so set afterwards

    def __init__(self, http: Upstream) -> None:
        self._http = http
        self._links: list[Link] = []

    async def serve(
        self,
        incoming: web.BaseRequest,
        wrapper: Client,
        identify: Callable[[], Awaitable[Caller]],
        admission: Admission,
    ) -> None:
        """For as long as the link lasts. Each call is identified and admitted as over HTTP."""
        ctx, api = self.engine.context, incoming.path.removeprefix(stdio.LINK_PATH)
        server = incoming.headers.get(stdio.SERVER_HEADER, "")
        try:
            (caller := await identify()).check()
            self._check(api, server)
        except (Refusal, Unreadable) as error:
            await wrapper.send(refusal_reply(refusal_for(error), new_id("c")))
            return

        async def handle(request: Request, client: Client) -> None:
            ticket = admission.enter(await identify(), request)
            try:
                await self.engine.handle(request, caller, client)
            finally:
                admission.leave(ticket)

        route = ctx.vault.name("stdio", api, caller.agent, server)
        self._links.append(link := Link(ctx, api, server, route, wrapper, handle))
        try:
            await wrapper.begin(Reply(200, Headers({stdio.LONGEST_HEADER: str(ctx.bounds.size)})))
            await link.run(_lines(incoming.content, ctx.bounds.size + 4 * stdio.EXCERPT))
        finally:
            self._links.remove(link)
        await wrapper.end(b"")

    def _check(self, api: str, server: str) -> None:
        named = [name for name, each in self.engine.context.policy.apis.items() if each.is_stdio]
        if api not in named:
            have = f"Those that have it are {', '.join(named)}" if named else "No policy has it"
            fix = "Give its policy to the `run` or `serve` that is running, with --policies."
            raise Refusal(Verdict.BLOCKED, f"{api} is no API with `upstream: stdio`. {have}. {fix}")
        if not (server.isalnum() and server.isascii()):
            raise Unreadable("Only `checkvalve mcp run` uses this path.")

    async def open(self, request: Request, connect_timeout: float) -> Response:
        if not stdio.is_stdio(request.origin):
            return await self._http.open(request, connect_timeout)
        route, line = request.headers.get(stdio.ROUTE_HEADER), request.body
        if not route or not isinstance(line, bytes):
            raise NotSent("it has `upstream: stdio`, so only `checkvalve mcp run` reaches it")
        exchange = current.get()
        link = exchange.link if exchange and exchange.link.route == route else None
        message = messages.parse(line)
        is_own = SESSION_HEADER not in request.headers or _has_own_id(message)
        if not is_own:
            if not (exchange and link):
                raise NotSent("its `checkvalve mcp run` has ended")
            if exchange.is_cancelled:
                raise NotSent("the client has cancelled the call")
            return await link.server.pass_on(line, message, exchange.has_passed.set)
        if answer := _of_the_session(message):
            return answer
        alive = (other for other in self._links if other.route == route and not other.server.gone)
        if link := link or next(alive, None):
            return await link.server.ask(message)
        return await letters.send(self.engine.context, route, line)


def _has_own_id(message: object) -> bool:
    return str(messages.request_id(message)).startswith("checkvalve_")


def _of_the_session(message: object) -> Whole | None:
    """A stdio server has one session, which is the client's, so ours is only pretended.

    The ping asks whether an approved call can go in the client's session. Told that it cannot, the
    engine gives the call a new id, which cannot be taken for one of the client's.
    """
    match dig(message, "method"):
        case "initialize":
            result = {"protocolVersion": dig(message, "params.protocolVersion")}
            answer = {"jsonrpc": "2.0", "id": dig(message, "id"), "result": result}
            return Whole(compact(answer).encode())
        case "notifications/initialized":
            return Whole(b"", 202)
        case "ping":
            return Whole(b"", 404)
    return None


async def _lines(content: StreamReader, longest: int) -> AsyncIterator[bytes]:
    """Until the link ends. The wrapper sends no longer line, so one of those ends it too."""
    begun = bytearray()
    with contextlib.suppress(OSError, HttpProcessingError):
        while len(begun) <= longest and (piece := await content.readany()):
            *whole, rest = piece.split(b"\n")
            for part in whole:
                yield bytes(begun) + part
                begun.clear()
            begun += rest
