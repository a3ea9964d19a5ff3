"""Finds the items that have ended, by following the queue's feed.

The store has the place in the feed before which every ending was told, so a restart loses none.
"""

from checkvalve.core.lifecycle import State
from checkvalve.core.verdicts import Verdict
from checkvalve.engine.admin.views import CallItem
from checkvalve.engine.context import Context
from checkvalve.engine.state import items
from checkvalve.policy.model import DAY
from checkvalve.store.base import Put

TRIED_FOR = 3 * DAY


def type_of(item: CallItem) -> str:
    if item.state in (State.APPLIED, State.UNDONE):
        return "item.applied"
    if item.state in (State.DENIED, State.EXPIRED):
        return f"item.{item.state}"
    return "item.stale" if item.verdict == Verdict.STALE else "item.failed"


class Endings:
    def __init__(self, ctx: Context, name: str) -> None:
        self._store, self._key = ctx.store, f"notices:{name}"
        self._started_at = ctx.store.now()
        self._read_up_to = self._saved = ""
        # By call: when it ended, and the place in the feed just before that.
        self._untold: dict[str, tuple[float, str]] = {}

    async def untold(self) -> list[str]:
        """Their ids, the oldest first. A new receiver is told of none from before its time."""
        store = self._store
        if not self._read_up_to:
            (entry,) = await store.read([self._key])
            start = entry.value.decode() if entry else await store.log_before(self._started_at)
            self._read_up_to = start or "0"
        async for changes in items.feed(store, self._read_up_to):
            for change in changes:
                if change.kind == items.ENDED and change.call:
                    self._untold[change.call] = change.at, self._read_up_to
                self._read_up_to = change.position
        oldest = store.now() - TRIED_FOR
        self._untold = {call: when for call, when in self._untold.items() if when[0] > oldest}
        place = next((before for _, before in self._untold.values()), self._read_up_to)
        if place != self._saved:
            await store.commit([Put(self._key, place.encode())])
            self._saved = place
        return list(self._untold)

    def told(self, call_id: str) -> None:
        self._untold.pop(call_id, None)
