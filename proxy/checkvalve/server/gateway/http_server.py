"""aiohttp's server, with a lobby: alone it takes any number of connections, however slow."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import cast

from aiohttp import web

from checkvalve.server.capacity.connections import Lobby
from checkvalve.server.gateway.upstream import LONGEST_HEADER

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_READ_AHEAD = 64 * 1024


class HttpServer(web.Server):
    def __init__(self, handler: Handler, lobby: Lobby) -> None:
        super().__init__(handler)
        self._lobby = lobby

    def __call__(self) -> web.RequestHandler:
        return _Connection(self, self._lobby)


class _Connection(web.RequestHandler):
    def __init__(self, server: HttpServer, lobby: Lobby) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            max_line_size=LONGEST_HEADER,
            max_field_size=LONGEST_HEADER,
            read_bufsize=_READ_AHEAD,
        )
        self._lobby = lobby

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._socket = cast(asyncio.Transport, transport)
        self._lobby.enter(self._socket)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._lobby.leave(self._socket)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        heads, request = self._request_count, self._current_request
        # A client may begin its next request while this one is open.
        is_past_body = request.content.is_eof() if request else self._waiter is not None
        is_head = is_past_body and not self._messages and self._payload_parser is None
        super().data_received(data)
        if self._request_count != heads:
            self._lobby.head_ended(self._socket)
        elif is_head and data.strip():
            self._lobby.head_grew(self._socket, len(data))
