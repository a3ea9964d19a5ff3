"""Lists and refills the SQLite store."""

import contextlib
import sqlite3
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from typing import Any

from checkvalve.core.errors import StoreError
from checkvalve.store.copying import PAGE, Copier, LogRow, Member, Row, Value

_VALUES = (
    "SELECT key, CAST(value AS BLOB), expires FROM entries"
    " WHERE key GLOB ? AND (expires IS NULL OR expires > ?)"
)
_LOG = "SELECT CAST(position AS TEXT), at, tag, CAST(value AS BLOB) FROM log ORDER BY log.position"

Change = Callable[[sqlite3.Connection], Any]


class SqliteCopier(Copier):
    def __init__(
        self,
        connect: Callable[[], sqlite3.Connection],
        write: Callable[[Change], Awaitable[Any]],
        trimmed: str,
    ) -> None:
        """`trimmed` is the index that says up to where a gap in the log is explained."""
        self._connect, self._write, self._trimmed = connect, write, trimmed

    @contextlib.contextmanager
    def _snapshot(self) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(self._connect()) as connection:
                connection.execute("BEGIN")
                yield connection
        except sqlite3.Error as error:
            raise StoreError(f"SQLite: {error}") from None

    async def values(self, prefix: str = "") -> AsyncIterator[Sequence[Value]]:
        with self._snapshot() as connection:
            rows = connection.execute(_VALUES, (f"{prefix}*", time.time()))
            while page := rows.fetchmany(PAGE):
                yield [Value(*row) for row in page]

    async def everything(self) -> AsyncIterator[Sequence[Row]]:
        tables: list[tuple[Callable[..., Row], str, tuple[Any, ...]]] = [
            (Value, _VALUES, ("*", time.time())),
            (Member, "SELECT name, member, score FROM members WHERE name != ?", (self._trimmed,)),
            (LogRow, _LOG, ()),
        ]
        with self._snapshot() as connection:
            for kind, query, params in tables:
                rows = connection.execute(query, params)
                while page := rows.fetchmany(PAGE):
                    yield [kind(*row) for row in page]

    async def clear(self, keep: Collection[str]) -> None:
        def delete(connection: sqlite3.Connection) -> None:
            connection.create_function("is_kept", 1, keep.__contains__)
            connection.execute("DELETE FROM entries WHERE NOT is_kept(key)")
            connection.execute("DELETE FROM members")
            connection.execute("DELETE FROM log")
            self._explain_gaps(connection)

        await self._write(delete)

    def position(self, row: LogRow, after: str | None) -> str:
        return row.position if row.position.isdecimal() else str(int(after or 0) + 1)

    async def extend_log(self, rows: Sequence[LogRow]) -> None:
        def insert(connection: sqlite3.Connection) -> None:
            fields = [(int(row.position), row.at, row.tag, row.value) for row in rows]
            connection.executemany("INSERT INTO log VALUES (?, ?, ?, ?)", fields)
            self._explain_gaps(connection)

        await self._write(insert)

    def _explain_gaps(self, connection: sqlite3.Connection) -> None:
        """New events go on from the highest position ever used, where a server may be reading."""
        connection.execute(
            "INSERT OR REPLACE INTO members SELECT ?, '', seq FROM sqlite_sequence"
            " WHERE name = 'log'",
            (self._trimmed,),
        )
