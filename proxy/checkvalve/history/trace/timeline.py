"""A run's trace as lines of plain text."""

from collections import Counter
from collections.abc import Iterator

from checkvalve.core.values import printable
from checkvalve.history import words
from checkvalve.history.calls import CallView, Traced

_INDENT = " " * 10
_LONGEST_REASON = 300


def timeline(trace: Traced) -> list[str]:
    """For what `Log.trace` gives for a run. No line holds a control character."""
    calls = trace.calls
    of_calls = [event for event in trace.events if event.kind == "workflow"]
    moves: dict[str | None, list[str]] = {}
    for event in of_calls:
        moves.setdefault(event.call or event.undoes, []).append(words.event_line(event))
    has_many = len({(call.run, call.agent) for call in calls}) > 1
    entries = [*_said(calls, has_many)]
    entries += [(call.at, _call_lines(call, moves.get(call.id, []), has_many)) for call in calls]
    entries += [
        (event.at, [f"** {words.event_line(event)}"])
        for event in trace.events
        if event.kind != "workflow"
    ]
    lines, today = [_heading(trace.run or "", calls)], ""
    for at, (first, *rest) in sorted(entries, key=lambda entry: entry[0]):
        if words.day(at) != today:
            today = words.day(at)
            lines += ["", f"{today}, UTC"]
        lines += [f"{words.clock(at)}  {first}", *(_INDENT + line for line in rest)]
    return list(map(printable, lines))


def _said(calls: list[CallView], has_many: bool) -> Iterator[tuple[float, list[str]]]:
    """Before the first call of each proposal: what is new of the agent's words."""
    before: dict[str, list[str]] = {}
    for call in (call for call in calls if call.cause):
        lines = words.cause_lines(call.link or None, call.cause or None, _LONGEST_REASON)[:-1]
        if new := [line for line in lines if line not in before.get(call.run, ())]:
            where = f" in {call.run}" if has_many else ""
            yield call.at, [f"> In the agent's words{where}:", *(f"> {line}" for line in new)]
        before[call.run] = lines


def _heading(run: str, calls: list[CallView]) -> str:
    own = [call for call in calls if not call.undoes]
    ends = Counter(
        call.outcome or ("read" if call.verdict == "allowed" else call.verdict) for call in own
    )
    tally = ", ".join(f"{count:,} {end}" for end, count in ends.items() if end)
    agents = ", ".join(dict.fromkeys(call.agent for call in calls))
    return f"Run {run} by {agents}: {words.counted(len(own), 'call')} ({tally})"


def _call_lines(call: CallView, moves: list[str], has_many: bool) -> list[str]:
    who = f"[{call.agent} in {call.run}] " if has_many else ""
    notes = [step.reason for step in call.steps if step.reason]
    notes += [f"Note: {s.note}" for s in call.steps if s.note and not s.reason]
    if call.verdict == "replayed":
        notes.append(f"Not sent: it repeats {call.repeats}, and got that call's reply.")
    elif call.repeats and not any(call.repeats in note for note in notes):
        notes.append(f"It repeats {call.repeats}.")
    notes += [words.REPEATED_BY[call.repeated_by]] if call.repeated_by else []
    notes = list(dict.fromkeys([*notes, *words.shadow_lines(call), *moves]))
    return [
        f"{call.id}  {who}{words.what(call, call.args, call.undoes)}  => {words.course(call)}",
        *(words.clipped(note, _LONGEST_REASON) for note in notes),
    ]
