"""Records that a call was refused, and frees whatever its attempt had taken."""

import contextlib

from checkvalve.core.errors import StoreError
from checkvalve.core.lifecycle import LOCKING, State
from checkvalve.core.values import Redacted
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.errors import refusal_for
from checkvalve.engine.guards import freezes, loops, state
from checkvalve.engine.send.settle import await_new_credential, return_to_approved, store_outcome
from checkvalve.engine.stages import Judged, Result
from checkvalve.engine.state.claims import Claim
from checkvalve.engine.state.records import Record
from checkvalve.eventlog import events
from checkvalve.policy.redactor import Redactor
from checkvalve.store.base import Conflict

_LONGEST_OUTAGE_PAUSE = 10.0


async def refuse(ctx: Context, judged: Judged, claim: Claim, error: Exception) -> Refusal:
    """Gives the refusal for the agent. Its reason is redacted."""
    if isinstance(error, freezes.MustFreeze):
        error = await _freeze(ctx, judged, error)
    refusal = await ctx.background.compute(judged.is_large, refusal_for, error, judged.redactor)
    record = claim.record
    if refusal.about == record.id:
        return refusal
    ops, claim.counts = claim.counts, []
    if refusal.is_final:
        ops += loops.note(ctx, judged, record.created_at, refusal.verdict)
    # A commit that met an outage may have landed.
    may_be_stored = isinstance(error, StoreError) and claim.has_looked
    if not refusal.about and (record.version or may_be_stored):
        await withdraw(ctx, record, error, judged)
        refusal.about = record.id  # the record's own event says it
        if ops:
            ctx.background.spawn(ctx.store.commit(ops))
    elif not isinstance(error, StoreError):
        event = record.event("refused", ctx.store.now(), Redacted(refusal.reason))
        await ctx.background.compute(judged.is_large, judged.describe, event, record)
        event.verdict, event.about, event.repeats = refusal.verdict, refusal.about, refusal.repeats
        ops.append(record.log(event))
        if event.earlier:
            ops.append(events.repeat(event.earlier, record.id, event.at))
        with contextlib.suppress(StoreError):
            await ctx.store.commit(ops)
    return refusal


async def _freeze(ctx: Context, judged: Judged, stop: freezes.MustFreeze) -> Exception:
    why = judged.redactor.text(stop.reason)
    try:
        await ctx.store.commit(
            freezes.by_policy(ctx, judged.call.run, why, rolls_back=stop.rolls_back)
        )
    except StoreError as outage:
        return outage
    follows = "frozen, and is rolled back" if stop.rolls_back else "frozen"
    return Refusal(Verdict.FROZEN, Redacted(f"{why} The run is now {follows}."))


async def withdraw(
    ctx: Context,
    mine: Record,
    error: Exception,
    judged: Judged | None = None,
    secrets: tuple[str, ...] = (),
) -> None:
    """Ends an attempt that sent nothing. It reads first, as a failed commit may have landed."""
    redactor = judged.redactor if judged else Redactor(ctx.policy, mine.api, known=secrets)
    refusal = refusal_for(error, redactor)

    async def step() -> None:
        while (record := await ctx.ledger.get(mine.id)) and record.owner == mine.owner:
            with contextlib.suppress(Conflict):
                if record.state in LOCKING:
                    await _end(ctx, record, refusal, judged)
                return

    if isinstance(error, StoreError):
        ctx.background.persist_later(step)
    else:
        await ctx.background.persist(step)


async def _end(ctx: Context, record: Record, refusal: Refusal, judged: Judged | None) -> None:
    tx, reason = ctx.ledger.begin(record), Redacted(refusal.reason)
    if record.attempts > 1:
        await store_outcome(ctx, tx, Result(State.UNKNOWN, Redacted(f"No resend: {reason}")))
    elif record.approved and isinstance(refusal, state.CredentialRefused):
        await await_new_credential(ctx, record)
    elif record.expires_at and refusal.verdict is Verdict.UNAVAILABLE:
        await return_to_approved(
            ctx, record, min(2.0**record.outages, _LONGEST_OUTAGE_PAUSE), reason
        )
    else:
        event = tx.move(State.REFUSED if record.state is State.CLAIMED else State.FAILED, reason)
        if judged:
            await ctx.background.compute(judged.is_large, judged.describe, event, record)
        tx.record.verdict = event.verdict = refusal.verdict
        event.repeats = refusal.repeats
        await ctx.ledger.commit(tx)
