"""The MCP server behind a link: each request is one line to it, and waits for the line back."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from checkvalve.core import stdio
from checkvalve.core.http import Headers, Reply
from checkvalve.core.ids import new_id
from checkvalve.core.values import as_text, compact, dig
from checkvalve.engine.ports import Broken, NotSent, Response
from checkvalve.server.stdio import messages
from checkvalve.server.stdio.messages import META, Whole
from checkvalve.wire.reads import CLIENT_INFO

Emit = Callable[[bytes, bytes], Awaitable[bool]]  # a mark and a line, to the wrapper

LISTEN = "subscriptions/listen"  # it is answered only when the subscription ends
_OPENING = ("initialize", "server/discover", "ping")
_HANDSHAKE_WAIT = 1.0
_STILL_WORKING = b" "  # JSON may start with any number of these


class _Awaited:
    """The answer to one request. Progress counts as a piece of it, so it is no silence."""

    def __init__(self, forget: Callable[[], object], progress: Any) -> None:
        self.head = Reply(200, Headers({"Content-Type": "application/json"}))
        self.pieces: asyncio.Queue[bytes | Broken] = asyncio.Queue()
        self.progress = progress
        self._forget = forget

    async def read(self) -> bytes:
        if isinstance(piece := await self.pieces.get(), Broken):
            raise piece
        return piece

    def close(self) -> None:
        self._forget()


class Wrapped:
    def __init__(self, emit: Emit, longest: int) -> None:
        self.gone = ""  # why it takes no more requests
        self._emit, self._longest = emit, longest
        self._awaited: dict[str, _Awaited] = {}
        self._meta: dict[str, Any] = {}  # what the client's revision wants on each request
        self._has_client = False
        self._is_ready = asyncio.Event()
        self._greeting = asyncio.Lock()

    async def pass_on(self, line: bytes, message: Any, on_sent: Callable[[], None]) -> Response:
        """One of the client's messages, byte for byte."""
        self._has_client = True
        if messages.request_id(message) is not None and message["method"] != "ping":
            self._meta = {k: v for k, v in messages.meta_of(message).items() if k.startswith(META)}
        if dig(message, "method") not in _OPENING:
            self._is_ready.set()
        return await self._send(line, message, on_sent)

    async def ask(self, message: dict[str, Any]) -> Response:
        """One of Checkvalve's own, in the revision that the client has agreed on."""
        if not self._is_ready.is_set():
            await self._await_handshake()
        given = messages.meta_of(message)
        meta = {k: v for k, v in given.items() if self._meta or not k.startswith(META)}
        params = {k: v for k, v in (message.get("params") or {}).items() if k != "_meta"}
        if meta := self._meta | meta:
            params["_meta"] = meta
        message = {**message, "params": params}
        return await self._send(compact(message).encode(), message)

    async def _await_handshake(self) -> None:
        """With no client, as when `mcp run` was started for a rollback, we make it ourselves."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._is_ready.wait(), _HANDSHAKE_WAIT)
        async with self._greeting:
            if not self._has_client and not self._is_ready.is_set():
                params = {"protocolVersion": "2025-11-25", "capabilities": {}}
                hello = {"jsonrpc": "2.0", "id": new_id("checkvalve"), "method": "initialize"}
                done = {"jsonrpc": "2.0", "method": "notifications/initialized"}
                try:
                    for message in hello | {"params": params | {"clientInfo": CLIENT_INFO}}, done:
                        (await self._send(compact(message).encode(), message)).close()
                except Broken as error:
                    raise NotSent(str(error)) from None
            self._is_ready.set()

    async def _send(
        self, line: bytes, message: Any, on_sent: Callable[[], None] = lambda: None
    ) -> Response:
        if self.gone:
            raise NotSent(self.gone)
        if (number := messages.request_id(message)) is None:
            await self._emit(stdio.SERVER, line)
            on_sent()
            return Whole(b"", 202)
        if (name := as_text(number)) in self._awaited:
            raise NotSent("an earlier request with this id has no answer yet")
        answer = self._awaited[name] = _Awaited(
            lambda: self._awaited.get(name) is answer and self._awaited.pop(name),
            messages.meta_of(message).get("progressToken"),
        )
        try:
            await self._emit(stdio.SERVER, line)
            on_sent()
            first = _STILL_WORKING if message["method"] == LISTEN else await answer.read()
        except BaseException:
            answer.close()
            raise
        return answer if first == _STILL_WORKING else Whole(first)

    async def heard(self, line: bytes) -> None:
        """An answer goes to the engine, and the server's own messages straight to the client."""
        message = messages.parse(line)
        is_rpc = isinstance(message, dict) and message.get("jsonrpc") == "2.0"
        if not is_rpc or len(message.keys() & {"method", "result", "error"}) != 1:
            start = line[:200].decode(errors="replace")
            note = f"the server wrote a line that is not JSON-RPC, which was left out: {start}"
            await self._emit(stdio.NOTE, note.encode())
        elif "method" in message or message.get("id") is None:
            if message.get("method") == "notifications/progress":
                for answer in self._awaited.values():
                    if answer.progress == dig(message, "params.progressToken"):
                        answer.pieces.put_nowait(_STILL_WORKING)
            await self._emit(stdio.CLIENT, line)
        elif waiting := self._awaited.pop(as_text(message["id"]), None):
            waiting.pieces.put_nowait(line)
            waiting.pieces.put_nowait(b"")

    async def heard_too_much(self, excerpt: bytes) -> None:
        cause = f"a line that is longer than --max-body ({self._longest} bytes)"
        await self._emit(stdio.NOTE, f"the server wrote {cause}, which was left out".encode())
        if (number := messages.id_in(excerpt)) is None:
            return
        if messages.has_method(excerpt):
            await self._emit(stdio.SERVER, messages.error(number, f"The request is {cause}."))
        elif answer := self._awaited.pop(as_text(number), None):
            answer.pieces.put_nowait(Broken(f"its answer is {cause}"))

    def end(self, cause: str) -> None:
        self.gone = self.gone or cause
        self._is_ready.set()
        while self._awaited:
            self._awaited.popitem()[1].pieces.put_nowait(Broken(self.gone))
