"""Writes that name the same resource go one at a time, in the order of their arrival.

A lock is a key that names its holder. A call that cannot have one joins that resource's queue: an
index, the latest arrival first. It then watches only the call just before it, so a long queue costs
no more for each write than a short one. It leaves the queue when it is sent.

There is no deadlock. A waiting call gives up the locks that it has, and all queues have the same
order. A call that is held behind an unknown one keeps its place. If it is then stalled, waiting for
its agent's retry or for an outage to end, a later call may pass it, and that makes it stale.

A lock may *linger* after its holder is applied, while that call reads the resource again. The next
call waits for that for one lease at most, and then takes the lock, as a released version does at
once. The holder sees this, and makes no use of what it has read.
"""

import contextlib
from collections.abc import Iterable

from checkvalve.core.lifecycle import LOCKING, State
from checkvalve.core.values import Redacted
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.state import keys
from checkvalve.engine.state.claims import Claim
from checkvalve.engine.state.ledger import LEASE
from checkvalve.engine.state.records import Record
from checkvalve.store.base import Conflict, Expect, Index, Put, unchanged

_LONGEST_WAIT = 60.0
_PATIENCE = 5.0  # with calls that are stalled


class StartOver(Exception):
    """The call has its locks now, but was without them meanwhile, so its facts are old."""


class Behind(Exception):
    """The outcome of an earlier write to the resource is unknown, and so is its state."""

    def __init__(self, unknown: Record, waiter: Record | None = None) -> None:
        self.unknown = unknown
        what = f"Call {unknown.id} wrote to the same thing"
        if waiter:
            what = f"An earlier write to the same thing, {waiter.id}, waits for call {unknown.id}"
        self.reason = Redacted(f"{what}, and its outcome is not known yet.")


async def take(ctx: Context, claim: Claim, names: Iterable[str]) -> None:
    """Returns once the call has these locks too. Raises Behind, StartOver, Refusal or Conflict."""
    claim.locks_wanted = list(dict.fromkeys([*claim.locks_wanted, *names]))
    if claim.is_resend and set(claim.locks_wanted) - set(claim.record.locks):
        raise Refusal(Verdict.BLOCKED, "It would now write to other resources than at first.")
    gave_up_locks = False
    while ahead := await _take_or_find_ahead(ctx, claim):
        if claim.record.locks or set(claim.locks_wanted) - set(claim.record.resources):
            gave_up_locks |= bool(claim.record.locks)
            tx = claim.begin()
            tx.record.locks, tx.record.resources = [], places(claim)
            await claim.save(tx)
        claim.waiting_since = claim.waiting_since or ctx.store.now()
        left = claim.waiting_since + _LONGEST_WAIT - ctx.store.now()
        if left <= 0 or ctx.background.draining:
            reason = f"Call {ahead.id} is still writing to the same resource."
            raise Refusal(Verdict.UNAVAILABLE, Redacted(reason))
        if ahead.state is State.APPLIED:
            await outwait_lingering(ctx, claim.locks_wanted)
        else:
            await ctx.store.wait(keys.call(ahead.id), ahead.version, min(left, _PATIENCE))
    record = claim.record
    was_behind = record.expires_at and record.waits_for
    if was_behind and any(await ctx.store.read([keys.passed(record.id)])):
        reason = "A later write to the same thing went first, while this one could not be sent."
        raise Refusal(Verdict.STALE, Redacted(reason))
    if gave_up_locks:
        raise StartOver


def _lingers_for(ctx: Context, holder: Record | None) -> float:
    if holder is None or holder.state is not State.APPLIED:
        return 0.0
    return max(0.0, holder.settled_at + LEASE - ctx.store.now())


async def outwait_lingering(ctx: Context, names: Iterable[str]) -> bool:
    """Says whether any of these locks lingered."""
    locks, has_waited = list(map(keys.lock, names)), False
    for key, entry in zip(locks, await ctx.store.read(locks), strict=True):
        if entry and (left := _lingers_for(ctx, await ctx.ledger.get(entry.value.decode()))):
            await ctx.store.wait(key, entry.version, max(left, 0.01))
            has_waited = True
    return has_waited


def places(claim: Claim) -> list[str]:
    """The queues that a waiting call belongs in."""
    return list(dict.fromkeys([*claim.record.resources, *claim.locks_wanted]))


async def _take_or_find_ahead(ctx: Context, claim: Claim) -> Record | None:
    while missing := [name for name in claim.locks_wanted if name not in claim.record.locks]:
        names = list(map(keys.lock, missing))
        entries = await ctx.store.read([*names, *map(keys.had_waiters, missing)])
        locks, had_waiters = entries[: len(names)], entries[len(names) :]
        found = (
            await ctx.ledger.get_many([e.value.decode() for e in locks if e]) if any(locks) else []
        )
        holders = [h for h in found if h and (h.state in LOCKING or _lingers_for(ctx, h))]
        for holder in holders:
            if holder.state is State.UNKNOWN:
                raise Behind(holder)
        for name, has_queue in zip(missing, had_waiters, strict=True):
            if has_queue and (waiter := await _waiter_before(ctx, claim, name)):
                return waiter
        if holders:
            return holders[0]
        tx = claim.begin()
        tx.add(*unchanged(names, locks))
        tx.record.locks = [*claim.record.locks, *missing]
        try:
            await claim.save(tx)
        except Conflict as conflict:
            if conflict.key not in names:
                raise
    return None


async def _waiter_before(ctx: Context, claim: Claim, name: str) -> Record | None:
    queue, place = keys.waiters(name), -claim.record.created_at
    may_pass = claim.waiting_since and ctx.store.now() - claim.waiting_since >= _PATIENCE - 0.1
    while found := await ctx.store.members(queue, above=place, limit=1):
        waiter = await ctx.ledger.get(call_id := found[0][0])
        leave = Index(queue, call_id, None)
        if not waiter or name not in waiter.waits_for:
            # It has just left, or a released version, which knows no queues, has moved it on.
            with contextlib.suppress(Conflict):
                as_read = Expect(keys.call(call_id), waiter.version if waiter else None)
                await ctx.store.commit([as_read, leave])
        elif may_pass and waiter.state is State.APPROVED and (waiter.on_retry or waiter.outages):
            claim.passes += [leave, Put(keys.passed(call_id), b"", waiter.keep)]
            place = found[0][1]
        else:
            unknown = await ctx.ledger.get(waiter.behind) if waiter.state is State.HELD else None
            if unknown and unknown.state is State.UNKNOWN:
                raise Behind(unknown, waiter)
            return waiter
    return None
