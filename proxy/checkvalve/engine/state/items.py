"""What the store keeps of the queue's items beside their records.

The *feed* is a tag in the log with one entry for each change to an item. The queue's search and
the notifier follow it, so neither has to read every item again. A call that a person or a waiver
had a part in also leaves a copy of its last record, for as long as the log has its events.
"""

from collections.abc import AsyncIterator, Iterator
from typing import Any

import msgspec

from checkvalve.core import codec
from checkvalve.core.lifecycle import OPEN, State
from checkvalve.core.values import with_exact_numbers
from checkvalve.engine.state.records import Record
from checkvalve.eventlog import events
from checkvalve.eventlog.events import OperatorEvent
from checkvalve.store.base import ASIDE, Append, Op, Put, Store

FEED = f"{ASIDE}items"
# The kinds of the feed's entries. Each names a call, a machine or a run.
CHANGED, ENDED = "item_changed", "item_ended"


def past_key(call_id: str) -> str:
    return f"past:{call_id}"


def error_key(call_id: str) -> str:
    """What the upstream said when it did not take the call."""
    return f"error:{call_id}"


def exact_key(call_id: str) -> str:
    return f"exact:{call_id}"


def keep_exact(call_id: str, args: Any, ttl: float) -> list[Op]:
    """A record has its arguments as floats. This keeps their digits, if those would be lost."""
    exact = with_exact_numbers(args)
    return [Put(exact_key(call_id), codec.encode(exact), ttl)] if exact != args else []


def was_item(record: Record) -> bool:
    return bool(record.expires_at or (record.unknown_at and not record.quiet))


def changed(now: float, *, machine: str | None = None, run: str | None = None) -> Append:
    return events.of_operator(OperatorEvent(kind=CHANGED, at=now, machine=machine, run=run), FEED)


def consequences(old: Record, new: Record, now: float, retention: float) -> Iterator[Op]:
    """For the commit of a call's transition. A call that nobody reviews has none."""
    has_ended = new.state not in OPEN
    is_end_of_item = has_ended and was_item(new) and new.state is not State.UNDONE
    if is_end_of_item or old.is_queued or new.is_queued:
        kind = ENDED if is_end_of_item else CHANGED
        yield events.of_operator(OperatorEvent(kind=kind, at=now, call=new.id), FEED)
    if has_ended and (was_item(new) or new.reviewer):
        past = msgspec.structs.replace(new, args=old.args)
        yield Put(past_key(new.id), past.encode(), retention)


async def feed(store: Store, beyond: str | None) -> AsyncIterator[list[OperatorEvent]]:
    """Pages of entries, the oldest first."""
    while page := await store.log(tag=FEED, beyond=beyond, limit=500):
        changes = [codec.decode(entry.value, OperatorEvent) for entry in page]
        for change, entry in zip(changes, page, strict=True):
            change.position = beyond = entry.position
        yield changes
