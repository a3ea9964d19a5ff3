"""log: export, verify."""

import contextlib
import sys
from typing import Any

import click

from checkvalve.cli.history.selection import (
    progress,
    redis_option,
    selected_events,
    selection_options,
)
from checkvalve.cli.options import json_option, namespace_option
from checkvalve.cli.output import print_json, say
from checkvalve.core.values import compact


@click.group("log")
def log_group() -> None:
    """Export the event log, and check that nobody has changed it."""


@log_group.command()
@selection_options
@click.option("--json", is_flag=True, expose_value=False, help="Changes nothing: it is JSON.")
def export(redis: str | None, namespace: str | None, **selection: Any) -> None:
    """Print events as JSON Lines, the oldest first."""
    from checkvalve.history.source import open_log

    with open_log(redis, namespace) as log:
        # Lines that run down the screen show their own progress.
        events = selected_events(
            log, log.export, "Exporting", selection, bar=not sys.stdout.isatty()
        )
        with contextlib.closing(events):
            for event in events:
                sys.stdout.write(compact(event) + "\n")
        sys.stdout.flush()


@log_group.command()
@click.option("--head", default="", help="An earlier check's head, which the chain must have.")
@redis_option
@namespace_option
@json_option
def verify(head: str, redis: str | None, namespace: str | None, as_json: bool) -> None:
    """Find events that were edited, removed, reordered or added. Exits 1 if there are any."""
    from checkvalve.history.source import open_log

    with open_log(redis, namespace) as log, progress("Verifying", log.size) as show:
        for result in log.verify(head):
            show(result["events"])
    if as_json:
        print_json(result)
    else:
        _tell(result)
    sys.exit(0 if result["ok"] else 1)


def _tell(result: dict[str, Any]) -> None:
    from checkvalve.history.words import clock, counted, day

    events, oldest = counted(result["events"], "event"), result["oldest_at"]
    if not result["ok"]:
        say(f"The log has been changed. Among its {events}:")
        for problem in result["problems"]:
            say(f"  {problem}")
        if result["more_problems"]:
            say(f"  and {counted(result['more_problems'], 'more problem')}")
        return
    say(
        f"The log is intact: {events}"
        + (f" since {day(oldest)} {clock(oldest)} UTC." if oldest else ".")
    )
    if result["unsealed"]:
        say(f"Signed, and not sealed yet: the last {counted(result['unsealed'], 'event')}.")
    if result["head"]:
        say(f"Head: {result['head']}")


COMMANDS = [log_group]
