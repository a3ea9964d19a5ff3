"""The admin routes for runs and workflows."""

from aiohttp import web

from checkvalve.core.call import Caller
from checkvalve.core.errors import Unreadable, UsageError
from checkvalve.core.verdicts import Machine
from checkvalve.engine.admin import runs, workflows
from checkvalve.engine.build import Engine
from checkvalve.policy.redactor import Redactor
from checkvalve.server.admin.fields import (
    all_text,
    any_fields,
    as_json,
    body_fields,
    check_query,
    note_in,
    text_fields,
    whole_number,
)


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
            web.get("/v1/runs/{run}", self._show_run),
            web.post("/v1/runs/{run}/labels", self._label),
            web.post("/v1/runs/{run}/{verb:freeze|resume}", self._switch),
            web.get("/v1/runs/{run}/rollback", self._plan),
            web.post("/v1/runs/{run}/rollback", self._roll_back),
            web.get("/v1/workflows", self._list_machines),
            web.get("/v1/workflows/{name}", self._show),
            web.post("/v1/workflows/{name}", self._set),
        ]

    def _who_and_why(self, body: dict[str, str]) -> tuple[str, str]:
        return body.get("by") or "admin", note_in(self._ctx, body)

    async def _list_runs(self, request: web.Request) -> web.Response:
        check_query(request, "limit", "offset", "search")
        part = whole_number(request, "limit", 50), whole_number(request, "offset", 0)
        return as_json(await runs.recent(self._ctx, *part, request.query.get("search", "")))

    async def _show_run(self, request: web.Request) -> web.Response:
        return as_json(await runs.show(self._ctx, _one_run(request)))

    async def _label(self, request: web.Request) -> web.Response:
        await runs.label(self._ctx, request.match_info["run"], all_text(await any_fields(request)))
        return as_json({})

    async def _switch(self, request: web.Request) -> web.Response:
        is_freeze = request.match_info["verb"] == "freeze"
        given = await body_fields(request, "by", "note", *(() if is_freeze else ["children"]))
        children, body = given.pop("children", False), all_text(given)
        if not isinstance(children, bool):
            raise UsageError("children must be true or false")
        run, (who, why) = request.match_info["run"], self._who_and_why(body)
        if is_freeze:
            return as_json({"frozen": run, "known": await runs.freeze(self._ctx, run, who, why)})
        lifted, still = await runs.resume(self._ctx, run, who, why, children=children)
        return as_json({"resumed": lifted, "still_frozen": still})

    async def _plan(self, request: web.Request) -> web.Response:
        check_query(request, "to")
        to = request.query.get("to", "")
        return as_json(await self._rollback.plan(_one_run(request), to))

    async def _roll_back(self, request: web.Request) -> web.Response:
        body = await text_fields(request, "to", "by", "note")
        asked = body.get("to", ""), *self._who_and_why(body)
        return as_json(await self._rollback.start(_one_run(request), *asked))

    async def _list_machines(self, request: web.Request) -> web.Response:
        return as_json(await workflows.machines(self._ctx))

    async def _show(self, request: web.Request) -> web.Response:
        name, key = request.match_info["name"], request.query.get("key")
        if key is None:
            return as_json(workflows.diagram(self._ctx, name))
        return as_json(await workflows.show(self._ctx, name, key))

    async def _set(self, request: web.Request) -> web.Response:
        body = await text_fields(request, "key", "item", "state", "by", "note")
        if "state" not in body or ("key" in body) == ("item" in body):
            raise UsageError("the body needs key and state, or a deadline's item and state")
        who, why = self._who_and_why(body)
        name, key = request.match_info["name"], body.get("key")
        if key is None:
            key = await workflows.overdue_key(self._ctx, name, body["item"])
        sheet = await workflows.set_state(self._ctx, name, key, body["state"], who, why)
        if "item" in body:  # this asker has not shown that they know the key
            sheet.key = Redactor(self._ctx.policy).key_of(Machine(name, key, sheet.state))
        return as_json(sheet)
