"""mcp run, install, uninstall, tools and approve."""

import difflib
import json
import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import click

from checkvalve.cli.options import json_option, operator, option
from checkvalve.cli.output import print_json, say, show_table
from checkvalve.cli.run import guarded, run_options
from checkvalve.core.errors import UsageError
from checkvalve.launch.environment import Steering
from checkvalve.launch.on_demand import some_server
from checkvalve.launch.stdio import words_of, wrap

if TYPE_CHECKING:
    from checkvalve.launch.configs.install import Report

_UP_TO_THE_COMMAND = {"allow_interspersed_args": False}
_command = click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
_file = click.argument("file", type=click.Path(path_type=Path))
_dry_run = option("--dry-run", is_flag=True, help="Only show the change.")


@click.group()
def mcp() -> None:
    """Guard MCP servers that use stdio, and review pinned tools."""


@mcp.command("run", context_settings=_UP_TO_THE_COMMAND)
@option("--api", required=True, metavar="NAME", help="The API whose policy has `upstream: stdio`.")
@option("--home", metavar="FOLDER", help="CHECKVALVE_HOME, for a client that passes no variables.")
@run_options
@_command
def run_server(api: str, home: str | None, command: tuple[str, ...], **options: Any) -> None:
    """Be a stdio MCP server in front of COMMAND, with its tools and HTTP calls guarded.

    Under `checkvalve run` it joins that run, whose options then count.
    """
    words = words_of(command)
    if steering := Steering.inherited():
        if options["confine"]:
            raise UsageError("under `checkvalve run`, give --confine to that")
        sys.exit(wrap(api, words, steering, steering.environment(os.environ)))
    if home:
        os.environ["CHECKVALVE_HOME"] = home
    with guarded(options, is_wrapper=True) as launch:
        status = wrap(api, words, *launch)
    sys.exit(status)


@mcp.command(hidden=True, context_settings=_UP_TO_THE_COMMAND)
@_command
def child(command: tuple[str, ...]) -> None:
    """For the shims: starts the server that an MCP SDK was about to start."""
    from checkvalve.launch.children import start_child

    if not (steering := Steering.inherited()):
        raise UsageError("this is for `checkvalve run`; use `checkvalve mcp run`")
    sys.exit(start_child(command, steering))


@mcp.command()
@_file
@click.option(
    "--policies",
    type=click.Path(path_type=Path, file_okay=False),
    metavar="FOLDER",
    help="Where the servers' policies go. Default: policies, in the home folder.",
)
@_dry_run
@json_option
def install(file: Path, policies: Path | None, dry_run: bool, as_json: bool) -> None:
    """Put `mcp run` in front of each stdio server in a client's configuration.

    FILE is that of Claude Code, Claude Desktop, Cursor, VS Code or Codex. Each server that has no
    policy or pack is started once, to list its tools for a draft.
    """
    from checkvalve.launch.configs.install import install

    _report(install(file, policies, dry_run=dry_run), dry_run, as_json)


@mcp.command()
@_file
@_dry_run
@json_option
def uninstall(file: Path, dry_run: bool, as_json: bool) -> None:
    """Take `mcp run` out of a client's configuration again. The policies stay."""
    from checkvalve.launch.configs.install import uninstall

    _report(uninstall(file, dry_run=dry_run), dry_run, as_json)


def _report(report: "Report", dry_run: bool, as_json: bool) -> None:
    import msgspec

    if as_json:
        print_json(msgspec.to_builtins(report))
        return
    changed = [server for server in report.servers if server.program]
    for server in report.servers:
        if not server.program:
            state = "guarded already" if server.change == "unchanged" else "NOT guarded: "
            say(f"{server.name}: {state}{server.note}")
            continue
        lines = [f"{server.program} …", f"{shlex.join(server.prefix)} {server.program} …"]
        say(f"{server.name}: {server.note or 'no longer guarded'}")
        for sign, line in zip(
            "-+", lines if server.change == "wrapped" else lines[::-1], strict=True
        ):
            say(f"  {sign} {line}")
    if dry_run or not changed:
        say(f"{report.file} was not changed.")
        return
    if report.policies:
        say(f"Wrote {', '.join(report.policies)}.")
    say(f"{'Restored' if report.restored else 'Changed'} {report.file}. Restart its client.")
    if report.copy:
        say(f"The file as it was before the install is in {report.copy}.")


@mcp.command()
@option("--api", metavar="NAME", help="Only this API's.")
@json_option
def tools(api: str | None, as_json: bool) -> None:
    """List the pinned tools, and show those that are new or have changed."""
    with some_server() as admin:
        found = admin.get("tools", query=f"?api={quote(api)}" if api else "")["tools"]
    if as_json:
        print_json(found)
    elif not found:
        say("No tool is pinned. With `tools: {pin: true}`, a server's first list of them is.")
    else:
        show_table(["API", "tool", "state"], ([t["api"], t["name"], t["state"]] for t in found))
        for tool in (tool for tool in found if tool["state"] in ("new", "changed")):
            _show_change(tool)
            say(f"To accept it: checkvalve mcp approve {shlex.join([tool['api'], tool['name']])}")


def _show_change(tool: dict[str, Any]) -> None:
    old, new = (
        json.dumps(each, indent=2, sort_keys=True, ensure_ascii=False).split("\n") if each else []
        for each in (tool["pinned"], tool["listed"])
    )
    say("")
    say(f"{tool['api']} {tool['name']} ({tool['state']}):")
    for line in list(difflib.unified_diff(old, new, lineterm=""))[2:]:
        say(f"  {'…' if line.startswith('@@') else line}")


@mcp.command()
@click.argument("api", metavar="NAME")
@click.argument("tool", required=False)
@json_option
def approve(api: str, tool: str | None, as_json: bool) -> None:
    """Pin an API's new and changed tools, or one of them, as they were last listed.

    Calls that were held for that alone are approved too.
    """
    with some_server() as admin:
        body = {"tool": tool or "", "by": operator()}
        done = admin.post("tools", api, "approve", body=body, timeout=None)
    if as_json:
        print_json(done)
        return
    for each in done["approved"]:
        _show_change(each)
    names = ", ".join(each["name"] for each in done["approved"])
    say(f"Pinned {names}." if names else "Nothing is new or has changed.")
    if done["released"]:
        say(f"Approved the calls that waited for this: {', '.join(done['released'])}.")


COMMANDS = [mcp]
