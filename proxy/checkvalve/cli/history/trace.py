"""trace."""

import shutil

import click

from checkvalve.cli.history.selection import redis_option
from checkvalve.cli.options import json_option, namespace_option
from checkvalve.cli.output import print_json
from checkvalve.core.errors import UsageError

_WIDEST = 120


@click.command()
@click.argument("run_or_call", metavar="RUN|ID")
@redis_option
@namespace_option
@json_option
def trace(run_or_call: str, redis: str | None, namespace: str | None, as_json: bool) -> None:
    """Show a run's timeline, or why one call ended as it did."""
    from checkvalve.core.codec import plain
    from checkvalve.history.source import open_log

    if not run_or_call.strip("."):
        raise UsageError("give the id of a run or of a call")
    with open_log(redis, namespace) as log:
        found = log.trace(run_or_call)
    if as_json:
        print_json(plain(found.calls))
    elif found.run:
        from checkvalve.history.trace.timeline import timeline

        click.echo("\n".join(timeline(found)))
    else:
        from checkvalve.history.trace.why import why

        click.echo("\n".join(why(found, min(shutil.get_terminal_size((100, 0)).columns, _WIDEST))))


COMMANDS = [trace]
