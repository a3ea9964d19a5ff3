"""The counters behind limits. `decide` checks their ceilings, and so does the commit."""

import contextlib

from checkvalve.core.verdicts import Share
from checkvalve.engine.context import Context
from checkvalve.engine.stages import Committed, Guard, Inspection, Judged, Result
from checkvalve.engine.state import keys
from checkvalve.engine.state.transaction import Transaction
from checkvalve.policy.expressions import FAILURES
from checkvalve.store.base import Charge, Store, share_amount

_EVERY_SHARE = 2**31


class PriorUse(list[tuple[str, float, float, set[str]]]):
    """What a policy test says was used: limit, amount, time, and the counters charged so far.

    Which counters a limit has depends on the calls, so each is charged when a call first names it.
    """


async def used(store: Store, counter: str, window: float | None) -> float:
    name, old = keys.counter(counter), []
    if window:
        old = await store.members(name, up_to=store.now() - window, limit=_EVERY_SHARE)
    (total,) = await store.read([name])
    gone = sum(share_amount(member) for member, _ in old)
    return max(0.0, float(total.value) - gone) if total else 0.0


async def total(ctx: Context, share: Share) -> float:
    for number, (limit, amount, at, charged) in enumerate(ctx.local(PriorUse)):
        if limit == share.limit and share.counter not in charged:
            charged.add(share.counter)
            await ctx.store.commit(
                [_charge(ctx, share, f"earlier-{number}", amount)._replace(at=at)]
            )
    return await used(ctx.store, share.counter, ctx.policy.limits[share.limit].window)


def _charge(
    ctx: Context, share: Share, payer: str, amount: float, ceiling: float | None = None
) -> Charge:
    window, key = ctx.policy.limits[share.limit].window, keys.counter(share.counter)
    return Charge(key, payer, amount, ctx.store.now(), window, ceiling, window and window + 60)


async def _commit(ctx: Context, plan: Judged, tx: Transaction) -> None:
    """An approval lifts the ceiling that held the call, and the call still counts."""
    for share in plan.decision.shares:
        if share.amount:
            is_lifted = share.finding in tx.record.approved
            ceiling = None if is_lifted else plan.policy.limits[share.limit].max
            tx.charge(_charge(ctx, share, plan.call.id, share.amount, ceiling))


def _inspect(ctx: Context, sent: Committed, reply: Inspection, result: Result) -> None:
    """Charges what only the reply can say. A stream reports its use so far, perhaps many times."""
    for share in (share for share in sent.decision.shares if share.amount is None):
        with contextlib.suppress(*(FAILURES if reply.is_partial else ())):
            so_far = sent.policy.limits[share.limit].amount(reply.scopes[share.reading])
            if (more := so_far - result.metered.get(share.counter, 0)) > 0:
                result.metered[share.counter] = so_far
                event = sent.record.event("charged", ctx.store.now())
                event.limit, event.counter, event.adds = share.limit, share.counter, more
                charge = _charge(ctx, share, f"{sent.call.id}+{so_far}", more)
                result.if_applied += [charge, sent.record.log(event)]


async def _settle(ctx: Context, sent: Committed, result: Result) -> None:
    """The agent has the stream by now, so what it did not say can only be put on record."""
    charged_after = (s for s in sent.decision.shares if s.amount is None and result.is_stream)
    if missed := [share.limit for share in charged_after if share.counter not in result.metered]:
        event = sent.record.event("unmetered", ctx.store.now())
        event.limits = missed
        await ctx.commit_once(f"{sent.call.id}:end", [sent.record.log(event)])


GUARD = Guard(
    lambda policy, api, action, effect: action.limits,
    commit=_commit,
    inspect=_inspect,
    settle=_settle,
    reads_streams=True,
)
