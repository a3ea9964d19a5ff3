"""Memory, idle and under pressure: python -m tests.benchmarks.memory [--minutes 10]

Each figure covers all of a server's processes. PSS counts a shared page once; RSS for each.
"""

import argparse
import asyncio
import contextlib
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from aiohttp import web

from checkvalve.server.process.listeners import make_room
from tests.benchmarks.load import drive
from tests.support.proxy import Proxy, verdict
from tests.support.redis_server import RedisServer
from tests.support.upstream import Api
from tests.support.waiting import until

POLICY = """
holds: {wait: 10m}
actions:
  order:
    match: POST /orders
    rules: [{hold: args.amount > 10000}]
  export: {match: POST /export}
"""
DOORS = ("gateway", "proxy")


def megabytes(proxy):
    """RSS and PSS."""
    sizes = [process.memory_full_info() for process in proxy.processes()]
    return [sum(getattr(s, kind, s.rss) for s in sizes) / 1e6 for kind in ("rss", "pss")]


def report(what, sizes, remark=""):
    print(f"{what:52} {sizes[0]:5.0f} MB RSS {sizes[1]:5.0f} MB PSS  {remark}", flush=True)


def open_calls(proxy):
    lines = proxy.admin.get("/metrics").text.splitlines()
    return next(float(x.split()[1]) for x in lines if x.startswith("checkvalve_open_calls"))


def target(proxy, door, path, api="shop"):
    return f"/{api}{path}" if door == "gateway" else proxy.upstreams[api] + path


def post(proxy, door, path, api="shop", **fields):
    """A connection of the noisy agent, with its request sent."""
    body = json.dumps({"order": uuid.uuid4().hex, **fields})
    connection = socket.create_connection(("127.0.0.1", proxy.port(door)), 60)
    connection.sendall(
        f"POST {target(proxy, door, path, api)} HTTP/1.1\r\n"
        f"Host: {proxy.upstreams[api].partition('//')[2]}\r\n"
        "Checkvalve-Agent: noisy\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    return connection


def quiet_latency(proxy, door):
    """The median of another agent's writes."""
    times, end = [], time.monotonic() + 3
    with proxy.agent(door, name="quiet") as agent:
        while time.monotonic() < end:
            reply = agent.post("/orders", json={"order": uuid.uuid4().hex, "amount": 1})
            assert verdict(reply) == "allowed", reply.text
            times.append(reply.elapsed.total_seconds())
    return f"another agent's write: {statistics.median(times) * 1000:.1f} ms (of {len(times)})"


def parked(proxy, door, count):
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(post(proxy, door, "/orders", amount=99999))
        until(lambda: time.sleep(1) or open_calls(proxy) == count, 300)
        until(lambda: len(proxy.queue()) == count)
        report(f"{count} parked at the {door}", megabytes(proxy), quiet_latency(proxy, door))


def flooded(proxy, door, count):
    host = proxy.upstreams["shop"].partition("//")[2]
    with ProcessPoolExecutor(1, get_context("spawn")) as other:
        flood = other.submit(
            drive, proxy.port(door), target(proxy, door, "/orders"), host, count, 25
        )
        time.sleep(12)  # for all of them to be accepted
        remark = f"{quiet_latency(proxy, door)}; {open_calls(proxy):.0f} calls open"
        report(f"{count} busy connections at the {door}", megabytes(proxy), remark)
        print(f"  their own writes: {flood.result()[2] * 1000:.0f} ms")


async def endless(request):
    response = web.StreamResponse()
    await response.prepare(request)
    with contextlib.suppress(ConnectionError):
        while True:
            await response.write(b"x" * 65536)
            await asyncio.sleep(0)
    return response


def streams(proxy, door, count):
    """The readers take turns, so that every reply grows alike."""
    with contextlib.ExitStack() as stack:
        readers = [stack.enter_context(post(proxy, door, "/export", "files")) for _ in range(count)]
        peak, taken, end = megabytes(proxy), 0, time.monotonic() + 10
        while time.monotonic() < end:
            for reader in readers * 4:
                reader.setblocking(False)
                with contextlib.suppress(BlockingIOError):
                    taken += len(reader.recv(2**18))
            peak = max(peak, megabytes(proxy))
        remark = f"{quiet_latency(proxy, door)}; {taken / 1e6:.0f} MB read"
        report(f"{count} endless replies to writes at the {door}, peak", peak, remark)


def soak(proxy, minutes):
    host, samples, calls = proxy.upstreams["shop"].partition("//")[2], [], 0
    for tenth in range(1, 11):
        for door in DOORS:
            calls += drive(proxy.port(door), target(proxy, door, "/orders"), host, 32, minutes * 3)[
                0
            ]
        samples.append(megabytes(proxy))
        report(f"soak, after {minutes * tenth / 10:g} minutes", samples[-1], f"{calls} calls")
    print(f"RSS grew by {samples[-1][0] - samples[4][0]:+.1f} MB in the soak's second half")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parked", type=int, default=2000, help="connections")
    parser.add_argument("--minutes", type=float, default=10, help="of the soak; 0 for none")
    parser.add_argument("--store", choices=["redis", "sqlite"], default="redis")
    options = parser.parse_args()
    make_room(options.parked)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=4096))
        command = [sys.executable, "-m", "tests.benchmarks.load", str(listener.fileno())]
        upstream = stack.enter_context(subprocess.Popen(command, pass_fds=[listener.fileno()]))
        stack.callback(upstream.kill)
        files = stack.enter_context(Api())
        files.handlers["/export"] = endless
        shop = f"http://127.0.0.1:{listener.getsockname()[1]}"
        policies = {"shop": (shop, POLICY), "files": (files.url, POLICY)}

        @contextlib.contextmanager
        def fresh():
            own = Path(tempfile.mkdtemp(dir=folder))
            with contextlib.ExitStack() as parts:
                redis = options.store == "redis" and parts.enter_context(RedisServer(own / "r")).url
                yield parts.enter_context(Proxy(own, policies, redis=redis))

        with fresh() as proxy:
            report("idle", megabytes(proxy), quiet_latency(proxy, "gateway"))
        for case, share in ((parked, 1), (flooded, 2), (streams, 20)):
            for door in DOORS:
                with fresh() as proxy:
                    case(proxy, door, max(1, options.parked // share))
        if options.minutes:
            with fresh() as proxy:
                soak(proxy, options.minutes)


if __name__ == "__main__":
    main()
