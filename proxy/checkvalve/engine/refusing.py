"""Turns whatever stopped a call before its send into a refusal, and records it."""

import contextlib
import logging
from typing import Any

from checkvalve.core.errors import StoreError, Unreadable
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.ports import Broken, NotSent
from checkvalve.engine.request.parse import as_refusal
from checkvalve.engine.send.settle import Settling
from checkvalve.engine.state import keys
from checkvalve.engine.state.records import Record
from checkvalve.engine.turn import Turn
from checkvalve.eventlog import events
from checkvalve.policy.expressions import EvaluationError
from checkvalve.store.base import Conflict

log = logging.getLogger(__name__)


def held_up() -> Refusal:
    return Refusal(Verdict.UNAVAILABLE, "Checkvalve was held up, and its checks are too old.")


def refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, Unreadable | EvaluationError):
        return as_refusal(error)
    if isinstance(error, StoreError):
        return Refusal(Verdict.UNAVAILABLE, "Checkvalve's store is down.")
    if isinstance(error, Conflict) and error.key.startswith(keys.frozen("")):
        return Refusal(Verdict.FROZEN, "It was frozen while this call was being checked.")
    if isinstance(error, Conflict):
        return held_up()
    if isinstance(error, NotSent):
        return Refusal(Verdict.UNAVAILABLE, f"The upstream cannot be reached: {error}.")
    if isinstance(error, Broken):
        return Refusal(Verdict.INVALID, f"The request did not arrive whole: {error}.")
    log.error("a call failed before it was sent", exc_info=error)
    return Refusal(Verdict.UNAVAILABLE, "Checkvalve had an internal error.")


class Refusing:
    def __init__(self, context: Context, settling: Settling) -> None:
        self._context = context
        self._settling = settling

    async def withdraw(self, record: Record, error: Exception, seen: dict[str, Any]) -> Refusal:
        """Frees what an attempt had taken. A commit that failed may have taken something too."""
        refusal = refusal_for(error)

        async def withdraw() -> None:
            await self._settling.withdraw(record, refusal, seen)

        if isinstance(error, StoreError):
            self._context.background.persist_later(withdraw)
        elif record.version:
            await self._context.background.persist(withdraw)
        else:
            return refusal
        refusal.about = record.id  # the record's own event says it
        return refusal

    async def log(self, record: Record, turn: Turn | None, refusal: Refusal) -> None:
        store = self._context.store
        details = {"verdict": refusal.verdict, "reason": refusal.reason, "about": refusal.about}
        details |= turn.seen() if turn else {"policy": self._context.policy.hash}
        logged = [events.append("refused", record, store.now(), details)]
        if first := refusal.about or events.repeated_call(details):
            logged.append(events.repeat(first, record, store.now()))
        with contextlib.suppress(StoreError):
            await store.commit([*(turn.counts if turn else ()), *logged])
