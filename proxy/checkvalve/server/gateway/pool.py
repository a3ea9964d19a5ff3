"""Keeps connections to upstreams warm, without sending a write on one that is about to close.

A request that crosses the host's closing of an idle connection gets no reply, and such a write is
unknown. So a connection that has been used takes a write for one second only: no common server
closes one that early. After that it takes only reads, which can be sent again.

For a write after a pause there is a *spare*: a connection that was opened ahead of time, and has
never been used. A server that reloads closes its idle connections, but waits for the first request
on a new one. How long a host waits is learnt from the spares that nobody took, and a write gets
only one that is well short of that.
"""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any

from aiohttp.connector import Connection

FRESH = 1.0
LONGEST_IDLE = 45.0  # routers forget a quiet connection without a word, but not this early
WARM_FOR = 120.0  # after a host's last request
_LOOK_EVERY = 0.25
_PAUSE = 0.5  # a host that is busier has fresh connections, and needs no spare
_WORTH_RENEWING = 2.0
_SLOW_TO_CONNECT = 3.0
_MOST_OLD = 8
_MOST_WARM_HOSTS = 128

Opener = Callable[[], Awaitable[Connection]]


@dataclass(slots=True)
class _Idle:
    connection: Connection
    since: float
    seen_at_age: float = 0.0  # when it was last found open

    @property
    def is_open(self) -> bool:
        """Some servers send a 408 before they close."""
        protocol = self.connection.protocol
        return protocol is not None and protocol.is_connected() and not protocol.should_close


class Host:
    """The idle connections to one host, the newest last, and what they have shown of it."""

    def __init__(self, is_warm: bool, opener: Opener | None) -> None:
        self._now = asyncio.get_running_loop().time
        self._is_warm, self._opener = is_warm, opener
        self._used: list[_Idle] = []
        self._spares: list[_Idle] = []
        self._connecting: list[float] = []  # since when
        self._opening: asyncio.Task[None] | None = None
        self._active_at = self._now()
        self._kept_at = self._opened_at = -math.inf  # a connection after its reply; a spare
        self._handshake = 0.0
        self._lasted = 0.0  # the longest that a spare has stayed open
        self._closed_at = math.inf  # the least age at which one was closed
        self._is_closed = False

    @property
    def _safe_age(self) -> float:
        """Of a spare. Servers' timers are coarse, and the request has yet to travel."""
        return max(FRESH, 0.8 * min(self._lasted, self._closed_at) - 1 - self._handshake)

    def take(self, is_read: bool) -> Connection | None:
        now = self._active_at = self._now()
        oldest = LONGEST_IDLE if is_read and self._is_warm else FRESH
        while self._used and now - self._used[-1].since <= oldest:
            if (idle := self._used.pop()).is_open:
                return idle.connection
            idle.connection.close()
        spare = self._spares[-1] if self._spares else None
        if spare and spare.is_open and now - spare.since <= self._safe_age:
            return self._spares.pop().connection
        return None

    async def connect(self, connecting: Awaitable[Connection]) -> Connection:
        self._connecting.append(began := self._now())
        try:
            connection = await connecting
        finally:
            self._connecting.remove(began)
        self._handshake = self._now() - began
        return connection

    def give_back(self, connection: Connection) -> None:
        idle = _Idle(connection, self._now())
        if idle.is_open and not self._is_closed:
            self._used.append(idle)
            self._active_at = self._kept_at = idle.since
        else:
            connection.close()

    def look(self) -> bool:
        """Closes what is too old, and opens a spare. False once there is nothing left to keep."""
        now = self._now()
        if self._connecting and now - self._connecting[0] > _SLOW_TO_CONNECT:
            # A server that takes one connection at a time may be waiting on one of ours.
            self._is_warm = False
        oldest = LONGEST_IDLE if self._is_warm else FRESH
        for spare in self._spares:
            if spare.is_open:
                # One look behind, as after a pause of this process a close may yet be unread.
                self._lasted = max(self._lasted, spare.seen_at_age)
                spare.seen_at_age = now - spare.since
            else:
                self._closed_at = min(self._closed_at, spare.seen_at_age)
        self._spares = _keep(self._spares, now - oldest)
        surplus, newest = self._used[:-_MOST_OLD], self._used[-_MOST_OLD:]
        self._used = _keep(surplus, now - FRESH) + _keep(newest, now - oldest)
        if self._opener and self._needs_spare(now):
            self._opened_at = now
            self._opening = asyncio.create_task(self._open_spare(self._opener))
        return now - self._active_at < WARM_FOR or bool(self._connecting)

    def _needs_spare(self, now: float) -> bool:
        if not self._is_warm or self._connecting or not _PAUSE <= now - self._kept_at < WARM_FOR:
            return False
        left = self._safe_age - (now - self._spares[-1].since) if self._spares else 0.0
        if left > self._handshake + _LOOK_EVERY:
            return False
        # One after each request. More only where they last, and not for a host that is down.
        may_renew = bool(self._spares) and now - self._opened_at >= _WORTH_RENEWING
        return self._opened_at < self._kept_at or (may_renew and self._safe_age >= _WORTH_RENEWING)

    async def _open_spare(self, opener: Opener) -> None:
        with contextlib.suppress(Exception):  # the next request connects, and says what is wrong
            connection = await self.connect(opener())
            self._spares.append(_Idle(connection, self._now()))

    def close(self) -> None:
        self._is_closed = True
        if self._opening:
            self._opening.cancel()
        self._used = self._spares = _keep([*self._used, *self._spares], math.inf)


def _keep(connections: list[_Idle], since: float) -> list[_Idle]:
    """Closes the others."""
    kept = []
    for idle in connections:
        if idle.since >= since and idle.is_open:
            kept.append(idle)
        else:
            idle.connection.close()
    return kept


class Pool:
    def __init__(self) -> None:
        self.hosts: dict[Hashable, Host] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add(self, key: Hashable, is_warm: bool, opener: Opener | None) -> Host:
        """A host that is not warm keeps only fresh connections. With no opener it has no spare."""
        host = self.hosts[key] = Host(is_warm and len(self.hosts) < _MOST_WARM_HOSTS, opener)
        if self._timer is None:
            self._look_later()
        return host

    def _look_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_LOOK_EVERY, self._look)

    def _look(self) -> None:
        self._timer = None
        for key in [key for key, host in self.hosts.items() if not host.look()]:
            self.hosts.pop(key).close()
        if self.hosts:
            self._look_later()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        while self.hosts:
            self.hosts.popitem()[1].close()


class Lent:
    """Stands in for aiohttp's connection during one request, so that it comes back to us."""

    def __init__(self, connection: Connection, host: Host) -> None:
        self._connection, self._host = connection, host
        self.protocol = connection.protocol

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)

    def release(self) -> None:
        if self.protocol is not None:
            self.protocol = None
            self._host.give_back(self._connection)

    def close(self) -> None:
        if self.protocol is not None:
            self.protocol = None
            self._connection.close()
