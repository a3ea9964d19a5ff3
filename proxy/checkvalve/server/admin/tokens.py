"""The admin API's routes for tokens."""

from typing import Any

from aiohttp import web

from checkvalve.core.codec import plain
from checkvalve.core.errors import UsageError
from checkvalve.engine.admin.tokens import Kind, Tokens
from checkvalve.server.admin.fields import as_json, body_fields

_LONGEST_LIFE = 100 * 365 * 86400


class TokenRoutes:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/tokens", self._list),
            web.post("/v1/tokens", self._create),
            web.post("/v1/tokens/{id}/renew", self._renew),
            web.post("/v1/tokens/{id}/revoke", self._revoke),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        return as_json(await self._tokens.live())

    async def _create(self, request: web.Request) -> web.Response:
        body = await body_fields(request, "agent", "reviewer", "expires_in")
        lifetime = body.pop("expires_in", None)
        kind: Kind = "agent" if "agent" in body else "reviewer"
        if list(body) != [kind] or not isinstance(body[kind], str):
            raise UsageError("the body names one agent or one reviewer, and may give expires_in")
        grant, token = await self._tokens.create(
            kind, body[kind], None if lifetime is None else _seconds(lifetime)
        )
        return web.json_response(
            {**plain(grant), "token": token}, headers={"Cache-Control": "no-store"}
        )

    async def _renew(self, request: web.Request) -> web.Response:
        lifetime = _seconds((await body_fields(request, "expires_in")).get("expires_in"))
        grant = await self._tokens.renew(request.match_info["id"], lifetime)
        return as_json(grant)

    async def _revoke(self, request: web.Request) -> web.Response:
        await body_fields(request)
        return as_json(await self._tokens.revoke(request.match_info["id"]))


def _seconds(value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value <= _LONGEST_LIFE:
        raise UsageError("expires_in must be a number of seconds, above 0 and up to 100 years")
    return float(value)
