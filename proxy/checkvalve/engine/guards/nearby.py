"""Moves a run's beliefs about what its write changes though its action's `state` does not name it.

Such a resource is known by the write's path, or by a field such as `charge` or `charge_id` in its
arguments or in a resource that it does name. It is read before the write too, and its belief moves
only if it was right until then.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace

from checkvalve.core.errors import StoreError
from checkvalve.core.lifecycle import State
from checkvalve.core.verdicts import Facts, Ref, Refusal
from checkvalve.engine.context import Context
from checkvalve.engine.guards import beliefs, state
from checkvalve.engine.stages import Committed, Guard, Judged, Result
from checkvalve.engine.state import keys
from checkvalve.engine.state.ledger import micros
from checkvalve.engine.state.transaction import Transaction
from checkvalve.engine.upstream.own_requests import Access
from checkvalve.masking.names import bare
from checkvalve.policy.expressions import FAILURES
from checkvalve.policy.staleness import changes

_MOST = 8
_MOST_FIELDS = 200
_LONGEST_PATH = 12
_TIMEOUT = 3.0  # the read stands between the re-fetch and the send


def _likely(plan: Judged) -> Iterator[Ref]:
    api, path = plan.api, tuple(filter(None, plan.call.path.split("/")))[:_LONGEST_PATH]
    for size in range(len(path), 0, -1):
        for (resource, listing), parts in api.resource_router.find("GET", path[:size]):
            if not listing and (params := resource.read.recognise(parts, {})) is not None:
                yield Ref(api.name, resource.name, params, params)
    by_id = {bare(name): name for name, it in api.resources.items() if len(it.read.params) == 1}
    for data in (plan.call.args, *plan.facts.fetched.values()):
        fields = data.items() if isinstance(data, dict) else ()
        for field, value in itertools.islice(fields, _MOST_FIELDS):
            if type(value) in (str, int) and (
                name := by_id.get(bare(field[:80]).removesuffix("id"))
            ):
                yield Ref(api.name, name, (str(value),), (value,))


async def _commit(ctx: Context, plan: Judged, tx: Transaction) -> None:
    resources, before = plan.api.resources, Facts(0)
    refs = [r for r in _likely(plan) if r not in plan.facts.fetched and resources[r.resource].watch]
    if not refs:
        return
    known = await beliefs.believed(ctx, plan, list(dict.fromkeys(refs))[:_MOST])
    with contextlib.suppress(Refusal, TimeoutError, *FAILURES):
        async with asyncio.timeout(_TIMEOUT):
            await state.fetch(ctx, Access.of(plan), known, before)
    for ref, value in before.fetched.items():
        resource = resources[ref.resource]
        if not changes(resource, known[ref].watched, resource.watched(value), plan.api.masker):
            plan.nearby[ref] = known[ref]


async def _settle(ctx: Context, sent: Committed, result: Result) -> None:
    if not sent.nearby or result.withheld or result.state is not State.APPLIED:
        return
    moved = await beliefs.after_write(ctx, sent, replace(result, after=Facts(0)), sent.nearby)
    # The write had no lock on these, so another call's change must not pass for its own.
    names = list(map(keys.resource_name, sent.nearby))
    with contextlib.suppress(StoreError):
        found = await ctx.store.read([*map(keys.lock, names), *map(keys.last_write, names)])
        locks, writes = found[: len(names)], found[len(names) :]
        began = micros(sent.record.created_at)
        if not any(locks) and not any(entry and int(entry.value) >= began for entry in writes):
            result.moved |= moved


GUARD = Guard(
    lambda policy, api, action, effect: effect == "write" and api.resources,
    commit=_commit,
    settle=_settle,
)
