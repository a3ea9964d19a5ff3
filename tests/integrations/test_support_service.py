"""The example of a service, started as its README says."""

import re
import subprocess
import sys
from pathlib import Path

from tests.support.proxy import clean_environment

EXAMPLE = Path(__file__).parents[2] / "policies/examples/support-service"


def test_it_prints_what_the_readme_shows(tmp_path):
    line, env = [sys.executable, EXAMPLE / "play.py"], clean_environment(tmp_path / "home")
    played = subprocess.check_output(line, env=env, cwd=tmp_path, text=True, timeout=170)
    shown = re.search(r"```text\n(.*?)```", (EXAMPLE / "README.md").read_text(), re.DOTALL)[1]
    assert re.sub(r"c_\w{16}", "c_…", played).split() == shown.split()
    assert list(tmp_path.iterdir()) == []
