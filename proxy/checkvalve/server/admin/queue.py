"""The admin routes for the queue, its history and waivers: all that a reviewer's token opens."""

import asyncio

import msgspec
from aiohttp import web

from checkvalve.core.errors import NotFound, UsageError, WrongState
from checkvalve.core.lifecycle import State
from checkvalve.engine.admin import filters, history, waivers
from checkvalve.engine.admin.catalog import Catalog
from checkvalve.engine.admin.review import Review
from checkvalve.engine.admin.views import Denials, NotDenied
from checkvalve.engine.context import Context
from checkvalve.server.admin.access import asker
from checkvalve.server.admin.fields import (
    all_text,
    as_json,
    body_fields,
    check_query,
    flag,
    note_in,
    text_fields,
    unix_time,
    whole_number,
)

_PAGE = 50
_MOST_DENIED = 200  # by one request
_FILTERS = (*filters.FIELDS, "search")
_OWN_FIELDS = {"approve": ["revision"], "deny": [], "resolve": ["outcome"]}


def _terms(request: web.Request, *others: str) -> filters.Terms:
    check_query(request, *_FILTERS, *others)
    return filters.wanted(pair for pair in request.query.items() if pair[0] in _FILTERS)


class QueueRoutes:
    def __init__(self, ctx: Context) -> None:
        self._ctx, self._review, self._catalog = ctx, Review(ctx), Catalog(ctx)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/queue", self._list),
            web.get("/v1/queue/page", self._page),
            web.get("/v1/queue/history", self._history),
            web.get("/v1/queue/history/{id}", self._past),
            web.post("/v1/queue/deny", self._deny_several),
            web.get("/v1/queue/{id}", self._show),
            web.post("/v1/queue/{id}/{verb:approve|deny|resolve}", self._decide),
            web.get("/v1/waivers", self._list_waivers),
            web.post("/v1/waivers", self._create_waiver),
            web.post("/v1/waivers/{id}/{verb:approve|revoke}", self._change_waiver),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        terms, items = _terms(request), await self._review.items()
        return as_json([item for item in items if not terms or terms <= filters.terms_of(item)])

    async def _page(self, request: web.Request) -> web.Response:
        terms = _terms(request, "offset", "limit", "around")
        part = whole_number(request, "offset", 0), whole_number(request, "limit", _PAGE, 1)
        return as_json(await self._catalog.page(terms, *part, request.query.get("around", "")))

    async def _history(self, request: web.Request) -> web.Response:
        terms, since = _terms(request, "since", "after", "limit"), unix_time(request, "since")
        part = request.query.get("after", ""), whole_number(request, "limit", _PAGE, 1)
        return as_json(await history.page(self._ctx, terms, since or 0, *part))

    async def _past(self, request: web.Request) -> web.Response:
        if not (item := (await history.past_items(self._ctx, [request.match_info["id"]]))[0]):
            raise NotFound(f"the history has no item {request.match_info['id']}")
        return as_json(item)

    async def _show(self, request: web.Request) -> web.Response:
        return as_json(await self._review.show(request.match_info["id"], asker(request).reviewer))

    async def _decide(self, request: web.Request) -> web.Response:
        call_id, verb = request.match_info["id"], request.match_info["verb"]
        body = await text_fields(request, "reviewer", "note", *_OWN_FIELDS[verb])
        sender = asker(request)
        who = sender.name(body.get("reviewer")), note_in(self._ctx, body)
        if verb == "approve":
            proven, shown = bool(sender.reviewer), body.get("revision", "")
            return as_json(await self._review.approve(call_id, *who, proven=proven, shown=shown))
        if verb == "deny":
            return as_json(await self._review.deny(call_id, *who))
        if body.get("outcome") not in (State.APPLIED, State.FAILED):
            raise UsageError("outcome must be applied or failed")
        return as_json(await self._review.resolve(call_id, State(body["outcome"]), *who))

    async def _deny_several(self, request: web.Request) -> web.Response:
        """By id and never by filter, so that an item that nobody has seen is not among them."""
        given = await body_fields(request, "ids", "reviewer", "note")
        ids, body, result = given.pop("ids", None), all_text(given), Denials([], [])
        if not isinstance(ids, list) or len(ids) > _MOST_DENIED or {*map(type, ids)} - {str}:
            raise UsageError(f"ids must be a list of at most {_MOST_DENIED} ids")
        who = asker(request).name(body.get("reviewer")), note_in(self._ctx, body)

        async def deny(call_id: str) -> None:
            try:
                result.denied.append(await self._review.deny(call_id, *who))
            except (NotFound, WrongState) as error:
                result.refused.append(NotDenied(call_id, str(error)))

        await asyncio.gather(*map(deny, dict.fromkeys(ids)))
        result.denied.sort(key=lambda item: ids.index(item.id))
        return as_json(result)

    async def _list_waivers(self, request: web.Request) -> web.Response:
        check_query(request, "all")
        return as_json(await waivers.listed(self._ctx, ended_too=flag(request, "all")))

    async def _create_waiver(self, request: web.Request) -> web.Response:
        body = await body_fields(request, *waivers.Order.__struct_encode_fields__)
        try:
            order = msgspec.convert(body, waivers.Order)
        except msgspec.ValidationError as error:
            raise UsageError(str(error)) from None
        who = asker(request)
        name, proven = who.name(order.reviewer), bool(who.reviewer)
        return as_json(await waivers.create(self._ctx, order, name, proven=proven))

    async def _change_waiver(self, request: web.Request) -> web.Response:
        body, who = await text_fields(request, "reviewer"), asker(request)
        change = self._ctx, request.match_info["id"], who.name(body.get("reviewer"))
        if request.match_info["verb"] == "revoke":
            return as_json(await waivers.revoke(*change))
        return as_json(await waivers.approve(*change, proven=bool(who.reviewer)))
