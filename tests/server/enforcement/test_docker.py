"""No Docker engine is used: Compose reads its file, and the image's commands run outside Docker."""

import contextlib
import fnmatch
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.ports import free_port
from tests.support.proxy import clean_environment
from tests.support.redis_server import RedisServer
from tests.support.waiting import until

ROOT = Path(__file__).parents[3]
HOME = "/var/lib/checkvalve"


def stages():
    """The Dockerfile, as a list of (instruction, rest) for each stage."""
    text = (ROOT / "docker/Dockerfile").read_text().replace("\\\n", "")
    found = []
    for word, rest in re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE):
        if word == "FROM":
            found.append([])
        found[-1].append((word, rest))
    return found


BUILD, FINAL = stages()
IMAGE = dict(FINAL)


@pytest.fixture(scope="module")
def compose():
    assert shutil.which("docker-compose"), "docker-compose is not on PATH; tests/run installs it"
    command = ["docker-compose", "-f", ROOT / "docker/compose.yaml", "config", "--format=json"]
    env = {"PATH": os.environ["PATH"], "AGENT_TOKEN": "TOKEN"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def test_the_agents_only_neighbour_is_checkvalve_and_it_gets_no_key(compose):
    services = compose["services"]
    (network,) = services["agent"]["networks"]
    assert compose["networks"][network]["internal"]
    neighbours = {name for name, s in services.items() if network in s.get("networks", ())}
    assert neighbours == {"agent", "checkvalve"}
    assert not any("ports" in service for service in services.values())
    mounts = {(m["source"], m.get("read_only")) for m in services["agent"]["volumes"]}
    assert mounts == {(str(ROOT / "docker/agent.py"), True), ("trust", True)}
    assert not any(name.startswith("CHECKVALVE") for name in services["agent"]["environment"])


def test_the_image_is_glibc_and_not_root():
    assert dict(BUILD)["FROM"].split()[0] == IMAGE["FROM"] and "bookworm" in IMAGE["FROM"]
    assert int(IMAGE["USER"]) > 0 and f"--uid {IMAGE['USER']} " in IMAGE["RUN"]


class Image:
    """The image's files below a folder, and its commands with their paths moved there."""

    def __init__(self, folder):
        self.folder = folder
        work = Path(self.moved(dict(BUILD)["WORKDIR"]))
        for path in (work, *map(self.moved, (HOME, "/trust", "/etc/checkvalve"))):
            Path(path).mkdir(parents=True)
        sent = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
        for *sources, target in (rest.split() for word, rest in BUILD if word == "COPY"):
            for source in sources:
                assert any(fnmatch.fnmatch(source, pattern) for pattern in sent)
                copy = shutil.copytree if (ROOT / source).is_dir() else shutil.copy
                copy(ROOT / source, work / target)
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        for command in (rest for word, rest in BUILD if word == "RUN"):
            # Compiling every module would take most of the time.
            env = {**os.environ, "PATH": path, "PIP_NO_COMPILE": "0"}
            subprocess.run(["sh", "-c", self.moved(command)], cwd=work, env=env, check=True)
        shutil.rmtree(work)  # only what was installed reaches the last stage

        self.env = clean_environment(folder)
        for name, _, value in (pair.partition("=") for pair in IMAGE["ENV"].split()):
            self.env[name] = self.moved(value).replace("$PATH", os.environ["PATH"])
        self.env["CHECKVALVE_HOST"] = "127.0.0.1"
        for name in ("PROXY", "GATEWAY", "ADMIN"):
            self.env[f"CHECKVALVE_{name}_PORT"] = str(free_port())

    def moved(self, text):
        paths = r"(?<![\w/])/(src|trust|(opt|etc|var/lib)/checkvalve)\b"
        return re.sub(paths, lambda found: f"{self.folder}{found[0]}", text)

    def start(self, command, **env):
        options = {"cwd": self.folder, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen(list(map(self.moved, command)), env=self.env | env, **options)

    def run(self, command, **env):
        with self.start(command, **env) as process:
            return process.communicate(timeout=60)[0], process.returncode

    def is_healthy(self):
        return self.run(json.loads(IMAGE["HEALTHCHECK"].partition("CMD")[2]))[1] == 0

    def serve(self, stack, command, **env):
        server = stack.enter_context(self.start(json.loads(IMAGE["ENTRYPOINT"]) + command, **env))
        stack.callback(server.terminate)
        assert "is ready" in server.stdout.readline()
        return server


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return Image(tmp_path_factory.mktemp("image"))


@pytest.mark.timeout(600)  # it installs the dependencies
def test_the_image_installs_starts_and_reports_its_health(image):
    policy = "version: 1\napi: shop\nupstream: http://127.0.0.1:9\n"
    Path(image.moved("/etc/checkvalve/shop.yaml")).write_text(policy)
    assert not image.is_healthy()
    with contextlib.ExitStack() as stack:
        server = image.serve(stack, json.loads(IMAGE["CMD"]))
        assert image.is_healthy()
    assert server.returncode == 0


@pytest.mark.timeout(600)
def test_the_services_commands_work_together(image, compose, api, tmp_path):
    services = compose["services"]
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(RedisServer(tmp_path, *services["redis"]["command"][1:]))
        assert redis.client.config_get("appendonly", "appendfsync", "maxmemory-policy") == {
            "appendonly": "yes",
            "appendfsync": "always",
            "maxmemory-policy": "noeviction",
        }
        store = services["checkvalve"]["environment"]["CHECKVALVE_REDIS"]
        env = {
            "CHECKVALVE_REDIS": store.replace("redis:6379", f"127.0.0.1:{redis.port}"),
            "CHECKVALVE_UPSTREAM": f"stripe={api.url}",
        }
        image.serve(stack, services["checkvalve"]["command"], **env)
        image.run(services["trust"]["entrypoint"])
        (copied,) = Path(image.moved("/trust")).iterdir()
        assert re.findall("BEGIN (.*?)-", copied.read_text()) == ["CERTIFICATE"]
        assert copied.stat().st_mode & 0o004

        token = image.run(["checkvalve", "token", "create", "--agent", "example"])[0].strip()
        proxy = f"{token}@127.0.0.1:{image.env['CHECKVALVE_PROXY_PORT']}"
        env = {
            name: image.moved(value).replace("TOKEN@checkvalve:8080", proxy)
            for name, value in services["agent"]["environment"].items()
        }
        api.records["/v1/balance"] = {}
        urls = [f"{api.url}/v1/balance", f"https://localhost:{free_port()}/"]
        output, _ = image.run(["python", str(ROOT / "docker/agent.py"), *urls], **env)
        assert f"{urls[0]} 200 allowed" in output and f"{urls[1]} 403 blocked" in output
        assert len(api.requests) == 1

        redis.kill()
        until(lambda: not image.is_healthy())
