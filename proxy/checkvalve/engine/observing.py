"""What metrics and traces are told about each call."""

from collections.abc import Callable
from typing import NamedTuple

from checkvalve.core.http import VERDICT_HEADER, Headers, Reply, Request
from checkvalve.engine.ports import Client, Meter
from checkvalve.engine.state.records import Record


class Handled(NamedTuple):
    """A call that is over, as observers get it."""

    headers: Headers  # the request's
    record: Record | None  # None if no policy guards the request
    verdict: str  # empty if the agent left before it had an answer
    status: int
    started: float
    ended: float


Observer = Callable[[Handled], None]


class Observed:
    """A client that notes what it was answered."""

    __slots__ = ("_client", "record", "status", "verdict")

    def __init__(self, client: Client) -> None:
        self._client = client
        self.record: Record | None = None
        self.verdict, self.status = "", 0

    @property
    def connected(self) -> bool:
        return self._client.connected

    def _note(self, head: Reply) -> None:
        self.verdict, self.status = head.headers.get(VERDICT_HEADER, ""), head.status

    async def send(self, reply: Reply) -> bool:
        self._note(reply)
        return await self._client.send(reply)

    async def begin(self, head: Reply) -> None:
        self._note(head)
        await self._client.begin(head)

    async def write(self, piece: bytes) -> bool:
        return await self._client.write(piece)

    async def end(self, piece: bytes) -> bool:
        return await self._client.end(piece)

    def abort(self) -> None:
        self._client.abort()

    async def relay_websocket(
        self, request: Request, stamp: dict[str, str], meter: Meter | None
    ) -> None:
        self.verdict, self.status = stamp[VERDICT_HEADER], 101
        await self._client.relay_websocket(request, stamp, meter)
