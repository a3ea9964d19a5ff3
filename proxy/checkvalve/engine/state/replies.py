"""Stored replies, and the record of which of them reached an agent."""

import asyncio
import contextlib
from dataclasses import replace
from typing import Any, NamedTuple

from checkvalve.core import codec
from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Headers, Reply, Request
from checkvalve.engine.background import Background
from checkvalve.engine.state import keys
from checkvalve.engine.state.records import Record
from checkvalve.store.base import Put, Store
from checkvalve.store.vault import Vault
from checkvalve.wire.compression import decompress, encodings


class Delivery(NamedTuple):
    """Which run got a reply, and when."""

    run: str
    at: float


class Replies:
    """The sealed replies of writes, kept for their retries."""

    def __init__(self, store: Store, vault: Vault, background: Background, largest: int) -> None:
        self._store, self._vault, self._background = store, vault, background
        self._largest = largest
        self._unstored: dict[str, Delivery] = {}

    def seal(self, record: Record, reply: Reply, ttl: float) -> Put:
        head = [reply.status, reply.reason, list(reply.headers.items())]
        return self._vault.put(keys.reply(record.id), head, ttl, reply.body)

    async def load(self, record: Record, asking: Request) -> Reply | None:
        key = keys.reply(record.id)
        (entry,) = await self._store.read([key])
        if entry is None:
            return None
        (status, reason, headers), body = self._vault.open(key, entry.value)
        reply = Reply(status, Headers(map(tuple, headers)), body, reason)
        accepted = asking.headers.get("Accept-Encoding", "").lower()
        if any(name not in accepted for name in encodings(reply.headers)):
            with contextlib.suppress(Unreadable):
                reply = replace(reply, body=decompress(body, reply.headers, self._largest))
                reply.headers.popall("Content-Encoding")
                reply.headers.popall("Content-Length", None)
        return reply

    async def deliveries(self, record: Record, run: str) -> tuple[Delivery | None, Delivery | None]:
        """When the reply first reached any agent; and this run, if that was another's."""
        names = [keys.delivery(record.id), keys.delivery(record.id, run)]
        unstored = [self._unstored.get(name) for name in names]
        first, again = (
            codec.decode(entry.value, Delivery) if entry else local
            for entry, local in zip(await self._store.read(names), unstored, strict=True)
        )
        return first, again

    async def awaits_agent(self, record: Record) -> bool:
        (stored,) = await self._store.read([keys.reply(record.id)])
        return stored is not None and (await self.deliveries(record, ""))[0] is None

    def note_delivery(self, record: Record, delivery: Delivery, *, first: bool = True) -> None:
        """Stored off the agent's path. Until then, other processes take it for undelivered."""
        key = keys.delivery(record.id, "" if first else delivery.run)
        put = [Put(key, codec.encode(delivery), record.keep)]

        async def try_again() -> None:
            await self._store.commit(put)
            self._unstored.pop(key, None)

        def ended(commit: "asyncio.Future[Any]") -> None:
            has_failed = not commit.cancelled() and commit.exception()
            if not (has_failed and self._background.persist_later(try_again)):
                self._unstored.pop(key, None)

        self._unstored.setdefault(key, delivery)
        self._store.commit_soon(put).add_done_callback(ended)
