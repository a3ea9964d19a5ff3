"""The admin routes for the event log."""

import contextlib
import json
import logging
from collections.abc import AsyncGenerator
from typing import Any

from aiohttp import web

from checkvalve.core.errors import CheckvalveError
from checkvalve.engine.admin.history import past_items
from checkvalve.engine.build import Engine
from checkvalve.history import reading
from checkvalve.history.trace.causes import add_causes
from checkvalve.history.trace.finding import trace
from checkvalve.history.verify import Verification
from checkvalve.server.admin.access import NotAllowed, asker
from checkvalve.server.admin.fields import as_json, check_query, flag, unix_time

log = logging.getLogger(__name__)


class LogRoutes:
    def __init__(self, engine: Engine) -> None:
        self._ctx = engine.context
        self._store = engine.context.store
        self._vault = engine.context.vault

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/log", self._export),
            web.get("/v1/log/size", self._size),
            web.get("/v1/log/verify", self._verify),
            web.get("/v1/trace/{run_or_id}", self._trace),
        ]

    async def _export(self, request: web.Request) -> web.StreamResponse:
        check_query(request, "run", "since", "until")
        since, until = unix_time(request, "since"), unix_time(request, "until")
        pages = reading.pages(self._store, request.query.get("run"), since, until)
        return await _json_lines(request, pages)

    async def _size(self, request: web.Request) -> web.Response:
        return web.json_response({"events": await self._store.log_size()})

    async def _verify(self, request: web.Request) -> web.StreamResponse:
        verification = Verification(self._store, self._vault, request.query.get("head", ""))
        return await _json_lines(request, ([report] async for report in verification.run()))

    async def _trace(self, request: web.Request) -> web.Response:
        """The calls; with `?full=1`, an object that has operators' events beside them."""
        found = await trace(self._store, request.match_info["run_or_id"])
        if asker(request).reviewer and not (
            found.call and (await past_items(self._ctx, [found.call]))[0]
        ):
            raise NotAllowed("a reviewer's token opens only the trace of an item of the queue")
        await add_causes(self._store, self._vault, found)
        return as_json(found if flag(request, "full") else found.calls)


async def _json_lines(
    request: web.Request, pages: AsyncGenerator[list[Any], None]
) -> web.StreamResponse:
    async with contextlib.aclosing(pages):
        page: list[Any] | None = await anext(pages)  # an error here still gets its status
        response = web.StreamResponse(headers={"Content-Type": "application/jsonl"})
        await response.prepare(request)
        try:
            while page is not None:
                await response.write("".join(json.dumps(item) + "\n" for item in page).encode())
                page = await anext(pages, None)
        except ConnectionError:
            pass  # the reader has had enough
        except CheckvalveError as error:
            log.warning("could not read the log to its end: %s", error)
            if request.transport:
                request.transport.close()  # with no last chunk, so that it cannot pass for whole
    return response
