"""trace, export, verify and replay on a log of 10,000 events and on one of 1,000,000.

    python -m tests.benchmarks.large_log [--events N] [--redis]

A real server handles one run of 100 calls. Its events are then stored again and again under other
ids, signed and sealed, with the traced run's own spread over the whole log.
"""

import argparse
import asyncio
import contextlib
import json
import os
import pty
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from checkvalve.core.values import compact
from checkvalve.eventlog import events
from checkvalve.eventlog.seals import Sealer
from checkvalve.home import Home
from checkvalve.store.base import Append
from checkvalve.store.redis import RedisStore
from checkvalve.store.sqlite import SqliteStore
from checkvalve.store.vault import Vault
from tests.commands.history.commands import exported
from tests.support.proxy import CHECKVALVE, Proxy, clean_environment
from tests.support.redis_server import RedisServer
from tests.support.upstream import Api
from tests.support.waiting import until

POLICY = """
resources:
  charge: {read: "GET /charges/{id}", watch: [refunded]}
actions:
  refund:
    match: POST /refunds
    state: {charge: charge(args.charge)}
    vars: {left: state.charge.amount - state.charge.refunded}
    rules: [{block: args.amount > vars.left}, {hold: args.amount > 500}]
limits:
  daily: {sum: args.amount, max: 1000000, window: 24h}
"""
SMALL, MOST_MB, MOST_RATIO = 10_000, 150, 2
# A child's peak starts at its parent's size, so a small process stands in between.
PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[2:], check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=open(sys.argv[1], 'w'))"
)


def record_a_run(folder, policies, api):
    with Proxy(folder, policies) as proxy:
        agent = proxy.agent(run="traced")
        for n in range(50):
            api.records[f"/charges/ch_{n}"] = {"id": f"ch_{n}", "amount": 1000, "refunded": 0}
            agent.get(f"/charges/ch_{n}")
            agent.post("/refunds", json={"charge": f"ch_{n}", "amount": 10 * n + 1})
        return until(lambda: len(found := exported(proxy.home, "--run=traced")) == 150 and found)


def stored(event, run, call):
    now = time.time()
    event = {k: v for k, v in event.items() if k != "position"}
    value = compact({**event, "at": now, "run": run, "call": call}).encode()
    is_first = event["kind"] != "applied"
    mark = (events.bookmark(call), f"{int(now)} {run}".encode()) if is_first else None
    return Append(value, run, mark)


async def fill(home, redis, sample, size):
    home.create()
    store = RedisStore(redis, 30 * 86400) if redis else SqliteStore(home.database, 30 * 86400)
    vault = Vault(home.secret_key())
    await store.open()
    await vault.check_against(store)
    sealer, gap, ops = Sealer(store, vault, store.signer), size // len(sample), []
    for n in range(size):
        if n % gap == 0 and n // gap < len(sample):
            ops.append(stored(sample[n // gap], "traced", sample[n // gap]["call"]))
        else:
            copy, at = divmod(n, len(sample))
            ops.append(stored(sample[at], f"run-{copy}", f"{sample[at]['call'][:12]}{copy:06x}"))
        if len(ops) == 2000 or n == size - 1:
            await store.commit(ops)
            await sealer.seal()
            ops = []
    await store.close()


def median_ms(work, times):
    def once():
        began = time.perf_counter()
        work()
        return (time.perf_counter() - began) * 1000

    return statistics.median(once() for _ in range(times))


def trace_times(proxy, call):
    def command():
        assert len(json.loads(proxy.cli("trace", "traced", "--json").stdout)) == 100

    def ask(name):
        return lambda: proxy.admin.get(f"/v1/trace/{name}").raise_for_status()

    return {
        "trace RUN, the command": median_ms(command, 5),
        "trace RUN, the admin API": median_ms(ask("traced"), 25),
        "trace ID, the admin API": median_ms(ask(call), 25),
    }


def on_a_terminal(proxy, args, server=None):
    """Seconds, the command's peak in MB, the server's, and whether a progress bar was drawn."""
    screen, terminal = pty.openpty()
    peak, drawn, server_peak, last = proxy.folder / "peak", False, 0, b""
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-c", PEAK, peak, *CHECKVALVE, *args],
        env=clean_environment(proxy.home, TERM="xterm"),
        stdout=subprocess.DEVNULL,
        stderr=terminal,
    )
    os.close(terminal)
    with contextlib.suppress(OSError):  # which is how a terminal ends
        while shown := os.read(screen, 2**16):
            last = (last + shown)[-2000:]
            drawn |= "━".encode() in shown
            server_peak = max(server_peak, server.memory_info().rss if server else 0)
    os.close(screen)
    assert process.wait() == 0, last.decode(errors="replace")
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - began, int(peak.read_text()) * unit / 1e6, server_peak / 1e6, drawn


def whole_log(proxy, redis):
    """Says whether every command kept within its memory and drew its bar."""
    stricter = proxy.folder / "stricter.yaml"
    stricter.write_text((proxy.folder / "policies/shop.yaml").read_text().replace("> 500", "> 400"))
    commands = [["log", "export"], ["log", "verify"], ["replay", f"--policies={stricter}"]]
    met = True
    for way, server in (("through the server", psutil.Process(proxy.process.pid)), ("alone", None)):
        if not server:
            proxy.stop()
        for args in commands:
            direct = [f"--redis={redis}"] if redis and not server else []
            seconds, peak, server_peak, drawn = on_a_terminal(proxy, args + direct, server)
            met &= drawn and peak < MOST_MB
            name = f"{args[1] if args[0] == 'log' else args[0]}, {way}"
            beside = f"; the server {server_peak:.0f} MB" if server else ""
            bar = "a progress bar" if drawn else "NO progress bar"
            print(f"{name:28}{seconds:7.1f} s {peak:5.0f} MB{beside}; {bar}", flush=True)
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--redis", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, Api() as api, contextlib.ExitStack() as stack:
        policies, proxies = {"shop": (api.url, POLICY)}, []
        sample = record_a_run(Path(temporary, "sample"), policies, api)
        for name, size in (("small", SMALL), ("large", options.events)):
            folder = Path(temporary, name)
            redis = stack.enter_context(RedisServer(folder)).url if options.redis else None
            asyncio.run(fill(Home(folder / "home"), redis, sample, size))
            proxies.append(stack.enter_context(Proxy(folder, policies, redis=redis)))
        # In turns, so that a noisy moment hits both alike.
        rounds = [[trace_times(proxy, sample[76]["call"]) for proxy in proxies] for _ in range(3)]
        print(f"{size:,} events in {'Redis' if redis else 'SQLite'}")
        met = whole_log(proxies[1], redis)
    small, large = (
        {name: statistics.median(times[name] for times in side) for name in side[0]}
        for side in zip(*rounds, strict=True)
    )
    for name in small:
        ratio = large[name] / small[name]
        met &= ratio <= MOST_RATIO
        print(f"{name:28}{large[name]:7.1f} ms; {small[name]:.1f} ms with {SMALL:,}; {ratio:.2f}x")
    print(f"Goals ({MOST_RATIO}x, {MOST_MB} MB, a progress bar): {'met' if met else 'MISSED'}")
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
