"""Runs: their names, their counts, and what expressions see of them as `run`.

`A.B` is a child of the run `A`. It is frozen with it, and sees its labels, memory and model.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from checkvalve.core import codec
from checkvalve.core.call import Caller, Scope
from checkvalve.core.errors import StoreError
from checkvalve.core.ids import digest, new_id
from checkvalve.engine.state import keys
from checkvalve.eventlog.events import CallEvent, from_json
from checkvalve.store.base import Add, Conflict, Entry, Expect, Index, Op, Put, Store, version_of
from checkvalve.store.vault import Vault

IDLE = 1800.0
CHAOS_LABEL = "checkvalve.chaos"  # the share of distinct writes that lose their first reply
_SYNC_EVERY = 60.0
_LIST_EVERY = 5.0


def lineage(run: str) -> list[str]:
    """The run's ancestors, the oldest first, and then the run."""
    parts = run.split(".")
    return [".".join(parts[:size]) for size in range(1, len(parts) + 1)]


def labels_in(entries: Iterable[Entry | None]) -> dict[str, str]:
    return {k: v for entry in entries if entry for k, v in json.loads(entry.value).items()}


async def family(store: Store, run: str) -> list[str]:
    """The run, and all below it."""
    return [run, *(name for name, _ in await store.members(keys.descendants(run), limit=10**6))]


async def events_of(store: Store, run: str, most: int = 2**62) -> AsyncGenerator[CallEvent, None]:
    """The newest first."""
    beyond = None
    while most > 0 and (
        page := await store.log(tag=run, beyond=beyond, newest_first=True, limit=min(most, 200))
    ):
        most -= len(page)
        for entry in page:
            if isinstance(event := from_json(json.loads(entry.value)), CallEvent):
                yield event
        beyond = page[-1].position


async def run_facts(
    store: Store, vault: Vault, run: str, remembered: Sequence[str], memory_from: str = ""
) -> Scope:
    runs = lineage(run)
    counts = [keys.run_count(run, name) for name in ("calls", "writes")]
    models, labels = list(map(keys.model, runs)), list(map(keys.labels, runs))
    memory = [
        keys.memory(name, field)
        for name in runs
        if len(name) >= len(memory_from)
        for field in remembered
    ]
    names = [*counts, *models, *labels, *memory]
    found = {name: e for name, e in zip(names, await store.read(names), strict=True) if e}
    calls, writes = (int(found[name].value) if name in found else 0 for name in counts)
    return {
        "calls": calls,
        "writes": writes,
        "model": next((found[n].value.decode() for n in reversed(models) if n in found), None),
        "labels": labels_in(map(found.get, labels)),
        "memory": dict(vault.load(n, found[n], tuple[str, Any]) for n in memory if n in found),
    }


@dataclass
class _Assigned:
    """The run that was given to a caller who names none."""

    run: str = ""
    used_at: float = 0.0
    synced_at: float = 0.0


class Runs:
    """Gives a run to callers that name none, and counts each run's calls."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._assigned: dict[tuple[str, str, str], _Assigned] = {}
        self._listed: dict[str, float] = {}
        self._syncing: dict[tuple[str, str, str], asyncio.Task[None]] = {}

    async def name(self, caller: Caller, identity: str) -> str:
        if caller.run:
            return caller.run
        who = (caller.agent, identity, caller.address)
        assigned = self._assigned.setdefault(who, _Assigned())
        now = self._store.now()
        if now - assigned.used_at > IDLE:
            assigned.run = new_id("run")
        assigned.used_at = now
        if now - assigned.synced_at > _SYNC_EVERY:
            if who not in self._syncing:
                self._syncing[who] = asyncio.create_task(self._sync(who, assigned))
            await asyncio.shield(self._syncing[who])
        return assigned.run

    async def _sync(self, who: tuple[str, str, str], assigned: _Assigned) -> None:
        """Agrees on the run with the other replicas. Reads must pass even if that fails."""
        key = keys.assigned_run(digest(*who))
        try:
            while True:
                (entry,) = await self._store.read([key])
                now = self._store.now()
                run, synced_at = json.loads(entry.value) if entry else ("", 0)
                if now - synced_at <= IDLE + _SYNC_EVERY:
                    assigned.run = run
                put = Put(key, codec.encode([assigned.run, now]), 2 * IDLE)
                try:
                    await self._store.commit([Expect(key, version_of(entry)), put])
                except Conflict:
                    continue
                assigned.synced_at = now
                return
        except StoreError:
            return
        finally:
            del self._syncing[who]

    def forget_idle(self) -> None:
        now = self._store.now()
        self._assigned = {who: a for who, a in self._assigned.items() if now - a.used_at <= IDLE}

    def count(self, run: str, what: str) -> Add:
        return Add(keys.run_count(run, what), 1, self._store.retention)

    def arrival(self, run: str) -> list[Op]:
        ops: list[Op] = [self.count(run, "calls")]
        ops += [Index(keys.descendants(parent), run, 0) for parent in lineage(run)[:-1]]
        if (now := self._store.now()) - self._listed.get(run, 0) > _LIST_EVERY:
            self._listed[run] = now
            ops.append(Index(keys.RUNS, run, -now))
        return ops

    async def unlist_old(self) -> None:
        """The index has the newest first, so the old ones lie past those that are kept."""
        self._listed.clear()
        store, kept = self._store, 0
        bound = store.retention - store.now()
        while page := await store.members(keys.RUNS, up_to=bound, offset=kept):
            kept += len(page)
        # A run that has arrived since moves the others down, so the offset alone proves nothing.
        rest = await store.members(keys.RUNS, offset=kept, limit=10_000)
        if old := [(run, score) for run, score in rest if score > bound]:
            await store.commit(
                [
                    Index(name, run, None)
                    for run, _ in old
                    for name in (keys.RUNS, *map(keys.descendants, lineage(run)[:-1]))
                ]
            )
