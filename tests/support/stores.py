"""Looks into the store of a running or stopped proxy."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

from checkvalve.store.redis import RedisStore
from checkvalve.store.sqlite import SqliteStore
from tests.support.proxy import Proxy
from tests.support.waiting import until


def in_store(proxy, work):
    """Runs `work(store)` on a connection of its own."""

    if not isinstance(proxy, Proxy):
        return proxy.world.run(work(proxy.store))

    async def run():
        if "--redis" in proxy.args:
            store = RedisStore(proxy.args[proxy.args.index("--redis") + 1], 10**9)
        else:
            store = SqliteStore(proxy.home / "store.sqlite", 10**9)
        await store.open()
        try:
            return await work(store)
        finally:
            await store.close()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, run()).result()


def events(proxy, run=None):
    """The event log, oldest first."""

    async def read(store):
        found = []
        while page := await store.log(tag=run, beyond=found[-1].position if found else None):
            found += page
        return [json.loads(entry.value) for entry in found]

    return in_store(proxy, read)


def wait_for_calls(proxy, run, count):
    """A call is counted with its first commit, and so before it starts to wait for another."""

    def counted():
        (entry,) = in_store(proxy, lambda store: store.read([f"count:calls:{run}"]))
        return int(entry.value) if entry else 0

    until(lambda: counted() >= count)
