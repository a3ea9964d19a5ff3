"""The server that `run` starts when none is up."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from checkvalve.admin_client import AdminClient, NoServer
from checkvalve.core.errors import CheckvalveError, UsageError
from checkvalve.home import Home
from checkvalve.settings import Settings

_STOP_WAIT = 40.0


def find_server(home: Home) -> tuple[AdminClient, dict[str, Any]]:
    """With what it says of itself. One that is stopping is waited for, and counts as none."""
    admin = AdminClient.find()
    about = admin.get("server")
    if about["stopping"]:
        wait_until_stopped(home, about["pid"])
        raise NoServer(f"the server at {admin.url} is stopping")
    return admin, about


def start_server(settings: Settings, home: Home) -> AdminClient:
    """Detached, as it may outlive the terminal. The settings hold secrets, so they go by pipe."""
    with open(home.server_log, "ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "checkvalve", "serve-on-demand"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        )
    assert process.stdin and process.stdout
    with process.stdin, process.stdout:
        process.stdin.write(json.dumps(dataclasses.asdict(settings)).encode() + b"\n")
        process.stdin.flush()
        answer = json.loads(process.stdout.readline() or "{}")
    if "admin" in answer:
        _remember(settings, home)
        return AdminClient(answer["admin"], home.admin_token())
    process.wait()
    kind = UsageError if answer.get("usage") else CheckvalveError
    raise kind(answer.get("error", f"the server did not start; see {home.server_log}"))


def _remember(settings: Settings, home: Home) -> None:
    """Beside the keys, and like them for the owner's eyes only: a Redis URL may hold a password."""
    paths = {
        "policies": list(map(os.path.abspath, settings.policies)),
        "upstream_ca": settings.upstream_ca and os.path.abspath(settings.upstream_ca),
    }
    home.write(home.last_settings, json.dumps(dataclasses.asdict(settings) | paths).encode())


@contextlib.contextmanager
def some_server() -> Iterator[AdminClient]:
    """The server that is up; or else, for as long as it is needed, the last one of `run` again."""
    home = Home()
    with contextlib.ExitStack() as stack:
        if os.environ.get("CHECKVALVE_ADMIN_URL") or not home.last_settings.exists():
            yield AdminClient.find()
            return
        with home.lock("run"):
            try:
                admin, about = find_server(home)
            except NoServer:
                admin = start_server(Settings(**json.loads(home.last_settings.read_text())), home)
                about = admin.get("server")
            stack.enter_context(admin.attached())
        try:
            yield admin
        finally:
            stack.close()
            with home.lock("run"), contextlib.suppress(NoServer):
                if admin.post("server", "release")["stopping"]:
                    wait_until_stopped(home, about["pid"])


def wait_until_stopped(home: Home, pid: int) -> None:
    deadline = time.monotonic() + _STOP_WAIT
    while any(server["pid"] == pid for server in home.servers()):
        if time.monotonic() > deadline:
            raise CheckvalveError(f"the server (process {pid}) has not stopped yet")
        time.sleep(0.02)
