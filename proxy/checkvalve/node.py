"""One process's share of a server: a store, an engine, and the gateway in front of it."""

import asyncio
import contextlib
import socket
from collections import Counter
from typing import Any

from aiohttp import web

from checkvalve.backups.fence import CHECK_EVERY, FencedStore
from checkvalve.core.errors import CheckvalveError, UsageError
from checkvalve.core.proxies import Proxies, unfollowed_variables
from checkvalve.engine.admin.tokens import Tokens
from checkvalve.engine.build import Engine
from checkvalve.engine.recovery import Recovery
from checkvalve.engine.upstream.exchanges import Breakers
from checkvalve.home import Home
from checkvalve.policy.model import Policy
from checkvalve.server.capacity.acceptor import Acceptor
from checkvalve.server.capacity.admission import Admission
from checkvalve.server.capacity.connections import OpenConnections
from checkvalve.server.gateway.handler import Gateway
from checkvalve.server.gateway.http_server import HttpServer
from checkvalve.server.gateway.launching import Launching
from checkvalve.server.gateway.upstream import HttpUpstream, tls_context
from checkvalve.server.process.garbage import start_collecting
from checkvalve.server.process.listeners import make_room
from checkvalve.server.stdio.door import StdioDoor
from checkvalve.server.telemetry.calls import Spans, log_call, wants_spans
from checkvalve.server.telemetry.metrics import Tally
from checkvalve.settings import Settings
from checkvalve.store.base import Store
from checkvalve.store.sqlite import SqliteStore
from checkvalve.store.vault import Vault

# Under the 30 seconds that service managers allow. A call that takes longer becomes unknown.
DRAIN = 25.0
_DRAIN_STREAMS = 3.0  # those that only wait for news, and may never end
_LAST_EVENTS = 2.0  # for the reads that are cut off to be logged


def make_store(settings: Settings, home: Home) -> Store:
    if not settings.redis:
        if settings.namespace:
            raise UsageError("--namespace needs --redis; on SQLite, set another CHECKVALVE_HOME")
        return SqliteStore(home.database, settings.retention)
    from checkvalve.store.redis import RedisStore  # a fifth of a second that SQLite need not pay

    return RedisStore(settings.redis, settings.retention, settings.namespace)


class Node:
    def __init__(self, settings: Settings, home: Home, policy: Policy) -> None:
        self._settings = settings
        self._policy = policy
        self._home = home
        self.vault = Vault(home.secret_key())
        self._tls = tls_context(settings.upstream_ca)
        self.proxies = Proxies(settings.upstream_proxy)
        self.store = FencedStore(make_store(settings, home), home)
        self.tokens = Tokens(self.store, self.vault)
        self.warnings: list[str] = []
        self._tally = Tally()

    async def start(
        self, stack: contextlib.AsyncExitStack, sockets: dict[str, socket.socket], note_secret: str
    ) -> None:
        self.warnings = await self.store.open()
        stack.push_async_callback(self.store.close)
        await self.store.start(self.vault)
        if self.store.problem:
            self.warnings.insert(0, f"writes are refused: {self.store.problem}")
        upstream = self.upstream = HttpUpstream(self._tls, self.proxies, self._settings.upstream_ca)
        stack.push_async_callback(upstream.close)
        if not self._settings.upstream_proxy and (names := unfollowed_variables()):
            self.warnings.append(
                f"{names[0]} is set, but upstreams are reached directly; to follow it, "
                "add --upstream-proxy env"
            )
        has_models = any(api.transcript for api in self._policy.apis.values())
        if self._settings.dividing.conversations and not has_models:
            self.warnings.append(
                "no policy has a `transcript`, so no conversation is read; add the model's pack, "
                "such as --pack openai"
            )
        self._links = StdioDoor(upstream)
        bounds = self._settings.bounds
        self.engine = Engine(self._policy, self.store, self.vault, self._links, bounds)
        self._links.engine = self.engine
        self.engine.context.dividing = self._settings.dividing
        stack.push_async_callback(self.engine.context.background.stop, 0)
        self.engine.context.background.work_aside(stack)
        self._observe(stack)
        self.engine.chores.append((CHECK_EVERY, self.store.check))
        self.recovery = Recovery(self.engine)
        self.recovery.start()
        await self._listen(stack, sockets, note_secret)
        start_collecting()

    def _observe(self, stack: contextlib.AsyncExitStack) -> None:
        observers = self.engine.observers
        observers.append(self._tally)
        if self._settings.log_calls:
            observers.append(log_call)
        try:
            if wants_spans():
                observers.append(spans := Spans())
                stack.callback(spans.close)
        except CheckvalveError as error:  # under `run`, the variables may be meant for the agent
            self.warnings.append(f"OTEL_ variables are set, but no spans are sent: {error}")

    async def _listen(
        self, stack: contextlib.AsyncExitStack, sockets: dict[str, socket.socket], note_secret: str
    ) -> None:
        settings = self._settings
        calls, most_connections = make_room(settings.max_calls)
        if calls < settings.max_calls:
            self.warnings.append(f"`ulimit -Hn` leaves room for only {calls} open calls")
        self._admission = Admission(calls, settings.max_buffered, settings.max_body)
        connections = OpenConnections(most_connections)
        self.engine.context.background.spawn(connections.watch(), drain=False)
        required = self.tokens if settings.require_auth else None
        self._gateway = Gateway(
            self.engine,
            self.upstream,
            note_secret,
            required,
            self._admission,
            connections,
            self._links,
            Launching(self.engine.context, settings, self._home),
        )
        self._acceptors: dict[str, Acceptor] = {}
        for name, handler in (
            ("gateway", self._gateway.public),
            ("private", self._gateway.private),
        ):
            server = HttpServer(handler, connections)
            runner = web.ServerRunner(server, shutdown_timeout=0.1)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            self._acceptors[name] = Acceptor(sockets[name].dup(), server)
            stack.callback(self._acceptors[name].close)

    def report(self) -> dict[str, Any]:
        """For the metrics: what has happened since the last report."""
        overloads, self._admission.overloads = self._admission.overloads, 0
        breakers = self.engine.context.local(Breakers)
        trips, breakers.trips = dict(breakers.trips), Counter()
        counts = {"overloads": overloads, "open": self._gateway.active, "trips": trips}
        return {"calls": self._tally.take(), **counts}

    async def drain(self) -> None:
        """Takes no new connection, answers the parked ones, and lets calls in flight finish."""
        background = self.engine.context.background
        background.draining = True
        self._acceptors["gateway"].close()
        self.store.wake_all()
        loop = asyncio.get_running_loop()
        deadline = loop.time() + DRAIN
        streams_end, gateway = loop.time() + _DRAIN_STREAMS, self._gateway
        while loop.time() < deadline and gateway.active > (
            gateway.websockets if background.ends_streams else 0
        ):
            await asyncio.sleep(0.02)
            background.ends_streams = loop.time() > streams_end
            background.ends_reads = loop.time() > deadline - _LAST_EVENTS
        await background.stop(deadline - loop.time())
