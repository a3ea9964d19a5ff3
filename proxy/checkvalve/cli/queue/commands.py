"""queue: list, show, approve, deny, resolve, review, history."""

import sys
from collections.abc import Callable
from typing import Any

import click

from checkvalve.admin_client import AdminClient
from checkvalve.cli.options import json_option, operator
from checkvalve.cli.output import print_json, say, show
from checkvalve.cli.queue.decisions import awaits_others, awaits_retry, decide, outcome
from checkvalve.cli.queue.history import history
from checkvalve.cli.queue.items import (
    Filters,
    Item,
    completer,
    filter_options,
    is_filtered,
    open_items,
    open_page,
    whole_id,
)
from checkvalve.core.errors import CheckvalveError, UsageError

# With fewer, the start of an id that has just left the queue could well be another's.
_DIGITS_TO_DECIDE = 4
_PAGE = 50
_DENIED_AT_ONCE = 200
_NOTE = click.option(
    "--note", default="", metavar="TEXT", help="Kept on record with your decision."
)


def _id_argument(*states: str) -> Callable[[Any], Any]:
    return click.argument("call_id", metavar="ID", shell_complete=completer(*states))


@click.group()
def queue() -> None:
    """Review the calls that wait for a person.

    The start of an ID will do, if only one open item has it.
    """


@queue.command("list")
@filter_options
@click.option("--watch", is_flag=True, help="Keep the list up to date, until Ctrl-C.")
@click.option("--limit", type=click.IntRange(1, 999_999), metavar="N", help="Only one page of N.")
@click.option("--offset", type=click.IntRange(0, 999_999), metavar="N", help="Skip the first N.")
@json_option
def list_items(
    watch: bool, limit: int | None, offset: int | None, as_json: bool, **filters: Any
) -> None:
    """The open items, oldest first."""
    is_paged = limit is not None or offset is not None
    if watch:
        if is_paged:
            raise UsageError(
                "--watch shows every item that matches; leave out --limit and --offset"
            )
        from checkvalve.cli.queue.watch import watch_queue

        watch_queue(filters, as_json)
        return
    client = AdminClient.find()
    page = open_page(client, filters, offset or 0, limit or _PAGE) if is_paged else None
    items = page["items"] if page else open_items(client, filters)
    if as_json:
        print_json(items)
        return
    from checkvalve.cli.queue.views import item_list

    if page and page["total"] and not items:
        say(f"There are only {page['total']}.")
        return
    show(item_list(items, filters))
    if page and items:
        say(f"{page['offset'] + 1} to {page['offset'] + len(items)} of {page['total']}.")
    elif items and is_filtered(filters):
        say(f"Matching: {len(items)}.")


@queue.command("show")
@_id_argument()
@json_option
def show_item(call_id: str, as_json: bool) -> None:
    """The exact call, why it waits, what it would change, and what its run did before."""
    client = AdminClient.find()
    item = client.get("queue", whole_id(client, call_id))
    if as_json:
        print_json(item)
    else:
        from checkvalve.cli.queue.views import item_sheet

        show(item_sheet(item))


@queue.command()
@_id_argument("held")
@_NOTE
@click.option(
    "--revision", default="", metavar="TEXT", help="Only if it is still as `show` gave it."
)
@json_option
def approve(call_id: str, note: str, revision: str, as_json: bool) -> None:
    """Check a held call again and send it, once. Waits for the outcome."""
    client = AdminClient.find()
    call_id = whole_id(client, call_id, least=_DIGITS_TO_DECIDE)
    item = decide(client, call_id, "approve", note=note, revision=revision)
    if as_json:
        print_json(item)
    else:
        say(f"{item['id']}: {outcome(item)}")
    succeeded = item["state"] == "applied" and not item["verdict"]
    sys.exit(0 if succeeded or awaits_retry(item) or awaits_others(item) else 1)


@queue.command()
@click.argument("call_ids", metavar="[ID]...", nargs=-1, shell_complete=completer("held"))
@click.option("--all", "everything", is_flag=True, help="Every held call.")
@filter_options
@click.option("--note", default="", metavar="TEXT", help="The agent is told this.")
@click.option("--yes", "-y", is_flag=True, help="With --all or a filter, do not ask first.")
@json_option
def deny(
    call_ids: tuple[str, ...],
    everything: bool,
    note: str,
    yes: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    """Refuse held calls, and equal ones until each hold would have expired."""
    if bool(call_ids) == (everything or is_filtered(filters)):
        raise UsageError("give either ids, or --all or filters such as --run RUN")
    client = AdminClient.find()
    ids = [whole_id(client, given, least=_DIGITS_TO_DECIDE) for given in call_ids]
    denied: list[Item] = []
    missed = False
    ids = list(dict.fromkeys(ids or _confirmed(client, filters, yes)))
    for start in range(0, len(ids), _DENIED_AT_ONCE):
        body = {"ids": ids[start : start + _DENIED_AT_ONCE], "note": note, "reviewer": operator()}
        result = client.post("queue", "deny", body=body, timeout=None)
        denied += result["denied"]
        for refused in result["refused"]:
            if len(call_ids) == 1:
                raise CheckvalveError(refused["error"])
            missed = True
            say(f"checkvalve: {refused['error']}", err=True)
        for item in () if as_json else result["denied"]:
            say(f"{item['id']}: {outcome(item)}")
    if as_json:
        print_json(denied[0] if len(call_ids) == 1 else denied)
    sys.exit(1 if missed else 0)


def _confirmed(client: AdminClient, filters: Filters, yes: bool) -> list[str]:
    """Those that are held now: one that comes while the question is open is not among them."""
    held = [item for item in open_items(client, filters) if item["state"] == "held"]
    if not held:
        say("No held call matches.", err=True)
    elif not yes:
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            raise UsageError(f"that would deny {len(held)} of the held calls; add --yes")
        from checkvalve.cli.queue.views import item_list

        show(item_list(held, filters))
        click.confirm(f"Deny these {len(held)}?", abort=True)
    return [item["id"] for item in held]


@queue.command()
@_id_argument("unknown")
@click.option("--applied", is_flag=True, help="It took effect: a retry is told so, and not sent.")
@click.option("--failed", is_flag=True, help="It had no effect: a retry is sent.")
@_NOTE
@json_option
def resolve(call_id: str, applied: bool, failed: bool, note: str, as_json: bool) -> None:
    """Settle a call whose outcome is unknown, after you have looked at the upstream."""
    if applied == failed:
        raise UsageError("give one of --applied and --failed")
    client = AdminClient.find()
    call_id = whole_id(client, call_id, least=_DIGITS_TO_DECIDE)
    item = decide(client, call_id, "resolve", note=note, outcome="applied" if applied else "failed")
    if as_json:
        print_json(item)
    else:
        say(f"{item['id']}: recorded as {item['state']}.")


@queue.command()
@filter_options
def review(**filters: Any) -> None:
    """Go through the open items one at a time, and decide each with a key."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError("review needs a terminal; in a script, use `queue approve` and `deny`")
    from checkvalve.cli.queue.review import review_queue

    review_queue(AdminClient.find(), filters)


queue.add_command(history)
COMMANDS = [queue]
