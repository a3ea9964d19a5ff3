"""The admin API. Everything but the health checks and the console's files needs a token.

The admin token opens every route, a reviewer's opens the queue, and an agent's opens none.
"""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import yaml
from aiohttp import web

from checkvalve.core.errors import NotFound, StoreChanged, StoreError, UsageError, WrongState
from checkvalve.core.launching import GATEWAY_PORT_HEADER
from checkvalve.engine.admin import runs
from checkvalve.engine.admin.review import Review
from checkvalve.engine.admin.tokens import NoSuchToken, Tokens
from checkvalve.engine.build import Engine
from checkvalve.engine.recovery import Recovery
from checkvalve.server.admin.access import Access, AgentsToken, NotAllowed, UnknownToken
from checkvalve.server.admin.console.routes import ConsoleRoutes, add_browser_headers
from checkvalve.server.admin.fields import as_json, body_fields, check_query, unix_time
from checkvalve.server.admin.log import LogRoutes
from checkvalve.server.admin.operations import OperationRoutes
from checkvalve.server.admin.queue import QueueRoutes
from checkvalve.server.admin.sessions import Sessions
from checkvalve.server.admin.tokens import TokenRoutes
from checkvalve.server.admin.tools import tool_routes

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


_ERRORS: dict[type[Exception], int] = {
    UsageError: 400,
    UnknownToken: 401,
    NotAllowed: 403,
    NotFound: 404,
    NoSuchToken: 404,
    WrongState: 409,
    StoreError: 503,
}


class Admin:
    def __init__(
        self,
        engine: Engine,
        recovery: Recovery,
        tokens: Tokens,
        token: str,
        about: dict[str, Any],
        stop: asyncio.Event,
    ) -> None:
        self._context = engine.context
        self._review = Review(engine.context)
        self._operations = OperationRoutes(engine)
        self._log = LogRoutes(engine)
        self._recovery = recovery
        self._tokens = tokens
        sessions = Sessions(engine.context)
        self._access = Access(token, tokens, sessions)
        self._console = ConsoleRoutes(engine, sessions)
        self._about = about
        self._stop = stop
        self._attached: list[web.Request] = []

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard])
        app.on_response_prepare.append(add_browser_headers)
        app.add_routes(
            [
                web.get("/healthz", self._healthz),
                web.get("/readyz", self._readyz),
                web.get("/v1/openapi.json", self._openapi),
                web.get("/v1/server", self._server),
                web.post("/v1/server/attach", self._attach),
                web.post("/v1/server/release", self._release),
                web.post("/v1/server/stop", self._stop_server),
                *QueueRoutes(self._context).routes(),
                web.get("/v1/runs/{run}/summary", self._summary),
                *self._operations.routes(),
                *self._log.routes(),
                *self._console.routes(),
                *tool_routes(self._context),
                *TokenRoutes(self._tokens).routes(),
            ]
        )
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            await self._access.check(request)
            if request.method == "POST":
                check_query(request)
            with self._context.one_policy():
                return await handler(request)
        except tuple(_ERRORS) as problem:
            is_down = isinstance(problem, StoreError) and not isinstance(problem, StoreChanged)
            prefix = "the store is down: " if is_down else ""
            status = next(code for kind, code in _ERRORS.items() if isinstance(problem, kind))
            headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
            if isinstance(problem, AgentsToken):
                headers[GATEWAY_PORT_HEADER] = self._about["gateway"].rpartition(":")[2]
            return web.json_response(
                {"error": f"{prefix}{problem}"}, status=status, headers=headers
            )

    async def _healthz(self, request: web.Request) -> web.Response:
        return web.json_response({"ok": True})

    async def _readyz(self, request: web.Request) -> web.Response:
        problem = "the server is stopping" if self._stop.is_set() else None
        try:
            await self._recovery.probe()
        except StoreChanged as change:
            problem = f"writes are refused: {change}"
        except StoreError:
            problem = "the store is down, so writes are refused"
        return web.json_response(
            {"ok": not problem, "reason": problem}, status=503 if problem else 200
        )

    async def _openapi(self, request: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(_description))

    async def _server(self, request: web.Request) -> web.Response:
        state = {"now": self._context.store.now(), "stopping": self._stop.is_set()}
        return web.json_response(self._about | state)

    async def _attach(self, request: web.Request) -> web.StreamResponse:
        """`run` keeps this open, so that an on-demand server knows that it is in use."""
        if self._stop.is_set():
            raise WrongState("the server is stopping")
        self._attached.append(request)
        try:
            response = web.StreamResponse()
            await response.prepare(request)
            while _is_connected(request) and not self._stop.is_set():
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._stop.wait(), 1)
        finally:
            self._attached.remove(request)
        return response

    async def stop_if_unused(self) -> bool:
        idle = self._about["on_demand"] and await self._review.is_idle()
        if idle and not any(map(_is_connected, self._attached)):
            self._stop.set()
        return self._stop.is_set()

    async def _release(self, request: web.Request) -> web.Response:
        return web.json_response({"stopping": await self.stop_if_unused()})

    async def _stop_server(self, request: web.Request) -> web.Response:
        await body_fields(request)
        self._stop.set()
        return web.json_response({"stopping": True})

    async def _summary(self, request: web.Request) -> web.Response:
        since = unix_time(request, "since") or 0
        return as_json(await runs.summary(self._context, request.match_info["run"], since))


@functools.cache
def _description() -> Any:
    described = yaml.safe_load(Path(__file__).with_name("openapi.yaml").read_bytes())
    return {**described, "servers": [{"url": ".."}]}  # wherever this was fetched from


def _is_connected(request: web.Request) -> bool:
    return request.transport is not None and not request.transport.is_closing()
