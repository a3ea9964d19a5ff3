"""What the gateway tells a `run` that has only an agent's token: nothing of other agents, and no
secret or path of the server."""

from typing import Any
from urllib.parse import parse_qsl

from checkvalve.core import codec
from checkvalve.core.call import Caller
from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Headers, Reply, Request
from checkvalve.core.launching import SERVER_PATH, SUMMARY_PATH
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.admin.runs import summary
from checkvalve.engine.context import Context
from checkvalve.home import Home
from checkvalve.settings import Settings


class Launching:
    def __init__(self, ctx: Context, settings: Settings, home: Home) -> None:
        self._ctx = ctx
        self._settings = settings
        self._home = home

    def answers(self, request: Request) -> bool:
        return request.method == "GET" and request.path in (SERVER_PATH, SUMMARY_PATH)

    async def reply(self, request: Request, caller: Caller) -> Reply:
        """Raises Refusal, Unreadable or StoreError."""
        caller.check()
        is_summary = request.path == SUMMARY_PATH
        body = await self._summary(request, caller) if is_summary else self._server(caller)
        headers = Headers({"Content-Type": "application/json", "Cache-Control": "no-store"})
        return Reply(200, headers, codec.encode(body))

    def _server(self, caller: Caller) -> dict[str, Any]:
        """Under the names that the admin API's `/v1/server` has."""
        policy, settings = self._ctx.policy, self._settings
        try:
            ca = self._home.ca.read_text()
        except FileNotFoundError:
            raise Refusal(Verdict.UNAVAILABLE, "Checkvalve is still starting.") from None
        guarded = [(url.host, url.port) for url, _ in policy.guarded]
        return {
            "agent": caller.agent,
            "now": self._ctx.store.now(),
            "proxy_port": settings.proxy_port,
            "ca": ca,
            "require_auth": settings.require_auth,
            "unknown_hosts": settings.unknown_hosts,
            "transparent": settings.transparent,
            "apis": {name: [name] for name in policy.apis},  # a base URL may hold a secret
            "stdio": {api.name: api.commands for api in policy.apis.values() if api.is_stdio},
            "stamped": guarded if settings.dividing.needs_stamps else None,
            "private_variables": policy.secret_variables,
        }

    async def _summary(self, request: Request, caller: Caller) -> object:
        try:
            since = float(dict(parse_qsl(request.target.partition("?")[2])).get("since", 0))
        except ValueError:
            raise Unreadable("`since` must be a Unix time.") from None
        if not caller.run:
            raise Unreadable("Name the run with Checkvalve-Run.")
        return await summary(self._ctx, caller.run, since, caller.agent)
