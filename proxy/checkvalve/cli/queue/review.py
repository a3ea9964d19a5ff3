"""queue review: one item at a time, and one key for each decision."""

import contextlib
import os
import select
import sys
import termios
import tty
from collections import Counter
from collections.abc import Iterator

import click

from checkvalve.admin_client import AdminClient, NoServer
from checkvalve.cli.output import console, say, show, text
from checkvalve.cli.queue.decisions import decide, outcome
from checkvalve.cli.queue.items import Filters, Item, open_items
from checkvalve.cli.queue.views import item_sheet
from checkvalve.core.errors import CheckvalveError

_QUIET = 0.4  # without a key, before the next item: a double or held key must decide nothing
_ALWAYS = {"s": "skip", "r": "refresh", "q": "quit"}
_END_OF_INPUT = (b"", b"\x04")


def review_queue(client: AdminClient, filters: Filters) -> None:
    tally: Counter[str] = Counter()
    passed: set[tuple[str, str, str]] = set()
    with contextlib.suppress(KeyboardInterrupt, EOFError, click.Abort):
        while waiting := [
            item
            for item in open_items(client, filters)
            if item["state"] != "approved" and _as_seen(item) not in passed
        ]:
            with _single_keys():
                item = client.get("queue", waiting[0]["id"])
                _drop_keys(_QUIET if passed else 0)
                console().rule(text(f"{len(waiting)} to review"), align="left", style="dim")
                show(item_sheet(item, with_commands=False))
                choice = _ask(_choices(item))
            if choice == "quit":
                break
            if choice != "refresh" and (done := _carry_out(client, item, choice)):
                tally[done] += 1
                passed.add(_as_seen(item))
            say("")
    counts = ", ".join(f"{count} {done}" for done, count in tally.items())
    left = len(open_items(client, filters))
    say(f"{counts and counts + '. '}{f'{left} still open.' if left else 'Nothing is waiting.'}")


def _as_seen(item: Item) -> tuple[str, str, str]:
    """An item comes up again if it has become another question."""
    return item["id"], item["state"], item.get("revision", "")


def _choices(item: Item) -> dict[str, str]:
    if item["state"] == "unknown":
        return {"y": "it took effect", "n": "it had no effect", **_ALWAYS}
    if item["state"] != "held":
        return _ALWAYS
    return {**({} if item["behind"] else {"a": "approve"}), "d": "deny", **_ALWAYS}


def _carry_out(client: AdminClient, item: Item, choice: str) -> str:
    """What was done, for the tally; empty if the item is to be shown again."""
    call_id = item["id"]
    if choice == "skip":
        return "skipped"
    try:
        if choice == "approve":
            result = decide(client, call_id, "approve", revision=item["revision"])
            say(f"{call_id}: {outcome(result)}")
            return "approved"
        try:
            note = input("Note for the agent: " if choice == "deny" else "How do you know? ")
        except KeyboardInterrupt:
            say("")
            return ""
        if choice == "deny":
            say(f"{call_id}: {outcome(decide(client, call_id, 'deny', note=note))}")
            return "denied"
        found = "applied" if choice == "it took effect" else "failed"
        decide(client, call_id, "resolve", outcome=found, note=note)
        say(f"{call_id}: recorded as {found}.")
        return "resolved"
    except NoServer:
        raise
    except CheckvalveError as error:
        show(text(error, "red"))
        return "not accepted"


@contextlib.contextmanager
def _single_keys() -> Iterator[None]:
    before = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


def _drop_keys(quiet: float) -> None:
    while select.select([sys.stdin], [], [], quiet)[0]:
        if not os.read(sys.stdin.fileno(), 1024):
            raise EOFError


def _ask(choices: dict[str, str]) -> str:
    keys = (f"[{click.style(key, bold=True)}] {name}" for key, name in choices.items())
    click.echo(f"\n{'  '.join(keys)} > ", nl=False)
    # Several bytes at once are a paste or an arrow key, and no decision.
    while (key := os.read(sys.stdin.fileno(), 1024)) not in _END_OF_INPUT:
        if choice := choices.get(key.decode(errors="replace").strip()):
            click.echo(choice)
            return choice
    click.echo("quit")
    return "quit"
