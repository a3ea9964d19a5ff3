"""Stores how a call ended, whoever learnt it: its own process, a read-back, or a person."""

import contextlib
import functools
import logging

import msgspec

from checkvalve.core.errors import WrongState
from checkvalve.core.ids import new_id
from checkvalve.core.lifecycle import State
from checkvalve.core.values import Redacted, rough_duration
from checkvalve.core.verdicts import Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.guards import beliefs
from checkvalve.engine.guards.registry import GUARDS
from checkvalve.engine.stages import Committed, Result
from checkvalve.engine.state import keys
from checkvalve.engine.state.records import NO_REASON, Pending, Record
from checkvalve.engine.state.transaction import Transaction
from checkvalve.store.base import Conflict, Expect, Op

log = logging.getLogger(__name__)

_FIRST_READ_BACK = 1.0
_FAILED_REPLY_TTL = 600.0  # only for the equal calls that were waiting


async def settle(ctx: Context, sent: Committed, result: Result) -> None:
    """If the store is down, the agent still gets its reply, and the record follows later."""
    await ask_guards(ctx, sent, result)
    if sent.is_tracked:

        async def report() -> None:
            await _report(ctx, sent.record, result)
            if result.trailing:
                finish = functools.partial(beliefs.finish_trailing, ctx, sent, result.trailing)
                ctx.background.spawn(ctx.background.persist(finish))

        await ctx.background.persist(report)
        return
    # What the agent's next call may depend on is stored before it has the reply's end.
    await ctx.commit_once(f"{sent.call.id}:result", result.if_applied)
    ops = result.ops if result.is_logged else [*result.ops, *await read_event(ctx, sent, result)]
    if result.seen:
        await beliefs.save(ctx, result.seen, ops)
    elif ops:
        ctx.background.spawn(ctx.store.commit(ops))


async def ask_guards(ctx: Context, sent: Committed, result: Result) -> None:
    for guard in sent.guards:
        if guard.settle:
            await guard.settle(ctx, sent, result)


async def read_event(ctx: Context, sent: Committed, result: Result) -> list[Op]:
    event = sent.record.event("read", ctx.store.now())
    event.verdict = Verdict.ALLOWED
    await ctx.background.compute(sent.is_large, sent.describe, event, sent.record)
    result.describe(event)
    return [*sent.unsaved, sent.record.log(event)]


async def _report(ctx: Context, sent: Record, result: Result) -> None:
    """The owner's own news, which may come after others have moved the call on."""
    if sent.attempts > 1 and result.state is State.FAILED:
        result = Result(State.UNKNOWN, Redacted(f"On a resend, {result.reason}"), result.status)
    record: Record | None = sent
    while record and _may_report(sent, record, result):
        try:
            is_first = record.state is State.SENDING and result.state is State.FAILED
            # A waived call was never held, so no expiry would end its wait.
            if is_first and record.approved and record.expires_at and result.status == 401:
                await await_new_credential(ctx, record)
            elif result.continues and result.state is State.FAILED and record.on_retry:
                # The approval is for all of the call's rounds.
                await return_to_approved(ctx, record)
            else:
                await store_outcome(ctx, ctx.ledger.begin(record), result)
            return
        except Conflict:
            record = await ctx.ledger.get(sent.id)
    if record and result.state not in (record.state, State.UNKNOWN):
        log.warning("call %s is %s, but its reply says %s", sent.id, record.state, result.state)
        event = record.event("late_reply", ctx.store.now())
        event.outcome, event.status = result.state, result.status
        await ctx.store.commit([record.log(event)])
        if record.state is State.FAILED and result.state is State.APPLIED:
            await _raise_contradiction(ctx, record, result)


async def _raise_contradiction(ctx: Context, failed: Record, result: Result) -> None:
    """A finished record never changes, so a new item takes its place, also for any retry."""
    reason = Redacted(
        f"Call {failed.id} was settled as having had no effect, but its late reply says that it "
        "took effect. Check whether it has been made again since, and then resolve this item."
    )
    item = msgspec.structs.replace(failed, id=new_id("c"), state=State.SENDING, version=None)
    item.settled_at = item.expires_at = item.undo_within = 0.0
    item.sealed, item.intents, item.resources, item.read_back = [], [], [], ""
    item.reviewer = item.note = item.upstream_key = ""
    for claims in (failed.claims, []):  # the second, if a retry is open
        tx = ctx.ledger.begin(item)
        tx.record.claims = claims
        tx.add(*(Expect(keys.open_call(name), None) for name in claims))
        if result.to_replay:
            tx.add(ctx.replies.seal(item, result.to_replay, item.keep))
        event = tx.move(State.UNKNOWN, reason)
        event.repeats, tx.record.unknown_at, tx.record.quiet = failed.id, tx.now, False
        with contextlib.suppress(Conflict):
            await ctx.ledger.commit(tx)
            return


def _may_report(sent: Record, record: Record, result: Result) -> bool:
    if record.owner == sent.owner:
        return record.state in (State.SENDING, State.UNKNOWN)
    # Another attempt was made since: this one's success still counts, its failure does not.
    return record.state is State.UNKNOWN and result.state is State.APPLIED


async def store_outcome(
    ctx: Context,
    tx: Transaction,
    result: Result,
    reviewer: str | None = None,
    note: str | None = None,
) -> Record:
    """Raises Conflict if the record has moved."""
    record = tx.record
    if reviewer is not None and result.state is State.FAILED:
        await _refuse_while_awaited(ctx, record)
    tx.add(*result.ops, *beliefs.puts(ctx, result.seen))
    record.awaited, record.status = result.awaited, result.status or record.status
    if result.state is State.APPLIED:
        await _apply(ctx, tx, result)
    elif result.state is State.FAILED and result.to_replay:
        ttl = record.keep if record.expires_at else _FAILED_REPLY_TTL
        tx.add(ctx.replies.seal(record, result.to_replay, ttl))
    record.reason = result.withheld or result.reason
    if record.state is not result.state:  # a late reply may leave it unknown
        event = tx.move(result.state, result.withheld or result.reason)
        result.describe(event)
        event.reviewer, event.note = reviewer, note
    if result.state is State.UNKNOWN:
        record.quiet, record.unknown_at = result.quiet and not record.unknown_at, tx.now
        record.due_at = tx.now + _FIRST_READ_BACK if record.read_back else 0.0
        beliefs.defer(ctx, tx, result.moved)
    return await ctx.ledger.commit(tx)


async def _refuse_while_awaited(ctx: Context, record: Record) -> None:
    """After `failed`, a retry would go under a new key while the resend may still land."""
    (entry,) = await ctx.store.read([keys.awaited(record.id)]) if record.attempts > 1 else [None]
    if entry and (left := float(entry.value) - ctx.store.now()) > 0:
        raise WrongState(
            f"{record.id} was sent again, and that may still take effect; its reply is awaited "
            f"for up to {rough_duration(left)} more"
        )


async def _apply(ctx: Context, tx: Transaction, result: Result) -> None:
    record, key = tx.record, keys.pending(tx.record.id)
    if key in record.sealed:
        tx.pending = await ctx.unseal(key, Pending) or tx.pending
    tx.add(*result.if_applied)
    for guard in GUARDS:
        if guard.applied:
            await guard.applied(ctx, tx, result)
    if result.withheld:
        record.verdict = Verdict.UNVERIFIED
    elif result.to_replay:
        tx.add(ctx.replies.seal(record, result.to_replay, record.keep))


async def return_to_approved(
    ctx: Context, record: Record, pause: float = 0.0, reason: Redacted = NO_REASON
) -> None:
    """For a call that was let go, and has sent nothing. It is tried again after the pause."""
    tx = ctx.ledger.begin(record)
    tx.move(State.APPROVED, reason)
    again = tx.record
    again.due_at = record.expires_at if record.on_retry else tx.now + pause
    again.outages, again.attempts = min(record.outages + 1, 10), 0
    again.sent_at = again.unknown_at = 0.0
    # It needs no place in a queue: it is stale if what its reviewer saw changes.
    if record.approved:
        again.resources = []
    await ctx.ledger.commit(tx)


async def await_new_credential(ctx: Context, record: Record) -> None:
    """An approval that met a 401 stays good for the agent's next equal call."""
    record = msgspec.structs.replace(record, on_retry=True, status=401)
    reason = "The upstream refused its credential, so it waits for the agent to send it again."
    await return_to_approved(ctx, record, reason=Redacted(reason))
