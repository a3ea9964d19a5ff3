"""Holds a call, and ends the hold: by an approval, a denial, or its expiry."""

import contextlib

from checkvalve.core.lifecycle import State
from checkvalve.core.stdio import ROUTE_HEADER
from checkvalve.core.values import Redacted
from checkvalve.core.verdicts import Verdict
from checkvalve.engine import kept
from checkvalve.engine.accounts import lookalikes
from checkvalve.engine.context import Context
from checkvalve.engine.guards import freezes, locks
from checkvalve.engine.holds import decisions, quorum
from checkvalve.engine.holds.decisions import Decision
from checkvalve.engine.stages import Judged
from checkvalve.engine.state.claims import Claim
from checkvalve.engine.state.items import keep_exact
from checkvalve.engine.state.records import Record
from checkvalve.store.base import Conflict

PARTLY_APPROVED = "partly_approved"  # an event's kind
BEHIND_POLL = 1.0
# If the process that took an approval dies before it acts on it, another does after this long.
_HANDOVER = 3.0


async def hold(ctx: Context, plan: Judged, claim: Claim) -> None:
    """For a person; or behind an unknown call, and then nothing has been judged yet."""
    watched = {ref: plan.policy.resource(ref).watched(v) for ref, v in plan.facts.fetched.items()}
    reason, unknown = plan.reason_to_hold, None
    if isinstance(plan.stop, locks.Behind):
        reason, unknown, watched = plan.stop.reason, plan.stop.unknown, plan.facts.when_held
        await ctx.ledger.surface(unknown)
    tx = claim.begin()
    # A rollback cancels the holds that it finds, so none may come after its freeze.
    tx.add(*freezes.not_frozen(plan.call.run))
    waited = lookalikes.to_remember(plan, claim, is_behind=bool(unknown))
    kept.keep(ctx, plan, tx, watched, waited=waited)
    event, record = tx.move(State.HELD, reason), tx.record
    plan.describe(event, claim.record)
    event.verdict, event.repeats = Verdict.HELD, plan.repeats
    record.findings = {finding.id: finding.reason for finding in plan.findings}
    quorum.demand(record, plan.findings)
    record.args = plan.redactor.fields(plan.call.args, parent="args")
    tx.add(*keep_exact(record.id, record.args, plan.api.hold_expires + ctx.keep))
    # Over stdio, the link sends an approved call for as long as it lasts.
    record.on_retry = plan.api.hold_release == "retry" or ROUTE_HEADER in plan.call.request.headers
    record.keep = max(record.keep, plan.api.hold_expires)
    record.due_at = record.expires_at = record.expires_at or tx.now + plan.api.hold_expires
    record.behind, record.resources = (unknown.id, locks.places(claim)) if unknown else ("", [])
    if unknown:
        record.due_at = min(record.expires_at, tx.now + BEHIND_POLL)
    await claim.save(tx)


async def approve(ctx: Context, held: Record, reviewer: str, note: str) -> Record:
    """The call stays held until it has every approval that it needs."""
    tx = ctx.ledger.begin(held)
    tx.add(*freezes.not_frozen(held.run))  # it would be refused at once, and the hold lost
    if reviewer:
        await decisions.keep(ctx, tx, Decision("approved", reviewer, note, tx.now))
    record, needs_names = tx.record, bool(quorum.unmet(held))
    if needs_names:
        record.approvers = [*held.approvers, reviewer]
    if quorum.unmet(record):
        event = tx.event = record.event(PARTLY_APPROVED, tx.now)
    else:
        event = tx.move(State.APPROVED)
        record.approved, record.behind = [*held.approved, *held.findings], ""
        record.reviewer, record.note = reviewer or held.reviewer, note or held.note
        record.due_at = held.expires_at if held.on_retry else tx.now + _HANDOVER
    event.reviewer, event.note, event.findings = reviewer, note, held.findings
    event.approvers = record.approvers if needs_names else []
    return await ctx.ledger.commit(tx)


async def deny(ctx: Context, held: Record, reviewer: str, note: str) -> Record:
    tx = ctx.ledger.begin(held)
    event = tx.move(State.DENIED)
    tx.record.reviewer, tx.record.note = reviewer, note
    event.verdict, event.reviewer, event.note = Verdict.DENIED, reviewer, note
    await decisions.keep(ctx, tx, Decision("denied", reviewer, note, tx.now))
    return await ctx.ledger.commit(tx)


async def expire_if_due(ctx: Context, record: Record) -> bool:
    """If it was due, the record has moved, by this process or another."""
    if ctx.store.now() < record.expires_at:
        return False
    tx = ctx.ledger.begin(record)
    tx.move(State.EXPIRED, Redacted("The hold expired."))
    await decisions.keep(ctx, tx, Decision("expired", "", "", tx.now))
    with contextlib.suppress(Conflict):
        await ctx.ledger.commit(tx)
    return True


async def release_if_clear(ctx: Context, record: Record) -> Record | None:
    """Approves a call that was held behind another, once that one's outcome is known."""
    return await approve(ctx, record, "", "") if await is_clear(ctx, record) else None


async def is_clear(ctx: Context, record: Record) -> bool:
    other = await ctx.ledger.get(record.behind)
    return not other or other.state not in (State.UNKNOWN, State.SENDING)
