"""Takes in a request's body. A write must be whole before it is known to be no duplicate."""

import asyncio
import tempfile
import weakref
from collections.abc import AsyncIterable, AsyncIterator

from checkvalve.core.http import Headers
from checkvalve.wire.payload import BodyHash, Digested

_PIECE = 256 * 1024


class Spooled:
    """A body in a nameless temporary file, which goes when this object does."""

    def __init__(self, headers: Headers) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._hash = BodyHash(headers)
        self._start = b""
        weakref.finalize(self, self._file.close)

    def add(self, data: bytes | bytearray) -> None:
        self._start = self._start or bytes(data[:_PIECE])
        self._hash.update(data)
        self._file.write(data)

    @property
    def digested(self) -> Digested:
        return Digested(self._hash.hexdigest(), self._start)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        await asyncio.to_thread(self._file.seek, 0)
        while piece := await asyncio.to_thread(self._file.read, _PIECE):
            yield piece


async def take_in(
    body: AsyncIterable[bytes], headers: Headers, limit: int, *, spill: bool
) -> bytes | Spooled | None:
    """Bytes up to the limit. Past it a file, or without `spill` None at once."""
    held = bytearray()
    spooled: Spooled | None = None
    async for piece in body:
        held += piece
        if len(held) > (_PIECE if spooled else limit):
            if not spill:
                return None
            spooled = spooled or Spooled(headers)
            await asyncio.to_thread(spooled.add, held)
            held = bytearray()
    if spooled is None:
        return bytes(held)
    await asyncio.to_thread(spooled.add, held)
    return spooled
