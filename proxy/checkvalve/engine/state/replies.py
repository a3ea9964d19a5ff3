"""Stored replies, and the record of which of them reached an agent."""

import asyncio
import contextlib
import json
from dataclasses import replace
from typing import Any, NamedTuple

from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Headers, Reply, Request
from checkvalve.core.values import compact
from checkvalve.engine.context import Context
from checkvalve.engine.state import keys
from checkvalve.engine.state.records import Record
from checkvalve.store.base import Put
from checkvalve.wire.compression import decompress, encodings


class Told(NamedTuple):
    run: str
    at: float


class Replies:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._unstored: dict[str, Told] = {}

    def seal(self, record: Record, reply: Reply, ttl: float) -> Put:
        key = keys.reply(record.id)
        head = [reply.status, reply.reason, list(reply.headers.items())]
        return Put(key, self._context.vault.seal(key, head, reply.body), ttl)

    async def load(self, record: Record, asking: Request) -> Reply | None:
        key = keys.reply(record.id)
        (entry,) = await self._context.store.read([key])
        if entry is None:
            return None
        (status, reason, headers), body = self._context.vault.open(key, entry.value)
        reply = Reply(status, Headers(map(tuple, headers)), body, reason)
        accepted = asking.headers.get("Accept-Encoding", "").lower()
        if any(name not in accepted for name in encodings(reply.headers)):
            with contextlib.suppress(Unreadable):
                reply = replace(
                    reply, body=decompress(body, reply.headers, self._context.bounds.size)
                )
                reply.headers.popall("Content-Encoding")
                reply.headers.popall("Content-Length", None)
        return reply

    async def told(self, record: Record, run: str) -> tuple[Told | None, Told | None]:
        """When the reply first reached any agent; and this run, if that was another's."""
        names = [keys.told(record.id), keys.told(record.id, run)]
        unstored = [self._unstored.get(name) for name in names]
        first, again = (
            Told(*json.loads(entry.value)) if entry else local
            for entry, local in zip(await self._context.store.read(names), unstored, strict=True)
        )
        return first, again

    async def awaits_agent(self, record: Record) -> bool:
        (stored,) = await self._context.store.read([keys.reply(record.id)])
        return stored is not None and (await self.told(record, ""))[0] is None

    def note_told(self, record: Record, told: Told, *, first: bool = True) -> None:
        """Stored off the agent's path. Until then, other processes take the reply for unheard."""
        key = keys.told(record.id) if first else keys.told(record.id, told.run)

        put = [Put(key, compact(told).encode(), record.keep)]

        async def try_again() -> None:
            await self._context.store.commit(put)
            self._unstored.pop(key, None)

        def ended(commit: "asyncio.Future[Any]") -> None:
            has_failed = not commit.cancelled() and commit.exception()
            if not (has_failed and self._context.background.persist_later(try_again)):
                self._unstored.pop(key, None)

        self._unstored.setdefault(key, told)
        self._context.store.commit_soon(put).add_done_callback(ended)
