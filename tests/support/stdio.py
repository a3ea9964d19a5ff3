"""A bare MCP client for stdio, which can also send what no SDK would."""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.proxy import CHECKVALVE, clean_environment


def notes(folder):
    """The command of the scripted server."""
    return [sys.executable, "-S", str(Path(__file__).with_name("stdio_server.py")), str(folder)]


def lines_of(file):
    return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


def wrapped(api, command, *options):
    return [*CHECKVALVE, "mcp", "run", "--api", api, *map(str, options), "--", *map(str, command)]


def text_of(response):
    return response["result"]["content"][0]["text"]


def refusal(response):
    """Its verdict and its call's id; or None twice."""
    found = re.search(r"\(Checkvalve: (\w+), call (\w+)\)", json.dumps(response))
    return found.groups() if found else (None, None)


class Client:
    def __init__(self, command, home, *, greets=True, **env):
        self._errors, self._ids = tempfile.TemporaryFile(), itertools.count(1)  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self.process = subprocess.Popen(command, env=clean_environment(home, **env), **pipes)
        assert not greets or self.greet()

    def greet(self):
        about = {"capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
        if answered := "result" in self.ask("initialize", protocolVersion="2025-11-25", **about):
            self.send(method="notifications/initialized")
        return answered

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.stdin.close()
        self.process.wait(40)
        self.process.stdout.close()
        errors = self.errors
        self._errors.close()
        assert "Traceback" not in errors, errors

    @property
    def errors(self):
        self._errors.seek(0)
        return self._errors.read().decode()

    def write(self, line):
        self.process.stdin.write(line + b"\n")
        self.process.stdin.flush()

    def send(self, **message):
        self.write(json.dumps({"jsonrpc": "2.0", **message}).encode())

    def read(self):
        line = self.process.stdout.readline()
        assert line, self.errors
        return json.loads(line)

    def ask(self, method, **params):
        self.send(id=(number := next(self._ids)), method=method, params=params)
        response = self.read()
        assert response.get("id") == number, response
        return response

    def call(self, tool, **args):
        return self.ask("tools/call", name=tool, arguments=args)

    def verdict(self, tool, **args):
        response = self.call(tool, **args)
        return refusal(response)[0] or ("error" if response["result"].get("isError") else "ok")
