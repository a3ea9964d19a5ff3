"""Replicas that share a store, and the harm that tests do to them."""

import asyncio
import contextlib
import resource
import sqlite3
import threading
from concurrent.futures import Future

import psutil
import pytest

from checkvalve.engine.state import keys
from checkvalve.store.redis import RedisStore
from checkvalve.store.sqlite import SqliteStore
from tests.support.proxy import Proxy
from tests.support.stores import events
from tests.support.waiting import until

SECRET = "one secret for all replicas"
PATIENCE = 60  # several leases, for a busy machine

only_redis = pytest.mark.parametrize("fleet", ["redis"], indirect=True)
only_sqlite = pytest.mark.parametrize("fleet", ["sqlite"], indirect=True)


class Fleet(contextlib.ExitStack):
    def __init__(self, folder, api, policy, redis=None):
        super().__init__()
        self.folder = folder
        self.redis = redis
        self.url = redis and redis.url
        self.database = folder / "home" / "store.sqlite"
        self._policies = {"shop": (api.url, policy)}
        self._made = 0

    def make(self, *args, secret=SECRET):
        """On Redis, replicas have nothing else in common but the secret."""
        self._made += 1
        return Proxy(
            self.folder / f"replica-{self._made}",
            self._policies,
            *args,
            redis=self.url,
            home=None if self.url else self.database.parent,
            CHECKVALVE_SECRET_KEY=secret,
        )

    def start(self, *args):
        return self.enter_context(self.make(*args))

    def start_two(self):
        starting = [meanwhile(self.make().start) for _ in "ab"]
        for future in starting:
            if not future.exception():
                self.push(future.result())
        return [future.result() for future in starting]

    def refusal(self, **options):
        """What a server says that must not start."""
        proxy = self.make(**options)
        ports = [f"--{name}-port=0" for name in ("proxy", "gateway", "admin")]
        policies = proxy.folder / "policies"
        ended = proxy.cli("serve", "--policies", policies, *ports, *proxy.args, **proxy.env)
        said = ended.stdout + ended.stderr
        assert ended.returncode == 1 and "Traceback" not in said, said
        return said

    def in_store(self, work, retention=10**9):
        async def run():
            store = (
                RedisStore(self.url, retention)
                if self.url
                else SqliteStore(self.database, retention)
            )
            await store.open()
            try:
                return await work(store)
            finally:
                await store.close()

        return asyncio.run(run())

    def wait_for_calls(self, run, count):
        """A retry is counted when it joins the first call, before it starts to wait."""
        key = keys.run_count(run, "calls")

        def counted():
            (entry,) = self.in_store(lambda store: store.read([key]))
            return int(entry.value) if entry else 0

        until(lambda: counted() == count)

    def pause(self, process):
        """Never inside a SQLite transaction, where it would lock the others out."""
        with contextlib.ExitStack() as stack:
            if not self.url:
                stack.enter_context(self.locked_database())
            process.suspend()
            until(lambda: process.status() == psutil.STATUS_STOPPED)

    @contextlib.contextmanager
    def locked_database(self):
        with contextlib.closing(sqlite3.connect(self.database, PATIENCE)) as database:
            database.execute("BEGIN IMMEDIATE")
            yield

    @contextlib.contextmanager
    def full_store(self, proxy, room=0):
        if self.redis:
            used = self.redis.client.info("memory")["used_memory"]
            self.redis.client.config_set("maxmemory", used + room if room else 1)
            yield
            self.redis.client.config_set("maxmemory", 0)
        else:
            main = proxy.processes()[0]
            before = main.rlimit(resource.RLIMIT_FSIZE)
            size = self.database.with_name("store.sqlite-wal").stat().st_size
            main.rlimit(resource.RLIMIT_FSIZE, (size + room, before[1]))
            yield
            if main.is_running():
                main.rlimit(resource.RLIMIT_FSIZE, before)


def meanwhile(work, *args, **options):
    """Unlike a pool's, this thread cannot keep a failed test from ending."""
    future = Future()

    def run():
        try:
            future.set_result(work(*args, **options))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def caught(gate, work, *args, **options):
    """Starts a request, and returns once the upstream has it at the gate."""
    future = meanwhile(work, *args, **options)
    gate.wait_until_reached()
    return future


def same_agent(agent, proxy):
    return proxy.agent(run=agent.run, key=agent.key, timeout=PATIENCE)


def children(proxy, role):
    found = []
    for process in proxy.processes()[1:]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.cmdline()[-1:] == [role]:
                found.append(process)
    return found


def is_ready(proxy):
    return proxy.admin.get("/readyz").status_code == 200


def history(proxy, call):
    return [event["kind"] for event in events(proxy) if event["call"] == call]
