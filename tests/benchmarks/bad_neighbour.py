"""A bystander's longest wait beside each costly request: python -m tests.benchmarks.bad_neighbour

Each input is sent at ten times its usual size, at its limit, and past it. The server may grow by
512 MB at most. The bystander makes one guarded write after another.
"""

import functools
import gzip
import itertools
import json
import resource
import tempfile
import threading
import time
from pathlib import Path

from tests.support.proxy import Proxy, verdict
from tests.support.upstream import Api

POLICY = r"""
loops: false
actions:
  note: {match: POST /note}
  each: {match: POST /each, rules: [{block: "args.items.map(i, i).exists(i, i < 0)"}]}
  query: {match: graphql things}
  checked:
    match: POST /checked
    schema:
      properties:
        mail: {pattern: '^([a-z0-9]+[._-]?)+@[a-z]+$'}
        ahead: {pattern: '^(?=a)(a|aa)+$'}
        unique: {uniqueItems: true}
        few: {maxItems: 10, items: {type: string}}
"""
CAP = 512 * 2**20
INPUTS = {
    "pattern": ("/checked", lambda n: {"mail": "a" * n}, (400, 16_000_000)),
    "look-ahead": ("/checked", lambda n: {"ahead": "a" * n + "b"}, (400, 16_000_000)),
    "uniqueItems": ("/checked", lambda n: {"unique": [{"n": i} for i in range(n)]}, (2000, 49_000)),
    "wrong items": ("/checked", lambda n: {"few": [1] * n}, (1000, 99_000, 250_000)),
    "empty objects": ("/checked", lambda n: {"any": [{}] * n}, (1000, 49_000, 2_000_000)),
    "rule on a list": ("/each", lambda n: {"items": [1] * n}, (1000, 1500, 10_000)),
    "GraphQL fields": (
        "/graphql",
        lambda n: {"query": "{things {" + " ".join(f"f{i}" for i in range(n)) + "}}"},
        (1000, 49_000, 50_000),
    ),
}
NUMBERS = itertools.count()


def beside(proxy, work):
    """The work's result and seconds, the bystander's longest wait, and the growth of memory."""
    agent, server = proxy.agent(name="bystander"), proxy.processes()[0]
    waits, sizes, done = [], [server.memory_info().rss], threading.Event()

    def stand_by():
        while not (waits and done.is_set()):
            began = time.perf_counter()
            agent.post("/note", json={"n": next(NUMBERS)}).raise_for_status()
            waits.append(time.perf_counter() - began)
            sizes.append(server.memory_info().rss)

    (thread := threading.Thread(target=stand_by)).start()
    began = time.perf_counter()
    result, took = work(), time.perf_counter() - began
    done.set()
    thread.join()
    return result, took, max(waits), (max(sizes) - sizes[0]) / 2**20


def main():
    headers = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
    with (
        tempfile.TemporaryDirectory() as folder,
        Api() as api,
        Proxy(Path(folder), {"shop": (api.url, POLICY)}) as proxy,
    ):
        server, agent = proxy.processes()[0], proxy.agent(timeout=120)
        agent.post("/graphql", json={"query": "{things}"})  # loads what is loaded late
        server.rlimit(resource.RLIMIT_DATA, (server.memory_info().data + CAP,) * 2)
        beside(proxy, lambda: time.sleep(0.5))  # warms the server up
        _, _, alone, _ = beside(proxy, lambda: time.sleep(1))
        print(f"the bystander alone waits up to {alone * 1000:.0f} ms")
        for name, (path, make, sizes) in INPUTS.items():
            for size in sizes:
                body = gzip.compress(json.dumps(make(size)).encode())
                send = functools.partial(agent.post, path, content=body, headers=headers)
                reply, took, wait, grown = beside(proxy, send)
                print(
                    f"{name:15}{size:>11,}  {verdict(reply):12}{took * 1000:6.0f} ms"
                    f"  bystander {wait * 1000:4.0f} ms ({wait / alone:4.1f}x)  +{grown:.0f} MB"
                )


if __name__ == "__main__":
    main()
