"""Folds the events of a call into one view of it, as `trace --json` gives it."""

from typing import Any

from msgspec import UNSET, Struct, UnsetType

from checkvalve.core.lifecycle import State
from checkvalve.core.links import Cause
from checkvalve.core.verdicts import Verdict
from checkvalve.eventlog.events import (
    CallEvent,
    CallStep,
    LoggedFacts,
    LoggedLink,
    LoggedRule,
    OperatorEvent,
    Shape,
    Unenforced,
)

_HEADING = ("run", "agent", "api", "action", "operation", "method", "url", "undoes")
_OUTCOMES = (State.SENDING, State.APPLIED, State.FAILED, State.UNKNOWN, State.UNDONE)


class CallView(Struct, kw_only=True):
    id: str
    at: float
    run: str
    agent: str
    api: str
    action: str | None
    operation: str | None
    method: str
    url: str
    undoes: str | None
    args: Any = {}
    verdict: str | None = None
    outcome: str | None = None  # None until it is sent, and for a read
    status: int | None = None
    reason: str | None = None
    policy: str | None = None
    shadow: Unenforced | None = None
    repeats: str | None = None
    caused_by: list[str] = []
    fired: list[LoggedRule] = []
    steps: list[CallStep] = []
    link: LoggedLink | UnsetType = UNSET  # these three only under --conversations
    cause: Cause | UnsetType = UNSET
    repeated_by: str | UnsetType = UNSET  # `retry` or `model`
    facts: LoggedFacts | UnsetType = UNSET  # only in the trace of one call
    decided_at: float | UnsetType = UNSET

    @staticmethod
    def of(event: CallEvent) -> "CallView":
        heading = {name: getattr(event, name) for name in _HEADING}
        return CallView(
            id=event.call, at=event.at, caused_by=[event.undoes] if event.undoes else [], **heading
        )

    def add(self, event: CallEvent, *, keep_facts: bool = False) -> None:
        self.steps.append(
            CallStep(**{name: getattr(event, name) for name in CallStep.__struct_fields__})
        )
        for name in (
            *_HEADING,
            *(() if event.kind == "late_reply" else ("status", "policy", "shadow")),
        ):
            setattr(self, name, getattr(event, name) or getattr(self, name))
        if event.kind in _OUTCOMES:
            self.outcome = event.kind
        elif event.kind == State.APPROVED:  # also after a send that found no connection
            self.outcome = None
        if verdict := Verdict.UNKNOWN if event.kind == State.UNKNOWN else event.verdict:
            self.verdict, self.reason = verdict, None
        self.reason, self.repeats = event.reason or self.reason, event.earlier or self.repeats
        self.link = self.link or event.link or UNSET
        causes = [*self.caused_by, event.earlier]
        if facts := event.facts:
            causes += [
                *(belief.call for belief in facts.beliefs),
                *(m.call for m in facts.machines),
            ]
            self.args, self.fired = event.args, event.fired
            if keep_facts:
                self.facts, self.decided_at = facts, event.at
        self.caused_by = list(dict.fromkeys(filter(None, causes)))


class Traced(Shape):
    """The answer to `trace`."""

    calls: list[CallView]  # the oldest first
    events: list[OperatorEvent]  # what was done to the run
    run: str | None = None  # one of these two was asked for
    call: str | None = None
