"""Who is asking the admin API, and which routes that opens."""

import hmac
from dataclasses import dataclass, field

from aiohttp import hdrs, web

from checkvalve.core.errors import CheckvalveError
from checkvalve.engine.admin.tokens import Tokens
from checkvalve.server.admin.sessions import Sessions

# The console's files hold no data, and a ticket is its own proof.
OPEN = {"/healthz", "/readyz", "/", "/console", "/console/", "/console/{file}", "/v1/console/login"}
# By the part of the path after /v1/.
FOR_REVIEWERS = {"queue", "waivers", "trace", "console", "openapi.json"}
FOR_SESSIONS = {"queue", "waivers", "console", "runs", "trace", "limits", "workflows", "diagrams"}


class UnknownToken(CheckvalveError):
    pass


class NotAllowed(CheckvalveError):
    pass


class AgentsToken(NotAllowed):
    pass


@dataclass(frozen=True)
class Asker:
    """Whoever sent a request to the admin API."""

    token: str = field(repr=False)
    reviewer: str | None  # the name in a reviewer's token; None for the admin token
    session: str = field(default="", repr=False)
    claimed: str = ""  # the name that a session of the admin token was given

    def name(self, given: str | None = None) -> str:
        return self.reviewer or (given or self.claimed or "admin")[:100]


# RequestKey is new in aiohttp 3.14, which warns of a plain name.
_ASKER = web.RequestKey("asker", Asker) if hasattr(web, "RequestKey") else "asker"


def asker(request: web.Request) -> Asker:
    found: Asker = request[_ASKER]
    return found


def bearer(request: web.Request) -> str:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    return given if scheme.lower() == "bearer" else ""


class Access:
    def __init__(self, admin_token: str, tokens: Tokens, sessions: Sessions) -> None:
        self._admin_token = admin_token.encode()
        self._tokens = tokens
        self._sessions = sessions

    async def check(self, request: web.Request) -> None:
        resource = request.match_info.route.resource
        route = resource.canonical if resource else ""
        if route.startswith("/v1/") and _is_cross_site(request):
            raise NotAllowed("a page of another site cannot use the admin API")
        if route in OPEN:
            return
        who = request[_ASKER] = await self._identify(request)
        area = route.removeprefix("/v1/").partition("/")[0]
        if who.reviewer and area not in FOR_REVIEWERS:
            raise NotAllowed("a reviewer's token opens only the queue, its history and waivers")
        if who.session and area not in FOR_SESSIONS:
            raise NotAllowed("a console session opens only what the console shows")

    async def _identify(self, request: web.Request) -> Asker:
        """The admin token needs no store."""
        given = bearer(request)
        if not self._is_admin(given) and (session := await self._sessions.find(given)):
            return Asker(session.token, await self._reviewer(session.token), given, session.name)
        return Asker(given, await self._reviewer(given))

    def _is_admin(self, token: str) -> bool:
        return bool(token) and hmac.compare_digest(
            token.encode(errors="replace"), self._admin_token
        )

    async def _reviewer(self, token: str) -> str | None:
        if self._is_admin(token):
            return None
        if not (grant := await self._tokens.verify(token)):
            raise UnknownToken("the token is missing, wrong or revoked; set CHECKVALVE_TOKEN")
        if grant.kind != "reviewer":
            raise AgentsToken("an agent's token opens no admin route")
        return grant.name


def _is_cross_site(request: web.Request) -> bool:
    """By what a browser says. It sends Sec-Fetch-Site only over HTTPS and to loopback."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get(hdrs.ORIGIN)
    return origin is not None and origin.partition("://")[2] != request.host
