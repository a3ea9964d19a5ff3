"""How many guarded writes one Redis carries: python -m tests.benchmarks.one_redis

One machine cannot run enough gateways to fill a Redis. So this records what one gateway says to
Redis, and plays that back from many connections at once, each under a namespace of its own. The
versions in a commit come from the gateway, so each commit succeeds again, which is checked.
"""

import argparse
import asyncio
import contextlib
import tempfile
import time
from pathlib import Path

import hiredis
import psutil
import uvloop

from tests.benchmarks.guarded_write import POLICY, start_upstream
from tests.benchmarks.load import drive
from tests.faults.cluster import THIRDS, Cluster, slot_of
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.redis_server import RedisServer
from tests.support.waiting import accepts, until

RECORDED = "t0000"


async def record(port, redis, batches, enough):
    """Relays to Redis, and keeps each batch of commands, which ends with TIME."""

    async def pipe(source, sink, heard=lambda _: None):
        with contextlib.suppress(ConnectionError), contextlib.closing(sink):
            while data := await source.read(2**18):
                heard(data)
                sink.write(data)

    async def relay(reader, writer):
        parser, batch = hiredis.Reader(), []

        def heard(data):
            parser.feed(data)
            while command := parser.gets():
                batch.append(tuple(command))
                if command == [b"TIME"]:
                    batches.append(batch.copy())
                    batch.clear()

        answers, commands = await asyncio.open_connection("127.0.0.1", redis.port)
        await asyncio.gather(pipe(reader, commands, heard), pipe(answers, writer))

    async with await asyncio.start_server(relay, "127.0.0.1", port):
        await asyncio.to_thread(enough)


def recording(folder, calls):
    batches, port = [], free_port()
    with contextlib.ExitStack() as stack:
        host, redis = start_upstream(stack), stack.enter_context(RedisServer(folder / "redis"))

        def write():
            until(lambda: accepts(port))
            policies, url = {"shop": (f"http://{host}", POLICY)}, f"redis://127.0.0.1:{port}"
            with Proxy(folder, policies, "--namespace", RECORDED, redis=url) as proxy:
                drive(proxy.port("gateway"), "/shop/orders", host, 32, 3600, calls=calls)

        asyncio.run(record(port, redis, batches, write))
    return batches


async def play(port, batches):
    answers, commands = await asyncio.open_connection("127.0.0.1", port)
    parser = hiredis.Reader()
    for data, verbs, replicas in batches:
        commands.write(data)
        for verb in verbs:
            while (answer := parser.gets()) is False:
                parser.feed(await answers.read(2**18))
            assert verb != b"EVALSHA" or answer == 0, answer
            assert verb != b"WAIT" or answer == replicas, answer
            assert verb == b"CLIENT" or not isinstance(answer, Exception), answer
    commands.close()


def packed(batches, namespace, replicas):
    for recorded in batches:
        waits = replicas and any(command[0] == b"EVALSHA" for command in recorded)
        batch = [*recorded, *[(b"WAIT", replicas, 2000)] * bool(waits)]
        data = b"".join(map(hiredis.pack_command, batch))
        data = data.replace(f"checkvalve:{RECORDED}".encode(), f"checkvalve:{namespace}".encode())
        yield data, [command[0] for command in batch], replicas


def measure(label, server, batches, namespaces, calls, replicas=0):
    scripts = [list(packed(batches, name, replicas)) for name in namespaces]
    process, writes = psutil.Process(server.process.pid), calls * len(namespaces)

    async def play_all():
        await asyncio.gather(*(play(server.port, script) for script in scripts))

    empty, cpu = server.client.info()["used_memory"], sum(process.cpu_times()[:2])
    started = time.perf_counter()
    uvloop.run(play_all())
    took, cpu = time.perf_counter() - started, sum(process.cpu_times()[:2]) - cpu
    print(f"{label}: {writes / took:.0f} writes/s, {cpu / writes * 1e6:.0f} us of CPU each", end="")
    print(f", {cpu / took:.0%} of a core")
    if not replicas:
        full = server.client.info()["used_memory"]
        server.client.config_set("lazyfree-lazy-user-del", "no")  # Valkey would free them later
        server.client.delete(*server.client.scan_iter(count=10_000, _type="stream"))
        events = full - server.client.info()["used_memory"]
        print(
            f"  a write keeps {(full - empty) / writes:.0f} bytes, {events / writes:.0f} as events"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1000, help="recorded")
    parser.add_argument("--gateways", type=int, default=16, help="connections that play them")
    options = parser.parse_args()
    names = [f"t{n:04}" for n in range(10_000)]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        batches = recording(folder / "recording", options.calls)
        for program, sync in (
            ("redis-server", "everysec"),
            ("redis-server", "always"),
            ("valkey-server", "everysec"),
        ):
            label = f"{program}, appendfsync {sync}"
            with RedisServer(folder / label, "--appendfsync", sync, program=program) as server:
                measure(label, server, batches, names[: options.gateways], options.calls)
        with Cluster(folder / "cluster") as cluster:
            cluster.start()
            here = [name for name in names if slot_of(name) in THIRDS[0]][: options.gateways]
            measure("a shard with two replicas", cluster.primary, batches, here, options.calls, 2)


if __name__ == "__main__":
    main()
