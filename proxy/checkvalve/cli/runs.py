"""runs: list, freeze, resume."""

import time
from typing import Any
from urllib.parse import urlencode

import click

from checkvalve.cli.options import json_option, operator
from checkvalve.cli.output import print_json, say, show_table
from checkvalve.core.errors import UsageError
from checkvalve.core.values import rough_duration
from checkvalve.launch.on_demand import some_server

_EVERYTHING = "*"
_RUN = click.argument("run", required=False)
_ALL = click.option("--all", "everything", is_flag=True, help="Every run, also new ones.")


@click.group()
def runs() -> None:
    """See runs, and stop them."""


@runs.command("list")
@click.option("--limit", default=50, type=click.IntRange(1, 999_999), help="How many. Default: 50.")
@click.option("--search", default="", metavar="TEXT", help="A part of its id, agent or a label.")
@json_option
def list_runs(limit: int, search: str, as_json: bool) -> None:
    """The most recently active runs, and all that are frozen."""
    with some_server() as admin:
        found = admin.get(
            "runs", query="?" + urlencode({"limit": limit, "search": search}, errors="replace")
        )
    if as_json:
        print_json(found)
    elif not found:
        say("No run matches." if search else "No run has made a call.")
    else:
        show_table(
            ("RUN", "AGENT", "LAST CALL", "CALLS", "WRITES", "MODEL", "LABELS", "STATE"),
            map(_row, found),
        )


def _row(run: dict[str, Any]) -> list[Any]:
    last = run["last_at"] and f"{rough_duration(time.time() - run['last_at'])} ago"
    labels = " ".join(f"{name}={value}" for name, value in run["labels"].items())
    freeze = run["frozen"]
    state = f"frozen by {freeze['by']}. {freeze['why']}" if freeze else "active"
    if (own := run["own_freeze"]) and own != freeze:
        state += f" Also frozen itself, by {own['by']}. {own['why']}"
    return [run["id"], run["agent"], last, run["calls"], run["writes"], run["model"], labels, state]


def _switch(verb: str, run: str | None, everything: bool, note: str, **more: bool) -> Any:
    if everything == (run is not None) or run in ("", _EVERYTHING):
        raise UsageError("give a run's id, or --all")
    body = {"by": operator(), "note": note, **more}
    with some_server() as admin:
        return admin.post("runs", run or _EVERYTHING, verb, body=body)


@runs.command()
@_RUN
@_ALL
@click.option("--note", default="", metavar="TEXT", help="Why. The agent is told this.")
@json_option
def freeze(run: str | None, everything: bool, note: str, as_json: bool) -> None:
    """Refuse every further call of a run and its children, on every replica."""
    result = _switch("freeze", run, everything, note)
    if as_json:
        print_json(result)
        return
    if result["known"]:
        say(f"{run or 'Everything'} is frozen. Calls that were already sent go on.")
    else:
        say(
            f"warning: there is no such run: {run} has made no call so far, so nothing was "
            "stopped. A run of that id would start frozen. "
            "`checkvalve runs list --search TEXT` finds an agent's runs.",
            err=True,
        )


@runs.command()
@_RUN
@_ALL
@click.option("--note", default="", metavar="TEXT", help="Why; kept on record.")
@click.option("--children", is_flag=True, help="Also lift the freezes of the runs below it.")
@json_option
def resume(run: str | None, everything: bool, note: str, children: bool, as_json: bool) -> None:
    """Lift a freeze. Runs below it that were frozen one by one stay so."""
    result = _switch("resume", run, everything, note, **({"children": True} if children else {}))
    if as_json:
        print_json(result)
        return
    say(f"Lifted the freeze on {', '.join(result['resumed']) if run else 'everything'}.")
    if still := result["still_frozen"]:
        say(f"Still frozen: {', '.join('everything' if n == _EVERYTHING else n for n in still)}.")


COMMANDS = [runs]
