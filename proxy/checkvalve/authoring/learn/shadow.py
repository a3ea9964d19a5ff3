"""What shadow mode would have stopped, by rule."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from checkvalve.eventlog.events import CallEvent, LoggedRule

_WITH_NO_RULE = {
    "replayed": "duplicate",
    "unknown": "duplicate",
    "denied": "duplicate",
    "mismatch": "intent key",
    "invalid": "schema or format",
    "unavailable": "outage",
}
_OF_EXAMPLE = ("call", "at", "run", "agent", "action", "operation", "method", "url")
_REMEMBERED_CALLS = 10_000


def shadow_report(events: Iterable[CallEvent], examples: int) -> dict[str, Any]:
    """A call counts once in `verdicts`, and once for each rule that spoke against it."""
    calls = 0
    verdicts: Counter[str] = Counter()
    rules: dict[tuple[str, str, str], dict[str, Any]] = {}
    recent: dict[str, set[tuple[str, str]]] = {}  # a call has several events
    for event in events:
        if not event.verdict or event.undoes:
            continue
        if event.call not in recent:
            calls += 1
            recent[event.call] = set()
            if len(recent) > _REMEMBERED_CALLS:
                del recent[next(iter(recent))]
        counted = recent[event.call]
        stops = [stop for stop in _stops(event) if (stop.name, stop.verdict) not in counted]
        if stops and not counted:
            verdicts[min((stop.verdict for stop in stops), key=lambda v: v == "held")] += 1
        for stop in stops:
            counted.add((stop.name, stop.verdict))
            about = {"api": event.api, "rule": stop.name, "verdict": stop.verdict}
            rule = rules.setdefault(
                (event.api, stop.name, stop.verdict),
                {**about, "source": stop.source, "count": 0, "examples": []},
            )
            rule["count"] += 1
            example = {key: getattr(event, key) for key in _OF_EXAMPLE} | {"reason": stop.reason}
            kept = rule["examples"]
            if len(kept) < examples and all(e["reason"] != stop.reason for e in kept):
                kept.append(example | {"args": event.args})
    return {
        "calls": calls,
        "stopped": verdicts.total(),
        "verdicts": dict(verdicts.most_common()),
        "rules": sorted(rules.values(), key=lambda rule: -rule["count"]),
    }


def _stops(event: CallEvent) -> Iterator[LoggedRule]:
    if (would := event.shadow) and would.verdict != "allowed":
        causes = [f for f in event.fired if not f.shadow and f.verdict == would.verdict]
        name = "duplicate" if would.about else _WITH_NO_RULE.get(would.verdict, "other")
        yield from causes or [LoggedRule(name, would.verdict, would.reason, "", False, None)]
    yield from (rule for rule in event.fired if rule.shadow)
