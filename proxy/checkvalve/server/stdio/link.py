"""One `mcp run`: each line of its client becomes a call, and each answer a line back."""

import asyncio
import codecs
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextvars import ContextVar
from typing import Any

from checkvalve.core import stdio
from checkvalve.core.errors import StoreError
from checkvalve.core.http import CALL_HEADER, VERDICT_HEADER, Headers, Reply, Request
from checkvalve.core.ids import new_id
from checkvalve.core.lifecycle import OWNED, State
from checkvalve.core.values import as_text, dig
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.errors import refusal_for
from checkvalve.engine.ports import Client, Meter, NotSent
from checkvalve.engine.resuming import send_approved
from checkvalve.engine.send.relay import refusal_reply
from checkvalve.engine.state import keys
from checkvalve.server.stdio import letters, messages
from checkvalve.server.stdio.wrapped import LISTEN, Wrapped
from checkvalve.wire.protocols.mcp import SESSION_HEADER, VERSION_HEADER, McpMessage

Handle = Callable[[Request, Client], Awaitable[None]]

_IN_ORDER = ("initialize", "server/discover", "notifications/")
_LAST_CALLS = 5.0  # once the client has closed its output, before the server's input is closed
_LOOK_AGAIN = 5.0
_INVALID_REQUEST = -32600


class Exchange:
    """One message of the client, as the engine's client. Its answer leaves as one line."""

    def __init__(self, link: "Link", message: Any) -> None:
        self.link, self.message, self.id = link, message, messages.request_id(message)
        self.is_cancelled = False
        self.has_passed = asyncio.Event()  # it was sent on, or never will be
        self.is_answered = False
        self._head, self._pieces = Reply(0, Headers()), list[bytes]()

    @property
    def connected(self) -> bool:
        return self.link.is_up and not self.is_cancelled

    async def send(self, reply: Reply) -> bool:
        self._head, self._pieces = reply, []
        return await self.end(reply.body)

    async def begin(self, head: Reply) -> None:
        self._head = head

    async def write(self, piece: bytes) -> bool:
        self._pieces.append(piece)
        return self.connected

    async def end(self, piece: bytes) -> bool:
        line, self.is_answered = b"".join([*self._pieces, piece]).strip(), True
        verdict = self._head.headers.get(VERDICT_HEADER)
        if verdict == Verdict.HELD:
            self.link.watch(self._head.headers[CALL_HEADER])
        if line and verdict not in (Verdict.ALLOWED, Verdict.REPLAYED):
            line = await self._addressed(line, verdict)
        return self.connected and (not line or await self.link.emit(stdio.CLIENT, line))

    async def _addressed(self, line: bytes, verdict: str | None) -> bytes:
        """A refusal of what the engine could not read has no id, and the client would hang."""
        refusal = messages.parse(line)
        if dig(refusal, "jsonrpc") == "2.0" and refusal.get("id") is not None:
            return line
        text = next(
            (t for k in ("error.message", "message") if type(t := dig(refusal, k)) is str), ""
        )
        await self.link.emit(stdio.NOTE, text.encode(errors="replace"))
        if self.id is None and verdict != Verdict.INVALID:
            return b""  # a notification gets no answer
        code = dig(refusal, "error.code")
        return messages.error(self.id, text, code if type(code) is int else _INVALID_REQUEST)

    def abort(self) -> None:
        self._pieces.clear()

    async def relay_websocket(
        self, request: Request, stamp: dict[str, str], meter: Meter | None
    ) -> None:
        raise NotSent("stdio has no WebSocket")


# The exchange that a task works for. The engine stands between the link and its server.
current: ContextVar[Exchange | None] = ContextVar("exchange", default=None)


class Link:
    def __init__(
        self, ctx: Context, api: str, server: str, route: str, wrapper: Client, handle: Handle
    ) -> None:
        self.id, self.route = new_id("link"), route
        self.server = Wrapped(self.emit, ctx.bounds.size)
        self._ctx, self._wrapper, self._handle = ctx, wrapper, handle
        self._base = stdio.base_of(api)
        self._headers = {
            "Authorization": f"Stdio {server}",  # what was started is the account
            "Content-Type": "application/json",
            SESSION_HEADER: self.id,
            stdio.ROUTE_HEADER: route,
        }
        self._lines: asyncio.Queue[bytes | None] = asyncio.Queue(64)
        self._open: dict[asyncio.Task[None], Exchange] = {}
        self._chores: set[asyncio.Task[None]] = set()
        self._watched: set[str] = set()

    @property
    def is_up(self) -> bool:
        return self._wrapper.connected

    async def emit(self, mark: bytes, line: bytes) -> bool:
        return await self._wrapper.write(mark + line.replace(b"\n", b" ") + b"\n")

    async def run(self, lines: AsyncIterator[bytes]) -> None:
        self._chore(self._dispatch())
        self._chore(self._collect_letters())
        try:
            async for marked in lines:
                # JSON takes a carriage return for a space, but many readers end a line there.
                mark, line = marked[:1], marked[1:].replace(b"\r", b" ").strip()
                if mark == stdio.EXITED:
                    self.server.end(f"the server {line[:100].decode(errors='replace')}")
                    await self._lines.join()
                    break
                await self._take(mark, line.removeprefix(codecs.BOM_UTF8))
        finally:
            self.server.end("`checkvalve mcp run` has ended")
            for chore in self._chores:
                chore.cancel()
        if self._open:
            await asyncio.wait(self._open, timeout=_LAST_CALLS)

    async def _take(self, mark: bytes, line: bytes) -> None:
        if mark == stdio.INPUT_ENDED:
            await self._lines.put(None)
        elif mark == stdio.SERVER and line:
            await self.server.heard(line)
        elif mark == stdio.SERVER_TOO_LONG:
            await self.server.heard_too_much(line)
        elif mark == stdio.CLIENT and line:
            await self._lines.put(line)
        elif mark == stdio.CLIENT_TOO_LONG:
            text = f"The line is longer than --max-body ({self._ctx.bounds.size} bytes)."
            await self._turn_away(messages.id_in(line), text, messages.has_method(line))

    async def _turn_away(self, number: Any, text: str, is_request: bool = True) -> None:
        text += " It was not sent. (Checkvalve: invalid)"
        await self.emit(stdio.NOTE, text.encode())
        waiting = stdio.CLIENT if is_request or number is None else stdio.SERVER
        await self.emit(waiting, messages.error(number, text, _INVALID_REQUEST))

    def _chore(self, work: Coroutine[Any, Any, None]) -> None:
        self._chores.add(task := self._ctx.background.spawn(work, drain=False))
        task.add_done_callback(self._chores.discard)

    async def _dispatch(self) -> None:
        """Calls run side by side. The handshake and notifications keep their place before them."""
        while (line := await self._lines.get()) is not None:
            message = messages.parse(line)
            if isinstance(message, list):
                await self._turn_away(None, "Over stdio, a line holds one message, and no batch.")
            else:
                await self._start(line, message)
            self._lines.task_done()
        self._lines.task_done()
        calls = [task for task, e in self._open.items() if dig(e.message, "method") != LISTEN]
        if calls:  # a write still needs its server, to read what it has changed
            await asyncio.wait(calls, timeout=_LAST_CALLS)
        await self.emit(stdio.INPUT_ENDED, b"")

    async def _start(self, line: bytes, message: Any) -> None:
        exchange, method = Exchange(self, message), dig(message, "method")
        if method == "notifications/cancelled":
            named = as_text(dig(message, "params.requestId")) if _names_one(message) else None
            for other in self._open.values():
                other.is_cancelled |= other.id is not None and as_text(other.id) == named
        task = self._ctx.background.spawn(self._serve(exchange, line), drain=method != LISTEN)
        self._open[task] = exchange
        task.add_done_callback(self._open.pop)
        if isinstance(method, str) and method.startswith(_IN_ORDER):
            await exchange.has_passed.wait()

    async def _serve(self, exchange: Exchange, line: bytes) -> None:
        current.set(exchange)
        headers = Headers({**self._headers, "Content-Length": str(len(line))})
        version = messages.meta_of(exchange.message).get(messages.META + "protocolVersion")
        if isinstance(version, str):
            headers[VERSION_HEADER] = version
        request = Request("POST", self._base.origin, self._base.path, headers, _once(line))
        try:
            await self._handle(request, exchange)
        except (Refusal, StoreError) as error:  # before the engine: its token, or overload
            asked = McpMessage(exchange.message, Headers())
            await exchange.send(refusal_reply(refusal_for(error), new_id("c"), asked=asked))
        finally:
            exchange.has_passed.set()
        if exchange.id is not None and exchange.connected and not exchange.is_answered:
            cause = self.server.gone or "it stopped before its end"
            await self.emit(
                stdio.CLIENT, messages.error(exchange.id, f"The reply was lost: {cause}.")
            )

    def watch(self, call_id: str) -> None:
        """The store has the hold as a pass for a retry, since that is all that outlasts a link."""
        if call_id not in self._watched and not self.server.gone:
            self._watched.add(call_id)
            self._chore(self._send_once_approved(call_id))

    async def _send_once_approved(self, call_id: str) -> None:
        ctx, base = self._ctx, self._base
        api = next((api for url, api in ctx.policy.guarded if url == base), None)
        while api and api.hold_release == "send" and not ctx.background.draining:
            try:
                record = await ctx.ledger.get(call_id)
                if not record or record.state not in (State.HELD, State.APPROVED, *OWNED):
                    break
                if record.state is State.APPROVED:
                    await asyncio.sleep(min(2**record.outages - 1, _LOOK_AGAIN))
                    await asyncio.shield(ctx.background.spawn(send_approved(ctx, record)))
                await ctx.store.wait(keys.call(call_id), record.version, _LOOK_AGAIN)
            except StoreError:
                await asyncio.sleep(1)
        self._watched.discard(call_id)

    async def _collect_letters(self) -> None:
        while True:
            with contextlib.suppress(StoreError):
                await letters.collect(self._ctx, self.route, self.server.ask)
                continue
            await asyncio.sleep(1)


def _names_one(cancellation: Any) -> bool:
    return type(dig(cancellation, "params.requestId")) in (str, int)


async def _once(body: bytes) -> AsyncIterator[bytes]:
    """As a door gives a body, so that it counts against the agent's share of memory."""
    yield body
