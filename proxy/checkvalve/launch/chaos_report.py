"""What an agent did after each reply that `run --chaos` lost."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from checkvalve.core.values import ABSENT, canonical, shown
from checkvalve.eventlog.events import CallEvent, LoggedFacts

_ATTEMPTS = ("sending", "held", "refused")
_MOST_FIELDS = 4


@dataclass
class _Loss:
    sent: CallEvent
    retry: CallEvent | None = None  # the first call that Checkvalve knew for a repeat of it
    next_alike: CallEvent | None = None  # or else the agent's next write to the same place


def report(events: Iterable[CallEvent]) -> Iterator[str]:
    """`events` are those of one run, the oldest first."""
    losses, applied = _follow(events)
    if not losses:
        yield "chaos: no write took effect, so no reply was lost"
        return
    fates = [_fate(loss, applied) for loss in losses]
    kinds = [kind for kind, _ in fates]
    counts = ", ".join(f"{kinds.count(kind)} {kind}" for kind in dict.fromkeys(kinds))
    yield f"chaos: lost the reply to {len(losses)} write{'s' * (len(losses) > 1)}: {counts}"
    for loss, (_, words) in zip(losses, fates, strict=True):
        sent = loss.sent
        yield f"  {sent.call} {sent.operation or ' '.join(_route(sent))}: {words}"
    if "may have run twice" in kinds:
        yield "chaos: to stop a retry that has another payload, give its action a `dedupe.key`"


def _follow(events: Iterable[CallEvent]) -> tuple[list[_Loss], set[str]]:
    sent: dict[str, CallEvent] = {}
    losses: dict[str, _Loss] = {}
    unanswered: dict[Any, list[_Loss]] = {}  # by place
    applied: set[str] = set()
    for event in events:
        kind, call = event.kind, event.call
        if kind == "applied":
            applied.add(call)
        elif kind == "reply_dropped":
            losses[call] = _Loss(sent.get(call, event))
            unanswered.setdefault(_place(event), []).append(losses[call])
        elif kind in ("replayed", *_ATTEMPTS) and (repeated := losses.get(event.earlier or "")):
            repeated.retry = repeated.retry or event
        elif kind in _ATTEMPTS and call not in sent:
            waiting = [loss for loss in unanswered.pop(_place(event), ()) if not loss.retry]
            if waiting:
                waiting.pop().next_alike = event
                unanswered[_place(event)] = waiting
        if kind == "sending":
            sent[call] = replace(event, facts=LoggedFacts(args=event.args))
    return list(losses.values()), applied


def _route(event: CallEvent) -> tuple[str, str]:
    return event.method, event.url.partition("?")[0]


def _place(event: CallEvent) -> tuple[Any, ...]:
    return event.run, event.agent, *_route(event), event.operation


def _fate(loss: _Loss, applied: set[str]) -> tuple[str, str]:
    """A heading to count it under, and the story."""
    again = loss.retry or loss.next_alike
    if again is None:
        return "not retried", "not retried; the agent may think that it failed"
    if again.kind == "replayed":
        return "retried and stopped", "retried, and answered with the first reply"
    changes = _changes(loss.sent.args, again.args)
    is_sure = loss.retry or (again.args and not changes)
    how = f"{'retried as' if is_sure else 'followed by'} {again.call}"
    how += f" with another payload ({changes})" if changes else ""
    if again.call in applied and is_sure:
        return "ran twice", f"{how}, so it ran twice"
    if again.call in applied:
        return "may have run twice", f"{how}; if that was a retry, it ran twice"
    if again.kind == "sending":
        return "sent again", f"{how}, which was sent and is not known to have taken effect"
    verdict = "held" if again.kind == "held" else f"refused ({again.verdict})"
    return "retried and stopped" if is_sure else "may have been retried", f"{how}: {verdict}"


def _changes(old: dict[str, Any], new: dict[str, Any]) -> str:
    def spelt(value: Any, width: int = 0) -> str:
        return "none" if value is ABSENT else shown(value, width) if width else canonical(value)

    pairs = {name: (old.get(name, ABSENT), new.get(name, ABSENT)) for name in old | new}
    changed = [
        f"{name[:40]}: {spelt(before, 40)} -> {spelt(after, 40)}"
        for name, (before, after) in pairs.items()
        if spelt(before) != spelt(after)
    ]
    more = len(changed) - _MOST_FIELDS
    return ", ".join(changed[:_MOST_FIELDS]) + (f" and {more} more" if more > 0 else "")
