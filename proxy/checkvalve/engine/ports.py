"""The two ends that the engine talks to. The server has real ones; a simulation has its own."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from checkvalve.core.http import Reply, Request

# Is given each text that comes from a WebSocket's upstream. Gives the reason to close it, if any.
Meter = Callable[[str], Awaitable[str]]


class NotSent(Exception):
    """No byte of the request left."""


class Broken(Exception):
    """The exchange failed when the request may already have arrived."""


class Response(Protocol):
    head: Reply  # with an empty body

    async def read(self) -> bytes:
        """The next piece of the body, or b"" at its end. Raises Broken."""

    def close(self) -> None: ...


class Buffered:
    """A response that can say when a read would not wait, and so needs no timer."""

    def has_arrived(self) -> bool:
        raise NotImplementedError


class Upstream(Protocol):
    async def open(self, request: Request, connect_timeout: float) -> Response:
        """Sends the request once, unless it is harmless, and waits for the reply's head."""


class Client(Protocol):
    """The agent's connection. No method fails when the agent has left."""

    @property
    def connected(self) -> bool: ...

    async def send(self, reply: Reply) -> bool:
        """A whole reply. Says whether the connection took it."""

    async def begin(self, head: Reply) -> None: ...

    async def write(self, piece: bytes) -> bool: ...

    async def end(self, piece: bytes) -> bool: ...

    def abort(self) -> None:
        """Cuts a reply short, so that the agent cannot take it for whole."""

    async def relay_websocket(
        self, request: Request, stamp: dict[str, str], meter: Meter | None
    ) -> None:
        """Raises NotSent if the upstream does not accept the upgrade."""


class Nobody:
    """The client of a call that is sent after its approval."""

    connected = False

    async def send(self, reply: Reply) -> bool:
        return False

    async def begin(self, head: Reply) -> None:
        return

    async def write(self, piece: bytes) -> bool:
        return False

    async def end(self, piece: bytes) -> bool:
        return False

    def abort(self) -> None:
        return

    async def relay_websocket(
        self, request: Request, stamp: dict[str, str], meter: Meter | None
    ) -> None:
        raise NotSent("nobody is connected")
