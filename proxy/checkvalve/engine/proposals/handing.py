"""The end of a proposal's call: it is let go, and stays open until the agent reports its result."""

import contextlib
from dataclasses import replace

from checkvalve.core.http import Headers, Reply
from checkvalve.core.ids import digest
from checkvalve.core.lifecycle import State
from checkvalve.core.values import Redacted
from checkvalve.core.verdicts import Verdict
from checkvalve.engine import kept
from checkvalve.engine.context import Context
from checkvalve.engine.conversations.stored import OPEN_FOR
from checkvalve.engine.guards import duplicates, loops, memory
from checkvalve.engine.guards.read_back import NO_ANSWER
from checkvalve.engine.ports import Client
from checkvalve.engine.retries.read_back import as_sent, with_beliefs
from checkvalve.engine.send import inspection
from checkvalve.engine.send.outcomes import classify
from checkvalve.engine.send.relay import stamped
from checkvalve.engine.send.settle import ask_guards, return_to_approved, settle, store_outcome
from checkvalve.engine.stages import Committed, Result
from checkvalve.engine.state import keys
from checkvalve.engine.state.records import Record
from checkvalve.engine.state.replies import Delivery
from checkvalve.store.base import Conflict, Delete, Index

SWEEP_EVERY = 60.0
_HANDED = "proposals:handed"  # an index of the calls that await a result, by when that ends
_AWAITED = Redacted("The agent has this call, and has not yet given the model its result.")


async def hand_over(ctx: Context, sent: Committed, client: Client) -> None:
    """Takes the place of sending. The client gets an empty reply with the verdict."""
    if sent.is_tracked:
        await _leave_open(ctx, sent)
    else:
        await settle(ctx, sent, Result(State.APPLIED, is_logged=bool(sent.problem)))
    await client.send(stamped(Reply(200, Headers()), Verdict.ALLOWED, sent.call.id))


async def _leave_open(ctx: Context, sent: Committed) -> None:
    tx, call = ctx.ledger.begin(sent.record), sent.call
    tx.move(State.UNKNOWN, _AWAITED)
    tx.event, record = None, tx.record  # nothing is amiss, and `sending` has said the rest
    record.quiet, record.unknown_at = True, tx.now
    # The tool's own HTTP calls must not wait behind it for the resources that it names.
    own = {*record.intents, *map(keys.machine_name, sent.facts.machines)}
    record.locks, record.resources = [name for name in record.locks if name in own], []
    if sent.action.repeatable:
        tx.add(*(Delete(keys.open_call(name)) for name in set(record.claims)))
        record.claims = []
    if sent.action.binds_run and not sent.overruled:  # at once, or its siblings would bind anew
        values = memory.worked_out(sent.action.remember, sent.scope(), from_reply=False)
        tx.add(*memory.puts(ctx, call.run, values))
    kept.keep(ctx, sent, tx, sent.facts.when_held)
    tx.add(Index(_HANDED, call.id, tx.now + OPEN_FOR))
    await ctx.ledger.commit(tx)


async def _open(ctx: Context, call_id: str) -> Record | None:
    record = await ctx.ledger.get(call_id)
    return record if record and record.state is State.UNKNOWN else None


async def take_back(ctx: Context, call_id: str, why: str) -> None:
    """For one that the agent never got after all. Its approval, if any, stays good."""
    while record := await _open(ctx, call_id):
        with contextlib.suppress(Conflict):
            if record.approved and record.on_retry:
                tx = ctx.ledger.begin(record)  # the next equal proposal must find it again
                tx.record.claims = duplicates.claims_of((await as_sent(ctx, record))[0])
                await return_to_approved(ctx, await ctx.ledger.commit(tx))
            else:
                await _store(ctx, record, Result(State.FAILED, Redacted(why)))


async def conclude(ctx: Context, call_id: str, reply: Reply) -> None:
    """With the tool's result. Raises StoreError."""
    while record := await _open(ctx, call_id):
        try:
            result = await _outcome(ctx, record, reply)
        except NO_ANSWER:  # the policy has changed, and no longer knows the call
            result = Result(State.UNKNOWN, Redacted("Its result could not be checked."))
        with contextlib.suppress(Conflict):
            return await _store(ctx, record, result)
    return None


async def _outcome(ctx: Context, record: Record, reply: Reply) -> Result:
    sent, _ = await as_sent(ctx, record)
    result = Result(State.APPLIED, reply=reply)
    classify(ctx, sent, reply, result)
    if result.state is not State.APPLIED:  # an error's text is the model's to read, not the log's
        result.reason = Redacted("The tool's result does not show that it succeeded.")
    elif inspection.needs_whole(sent, reply):
        await inspection.inspect(ctx, sent, result)
    if sent.action.state and result.state is State.APPLIED:
        sent = await with_beliefs(ctx, sent)
    await ask_guards(ctx, sent, result)
    # A model takes seconds over each step, so its pauses do not show that it is only polling.
    answer = digest(reply.status, reply.body.decode())[:16]
    result.ops += loops.note(ctx, replace(sent, is_again=False), record.created_at, answer)
    return result


async def _store(ctx: Context, record: Record, result: Result) -> None:
    """A doubt goes to a person only if it is in the way of a workflow or of an equal call."""
    tx = ctx.ledger.begin(record)
    tx.add(Index(_HANDED, record.id, None))
    if result.state is State.UNKNOWN and not (record.locks or record.claims):
        result.state, result.reason = State.APPLIED, Redacted(f"{result.reason} It counts as run.")
        pending = keys.pending(record.id)  # what only a success may leave behind
        tx.record.sealed = [key for key in record.sealed if key != pending]
        tx.add(Delete(pending))
    result.awaited = True
    stored = await store_outcome(ctx, tx, result)
    if stored.state is State.APPLIED and stored.claims:
        ctx.replies.note_delivery(stored, Delivery(stored.run, tx.now))


async def sweep(ctx: Context) -> None:
    """Gives up on the results that have not come."""
    if not ctx.dividing.conversations:
        return
    for call_id, _ in await ctx.store.members(_HANDED, up_to=ctx.store.now(), limit=500):
        with contextlib.suppress(Conflict):
            if record := await _open(ctx, call_id):
                await _store(ctx, record, Result(State.UNKNOWN, Redacted("No result came.")))
            else:
                await ctx.store.commit([Index(_HANDED, call_id, None)])
