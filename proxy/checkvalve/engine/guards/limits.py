"""The counters behind limits. `decide` checks their ceilings, and so does the commit."""

import contextlib
import itertools
from dataclasses import replace

from checkvalve.core.errors import StoreError, Unreadable
from checkvalve.core.http import Headers, Reply
from checkvalve.core.ids import digest
from checkvalve.core.verdicts import Share
from checkvalve.engine.context import Context
from checkvalve.engine.ports import Meter
from checkvalve.engine.stages import Committed, Guard, Inspection, Judged, Result
from checkvalve.engine.state import keys
from checkvalve.engine.state.transaction import Transaction
from checkvalve.policy.expressions import FAILURES, key_text
from checkvalve.policy.limits import Limit
from checkvalve.store.base import Charge, Op, Store, share_amount
from checkvalve.wire.jsontext import parse_json
from checkvalve.wire.protocols.base import Answer

_EVERY_SHARE = 2**31
_ONCE_KEPT = 31 * 86400.0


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


def _charged(ctx: Context, sent: Committed, share: Share, payer: str, amount: float) -> list[Op]:
    event = sent.record.event("charged", ctx.store.now())
    event.limit, event.counter, event.adds = share.limit, share.counter, amount
    return [_charge(ctx, share, payer, amount), sent.record.log(event)]


def _charged_after(sent: Committed) -> list[tuple[Share, Limit]]:
    shares = (share for share in sent.decision.shares if share.amount is None)
    return [(share, sent.policy.limits[share.limit]) for share in shares]


def estimate(ctx: Context, sent: Committed, result: Result) -> bool:
    """Charges for a reply that cannot be read. False if some limit does not say how much."""
    ops: list[Op] = []
    for share, limit in _charged_after(sent):
        if limit.estimate is None:
            return False
        try:
            amount = replace(limit, sum=limit.estimate).amount(sent.decision.scopes[share.reading])
        except FAILURES:
            return False
        ops += _charged(ctx, sent, share, f"{sent.call.id}+estimate", amount)
    result.if_applied += ops
    return bool(ops)


def socket_meter(ctx: Context, sent: Committed) -> Meter | None:
    """On a WebSocket each message of the upstream counts as a reply of its own."""
    metered, numbers = _charged_after(sent), itertools.count(1)

    async def meter(text: str) -> str:
        spent = ""
        for share, limit in metered:
            # Most messages say nothing of the kind.
            with contextlib.suppress(StoreError, Unreadable, *FAILURES):
                answer = Answer(Reply(101, Headers()), parse_json(text, ctx.bounds.depth))
                scope = {**sent.decision.scopes[share.reading], **answer.scope()}
                if not (amount := limit.amount(scope)):
                    continue
                payer = f"{sent.call.id}:{next(numbers)}"
                ops = _charged(ctx, sent, share, payer, amount)
                if limit.once and (name := key_text(limit.once, scope)):
                    await ctx.commit_once(digest(share.counter, name), ops, _ONCE_KEPT)
                else:
                    await ctx.commit_once(payer, ops)
                if limit.is_exceeded(share, await total(ctx, share)) and not sent.call.shadow:
                    spent = f"Checkvalve: the limit {limit.name} is used up."
        return spent

    return meter if metered else None


def _inspect(ctx: Context, sent: Committed, reply: Inspection, result: Result) -> None:
    """Charges what only the reply can say. A stream reports its use so far, perhaps many times."""
    for share, limit in _charged_after(sent):
        with contextlib.suppress(*(FAILURES if reply.is_partial else ())):
            scope = reply.scopes[share.reading]
            so_far = limit.amount(scope)
            if (more := so_far - result.metered.get(share.counter, 0)) > 0:
                name = key_text(limit.once, scope) if limit.once else ""
                more = so_far if name else more
                result.metered[share.counter] = so_far
                ops = _charged(ctx, sent, share, f"{sent.call.id}+{so_far}", more)
                if name:
                    result.charged_once[digest(share.counter, name)] = ops
                else:
                    result.if_applied += ops


async def _settle(ctx: Context, sent: Committed, result: Result) -> None:
    for name, ops in result.charged_once.items():
        await ctx.commit_once(name, ops, _ONCE_KEPT)
    # The agent has the stream by now, so what it did not say can only be put on record.
    awaited = _charged_after(sent) if result.is_stream else []
    if missed := [share.limit for share, _ in awaited if share.counter not in result.metered]:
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
