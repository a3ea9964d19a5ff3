"""drift."""

import dataclasses
from typing import TYPE_CHECKING, Any

import click

from checkvalve.cli.history.selection import moment, selected_events, selection_options
from checkvalve.cli.options import json_option
from checkvalve.cli.output import print_json, say, show_table
from checkvalve.core.errors import UsageError

if TYPE_CHECKING:
    from checkvalve.history.drift.compare import Measure, Side
    from checkvalve.history.drift.sets import Sets

_MOST_ROWS = 10  # of one kind, beside those that have changed


@click.command()
@click.argument("names", nargs=-1, metavar="[OLD NEW]")
@click.option(
    "--by",
    type=click.Choice(["model", "agent", "period"]),
    help="Default: model if the log has two, or else period.",
)
@click.option("--split", type=moment, metavar="TIME", help="Compare the runs before and after it.")
@click.option("--agent", metavar="NAME", help="Look at this agent's calls alone.")
@selection_options
@json_option
def drift(
    names: tuple[str, ...],
    by: str | None,
    split: float | None,
    agent: str | None,
    redis: str | None,
    namespace: str | None,
    as_json: bool,
    **selection: Any,
) -> None:
    """Compare two sets of runs: their steps, retries, refusals and amounts.

    OLD and NEW name two models, or two agents. Default: the newest, and the one before it.
    """
    from checkvalve.history.drift.compare import compare
    from checkvalve.history.drift.conduct import Reader
    from checkvalve.history.drift.sets import choose
    from checkvalve.history.source import open_log

    if names and (len(names) != 2 or names[0] == names[1]):
        raise UsageError("name two different models or agents, or none")
    if names and (by == "period" or split is not None):
        raise UsageError("periods have no names; give --split TIME alone")
    if split is not None and by not in (None, "period"):
        raise UsageError("--split is for --by period")
    with open_log(redis, namespace) as log:
        events = selected_events(log, log.calls, "Reading", selection)
        runs = Reader(by_agent=by == "agent", agent=agent).read(events)
    sets = choose(runs, by, names, split)
    measures = compare(sets)
    left_out = len(runs) - len(sets.old) - len(sets.new)
    if not as_json:
        _show(sets, measures, left_out)
        return
    old, new = (
        {"name": name, "runs": len(part), "calls": sum(run.calls for run in part)}
        for name, part in zip(sets.names, (sets.old, sets.new), strict=True)
    )
    print_json(
        {
            "by": sets.by,
            "old": old,
            "new": new,
            "runs_left_out": left_out,
            "new_steps": [m.name for m in measures if m.is_new],
            "measures": list(map(dataclasses.asdict, measures)),
        }
    )


def _figure(side: "Side") -> str:
    if side.count is not None:
        return f"{side.value:.1%} ({side.count} of {side.of})"
    return f"median {side.value:.12g}, most {side.most:.12g} ({_runs(side.runs)})"


def _runs(count: int) -> str:
    return f"{count} run{'' if count == 1 else 's'}"


def _worth_a_row(measures: list["Measure"]) -> list["Measure"]:
    from checkvalve.history.drift.compare import CHANGED, MAYBE

    rows = []
    for kind in dict.fromkeys(m.kind for m in measures):
        own = [m for m in measures if m.kind == kind]
        rest = [
            m
            for m in own
            if m.finding not in (CHANGED, MAYBE)
            and (kind in ("rate", "amount") or m.is_new or abs(m.old.value - m.new.value) >= 0.5)
        ]
        rows += [m for m in own if m.finding in (CHANGED, MAYBE)] + rest[:_MOST_ROWS]
    return rows


def _show(sets: "Sets", measures: list["Measure"], left_out: int) -> None:
    from checkvalve.history.drift.compare import CHANGED, FEWEST_RUNS, MAYBE

    say(f"By {sets.by}:")
    for label, name, part in zip(("OLD", "NEW"), sets.names, (sets.old, sets.new), strict=True):
        say(f"  {label}  {name}: {_runs(len(part))}, {sum(run.calls for run in part)} tool calls")
    if left_out:
        say(f"  Left out: {_runs(left_out)} of another {sets.by}, or of none.")
    say("")
    rows = _worth_a_row(measures)
    labels = {m: f"runs with {m.name}" if m.kind in ("step", "order") else m.name for m in rows}
    show_table(
        ("", "OLD", "NEW", "FINDING"),
        [
            (labels[m], _figure(m.old), _figure(m.new), "new step" if m.is_new else m.finding)
            for m in rows
        ],
    )
    if hidden := len(measures) - len(rows):
        say(f"{hidden} more with no clear change; --json has them.")
    say("")
    if new := [m.name for m in measures if m.is_new]:
        more = f", and {len(new) - _MOST_ROWS} more" if len(new) > _MOST_ROWS else ""
        say(f"New steps: {', '.join(new[:_MOST_ROWS])}{more}.")
    changes = [
        f"{labels[m]} {'up' if m.new.value > m.old.value else 'down'}"
        for m in rows
        if m.finding == CHANGED
    ]
    if changes:
        say(f"Changed by more than chance explains: {'; '.join(changes)}.")
    elif hints := [labels[m] for m in rows if m.finding == MAYBE]:
        say(f"More runs would tell whether these have changed: {'; '.join(hints)}.")
    elif min(len(sets.old), len(sets.new)) < FEWEST_RUNS:
        say(f"Too few runs to tell a change from chance; each set needs {FEWEST_RUNS}.")
    else:
        say("No difference is larger than chance explains, at these sample sizes.")


COMMANDS = [drift]
