"""The admin routes for runs and workflows."""

from typing import Any

from aiohttp import web

from checkvalve.core import codec
from checkvalve.core.call import Caller
from checkvalve.core.errors import Unreadable, UsageError
from checkvalve.engine.admin import runs, workflows
from checkvalve.engine.build import Engine

_LONGEST_TEXT = 2000


def as_json(view: object) -> web.Response:
    return web.json_response(codec.plain(view))


async def text_fields(request: web.Request) -> dict[str, str]:
    try:
        body: Any = await request.json() if request.body_exists else {}
    except ValueError:
        body = None
    if not isinstance(body, dict) or not all(isinstance(value, str) for value in body.values()):
        raise UsageError("the body must be a JSON object whose values are text")
    if any(len(value) > _LONGEST_TEXT for value in body.values()):
        raise UsageError(f"a value has at most {_LONGEST_TEXT} characters")
    return body


def _one_run(request: web.Request) -> str:
    try:
        Caller(run=request.match_info["run"]).check()
    except Unreadable as problem:
        raise UsageError(str(problem)) from None
    return request.match_info["run"]


class OperationRoutes:
    def __init__(self, engine: Engine) -> None:
        self._ctx = engine.context
        self._rollback = engine.rollback

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/runs", self._list_runs),
            web.post("/v1/runs/{run}/labels", self._label),
            web.post("/v1/runs/{run}/{verb:freeze|resume}", self._switch),
            web.get("/v1/runs/{run}/rollback", self._plan),
            web.post("/v1/runs/{run}/rollback", self._roll_back),
            web.get("/v1/workflows", self._list_machines),
            web.get("/v1/workflows/{name}", self._show),
            web.post("/v1/workflows/{name}", self._set),
        ]

    async def _list_runs(self, request: web.Request) -> web.Response:
        limit = request.query.get("limit", "50")
        if not (limit.isdecimal() and len(limit) < 7):
            raise UsageError("limit must be a whole number below a million")
        return as_json(await runs.recent(self._ctx, int(limit)))

    async def _label(self, request: web.Request) -> web.Response:
        await runs.label(self._ctx, request.match_info["run"], await text_fields(request))
        return as_json({})

    async def _switch(self, request: web.Request) -> web.Response:
        body = await text_fields(request)
        run, who, why = request.match_info["run"], body.get("by") or "admin", body.get("note", "")
        if request.match_info["verb"] == "freeze":
            return as_json({"frozen": run, "known": await runs.freeze(self._ctx, run, who, why)})
        lifted, still = await runs.resume(self._ctx, run, who, why)
        return as_json({"resumed": lifted, "still_frozen": still})

    async def _plan(self, request: web.Request) -> web.Response:
        to = request.query.get("to", "")
        return as_json(await self._rollback.plan(_one_run(request), to))

    async def _roll_back(self, request: web.Request) -> web.Response:
        body = await text_fields(request)
        asked = body.get("to", ""), body.get("by") or "admin", body.get("note", "")
        return as_json(await self._rollback.start(_one_run(request), *asked))

    async def _list_machines(self, request: web.Request) -> web.Response:
        return as_json(await workflows.machines(self._ctx))

    async def _show(self, request: web.Request) -> web.Response:
        name, key = request.match_info["name"], request.query.get("key")
        if key is None:
            return as_json(workflows.diagram(self._ctx, name))
        return as_json(await workflows.show(self._ctx, name, key))

    async def _set(self, request: web.Request) -> web.Response:
        body = await text_fields(request)
        if not body.keys() >= {"key", "state"}:
            raise UsageError("the body needs key and state")
        who, why = body.get("by") or "admin", body.get("note", "")
        name = request.match_info["name"]
        return as_json(
            await workflows.set_state(self._ctx, name, body["key"], body["state"], who, why)
        )
