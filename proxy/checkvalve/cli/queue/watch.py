"""queue list --watch."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator

import click

from checkvalve.admin_client import AdminClient
from checkvalve.cli.output import console, say, show, text
from checkvalve.cli.queue.items import Filters, Item, open_items
from checkvalve.core.errors import CheckvalveError

_EVERY = 1.0
_PATIENCE = 10.0  # a server that hangs must not look like a quiet queue


def watch_queue(filters: Filters, as_json: bool) -> None:
    with contextlib.suppress(KeyboardInterrupt):
        if sys.stdout.isatty() and not as_json:
            _redraw(filters)
        else:
            _print_changes(filters, as_json)


def _looks(filters: Filters) -> Iterator[list[Item] | str]:
    """The items, or why there is no answer. Only the first look must succeed: servers restart."""
    yield open_items(AdminClient.find(), filters)
    while True:
        time.sleep(_EVERY)
        try:
            yield open_items(AdminClient.find(), filters, _PATIENCE)
        except CheckvalveError as error:
            yield f"{error}; trying again"


def _redraw(filters: Filters) -> None:
    from rich.console import Group
    from rich.live import Live

    from checkvalve.cli.queue.views import item_list

    with Live(console=console(), auto_refresh=False) as live:
        for look in _looks(filters):
            if isinstance(look, str):
                live.update(text(look, "red"), refresh=True)
            else:
                heading = text(f"{len(look)} open at {time.strftime('%X')}. Ctrl-C ends.", "dim")
                live.update(Group(heading, item_list(look, filters)), refresh=True)


def _print_changes(filters: Filters, as_json: bool) -> None:
    from checkvalve.cli.queue.views import item_list

    last = None
    for look in _looks(filters):
        if look == last:
            continue
        last = look
        if isinstance(look, str):
            say(f"checkvalve: {look}", err=True)
        elif as_json:
            click.echo(json.dumps(look))
        else:
            show(item_list(look, filters))
            say("")
