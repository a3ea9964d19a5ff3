"""The admin API's routes for pinned MCP tools."""

from aiohttp import web

from checkvalve.engine.admin import tools
from checkvalve.engine.context import Context
from checkvalve.server.admin.access import asker
from checkvalve.server.admin.fields import as_json, check_query, text_fields


def tool_routes(ctx: Context) -> list[web.RouteDef]:
    async def listing(request: web.Request) -> web.Response:
        check_query(request, "api")
        return as_json({"tools": await tools.listing(ctx, request.query.get("api"))})

    async def approve(request: web.Request) -> web.Response:
        body, api = await text_fields(request, "tool", "by"), request.match_info["api"]
        by = asker(request).name(body.get("by"))
        return as_json(await tools.approve(ctx, api, body.get("tool") or None, by))

    return [web.get("/v1/tools", listing), web.post("/v1/tools/{api}/approve", approve)]
