"""What shadow mode would have stopped, by rule."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

Event = dict[str, Any]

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


def shadow_report(events: Iterable[Event], examples: int) -> dict[str, Any]:
    """A call counts once in `verdicts`, and once for each rule that spoke against it."""
    calls = 0
    verdicts: Counter[str] = Counter()
    rules: dict[tuple[str, str, str], dict[str, Any]] = {}
    recent: dict[str, set[tuple[str, str]]] = {}  # a call has several events
    for event in events:
        if "verdict" not in event or "call" not in event or event.get("undoes"):
            continue
        if event["call"] not in recent:
            calls += 1
            recent[event["call"]] = set()
            if len(recent) > _REMEMBERED_CALLS:
                del recent[next(iter(recent))]
        counted = recent[event["call"]]
        stops = [stop for stop in _stops(event) if (stop["name"], stop["verdict"]) not in counted]
        if stops and not counted:
            verdicts[min((stop["verdict"] for stop in stops), key=lambda v: v == "held")] += 1
        for stop in stops:
            counted.add((stop["name"], stop["verdict"]))
            about = {"api": event["api"], "rule": stop["name"], "verdict": stop["verdict"]}
            rule = rules.setdefault(
                (event["api"], stop["name"], stop["verdict"]),
                {**about, "source": stop.get("source", ""), "count": 0, "examples": []},
            )
            rule["count"] += 1
            example = {key: event.get(key) for key in _OF_EXAMPLE} | {"reason": stop["reason"]}
            kept = rule["examples"]
            if len(kept) < examples and all(e["reason"] != stop["reason"] for e in kept):
                kept.append(example | {"args": event.get("facts", {}).get("args", {})})
    return {
        "calls": calls,
        "stopped": verdicts.total(),
        "verdicts": dict(verdicts.most_common()),
        "rules": sorted(rules.values(), key=lambda rule: -rule["count"]),
    }


def _stops(event: Event) -> Iterator[Event]:
    fired, would = event.get("fired", ()), event.get("shadow")
    if would and would["verdict"] != "allowed":
        causes = [f for f in fired if not f.get("shadow") and f["verdict"] == would["verdict"]]
        name = "duplicate" if "about" in would else _WITH_NO_RULE.get(would["verdict"], "other")
        yield from causes or [{**would, "name": name}]
    yield from (rule for rule in fired if rule.get("shadow"))
