"""Wanted against got."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from checkvalve.authoring.testing.bench import Got
from checkvalve.authoring.testing.upstream import NO_REPLY
from checkvalve.core.values import shown
from checkvalve.policy.expressions import NEEDS_RESOURCE

SENT = "sent"  # whatever is made of the reply

_AFTER_SENDING = ("allowed", "unknown", "unverified")
_FAILED_EXPRESSION = "The policy's expression `"


@dataclass(frozen=True)
class Difference:
    key: str  # of the step; it gives the line
    wanted: str
    got: str
    hint: str = ""


def is_failure(reason: str) -> bool:
    """A broken expression blocks too, which says nothing about the rule that it is in."""
    return _FAILED_EXPRESSION in reason or NEEDS_RESOURCE in reason


def differences(step: dict[str, Any], got: Got, outcome: str, body: Any) -> Iterator[Difference]:
    wanted = step.get("expect", "allowed")
    key = "again" if "again" in step else "expect"
    because = f": {got.reason}" if got.reason else ""
    would = got.shadow.verdict if got.shadow else "allowed"
    if "shadow" in step and would != step["shadow"]:
        yield Difference("shadow", f"{step['shadow']} in shadow", would + because)
        return
    if "shadow" not in step and would != "allowed":  # or `expect: allowed` could never fail
        hint = f"Shadow mode sends every call. If this is right, write `shadow: {would}`."
        yield Difference(key, wanted, f"{got.verdict}, but {would} in shadow{because}", hint)
        return
    was_sent = got.verdict in _AFTER_SENDING and any(
        e.kind in ("sending", "read") for e in got.events
    )
    if got.verdict != wanted and not (wanted == SENT and was_sent):
        yield Difference(key, wanted, (got.verdict or "no answer") + because)
        return
    if NO_REPLY in got.reason and wanted != SENT:
        yield Difference(key, f"{wanted} on a given reply", got.verdict + because)
    elif "reason" in step and step["reason"] not in got.reason:
        yield Difference("reason", f"a reason with {shown(step['reason'])}", got.reason or "none")
    elif "reason" not in step and is_failure(got.reason) and wanted != SENT:
        hint = "If the expression is meant to fail, say so with `reason`."
        yield Difference(key, f"{wanted} by a rule", got.verdict + because, hint)
    if "fired" in step:
        names = [step["fired"]] if isinstance(step["fired"], str) else step["fired"]
        spoke = [fired.name for fired in got.fired]
        if sorted(_in_full(name, spoke) for name in names) != sorted(set(spoke)):
            yield Difference("fired", f"fired {shown(names)}", shown(spoke) + because)
    found = {
        "action": got.action,
        "outcome": outcome,
        "status": got.reply and got.reply.status,
    }
    for name, value in found.items():
        if name in step and step[name] != value:
            yield Difference(name, f"{name} {step[name] or 'none'}", str(value or "none"))
    if "receives" in step and not _contains(body, step["receives"]):
        yield Difference("receives", f"a reply with {shown(step['receives'])}", shown(body, 600))


def _in_full(name: str, spoke: list[str]) -> str:
    """A test may leave out the API, and the word `limit` or `workflow`."""
    return next((full for full in spoke if full.endswith((f".{name}", f" {name}"))), name)


def _contains(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        return isinstance(value, dict) and all(
            name in value and _contains(value[name], item) for name, item in wanted.items()
        )
    if isinstance(wanted, list):
        same_size = isinstance(value, list) and len(value) == len(wanted)
        return same_size and all(map(_contains, value, wanted))
    if isinstance(wanted, bool) or isinstance(value, bool):
        return json.dumps(value) == json.dumps(wanted)  # to Python, true is 1
    return bool(value == wanted)
