"""One call's trace as a sheet that says why it ended as it did."""

import textwrap
from typing import Any

from msgspec import UNSET

from checkvalve.core.values import ABSENT, dig, printable, shown
from checkvalve.eventlog.events import LoggedFacts, LoggedShare
from checkvalve.history import words
from checkvalve.history.calls import CallView, Traced
from checkvalve.policy import cel_text
from checkvalve.policy.expressions import REQUEST_NAMES
from checkvalve.policy.limits import number

_MARGIN = 11
_MOST_LINES = 12
_ENDINGS = {
    "sending": "It was sent, and has no reply yet.",
    "applied": "It was sent, and took effect.",
    "failed": "It had no effect.",
    "unknown": "It was sent, and nobody knows yet whether it took effect.",
    "undone": "It took effect, and was undone.",
}


def why(trace: Traced, width: int = 100) -> list[str]:
    """For what `Log.trace` gives for a call. No line holds a control character."""
    calls = {call.id: call for call in trace.calls}
    call = calls[trace.call or ""]
    first = calls.get(call.repeats or "")
    # A repeat that was answered from the first call was never judged itself.
    judged = first if first and not call.fired and not _facts(call).resources else call
    whose = "" if judged is call else "The first call: "
    retries = [other for other in calls.values() if other.repeats == call.id]
    made = f"{words.day(call.at)} {words.clock(call.at)} UTC"
    sections = {
        "Verdict": [_verdict(call), *words.shadow_lines(call)],
        "Call": [
            words.request_line(call.method, call.url, call.operation),
            *filter(None, [words.clipped(words.pairs(call.args, 200), 600)]),
            f"by {call.agent} in run {call.run or '(none)'} at {made}",
        ],
        "Agent says": words.cause_lines(call.link or None, call.cause or None, 600),
        "Undoes": [_mention(call.undoes, calls, call)] if call.undoes else [],
        "Repeats": _repeats(call, calls),
        "Why twice": [*_who_again(call), _why_again(first, call)] if first else [],
        "Relied on": [whose + line for line in _beliefs(judged, calls)],
        "Changed": _changes(call),
        "Own write": _own_writes(call, calls),
        "Rules": _rules(call),
        "Limits": [_limit(entry) for entry in _facts(call).limits],
        "Workflow": [*_machines(call), *map(words.event_line, trace.events)],
        "Steps": _steps(call, call.at) if len(call.steps) > 1 else [],
        "Retried": [
            *(f"{_mention(retry.id, calls, call)}: {words.course(retry)}" for retry in retries),
            *(line for retry in retries[:1] for line in _who_again(retry)),
            *(_why_again(call, retry) for retry in retries[:1]),
        ],
        "Policy": [call.policy] if call.policy else [],
    }
    lines = [printable(f"{call.id}  {call.api}  {words.what(call, {}, call.undoes)}"), ""]
    for heading, texts in sections.items():
        if len(texts) > _MOST_LINES:
            more = f"… {len(texts) - _MOST_LINES} more, in --json"
            texts = [*texts[: _MOST_LINES - 2], more, *texts[-2:]]  # noqa: PLW2901
        for at, text in enumerate(texts):
            lines += textwrap.wrap(
                printable(text),
                max(width, 40),
                initial_indent=("" if at else heading).ljust(_MARGIN),
                subsequent_indent=" " * (_MARGIN + 2),
                break_long_words=False,  # a place, id or URL must stay whole
                break_on_hyphens=False,
            )
    return lines


def _facts(call: CallView) -> LoggedFacts:
    return call.facts or LoggedFacts()


def _verdict(call: CallView) -> str:
    verdict, kinds = call.verdict, [step.kind for step in call.steps]
    if call.outcome:
        ending = _ENDINGS[call.outcome]
    elif verdict == "replayed":
        ending = f"It was not sent. The agent got the reply to {call.repeats} again."
    elif "read" in kinds or "passed" in kinds:
        ending = f"It was sent, and answered with {call.status}."
    elif verdict == "held" and not call.repeats and "expired" not in kinds:
        ending = "It has not been sent, and waits."
    else:
        ending = "It was not sent."
    if verdict == "unknown" and call.outcome in ("applied", "failed", "undone"):
        verdict = "unknown at first"
    return f"{verdict}. {ending} {call.reason or ''}".strip()


def _mention(call_id: str, calls: dict[str, CallView], beside: CallView) -> str:
    if not (other := calls.get(call_id)):
        return f"{call_id}, which the log no longer has"
    gap = other.at - beside.at
    elsewhere = f", in run {other.run}" if other.run != beside.run else ""
    return f"{call_id}, {words.span(abs(gap))} {'later' if gap > 0 else 'earlier'}{elsewhere}"


def _steps(call: CallView, start: float) -> list[str]:
    return [f"+{words.span(s.at - start)}  {words.step_line(s)}" for s in call.steps]


def _repeats(call: CallView, calls: dict[str, CallView]) -> list[str]:
    if not call.repeats:
        return []
    lines = [_mention(call.repeats, calls, call)]
    if first := calls.get(call.repeats or ""):
        same = first.args == call.args
        lines[0] += ", with the same arguments" if same else f": {words.pairs(first.args)}"
        lines += [f"  {line}" for line in _steps(first, first.at)]
    return lines


def _who_again(retry: CallView) -> list[str]:
    return [words.REPEATED_BY[retry.repeated_by]] if retry.repeated_by else []


def _why_again(first: CallView, retry: CallView) -> str:
    """What the agent had seen of the first attempt when it made another."""
    before = {step.kind: step for step in first.steps if step.at <= retry.at}
    knew = retry.steps[-1].first
    if "reply_dropped" in before:
        return "The reply to the first call was dropped on purpose, so it looked failed."
    if unknown := before.get("unknown"):
        return f"The first call looked failed to the agent. {unknown.reason}".strip()
    if "held" in before and not (knew and knew.delivered_to):
        return "The first call was held, so the agent had no result."
    if first.verdict == "unverified":
        return "The reply to the first call was withheld, so it looked failed."
    if knew and knew.open:
        return "The first call had no reply yet, so the agent may have timed out."
    if knew and not knew.delivered_to:
        return "The reply to the first call never reached the agent, so it looked failed."
    if knew and knew.delivered_to != retry.run:
        return f"The reply to the first call went to another run, {knew.delivered_to}."
    return "Nothing shows that the first call looked failed: it was answered as usual."


def _beliefs(call: CallView, calls: dict[str, CallView]) -> list[str]:
    facts, lines = _facts(call), []
    beliefs = {belief.resource: belief for belief in facts.beliefs}
    for name in map(str, facts.resources):
        if not (belief := beliefs.get(name)):
            lines.append(f"{name}: the agent had not read it in this run")
            continue
        age = words.span((facts.request.began if facts.request else call.at) - belief.read_at)
        source = calls.get(belief.call)
        by = "and then changed by its own write" if source and source.outcome else "in"
        seen = "it did not exist" if belief.watched is None else words.pairs(belief.watched)
        lines.append(f"{name}, read {age} before {by} {belief.call}" + (seen and f": {seen}"))
    return lines


def _changes(call: CallView) -> list[str]:
    facts, lines = _facts(call), []
    beliefs = {belief.resource: belief.watched for belief in facts.beliefs}
    for resource in facts.resources:
        name, now = str(resource), _value(facts, resource.place)
        earlier: dict[str, Any] = {
            "since the agent read it": beliefs.get(name, ABSENT),
            "while the call was held": ABSENT
            if resource.when_held is UNSET
            else resource.when_held,
        }
        for when, then in earlier.items():
            if then is ABSENT or now is ABSENT:
                continue
            if (then is None) != (now is None):
                lines.append(f"{name} was {'made' if then is None else 'deleted'} {when}")
            lines += [
                f"{name}: {field} went from {shown(old)} to {shown(new)} {when}"
                for field, old in (then if then and now is not None else {}).items()
                if (new := dig(now, field)) is not ABSENT and new != old
            ]
    return lines or (["nothing that is watched"] if beliefs and call.verdict != "stale" else [])


def _own_writes(call: CallView, calls: dict[str, CallView]) -> list[str]:
    """For each stale resource: the run's likeliest write that did not name it, and the cure."""
    facts, lines, changed = _facts(call), [], _changes(call)
    read_at = {belief.resource: belief.read_at for belief in facts.beliefs}
    for resource in facts.resources:
        name, (own_api, kind, params) = str(resource), resource.ref
        writes = [
            other
            for other in calls.values()
            if other.outcome == "applied"
            and other.run == call.run
            and read_at.get(name, call.at) < other.at < call.at
            and name not in map(str, _facts(other).resources)
        ]
        if not writes or not any(line.startswith((f"{name}:", f"{name} ")) for line in changed):
            continue
        likely = max(writes, key=lambda it: (any(_argument(it, p) for p in params), it.at))
        arguments = ", ".join(_argument(likely, param) or "ID" for param in params)
        api = "" if likely.api == own_api else f"{own_api}."
        action = likely.action or f"an action for {likely.method} {likely.url}"
        lines += [
            f"{_mention(likely.id, calls, call)} may have changed {name}, and did not name it.",
            f"If so, add this to the `state` of {action}:",
            f"  {kind}: {api}{kind}({arguments})",
        ]
    return lines


def _argument(call: CallView, value: str) -> str | None:
    fields = call.args.items() if isinstance(call.args, dict) else ()
    return next((f"args.{name}" for name, item in fields if str(item) == value), None)


def _value(facts: LoggedFacts, place: list[Any] | None) -> Any:
    if not place:
        return None if place is None else ABSENT
    return dig(facts.states, ".".join(map(str, place)))


def _rules(call: CallView) -> list[str]:
    facts, lines = _facts(call), []
    scope = {name: getattr(facts, name) for name in (*REQUEST_NAMES, "run", "state", "vars")}
    scope["flow"] = next((m.flow for m in facts.machines), {})
    for fired in call.fired:
        if not fired.source:
            continue  # a limit, a workflow or staleness, each of which has its own section
        place = f" ({fired.place})" if fired.place else ""
        lines.append(f"{fired.name}{' (shadow)' * fired.shadow}  {fired.source}{place}")
        if values := _values_named(fired.source, scope):
            lines.append(f"  it saw {words.pairs(values, 80)}")
    if facts.vars and not lines:
        lines.append(f"none spoke; they saw {words.pairs(facts.vars, 80)}")
    return lines


def _values_named(source: str, scope: dict[str, Any]) -> dict[str, Any]:
    values = {}
    for chain in cel_text.chains(cel_text.reads(source, scope)):
        # The longest first. A masked field has nothing below it, so a shorter name may be all.
        names = [".".join(chain[:size]) for size in range(len(chain), 1, -1)]
        if name := next((name for name in names if dig(scope, name) is not ABSENT), None):
            values[name] = dig(scope, name)
    return values


def _limit(entry: LoggedShare) -> str:
    whose = f" for {entry.per}" if entry.per else ""
    used = "" if entry.used is None else f" {number(entry.used)} used before;"
    adds = "what its reply says" if entry.adds is None else number(entry.adds)
    return f"{entry.limit}{whose}:{used} this call adds {adds}"


def _machines(call: CallView) -> list[str]:
    return [
        f"{m.key} was {m.state} in {m.workflow}"
        + (f", after {m.call}" if m.call else "")
        + (f": {words.pairs(m.flow)}" if m.flow else "")
        for m in _facts(call).machines
    ]
