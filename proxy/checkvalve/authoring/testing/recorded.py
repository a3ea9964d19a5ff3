"""Finds a call in the log, with the earlier one that it repeats."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from checkvalve.core.errors import CheckvalveError, NotFound
from checkvalve.eventlog.events import CallEvent


@dataclass(frozen=True)
class Recorded:
    decision: CallEvent  # its first event with a verdict
    events: list[CallEvent]
    earlier: "Recorded | None" = None


def find_call(call_id: str, log: Callable[[], Iterable[CallEvent]]) -> Recorded:
    """Any unique start of the id will do."""
    call = _one_call(call_id, log())
    about = call.decision.earlier
    first = _one_call(about, log()) if about else call
    event = first.decision
    if event.undoes:
        raise CheckvalveError(f"{event.call} is the undo of {event.undoes}; export that call")
    if not event.facts or event.facts.omitted_bytes:
        why = "was too large" if event.facts else "was refused before it was matched"
        raise CheckvalveError(f"{event.call} {why}, so its arguments are not in the log")
    return Recorded(call.decision, call.events, first) if about else call


def _one_call(start: str, log: Iterable[CallEvent]) -> Recorded:
    events: list[CallEvent] = []
    for event in log:
        if event.call.startswith(start):
            if events and event.call != events[0].call:
                raise CheckvalveError(f"several calls start with {start}; give more of the id")
            events.append(event)
    if not (decision := next((event for event in events if event.verdict), None)):
        raise NotFound(f"the log has no call {start}; `checkvalve trace RUN` lists a run's calls")
    return Recorded(decision, events)
