"""The real stores, on a real event loop that runs only while the simulation stands still."""

import asyncio
import contextlib
import tempfile
from pathlib import Path

from checkvalve.store.redis import RedisStore
from checkvalve.store.sqlite import SqliteStore
from tests.faults.simulation.clock import EPOCH
from tests.support.redis_server import RedisServer

RETENTION = 7 * 86400.0
STORES = ("sqlite", "redis")
_STRETCH = 1000  # Redis expires keys on the real clock, which must not reach them on a slow machine


class _TimelessLoop(asyncio.SelectorEventLoop):
    """No timer is ever due, so a slow machine cannot add a store error that the seed lacks."""

    def time(self):
        return 0.0


class _OnVirtualTime:
    def clock(self):
        return 0.0

    def now(self):
        return EPOCH + self.clock()


class _Sqlite(_OnVirtualTime, SqliteStore):
    async def _sync(self):
        self._writer.commit()

    async def wipe(self):
        self._writer.execute("PRAGMA synchronous = OFF")
        self._writer.executescript("DELETE FROM entries; DELETE FROM members; DELETE FROM log;")

    async def age(self, key, seconds):
        pass  # its keys expire on the virtual clock


class _Redis(_OnVirtualTime, RedisStore):
    async def commit(self, ops):
        return await super().commit(list(map(_stretched, ops)))

    async def wipe(self):
        await self._batcher.submit(("FLUSHDB",))

    async def age(self, key, seconds):
        """A key with no time to live is left as it is."""
        name = f"{self._prefix}k:{key}"
        if (left := await self._batcher.submit(("PTTL", name))) >= 0:
            await self._batcher.submit(("PEXPIRE", name, left - int(seconds * _STRETCH * 1000)))


def _stretched(op):
    return op._replace(ttl=op.ttl * _STRETCH) if getattr(op, "ttl", None) else op


class Backend:
    def __init__(self, store, loop):
        self.store = store
        self._loop = loop

    def run(self, operation):
        """Runs one of the store's coroutines to its end."""
        virtual = asyncio._get_running_loop()
        asyncio._set_running_loop(None)
        try:
            return self._loop.run_until_complete(operation)
        finally:
            asyncio._set_running_loop(virtual)

    def query(self, operation):
        if not isinstance(self.store, SqliteStore):
            return self.run(operation)
        try:
            operation.send(None)  # its reads never suspend, and need no loop
        except StopIteration as done:
            return done.value
        raise RuntimeError("a SQLite read suspended")

    def reset(self, clock):
        self.store.clock = clock
        self.run(self.store.wipe())


@contextlib.contextmanager
def open_backend(name):
    with contextlib.ExitStack() as stack:
        memory = "/dev/shm" if Path("/dev/shm").is_dir() else None
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=memory)))
        if name == "redis":
            server = stack.enter_context(RedisServer(folder, "--appendonly", "no"))
            store = _Redis(server.url, RETENTION)
        else:
            store = _Sqlite(folder / "store.sqlite", RETENTION)
        backend = Backend(store, stack.enter_context(contextlib.closing(_TimelessLoop())))
        backend.run(store.open())
        try:
            yield backend
        finally:
            backend.run(store.close())
