"""Which items a queue command means: by id or a prefix of one, or by filters."""

import contextlib
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import urlencode

import click
from click.shell_completion import CompletionItem

from checkvalve.admin_client import AdminClient
from checkvalve.cli.options import together
from checkvalve.core.errors import CheckvalveError, UsageError
from checkvalve.core.values import printable

Item = dict[str, Any]
Filters = dict[str, Any]  # by option: None, text, or a tuple of texts

_WHOLE_ID = re.compile(r"[a-z]_[0-9a-f]{16}")
_LISTED = 5


filter_options = together(
    click.option("--kind", type=click.Choice(["hold", "unknown", "deadline"])),
    click.option("--agent", metavar="NAME", help="Only this agent's."),
    click.option("--run", metavar="RUN", help="Only this run's, and its children's."),
    click.option("--api", metavar="NAME", help="Only calls to this API."),
    click.option("--action", metavar="NAME", help="Only this action."),
    click.option("--label", multiple=True, metavar="K=V", help="Only runs with this label."),
    click.option("--arg", multiple=True, metavar="K=V", help="Only calls with this argument."),
    click.option("--search", metavar="TEXT", help="Only items with all of these whole words."),
)


def is_filtered(filters: Filters) -> bool:
    return any(value not in (None, ()) for value in filters.values())


def query_of(filters: Filters, **more: object) -> str:
    """The server does the filtering, so it is the same as in the console."""
    given = {name: value for name, value in {**filters, **more}.items() if value is not None}
    return "?" + urlencode(given, doseq=True, errors="replace")


def open_items(client: AdminClient, filters: Filters, timeout: float = 60) -> list[Item]:
    items: list[Item] = client.get("queue", query=query_of(filters), timeout=timeout)
    return items


def open_page(client: AdminClient, filters: Filters, offset: int, limit: int) -> Item:
    page: Item = client.get("queue", "page", query=query_of(filters, offset=offset, limit=limit))
    return page


def whole_id(client: AdminClient, given: str, *, least: int = 1) -> str:
    """The one open item whose id starts so, with or without its `c_`, by `least` digits."""
    if _WHOLE_ID.fullmatch(given):
        return given
    ids = [item["id"] for item in client.get("queue")]
    found = [name for name in ids if name.startswith(given) or name[2:].startswith(given)]
    if len(found) > 1:
        listed = ", ".join(found[:_LISTED]) + (", …" if len(found) > _LISTED else "")
        raise UsageError(f"{given!r} is ambiguous: it starts {len(found)} ids ({listed})")
    if not given or (found and len(re.sub(r"^[a-z]_", "", given)) < least):
        raise UsageError(f"{given!r} is too short; give at least {least} of the id's digits")
    return found[0] if found else given


def completer(
    *states: str,
) -> Callable[[click.Context, click.Parameter, str], list[CompletionItem]]:
    """Offers the ids of the items in these states, or in any."""

    def complete(_: click.Context, __: click.Parameter, typed: str) -> list[CompletionItem]:
        with contextlib.suppress(CheckvalveError):
            return [
                CompletionItem(item["id"], help=printable(item["reason"][:80]))
                for item in AdminClient.find().get("queue")
                if item["id"].startswith(typed) and (not states or item["state"] in states)
            ]
        return []

    return complete
