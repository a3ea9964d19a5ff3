"""What `mcp run` adds to a call, and how long it takes to start. The paths take turns."""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.proxy import Proxy
from tests.support.redis_server import RedisServer
from tests.support.stdio import Client, lines_of, notes, wrapped

POLICY = """
actions:
  echo: {match: mcp echo, effect: read}
  pay:
    match: mcp pay
    schema: {required: [amount], properties: {amount: {type: integer}}}
    rules: [{block: args.amount < 0}, {hold: args.amount > 1000000}]
"""
ROUNDS, CALLS = 5, 150


def timed(work, *args, **options):
    started = time.perf_counter()
    result = work(*args, **options)
    return result, (time.perf_counter() - started) * 1000


def main():
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = stack.enter_context(RedisServer(root / "redis-server"))
        clients, starts, times = {}, {}, {}
        for path, url in ("direct", None), ("SQLite", None), ("Redis", redis.url):
            (folder := root / path).mkdir()
            command = notes(folder)
            if path != "direct":
                stack.enter_context(Proxy(folder, {"notes": ("stdio", POLICY)}, redis=url))
                command = wrapped("notes", command)
            client, starts[path] = timed(Client, command, folder / "home")
            clients[path] = stack.enter_context(client)
        for turn in range(ROUNDS):
            for path, client in clients.items():
                for tool in "echo", "pay":
                    amounts = range(turn * CALLS, (turn + 1) * CALLS)
                    each = [timed(client.call, tool, amount=amount)[1] for amount in amounts]
                    times.setdefault((path, tool), []).append(statistics.median(each))
        for path in clients:
            assert len(lines_of(root / path / "effects")) == ROUNDS * CALLS
            print(f"{path}: ready in {starts[path]:.0f} ms")
            for tool, kind in ("echo", "read"), ("pay", "write"):
                own, direct = times[path, tool], statistics.median(times["direct", tool])
                median, spread = statistics.median(own), f"{min(own):.2f} to {max(own):.2f}"
                print(f"  {kind}: {median:.2f} ms ({spread}), {median - direct:.2f} ms more")


if __name__ == "__main__":
    main()
