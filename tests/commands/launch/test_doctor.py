import json
import shutil
import signal
import subprocess
import venv
from pathlib import Path

import psutil
import pytest
import urllib3

from tests.support.proxy import CHECKVALVE, checkvalve, clean_environment
from tests.support.waiting import until


@pytest.fixture
def folder(tmp_path):
    """An agent's folder, with a Python that has only urllib3, and an empty PATH."""
    venv.create(tmp_path / ".venv", symlinks=True)
    (packages,) = tmp_path.glob(".venv/lib/*/site-packages")
    (packages / "urllib3").symlink_to(Path(urllib3.__file__).parent)
    for name in ("bin", "tmp"):
        (tmp_path / name).mkdir()
    return tmp_path


def variables(folder):
    own = {"PATH": folder / "bin", "TMPDIR": folder / "tmp", "HOME": folder, "VIRTUAL_ENV": ""}
    return {name: str(value) for name, value in own.items()}


def doctor(folder, *args, programs=(), **env):
    for program in programs:
        (folder / "bin" / program).symlink_to(shutil.which(program))
    result = checkvalve(folder / "home", "doctor", *args, cwd=folder, **variables(folder), **env)
    until(lambda: not left_behind(folder))
    return result


def left_behind(folder):
    homes = [
        (process.info["environ"] or {}).get("CHECKVALVE_HOME", "")
        for process in psutil.process_iter(["environ"])
    ]
    files = [*folder.glob("tmp/checkvalve*"), *folder.glob("home")]
    return files + [home for home in homes if home.startswith(str(folder))]


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def test_it_finds_the_clients_of_this_folder_and_leaves_the_users_server_alone(folder, api):
    (folder / "node_modules").mkdir()
    (folder / "node_modules/undici").symlink_to(
        Path(__file__).parents[2] / "node/node_modules/undici"
    )
    (folder / "node_modules/ai.js").write_text("throw new Error('it was loaded')")
    (folder / "openai.py").write_text("open('the agent ran', 'w')")
    users = {"CHECKVALVE_ADMIN_URL": api.url, "CHECKVALVE_PACK": "none", "NO_PROXY": "*"}
    result = doctor(folder, programs=["node", "curl", "git"], **users)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "9 of 9 are intercepted" in result.stdout
    assert "urllib3 (Python)" in result.stdout and "undici (Node)" in result.stdout
    assert "http.client" in result.stdout
    assert "docs/frameworks.md#ai-sdk" in result.stdout and "LangGraph" not in result.stdout
    assert api.requests == [] and not (folder / "the agent ran").exists()


def test_each_client_that_is_missed_gets_its_fix(folder, upstream_tls):
    python = script(folder / "isolated", f'exec {folder}/.venv/bin/python -I "$@"')
    (folder / ".curlrc").write_text(f"cacert = {upstream_tls[1]}\n")
    (folder / ".gitconfig").write_text('[http]\nproxy = ""\n')
    result = doctor(folder, "--json", "--python", python, programs=["curl", "git"])
    report = json.loads(result.stdout)
    rows = {row["client"]: row for row in report["clients"]}
    assert (result.returncode, report["ok"]) == (1, False)
    assert {name: (row["http"], row["https"]) for name, row in rows.items()} == {
        "urllib (Python)": ("intercepted", "intercepted"),
        "urllib3 (Python)": ("goes direct", "goes direct"),
        "curl": ("intercepted", "rejects the CA"),
        "git": ("goes direct", "goes direct"),
    }
    assert rows["urllib (Python)"]["fix"] is None
    assert "without -I" in rows["urllib3 (Python)"]["fix"]
    assert "cacert" in rows["curl"]["fix"] and "http.proxy" in rows["git"]["fix"]


def test_what_a_broken_client_says_stays_text(folder):
    script(folder / "bin/curl", r"printf '\033[2J[red]broken'")
    result = doctor(folder)
    assert result.returncode == 1
    assert "[red]broken" in result.stdout and "\x1b" not in result.stdout


def test_a_python_that_is_none(folder):
    assert doctor(folder, "--python", folder / "missing").returncode == 2
    result = doctor(folder, "--python", script(folder / "other", "echo Not Python >&2"))
    assert result.returncode == 1
    assert result.stderr.endswith("for its clients: Not Python\n")


def test_it_cleans_up_at_once_when_it_is_stopped(folder):
    script(folder / "bin/curl", f": >{folder}/started; exec {shutil.which('sleep')} 100")
    env = clean_environment(folder / "home", **variables(folder))
    with subprocess.Popen([*CHECKVALVE, "doctor"], cwd=folder, env=env) as process:
        until((folder / "started").exists, 40)
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 1
    until(lambda: not left_behind(folder))
