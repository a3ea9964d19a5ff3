"""Passes a reply on as it comes, and holds back its end until it has been recorded."""

import asyncio
import re
import zlib
from collections.abc import Awaitable, Callable

from checkvalve.core.http import CALL_HEADER, VERDICT_HEADER, Reply, media_type
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.ports import Broken, Buffered, Client, Response
from checkvalve.engine.upstream.exchanges import CANCELLED, LOOK_EVERY
from checkvalve.wire.dialects import render
from checkvalve.wire.protocols.base import PLAIN, Message, Watcher

_SMALL = 64 * 1024
_BLANK_LINES = (b"\n\n", b"\r\n\r\n", b"\r\r")
_ENDS_A_LINE = re.compile(rb"[\r\n]")
_SLOWEST_AGENT = 600.0


def stamped(reply: Reply, verdict: Verdict, call_id: str) -> Reply:
    headers = reply.headers.copy()
    headers[VERDICT_HEADER] = verdict.value
    headers[CALL_HEADER] = call_id
    return Reply(reply.status, headers, reply.body, reply.reason)


def refusal_reply(
    refusal: Refusal, call_id: str, dialect: str = "generic", asked: Message = PLAIN
) -> Reply:
    about = refusal.about or call_id
    return stamped(render(refusal, about, dialect, asked), refusal.verdict, about)


def watcher_for(message: Message, head: Reply, is_checked: bool) -> Watcher | None:
    """A stream whose last event could not be withheld is gathered for its check instead."""
    is_rigid = "Content-Encoding" in head.headers or "Content-Length" in head.headers
    return None if is_checked and is_rigid else message.watcher(head)


class Relay:
    """Use `gather` if the body is needed first, then `pump`, then `finish`.

    `watcher` can end a stream before the upstream does. `give_up` is asked while it is silent.
    `tap` has each piece before the agent does. A `capped` stream breaks off past `keep`.
    """

    def __init__(
        self,
        response: Response,
        client: Client,
        timeout: float,
        keep: int,
        watcher: Watcher | None = None,
        give_up: Callable[[], bool] | None = None,
        tap: Callable[[bytes], Awaitable[None]] | None = None,
        *,
        capped: bool = False,
    ) -> None:
        self.checksum = 0
        self._capped = capped
        self._tap = tap
        self.head = response.head
        self.broken = ""  # why the body did not arrive whole
        self.is_cut_short = False  # the stream stopped before its watcher had the answer
        self._response = response
        self._client = client
        self._timeout = timeout
        self._keep = keep
        self._watcher = watcher
        self._give_up = give_up
        length = self.head.headers.get("Content-Length", "")
        self._length = int(length) if length.isdecimal() else None
        self._size = 0
        self._kept: list[bytes] = []
        self._unsent: list[bytes] = []
        self._ended = self._begun = self._lost = False

    @property
    def is_small(self) -> bool:
        return self._length is not None and self._length <= _SMALL

    @property
    def whole(self) -> Reply | None:
        """The reply, if all of it has come and it is small enough to keep."""
        if not self._ended or self._size > self._keep:
            return None
        return Reply(self.head.status, self.head.headers, b"".join(self._kept), self.head.reason)

    async def _next_piece(self) -> bytes:
        if isinstance(self._response, Buffered) and self._response.has_arrived():
            return await self._response.read()
        left = self._timeout
        while left > 0:
            step = min(left, LOOK_EVERY) if self._give_up else left
            try:
                async with asyncio.timeout(step):
                    return await self._response.read()
            except TimeoutError:
                left -= step
            if self._give_up and self._give_up():
                raise Broken(CANCELLED)
        raise Broken(f"the reply stopped for {self._timeout:g}s")

    async def _read(self) -> None:
        watcher = self._watcher if self._size <= self._keep else None
        try:
            piece = await self._next_piece()
        except Broken as error:
            self.broken, self.is_cut_short = str(error), watcher is not None
            return
        self._size += len(piece)
        if watcher and self._capped and self._size > self._keep:
            self.broken = "the reply is too large to check"
            return
        self.checksum = zlib.crc32(piece, self.checksum)
        if self._tap:
            await self._tap(piece)
        self._ended = not piece or self._size == self._length
        if watcher and self._length is None and "Content-Encoding" not in self.head.headers:
            self.is_cut_short = not piece
            self._ended |= watcher(piece)
        self._unsent.append(piece)
        if self._size <= self._keep:
            self._kept.append(piece)
        else:
            self._kept.clear()

    async def gather(self) -> None:
        while not (self._ended or self.broken) and self._size <= max(self._keep, _SMALL):
            await self._read()

    async def pump(self, verdict: Verdict, call_id: str, *, withhold: bool = False) -> None:
        self._stamped = stamped(self.head, verdict, call_id)
        try:
            if not (self._ended or self.broken or withhold):
                self._begun = True
                await self._client.begin(self._stamped)
                await self._stream()
        finally:
            self._response.close()

    async def _stream(self) -> None:
        loop = asyncio.get_running_loop()
        last_heard = loop.time()
        while not (self._ended or self.broken):
            if (ready := self._take_ready()) and not await self._write(ready):
                self._lost = True
            if self._client.connected:
                last_heard = loop.time()
            # With the agent gone, the rest is only worth having for its retry.
            elif self._size >= self._keep or loop.time() - last_heard > self._timeout:
                self.broken = "the agent left"
            elif self._give_up and self._give_up():
                self.broken = CANCELLED
            if not self.broken:
                await self._read()

    def _take_ready(self) -> bytes:
        """Of a watched stream, only whole events: the last one may yet be withheld."""
        watched = (
            self._watcher
            and self._size <= self._keep
            and "Content-Encoding" not in self.head.headers
        )
        if watched and not (self._unsent and _ENDS_A_LINE.search(self._unsent[-1])):
            return b""
        data = b"".join(self._unsent)
        ends = (
            [data.rfind(blank) + len(blank) for blank in _BLANK_LINES if blank in data]
            if watched
            else [len(data)]
        )
        cut = max(ends, default=0)
        self._unsent = [data[cut:]] if data[cut:] else []
        return data[:cut]

    async def _write(self, piece: bytes) -> bool:
        try:
            async with asyncio.timeout(min(self._timeout, _SLOWEST_AGENT)):
                return await self._client.write(piece)
        except TimeoutError:
            self._client.abort()
            return False

    @property
    def can_refuse(self) -> bool:
        """The reply broke before the agent saw any of it."""
        return bool(self.broken) and not self._begun

    async def replace_with(
        self, reply: Reply, verdict: Verdict, call_id: str, message: Message
    ) -> bool:
        """Gives the agent another answer. In a watched stream, it takes the last event's place."""
        if not self._begun:
            return await self._client.send(stamped(reply, verdict, call_id))
        event = message.last_words(None, reply)
        if event is None or self._length is not None or "Content-Encoding" in self.head.headers:
            self._client.abort()
            return False
        return await self._client.end(event)

    async def finish(self, last_words: bytes | None = None) -> bool:
        """Says whether the reply reached the agent."""
        rest = b"".join(self._unsent)
        if last_words is not None and self._begun and self._length is None:
            await self._client.end(rest + last_words)
            return False
        if self.broken:
            self._client.abort()
            return False
        if not self._begun:
            self._stamped.body = rest
            return await self._client.send(self._stamped)
        # Clients of an event stream often leave after the last event, before the stream's end.
        had_all = not rest and media_type(self.head.headers) == "text/event-stream"
        return (await self._client.end(rest) or had_all) and not self._lost
