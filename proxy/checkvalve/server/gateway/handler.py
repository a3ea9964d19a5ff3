"""The gateway: hands each request to the engine, from its own port or from the interceptor."""

import contextlib
import functools

from aiohttp import web

from checkvalve.core import codec, stdio
from checkvalve.core.call import DEFAULT_AGENT, Caller
from checkvalve.core.errors import StoreError, Unreadable
from checkvalve.core.http import Headers, Reply, Request
from checkvalve.core.ids import new_id
from checkvalve.core.run_sources import REQUEST_HEADER
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.admin.runs import beliefs_of
from checkvalve.engine.admin.tokens import Tokens
from checkvalve.engine.build import Engine
from checkvalve.engine.errors import refusal_for
from checkvalve.engine.observing import Handled
from checkvalve.engine.request.identity import identify
from checkvalve.engine.request.routing import find_route
from checkvalve.engine.send.relay import refusal_reply
from checkvalve.eventlog import events
from checkvalve.policy.redactor import Redactor
from checkvalve.server.capacity.admission import Admission
from checkvalve.server.capacity.connections import OpenConnections
from checkvalve.server.gateway import pages
from checkvalve.server.gateway.client import HttpClient
from checkvalve.server.gateway.launching import Launching
from checkvalve.server.gateway.rewriting import GatewayClient, is_authorization
from checkvalve.server.gateway.upstream import HttpUpstream, wire_headers
from checkvalve.server.note import (
    AGENT_HEADER,
    CHALLENGE,
    NO_TOKEN,
    NOTE_HEADER,
    RUN_HEADER,
    TOKEN_HEADER,
    Note,
)
from checkvalve.server.proxy.destinations import own_port_refusal
from checkvalve.server.stdio.door import StdioDoor
from checkvalve.wire.payload import Payload

STATE_PATH = "/_checkvalve/state"


class Gateway:
    def __init__(
        self,
        engine: Engine,
        upstream: HttpUpstream,
        note_secret: str,
        tokens: Tokens | None,
        admission: Admission,
        connections: OpenConnections,
        links: StdioDoor,
        launching: Launching,
    ) -> None:
        """With `tokens`, every request needs one."""
        self._engine = engine
        self._upstream = upstream
        self._note_secret = note_secret
        self._tokens = tokens
        self._admission = admission
        self._connections = connections
        self._links = links
        self._launching = launching
        self.active = self.websockets = 0  # the link of `mcp run` lasts as a WebSocket does

    async def public(self, incoming: web.BaseRequest) -> web.StreamResponse:
        token = incoming.headers.get(TOKEN_HEADER, "")
        return await self._serve(incoming, Note(incoming.remote or "", token=token))

    async def private(self, incoming: web.BaseRequest) -> web.StreamResponse:
        if not (note := Note.decode(incoming.headers.get(NOTE_HEADER, ""), self._note_secret)):
            refusal = own_port_refusal()
            note = Note("", refusal=(refusal.verdict, refusal.reason))
        return await self._serve(incoming, note)

    async def _serve(self, incoming: web.BaseRequest, note: Note) -> web.StreamResponse:
        headers = wire_headers(incoming.raw_headers)
        request = Request(incoming.method, note.origin, incoming.raw_path, headers)
        client = HttpClient(incoming, self._upstream)
        is_link = not note.origin and request.path.startswith(stdio.LINK_PATH)
        if not note.origin and not is_link:
            client = GatewayClient(incoming, self._upstream, self._engine.context, request)
        if incoming.body_exists:
            request.body = client.body()
        connection, ticket = incoming.transport, None
        if connection:
            self._connections.call_began(connection)
        self.active += 1
        upgrade = "websocket" in incoming.headers.get("Upgrade", "").lower()
        self.websockets += upgrade or is_link
        try:
            if isinstance(client, GatewayClient) and await self._sends_browser_on(incoming, client):
                return client.response or web.Response(status=499)
            caller = await self._identify(incoming, note)
            if not self._tokens:
                pages.check(incoming, note.origin)
            # Refusing the interceptor's question would close tunnels whose token is good.
            ticket = None if note.question else self._admission.enter(caller, request)
            if isinstance(client, GatewayClient):
                await client.translate()
        except Exception as error:
            await self._turn_away(refusal_for(error), request, note, client)
        else:
            if ticket and ticket.must_queue:
                await ticket.queue()
            if note.question:
                if note.visit:
                    await self._log_visit(caller, *note.visit)
                await client.send(Reply(204, Headers()))
            elif not note.origin and request.path == STATE_PATH and request.method == "GET":
                await client.send(await self._state(request, caller))
            elif not note.origin and self._launching.answers(request):
                await client.send(await self._for_run(request, caller))
            elif is_link:
                again = functools.partial(self._identify, incoming, note)
                await self._links.serve(incoming, client, again, self._admission)
            else:
                await self._engine.handle(request, caller, client, websocket=upgrade)
        finally:
            self.active -= 1
            self.websockets -= upgrade or is_link
            if ticket:
                self._admission.leave(ticket)
            if connection:
                self._connections.call_ended(connection)
        # With no response, the agent has left.
        return web.Response(status=499) if client.response is None else client.response

    async def _log_visit(self, caller: Caller, origin: str, verdict: str) -> None:
        ctx = self._engine.context
        agent, run, host = Redactor(ctx.policy).fields([caller.agent, caller.run, origin])
        event = events.OperatorEvent(
            kind=events.UNKNOWN_HOST,
            at=ctx.store.now(),
            agent=agent,
            run=run,
            host=host,
            verdict=verdict,
        )
        append = events.of_operator(event, events.HOSTS)
        await ctx.background.persist(lambda: ctx.store.commit([append]))

    async def _sends_browser_on(self, incoming: web.BaseRequest, client: GatewayClient) -> bool:
        """A person signs in at the upstream itself. Nothing is sent from here."""
        if incoming.headers.get("Sec-Fetch-Mode") != "navigate" or not is_authorization(incoming):
            return False
        await client.redirect_to_upstream()
        return True

    async def _turn_away(
        self, refusal: Refusal, request: Request, note: Note, client: HttpClient
    ) -> None:
        """The engine never sees the request, and the store is spared it."""
        await client.send(_refusal(refusal, self._dialect(request, note)))
        if not note.question:
            now = self._engine.context.store.now()
            handled = Handled(request.headers, None, refusal.verdict, refusal.status, now, now)
            for observer in self._engine.observers:
                observer(handled)

    async def _identify(self, incoming: web.BaseRequest, note: Note) -> Caller:
        agent, _, run = note.user.partition("+")
        agent = agent or incoming.headers.get(AGENT_HEADER, "")
        if self._tokens:
            if not note.token:
                raise Refusal(Verdict.BLOCKED, NO_TOKEN, status=407 if note.can_challenge else 403)
            grant = await self._tokens.verify(note.token)
            if not grant or grant.kind != "agent" or agent not in ("", grant.name):
                reason = "The token is not this agent's, or it has expired or been revoked."
                raise Refusal(Verdict.BLOCKED, reason)
            agent = grant.name
        if note.refusal:
            raise Refusal(Verdict(note.refusal[0]), note.refusal[1])
        named, stamp = (incoming.headers.get(name, "") for name in (RUN_HEADER, REQUEST_HEADER))
        is_derived = bool(run and named and named != run)
        if is_derived and not named.startswith(f"{run}."):
            named = f"{run}.{named}"
        return Caller(agent or DEFAULT_AGENT, named or run or None, note.address, stamp, is_derived)

    def _dialect(self, request: Request, note: Note) -> str:
        if not note.refusal:
            with contextlib.suppress(Refusal):
                return find_route(self._engine.context.policy, request).api.dialect
        return "generic"

    async def _for_run(self, request: Request, caller: Caller) -> Reply:
        try:
            return await self._launching.reply(request, caller)
        except (Refusal, Unreadable, StoreError) as error:
            return _refusal(refusal_for(error))

    async def _state(self, request: Request, caller: Caller) -> Reply:
        ctx = self._engine.context
        try:
            caller.check()
            if caller.run is None and caller.agent == DEFAULT_AGENT:
                raise Unreadable(f"Name yourself with {AGENT_HEADER} and {RUN_HEADER}.")
            payload = Payload(request, ctx.bounds)
            _, run, *_ = await identify(ctx, None, request.headers, payload, caller)
            resources = await beliefs_of(ctx, run, caller.agent)
        except (Unreadable, StoreError) as error:
            return _refusal(refusal_for(error))
        body = codec.encode({"agent": caller.agent, "run": run, "resources": resources})
        headers = Headers({"Content-Type": "application/json", "Cache-Control": "no-store"})
        return Reply(200, headers, body)


def _refusal(refusal: Refusal, dialect: str = "generic") -> Reply:
    reply = refusal_reply(refusal, new_id("c"), dialect)
    if refusal.status == 407:
        reply.headers.update(CHALLENGE)
    return reply
