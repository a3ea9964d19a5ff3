"""Gives a run to callers that name none, and counts each run's calls."""

import asyncio
import json
from dataclasses import dataclass

from checkvalve.core.call import Caller
from checkvalve.core.errors import StoreError
from checkvalve.core.ids import digest, new_id
from checkvalve.core.values import compact
from checkvalve.engine.guards.freezes import lineage
from checkvalve.engine.state import keys
from checkvalve.store.base import Add, Conflict, Expect, Index, Op, Put, Store, version_of

IDLE = 1800.0
_SYNC_EVERY = 60.0
_LIST_EVERY = 5.0


@dataclass
class _Seat:
    run: str = ""
    used_at: float = 0.0
    synced_at: float = 0.0


class Runs:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._seats: dict[tuple[str, str, str], _Seat] = {}
        self._listed: dict[str, float] = {}
        self._syncing: dict[tuple[str, str, str], asyncio.Task[None]] = {}

    async def name(self, caller: Caller, identity: str) -> str:
        if caller.run:
            return caller.run
        who = (caller.agent, identity, caller.address)
        seat = self._seats.setdefault(who, _Seat())
        now = self._store.now()
        if now - seat.used_at > IDLE:
            seat.run = new_id("run")
        seat.used_at = now
        if now - seat.synced_at > _SYNC_EVERY:
            if who not in self._syncing:
                self._syncing[who] = asyncio.create_task(self._sync(who, seat))
            await asyncio.shield(self._syncing[who])
        return seat.run

    async def _sync(self, who: tuple[str, str, str], seat: _Seat) -> None:
        """Agrees on the run with the other replicas. Reads must pass even if that fails."""
        key = keys.seat(digest(*who))
        try:
            while True:
                (entry,) = await self._store.read([key])
                now = self._store.now()
                run, synced_at = json.loads(entry.value) if entry else ("", 0)
                if now - synced_at <= IDLE + _SYNC_EVERY:
                    seat.run = run
                put = Put(key, compact([seat.run, now]).encode(), 2 * IDLE)
                try:
                    await self._store.commit([Expect(key, version_of(entry)), put])
                except Conflict:
                    continue
                seat.synced_at = now
                return
        except StoreError:
            return
        finally:
            del self._syncing[who]

    def forget_idle(self) -> None:
        now = self._store.now()
        self._seats = {who: s for who, s in self._seats.items() if now - s.used_at <= IDLE}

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


async def family(store: Store, run: str) -> list[str]:
    """The run, and all below it."""
    return [run, *(name for name, _ in await store.members(keys.descendants(run), limit=10**6))]
