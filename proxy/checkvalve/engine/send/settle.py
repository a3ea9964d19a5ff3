"""Records how a write ended, whoever learnt it: its owner, a read-back, or a person."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any

from checkvalve.core.http import Reply
from checkvalve.core.ids import digest
from checkvalve.core.lifecycle import LOCKING, State
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.guards.beliefs import Beliefs, Sealable
from checkvalve.engine.guards.reply_checks import Checked, Results
from checkvalve.engine.state import keys
from checkvalve.engine.state.ledger import micros
from checkvalve.engine.state.records import Record
from checkvalve.engine.state.replies import Replies
from checkvalve.eventlog import events
from checkvalve.store.base import Conflict, Op, Put, Raise

log = logging.getLogger(__name__)

_FIRST_READ_BACK = 1.0
_FAILED_REPLY_TTL = 600.0  # only for the equal calls that were waiting
_LONGEST_OUTAGE_PAUSE = 10.0


@dataclass
class Result:
    state: State
    reason: str = ""
    status: int = 0
    reply: Reply | None = None
    awaited: bool = False
    moved: Sealable = field(default_factory=dict)
    continues: bool = False
    made: Any = None  # the reply's data, where the action has a read-back
    quiet: bool = False
    checked: Checked = field(default_factory=Checked)
    notes: list[Op] = field(default_factory=list)


def item_name(item: Any) -> str:
    """Names a thing that a write made, so that no read-back takes it for another call's."""
    return digest(str(item["id"]) if _has_id(item) else [item])


def _has_id(item: Any) -> bool:
    return isinstance(item, dict) and item.get("id") is not None


def _things_in(data: Any) -> list[Any]:
    if isinstance(data, dict) and "id" not in data:  # wrapped, as in {"data": {"id": 1}}
        return [data, *(item for item in data.values() if isinstance(item, dict))]
    return [] if data is None else [data]


class Settling:
    def __init__(
        self, context: Context, beliefs: Beliefs, replies: Replies, results: Results
    ) -> None:
        self._results = results
        self._context = context
        self._ledger = context.ledger
        self._beliefs = beliefs
        self._replies = replies

    async def settle(
        self, record: Record, result: Result, ops: list[Op] | None = None, **details: Any
    ) -> Record:
        """Raises Conflict if the record has moved."""
        ops = [*(ops or ()), *result.notes]
        changes: dict[str, Any] = {"reason": result.reason, "awaited": result.awaited}
        if result.status:
            changes["status"] = details["status"] = result.status
        if result.state is State.APPLIED:
            ops += await self._results.effects(record, result.checked)
            details |= result.checked.details
            if problem := result.checked.problem:
                # The agent has not seen it, so its beliefs stay where they were.
                result = replace(result, reply=None, moved={})
                record = record.changed(verdict=Verdict.UNVERIFIED)
                changes["reason"], details["verdict"] = problem, Verdict.UNVERIFIED
            ops += await self._when_applied(record, result)
        elif result.state is State.FAILED and result.reply:
            ttl = record.keep if record.expires_at else _FAILED_REPLY_TTL
            ops.append(self._replies.seal(record, result.reply, ttl))
        elif result.state is State.UNKNOWN:
            now = self._context.store.now()
            changes |= {"unknown_at": now, "quiet": result.quiet and not record.unknown_at}
            changes["due_at"] = now + _FIRST_READ_BACK if record.read_back else 0.0
            if result.moved:
                ops.append(self._beliefs.defer(record, result.moved))
                changes["sealed"] = sorted({*record.sealed, keys.moves(record.id)})
            if record.state is State.UNKNOWN:
                return await self._ledger.update(record, ops, **changes)
        return await self._ledger.move(record, result.state, ops, details, **changes)

    async def _when_applied(self, record: Record, result: Result) -> list[Op]:
        ops = self._beliefs.puts(result.moved)
        if not result.moved and not record.verdict and keys.moves(record.id) in record.sealed:
            ops = await self._beliefs.deferred(record)
        if result.reply:
            ops.append(self._replies.seal(record, result.reply, record.keep))
        if record.read_back:
            owner = record.id.encode()
            made = _things_in(result.made)
            if not any(map(_has_id, made)):
                now = micros(self._context.store.now())
                ops.append(Raise(keys.unowned_item(record.read_back), now, record.keep))
            ops += [
                Put(keys.item_owner(record.read_back, item_name(i)), owner, record.keep)
                for i in made
            ]
        return ops

    async def report(self, sent: Record, result: Result) -> None:
        """The owner's own news, which may come after others have moved the call on."""
        if sent.attempts > 1 and result.state is State.FAILED:
            result = Result(State.UNKNOWN, f"On a resend, {result.reason}", result.status)
        record: Record | None = sent
        while record and _may_report(sent, record, result):
            try:
                if result.continues and result.state is State.FAILED and record.on_retry:
                    await self.return_to_approved(record, "", 0)  # the pass is for the whole call
                else:
                    await self.settle(record, result)
                return
            except Conflict:
                record = await self._ledger.get(sent.id)
        if record and result.state not in (record.state, State.UNKNOWN):
            log.warning("call %s is %s, but its reply says %s", sent.id, record.state, result.state)
            late = {"outcome": result.state, "status": result.status}
            now = self._context.store.now()
            await self._context.store.commit([events.append("late_reply", record, now, late)])

    async def withdraw(self, mine: Record, refusal: Refusal, details: dict[str, Any]) -> None:
        """Ends an attempt that sent nothing. It reads first, as a failed commit may have landed."""
        while (record := await self._ledger.get(mine.id)) and record.owner == mine.owner:
            if record.state not in LOCKING:
                return
            try:
                await self._withdraw(record, refusal, details)
                return
            except Conflict:
                continue

    async def _withdraw(self, record: Record, refusal: Refusal, details: dict[str, Any]) -> None:
        if record.attempts > 1:
            await self.settle(record, Result(State.UNKNOWN, f"No resend: {refusal.reason}"))
        elif record.expires_at and refusal.verdict is Verdict.UNAVAILABLE:
            pause = min(2.0**record.outages, _LONGEST_OUTAGE_PAUSE)
            await self.return_to_approved(record, refusal.reason, pause)
        else:
            state = State.REFUSED if record.state is State.CLAIMED else State.FAILED
            details = {**details, "verdict": refusal.verdict}
            await self._ledger.move(
                record, state, (), details, reason=refusal.reason, verdict=refusal.verdict
            )

    async def return_to_approved(self, record: Record, reason: str, pause: float) -> None:
        await self._ledger.move(
            record,
            State.APPROVED,
            reason=reason,
            due_at=record.expires_at if record.on_retry else self._context.store.now() + pause,
            outages=min(record.outages + 1, 10),
            attempts=0,
            sent_at=0.0,
            unknown_at=0.0,
        )


def _may_report(sent: Record, record: Record, result: Result) -> bool:
    if record.owner == sent.owner:
        return record.state in (State.SENDING, State.UNKNOWN)
    # Another attempt was made since: this one's success still counts, its failure does not.
    return record.state is State.UNKNOWN and result.state is State.APPLIED
