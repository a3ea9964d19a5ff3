"""doctor."""

import signal
import sys
from typing import Any

import click

from checkvalve.cli.options import json_option, option
from checkvalve.cli.output import print_json, say, show, text
from checkvalve.core.errors import CheckvalveError


@click.command()
@option(
    "--python",
    metavar="PATH",
    help="The agent's Python. Default: the active virtual environment's, else the one in "
    "./.venv or ./venv, else the one on PATH.",
)
@json_option
def doctor(python: str | None, as_json: bool) -> None:
    """Show which of the agent's HTTP clients `run` intercepts, and the fix for the rest.

    Start it in the agent's folder. It uses a temporary server of its own, and only loopback.
    """
    from checkvalve.launch.doctor import examine
    from checkvalve.launch.fixes import OUT_OF_REACH, fix_for
    from checkvalve.launch.recipes import find_recipes
    from checkvalve.launch.runtimes import find_programs

    if not (programs := find_programs(python)):
        raise CheckvalveError("found no python, node, curl or git on PATH; give --python PATH")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up, as on Ctrl-C
    if not as_json:
        say(f"Trying the clients of {', '.join(programs.values())}.")
    clients = [
        {
            "client": finding.found.client.label,
            "program": finding.found.program,
            "intercepted": not finding.problem,
            **{scheme: attempt.result for scheme, attempt in finding.attempts.items()},
            "error": (finding.problem and finding.problem.said) or None,
            "fix": fix_for(finding),
        }
        for finding in examine(programs)
    ]
    report = {
        "ok": all(client["intercepted"] for client in clients),
        "clients": clients,
        "out_of_reach": OUT_OF_REACH if "python" in programs else {},
        "recipes": find_recipes(programs),
    }
    (print_json if as_json else _print_report)(report)
    sys.exit(0 if report["ok"] else 1)


def _print_report(report: dict[str, Any]) -> None:
    from rich.table import Table

    table = Table("client", "HTTP", "HTTPS", box=None, pad_edge=False)
    for row in report["clients"]:
        results = (row["http"], row["https"])
        cells = (text(result, "green" if result == "intercepted" else "red") for result in results)
        table.add_row(text(row["client"]), *cells)
    show(table)
    missed = [row for row in report["clients"] if not row["intercepted"]]
    say("")
    say(f"{len(report['clients']) - len(missed)} of {len(report['clients'])} are intercepted.")
    for row in missed:
        say(f"  {row['client']}: {row['fix']}")
        if row["error"]:
            say(f"    It said: {row['error']}")
    if report["out_of_reach"]:
        say("Not tried, and out of reach if the agent uses them:")
    for what, fix in report["out_of_reach"].items():
        say(f"  {what}: {fix}")
    if report["recipes"]:
        say("With these frameworks, the model may never learn why a call was refused:")
    for row in report["recipes"]:
        say(f"  {row['framework']}: {row['default']} {row['fix']} See {row['recipe']}.")


COMMANDS = [doctor]
