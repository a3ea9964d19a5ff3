"""The tutorial's commands, run as they are written, and every policy in the docs."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import yaml

from checkvalve.authoring.testing.policies import load_offline
from checkvalve.policy.document import Document
from checkvalve.policy.shape import check_shape, schema_text
from checkvalve.policy.sources import Source
from tests.support.proxy import checkvalve, clean_environment

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MARK = "-- next block --"
# What a reader does in an editor. The old lines must be in the drafts exactly once.
EDIT = """
import pathlib, sys
lines = sys.stdin.read().splitlines(keepends=True)
old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
(file,) = [f for f in pathlib.Path("drafts").iterdir() for _ in range(f.read_text().count(old))]
file.write_text(file.read_text().replace(old, new))
"""


def blocks(page):
    found = re.findall(r"^( *)```(\w*)\n(.*?)^\1```", page.read_text(), re.S | re.M)
    return [(kind, textwrap.dedent(text) if indent else text) for indent, kind, text in found]


def test_the_tutorial(tmp_path):
    script, shown = [], []
    for kind, text in blocks(ROOT / "docs/tutorial.md"):
        if kind == "text":
            shown[-1] = text
        else:
            assert kind in ("sh", "diff")
            script.append(text if kind == "sh" else f"python3 -c \"$EDIT\" <<'EOF'\n{text}EOF\n")
            shown.append("")
    ports = {f"CHECKVALVE_{name}_PORT": "0" for name in ("PROXY", "GATEWAY", "ADMIN")}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = clean_environment(tmp_path, PATH=path, TMPDIR=str(tmp_path), EDIT=EDIT, **ports)
    if_cut_short = """trap '[ -z "${SHOP-}" ] || python3 shop.py stop' EXIT\n"""
    try:
        result = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", if_cut_short + f"echo '{MARK}'\n".join(script)],
            cwd=ROOT,
            env=env,
            capture_output=True,
            text=True,
            check=False,
        )
    finally:
        for server in tmp_path.glob("*/state/servers/*.json"):
            checkvalve(server.parents[2], "stop")
    assert result.returncode == 0, result.stdout + result.stderr
    printed = result.stdout.split(MARK + "\n")
    for text, output in zip(shown, printed, strict=True):
        assert re.search(".*".join(map(re.escape, text.split("…"))), output), (text, output)
    assert printed[-2] == shown[-2] != ""  # the shop's ledger has nothing else


def policies():
    """Whole ones, and parts of one with the keys that they stand under."""
    schema = yaml.safe_load(schema_text())
    head = "version: 1\napi: a\nupstream: http://127.0.0.1:9\n"
    for page in PAGES:
        for number, (kind, text) in enumerate(blocks(page), 1):
            data = Document(page.name, text.encode()).data if kind == "yaml" else None
            keys, name = set(data) if isinstance(data, dict) else set(), f"{page.name}-{number}"
            if "version" in keys and "api" in keys:
                yield pytest.param(text, True, id=name)
            elif keys and keys <= schema["properties"].keys() and "upstream" not in keys:
                yield pytest.param(head + text, False, id=name)
            elif keys and keys <= schema["$defs"]["action"]["properties"].keys():
                action = ("" if "match" in keys else "match: POST /\n") + text
                whole = f"{head}actions:\n  a:\n{textwrap.indent(action, '    ')}"
                yield pytest.param(whole, False, id=name)


@pytest.mark.parametrize(("text", "is_whole"), list(policies()))
def test_a_policy_in_the_docs_loads_and_a_part_of_one_has_the_right_shape(text, is_whole):
    document = Document("docs", text.encode())
    assert check_shape(document) and not document.mistakes
    if is_whole:
        assert load_offline([Source("docs", text.encode())], {}).apis
