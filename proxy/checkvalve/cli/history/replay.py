"""replay."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from checkvalve.cli.history.selection import selected_events, selection_options
from checkvalve.cli.options import json_option, policy_options
from checkvalve.cli.output import say, show_table
from checkvalve.core.errors import UsageError
from checkvalve.core.values import printable
from checkvalve.policy.sources import read_sources

if TYPE_CHECKING:
    from checkvalve.eventlog.events import CallEvent
    from checkvalve.history.replay import Change, Replay, Summary


class _AnyVariable(dict[str, str]):
    """Nothing is sent, so an upstream or a key that is not set here does not matter."""

    def get(self, name: str, default: Any = None) -> str:
        return os.environ.get(name) or f"https://{name.lower().replace('_', '-')}.invalid"


@click.command()
@policy_options
@selection_options
@json_option
def replay(
    policies: tuple[str, ...],
    packs: tuple[str, ...],
    redis: str | None,
    namespace: str | None,
    as_json: bool,
    **selection: Any,
) -> None:
    """Decide recorded calls again under other policies, and list those that would change."""
    if not policies and not packs:
        raise UsageError("give --policies PATH or --pack NAME")
    from checkvalve.history.replay import Replay
    from checkvalve.history.source import open_log
    from checkvalve.policy.loader import load

    again = Replay(load(read_sources(policies, packs), environ=_AnyVariable()))
    with (
        open_log(redis, namespace) as log,
        contextlib.closing(selected_events(log, log.calls, "Replaying", selection)) as events,
    ):
        if as_json:
            _write_json(again, events)
            return
        _write_lines(again.changes(events))
    _tell(again.summary())


def _json(data: object) -> str:
    from checkvalve.core.codec import plain

    return json.dumps(plain(data))


def _write_json(again: "Replay", events: Iterator["CallEvent"]) -> None:
    """One object: the changes as they come, and then the summary's fields."""
    start, has_begun = '{"changes": [', False  # an error before the first change prints no JSON
    for change in again.changes(events):
        sys.stdout.write(f"{',' if has_begun else start}\n{_json(change)}")
        has_begun = True
    fields = _json(again.summary()).removeprefix("{")
    click.echo(f"\n], {fields}" if has_begun else f"{start}], {fields}")


def _write_lines(changes: Iterator["Change"]) -> None:
    from checkvalve.history.words import clipped, clock, day, what

    for change in changes:
        when = f"{day(change.at)} {clock(change.at)}"
        cause = f"{', '.join(change.rules)}: {change.reason or 'it no longer applies.'}"
        for line in (
            f"{change.id}  {when}  {what(change, change.args)}",
            f"    {change.was} -> {change.now}  {clipped(cause, 300)}",
        ):
            sys.stdout.write(printable(line) + "\n")


def _tell(summary: "Summary") -> None:
    from checkvalve.history.words import counted

    if summary.changed:
        say("")
        columns = ("rule", "was", "now", "calls")
        show_table(
            map(str.upper, columns), ([getattr(r, c) for c in columns] for r in summary.rules)
        )
        say("")
    unsure = sum(gap.calls for gap in summary.not_recorded)
    decided = counted(summary.calls - unsure, "call")
    say(f"{summary.changed:,} of {decided} would change under policy {summary.policy}.")
    if unsure:
        say(f"Not decided, as a fact was not recorded: {counted(unsure, 'call')}.")
    for gap in summary.not_recorded:
        line = f"{gap.problem}" + (f", and {gap.rule} reads it" if gap.rule else "")
        if gap.otherwise_changed:
            line += f"; leaving that aside, {gap.otherwise_changed:,} would change"
        say(f"  {gap.action}: {line} ({counted(gap.calls, 'call')}, such as {gap.example})")
    for api, calls in summary.no_policy.items():
        say(f"Left out: {counted(calls, 'call')} to {api}, which these policies do not cover.")
    if early := summary.stopped_early:
        tally = ", ".join(f"{calls:,} {verdict}" for verdict, calls in early.items())
        say(f"Left out, as they were stopped before any rule ran: {tally}.")
    say("Changes to dedupe, loops and checks of replies are not replayed.")


COMMANDS = [replay]
