"""Counts a run's writes since it last read a resource. `decide` stops it when they are too many."""

from collections.abc import Mapping

from checkvalve.engine.context import Context
from checkvalve.engine.stages import Committed, Guard, Judged, Result
from checkvalve.engine.state import keys
from checkvalve.engine.state.transaction import Transaction
from checkvalve.policy.decide import REGROUND
from checkvalve.store.base import Charge, Delete, Entry


def blind_writes(stored: Mapping[str, Entry | None], run: str) -> int:
    entry = stored.get(keys.blind_writes(run))
    return int(float(entry.value)) if entry else 0


async def _commit(ctx: Context, plan: Judged, tx: Transaction) -> None:
    if plan.is_write and plan.api.reground:
        ceiling = None if REGROUND in tx.record.approved else plan.api.reground.after
        key = keys.blind_writes(plan.call.run)
        tx.charge(Charge(key, plan.call.id, 1, tx.now, None, ceiling, ctx.store.retention))


async def _settle(ctx: Context, sent: Committed, result: Result) -> None:
    if result.seen:
        result.ops.append(Delete(keys.blind_writes(sent.call.run)))


GUARD = Guard(
    # A read of any API's resource counts.
    lambda policy, api, action, effect: api.reground if effect == "write" else policy.regrounds,
    keys=lambda matched: [keys.blind_writes(matched.call.run)] if matched.is_write else [],
    commit=_commit,
    settle=_settle,
)
