"""What the commands that read the log share: options that select events, and a progress bar."""

import contextlib
import sys
import time
from collections.abc import Callable, Generator, Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, TypeVar

import click

from checkvalve.cli.options import namespace_option, together
from checkvalve.core.values import parse_duration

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


selection_options = together(
    click.option("--run", metavar="RUN", help="Only this run and its children."),
    click.option(
        "--since", type=moment, metavar="TIME", help="Only from this time (UTC), or age: 24h."
    ),
    click.option("--until", type=moment, metavar="TIME", help="Only before this time."),
    redis_option,
    namespace_option,
)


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
