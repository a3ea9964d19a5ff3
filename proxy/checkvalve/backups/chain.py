"""Carries the log's chain of seals over to a restored store.

A seal's hash takes in its events' positions, and those differ between SQLite and Redis. So a seal
is made anew, but only if it was right where it came from: a restore does not hide tampering.
"""

import contextlib
from collections import deque

from msgspec import convert
from msgspec.structs import asdict, replace

from checkvalve.backups.identity import FOR_EVER
from checkvalve.core.errors import StoreError
from checkvalve.core.values import compact
from checkvalve.eventlog.seals import HEAD, SEALS, Head, Seal, hashed
from checkvalve.store.base import ASIDE, FORMAT, Logged, Put, position_order
from checkvalve.store.copying import Copier, LogRow, Value
from checkvalve.store.vault import Vault


class Chain:
    def __init__(self, copier: Copier, vault: Vault) -> None:
        self._copier, self._vault, self._signer = copier, vault, vault.signer()
        self._position: str | None = None
        self._unsealed: deque[tuple[Logged, str]] = deque()  # each with its new position
        self._old = self._new = Seal()  # the last seal, as it was and as it is now
        self._sealed_to: str | None = None
        self._stored: Value | None = None
        self.head: Head | None = None

    def take_head(self, stored: Value) -> None:
        self._stored = stored
        with contextlib.suppress(StoreError):
            self.head = convert(self._vault.open(HEAD, stored.value)[0], Head)

    def moved(self, row: LogRow) -> LogRow:
        """For each row of the log, in order."""
        old, value = Logged(row.position, row.value), row.value
        self._position = self._copier.position(row, self._position)
        if not row.tag.startswith(ASIDE):
            self._unsealed.append((old, self._position))
        elif row.tag == SEALS and (seal := Seal.decode(old, self._signer)):
            anew = self._anew(seal)
            self._old, self._new = seal, seal if self._position == row.position else anew
            if self._new != seal:
                logged = {"format": FORMAT, "kind": "seal", **asdict(anew)}
                value = self._signer.sign(compact(logged).encode())
        return LogRow(self._position, row.at, row.tag, value)

    def _anew(self, seal: Seal) -> Seal:
        previous = self._new.hash if seal.previous == self._old.hash else seal.previous
        was, now = self._signer.link(seal.previous), self._signer.link(previous)
        start, end = position_order(seal.after or "0"), position_order(seal.up_to or "0")
        after = self._sealed_to
        while self._unsealed and position_order(self._unsealed[0][0].position) <= end:
            event, self._sealed_to = self._unsealed.popleft()
            if position_order(event.position) <= start:
                after = self._sealed_to
            else:
                was.update(hashed(event))
                now.update(hashed(Logged(self._sealed_to, event.value)))
        hash_ = now.hexdigest() if was.hexdigest() == seal.hash else seal.hash
        return replace(seal, hash=hash_, previous=previous, after=after, up_to=self._sealed_to)

    def new_head(self, now: float) -> list[Put]:
        """A serving Redis may have sealed more between the copies of its head and of its log."""
        stored, head = self._stored, self.head
        if stored is None:
            return [self._vault.put(HEAD, Head(self._new, FOR_EVER))] if self._new.number else []
        ttl = stored.expires and max(1.0, stored.expires - now)
        if head is None:
            return [Put(HEAD, stored.value, ttl)]
        is_reached = head.seal.number <= self._new.number
        seal = self._new if is_reached else replace(head.seal, after=None, up_to=self._sealed_to)
        return [self._vault.put(HEAD, replace(head, seal=seal), ttl)]
