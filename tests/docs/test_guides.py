"""The commands of the guides and the README, taken from the pages and run as they are written.

A block's language says what becomes of it:

sh    is run, in one shell for the whole page
text  must be in what the block before it printed, with `…` for any part of a line
yaml  is saved under the name in its first line
diff  is made by hand, in the file that its first line names
bash  needs the reader's own agent or a real API, so its `checkvalve` commands are only parsed

GUIDES_BIN names another installation's `bin` folder, to try a wheel or another Python.
"""

import contextlib
import functools
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import click
import pytest

from checkvalve.cli import cli
from tests.docs.pages import ROOT, blocks, name
from tests.support.ports import free_port
from tests.support.proxy import checkvalve, clean_environment

GUIDES = [ROOT / "README.md", *sorted((ROOT / "docs/guides").glob("*.md"))]
BIN = os.environ.get("GUIDES_BIN", Path(sys.executable).parent)
PORTS = r"\b(6391|8[12]8[123])\b"
MARK = "-- next block --\n"
EDIT = """
import pathlib, sys
name, *lines = sys.stdin.read().splitlines(keepends=True)
old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
file = pathlib.Path(name[1:].strip())
assert file.read_text().count(old) == 1, old
file.write_text(file.read_text().replace(old, new))
"""


def steps(page):
    """Each piece of shell, with what the page shows of its output."""
    port = functools.cache(lambda _: str(free_port()))  # other tests run beside this one
    found = []
    for kind, text in blocks(re.sub(PORTS, lambda m: port(m[0]), page)):
        if kind == "text":
            found[-1][1] = text
        elif kind == "yaml":
            found.append([f"cat > {re.match(r'# (.+)', text)[1]} <<'EOF'\n{text}EOF\n", ""])
        elif kind == "diff":
            found.append([f"python3 -c \"$EDIT\" <<'EOF'\n{text}EOF\n", ""])
        elif kind != "bash":
            assert kind == "sh"
            found.append([text, ""])
    return found


def follow(script, folder):
    """The shell's exit status, output and errors. Whatever it leaves running is ended."""
    ports = {f"CHECKVALVE_{door}_PORT": "0" for door in ("PROXY", "GATEWAY", "ADMIN")}
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    env = clean_environment(folder, PATH=path, TMPDIR=str(folder), EDIT=EDIT, **ports)
    out, err = folder / "out", folder / "err"
    with out.open("w") as stdout, err.open("w") as stderr:
        shell = subprocess.Popen(
            ["bash", "-eo", "pipefail", "-c", script],
            cwd=ROOT,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    try:
        return shell.wait(), out.read_text(), err.read_text()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGTERM)
        for server in folder.glob("*/*/servers/*.json"):
            checkvalve(server.parents[1], "stop")


@pytest.mark.parametrize("page", GUIDES, ids=name)
def test_a_guide_works_as_written(page, tmp_path_factory):
    script, shown = zip(*steps(page.read_text()), strict=True)
    status, out, err = follow(f"printf -- '{MARK}'\n".join(script), tmp_path_factory.mktemp("g"))
    assert status == 0, out + err
    for command, text, output in zip(script, shown, out.split(MARK), strict=True):
        pattern = ".*".join(map(re.escape, text.split("…")))
        # What reached the stand-in is the proof, so a ledger is shown whole.
        if command.endswith("ledger.txt\n"):
            assert re.fullmatch(pattern, output), output
        assert re.search(pattern, output), (text, output, err)
    assert any(command.endswith("ledger.txt\n") for command in script)


@pytest.mark.parametrize("page", GUIDES, ids=name)
def test_the_commands_for_a_readers_own_agent_exist_with_their_options(page):
    text = "".join(text for kind, text in blocks(page.read_text()) if kind == "bash")
    lines = re.findall(r"\bcheckvalve (.*)", text.replace("\\\n", " "))
    assert lines
    for line in lines:
        command, words = cli, shlex.split(line, comments=True)
        while isinstance(command, click.Group):
            command = command.get_command(click.Context(command), words.pop(0))
        assert command, line
        command.make_parser(click.Context(command)).parse_args(words)
