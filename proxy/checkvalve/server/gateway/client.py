"""The agent's connection, as the engine uses it."""

import asyncio
from collections.abc import AsyncIterator

from aiohttp import web

from checkvalve.core.http import Reply, Request
from checkvalve.engine.ports import Broken, Meter
from checkvalve.server.gateway import websocket
from checkvalve.server.gateway.aiohttp_private import VerbatimResponse, WholeResponse
from checkvalve.server.gateway.upstream import HttpUpstream

_SILENT_AGENT = 300.0


class HttpClient:
    def __init__(self, request: web.BaseRequest, upstream: HttpUpstream) -> None:
        self._request = request
        self._upstream = upstream
        self.response: web.StreamResponse | None = None

    @property
    def connected(self) -> bool:
        transport = self._request.transport
        return transport is not None and not transport.is_closing()

    async def body(self) -> AsyncIterator[bytes]:
        request = self._request
        try:
            if request.headers.get("Expect", "").lower() == "100-continue":
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                request.writer.output_size = 0
            while not request.content.is_eof():
                async with asyncio.timeout(_SILENT_AGENT):
                    piece = await request.content.readany()
                if piece:
                    yield piece
            if rest := request.content.read_nowait():  # all there, so no timer is needed
                yield rest
        except Exception:
            raise Broken("its body was cut short or is malformed") from None

    async def send(self, reply: Reply) -> bool:
        if self.response is not None:
            self.abort()
            return False
        self.response = WholeResponse(reply)
        if self._request.method != "HEAD" and reply.status not in (204, 304):
            self.response.headers["Content-Length"] = str(len(reply.body))
        return await self.end(reply.body)

    async def begin(self, head: Reply) -> None:
        self.response = VerbatimResponse(head)
        await self.write(b"")

    async def write(self, piece: bytes) -> bool:
        return await self._emit(piece, last=False)

    async def end(self, piece: bytes) -> bool:
        return await self._emit(piece, last=True)

    async def _emit(self, piece: bytes, *, last: bool) -> bool:
        assert self.response is not None
        if not self.connected:
            return False
        try:
            await self.response.prepare(self._request)
            if last:
                await self.response.write_eof(b"" if self._request.method == "HEAD" else piece)
            elif piece:
                await self.response.write(piece)
        except OSError:
            return False
        return True

    def abort(self) -> None:
        if self._request.transport is not None:
            self._request.transport.abort()

    async def relay_websocket(
        self, request: Request, stamp: dict[str, str], meter: Meter | None
    ) -> None:
        self.response = await websocket.relay(self._request, request, self._upstream, stamp, meter)
