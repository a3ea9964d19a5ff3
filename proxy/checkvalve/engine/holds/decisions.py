"""Keeps who decided what about a call, in the same commit as the decision."""

from typing import Any

from checkvalve.core import codec
from checkvalve.engine.context import Context
from checkvalve.engine.state import keys
from checkvalve.engine.state.runs import labels_in, lineage
from checkvalve.engine.state.transaction import Transaction
from checkvalve.eventlog import events
from checkvalve.eventlog.events import OperatorEvent, Shape
from checkvalve.store.base import ASIDE, Put

TAG = f"{ASIDE}decisions"  # in the log: an entry for each, which puts them in order


class Decision(Shape):
    kind: str  # approved, denied, expired, resolved or waived
    by: str
    note: str
    at: float
    waiver: str = ""


class Decided(Shape):
    """A call's decisions, with what its record loses when it ends."""

    args: dict[str, Any]
    why: str
    labels: dict[str, str]
    decisions: list[Decision]


def key(call_id: str) -> str:
    return f"decided:{call_id}"


async def keep(
    ctx: Context, tx: Transaction, *made: Decision, args: Any = None, why: str = ""
) -> None:
    """The record's version guards this key too, as it changes only with the record."""
    record, store = tx.before, ctx.store
    entry, *labels = await store.read([key(record.id), *map(keys.labels, lineage(record.run))])
    earlier = codec.decode(entry.value, Decided) if entry else Decided({}, "", {}, [])
    why = why or " ".join(record.findings.values()) or record.reason
    args = earlier.args or args or record.args
    decided = Decided(args, why, labels_in(labels), [*earlier.decisions, *made])
    ttl = store.retention + max(0.0, record.expires_at - tx.now)
    # A call is listed at its last decision, which is the entry with the full count.
    entered = OperatorEvent(
        kind="decision", at=tx.now, call=record.id, count=len(decided.decisions)
    )
    tx.add(Put(key(record.id), codec.encode(decided), ttl), events.of_operator(entered, TAG))
