"""The console's files, its way in, and the data that only it asks for."""

import json
from pathlib import Path

from aiohttp import web

from checkvalve.core.errors import NotFound
from checkvalve.core.ids import digest
from checkvalve.engine.admin import workflows
from checkvalve.engine.admin.gauges import Gauges
from checkvalve.engine.build import Engine
from checkvalve.engine.guards.freezes import EVERYTHING
from checkvalve.engine.state import keys
from checkvalve.server.admin.access import NotAllowed, UnknownToken, asker, bearer
from checkvalve.server.admin.fields import as_json, check_query, text_fields, whole_number
from checkvalve.server.admin.sessions import TICKET_LIFE, Sessions

_STATIC = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


async def add_browser_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


class ConsoleRoutes:
    def __init__(self, engine: Engine, sessions: Sessions) -> None:
        self._context = engine.context
        self._gauges = Gauges(engine.context)
        self._sessions = sessions
        self._files = {path.name: path for path in _STATIC.iterdir() if path.suffix in _TYPES}

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self._redirect),
            web.get("/console", self._redirect),
            web.get("/console/", self._file),
            web.get("/console/{file}", self._file),
            web.post("/v1/console/tickets", self._ticket),
            web.post("/v1/console/login", self._login),
            web.post("/v1/console/logout", self._logout),
            web.get("/v1/console/session", self._session),
            web.get("/v1/limits", self._limits),
            web.get("/v1/diagrams", self._diagrams),
        ]

    async def _redirect(self, request: web.Request) -> web.Response:
        raise web.HTTPFound("console/")  # relative, as a reverse proxy may add a prefix

    async def _file(self, request: web.Request) -> web.Response:
        if not (path := self._files.get(request.match_info.get("file", "index.html"))):
            raise NotFound("the console has no such file")
        return web.Response(
            body=path.read_bytes(), content_type=_TYPES[path.suffix], charset="utf-8"
        )

    async def _ticket(self, request: web.Request) -> web.Response:
        who, body = asker(request), await text_fields(request, "name")
        if who.session:
            raise NotAllowed("a console session cannot start another")
        ticket = await self._sessions.issue_ticket(who.token, who.name(body.get("name")))
        return web.json_response({"ticket": ticket, "expires_in": TICKET_LIFE})

    async def _login(self, request: web.Request) -> web.Response:
        if not (session := await self._sessions.redeem(bearer(request))):
            raise UnknownToken("this link has been used, or has expired")
        return web.json_response({"session": session})

    async def _logout(self, request: web.Request) -> web.Response:
        if session := asker(request).session:
            await self._sessions.end(session)
        return web.json_response({})

    async def _session(self, request: web.Request) -> web.Response:
        who, store = asker(request), self._context.store
        (freeze,) = await store.read([keys.frozen(EVERYTHING)])
        return web.json_response(
            {
                "name": who.name(),
                "role": "reviewer" if who.reviewer else "admin",
                "now": store.now(),
                # A sheet that is on show is out of date once this changes.
                "stamp": digest(self._context.policy.hash, await store.members(keys.FROZEN)),
                "frozen": freeze and json.loads(freeze.value),
            }
        )

    async def _limits(self, request: web.Request) -> web.Response:
        check_query(request, "search", "offset", "limit")
        part = whole_number(request, "offset", 0), whole_number(request, "limit", 100, 1)
        return as_json(await self._gauges.limits(request.query.get("search", ""), *part))

    async def _diagrams(self, request: web.Request) -> web.Response:
        names = self._context.policy.workflows
        return as_json([workflows.diagram(self._context, name) for name in names])
