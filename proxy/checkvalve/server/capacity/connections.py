"""Connections that have no call open. Nobody knows whose they are, so the oldest make way."""

import asyncio
import time
from collections import OrderedDict

LONGEST_HEAD = 256 * 1024

_PATIENCE = 60.0
_ALL_HEADS = 32 * 1024 * 1024


class OpenConnections:
    """Closes connections: for a head that is too slow or too long, and to make room."""

    def __init__(self, capacity: int, patience: float = _PATIENCE) -> None:
        self._capacity = capacity
        self._patience = patience
        self._busy: set[asyncio.Transport] = set()
        self._idle: OrderedDict[asyncio.Transport, None] = OrderedDict()
        # Unfinished heads: when each began, and its size.
        self._heads: OrderedDict[asyncio.Transport, tuple[float, int]] = OrderedDict()
        self._size = 0

    def enter(self, connection: asyncio.Transport) -> None:
        self._idle[connection] = None
        if len(self._idle) + len(self._busy) > self._capacity:
            self._close(next(iter(self._idle)))

    def leave(self, connection: asyncio.Transport) -> None:
        self.head_ended(connection)
        self._idle.pop(connection, None)
        self._busy.discard(connection)

    def call_began(self, connection: asyncio.Transport) -> None:
        if connection in self._idle:
            del self._idle[connection]
            self._busy.add(connection)

    def call_ended(self, connection: asyncio.Transport) -> None:
        if connection in self._busy:
            self._busy.remove(connection)
            self._idle[connection] = None

    def head_grew(self, connection: asyncio.Transport, by: int) -> None:
        began, size = self._heads.get(connection) or (time.monotonic(), 0)
        self._heads[connection] = began, size + by
        self._size += by
        if size + by > LONGEST_HEAD:
            self._close(connection)
        while self._size > _ALL_HEADS:
            self._close(next(iter(self._heads)))

    def head_ended(self, connection: asyncio.Transport) -> None:
        if head := self._heads.pop(connection, None):
            self._size -= head[1]

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(self._patience / 10)
            too_old = time.monotonic() - self._patience
            for connection, (began, _) in list(self._heads.items()):
                if began < too_old and connection in self._idle:
                    self._close(connection)

    def _close(self, connection: asyncio.Transport) -> None:
        self.leave(connection)
        connection.abort()
