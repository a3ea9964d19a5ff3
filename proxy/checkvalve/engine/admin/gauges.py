"""How much of each limit is used.

A counter's name is a digest, so whose it is comes from the log: a write pays nothing for this.
Each look reads a part of the log, until all of it has been seen that can still count.
"""

import asyncio
import bisect
import json
import math
from dataclasses import replace

from checkvalve.engine.admin.views import CounterView, Gauge
from checkvalve.engine.context import Context
from checkvalve.engine.guards.limits import used
from checkvalve.engine.state import keys
from checkvalve.eventlog.events import CallEvent, from_json
from checkvalve.policy.limits import Limit
from checkvalve.policy.model import DAY

_EVENTS_A_LOOK = 20_000
_PAGE = 250  # calls wait while a page is parsed


class Gauges:
    """How much of each limit is used."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        # By limit and counter: whose it is, and when a call last named it.
        self._counters: dict[str, dict[str, tuple[str, float]]] = {}
        self._read_up_to: str | None = None
        self._window = 0.0  # how far back the log has been read
        self._is_complete = False
        self._reading = asyncio.Lock()

    async def limits(self, search: str = "", offset: int = 0, most: int = 100) -> list[Gauge]:
        """Every limit, with a page of the counters whose key has that text, the fullest first."""
        async with self._reading:
            await self._catch_up()
            limits = self._ctx.policy.limits.values()
            return [await self._gauge(limit, search.casefold(), offset, most) for limit in limits]

    async def _gauge(self, limit: Limit, search: str, offset: int, most: int) -> Gauge:
        store, fullest = self._ctx.store, list[tuple[float, str]]()
        totals = await self._totals(limit, search)
        # A stored total still has the shares that have left the window, so it is an upper bound.
        for bound, per, counter in totals:
            if len(fullest) >= offset + most and bound <= -fullest[offset + most - 1][0]:
                break
            total = await used(store, counter, limit.window) if limit.window else bound
            if total or not limit.per:
                bisect.insort(fullest, (-total, per))
        shown = [CounterView(per, abs(total)) for total, per in fullest[offset : offset + most]]
        count = len(totals) if len(fullest) >= offset + most else len(fullest)
        sources = limit.sum.source if limit.sum else None, [each.source for each in limit.per]
        is_complete = self._is_complete or not limit.per
        return Gauge(
            limit.name, limit.max, limit.window, limit.then, *sources, shown, count, is_complete
        )

    async def _totals(self, limit: Limit, search: str) -> list[tuple[float, str, str]]:
        """As they are stored, the highest first, each with its key and its counter."""
        store, totals = self._ctx.store, []
        if not limit.per:
            counter = replace(limit, sum=None).share({}, 0).counter
            return [(await used(store, counter, limit.window), "", counter)]
        known = self._counters.get(limit.name, {})
        names = [name for name, (per, _) in known.items() if search in per.casefold()]
        for start in range(0, len(names), 1000):
            batch = names[start : start + 1000]
            entries = await store.read(list(map(keys.counter, batch)))
            for name, entry in zip(batch, entries, strict=True):
                if entry and float(entry.value):
                    totals.append((float(entry.value), known[name][0], name))
                elif known[name][1] < store.now() - DAY:  # until then, a reply may still charge it
                    del known[name]
        return sorted(totals, key=lambda total: (-total[0], total[1]))

    async def _catch_up(self) -> None:
        store, limits = self._ctx.store, self._ctx.policy.limits.values()
        window = max((limit.window or math.inf for limit in limits if limit.per), default=0.0)
        if window > self._window:
            self._window = window
            self._read_up_to = await store.log_before(max(0.0, store.now() - window))
        self._is_complete = not window
        for _ in range(_EVENTS_A_LOOK // _PAGE if window else 0):
            if not (page := await store.log(beyond=self._read_up_to, limit=_PAGE)):
                self._is_complete = True
                return
            for entry in page:
                self._note(entry.value)
            self._read_up_to = page[-1].position
            await asyncio.sleep(0)

    def _note(self, entry: bytes) -> None:
        event = from_json(json.loads(entry)) if b'"limits"' in entry else None
        if isinstance(event, CallEvent) and event.facts:
            for share in event.facts.limits:
                self._counters.setdefault(share.limit, {})[share.counter] = share.per, event.at
