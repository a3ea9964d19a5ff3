"""queue review: one item at a time.

A key chooses what to do. Text that was typed for something else holds such keys too, so all but a
denial is confirmed with the end of the item's id, and a stray key drops the rest of its line.
"""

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
from checkvalve.cli.queue import waivers
from checkvalve.cli.queue.decisions import decide, in_short, outcome
from checkvalve.cli.queue.items import Filters, Item, open_page
from checkvalve.cli.queue.views import item_sheet
from checkvalve.core.errors import CheckvalveError, UsageError

_QUIET = 0.4  # without a key, before the next item: a double or held key must decide nothing
_PAUSE = 1.5  # that ends a stream of typing
_PAGE = 50
_ALWAYS = {"s": "skip", "r": "refresh", "q": "quit"}
_END_OF_INPUT = (b"", b"\x04")


def review_queue(client: AdminClient, filters: Filters) -> None:
    tally: Counter[str] = Counter()
    passed: set[tuple[str, str, str]] = set()
    with contextlib.suppress(KeyboardInterrupt, EOFError, click.Abort):
        while True:
            with _single_keys():
                if not (found := _next(client, filters, passed)):
                    break
                item = client.get("queue", found[0])
                console().rule(text(f"{found[1]} to review"), align="left", style="dim")
                show(item_sheet(item, with_commands=False))
                if _has_keys(_QUIET if tally else 0):
                    _drop_typing()
                choice = _ask(_choices(item))
            if choice == "quit":
                break
            if choice != "refresh" and (done := _carry_out(client, item, choice)):
                tally[done] += 1
                passed.add(_as_seen(item))
            say("")
    counts = ", ".join(f"{count} {done}" for done, count in tally.items())
    page = open_page(client, filters, 0, 1)
    left = f"{page['total']} still open." if page["total"] else "Nothing is waiting."
    if page["open"] and not page["total"]:
        left = f"No open item matches; others that wait: {page['open']}."
    say(f"{counts and counts + '. '}{left}")


def _next(
    client: AdminClient, filters: Filters, passed: set[tuple[str, str, str]]
) -> tuple[str, int] | None:
    """The oldest item that is still a question, and how many are left from there on."""
    offset = 0
    while (page := open_page(client, filters, offset, _PAGE))["items"]:
        for item in page["items"]:
            if item["state"] != "approved" and _as_seen(item) not in passed:
                return item["id"], page["total"] - offset
            offset += 1
    return None


def _as_seen(item: Item) -> tuple[str, str, str]:
    """An item comes up again if it has become another question."""
    return item["id"], item["state"], item.get("revision", "")


def _choices(item: Item) -> dict[str, str]:
    if item["state"] == "unknown":
        return {"y": "it took effect", "n": "it had no effect", **_ALWAYS}
    if item["state"] != "held":
        return _ALWAYS
    approve = {} if item.get("cannot_approve") else {"a": "approve"}
    waive = {"w": "waive the next ones"} if item["action"] and not item["behind"] else {}
    return {**approve, "d": "deny", **waive, **_ALWAYS}


def _carry_out(client: AdminClient, item: Item, choice: str) -> str:
    """What was done, for the tally; empty if the item is to be shown again."""
    if choice == "skip":
        return "skipped"
    try:
        if choice == "waive the next ones":
            _waive(client, item)
            return ""
        return _decide(client, item, choice)
    except _WentBack:
        say("Nothing was done.")
        return ""
    except NoServer:
        raise
    except CheckvalveError as error:
        show(text(error, "red"))
        return "" if isinstance(error, UsageError) else "not accepted"


def _decide(client: AdminClient, item: Item, choice: str) -> str:
    call_id = item["id"]
    if choice == "deny":
        say(f"Deny {in_short(item)}? Ctrl-C goes back.")
        note = _line("Note for the agent: ")
        say(f"{call_id}: {outcome(decide(client, call_id, 'deny', note=note))}")
        return "denied"
    if choice == "approve":
        _confirm(item, f"Approve {in_short(item)}?")
        say(f"{call_id}: {outcome(decide(client, call_id, 'approve', revision=item['revision']))}")
        return "approved"
    _confirm(item, f"Record for {in_short(item)} that {choice}?")
    found = "applied" if choice == "it took effect" else "failed"
    decide(client, call_id, "resolve", outcome=found, note=_line("How do you know? "))
    say(f"{call_id}: recorded as {found}.")
    return "resolved"


def _waive(client: AdminClient, item: Item) -> None:
    order = waivers.scope_of(item)
    _confirm(item, f"Make a waiver for {order['action']} by {order['agent']}?")
    order["when"] = _line("Only when (such as args.amount < 500; empty for always): ") or None
    order["for"] = _line("For how long (such as 2h): ")
    if (uses := _line("For how many calls (empty for any number): ")) and not uses.isdecimal():
        raise UsageError("the number of calls must be a whole number")
    order |= {"uses": int(uses) if uses else None, "note": _line("Why: ")}
    for line in waivers.in_words(waivers.make(client, order)):
        say(line)


class _WentBack(Exception):
    pass


def _line(prompt: str) -> str:
    try:
        return input(prompt).strip()
    except KeyboardInterrupt:
        say("")
        raise _WentBack from None


def _confirm(item: Item, question: str) -> None:
    say(question)
    if _line(f"Type {item['id'][-4:]} to confirm: ") != item["id"][-4:]:
        raise _WentBack


@contextlib.contextmanager
def _single_keys() -> Iterator[None]:
    before = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


def _has_keys(within: float) -> bool:
    return bool(select.select([sys.stdin], [], [], within)[0])


def _drop_typing() -> None:
    """Up to the end of the line, or a pause."""
    while _has_keys(_PAUSE):
        if not (keys := os.read(sys.stdin.fileno(), 1024)):
            raise EOFError
        if keys.endswith(b"\n") and not _has_keys(_QUIET):
            return


def _ask(choices: dict[str, str]) -> str:
    keys = (f"[{click.style(key, bold=True)}] {name}" for key, name in choices.items())
    click.echo(prompt := f"\n{'  '.join(keys)} > ", nl=False)
    # Several bytes at once are a paste or an arrow key, and no decision.
    while (key := os.read(sys.stdin.fileno(), 1024)) not in _END_OF_INPUT:
        if choice := choices.get(key.decode(errors="replace").strip()):
            click.echo(choice)
            return choice
        if key.strip():
            click.echo("that is no choice, so keys do nothing until Enter or a pause", nl=False)
            _drop_typing()
            click.echo(prompt, nl=False)
    click.echo("quit")
    return "quit"
