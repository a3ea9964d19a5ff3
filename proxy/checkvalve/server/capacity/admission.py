"""How many calls, and how many bytes of them, one gateway has open; and whose they are."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator

from checkvalve.core.call import DEFAULT_AGENT, Caller
from checkvalve.core.http import Request
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.server.capacity.reply_memory import ReplyMemory, ReplySpace, reply_space

# One agent may use at most 80% of the capacity that the others leave, which is four times what it
# leaves free. So there is room for a newcomer until several agents flood at once.
_GREED = 4
# Past so many open calls, an agent starts only a few in each turn of the event loop.
_BUSY = 64
_STARTS_PER_TURN = 8
_MOST_DEFLATED = 1032  # what one byte of gzip can stand for; other codings have no useful bound


class _Share:
    """What one agent's open calls take up."""

    __slots__ = ("bytes", "calls", "name", "pace")

    def __init__(self, name: object) -> None:
        self.name = name
        self.calls = self.bytes = 0
        self.pace: asyncio.Semaphore | None = None


class Ticket:
    """One open call's part of its agent's share."""

    __slots__ = ("bytes", "reply_space", "share")

    def __init__(self, share: _Share, replies: ReplyMemory) -> None:
        self.reply_space = ReplySpace(replies, share.name)
        self.share = share
        self.bytes = 0

    @property
    def must_queue(self) -> bool:
        return self.share.calls > _BUSY

    async def queue(self) -> None:
        """Other agents' calls then wait for a few of this one's, and not for all."""
        self.share.pace = self.share.pace or asyncio.Semaphore(_STARTS_PER_TURN)
        async with self.share.pace:
            await asyncio.sleep(0)


class Admission:
    def __init__(self, calls: int, size: int, max_body: int) -> None:
        self.overloads = 0
        self._free_calls = calls
        self._free_bytes = max(size, 2 * max_body)
        self._max_body = max_body
        self._replies = ReplyMemory(size, max_body)
        self._shares: dict[object, _Share] = {}

    def enter(self, caller: Caller, request: Request) -> Ticket:
        """Raises a Refusal, or the ticket must be given to `leave`."""
        name = (caller.address, caller.run) if caller.agent == DEFAULT_AGENT else caller.agent
        share = self._shares.get(name) or _Share(name)
        if share.calls > _GREED * (self._free_calls - 1):
            raise self._overload("calls", self._free_calls > 0)
        ticket, headers = Ticket(share, self._replies), request.headers
        size = len(request.target) + sum(map(len, headers.values()))
        if not isinstance(request.body, bytes):
            coding = headers.get("Content-Encoding")
            growth = 1 if not coding else _MOST_DEFLATED if coding == "gzip" else self._max_body
            if length := headers.get("Content-Length"):
                size += min(int(length) * growth, self._max_body)
            else:
                request.body = self._metered(request.body, ticket, growth)
        self._take(ticket, size)
        self._shares[name] = share
        share.calls += 1
        self._free_calls -= 1
        reply_space.set(ticket.reply_space)
        return ticket

    def leave(self, ticket: Ticket) -> None:
        share = ticket.share
        share.calls -= 1
        share.bytes -= ticket.bytes
        self._free_calls += 1
        self._free_bytes += ticket.bytes
        ticket.bytes = -1
        ticket.reply_space.leave()
        if not share.calls:
            del self._shares[share.name]

    def _take(self, ticket: Ticket, size: int) -> None:
        if ticket.share.bytes > _GREED * (self._free_bytes - size):
            raise self._overload("bytes of requests", size <= self._free_bytes)
        ticket.bytes += size
        ticket.share.bytes += size
        self._free_bytes -= size

    async def _metered(
        self, body: AsyncIterable[bytes], ticket: Ticket, growth: int
    ) -> AsyncIterator[bytes]:
        left = self._max_body  # the rest goes to a file
        async for piece in body:
            # A read's body may still be on its way when its call is over.
            if ticket.bytes >= 0 and (size := min(len(piece) * growth, left)):
                self._take(ticket, size)
                left -= size
            yield piece

    def _overload(self, what: str, is_own: bool) -> Refusal:
        self.overloads += 1
        who = "This agent" if is_own else "Checkvalve"
        return Refusal(Verdict.UNAVAILABLE, f"{who} has too many {what} open at once.")
