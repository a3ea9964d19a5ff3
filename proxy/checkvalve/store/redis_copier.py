"""Lists and refills the Redis store, a page at a time, so that Redis goes on serving."""

import asyncio
import contextlib
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from typing import Any

from checkvalve.store.base import ASIDE, TALLY_VERSION, Store, position_order
from checkvalve.store.copying import PAGE, Copier, LogRow, Member, Row, Value


class RedisCopier(Copier):
    def __init__(
        self, store: Store, submit: Callable[[tuple[Any, ...]], Awaitable[Any]], prefix: str
    ) -> None:
        self._store, self._submit, self._prefix = store, submit, prefix
        self._log = f"{prefix}log"

    async def _each(self, commands: Sequence[tuple[Any, ...]]) -> list[Any]:
        return await asyncio.gather(*map(self._submit, commands))

    async def _names(self, kind: str, start: str = "") -> AsyncIterator[list[str]]:
        """Of values (k), indexes (i) or tags (t)."""
        before, cursor = f"{self._prefix}{kind}:", None
        while cursor != b"0":
            scan = ("SCAN", cursor or 0, "MATCH", f"{before}{start}*", "COUNT", PAGE)
            cursor, found = await self._submit(scan)
            yield [key.decode().removeprefix(before) for key in found]

    async def values(self, prefix: str = "") -> AsyncIterator[Sequence[Value]]:
        async for names in self._names("k", prefix):
            keys = [f"{self._prefix}k:{name}" for name in names]
            found = await self._each([(verb, key) for key in keys for verb in ("GET", "PTTL")])
            now = self._store.now()
            yield [
                Value(name, value[len(TALLY_VERSION) :], None if ttl == -1 else now + ttl / 1000)
                for name, value, ttl in zip(names, found[::2], found[1::2], strict=True)
                if value is not None
            ]

    async def everything(self) -> AsyncIterator[Sequence[Row]]:
        for source in (self.values(), self._members(), self._log_rows()):
            async for page in source:
                yield page

    async def _members(self) -> AsyncIterator[Sequence[Member]]:
        async for names in self._names("i"):
            # A cursor misses no member when others are removed meanwhile, as an offset would.
            cursors = dict.fromkeys(names, b"0")
            while cursors:
                asked, cursors = cursors, {}
                pages = await self._each(
                    [("ZSCAN", f"{self._prefix}i:{n}", c, "COUNT", PAGE) for n, c in asked.items()]
                )
                for name, (cursor, flat) in zip(asked, pages, strict=True):
                    if cursor != b"0":
                        cursors[name] = cursor
                    pairs = zip(flat[::2], flat[1::2], strict=True)
                    yield [Member(name, member.decode(), float(score)) for member, score in pairs]

    async def _stream(self, key: str, last: bytes) -> AsyncIterator[list[Any]]:
        start = b"-"
        while page := await self._submit(("XRANGE", key, start, last, "COUNT", PAGE)):
            yield page
            if len(page) < PAGE:
                return
            start = b"(" + page[-1][0]

    async def _log_rows(self) -> AsyncIterator[Sequence[LogRow]]:
        if not (newest := await self._submit(("XREVRANGE", self._log, "+", "-", "COUNT", 1))):
            return
        last = newest[0][0]
        # An entry does not have its tag: each tag lists its entries. That list is turned round in
        # a temporary file, as it can be too long for memory.
        with contextlib.closing(sqlite3.connect("")) as tags:
            tags.execute("CREATE TABLE tags (position PRIMARY KEY, tag) WITHOUT ROWID")

            async def note(tag: str) -> None:
                async for page in self._stream(f"{self._prefix}t:{tag}", last):
                    listed = [(position, tag) for position, _ in page]
                    tags.executemany("INSERT OR IGNORE INTO tags VALUES (?, ?)", listed)

            def row(position: bytes, fields: list[bytes]) -> LogRow:
                found = tags.execute("SELECT tag FROM tags WHERE position = ?", [position])
                (tag,) = found.fetchone() or ["" if fields[0] == b"v" else ASIDE]
                millis = position_order(position.decode())[0]
                return LogRow(position.decode(), millis / 1000, tag, fields[1])

            async for names in self._names("t"):
                await asyncio.gather(*map(note, names))
            async for page in self._stream(self._log, last):
                yield [row(*entry) for entry in page]

    async def clear(self, keep: Collection[str]) -> None:
        for kind in "kit":
            async for names in self._names(kind):
                gone = (name for name in names if kind != "k" or name not in keep)
                await self._each([("DEL", f"{self._prefix}{kind}:{name}") for name in gone])
        await self._submit(("DEL", self._log))

    def position(self, row: LogRow, after: str | None) -> str:
        if not row.position.isdecimal():
            return row.position
        millis, number = position_order(after or "0-0")
        return "{}-{}".format(*max((int(row.at * 1000), 0), (millis, number + 1)))

    async def extend_log(self, rows: Sequence[LogRow]) -> None:
        commands: list[tuple[Any, ...]] = []
        for row in rows:
            field = "aside" if row.tag.startswith(ASIDE) else "v"
            commands.append(("XADD", self._log, row.position, field, row.value))
            commands.append(("XADD", f"{self._prefix}t:{row.tag}", row.position, "", ""))
        keep = int(self._store.retention * 1000)
        commands += (("PEXPIRE", f"{self._prefix}t:{t}", keep) for t in {row.tag for row in rows})
        await self._each(commands)
