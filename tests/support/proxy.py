"""A real `checkvalve serve` process, with clients for its doors and its CLI."""

import contextlib
import functools
import http.client
import json
import os
import signal
import ssl
import subprocess
import sys
import tempfile
import textwrap
import uuid

import httpx
import psutil
import trustme

from tests.support.ports import free_port
from tests.support.waiting import until

CHECKVALVE = [sys.executable, "-m", "checkvalve"]
ANY_PORTS = ["--proxy-port=0", "--gateway-port=0", "--admin-port=0"]


def clean_environment(home, **extra):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("CHECKVALVE_") and not name.lower().endswith("_proxy")
    }
    return {**inherited, "CHECKVALVE_HOME": str(home), **extra}


def checkvalve(home, *args, cwd=None, **env):
    return subprocess.run(
        [*CHECKVALVE, *map(str, args)],
        env=clean_environment(home, **env),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=90,
        check=False,
    )


def verdict(response):
    return response.headers.get("Checkvalve-Verdict")


def call_id(response):
    return response.headers["Checkvalve-Call"]


def message(response):
    return response.json()["error"]["message"]


def hang_up(agent, gate, path, **request):
    """Posts, leaves once the upstream has the call, and waits until the gateway has noticed."""
    server, sent = agent.server, agent.build_request("POST", path, **request)
    if not isinstance(server, Proxy):
        server.hang_up(sent, gate)
        return
    is_gateway = sent.url.port == server.port("gateway")
    port = server.port("gateway" if is_gateway else "proxy")
    target = sent.url.raw_path.decode() if is_gateway else str(sent.url)
    login = {} if is_gateway else {"Checkvalve-Agent": agent.name, "Checkvalve-Run": agent.run}
    before = _open_connections(server)
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", target, sent.content, {**sent.headers, **login})
        gate.wait_until_reached()
        its_own = _open_connections(server) - before
    until(lambda: not its_own & _open_connections(server))


def _open_connections(server):
    """Those that were made to the gateway, by agents or by the interceptor."""
    sockets = server.processes()[0].net_connections("tcp")
    ports = {s.laddr.port for s in sockets if s.status == psutil.CONN_LISTEN}
    return {s.raddr for s in sockets if s.raddr and s.laddr.port in ports}


class Reviewing:
    """Short ways to use `self.admin`."""

    def queue(self, run=None):
        items = self.admin.get("/v1/queue").raise_for_status().json()
        return [item for item in items if run in (None, item["run"])]

    def decide(self, verb, call, **body):
        """approve, deny or resolve, through the admin API."""
        return self.admin.post(f"/v1/queue/{call}/{verb}", json=body).raise_for_status().json()

    def item(self, call):
        return self.admin.get(f"/v1/queue/{call}").raise_for_status().json()


class Proxy(Reviewing):
    """`policies` maps an API's name to (upstream URL, the rest of its policy file)."""

    def __init__(self, folder, policies, *args, redis=None, home=None, **env):
        self.folder = folder
        self.home = home or folder / "home"
        self.args = [*map(str, args), *(["--redis", redis] if redis else [])]
        self.env = env
        self._clients = []
        self._ports = {name: free_port() for name in ("proxy", "gateway", "admin")}
        self.command = CHECKVALVE
        self.process = None
        (folder / "policies").mkdir(parents=True, exist_ok=True)
        self.write_policies(policies)

    def write_policies(self, policies):
        self.upstreams = {name: url for name, (url, _) in policies.items()}
        for name, (url, rest) in policies.items():
            text = f"version: 1\napi: {name}\nupstream: {url}\n{textwrap.dedent(rest)}"
            (self.folder / "policies" / f"{name}.yaml").write_text(text)

    def start(self):
        """After a restart, the ports are the same."""
        ports = [f"--{name}-port={port}" for name, port in self._ports.items()]
        policies = ["--policies", str(self.folder / "policies")] if self.upstreams else []
        env = {"SSL_CERT_FILE": _one_root().name, **self.env}
        with open(self.folder / "stderr.log", "a") as log:
            self.process = subprocess.Popen(
                [*self.command, "serve", "--json", *policies, *ports, *self.args],
                env=clean_environment(self.home, **env),
                stdout=subprocess.PIPE,
                stderr=log,
            )
        with self.process.stdout:
            line = self.process.stdout.readline()
        assert line, self.log
        self.about = json.loads(line)
        token = (self.home / "admin.token").read_text().strip()
        headers = {"Authorization": f"Bearer {token}"}
        self.admin = self._client(base_url=self.about["admin"], headers=headers)
        return self

    def port(self, name):
        return int(self.about[name].rpartition(":")[2])

    @property
    def log(self):
        return (self.folder / "stderr.log").read_text()

    def processes(self):
        main = psutil.Process(self.process.pid)
        return [main, *main.children(recursive=True)]

    def stop(self, how=signal.SIGTERM):
        """Returns the exit status, once every process of the server has gone."""
        if self.process.poll() is None:
            children = self.processes()[1:]
            self.process.send_signal(how)
            self.process.wait(40)
            until(lambda: not any(map(_is_alive, children)), 40)
        return self.process.returncode

    def restart(self, how=signal.SIGTERM):
        self.stop(how)
        self.start()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.close_clients()
        self.admin.close()
        if self.process.poll() is None:
            for process in self.processes():
                process.resume()
        self.stop()
        assert "Traceback" not in self.log and '  File "' not in self.log, self.log

    def _client(self, **options):
        return httpx.Client(trust_env=False, **{"timeout": 30, "verify": _NO_ROOTS, **options})

    def close_clients(self):
        while self._clients:
            self._clients.pop().close()

    def agent(self, door="gateway", *, api=None, name="agent", run="", key="", **options):
        """An HTTP client that has its own run and credential, unless they are given.

        With `run=None` or `key=None` it sends none.
        """
        api = api or next(iter(self.upstreams))
        run = f"run-{uuid.uuid4().hex[:12]}" if run == "" else run
        key = f"sk_{uuid.uuid4().hex}" if key == "" else key
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        if door == "gateway":
            headers |= {"Checkvalve-Agent": name, **({"Checkvalve-Run": run} if run else {})}
            options["base_url"] = f"{self.about['gateway']}/{api}"
        else:
            user = f"{name}+{run}" if run else name
            options["base_url"] = self.upstreams[api]
            options["proxy"] = self.about["proxy"].replace("://", f"://{user}:-@")
            options.setdefault("verify", ssl.create_default_context(cafile=self.home / "ca.pem"))
        limits = httpx.Limits(max_connections=None)
        client = self._client(headers=headers, limits=limits, **options)
        client.server, client.name, client.run, client.key = self, name, run, key
        self._clients.append(client)
        return client

    def cli(self, *args, **env):
        return checkvalve(self.home, *args, **env)


_NO_ROOTS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading the public ones is slow


@functools.cache
def _one_root():
    """In place of the public ones, which are slow to load and which no upstream here needs."""
    file = tempfile.NamedTemporaryFile(suffix=".pem")  # noqa: SIM115
    trustme.CA().cert_pem.write_to_path(file.name)
    return file


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
