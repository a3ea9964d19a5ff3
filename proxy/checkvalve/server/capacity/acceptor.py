"""Accepts all waiting connections at once.

uvloop takes one in each turn of its loop. Under load a turn is long, and a new client would wait
for seconds behind another's connections.
"""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Callable

_AT_ONCE = 256
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_REST = 0.1


class Acceptor:
    def __init__(self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        """It owns the listener from now on."""
        self._listener = listener
        self._protocol = protocol
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        listener.setblocking(False)
        self._listen()

    def _listen(self) -> None:
        if (descriptor := self._listener.fileno()) >= 0:
            self._loop.add_reader(descriptor, self._accept)

    def _accept(self) -> None:
        for _ in range(_AT_ONCE):
            try:
                connection, _ = self._listener.accept()
            except OSError as error:  # most often: no more are waiting
                if error.errno in _EXHAUSTED:
                    self._loop.remove_reader(self._listener.fileno())
                    self._loop.call_later(_REST, self._listen)
                return
            task = self._loop.create_task(self._open(connection))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _open(self, connection: socket.socket) -> None:
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(self._protocol, connection)
        except OSError:  # the client has left already
            with contextlib.suppress(OSError):
                connection.close()

    def close(self) -> None:
        if (descriptor := self._listener.fileno()) >= 0:
            self._loop.remove_reader(descriptor)
            self._listener.close()
