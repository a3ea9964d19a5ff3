"""A guarded write beside mitmproxy with no addon: python -m tests.benchmarks.guarded_write"""

import argparse
import contextlib
import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks.load import drive
from tests.benchmarks.programs import Nginx, certificates, program, running
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.redis_server import RedisServer
from tests.support.waiting import accepts, until

POLICY = """
holds: {wait: 0s}
resources:
  order: {read: "GET /orders/{id}", watch: [open]}
actions:
  order: &order
    match: POST /orders
    schema:
      type: object
      required: [order, amount, currency]
      properties:
        order: {type: string}
        amount: {type: integer, minimum: 1}
        currency: {type: string}
        note: {type: string}
    rules:
      - block: args.amount > 100000
      - require: args.currency in ['usd', 'eur']
      - hold: args.amount > 10000
  checked:
    <<: *order
    match: POST /checked
    state: {order: order(args.order)}
"""
BARE, BARE_TLS = "mitmproxy, no addon", "mitmproxy, no addon, TLS"
WITH_GOALS = (BARE, "gateway, Redis", "gateway, SQLite", "interceptor, Redis")
CONNECTIONS = 32


class Way(NamedTuple):
    """To the upstream."""

    port: int
    target: str
    host: str
    tls: ssl.SSLContext | None = None  # through a tunnel

    def busy(self, seconds):
        """The number of replies, and replies per second."""
        if self.tls:  # wrk cannot open a tunnel
            return drive(*self[:3], CONNECTIONS, seconds, tls=self.tls)[:2]
        script = Path(__file__).with_name("writes.lua")
        command = [program("wrk"), "-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", "-s", script]
        command += [f"http://127.0.0.1:{self.port}", self.target, self.host, uuid.uuid4().hex]
        said = subprocess.check_output(command, text=True)
        replies, micros, errors = map(int, said.splitlines()[-1].split())
        assert not errors, said
        return replies, replies / micros * 1e6

    def latency(self, seconds):
        return drive(*self[:3], 1, seconds, tls=self.tls)[2]


def start_upstream(stack, *certificate):
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
    command = [sys.executable, "-m", "tests.benchmarks.load", str(listener.fileno()), *certificate]
    stack.enter_context(running(command, pass_fds=[listener.fileno()]))
    return f"127.0.0.1:{listener.getsockname()[1]}"


def start_all(stack, folder):
    """Returns the upstream, the ways to it, and lines about start-up."""
    ca, pem = certificates(folder)
    nginx = Nginx(stack, folder, pem)
    host, secure = f"127.0.0.1:{nginx.plain}", f"127.0.0.1:{nginx.secure}"

    def tunnelled(port, trusted):
        return Way(port, "/orders", secure, ssl.create_default_context(cafile=trusted))

    port, mitmdump = free_port(), Path(sys.executable).with_name("mitmdump")
    options = ["--listen-host=127.0.0.1", f"--listen-port={port}", f"--set=confdir={folder}"]
    options.append(f"--set=ssl_verify_upstream_trusted_ca={ca}")
    stack.enter_context(running([mitmdump, "--quiet", *options]))
    until(lambda: accepts(port))
    ways, notes = {BARE: Way(port, f"http://{host}/orders", host)}, []
    ways[BARE_TLS] = tunnelled(port, folder / "mitmproxy-ca-cert.pem")

    redis = stack.enter_context(RedisServer(folder / "redis"))
    policies = {"shop": (f"http://{host}", POLICY), "secure": (f"https://{secure}", POLICY)}
    for store, url in (("Redis", redis.url), ("SQLite", None)):
        proxy = Proxy(folder / store, policies, "--upstream-ca", ca, redis=url)
        started = time.perf_counter()
        stack.enter_context(proxy)
        took = time.perf_counter() - started
        notes.append(f"{store}: first start {took:.2f} s, {megabytes(proxy):.0f} MB")
        gateway, port = proxy.port("gateway"), proxy.port("proxy")
        ways[f"gateway, {store}"] = Way(gateway, "/shop/orders", host)
        ways[f"gateway, {store}, re-fetch"] = Way(gateway, "/shop/checked", host)
        ways[f"interceptor, {store}"] = Way(port, f"http://{host}/orders", host)
        ways[f"interceptor, {store}, TLS"] = tunnelled(port, proxy.home / "ca.pem")
    pair = Proxy(
        folder / "pair", policies, "--workers=2", redis=redis.url, home=folder / "Redis/home"
    )
    gateway = stack.enter_context(pair).port("gateway")
    ways["gateway, Redis, 2 workers"] = Way(gateway, "/shop/orders", host)
    return nginx, ways, notes


def megabytes(proxy):
    return sum(process.memory_info().rss for process in proxy.processes()) / 1e6


def ratio(measured, bases):
    ratios = [value / base for value, base in zip(measured, bases, strict=True)]
    return f"{statistics.median(ratios):5.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def checked_rate(nginx, way, seconds):
    """Every reply must stand for one write. wrk leaves with a call open on each connection."""
    before = nginx.writes
    replies, rate = way.busy(seconds)
    time.sleep(0.2)
    writes = nginx.writes - before
    assert 0 <= writes - replies <= CONNECTIONS, f"{replies} replies, but {writes} writes"
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--goals", action="store_true", help="only the paths that have one")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        nginx, ways, notes = start_all(stack, folder)
        ways = {name: ways[name] for name in WITH_GOALS} if options.goals else ways
        rates, latencies = ({name: [] for name in ways} for _ in range(2))
        for way in ways.values():  # to warm up
            drive(*way[:3], CONNECTIONS, 0.3, tls=way.tls)
        for _ in range(options.rounds):  # in turns, so that a noisy moment hits all alike
            for name, way in ways.items():
                latencies[name].append(way.latency(options.seconds / 8))
                rates[name].append(checked_rate(nginx, way, options.seconds))

        print(f"{'path':28} {'calls/s':>8}  ratio (range)  {'ms, 1 conn.':>14}  ratio (range)")
        for name in ways:
            bare = BARE_TLS if name.endswith("TLS") else BARE
            print(
                f"{name:28} {statistics.median(rates[name]):8.0f}"
                f"  {ratio(rates[name], rates[bare])}"
                f" {statistics.median(latencies[name]) * 1000:8.2f}"
                f"  {ratio(latencies[name], latencies[bare])}"
            )
        print("SQLite to Redis:", ratio(rates["gateway, SQLite"], rates["gateway, Redis"]))
        print(*notes, sep="\n", flush=True)


if __name__ == "__main__":
    main()
