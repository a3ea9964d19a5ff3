"""Parks a call for a person, with the exact request and the state that it was judged on."""

from typing import Any

from checkvalve.core.lifecycle import LOCKING, State
from checkvalve.core.verdicts import Finding, Ref, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.holds import quorum
from checkvalve.engine.request.parse import Intake
from checkvalve.engine.state import keys
from checkvalve.engine.state.records import Record
from checkvalve.engine.turn import Turn
from checkvalve.eventlog import events
from checkvalve.eventlog.facts import masked_args

PARTLY_APPROVED = "partly_approved"  # an event's kind
BEHIND_POLL = 1.0
# If the process that took an approval dies before it acts on it, another does after this long.
_HANDOVER = 3.0


class Holds:
    def __init__(self, context: Context, intake: Intake) -> None:
        self._context = context
        self._intake = intake

    async def place(self, turn: Turn, findings: list[Finding]) -> None:
        policy = self._context.policy
        watched = {r: policy.resource(r).watched(value) for r, value in turn.facts.fetched.items()}
        await self._hold(turn, watched, findings)

    async def place_behind(self, turn: Turn, unknown: Record) -> None:
        """Nothing is judged yet: while that call is unknown, the resource's state is uncertain."""
        await self._context.ledger.surface(unknown)
        await self._hold(turn, turn.facts.when_held, [], behind=unknown.id)

    async def _hold(
        self,
        turn: Turn,
        watched: dict[Ref, dict[str, Any] | None],
        findings: list[Finding],
        behind: str = "",
    ) -> None:
        reasons = {finding.id: finding.reason for finding in findings}
        reason = " ".join(reasons.values())
        if behind:
            reason = f"Call {behind} wrote to the same thing, and its outcome is not known yet."
        now = self._context.store.now()
        kept = self._intake.keep(turn, watched)
        expires_at = turn.record.expires_at or now + turn.api.hold_expires
        held = await self._context.ledger.move(
            turn.record,
            State.HELD,
            [*turn.unsaved(), kept],
            {"verdict": Verdict.HELD, **turn.seen()},
            reason=reason,
            findings=reasons,
            **quorum.demands(findings),
            behind=behind,
            on_retry=turn.api.hold_release == "retry",
            args=masked_args(turn),
            expires_at=expires_at,
            due_at=min(expires_at, now + BEHIND_POLL) if behind else expires_at,
            keep=max(turn.record.keep, turn.api.hold_expires),
            sealed=sorted({*turn.record.sealed, keys.request(turn.call.id)}),
        )
        turn.saved(held)

    async def approve(self, record: Record, reviewer: str, note: str) -> Record:
        """The call stays held until it has every approval that it needs."""
        details: dict[str, Any] = {"reviewer": reviewer, "note": note, "findings": record.findings}
        if quorum.unmet(record):
            record = record.changed(approvers=[*record.approvers, reviewer])
            details["approvers"] = record.approvers
        if quorum.unmet(record):
            event = events.append(PARTLY_APPROVED, record, self._context.store.now(), details)
            return await self._context.ledger.update(record, [event])
        return await self._context.ledger.move(
            record,
            State.APPROVED,
            (),
            details,
            approved=[*record.approved, *record.findings],
            behind="",
            reviewer=reviewer or record.reviewer,
            note=note or record.note,
            due_at=record.expires_at if record.on_retry else self._context.store.now() + _HANDOVER,
        )

    async def deny(self, record: Record, reviewer: str, note: str) -> Record:
        details = {"verdict": Verdict.DENIED, "reviewer": reviewer, "note": note}
        return await self._context.ledger.move(
            record, State.DENIED, (), details, reviewer=reviewer, note=note
        )

    async def expire(self, record: Record) -> Record:
        return await self._context.ledger.move(record, State.EXPIRED, reason="The hold expired.")

    async def is_in_the_way(self, call_id: str) -> bool:
        other = await self._context.ledger.get(call_id)
        return other is not None and other.state in LOCKING
