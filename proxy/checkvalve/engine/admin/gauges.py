"""How much of each limit is used.

A counter's name is a digest, so whose it is comes from the log: a write pays nothing for this.
"""

import asyncio
import json
from dataclasses import replace

from checkvalve.engine.admin.views import CounterView, Gauge
from checkvalve.engine.context import Context
from checkvalve.engine.guards.limits import used
from checkvalve.eventlog.events import CallEvent, LoggedShare, from_json
from checkvalve.policy.limits import Limit

_EVENTS_SEARCHED = 20_000
_PAGE = 250  # calls wait while a page is parsed
_COUNTERS_KEPT = 100  # of each limit


class Gauges:
    """How much of each limit is used."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._counters: dict[str, dict[str, str]] = {}  # each limit's, with `per`; the newest first
        self._read_up_to: str | None = None
        self._reading = asyncio.Lock()

    async def limits(self) -> list[Gauge]:
        """Every limit, with the counters that recent calls touched, the fullest first."""
        async with self._reading:
            await self._catch_up()
        return [await self._gauge(limit) for limit in self._ctx.policy.limits.values()]

    async def _gauge(self, limit: Limit) -> Gauge:
        whose = self._counters.get(limit.name, {}) if limit.per else {_only_counter(limit): ""}
        store = self._ctx.store
        totals = await asyncio.gather(*(used(store, counter, limit.window) for counter in whose))
        counters = sorted(zip(totals, whose.values(), strict=True), reverse=True)
        shown = [CounterView(per, total) for total, per in counters if total or not per]
        sources = (
            limit.sum.source if limit.sum else None,
            [expression.source for expression in limit.per],
        )
        return Gauge(limit.name, limit.max, limit.window, limit.then, *sources, shown)

    async def _catch_up(self) -> None:
        found: dict[str, dict[str, str]] = {}
        beyond = newest = None
        for _ in range(_EVENTS_SEARCHED // _PAGE):
            page = await self._ctx.store.log(beyond=beyond, newest_first=True, limit=_PAGE)
            positions = [entry.position for entry in page]
            if self._read_up_to in positions:
                del page[positions.index(self._read_up_to) :]
            for entry in page:
                for share in _shares(entry.value):
                    found.setdefault(share.limit, {})[share.counter] = share.per
            newest = newest or next(iter(positions), None)
            if len(page) < _PAGE:
                break
            beyond = positions[-1]
        self._read_up_to = newest
        for name, counters in found.items():
            merged = counters | self._counters.get(name, {})
            self._counters[name] = dict(list(merged.items())[:_COUNTERS_KEPT])


def _only_counter(limit: Limit) -> str:
    return replace(limit, sum=None).share({}, 0).counter


def _shares(entry: bytes) -> list[LoggedShare]:
    event = from_json(json.loads(entry)) if b'"limits"' in entry else None
    return event.facts.limits if isinstance(event, CallEvent) and event.facts else []
