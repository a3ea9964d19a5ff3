"""Boils the log down to what each run did."""

import re
import sys
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from checkvalve.core.values import canonical
from checkvalve.eventlog.events import CallEvent, LoggedFacts

_ARRIVALS = ("read", "sending", "held", "refused", "replayed", "passed")
_REFUSALS = ("blocked", "invalid", "stale", "mismatch", "denied", "frozen")
_AFTER_A_HOLD = ("applied", "failed", "refused", "denied", "expired")
# By name, as ids and times are numbers too, and those grow by themselves.
_SIZE = re.compile(r"(amount|total|price|cost|cents|quantity|qty|count|size|days|hours)s?")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_NUMBER = re.compile(r"[0-9]{1,15}(\.[0-9]+)?")
_ID = re.compile(r"(?<=/)(?!v[0-9]+(?:/|$))[^/]*[0-9][^/]*")
_MOST_STEPS = 200  # of one run; without actions, each path may be another
_MOST_AMOUNTS = 20


@dataclass(slots=True)
class Conduct:
    """What one run did, in the figures that are compared."""

    run: str
    agent: str
    began: float
    model: str | None = None
    steps: Counter[str] = field(default_factory=Counter)  # in the order of their first use
    retries: int = 0
    refusals: int = 0
    holds: int = 0
    amounts: dict[str, "array[float]"] = field(default_factory=dict)
    unsuccessful: set[int] = field(default_factory=set)  # requests whose last try failed

    @property
    def calls(self) -> int:
        return self.steps.total()


class Reader:
    def __init__(self, *, by_agent: bool = False, agent: str | None = None) -> None:
        """With `by_agent`, agents that share a run each have their own part of it."""
        self._by_agent, self._agent = by_agent, agent
        self._runs: dict[tuple[str, str], Conduct] = {}
        self._models: dict[str, Counter[str]] = {}
        self._model_steps: set[str] = set()
        self._held: set[str] = set()
        self._in_flight: dict[str, tuple[Conduct, int]] = {}

    def read(self, events: Iterable[CallEvent]) -> list[Conduct]:
        """The runs that called a tool, the oldest first."""
        for event in events:
            if not event.undoes:
                self._take(event)
        for conduct in self._runs.values():
            conduct.model = self._model_of(conduct.run)
            for step in self._model_steps & conduct.steps.keys():
                del conduct.steps[step]
        return sorted((c for c in self._runs.values() if c.steps), key=lambda c: c.began)

    def _model_of(self, run: str) -> str | None:
        """The one that served it most, or else its nearest ancestor's."""
        while run and run not in self._models:
            run = run.rpartition(".")[0]
        return self._models[run].most_common(1)[0][0] if run else None

    def _take(self, event: CallEvent) -> None:
        call, kind = event.call, event.kind
        if model := event.model:
            self._models.setdefault(event.run, Counter())[model] += 1
            self._model_steps.add(_step(event))
        if kind in ("applied", "failed") and (sent := self._in_flight.pop(call, None)):
            if kind == "failed":
                sent[0].unsuccessful.add(sent[1])
        elif kind in _ARRIVALS and self._agent in (None, event.agent):
            # After an approval, the same call has these events again.
            if call not in self._held or (event.attempt or 1) > 1:
                self._count(event)
            if kind == "held":
                self._held.add(call)
        if kind in _AFTER_A_HOLD:
            self._held.discard(call)

    def _count(self, event: CallEvent) -> None:
        name = (event.run, event.agent if self._by_agent else "")
        if (conduct := self._runs.get(name)) is None:
            conduct = self._runs[name] = Conduct(event.run, event.agent, event.at)
        step, facts = _step(event), event.facts or LoggedFacts()
        if step not in conduct.steps and len(conduct.steps) >= _MOST_STEPS:
            step = "(other steps)"
        conduct.steps[step] += 1
        if step in self._model_steps:
            return
        # Shadow mode sends the call, and records what it would have done.
        judged = event.shadow or event
        verdict = judged.verdict or event.kind
        request = hash((step, event.method, event.url, canonical(facts.args)))
        repeats = (judged.about or event.call) != event.call or (event.attempt or 1) > 1
        is_retry = repeats or request in conduct.unsuccessful
        conduct.retries += is_retry
        conduct.refusals += verdict in _REFUSALS
        conduct.holds += verdict == "held" and not repeats
        if event.kind == "refused" or (event.status or 0) >= 400:
            conduct.unsuccessful.add(request)
        else:
            conduct.unsuccessful.discard(request)
        if event.kind == "sending":
            self._in_flight[event.call] = (conduct, request)
        if event.kind != "read" and not is_retry:
            for what, amount in _amounts(facts):
                if (key := f"{step} {what}") in conduct.amounts:
                    conduct.amounts[key].append(amount)
                elif len(conduct.amounts) < _MOST_AMOUNTS:
                    conduct.amounts[sys.intern(key)] = array("d", [amount])


def _step(event: CallEvent) -> str:
    if event.action:
        return sys.intern(f"{event.api}.{event.action}")
    what = event.operation or f"{event.method} {_ID.sub('*', urlsplit(event.url).path)}"
    return sys.intern(f"{event.api} {what}"[:120])


def _amounts(facts: LoggedFacts) -> Iterator[tuple[str, float]]:
    yield from _sizes("vars", facts.vars, depth=3)
    yield from _sizes("args", facts.args, depth=3)
    for share in facts.limits:
        if share.adds is not None and share.adds != 1:  # 1 is what a limit on calls adds
            yield f"sum of {share.limit}", share.adds


def _sizes(where: str, fields: Any, depth: int) -> Iterator[tuple[str, float]]:
    for name, value in fields.items() if isinstance(fields, dict) and depth else ():
        if isinstance(value, dict):
            yield from _sizes(f"{where}.{name}"[:80], value, depth - 1)
        elif isinstance(value, str | int | float) and _NUMBER.fullmatch(str(value)):
            words = [word.lower() for word in _WORD.findall(name)]
            if any(map(_SIZE.fullmatch, words)) and words[-1] != "id":
                yield f"{where}.{name}"[:80], float(value)
