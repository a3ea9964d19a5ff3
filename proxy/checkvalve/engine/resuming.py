"""Takes an approved call through every check again, under the current policy."""

from checkvalve.core.lifecycle import State
from checkvalve.core.values import Redacted
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine import pipeline
from checkvalve.engine.accounts import lookalikes
from checkvalve.engine.context import Context
from checkvalve.engine.errors import refusal_for
from checkvalve.engine.evaluate import screen
from checkvalve.engine.guards import duplicates
from checkvalve.engine.ports import Nobody
from checkvalve.engine.refusing import withdraw
from checkvalve.engine.request.parse import name_call, revive
from checkvalve.engine.stages import Matched
from checkvalve.engine.state.claims import Claim, Waited
from checkvalve.engine.state.records import Record
from checkvalve.engine.upstream.mcp_sessions import readdressed


async def resume(ctx: Context, approved: Record) -> None:
    """Does nothing under `release: retry`, where the agent's own equal call does this."""
    if not approved.on_retry:
        await send_approved(ctx, approved)


async def send_approved(ctx: Context, approved: Record) -> None:
    claim = Claim.take_over(ctx.ledger, approved)
    with ctx.one_policy():
        try:
            matched = await _claim_again(ctx, claim)
        except Exception as error:
            await withdraw(ctx, claim.record, error)
            ctx.ledger.disown(claim.record.owner)
        else:
            await pipeline.attempt(ctx, matched, claim, Nobody())


async def _claim_again(ctx: Context, claim: Claim) -> Matched:
    tx = claim.begin()
    tx.move(State.CLAIMED)
    await claim.save(tx)
    matched, kept = await revive(ctx, claim.record)
    name_call(claim.record, matched)
    claim.when_held, claim.waited = kept.when_held, kept.waited or Waited()
    if stop := screen(ctx, matched) or matched.outage:
        raise refusal_for(stop, matched.redactor)
    # A changed policy may give the call another fingerprint.
    if other := await duplicates.find(ctx, matched, claim):
        reason = Redacted(f"It would now repeat call {other.id}.")
        raise Refusal(Verdict.BLOCKED, reason, repeats=other.id)
    if matched.call.fingerprint not in claim.record.claims:
        tx = claim.begin()
        tx.record.claims = [*claim.record.claims, matched.call.fingerprint]
        await claim.save(tx)
    claim.expects = []
    claim.doubts = await lookalikes.doubts_after_waiting(ctx, matched, claim, claim.doubts)
    return await readdressed(ctx, matched)
