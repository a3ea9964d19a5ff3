"""Checks the log against its signatures, seals and head, in one pass and constant memory."""

import contextlib
import json
import re
import time
from collections.abc import AsyncGenerator
from typing import Any

from checkvalve.core.errors import UsageError
from checkvalve.eventlog.seals import SEALS, Head, Seal, hashed, read_head
from checkvalve.history.reading import entries
from checkvalve.store.base import Logged, Store, position_order
from checkvalve.store.vault import Vault

Report = dict[str, Any]

_MOST_PROBLEMS = 50
_REPORT_EVERY = 2000
_SLACK = 10.0  # replicas with unequal retention take turns to write the head


def _when(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(at))


def _described(entry: Logged) -> str:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        event = json.loads(entry.value)
        return f"the event at {entry.position} ({event['kind']:.20}, {event['call']:.20})"
    return f"the event at {entry.position}"


class Verification:
    def __init__(self, store: Store, vault: Vault, expected_head: str = "") -> None:
        self._store, self._vault, self._signer = store, vault, vault.signer()
        if not re.fullmatch(r"([0-9]{1,18}:[0-9a-f]{40})?", expected_head):
            raise UsageError("the head must be as `checkvalve log verify` printed it: NUMBER:HASH")
        number, _, self._expected_hash = expected_head.partition(":")
        self._expected_number = int(number or 0)
        self._problems: list[str] = []
        self._problem_count = self._events = self._sealed = 0
        self._numbers: dict[bytes, int] = {}  # each writer's last
        self._oldest_at: float | None = None
        self._log = entries(store)
        self._next: Logged | None = None
        self._last = Seal()

    async def run(self) -> AsyncGenerator[Report, None]:
        """Reports its progress as `{"events": N}`, and at the end the result, which has `ok`."""
        await self._vault.check_to_read(self._store)
        stored, head = await read_head(self._store, self._vault)
        if stored and not head:
            self._note("the head of the chain was edited")
        self._head = head or Head(Seal(), float("inf"))
        self._next = await anext(self._log, None)
        async for entry in entries(self._store, SEALS):
            if seal := Seal.decode(entry, self._signer):
                async for report in self._check_stretch(seal):
                    yield report
            else:
                self._note(f"the seal at {entry.position} was edited or forged")
        await self._check_end(has_head=bool(stored or head))
        async for report in self._check_unsealed():
            yield report
        yield self._result()

    def _note(self, problem: str) -> None:
        self._problem_count += 1
        if len(self._problems) < _MOST_PROBLEMS:
            self._problems.append(problem)

    def _is_trimmed(self, at: float) -> bool:
        """By the time now, as a server goes on trimming while this reads."""
        return at <= self._head.horizon(self._store.now()) + _SLACK

    def _check_event(self, entry: Logged) -> int:
        """Returns the number of the latest seal that its writer knew of."""
        self._events += 1
        if not (signature := self._signer.check(entry.value)):
            self._note(f"{_described(entry)} was edited or forged")
            return 0
        if signature.number <= self._numbers.get(signature.writer, 0):
            self._note(f"{_described(entry)} is a copy, or out of order")
        self._numbers[signature.writer] = signature.number
        if self._oldest_at is None:
            self._oldest_at = json.loads(entry.value)["at"]
        return signature.seal

    async def _check_stretch(self, seal: Seal) -> AsyncGenerator[Report, None]:
        self._check_link(seal)
        start, end = position_order(seal.after or "0"), position_order(seal.up_to or "0")
        link, count, known, noted = self._signer.link(seal.previous), 0, 0, self._problem_count
        while self._next and (position := position_order(self._next.position)) <= end:
            known = max(known, self._check_event(self._next))
            if position > start:
                link.update(hashed(self._next))
                count += 1
            if not self._events % _REPORT_EVERY:
                yield {"events": self._events}
            self._next = await anext(self._log, None)
        self._sealed = self._events
        when = f"from {_when(seal.first_at)} to {_when(seal.last_at)}"
        if known >= seal.number:
            self._note(f"the events {when} were sealed anew, after their seals were removed")
        elif count < seal.count:
            if not self._is_trimmed(seal.first_at if count else seal.last_at):
                self._note(f"{seal.count - count} of the {seal.count} events {when} were removed")
        elif link.hexdigest() != seal.hash and noted == self._problem_count:
            self._note(f"the events {when} were reordered, replaced or added to")
        if seal.holed:
            self._note(f"part of the log was removed just before it was sealed at {_when(seal.at)}")

    def _check_link(self, seal: Seal) -> None:
        last, self._last = self._last, seal
        if seal.number <= last.number:
            self._note(f"at {_when(seal.at)} the chain goes back from seal {last.number}")
        elif seal.previous != last.hash and (
            seal.number == last.number + 1 or not self._is_trimmed(seal.previous_at)
        ):
            self._note(f"the log before {_when(seal.previous_at)} has a part removed, with seals")
        for known, whose in (
            (self._head.seal, "the head"),
            (Seal(self._expected_number, self._expected_hash), "the head that you gave"),
        ):
            if seal.number == known.number and seal.hash != known.hash:
                self._note(f"seal {seal.number} is not {whose}")

    async def _check_end(self, *, has_head: bool) -> None:
        head = self._head.seal
        if self._last.number < head.number:
            if not self._is_trimmed(head.at):
                self._note(f"the end of the log was cut off: it was sealed up to {_when(head.at)}")
            self._last = head
        # The first seal may have been made since the head was looked for.
        if self._last.number and not has_head and not (await self._fresh_head()):
            self._note("the head of the chain was removed, so the end may have been cut off")
        if self._last.number < self._expected_number:
            self._note(f"the chain ends at seal {self._last.number}, before the head that you gave")

    async def _fresh_head(self) -> Head | None:
        return (await read_head(self._store, self._vault))[1]

    async def _check_unsealed(self) -> AsyncGenerator[Report, None]:
        known = 0
        while self._next:
            known = max(known, self._check_event(self._next))
            if not self._events % _REPORT_EVERY:
                yield {"events": self._events}
            self._next = await anext(self._log, None)
        # A server may have sealed more meanwhile, and its newest events know of that.
        head = await self._fresh_head()
        if known > max(self._last.number, head.seal.number if head else 0):
            self._note(f"events were written after seal {known}, which was removed")
        elif not self._problem_count and await self._store.log_has_hole(self._last.up_to):
            self._note("part of the log was removed since it was last sealed")

    def _result(self) -> Report:
        ok = not self._problem_count
        return {
            "ok": ok,
            "events": self._events,
            "unsealed": self._events - self._sealed,
            "oldest_at": self._oldest_at,
            "head": f"{self._last.number}:{self._last.hash}" if ok and self._last.number else None,
            "problems": self._problems,
            "more_problems": self._problem_count - len(self._problems),
        }
