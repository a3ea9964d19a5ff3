"""Writes that name the same resource take turns.

Nobody waits while holding a lock, so there is no deadlock: a call that meets a taken lock gives
up all of its own, waits, and then asks for every lock that it has learnt of in one commit.
"""

from collections.abc import Iterable

from checkvalve.core.lifecycle import LOCKING, State
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.state import keys
from checkvalve.engine.state.records import Record
from checkvalve.engine.turn import Turn
from checkvalve.store.base import unchanged

_LONGEST_WAIT = 60.0


class Busy(Exception):
    def __init__(self, holder: Record) -> None:
        self.holder = holder


class Locks:
    def __init__(self, context: Context) -> None:
        self._context = context

    async def take(self, turn: Turn, wanted: Iterable[str]) -> None:
        """Raises Busy, or Conflict if another call was quicker."""
        store, ledger, record = self._context.store, self._context.ledger, turn.record
        turn.wanted_locks = list(dict.fromkeys([*turn.wanted_locks, *wanted]))
        missing = [name for name in turn.wanted_locks if name not in record.locks]
        if not missing:
            return
        if record.state is State.UNKNOWN:
            raise Refusal(Verdict.BLOCKED, "It would now write to other resources than at first.")
        names = [keys.lock(name) for name in missing]
        entries = await store.read(names)
        holders = await ledger.get_many([entry.value.decode() for entry in entries if entry])
        if live := [holder for holder in holders if holder and holder.state in LOCKING]:
            raise Busy(max(live, key=lambda holder: holder.state is State.UNKNOWN))
        ops = [*unchanged(names, entries), *turn.unsaved()]
        turn.saved(await ledger.update(record, ops, locks=record.locks + missing))

    async def wait_for(self, turn: Turn, holder: Record) -> None:
        ledger = self._context.ledger
        if turn.record.locks:
            turn.saved(await ledger.update(turn.record, locks=[]))
        left = turn.call.time + _LONGEST_WAIT - self._context.store.now()
        if left <= 0 or self._context.background.draining:
            reason = f"Call {holder.id} is still writing to the same resource."
            raise Refusal(Verdict.UNAVAILABLE, reason)
        await self._context.store.wait(keys.call(holder.id), holder.version, min(left, 5))
