"""What a guarded write costs the store, also a full one: python -m tests.benchmarks.store_cost"""

import argparse
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from tests.benchmarks.guarded_write import POLICY, ratio, start_upstream
from tests.benchmarks.load import drive
from tests.support.proxy import Proxy
from tests.support.redis_server import RedisServer

COUNTERS = ("total_reads_processed", "total_net_input_bytes", "total_net_output_bytes")


class Server:
    def __init__(self, stack, folder, host, store):
        self.redis = (
            stack.enter_context(RedisServer(folder / "redis")) if store == "Redis" else None
        )
        url = self.redis and self.redis.url
        policies = {"shop": (f"http://{host}", POLICY)}
        proxy = stack.enter_context(Proxy(folder, policies, "--max-holds=1000000", redis=url))
        self._path = proxy.port("gateway"), "/shop/orders", host
        pids = [proxy.process.pid, *([self.redis.process.pid] if self.redis else [])]
        self._processes = list(map(psutil.Process, pids))

    def write(self, calls, connections=32, **how):
        return drive(*self._path, connections, 3600, calls=calls, **how)

    def cpu_per_call(self, calls):
        """Microseconds, of the gateway and then of Redis."""
        before = [sum(process.cpu_times()[:2]) for process in self._processes]
        self.write(calls)
        after = [sum(process.cpu_times()[:2]) for process in self._processes]
        return [(end - start) / calls * 1e6 for start, end in zip(before, after, strict=True)]

    def counted(self, work, names):
        before, started = self.redis.client.info(), time.perf_counter()
        work()
        after = self.redis.client.info()
        return [after[name] - before[name] for name in names], time.perf_counter() - started


def redis_figures(server, calls):
    server.write(500)
    (idle,), quiet = server.counted(lambda: time.sleep(5), COUNTERS[:1])
    (reads,), took = server.counted(lambda: server.write(calls, 1), COUNTERS[:1])
    print(f"round trips for a write, on one connection: {reads / calls:.2f}", end="")
    print(f" ({(reads - idle * took / quiet) / calls:.2f} without what an idle server makes)")
    names = (*COUNTERS, "used_memory", "aof_current_size")
    costs = []
    counts, _ = server.counted(lambda: costs.extend(server.cpu_per_call(5 * calls)), names)
    reads, sent, got, kept, aof = (count / (5 * calls) for count in counts)
    print(f"on 32 connections: {reads:.2f} round trips; {sent:.0f} bytes in, {got:.0f} out")
    print(f"  {kept:.0f} bytes of memory, {aof:.0f} of AOF")
    print(f"  CPU: gateway {costs[0]:.0f} us, Redis {costs[1]:.0f} us")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stored", type=int, default=3000, help="records and runs, at first")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    calls = options.stored // 10  # so that the rounds themselves add little
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        host = start_upstream(stack)
        with contextlib.ExitStack() as own:
            redis_figures(Server(own, folder / "figures", host, "Redis"), options.stored // 2)
        for store in ("Redis", "SQLite"):
            with contextlib.ExitStack() as own:
                servers, costs = [], ([], [])
                for times in (1, 10):
                    servers.append(Server(own, folder / f"{store}{times}", host, store))
                    servers[-1].write(times * options.stored, runs=True)
                    servers[-1].write(times * options.stored // 3, held=True)
                time.sleep(3)  # for the log's seals to catch up
                for _ in range(options.rounds):
                    for server, cost in zip(servers, costs, strict=True):
                        cost.append(sum(server.cpu_per_call(calls)))
            small, large = map(statistics.median, costs)
            print(f"{store}, ten times the records, runs and open holds:", end="")
            print(f" {small:.0f} us -> {large:.0f} us of CPU a call, {ratio(*reversed(costs))}")


if __name__ == "__main__":
    main()
