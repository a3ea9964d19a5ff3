"""rollback."""

import sys
from typing import Any
from urllib.parse import quote, urlsplit

import click

from checkvalve.cli.options import json_option, operator
from checkvalve.cli.output import print_json, say
from checkvalve.core.errors import UsageError
from checkvalve.core.values import shown
from checkvalve.launch.on_demand import some_server

Report = dict[str, Any]


@click.command()
@click.argument("run")
@click.option("--to", default="", metavar="ID", help="Keep this call, and all before it.")
@click.option("--dry-run", is_flag=True, help="Show the plan, and change nothing.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--note", default="", metavar="TEXT", help="Why; kept on record.")
@json_option
def rollback(run: str, to: str, dry_run: bool, yes: bool, note: str, as_json: bool) -> None:
    """Freeze RUN and its children, cancel their holds, and undo their writes, newest first.

    Exits 1 if a write is left that was not undone.
    """
    if not run.strip("."):
        raise UsageError("give the id of a run")
    if as_json and not (yes or dry_run):
        raise UsageError("--json cannot ask; give --yes or --dry-run")
    with some_server() as admin:
        if dry_run or not yes:
            plan = admin.get("runs", run, "rollback", query=f"?to={quote(to, errors='replace')}")
            if as_json:
                print_json(plan)
            else:
                say(f"The plan for {run}, newest first:")
                show_report(plan, "cancel")
            if dry_run:
                return
            if not _confirmed(run):
                say("Nothing was changed. Without a terminal, give --yes.", err=True)
                sys.exit(1)
        asked = {"to": to, "by": operator(), "note": note}
        report = admin.post("runs", run, "rollback", body=asked, timeout=None)
    if as_json:
        print_json(report)
    else:
        show_report(report, "cancelled")
        say(f"{summary(report)} The run stays frozen until `checkvalve runs resume {run}`.")
    sys.exit(0 if report["complete"] else 1)


def _confirmed(run: str) -> bool:
    try:
        return click.confirm(f"Freeze {run} and roll it back?")
    except click.Abort:
        say("")
        return False


def show_report(report: Report, cancel: str) -> None:
    for held in report["cancelled"]:
        say(f"  {cancel:<12}  {held}  a held call")
    for call in report["calls"]:
        what = call["operation"] or f"{call['method']} {urlsplit(call['url']).path}"
        if call["args"] and call["status"] not in ("undo", "undone"):
            what += f"  {shown(call['args'])}"
        say(f"  {call['status']:<12}  {call['id']}  {call['action'] or 'unmatched'}  {what}")
        if call["status"] in ("undo", "undone"):
            for request in call["requests"]:
                say(f"{'':16}-> {request}")
        if call["reason"]:
            say(f"{'':16}{call['reason']}")
    if not report["calls"] and not report["cancelled"]:
        say("  There is no write to undo.")


def summary(report: Report) -> str:
    calls = report["calls"]
    undone = sum(call["status"] == "undone" for call in calls)
    return f"Writes undone: {undone} of {len(calls)}. Holds cancelled: {len(report['cancelled'])}."


COMMANDS = [rollback]
