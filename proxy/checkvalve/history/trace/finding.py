"""Finds the calls of a run, or one call with those that explain it. Neither scans the log."""

import contextlib

import msgspec

from checkvalve.core.errors import NotFound
from checkvalve.core.lifecycle import State
from checkvalve.engine.state.ledger import Ledger
from checkvalve.engine.state.runs import lineage
from checkvalve.eventlog import events
from checkvalve.eventlog.events import CallEvent, OperatorEvent
from checkvalve.history.calls import CallView, Traced
from checkvalve.history.reading import entries, exported, known_family, merged, parse
from checkvalve.history.trace.causes import tell_repeats_apart
from checkvalve.store.base import Logged, Store

_LAST_KINDS = ("read", "replayed", "passed", "refused", "denied", "expired", "failed", "undone")
_MOST_RELATED = 20
_CLOCK_MARGIN = 1.0


async def trace(store: Store, name: str) -> Traced:
    tell_repeats_apart(found := await _trace(store, name))
    return found


async def _trace(store: Store, name: str) -> Traced:
    if call := await _find_call(store, name):
        return await _trace_call(store, call)
    try:
        runs = await known_family(store, name)
    except NotFound:
        raise NotFound(
            f"the log has no run or call {name}; `checkvalve runs list` shows the runs"
        ) from None
    calls: dict[str, CallView] = {}
    async for entry in merged(store, runs):
        if isinstance(event := parse(entry), CallEvent):
            calls.setdefault(event.call, CallView.of(event)).add(event)
    oldest_first = sorted(calls.values(), key=lambda call: call.at)
    around = await _around(store, name, runs, oldest_first[0].at if calls else 0)
    return Traced(oldest_first, around, run=name)


def _of_operator(entry: Logged) -> OperatorEvent:
    return msgspec.convert(exported(entry), OperatorEvent)


async def _around(store: Store, run: str, family: list[str], began: float) -> list[OperatorEvent]:
    """Freezes, labels, rollbacks and workflow steps of the run, and of those above and below."""
    runs = {*lineage(run), *family}
    found = [_of_operator(entry) async for entry in merged(store, list(map(events.around, runs)))]
    found = [event for event in found if event.kind != "workflow" or event.run in family]
    async for entry in entries(store, events.OPERATORS, await store.log_before(began)):
        if (event := _of_operator(entry)).run in (*runs, events.OPERATORS):
            found.append(event)
    return sorted(found, key=lambda event: event.at)


async def _whereabouts(store: Store, call_id: str) -> tuple[str, float] | None:
    """Its run, and a time before its first event."""
    if not call_id.isascii():
        return None
    if mark := (await store.read([events.bookmark(call_id)]))[0]:
        began, _, run = mark.value.decode().partition(" ")
        return run, float(began)
    record = await Ledger(store).get(call_id)  # an open call outlasts its first events
    return (record.run, record.created_at) if record else None


async def _find_call(store: Store, call_id: str, *, to_the_end: bool = True) -> CallView | None:
    """Without `to_the_end`, it does not look on for the undoing of a call that was applied."""
    if not (place := await _whereabouts(store, call_id)):
        return None
    view, mention = None, f'"call":"{call_id}"'.encode()
    beyond = await store.log_before(place[1] - _CLOCK_MARGIN)
    async with contextlib.aclosing(entries(store, place[0], beyond)) as log:
        async for entry in log:
            event = parse(entry) if mention in entry.value else None
            if not isinstance(event, CallEvent) or event.call != call_id:
                continue
            view = view or CallView.of(event)
            view.add(event, keep_facts=True)
            if not to_the_end and event.kind in (*_LAST_KINDS, State.APPLIED):
                break
            if event.kind in ("read", "replayed", "refused") and not view.undoes:
                break
    return view


async def _writes_since_the_read(store: Store, call: CallView) -> list[str]:
    """The run's last few. One of them may be what changed the resource."""
    beliefs = call.facts.beliefs if call.facts else []
    since = min((belief.read_at for belief in beliefs), default=call.at)
    found, beyond = [], await store.log_before(since - _CLOCK_MARGIN)
    async with contextlib.aclosing(entries(store, call.run, beyond)) as log:
        async for entry in log:
            if isinstance(event := parse(entry), CallEvent):
                if event.call == call.id:
                    break
                if event.kind == State.APPLIED and event.at > since:
                    found.append(event.call)
    return found[-_MOST_RELATED:]


async def _trace_call(store: Store, call: CallView) -> Traced:
    calls = {call.id: call}

    async def add(ids: list[str]) -> None:
        for call_id in [name for name in ids if name not in calls][:_MOST_RELATED]:
            if found := await _find_call(store, call_id, to_the_end=call_id == call.repeats):
                calls[call_id] = found

    await add(call.caused_by)
    if first := calls.get(call.repeats or ""):
        await add(first.caused_by)
    if call.verdict == "stale" or (call.shadow and call.shadow.verdict == "stale"):
        await add(await _writes_since_the_read(store, call))
    repeats = await store.log(tag=events.repeats_of(call.id), limit=_MOST_RELATED)
    await add([parse(entry).by or "" for entry in repeats])
    steps = []
    if call.facts and call.facts.machines:
        beyond = await store.log_before(call.at - _CLOCK_MARGIN)
        async for entry in entries(store, events.around(call.run), beyond):
            if call.id in ((event := _of_operator(entry)).call, event.undoes):
                steps.append(event)
    oldest_first = sorted(calls.values(), key=lambda view: view.at)
    return Traced(oldest_first, steps, call=call.id)
