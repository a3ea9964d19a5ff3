"""Stores each transition of a write, with all that follows from it, in one commit."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass

import msgspec

from checkvalve.core.lifecycle import LOCKING, OPEN, OWNED, State
from checkvalve.engine.state import items, keys
from checkvalve.engine.state.records import Record
from checkvalve.engine.state.transaction import Transaction
from checkvalve.store.base import Conflict, Delete, Expect, Index, Op, Put, Raise, Store

# With one sweep a second, a dead owner's calls move on within 15 seconds.
LEASE = 8.0
RENEW_EVERY = 2.0
LAST_WRITE_TTL = 600.0  # the time of a last write matters for one minute


@dataclass
class _Lease:
    call_id: str
    version: str
    until: float
    lapsed: bool = False  # stays true after a renewal, as what was fetched before the pause is old


def micros(seconds: float) -> int:
    return int(seconds * 1e6)


class Ledger:
    """Every commit expects the record's version, so a process that was replaced cannot write."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._leases: dict[str, _Lease] = {}  # by owner token

    async def get(self, call_id: str) -> Record | None:
        return (await self.get_many([call_id]))[0]

    async def get_many(self, call_ids: Sequence[str]) -> list[Record | None]:
        entries = await self._store.read([keys.call(call_id) for call_id in call_ids])
        return [entry and Record.decode(entry) for entry in entries]

    async def queued(self) -> AsyncIterator[Record]:
        """The calls that wait for a person, the oldest first."""
        ids = [call_id for call_id, _ in await self._store.members(keys.QUEUE, limit=2**31)]
        for start in range(0, len(ids), 500):
            for record in await self.get_many(ids[start : start + 500]):
                if record and record.is_queued:
                    yield record

    async def next_version(self, record: Record, timeout: float) -> Record | None:
        await self._store.wait(keys.call(record.id), record.version, timeout)
        return await self.get(record.id)

    def begin(self, record: Record) -> Transaction:
        return Transaction(record, self._store.now())

    async def surface(self, record: Record) -> None:
        """An unknown call that has come into another's way needs a person now."""
        if record.quiet:
            tx = self.begin(record)
            tx.record.quiet = False
            with contextlib.suppress(Conflict):
                await self.commit(tx)

    async def commit(self, tx: Transaction) -> Record:
        """Raises Conflict if the record has moved meanwhile, or another expectation fails."""
        new, now = tx.record, self._store.now()
        if new.state in OWNED:
            new.due_at = now + LEASE
        old = tx.before
        if not old.version:
            old = msgspec.structs.replace(old, claims=[], locks=[], due_at=0.0)
        new.version = await self._store.commit(
            [
                self._owner_check(old),
                *_given_up(old, new),
                *tx.ops,
                *([new.log(tx.event)] if tx.event else ()),
                Put(keys.call(new.id), new.encode(), None if new.state in OPEN else new.keep, True),
                *_locks_and_queues(old, new, self._store.retention),
                *(Put(keys.lock(name), new.id.encode(), 2 * LEASE) for name in tx.lingering),
                *_consequences(old, new, now),
                *items.consequences(old, new, now, self._store.retention),
            ]
        )
        if new.state in OWNED:
            lease = self._leases.setdefault(new.owner, _Lease(new.id, new.version, new.due_at))
            self._extend(lease, now)
            lease.version = new.version
        return new

    def _owner_check(self, record: Record) -> Op:
        """A method, so that the fault simulation can take it away and show that it is missed."""
        return Expect(keys.call(record.id), record.version)

    def _extend(self, lease: _Lease, since: float) -> None:
        lease.lapsed |= since > lease.until
        lease.until = max(lease.until, since + LEASE)

    def lease_holds(self, record: Record) -> bool:
        """False if this process was paused, or cut off from the store, for a whole lease."""
        lease = self._leases.get(record.owner)
        return lease is None or (not lease.lapsed and self._store.now() <= lease.until)

    @property
    def has_calls(self) -> bool:
        return bool(self._leases)

    def is_mine(self, record: Record) -> bool:
        return record.owner in self._leases

    def disown(self, owner: str) -> None:
        self._leases.pop(owner, None)

    async def renew_leases(self) -> None:
        now = self._store.now()
        aging = [lease for lease in self._leases.values() if lease.until - now < LEASE - 1]
        await asyncio.gather(*(self._renew(lease, now) for lease in aging))

    async def _renew(self, lease: _Lease, now: float) -> None:
        # Only the index changes, so a renewal never conflicts with the owner's next transition.
        still_mine = Expect(keys.call(lease.call_id), lease.version)
        with contextlib.suppress(Conflict):
            await self._store.commit([still_mine, Index(keys.DUE, lease.call_id, now + LEASE)])
            self._extend(lease, now)


def _given_up(old: Record, new: Record) -> Iterator[Op]:
    """First in its commit: a full Redis lets a script go on if it begins by freeing space."""
    if old.expires_at and old.state in OPEN and new.state not in OPEN:
        yield Index(keys.holds(new.agent), new.id, None)


def _locks_and_queues(old: Record, new: Record, retention: float) -> Iterator[Op]:
    if new.locks != old.locks:
        taken = (name for name in new.locks if name not in old.locks)
        yield from (Put(keys.lock(name), new.id.encode()) for name in taken)
        yield from (Delete(keys.lock(name)) for name in old.locks if name not in new.locks)
    if not (new.resources or old.resources):
        return
    for name in new.waits_for:
        if name not in old.waits_for or new.keep != old.keep:
            yield Index(keys.waiters(name), new.id, -new.created_at)
            yield Put(keys.had_waiters(name), b"", max(new.keep, retention))
    left = (name for name in old.waits_for if name not in new.waits_for)
    yield from (Index(keys.waiters(name), new.id, None) for name in left)


def _consequences(old: Record, new: Record, now: float) -> Iterator[Op]:
    pointer = new.id.encode()
    if new.due_at != old.due_at:
        yield Index(keys.DUE, new.id, new.due_at or None)
    if new.is_queued != old.is_queued:
        yield Index(keys.QUEUE, new.id, new.created_at if new.is_queued else None)
    if new.read_back:
        yield Index(new.read_back, new.id, 0 if new.state in LOCKING else None)

    if (
        old.state is State.SENDING
        and new.state in (State.APPLIED, State.UNKNOWN)
        and not new.is_read
        and (new.claims or new.undoes)  # else only shadow mode let it through
    ):
        made_at = new.sent_at if new.expires_at else new.created_at
        yield Raise(keys.last_write(f"run:{new.run}"), micros(made_at), LAST_WRITE_TTL)
        yield from (
            Raise(keys.last_write(name), micros(new.sent_at), LAST_WRITE_TTL)
            for name in new.resources
        )

    if new.state is State.UNDONE:  # its claims were given up long ago, and may be another call's
        return
    if new.state in OPEN:
        added = (name for name in dict.fromkeys(new.claims) if name not in old.claims)
        yield from (Put(keys.open_call(name), pointer) for name in added)
        dropped = (name for name in dict.fromkeys(old.claims) if name not in new.claims)
        yield from (Delete(keys.open_call(name)) for name in dropped if new.claims)
        return
    for name in dict.fromkeys(old.claims):
        if new.state is State.DENIED:  # equal calls must still find it
            yield Put(keys.open_call(name), pointer, new.expires_at - now + 60)
        elif new.failed_unheard:
            yield Put(keys.open_call(name), pointer, new.keep)
        else:
            yield Delete(keys.open_call(name))
    if new.state is State.APPLIED:
        names = dict.fromkeys([*new.claims, *new.intents])
        yield from (Put(keys.last_applied(name), pointer, new.keep) for name in names)
    yield from map(Delete, new.sealed)
