"""Finds a call in the log, with the earlier one that it repeats."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from checkvalve.core.errors import CheckvalveError, NotFound
from checkvalve.eventlog.events import Event, repeated_call


@dataclass(frozen=True)
class Recorded:
    decision: Event  # its first event with a verdict
    events: list[Event]
    earlier: "Recorded | None" = None


def find_call(call_id: str, log: Callable[[], Iterable[Event]]) -> Recorded:
    """Any unique start of the id will do."""
    call = _one_call(call_id, log())
    told = call.decision.get("shadow") or call.decision
    about = told.get("about") or repeated_call({**call.decision, **told})
    first = _one_call(about, log()) if about else call
    event = first.decision
    if event.get("undoes"):
        raise CheckvalveError(f"{event['call']} is the undo of {event['undoes']}; export that call")
    if "facts" not in event or "omitted_bytes" in event["facts"]:
        why = "was too large" if "facts" in event else "was refused before it was matched"
        raise CheckvalveError(f"{event['call']} {why}, so its arguments are not in the log")
    return Recorded(call.decision, call.events, first) if about else call


def _one_call(start: str, log: Iterable[Event]) -> Recorded:
    events: list[Event] = []
    for event in log:
        if event.get("call") and event["call"].startswith(start) and "method" in event:
            if events and event["call"] != events[0]["call"]:
                raise CheckvalveError(f"several calls start with {start}; give more of the id")
            events.append(event)
    if not (decision := next((event for event in events if event.get("verdict")), None)):
        raise NotFound(f"the log has no call {start}; `checkvalve trace RUN` lists a run's calls")
    return Recorded(decision, events)
