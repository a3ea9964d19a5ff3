"""queue history."""

import time
from typing import Any

import click

from checkvalve.admin_client import AdminClient
from checkvalve.cli.history.selection import moment
from checkvalve.cli.options import json_option
from checkvalve.cli.output import print_json, say, show_table
from checkvalve.cli.queue.decisions import asked_for, decision_lines
from checkvalve.cli.queue.items import Item, filter_options, is_filtered, query_of

_KINDS = ["approved", "denied", "expired", "resolved", "waived"]


@click.command()
@filter_options
@click.option("--reviewer", metavar="NAME", help="Only what this person decided.")
@click.option("--decision", type=click.Choice(_KINDS))
@click.option("--since", type=moment, metavar="TIME", help="From this time (UTC), or age: 7d.")
@click.option(
    "--limit", default=100, type=click.IntRange(1, 999_999), metavar="N", help="Default: 100."
)
@json_option
def history(limit: int, as_json: bool, **filters: Any) -> None:
    """What was decided, by whom and why, and what came of it. The latest first."""
    client, found = AdminClient.find(), list[Item]()
    after: str | None = ""
    while after is not None and len(found) < limit:
        query = query_of(filters, after=after, limit=min(limit - len(found), 1000))
        page = client.get("queue", "history", query=query)
        found, after = found + page["items"], page["next"]
    if as_json:
        print_json(found)
    elif found:
        show_table(("WHEN (UTC)", "ID", "AGENT", "CALL", "DECIDED", "CAME OF IT"), map(_row, found))
    else:
        say("No decision matches." if is_filtered(filters) else "Nothing has been decided.")
    if after is not None:
        say(f"These are the latest {limit}; raise --limit for earlier ones.", err=True)


def _row(item: Item) -> list[str]:
    ending = (
        item["verdict"] or item["state"],
        item["status"],
        item["reason"],
        item["upstream_error"],
    )
    return [
        time.strftime("%Y-%m-%d %H:%M", time.gmtime(item["decisions"][-1]["at"])),
        item["id"],
        item["agent"],
        asked_for(item),
        "; ".join(decision_lines(item)),
        " ".join(map(str, filter(None, ending))),
    ]
