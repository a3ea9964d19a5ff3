"""log: export, verify. Also the options and the progress bar of commands that read the log."""

import contextlib
import sys
import time
from collections.abc import Callable, Generator, Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, TypeVar

import click

from checkvalve.cli.options import F, json_option, namespace_option
from checkvalve.cli.output import print_json, say
from checkvalve.core.values import compact, parse_duration

if TYPE_CHECKING:
    from checkvalve.history.source import Log

T = TypeVar("T")

_SHOW_EVERY = 500  # events
_END_OF_TIME = datetime(9999, 12, 31, tzinfo=UTC).timestamp()

redis_option = click.option(
    "--redis", metavar="URL", help="Read the log from this Redis, with no server."
)


def moment(text: str) -> float:
    """Between 1970 and the last year that a date can have."""
    return min(max(0.0, _parse_moment(text)), _END_OF_TIME)


def _parse_moment(text: str) -> float:
    with contextlib.suppress(ValueError):
        return time.time() - parse_duration(text)
    try:
        given = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(
            f"{text!r} is no time; write 24h, 2030-01-31 or 2030-01-31T09:00"
        ) from None
    return given.replace(tzinfo=given.tzinfo or UTC).timestamp()


def selection_options(command: F) -> F:
    for add in (
        namespace_option,
        redis_option,
        click.option("--until", type=moment, metavar="TIME", help="Only before this time."),
        click.option(
            "--since", type=moment, metavar="TIME", help="Only from this time (UTC), or age: 24h."
        ),
        click.option("--run", metavar="RUN", help="Only this run and its children."),
    ):
        command = add(command)
    return command


@contextlib.contextmanager
def progress(
    label: str, total: Callable[[], int | None], wanted: bool = True
) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number of events so far. Shows only on a terminal."""
    if not (wanted and sys.stderr.isatty()):
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # lines go above the bar, and never out of a file
    ) as bar:
        task = bar.add_task(label, total=total())
        yield lambda done: bar.update(task, completed=done)


def selected_events(
    log: "Log",
    read: Callable[..., Iterator[T]],
    label: str,
    selection: dict[str, Any],
    *,
    bar: bool = True,
) -> Generator[T, None, None]:
    is_all = all(value is None for value in selection.values())
    with progress(label, log.size if is_all else lambda: None, bar) as show:
        for done, event in enumerate(read(**selection), 1):
            yield event
            if not done % _SHOW_EVERY:
                show(done)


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
                sys.stdout.write(compact(event).replace("\x7f", "\\u007f") + "\n")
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
