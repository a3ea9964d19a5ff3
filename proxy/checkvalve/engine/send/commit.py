"""The last step before a send: one transaction that stores the intent, or nothing."""

from dataclasses import replace

from checkvalve.core.http import Request
from checkvalve.core.ids import digest
from checkvalve.core.lifecycle import State
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.errors import held_up
from checkvalve.engine.guards import freezes, preconditions
from checkvalve.engine.stages import Committed, Judged
from checkvalve.engine.state import keys
from checkvalve.engine.state.claims import Claim
from checkvalve.engine.state.ledger import LEASE
from checkvalve.engine.state.records import KEEP_MARGIN
from checkvalve.engine.state.transaction import Transaction
from checkvalve.engine.upstream.exchanges import Breakers

# With these methods, the path names the thing that is written to. With POST it need not.
_NAME_ONE_THING = ("PUT", "PATCH", "DELETE")


async def commit(
    ctx: Context, plan: Judged, claim: Claim, waived: Transaction | None = None
) -> Committed:
    """Raises Conflict if another call was quicker, or the run has been frozen meanwhile."""
    tx, call = waived or claim.begin(), plan.call
    if not claim.is_tracked:  # it needs the store only for a limit, so it passes in an outage
        await _add_guards(ctx, plan, tx)
        if tx.record.charges:
            await ctx.store.commit(tx.record.charges)
        return plan.committed(tx.record, call.request, is_tracked=False, unsaved=claim.counts)
    tx.add(*freezes.not_frozen(call.run))
    if claim.is_resend:  # all else was stored with its first send
        sent = await start_sending(ctx, plan, claim, tx)
        # An unknown call has no lease that would show a pause since the re-fetch.
        if plan.facts.fetched and ctx.store.now() - plan.facts.now > LEASE:
            raise held_up()
        return sent
    if ctx.background.draining:
        raise Refusal(Verdict.UNAVAILABLE, "Checkvalve is stopping.")
    if not call.shadow:
        ctx.local(Breakers).check(plan.api, call.request.origin)
    call.sent_at = tx.now
    await _add_guards(ctx, plan, tx)
    record = tx.record
    if claim.equals:  # one of them may be waiting, and must still find this call when it is let go
        record.keep = max(record.keep, plan.api.hold_expires + KEEP_MARGIN)
    if tx.pending.memory or tx.pending.steps:
        tx.keep_while_open(ctx.vault.put(keys.pending(call.id), tx.pending))
    if call.link and call.link.fits:
        tx.keep_while_open(ctx.vault.put(keys.link(call.id), call.link))
    if plan.is_write:
        tx.add(ctx.runs.count(call.run, "writes"))
    tx.add(*claim.passes, *(expect for expects in claim.intents.values() for expect in expects))
    record.intents = list(claim.intents)
    record.locks = list(dict.fromkeys([*record.locks, *claim.intents]))
    record.resources = [
        *map(keys.resource_name, plan.facts.fetched),
        *map(keys.machine_name, plan.facts.machines),
    ]
    if call.method in _NAME_ONE_THING:
        record.resources.append(digest(call.api, plan.base.site, call.path))
    record.sent_at = call.sent_at = ctx.store.now()
    return await start_sending(ctx, plan, claim, tx)


async def _add_guards(ctx: Context, plan: Judged, tx: Transaction) -> None:
    for guard in plan.guards:
        if guard.commit:
            await guard.commit(ctx, plan, tx)


async def start_sending(ctx: Context, plan: Judged, claim: Claim, tx: Transaction) -> Committed:
    """For a first send, a resend and an undo alike."""
    request = _outgoing(plan, tx.record.upstream_key)
    if not ctx.ledger.lease_holds(claim.record):
        raise held_up()
    tx.now = ctx.store.now()
    event = tx.move(State.SENDING)
    await ctx.background.compute(plan.is_large, plan.describe, event, claim.record)
    tx.record.args, tx.record.attempts = event.args, tx.record.attempts + 1
    event.verdict, event.attempt = Verdict.ALLOWED, tx.record.attempts
    await claim.save(tx)
    # After a pause here, another replica may have called it unknown, and then failed.
    if not ctx.ledger.lease_holds(claim.record):
        raise held_up()
    return plan.committed(claim.record, request)


def _outgoing(plan: Judged, upstream_key: str) -> Request:
    """The agent's request, with only the headers that the policy asks to add."""
    request, added = plan.sent_as or plan.call.request, {}
    if (
        (header := plan.action.upstream_key)
        and upstream_key
        and request.headers.get(header) != upstream_key
    ):
        added[header] = upstream_key
    if plan.facts.etags and (etag := preconditions.etag_for(plan)):
        added["If-Match"] = etag
    if not added:
        return request
    headers = request.headers.copy()
    headers.update(added)
    return replace(request, headers=headers)
