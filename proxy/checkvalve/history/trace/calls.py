"""Folds the events of a call into one view of it, as `trace --json` gives it."""

from typing import Any

from checkvalve.core.lifecycle import State
from checkvalve.core.verdicts import Verdict
from checkvalve.eventlog.events import repeated_call

Event = dict[str, Any]
View = dict[str, Any]

_HEADING = ("run", "agent", "api", "action", "operation", "method", "url", "undoes")
_OUTCOMES = (State.SENDING, State.APPLIED, State.FAILED, State.UNKNOWN, State.UNDONE)
# What a step leaves out, as the call has it.
_NOT_IN_STEPS = {*_HEADING, "format", "call", "position", "facts", "fired", "beliefs", "decided"}


def new_view(event: Event) -> View:
    return {
        "id": event["call"],
        "at": event["at"],
        **{name: event.get(name) for name in _HEADING},
        "args": {},
        "verdict": None,
        "outcome": None,  # None until it is sent, and for a read
        "status": None,
        "reason": None,
        "policy": None,
        "shadow": None,
        "repeats": None,
        "caused_by": [event["undoes"]] if event.get("undoes") else [],
        "fired": [],
        "steps": [],
    }


def fold(view: View, event: Event, *, keep_facts: bool = False) -> None:
    kind, facts = event["kind"], event.get("facts", {})
    view["steps"].append({k: v for k, v in event.items() if k not in _NOT_IN_STEPS})
    view.update({name: event[name] for name in _HEADING if event.get(name)})
    if kind != "late_reply":
        view.update({n: event[n] for n in ("status", "policy", "shadow") if event.get(n)})
    if kind in _OUTCOMES:
        view["outcome"] = kind
    elif kind == State.APPROVED:  # also after a send that found no connection
        view["outcome"] = None
    if verdict := Verdict.UNKNOWN if kind == State.UNKNOWN else event.get("verdict"):
        view["verdict"], view["reason"] = verdict, None
    view["reason"] = event.get("reason") or view["reason"]

    earlier = event.get("about") or event.get("shadow", {}).get("about") or repeated_call(event)
    view["repeats"] = earlier or view["repeats"]
    behind = [entry["call"] for name in ("beliefs", "machines") for entry in facts.get(name, ())]
    view["caused_by"] = list(dict.fromkeys(filter(None, [*view["caused_by"], earlier, *behind])))
    if facts:
        view["args"], view["fired"] = facts.get("args", {}), event.get("fired", [])
        if keep_facts:
            view["facts"], view["decided_at"] = facts, event["at"]
