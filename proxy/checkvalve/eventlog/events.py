"""The event log: what happened to each call, and the facts that each decision saw."""

import json
import re
from collections.abc import AsyncGenerator
from typing import Any

from checkvalve.core.values import compact
from checkvalve.engine.state import keys
from checkvalve.engine.state.records import Record
from checkvalve.store.base import ASIDE, FORMAT, Append, Store

Event = dict[str, Any]

# The tags of events that belong to no run. `keys.OPERATORS` has those that bear on any run.
TOKENS = f"{keys.OPERATORS}:tokens"
WORKFLOWS = f"{keys.OPERATORS}:workflows"

_LARGEST = 256 * 1024
_FIRST_KINDS = frozenset({"read", "refused", "replayed", "held", "sending", "abandoned", "passed"})
_REPEATS = re.compile(
    r"(?:It repeats|It would now repeat|Its Idempotency-Key was used by) call (c_\w+)"
    r"|Call (c_\w+) (?:ran|was sent) with the same intent"
)


def bookmark(call_id: str) -> str:
    """The key that says where a call's events are: when it began, and in which run."""
    return f"where:{call_id}"


def around(run: str) -> str:
    """The tag of what is done to a run, as opposed to its calls."""
    return keys.OPERATORS if run == keys.OPERATORS else keys.OPERATORS + run


def repeats_of(call_id: str) -> str:
    """The tag that lists the later attempts at a call, in whichever run."""
    return f"{ASIDE}repeats:{call_id}"


def append(kind: str, record: Record, now: float, details: Event | None = None) -> Append:
    event = {
        "format": FORMAT,
        "kind": kind,
        "at": round(now, 6),
        "call": record.id,
        "run": record.run,
        "agent": record.agent,
        "api": record.api,
        "action": record.action,
        "method": record.method,
        "url": record.url,
        **({"operation": record.operation} if record.operation else {}),
        **({"undoes": record.undoes} if record.undoes else {}),
        **(details or {}),
    }
    text = compact(event)
    if len(text) > _LARGEST and "facts" in event:
        text = compact({**event, "facts": {"omitted_bytes": len(text)}})
    if kind not in _FIRST_KINDS:
        return Append(text.encode(), record.run)
    where = f"{int(record.created_at)} {record.run}"
    return Append(text.encode(), record.run, (bookmark(record.id), where.encode()))


def other(kind: str, tag: str, now: float, details: Event) -> Append:
    """An event that is no call's."""
    event = {"format": FORMAT, "kind": kind, **details, "at": round(now, 6)}
    return Append(compact(event).encode(), tag)


def repeat(first: str, record: Record, now: float) -> Append:
    return other("repeat", repeats_of(first), now, {"by": record.id})


def resource_label(resource: Event) -> str:
    """For an entry of an event's `resources`."""
    _, name, params = resource["ref"]
    return f"{name}({', '.join(params)})"


def repeated_call(event: Event) -> str | None:
    """The earlier call that the reason for a hold or refusal says that this one repeats."""
    reason = event.get("reason", "")
    for fired in event.get("fired", ()):  # a rule's reason may hold the agent's own text
        reason = reason.replace(fired["reason"], "")
    found = _REPEATS.match(reason.strip())
    return found[found.lastindex or 0] if found else None


def transition(record: Record, now: float, details: Event | None) -> Append:
    reason = {"reason": record.reason} if record.reason else {}
    return append(record.state, record, now, {**reason, **(details or {})})


async def of_run(store: Store, run: str, page_size: int = 200) -> AsyncGenerator[Event, None]:
    """The newest first."""
    beyond = None
    while page := await store.log(tag=run, beyond=beyond, newest_first=True, limit=page_size):
        for entry in page:
            yield json.loads(entry.value)
        beyond = page[-1].position
