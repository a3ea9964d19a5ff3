"""The released version's code, taken from this repository's history into a temporary folder."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

COMMIT = "e4fc3959d343e669a6f353910079ad82a6c84b35"
ROOT = Path(__file__).parents[2]
_MISSING = f"""\
This test runs the released version, commit {COMMIT[:7]}, and {{root}} does not have it:
{{cause}}
In a shallow clone, run `git fetch --unshallow`. In a copy with no history, such as an unpacked
archive, run the tests from a full clone instead."""


def unpack(folder, root=ROOT):
    """Gives the variables under which `python -m checkvalve` and its workers are that version."""
    command = ["git", "-C", str(root), "archive", COMMIT, "proxy/checkvalve"]
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except FileNotFoundError:
        pytest.fail(_MISSING.format(root=root, cause="git is not installed"), pytrace=False)
    except subprocess.CalledProcessError as error:
        cause = error.stderr.decode(errors="replace").strip()
        pytest.fail(_MISSING.format(root=root, cause=cause), pytrace=False)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    env = {"PYTHONPATH": str(folder / "proxy")}
    where = [sys.executable, "-c", "import checkvalve; print(checkvalve.__file__)"]
    assert subprocess.check_output(where, env=env, text=True).startswith(str(folder))
    return env
