"""Adds to a trace what the agent's conversations say about its calls."""

import msgspec

from checkvalve.core.links import Cause, Link
from checkvalve.engine.conversations.stored import cause_key, judged_cause_key
from checkvalve.engine.kept import Kept
from checkvalve.engine.state import keys
from checkvalve.history.calls import CallView, Traced
from checkvalve.store.base import Store
from checkvalve.store.vault import Vault

_MOST = 500


def tell_repeats_apart(trace: Traced) -> None:
    """Two calls of one proposal are a retry below the model. Two proposals are two decisions."""
    latest = {call.id: call for call in trace.calls}  # by first call: the last attempt at it
    for call in trace.calls:
        if not (before := latest.get(call.repeats or "")):
            continue
        latest[call.repeats or ""], old, new = call, before.link, call.link
        if not (old and new and old.turn and new.turn):
            continue
        if old.turn != new.turn or not set(old.slots) & set(new.slots):
            call.repeated_by = "model"
        elif len(old.slots) == len(new.slots) == 1:
            call.repeated_by = "retry"


def needs_key(trace: Traced) -> bool:
    return any(call.link and call.link.turn for call in trace.calls)


async def add_causes(store: Store, vault: Vault, trace: Traced) -> None:
    """Of the call that was asked for, or of a run's latest calls."""
    calls = [call for call in trace.calls if trace.call in (None, call.id) and call.link]
    for call in calls[-_MOST:]:
        if cause := await _cause(store, vault, call):
            call.cause = cause


async def _cause(store: Store, vault: Vault, call: CallView) -> Cause | None:
    if not (call.link and call.link.turn):
        return None
    key = judged_cause_key if call.link.by == "proposal" else cause_key
    names = key(call.link.turn, call.link.slots[0]), keys.link(call.id), keys.request(call.id)
    fresh, sent, held = await store.read(names)
    if fresh:
        cause = vault.load(names[0], fresh, Cause)
        return (
            cause if call.link.tool is not None else msgspec.structs.replace(cause, proposal=None)
        )
    # An item of the queue keeps its own copy.
    link = (
        vault.load(names[1], sent, Link) if sent else held and vault.load(names[2], held, Kept).link
    )
    return link.cause if link else None
