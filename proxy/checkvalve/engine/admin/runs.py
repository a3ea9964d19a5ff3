"""Runs, as operators see, label, freeze and resume them."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterable

from msgspec.structs import asdict

from checkvalve.core import codec
from checkvalve.core.call import Caller
from checkvalve.core.errors import NotFound, Unreadable, UsageError, WrongState
from checkvalve.core.lifecycle import State
from checkvalve.core.verdicts import Verdict
from checkvalve.engine.admin.views import BeliefView, RunSheet, RunSummary, RunView
from checkvalve.engine.context import Context
from checkvalve.engine.guards import beliefs, freezes, loops
from checkvalve.engine.guards.freezes import EVERYTHING, Freeze
from checkvalve.engine.state import items, keys
from checkvalve.engine.state.beliefs import StoredBelief
from checkvalve.engine.state.runs import events_of, family, labels_in, lineage, run_facts
from checkvalve.eventlog import events
from checkvalve.eventlog.events import CallEvent, OperatorEvent
from checkvalve.policy.redactor import Redactor
from checkvalve.policy.routes import READ_METHODS
from checkvalve.store.base import Conflict, Delete, Expect, Index, Op, Put, version_of

_EVENTS_SEARCHED = 20_000
_RUNS_A_READ = 200


async def _freezes(ctx: Context) -> dict[str, Freeze]:
    names = [name for name, _ in await ctx.store.members(keys.FROZEN, limit=10**6)]
    entries = await ctx.store.read([keys.frozen(name) for name in names])
    return {n: codec.decode(e.value, Freeze) for n, e in zip(names, entries, strict=True) if e}


async def _last_event(ctx: Context, run: str) -> CallEvent | None:
    async with contextlib.aclosing(events_of(ctx.store, run, most=1)) as log:
        return await anext(log, None)


async def _view(ctx: Context, run: str, frozen: dict[str, Freeze]) -> RunView:
    facts, last = await run_facts(ctx.store, ctx.vault, run, ()), await _last_event(ctx, run)
    return RunView(
        id=run,
        agent=last.agent if last else None,
        last_at=last.at if last else None,
        calls=facts["calls"],
        writes=facts["writes"],
        model=facts["model"],
        labels=Redactor(ctx.policy).fields(facts["labels"]),
        frozen=next((frozen[n] for n in (EVERYTHING, *lineage(run)) if n in frozen), None),
        own_freeze=frozen.get(run),
    )


async def recent(ctx: Context, limit: int, offset: int = 0, search: str = "") -> list[RunView]:
    """The most recently active first; and on the first page every frozen run, however old.

    `search` is a part of a run's id, of its agent's name, or of a label as NAME=VALUE.
    """
    frozen, wanted = await _freezes(ctx), search.casefold()

    async def matching(runs: Iterable[str]) -> list[RunView]:
        views = await asyncio.gather(*(_view(ctx, run, frozen) for run in runs))
        return [view for view in views if wanted in _searched(view)]

    found: list[RunView] = []
    start, skipped = (0, offset) if search else (offset, 0)
    size = _RUNS_A_READ if search else min(limit, _RUNS_A_READ)
    while len(found) < skipped + limit and (
        page := await ctx.store.members(keys.RUNS, offset=start, limit=size)
    ):
        found += await matching(run for run, _ in page)
        start += len(page)
    found = found[skipped : skipped + limit]
    listed = {EVERYTHING, *(view.id for view in found)}
    return found if offset else found + await matching(n for n in frozen if n not in listed)


def _searched(view: RunView) -> str:
    labels = (f"{name}={value}" for name, value in view.labels.items())
    return "\n".join([view.id, view.agent or "", *labels]).casefold()


async def _is_known(ctx: Context, run: str) -> bool:
    """It has made a call, or a run below it has."""
    return bool(
        await _last_event(ctx, run) or await ctx.store.members(keys.descendants(run), limit=1)
    )


async def show(ctx: Context, run: str) -> RunSheet:
    frozen = await _freezes(ctx)
    if run not in frozen and not await _is_known(ctx, run):
        raise NotFound(f"there is no run {run}; `checkvalve runs list` shows the runs")
    below = [freeze for name, freeze in frozen.items() if name.startswith(f"{run}.")]
    return RunSheet(**asdict(await _view(ctx, run, frozen)), frozen_below=below)


def _check_name(run: str) -> None:
    try:
        Caller(run=None if run == EVERYTHING else run).check()
    except Unreadable as problem:
        raise UsageError(str(problem)) from None


def _event(ctx: Context, kind: str, run: str) -> OperatorEvent:
    _check_name(run)
    return OperatorEvent(kind=kind, at=ctx.store.now(), run=run, policy=ctx.policy.hash)


async def label(ctx: Context, run: str, labels: dict[str, str]) -> None:
    event = _event(ctx, "labelled", run)
    event.labels = Redactor(ctx.policy).fields(labels)
    key, logged = keys.labels(run), [events.of_operator(event), items.changed(event.at, run=run)]
    while True:
        (entry,) = await ctx.store.read([key])
        merged = Put(key, codec.encode(labels_in([entry]) | labels), ctx.keep)
        with contextlib.suppress(Conflict):  # someone else has labelled it meanwhile
            await ctx.store.commit([Expect(key, version_of(entry)), merged, *logged])
            return


async def freeze(ctx: Context, run: str, who: str, why: str) -> bool:
    """Also one that has made no call yet. Says whether it has made one."""
    _check_name(run)
    await ctx.store.commit(freezes.freeze(ctx, run, who, why))
    return run == EVERYTHING or await _is_known(ctx, run)


async def resume(
    ctx: Context, run: str, who: str, why: str, *, children: bool = False
) -> tuple[list[str], list[str]]:
    """Gives the freezes that were lifted, and those that still hold.

    A run below this one may have a reason of its own, so its freeze stays unless `children`.
    """
    event, frozen = _event(ctx, "resumed", run), await _freezes(ctx)
    below = [name for name in frozen if name.startswith(f"{run}.")]
    lifted = [*([run] if run in frozen else []), *(below if children else [])]
    above = [n for n in (EVERYTHING, *lineage(run)[:-1]) if n in frozen and n != run]
    if not lifted:
        cause = f"is frozen with {_describe(above[0])}; resume that" if above else "is not frozen"
        hint = f"; add --children for {', '.join(below)}" if below else ""
        raise WrongState(f"{_describe(run)} {cause}{hint}")
    # Those above count too: their rollback takes in this run.
    involved = {
        keys.rollback(n): n for n in (*lifted, *([] if run == EVERYTHING else lineage(run)))
    }
    event.by, event.why, event.lifted = who, why, lifted
    ops: list[Op] = [*(Expect(key, None) for key in involved), events.of_operator(event)]
    for name in lifted:  # with its old loop history, the same call would freeze it again at once
        ops += [Delete(keys.frozen(name)), Index(keys.FROZEN, name, None), loops.forget(ctx, name)]
    try:
        await ctx.store.commit(ops)
    except Conflict as conflict:
        raise WrongState(
            f"the run {involved[conflict.key]} is being rolled back; resume it afterwards"
        ) from None
    return lifted, [n for n in (frozen if run == EVERYTHING else above + below) if n not in lifted]


def _describe(run: str) -> str:
    return "everything" if run == EVERYTHING else f"the run {run}"


async def summary(ctx: Context, run: str, since: float, agent: str | None = None) -> RunSummary:
    """What became of the calls of a run and its children since a moment; or of one agent's."""
    counts, shadowed = Counter[str](), set[str]()
    for member in await family(ctx.store, run):
        async with contextlib.aclosing(events_of(ctx.store, member)) as log:
            async for event in log:
                if event.at < since:
                    break
                if agent not in (None, event.agent):
                    continue
                counts[_counts_as(event)] += 1
                shadowed.update([event.call] if _is_shadowed(event) else ())
    (advice,) = await ctx.store.read([keys.advice(run)])
    waiting = [
        record.id
        async for record in ctx.ledger.queued()
        if run in lineage(record.run) and agent in (None, record.agent)
    ]
    sent = counts["sent"] - counts["unsent"]
    return RunSummary(
        counts["read"],
        sent,
        counts["replayed"],
        counts["refused"],
        len(shadowed),
        waiting,
        advice.value.decode() if advice and (counts or not agent) else "",
    )


def _is_shadowed(event: CallEvent) -> bool:
    """It went through, and would not have without shadow mode."""
    if event.shadow:
        return event.shadow.verdict != Verdict.ALLOWED
    return any(fired.shadow for fired in event.fired) and event.kind in (State.SENDING, "read")


def _counts_as(event: CallEvent) -> str:
    if event.undoes:
        return ""
    if event.kind == State.SENDING:
        return "sent" if event.attempt == 1 else ""
    if event.kind == "passed":  # unchecked, in shadow mode
        return "read" if event.method in READ_METHODS else "sent"
    if event.kind == State.FAILED and event.verdict:
        return "unsent"
    if event.kind in (State.REFUSED, State.DENIED):
        return (
            ""
            if event.verdict in (Verdict.HELD, Verdict.UNKNOWN, Verdict.UNVERIFIED)
            else "refused"
        )
    return event.kind


async def beliefs_of(ctx: Context, run: str, agent: str) -> list[BeliefView]:
    """The resources that an agent has read in a run, the most recently verified first."""
    log = events_of(ctx.store, run, most=_EVENTS_SEARCHED)
    names = list({name: None async for e in log if e.agent == agent for name in e.beliefs})
    found: list[StoredBelief] = []
    for start in range(0, len(names), 500):
        found += (await beliefs.read(ctx, names[start : start + 500])).values()
    newest = {
        str(belief.ref): belief for belief in sorted(found, key=lambda belief: belief.seen_at)
    }
    return [
        BeliefView(
            *b.ref,
            Redactor(ctx.policy, b.ref[0]).fields(b.value, clip=False),
            round(ctx.store.now() - b.seen_at, 3),
            b.call,
        )
        for b in sorted(newest.values(), key=lambda belief: -belief.seen_at)
        if b.ref[0] in ctx.policy.apis
    ]
