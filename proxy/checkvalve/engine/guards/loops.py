"""Stops a run that goes round in circles: up to 8 calls, again and again, with unchanged answers.

For each cycle length, the history counts how many calls in a row have equalled the one that far
back. So a call costs the same however long the run is.
"""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from checkvalve.core.values import compact
from checkvalve.engine.context import Context
from checkvalve.engine.state import keys
from checkvalve.engine.turn import Turn
from checkvalve.policy.model import Loops as Rule
from checkvalve.store.base import Op, Put

LONGEST_CYCLE = 8
_MOST_CACHED = 5000
_AT = b'{"at":'  # how a stored history starts, so that an old one need not be parsed


class Seen(NamedTuple):
    call: str
    answer: str
    is_write: bool
    label: str
    at: float


@dataclass(slots=True)
class History:
    at: float = 0.0
    seen: list[Seen] = field(default_factory=list)  # the oldest first
    # By cycle length less one: the length of the streak, and when it began.
    streaks: list[list[Any]] = field(default_factory=list)

    def encode(self) -> bytes:
        return compact({"at": self.at, "seen": self.seen, "streaks": self.streaks}).encode()

    def after(self, new: Seen, window: float) -> "History":
        streaks: list[list[Any]] = []
        for back, earlier in enumerate(reversed(self.seen)):
            count, since = self.streaks[back] if back < len(self.streaks) else (0, 0)
            if earlier[:2] != new[:2]:
                streaks.append([0, 0])
            elif count and new.at - since <= window:
                streaks.append([count + 1, since])
            else:
                streaks.append([1, earlier.at])
        return History(new.at, [*self.seen, new][-LONGEST_CYCLE:], streaks)

    def cycle_with(self, call: str, rule: Rule, now: float) -> tuple[list[Seen], int] | None:
        """The cycle that this call belongs to, if it has been made as often as is allowed."""
        if not any(streak[0] for streak in self.streaks):
            return None
        for length in range(1, len(self.seen) + 1):
            cycle = self.seen[-length:]
            most = rule.writes if any(seen.is_write for seen in cycle) else rule.reads
            count, since = self.streaks[length - 1] if length <= len(self.streaks) else (0, 0)
            is_due = count >= length * (most - 1) and now - since <= rule.window
            if is_due and any(seen.call == call for seen in cycle):
                return cycle, most
        return None


class Loops:
    def __init__(self, context: Context) -> None:
        self._context = context
        # What this process has just added, which a call that is already on its way has not read.
        self._newest: dict[str, History] = {}

    def _history(self, turn: Turn) -> History:
        local = self._newest.get(turn.call.run) or History()
        entry = turn.run.loop
        if entry and float(entry.value[len(_AT) : entry.value.index(b",")]) > local.at:
            stored = json.loads(entry.value)
            seen = [Seen(*entry) for entry in stored["seen"]]
            return History(stored["at"], seen, stored["streaks"])
        return local

    def why_stopped(self, turn: Turn) -> str:
        if not turn.counts_for_loops or not turn.action.loops:
            return ""
        call, now = turn.call.fingerprint[:16], self._context.store.now()
        if not (found := self._history(turn).cycle_with(call, turn.action.loops, now)):
            return ""
        cycle = " -> ".join(seen.label for seen in found[0])
        return (
            f"This run is in a loop: it has made [{cycle}] {found[1]} times, with the same answers."
        )

    def note(self, turn: Turn, answer: str) -> list[Op]:
        """Once for each call that has its final answer."""
        rule, call = turn.action.loops, turn.call
        if not turn.counts_for_loops or not rule:
            return []
        turn.counts_for_loops = False
        history, name = self._history(turn), call.fingerprint[:16]
        # Made before the answer to an equal one, it cannot be a reaction to that answer.
        if any(seen.call == name and seen.at > turn.record.created_at for seen in history.seen):
            return []
        label = str(call.action or call.operation or f"{call.method} {call.path}")[:60]
        new = Seen(name, answer, call.effect == "write", label, self._context.store.now())
        history = history.after(new, rule.window)
        self._newest.pop(call.run, None)
        if len(self._newest) >= _MOST_CACHED:
            del self._newest[next(iter(self._newest))]
        self._newest[call.run] = history
        return [Put(keys.loop(call.run), history.encode(), rule.window + 60)]
