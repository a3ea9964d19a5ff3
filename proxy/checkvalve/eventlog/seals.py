"""Chains the log's events with a keyed hash, a stretch at a time, off the path of calls.

A seal names a stretch of the log and has its hash, which takes in that of the seal before. Seals
are entries of the log, so retention trims them after their events. The head is a copy of the
last one, under a key of its own, which shows up a log whose end was cut off.
"""

import asyncio
import contextlib
import json

from msgspec import Struct, convert
from msgspec.structs import asdict, replace

from checkvalve.core.errors import StoreError
from checkvalve.core.values import compact
from checkvalve.store.base import (
    ASIDE,
    FORMAT,
    Append,
    Conflict,
    Entry,
    Expect,
    Logged,
    Op,
    Put,
    Store,
    version_of,
)
from checkvalve.store.signing import Signer
from checkvalve.store.vault import Vault

SEAL_EVERY = 2.0
SEALS = f"{ASIDE}seals"  # their tag
HEAD = "log-head"

_HEAD_OUTLIVES = 180 * 86400.0  # the events, which are trimmed only while a server is up
_STRETCH = 500
_LAST_SEAL_TIMEOUT = 1.0


class Seal(Struct, frozen=True):
    """A hash over a stretch of the log, chained to the one before."""

    number: int = 0
    hash: str = ""
    at: float = 0.0
    after: str | None = None  # the stretch: beyond this position, up to and with the next
    up_to: str | None = None
    count: int = 0
    first_at: float = 0.0  # of its events
    last_at: float = 0.0
    previous: str = ""  # the hash and time of the seal before
    previous_at: float = 0.0
    holed: bool = False  # something was deleted before it could be sealed

    @staticmethod
    def decode(entry: Logged, signer: Signer) -> "Seal | None":
        """None unless it is genuine."""
        if not signer.check(entry.value) or (data := json.loads(entry.value))["kind"] != "seal":
            return None
        return convert(data, Seal)


class Head(Struct, frozen=True):
    """The latest seal, and how far back the log must reach."""

    seal: Seal
    retention: float
    trimmed_to: float = 0.0  # how far an earlier, shorter retention may have reached

    def horizon(self, now: float) -> float:
        """Retention explains the loss of what is older."""
        return max(self.trimmed_to, now - self.retention)


def hashed(entry: Logged) -> bytes:
    return b"%b %d %b" % (entry.position.encode(), len(entry.value), entry.value)


async def read_head(store: Store, vault: Vault) -> tuple[Entry | None, Head | None]:
    """The head is None if it is missing or not genuine."""
    (entry,) = await store.read([HEAD])
    if entry:
        with contextlib.suppress(StoreError):
            return entry, vault.load(HEAD, entry, Head)
        return entry, None
    # Where the head has expired, the last seal stands in for it.
    for last in await store.log(tag=SEALS, newest_first=True, limit=1):
        seal = Seal.decode(last, vault.signer())
        if seal and store.now() - seal.at > _HEAD_OUTLIVES:
            return None, Head(seal, 0.0)
    return None, None


class Sealer:
    """Every process runs one. The head's version lets only one of them seal a stretch."""

    def __init__(self, store: Store, vault: Vault, signer: Signer) -> None:
        self._store, self._vault, self._signer = store, vault, signer
        self._head = Head(Seal(), store.retention)

    async def finish(self) -> None:
        """As the process stops. What is left over is sealed by the next to start."""
        with contextlib.suppress(StoreError, TimeoutError):
            async with asyncio.timeout(_LAST_SEAL_TIMEOUT):
                while not await self.seal():
                    pass

    async def tick(self) -> None:
        known = self._head.seal.number
        await self._catch_up()
        # While another process is at it, this one need not read the events too.
        if not known or self._head.seal.number == known:
            await self.seal()

    async def _catch_up(self) -> Entry | None:
        entry, head = await read_head(self._store, self._vault)
        if self._signer.seal != self._head.seal.number:  # an operator has restored the store
            self._head = Head(Seal(), self._store.retention)
        # A head that has gone back is not followed: the break must stay in the chain.
        if head and head.seal.number >= self._head.seal.number:
            self._know(head)
        return entry

    def _know(self, head: Head) -> None:
        self._head, self._signer.seal = head, head.seal.number

    async def seal(self) -> bool:
        """Seals all that there is. False if another process was quicker."""
        store = self._store
        while True:
            entry = await self._catch_up()
            old, now = self._head, store.now()
            events = await store.log(beyond=old.seal.up_to, limit=_STRETCH)
            if not events and old.retention == store.retention:
                return True
            head = Head(old.seal, store.retention, old.horizon(now) if old.seal.number else 0.0)
            ops: list[Op] = [Expect(HEAD, version_of(entry))]
            if events:
                holed = await store.log_has_hole(old.seal.up_to, events[-1].position)
                head = replace(head, seal=replace(self._next(old.seal, events, now), holed=holed))
                logged = {"format": FORMAT, "kind": "seal", **asdict(head.seal)}
                ops.append(Append(compact(logged).encode(), SEALS))
            sealed = self._vault.seal(HEAD, head)
            try:
                await store.commit([*ops, Put(HEAD, sealed, store.retention + _HEAD_OUTLIVES)])
            except Conflict:
                return False
            self._know(head)
            if len(events) < _STRETCH // 2:
                return True

    def _next(self, last: Seal, events: list[Logged], now: float) -> Seal:
        link = self._signer.link(last.hash)
        for event in events:
            link.update(hashed(event))
        return Seal(
            number=last.number + 1,
            hash=link.hexdigest(),
            at=now,
            after=last.up_to,
            up_to=events[-1].position,
            count=len(events),
            first_at=self._time(events[0], now),
            last_at=self._time(events[-1], now),
            previous=last.hash,
            previous_at=last.at,
        )

    def _time(self, event: Logged, now: float) -> float:
        """A forged event must not make its stretch look old enough to be trimmed."""
        return float(json.loads(event.value)["at"]) if self._signer.check(event.value) else now
