"""Runs, as operators see, label, freeze and resume them."""

import contextlib
import json
from typing import Any

from checkvalve.core.call import Caller
from checkvalve.core.errors import Unreadable, UsageError, WrongState
from checkvalve.core.masking import Masker
from checkvalve.core.values import compact
from checkvalve.engine.context import Context
from checkvalve.engine.guards.freezes import EVERYTHING, RunStates, lineage
from checkvalve.engine.guards.loops import History
from checkvalve.engine.state import keys
from checkvalve.eventlog import events
from checkvalve.store.base import Conflict, Delete, Expect, Index, Op, Put

View = dict[str, Any]

_ALL = 10**6


class RunAdmin:
    def __init__(self, context: Context, states: RunStates) -> None:
        self._context = context
        self._store = context.store
        self._states = states

    async def _freezes(self) -> dict[str, View]:
        names = [name for name, _ in await self._store.members(keys.FROZEN, limit=_ALL)]
        entries = await self._store.read([keys.frozen(name) for name in names])
        return {n: json.loads(e.value) for n, e in zip(names, entries, strict=True) if e}

    async def runs(self, limit: int) -> list[View]:
        """The most recently active first; and every run that is frozen, however old."""
        freezes = await self._freezes()
        # The index is by age, so that its first page is the newest.
        seen = {run: -score for run, score in await self._store.members(keys.RUNS, limit=limit)}
        views = []
        for run in [*seen, *(name for name in freezes if name not in (*seen, EVERYTHING))]:
            facts = await self._states.facts(run)
            del facts["memory"]
            freeze = next((freezes[n] for n in (EVERYTHING, *lineage(run)) if n in freezes), None)
            last = await self._last_event(run)
            activity = {"agent": last.get("agent"), "last_at": last.get("at")}
            views.append({"id": run, **activity, **facts, "frozen": freeze})
        return views

    async def _last_event(self, run: str) -> View:
        async with contextlib.aclosing(events.of_run(self._store, run, page_size=1)) as log:
            return await anext(log, {})

    async def label(self, run: str, labels: dict[str, str]) -> None:
        _check(run)
        (entry,) = await self._store.read([keys.labels(run)])
        merged = (json.loads(entry.value) if entry else {}) | labels
        put = Put(keys.labels(run), compact(merged).encode(), self._context.keep)
        shown = labels
        for masker in (Masker(), *(api.masker for api in self._context.policy.apis.values())):
            shown = masker.mask(shown)
        await self._store.commit([put, self._event("labelled", run, {"labels": shown})])

    def _event(self, kind: str, run: str, details: View) -> Op:
        details = {"run": run, **details, "policy": self._context.policy.hash}
        return events.other(kind, events.around(run), self._store.now(), details)

    async def freeze(self, run: str, who: str, why: str) -> View:
        """Also one that has made no call yet."""
        _check(run)
        await self._store.commit(self._states.freeze(run, who, why))
        return {"frozen": run, "known": run == EVERYTHING or bool(await self._last_event(run))}

    async def resume(self, run: str, who: str, why: str) -> View:
        """For everything, only that freeze is lifted: a run may have a reason of its own."""
        _check(run)
        freezes = await self._freezes()
        lifted = [name for name in freezes if run in lineage(name)]
        above = [n for n in (EVERYTHING, *lineage(run)[:-1]) if n in freezes and n != run]
        if not lifted:
            cause = (
                f"is frozen with {_describe(above[0])}; resume that" if above else "is not frozen"
            )
            raise WrongState(f"{_describe(run)} {cause}")
        # Those above count too: their rollback takes in this run.
        involved = list(dict.fromkeys([*lifted, *([] if run == EVERYTHING else lineage(run))]))
        rollbacks = [keys.rollback(name) for name in involved]
        ops = [self._event("resumed", run, {"by": who, "why": why, "lifted": lifted})]
        for name in lifted:
            # A new, empty loop history: the same call would otherwise freeze it again at once.
            fresh = History(self._store.now()).encode()
            ops += [Delete(keys.frozen(name)), Index(keys.FROZEN, name, None)]
            ops.append(Put(keys.loop(name), fresh, 3600))
        try:
            await self._store.commit([*(Expect(key, None) for key in rollbacks), *ops])
        except Conflict as conflict:
            name = involved[rollbacks.index(conflict.key)]
            raise WrongState(f"the run {name} is being rolled back; resume it afterwards") from None
        still = [n for n in freezes if n not in lifted] if run == EVERYTHING else above
        return {"resumed": lifted, "still_frozen": still}


def _describe(run: str) -> str:
    return "everything" if run == EVERYTHING else f"the run {run}"


def _check(run: str) -> None:
    try:
        Caller(run=None if run == EVERYTHING else run).check()
    except Unreadable as problem:
        raise UsageError(str(problem)) from None
