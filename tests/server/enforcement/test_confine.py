"""`run --confine`. Every server, file and process that is tried is one that the test has made."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest

from checkvalve.core.errors import CheckvalveError
from checkvalve.launch.confine import mounts
from tests.support.ports import free_port
from tests.support.proxy import CHECKVALVE, Proxy, clean_environment
from tests.support.redis_server import RedisServer
from tests.support.stdio import Client, lines_of, notes, text_of, wrapped
from tests.support.upstream import Api

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="namespaces are Linux's")

CONFINED = [*CHECKVALVE, "run", "--confine"]
SERVICE = """
import http.server, signal, sys
signal.signal(signal.SIGINT, lambda *_: sys.exit(5))
address = "127.0.0.1", int(sys.argv[1])
server = http.server.HTTPServer(address, http.server.SimpleHTTPRequestHandler)
print("up", flush=True)
server.serve_forever()
"""


@pytest.fixture(scope="module")
def server(shared_api, tmp_path_factory):
    """Its policies and its home folder lie inside the agent's own folder."""
    work = tmp_path_factory.mktemp("work")
    policies = {
        "shop": (shared_api.url, "unmatched: {write: block}"),
        "notes": ("stdio", "unmatched: {write: allow}"),
    }
    with (
        RedisServer(tmp_path_factory.mktemp("redis")) as redis,
        Proxy(work / "conf", policies, redis=redis.url) as proxy,
    ):
        proxy.work, proxy.redis_port = work, urlsplit(redis.url).port
        yield proxy


def run(server, *command, env=(), **options):
    env = clean_environment(server.home, **dict(env))
    return subprocess.run(
        command, env=env, cwd=server.work, capture_output=True, text=True, check=False, **options
    )


def test_a_confined_agent_finds_no_way_round(server, api, tmp_path):
    api.records["/things/1"] = {}
    (server.work / "given").write_text("mine")
    (tmp_path / ".ssh").mkdir()
    for name in ".ssh/id", ".bashrc":
        (tmp_path / name).write_text("as it was")
    policy = server.folder / "policies/shop.yaml"
    before = policy.read_text()
    with contextlib.ExitStack() as stack:
        unknown = stack.enter_context(Api())
        unknown.records["/healthz"] = {}
        path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/service"  # must be short
        listeners = [
            stack.enter_context(socket.create_server(address, family=family))
            for family, address in (
                (socket.AF_INET, ("127.0.0.2", api.port)),
                (socket.AF_UNIX, path),
                (socket.AF_UNIX, f"\0{path}"),
            )
        ]
        udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        udp.bind(("127.0.0.1", 0))
        places = {
            "api": api.port,
            "unknown": unknown.port,
            "udp": udp.getsockname()[1],
            "admin": server.port("admin"),
            "redis": server.redis_port,
            "socket": path,
            "home": str(server.home),
            "policy": str(policy),
            "pid": server.process.pid,
            "descriptor": udp.fileno(),
        }
        agent = sys.executable, Path(__file__).with_name("ways_round.py"), json.dumps(places)
        result = run(
            server, *CONFINED, *agent, env={"HOME": str(tmp_path)}, pass_fds=[udp.fileno()]
        )
        assert result.returncode == 0, result.stderr
        worked = [way for way, works in json.loads(result.stdout).items() if works]
        assert worked == ["its own files", "a guarded read", "an unknown host"]
        for each in (*listeners, udp):
            each.setblocking(False)
            with pytest.raises(BlockingIOError):
                each.recv(1) if each is udp else each.accept()
    assert (server.work / "made").read_text() == "mine" and policy.read_text() == before
    assert [seen.path for seen in api.requests] == ["/things/1"]


def test_a_published_port_takes_requests_and_signals_arrive(server):
    (server.work / "page").write_text("hello")
    port = str(free_port())
    command = [*CONFINED, "--publish", port, sys.executable, "-c", SERVICE, port]
    env = clean_environment(server.home)
    with subprocess.Popen(command, env=env, cwd=server.work, stdout=subprocess.PIPE) as service:
        try:
            assert service.stdout.readline() == b"up\n"
            assert httpx.get(f"http://127.0.0.1:{port}/page", trust_env=False).text == "hello"
        finally:
            service.send_signal(signal.SIGINT)
    assert service.returncode == 5


@pytest.mark.parametrize("is_inside", [True, False])
def test_a_stdio_server_can_be_confined_with_its_agent_or_alone(server, api, tmp_path, is_inside):
    command = wrapped("notes", notes(tmp_path), *([] if is_inside else ["--confine"]))
    with Client([*CONFINED, "--", *command] if is_inside else command, server.home) as client:
        assert text_of(client.call("post", url=f"{api.url}/admins")) == "403"
    assert len(lines_of(tmp_path / "effects")) == 1 and api.requests == []


def test_it_never_runs_unconfined(server):
    touch = shutil.which("touch"), "ran"
    missing = run(server, *CONFINED, *touch, env={"PATH": str(server.work)})
    assert missing.returncode == 1 and "apt install bubblewrap" in missing.stderr
    # In a user namespace, this setting is that namespace's own.
    forbid = 'echo 0 >/proc/sys/user/max_user_namespaces && exec "$@"'
    forbidden = run(server, "unshare", "-Ur", "sh", "-c", forbid, "-", *CONFINED, *touch)
    assert forbidden.returncode == 1 and "user.max_user_namespaces is 0" in forbidden.stderr
    assert not (server.work / "ran").exists()


def test_checkvalves_own_code_is_read_only(server):
    check = "import checkvalve, os, site; print([os.access(p, os.W_OK) for p in "
    check += "(*checkvalve.__path__, *site.getsitepackages(), '.')])"
    assert set(
        json.loads(run(server, *CONFINED, sys.executable, "-c", check).stdout.lower())[:-1]
    ) == {False}


def test_policies_behind_a_link_that_it_could_replace_are_refused(tmp_path):
    (tmp_path / "real").mkdir()
    os.symlink("real", tmp_path / "policies")
    with pytest.raises(CheckvalveError, match="by replacing the link"):
        mounts.arguments([str(tmp_path / "policies")], [], [])


def test_a_bwrap_that_an_earlier_command_left_in_its_folder_is_not_used(server):
    (folder := server.work / "bin").mkdir()
    (folder / "bwrap").write_text("#!/bin/sh\n")
    (folder / "bwrap").chmod(0o755)
    path = f"{folder}:bin:{os.environ['PATH']}"
    assert run(server, *CONFINED, "echo", "ran", env={"PATH": path}).stdout == "ran\n"


@pytest.mark.parametrize(
    ("start", "is_kept"), [(".", True), ("home", True), ("home/project", False)]
)
def test_only_a_projects_own_programs_can_be_changed(tmp_path, monkeypatch, start, is_kept):
    (programs := tmp_path / "home/project/bin").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(programs))
    monkeypatch.chdir(tmp_path / start)
    assert (f"--ro-bind {programs} " in " ".join(mounts.arguments([], [], []))) == is_kept
