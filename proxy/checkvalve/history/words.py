"""Calls, their steps and operators' events, in a few words each."""

import json
import time
from typing import Any, Protocol
from urllib.parse import urlsplit

from checkvalve.core import stdio, tools
from checkvalve.core.links import Cause
from checkvalve.core.values import rough_duration, shown
from checkvalve.eventlog.events import CallStep, LoggedLink, OperatorEvent
from checkvalve.history.calls import CallView

_STEPS = {
    "sending": "sent",
    "passed": "sent unchecked",
    "reply_dropped": "its reply was dropped on purpose (--chaos)",
    "unmetered": "its reply did not say what it used",
    "unreadable": "its conversation could not be read",
}
_LINKS = {
    "id": "the proposal's id",
    "request": "the request that the agent was serving",
    "trace": "its trace",
    "values": "shared values",
    "reply": "a value from an earlier reply",
}
REPEATED_BY = {
    "retry": "It is a retry by the SDK or the tool: the model proposed it only once.",
    "model": "It is a new decision of the model, which proposed it again.",
}


class _Named(Protocol):
    action: str | None
    operation: str | None
    method: str
    url: str


def clock(at: float) -> str:
    return time.strftime("%H:%M:%S", time.gmtime(at))


def day(at: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(at))


def span(seconds: float) -> str:
    return f"{max(0.0, seconds):.1f}s" if seconds < 10 else rough_duration(seconds)


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


def clipped(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def pairs(fields: dict[str, Any], width: int = 40) -> str:
    """A field's name is the agent's text too, and must not pass for a name and a value."""
    return " ".join(
        f"{name if name.replace('.', '_').isidentifier() else json.dumps(name)}={shown(v, width)}"
        for name, v in fields.items()
    )


def request_line(method: str, url: str, operation: str | None) -> str:
    """A model and a stdio server have only a made-up URL, which would tell a person nothing."""
    host = urlsplit(url).netloc
    if tools.is_model(host):
        return f"{operation or 'A tool'}, proposed by the model"
    if stdio.is_stdio(host):
        return f"{operation or 'A message'}, over stdio"
    return f"{method} {url}"


def what(call: _Named, args: dict[str, Any], undoes: str | None = None, width: int = 100) -> str:
    request = call.operation or f"{call.method} {urlsplit(call.url).path}"
    if undoes:
        request = f"undo of {undoes}: {request}"
    elif call.action and not call.operation:
        request = f"{call.action}: {request}"
    return clipped(f"{request} {pairs(args)}".strip(), width)


def step_name(step: CallStep) -> str:
    kind = step.kind
    if kind == "refused" or (kind == "read" and step.verdict != "allowed"):
        return str(step.verdict)
    if kind == "sending" and (step.attempt or 0) > 1:
        return "sent again"
    if kind == "late_reply":
        return f"a late reply said {step.outcome}"
    if kind == "model":
        return f"served by {step.model}"
    name = _STEPS.get(kind, kind.replace("_", " "))
    if step.verdict == "unverified":
        name += ", unverified"
    who = step.reviewer or step.by
    return f"{name} by {who}" if who else name


def step_line(step: CallStep) -> str:
    head = " ".join(map(str, filter(None, (step_name(step), step.status))))
    note = step.note if step.note and step.note not in step.reason else ""
    words = " ".join(filter(None, (step.reason, note and f"Note: {note}")))
    return f"{head}: {words}" if words else head


def course(call: CallView) -> str:
    """Such as `held -> approved by ana -> applied 200`. A send shows in how it ended."""
    steps = [step for step in call.steps if step.kind not in ("model", "charged", "unmetered")]
    last_send = steps[-1:] if steps and steps[-1].kind == "sending" else []
    ended = [step for step in steps if step.kind != "sending" or (step.attempt or 0) > 1]
    names = [
        " ".join(map(str, filter(None, (step_name(step), step.status))))
        for step in ended
        if step not in last_send
    ]
    return " -> ".join([*names, *(["sent, no reply yet"] if last_send else [])]) or "under way"


def cause_lines(link: LoggedLink | None, cause: Cause | None, width: int = 2**31) -> list[str]:
    """Why the agent made a call. Its words are quoted, and nothing has checked them."""
    if link and link.among:
        return [f"Not known, as the call may be part of: {', '.join(link.among)}"]
    if not link or not link.turn:
        return []
    lines = [f"The user: {shown(cause.user, width)}"] if cause and cause.user else []
    lines += [f"The model: {shown(cause.said, width)}"] if cause and cause.said else []
    if link.tool is None:
        lines.append(f"It made {len(link.slots)} proposals that this call fits")
    else:
        args = shown(cause.proposal.args, width) if cause and cause.proposal else "(not at hand)"
        lines.append(f"It proposed {shown(link.tool)} with {args}")
    how = "" if link.by == "proposal" else f" Linked by {_LINKS[link.by]}."
    return [*lines, f"These are the agent's words, unchecked.{how}"]


def shadow_lines(call: CallView) -> list[str]:
    lines = [
        f"Shadow rule {fired.name} would have {fired.verdict} it: {fired.reason}"
        for fired in call.fired
        if fired.shadow
    ]
    if would := call.shadow:
        lines.append(f"In shadow mode. It would have been {would.verdict}: {would.reason}")
    return lines


def event_line(event: OperatorEvent) -> str:
    kind, why = event.kind, event.why
    if kind == "workflow":
        move = f"{event.origin} -> {event.to}" if event.to else "is overdue"
        return f"Workflow {event.workflow}: {move}" + (" (undone)" if event.undoes else "")
    subject = "Everything" if event.run == "*" else f"Run {event.run}"
    if kind == "labelled":
        return f"{subject} labelled {pairs(event.labels or {})}"
    deed = {"rollback": "is being rolled back", "rolled_back": "was rolled back"}.get(kind, kind)
    if event.left:
        deed = f"was rolled back, but for {counted(len(event.left), 'write')},"
    to = f" to {event.to}" if event.to else ""
    by = f" by {event.by}" if event.by else ""
    return f"{subject} {deed}{to}{by}" + (f": {why}" if why else "")
