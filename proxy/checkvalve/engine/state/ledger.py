"""Stores each transition of a write, with all that follows from it, in one commit."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from checkvalve.core.lifecycle import LOCKING, OPEN, OWNED, State, check_transition
from checkvalve.engine.state import keys
from checkvalve.engine.state.records import Record
from checkvalve.eventlog import events
from checkvalve.store.base import Charge, Conflict, Delete, Expect, Index, Op, Put, Raise, Store

# With one sweep a second, a dead owner's calls move on within 15 seconds.
LEASE = 8.0
RENEW_EVERY = 2.0
MARK_TTL = 600.0  # marks matter for one minute


@dataclass
class _Lease:
    call_id: str
    version: str
    until: float
    lapsed: bool = False  # once true it stays so: what was fetched before a pause is old


def micros(seconds: float) -> int:
    return int(seconds * 1e6)


def is_freeze(error: Exception) -> bool:
    """Whether a commit failed because its run had been frozen meanwhile."""
    return isinstance(error, Conflict) and error.key.startswith(keys.frozen(""))


class Ledger:
    """Every save expects the version that it started from, which no former owner can have."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._leases: dict[str, _Lease] = {}  # by owner token

    async def get(self, call_id: str) -> Record | None:
        return (await self.get_many([call_id]))[0]

    async def get_many(self, call_ids: Sequence[str]) -> list[Record | None]:
        entries = await self._store.read([keys.call(call_id) for call_id in call_ids])
        return [entry and Record.decode(entry) for entry in entries]

    async def next_version(self, record: Record, timeout: float) -> Record | None:
        await self._store.wait(keys.call(record.id), record.version, timeout)
        return await self.get(record.id)

    async def move(
        self,
        record: Record,
        state: State,
        ops: Sequence[Op] = (),
        details: dict[str, Any] | None = None,
        **changes: Any,
    ) -> Record:
        """Makes a transition and logs it. Raises Conflict if the record has moved meanwhile."""
        check_transition(record.state, state)
        now = self._store.now()
        moved = record.changed(**{"state": state, "reason": "", "due_at": 0.0, **changes})
        if state not in LOCKING:
            moved.locks = []
        if state in (State.FAILED, State.APPROVED):
            ops = [*ops, *(Charge(*charge).refund() for charge in record.charges)]
            moved.charges = []
        if state not in OPEN:
            moved.settled_at, moved.args = now, {}
        if state is not State.CLAIMED:
            ops = [*ops, events.transition(moved, now, details)]
        return await self._save(record, moved, ops, now)

    async def update(self, record: Record, ops: Sequence[Op] = (), **changes: Any) -> Record:
        return await self._save(record, record.changed(**changes), ops, self._store.now())

    async def surface(self, record: Record) -> None:
        """An unknown call that has come into another's way needs a person now."""
        if record.quiet:
            with contextlib.suppress(Conflict):
                await self.update(record, quiet=False)

    async def _save(self, old: Record, new: Record, ops: Sequence[Op], now: float) -> Record:
        if new.state in OWNED:
            new.due_at = now + LEASE
        before = old if old.version else old.changed(claims=[], locks=[], due_at=0.0)
        ttl = None if new.state in OPEN else new.keep
        new.version = await self._store.commit(
            [
                self._owner_check(old),
                *ops,
                Put(keys.call(new.id), new.encode(), ttl, wake=True),
                *_consequences(before, new, now),
            ]
        )
        if new.state in OWNED:
            lease = self._leases.setdefault(new.owner, _Lease(new.id, new.version, new.due_at))
            self._extend(lease, now)
            lease.version = new.version
        return new

    def _owner_check(self, record: Record) -> Op:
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


def _consequences(old: Record, new: Record, now: float) -> Iterator[Op]:
    pointer = new.id.encode()
    if new.due_at != old.due_at:
        yield Index(keys.DUE, new.id, new.due_at or None)
    if new.is_queued != old.is_queued:
        yield Index(keys.QUEUE, new.id, new.created_at if new.is_queued else None)
    yield from (Put(keys.lock(name), pointer) for name in new.locks if name not in old.locks)
    yield from (Delete(keys.lock(name)) for name in old.locks if name not in new.locks)
    if new.read_back:
        yield Index(new.read_back, new.id, 0 if new.state in LOCKING else None)

    if (
        old.state is State.SENDING
        and new.state in (State.APPLIED, State.UNKNOWN)
        and not new.is_read
        and (new.claims or new.undoes)  # else only shadow mode let it through
    ):
        made_at = new.sent_at if new.expires_at else new.created_at
        yield Raise(keys.last_write(f"run:{new.run}"), micros(made_at), MARK_TTL)
        yield from (
            Raise(keys.last_write(name), micros(new.sent_at), MARK_TTL) for name in new.marks
        )

    if new.state is State.UNDONE:  # its claims were given up long ago, and may be another call's
        return
    if new.state in OPEN:
        yield from (Put(keys.open_call(n), pointer) for n in new.claims if n not in old.claims)
        return
    for name in old.claims:
        if new.state is State.DENIED:  # equal calls must still find it
            yield Put(keys.open_call(name), pointer, new.expires_at - now + 60)
        elif new.failed_unheard:
            yield Put(keys.open_call(name), pointer, new.keep)
        else:
            yield Delete(keys.open_call(name))
    if new.state is State.APPLIED:
        names = [*new.claims, *new.intents]
        yield from (Put(keys.last_applied(name), pointer, new.keep) for name in names)
    yield from map(Delete, new.sealed)
