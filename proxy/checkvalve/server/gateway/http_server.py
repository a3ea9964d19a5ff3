"""aiohttp's server, with bounds. Alone it takes any number of connections, however slow."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import cast

from aiohttp import web

from checkvalve.server.capacity.connections import OpenConnections
from checkvalve.server.gateway.aiohttp_private import expects_head, heads_read
from checkvalve.server.gateway.upstream import LONGEST_HEADER

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_READ_AHEAD = 64 * 1024


class HttpServer(web.Server):
    def __init__(self, handler: Handler, connections: OpenConnections) -> None:
        super().__init__(handler)
        self._open = connections

    def __call__(self) -> web.RequestHandler:
        return _Connection(self, self._open)


class _Connection(web.RequestHandler):
    def __init__(self, server: HttpServer, connections: OpenConnections) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            max_line_size=LONGEST_HEADER,
            max_field_size=LONGEST_HEADER,
            read_bufsize=_READ_AHEAD,
        )
        self._open = connections

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._socket = cast(asyncio.Transport, transport)
        self._open.enter(self._socket)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._open.leave(self._socket)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        heads, is_head = heads_read(self), expects_head(self)
        super().data_received(data)
        if heads_read(self) != heads:
            self._open.head_ended(self._socket)
        elif is_head and data.strip():
            self._open.head_grew(self._socket, len(data))
