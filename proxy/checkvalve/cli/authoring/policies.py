"""check, schema and init."""

import dataclasses
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from checkvalve.cli.options import json_option, option
from checkvalve.cli.output import print_json, say
from checkvalve.core.errors import UsageError
from checkvalve.core.values import printable
from checkvalve.policy.sources import packs, read_sources

if TYPE_CHECKING:
    from checkvalve.authoring.draft.model import Draft

_WIDEST = 160


@click.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path())
@json_option
def check(paths: tuple[str, ...], as_json: bool) -> None:
    """Check policy files or folders, without starting anything."""
    from checkvalve.policy.compiling.warnings import warnings_for
    from checkvalve.policy.loader import load
    from checkvalve.policy.reading.document import PolicyError

    try:
        policy = load(read_sources(paths))
    except PolicyError as error:
        if as_json:
            print_json({"ok": False, "mistakes": list(map(dataclasses.asdict, error.mistakes))})
        else:
            for mistake in error.mistakes:
                first, *rest = str(mistake).split("\n")
                for line in first, *_excerpt(mistake.line, mistake.column, mistake.source), *rest:
                    say(line, err=True)
        sys.exit(1)
    apis = [
        {"api": a.name, "file": a.file, "actions": list(a.actions), "resources": list(a.resources)}
        for a in policy.apis.values()
    ]
    warnings = [
        f"{a.file}: warning: {text}" for a in policy.apis.values() for text in warnings_for(a)
    ]
    if as_json:
        print_json(
            {"ok": True, "policy": policy.hash, "apis": apis, "mistakes": [], "warnings": warnings}
        )
        return
    for warning in warnings:
        say(warning, err=True)
    for api in apis:
        counts = f"actions: {len(api['actions'])}, resources: {len(api['resources'])}"
        say(f"{api['file']}: ok (api: {api['api']}, {counts})")


def _excerpt(line: int, column: int, source: str) -> list[str]:
    if not source.strip():
        return []
    start = 0 if len(source) <= _WIDEST else max(0, min(column, len(source)) - _WIDEST // 2)
    indent = " " * len(printable(source[start : column - 1]))
    return [f"{line:5} | {source[start : start + _WIDEST]}", f"      | {indent}^"]


@click.command()
@click.option("--json", is_flag=True, hidden=True, expose_value=False)
def schema() -> None:
    """Print the JSON Schema of policy files, with which an editor completes them."""
    from checkvalve.policy.reading.shape import schema_text

    click.echo(schema_text(), nl=False)


def checked_name(_context: click.Context, _option: click.Parameter, name: str | None) -> str | None:
    if name is not None and not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", name):
        raise UsageError("--name takes ASCII letters, digits, _ and -, and starts with a letter")
    return name


class _Init(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """In `--mcp -- COMMAND…`, click would take `--` for the option's value."""
        at = args.index("--") if "--" in args[:-1] else 0
        if at and args[at - 1] == "--mcp":
            args = [*args[:at], shlex.join(args[at + 1 :])]
        return super().parse_args(ctx, args)


@click.command(cls=_Init)
@click.option("--url", metavar="URL", help="The API's base URL. Alone: a policy with no actions.")
@click.option("--pack", metavar="NAME", help="Copy a pack.")
@click.option("--openapi", metavar="FILE", help="Draft from an OpenAPI or Swagger description.")
@click.option(
    "--only",
    multiple=True,
    metavar="WHAT",
    help="With --openapi: a tag, an operation id or a /path, with * for any text. Repeatable.",
)
@click.option(
    "--mcp",
    metavar="URL|COMMAND",
    help="Draft from the tools of an MCP server. A command may also follow --.",
)
@click.option(
    "--header", "headers", multiple=True, metavar="'NAME: VALUE'", help="With --mcp. Repeatable."
)
@click.option(
    "--name", callback=checked_name, help="The API's name. Default: from its host or title."
)
@option("--out", default="policies", metavar="FOLDER", help="Where to write it. Default: policies.")
@json_option
def init(pack: str | None, name: str | None, out: str, as_json: bool, **source: Any) -> None:
    """Write a starting policy, with tests. Never overwrites a file."""
    from checkvalve.authoring.draft.files import draft_files, pack_files, write_new

    if sum(map(bool, (pack, source["mcp"], source["openapi"] or source["url"]))) != 1:
        choices = "--url URL, --openapi FILE, --mcp URL and --pack NAME"
        raise UsageError(f"give one of {choices}; the packs are: {', '.join(packs())}")
    for flag, given, needs in ("only", "only", "openapi"), ("header", "headers", "mcp"):
        if source[given] and not source[needs]:
            raise UsageError(f"--{flag} goes with --{needs}")
    if pack and name:
        raise UsageError("a pack keeps its name; leave --name out")
    drafts = [] if pack else [_draft(**source)]
    for draft in drafts:
        draft.api = name or draft.api
    files = write_new(Path(out), pack_files(pack) if pack else draft_files(drafts))
    report_written(files, drafts, out, as_json)


def _draft(
    url: str | None,
    openapi: str | None,
    only: tuple[str, ...],
    mcp: str | None,
    headers: tuple[str, ...],
) -> "Draft":
    from checkvalve.authoring.draft.model import Draft, api_name, as_written, given_url

    if mcp and not re.match(r"\s*[\w+]+://", mcp):
        from checkvalve.authoring.draft.mcp_tools import from_command
        from checkvalve.launch.stdio import words_of

        command = words_of([mcp])
        if not shutil.which(command[0]):
            raise UsageError(
                f"--mcp: {command[0]} is no program, and no URL with http:// or https://"
            )
        if headers:
            raise UsageError("--header goes with a URL; a command gets your environment")
        return from_command(command)
    if mcp:
        from checkvalve.authoring.draft.mcp_tools import from_mcp

        pairs = [re.fullmatch(r"([\w-]+):\s*(.*)", header) for header in headers]
        if not all(pairs):
            raise UsageError("--header takes 'NAME: VALUE'")
        return from_mcp(mcp, {pair[1]: pair[2] for pair in pairs if pair})
    if openapi:
        from checkvalve.authoring.draft.openapi import from_openapi

        return from_openapi(openapi, given_url("--url", url) if url else None, only)
    base = given_url("--url", url or "")
    return Draft(api_name(base), [as_written(base)], "A first policy, which only names the API.")


def report_written(
    files: list[Path], drafts: list["Draft"], out: str, as_json: bool, hosts: Sequence[str] = ()
) -> None:
    """`hosts` are those of an allow-list among the files."""
    apis = [
        {
            "api": draft.api,
            "actions": len(draft.endpoints) + draft.refuses_websockets,
            "resources": len(draft.resources),
            "holds": sum(
                len(e.ceilings) + e.is_held + e.checks_verb + bool(e.held_fields)
                for e in draft.endpoints
            ),
            "writes": draft.summary(),
            "notes": draft.notes,
        }
        for draft in drafts
    ]
    if as_json:
        print_json(
            {"files": list(map(str, files)), "apis": apis} | ({"hosts": hosts} if hosts else {})
        )
        return
    say(f"Wrote {', '.join(map(str, files))}.")
    for api, draft in zip(apis, drafts, strict=True):
        counts = ", ".join(f"{key}: {api[key]}" for key in ("actions", "resources", "holds"))
        say(f"{draft.api} at {', '.join(draft.upstreams)} ({counts})")
        if draft.endpoints:
            say(f"  {draft.summary_text()}")
        if draft.notes:
            say(f"  Notes at the top of the policy: {len(draft.notes)}. First: {draft.notes[0]}")
    if hosts:
        say(f"An allow-list for --unknown-hosts block (hosts: {len(hosts)}). First: {hosts[0]}")
    folder = shlex.quote(out)
    say(f"Test it:   checkvalve test {folder}")
    say(f"Try it:    checkvalve {_way_to_run(files)} --shadow --policies {folder} -- COMMAND")


def _way_to_run(files: list[Path]) -> str:
    """The command under which the written policies see any call."""
    for file in files:
        # Checkvalve wrote these lines, and parsing a large draft again would take seconds.
        top = dict(re.findall(r"^(api|upstream): (\S+)", file.read_text("utf-8"), re.MULTILINE))
        if top.get("upstream") == "stdio":
            return f"mcp run --api {top['api']}"
        if top.get("upstream") == "model":
            return "run --conversations --pack anthropic --pack openai"
    return "run"


COMMANDS = [check, schema, init]
