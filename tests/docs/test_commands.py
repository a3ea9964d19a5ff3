"""The page on commands keeps up with the command line."""

import re

import click

from checkvalve.cli import cli
from tests.docs.pages import ROOT

PAGE = (ROOT / "docs/commands.md").read_text()


def commands(group=cli, above=""):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from commands(command, f"{above}{name} ")
        elif not command.hidden:
            yield above + name, command


def test_every_command_has_a_row():
    assert [name for name, _ in commands() if not re.search(rf"^\| `{name}[ `]", PAGE, re.M)] == []


def test_every_option_of_run_and_serve_is_named():
    found = dict(commands())
    options = [it for name in ("run", "serve") for it in found[name].params]
    flags = {flag for it in options if isinstance(it, click.Option) for flag in it.opts}
    assert "--policies" in flags
    assert [flag for flag in flags if not re.search(rf"`{flag}[ `]", PAGE)] == []
