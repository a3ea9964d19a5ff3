"""The `checkvalve` command. Each file here lists its `COMMANDS`.

They parse, call and print, and load their libraries late: `--help` imports all these files.
"""

import importlib
import sys

import click

from checkvalve import __version__
from checkvalve.core.errors import CheckvalveError, UsageError
from checkvalve.core.values import printable

_IN_OWN_FILES = (
    *("completion", "console", "demo", "doctor", "rollback", "run", "runs", "serve", "workflows"),
    *("authoring.audit", "authoring.explain", "authoring.learn", "authoring.test"),
    *("history.drift", "history.log", "history.replay", "history.trace"),
)
_FILES = {
    **{file.rpartition(".")[2]: file for file in _IN_OWN_FILES},
    **dict.fromkeys(("check", "schema", "init"), "authoring.policies"),
    **dict.fromkeys(("serve-on-demand", "stop"), "serve"),
    **dict.fromkeys(("backup", "restore", "store"), "backups.commands"),
    "mcp": "mcp.commands",
    "queue": "queue.commands",
    "shadow": "authoring.learn",
    "token": "tokens",
    "waiver": "queue.waivers",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_FILES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # For a mistyped name all are loaded, so that click can suggest one.
        for file in [_FILES[cmd_name]] if cmd_name in _FILES else _FILES.values():
            for command in importlib.import_module(f"{__name__}.{file}").COMMANDS:
                self.add_command(command)
        return super().get_command(ctx, cmd_name)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="checkvalve")
def cli() -> None:
    """A transparent firewall for the tool calls of AI agents."""


def main() -> None:
    try:
        cli(prog_name="checkvalve")
    except CheckvalveError as error:
        click.echo("checkvalve: " + "\n".join(map(printable, str(error).split("\n"))), err=True)
        sys.exit(2 if isinstance(error, UsageError) else 1)
