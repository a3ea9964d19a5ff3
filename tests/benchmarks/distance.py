"""A relay that makes a server on loopback as far away as a hosted one."""

import asyncio
import contextlib
import functools
import threading


class Distance:
    """Delays bytes and closes by half a round trip each way, and a new connection by one more."""

    def __init__(self, round_trip):
        self._trip, self._loop = round_trip, asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def to(self, port):
        """A URL of its own each time, so that its users share no connection with others."""
        starting = asyncio.start_server(functools.partial(self._relay, port), "127.0.0.1", 0)
        server = asyncio.run_coroutine_threadsafe(starting, self._loop).result()
        return f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"

    async def _relay(self, port, from_client, to_client):
        await asyncio.sleep(self._trip)  # TCP's handshake
        from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(self._pipe(from_client, to_server), self._pipe(from_server, to_client))

    async def _pipe(self, reader, writer):
        with contextlib.suppress(OSError):
            while piece := await reader.read(65536):
                self._loop.call_later(self._trip / 2, _write, writer, piece)
        await asyncio.sleep(self._trip / 2 + 0.001)
        writer.close()


def _write(writer, piece):
    if not writer.is_closing():
        writer.write(piece)
