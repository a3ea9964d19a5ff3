"""Prometheus metrics. Every label's values come from the policy or from a fixed list."""

import asyncio
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from aiohttp import web

from checkvalve import __version__
from checkvalve.core.errors import CheckvalveError, StoreError
from checkvalve.core.lifecycle import State
from checkvalve.engine.build import Engine
from checkvalve.engine.observing import Handled
from checkvalve.engine.state import keys
from checkvalve.server.process.children import Child
from checkvalve.server.process.reloading import Reloader
from checkvalve.store.base import Put

if TYPE_CHECKING:
    from prometheus_client import Metric

Report = dict[str, Any]

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_SLOW_WORKER = 2.0
_ALL, _BATCH = 2**31, 250


class Tally:
    """One process's calls since its last report: a count for each bucket, then their seconds.

    Plain lists, as prometheus_client would take locks and look labels up for each call.
    """

    def __init__(self) -> None:
        self._rows: dict[tuple[str, str, str], list[float]] = {}

    def __call__(self, call: Handled) -> None:
        record, seconds = call.record, max(0.0, call.ended - call.started)
        key = (record.api, record.action or "", call.verdict) if record else ("", "", call.verdict)
        if (row := self._rows.get(key)) is None:
            row = self._rows[key] = _empty_row()
        row[bisect_left(_BUCKETS, seconds)] += 1
        row[-1] += seconds

    def take(self) -> list[tuple[tuple[str, str, str], list[float]]]:
        rows, self._rows = self._rows, {}
        return list(rows.items())


def _empty_row() -> list[float]:
    return [0.0] * (len(_BUCKETS) + 2)


class Metrics:
    """Keeps the totals in the main process, so that no counter falls when a worker restarts."""

    def __init__(
        self,
        engine: Engine,
        own_report: Callable[[], Report],
        children: Sequence[Child],
        reloader: Reloader,
        notifications: Mapping[str, int],
    ) -> None:
        self._context = engine.context
        self._own_report = own_report
        self._children = children
        self._reloader = reloader
        self._notifications = notifications
        self._calls: Counter[tuple[str, ...]] = Counter()
        self._durations: dict[str, list[float]] = {}
        self._overloads = 0
        self._trips: Counter[str] = Counter()
        self._open: dict[Child | None, int] = {}
        self._asked: dict[Child, asyncio.Task[None]] = {}

    async def scrape(self, request: web.Request) -> web.Response:
        from prometheus_client.exposition import generate_latest

        await self._gather()
        families = [*self._of_calls(), *self._of_server(), *await self._of_queue()]
        scraped: Any = _Scraped(families)
        kind = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=generate_latest(scraped), headers=kind)

    async def _gather(self) -> None:
        """A report that comes late counts from the next scrape on."""
        self._add(None, self._own_report())
        for child in self._children:
            if child.role == "gateway" and (child not in self._asked or self._asked[child].done()):
                self._asked[child] = self._context.background.spawn(self._ask(child), drain=False)
        if self._asked:
            await asyncio.wait(self._asked.values(), timeout=_SLOW_WORKER)

    async def _ask(self, child: Child) -> None:
        try:
            self._add(child, await child.ask("report"))
        except CheckvalveError:
            self._open[child] = 0

    def _add(self, source: Child | None, report: Report) -> None:
        self._open[source] = report["open"]
        self._overloads += report["overloads"]
        self._trips.update(report["trips"])
        for (api, action, verdict), row in report["calls"]:
            self._calls[api, action, verdict or "none"] += sum(row[:-1])
            before = self._durations.get(api) or _empty_row()
            self._durations[api] = [a + b for a, b in zip(before, row, strict=True)]

    def _of_calls(self) -> Iterable["Metric"]:
        from prometheus_client.core import HistogramMetricFamily

        yield _family("calls_total", "Calls answered.", self._calls, "api", "action", "verdict")
        durations = HistogramMetricFamily(
            "checkvalve_call_duration_seconds",
            "From a request's head to its reply's end, with the upstream's time and any hold.",
            labels=["api"],
        )
        bounds = [*(str(float(bound)) for bound in _BUCKETS), "+Inf"]
        for api, row in self._durations.items():
            buckets = list(zip(bounds, accumulate(row[:-1]), strict=True))
            durations.add_metric([api], buckets, row[-1])
        yield durations
        yield _family("open_calls", "Calls in flight or parked.", {(): sum(self._open.values())})
        yield _family("overloads_total", "Calls refused for lack of room.", {(): self._overloads})
        yield _family("breaker_trips_total", "Times that a breaker opened.", self._trips, "api")

    def _of_server(self) -> Iterable["Metric"]:
        reloader, restarts = self._reloader, Counter[str]()
        for child in self._children:
            restarts[child.role] += child.restarts
        about = {(__version__, self._context.policy.hash): 1}
        yield _family("info", "What is running.", about, "version", "policy")
        yield _family("reloads_total", "Edits of the policy.", reloader.counts, "result")
        yield _family("reload_failing", "1 while an edit is refused.", {(): bool(reloader.problem)})
        yield _family("restarts_total", "Processes that were started again.", restarts, "role")
        yield _family("notifications_total", "Attempts to notify.", self._notifications, "result")

    async def _of_queue(self) -> list["Metric"]:
        store, meaning = self._context.store, "1 if the store takes writes."
        try:
            await store.commit([Put("probe", b"", 60)])  # a full store still answers reads
            queued = await store.members(keys.QUEUE, limit=_ALL)
            overdue = await store.members(keys.OVERDUE, limit=_ALL)
            unknown = 0
            for start in range(0, len(queued), _BATCH):
                calls = [call for call, _ in queued[start : start + _BATCH]]
                records = await self._context.ledger.get_many(calls)
                unknown += sum(record.state is State.UNKNOWN for record in records if record)
        except StoreError:
            return [_family("store_up", meaning, {(): 0})]
        kinds = {"hold": len(queued) - unknown, "unknown": unknown, "deadline": len(overdue)}
        age = store.now() - queued[0][1] if queued else 0
        return [
            _family("store_up", meaning, {(): 1}),
            _family("queue_items", "Open items, of all replicas.", kinds, "kind"),
            _family("queue_oldest_seconds", "The age of the oldest call in the queue.", {(): age}),
        ]


def _family(name: str, meaning: str, values: Mapping[Any, float], *labels: str) -> "Metric":
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"checkvalve_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric([key] if isinstance(key, str) else key, float(value))
    return family


class _Scraped:
    def __init__(self, families: list["Metric"]) -> None:
        self._families = families

    def collect(self) -> list["Metric"]:
        return self._families
