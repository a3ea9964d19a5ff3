"""The embedded store: one file, shared by the workers of one machine."""

import asyncio
import bisect
import contextlib
import math
import sqlite3
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from checkvalve.core.errors import StoreError
from checkvalve.core.ids import new_token
from checkvalve.store.base import (
    ASIDE,
    FORMAT,
    ROUNDING,
    TALLY_VERSION,
    TIMEOUT,
    Add,
    Append,
    Charge,
    Conflict,
    Delete,
    Entry,
    Expect,
    Index,
    Logged,
    NewerFormat,
    Op,
    Put,
    Raise,
    Store,
    share_amount,
    version_of,
)
from checkvalve.store.batching import Batcher
from checkvalve.store.sqlite_copier import Change, SqliteCopier

_TABLES = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS entries (
    key TEXT PRIMARY KEY, version TEXT NOT NULL, value BLOB NOT NULL, expires REAL
);
CREATE INDEX IF NOT EXISTS entries_by_expiry ON entries (expires) WHERE expires IS NOT NULL;
CREATE TABLE IF NOT EXISTS members (
    name TEXT, member TEXT, score REAL NOT NULL, PRIMARY KEY (name, member)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS members_by_score ON members (name, score);
CREATE TABLE IF NOT EXISTS log (
    position INTEGER PRIMARY KEY AUTOINCREMENT, at REAL NOT NULL, tag TEXT NOT NULL,
    value BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS log_by_tag ON log (tag);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_PUT = (
    "INSERT INTO entries VALUES (?, ?, ?, ?) ON CONFLICT (key) DO UPDATE"
    " SET version = excluded.version, value = excluded.value, expires = excluded.expires"
)
_OLD = "CASE WHEN expires <= :now THEN 0 ELSE CAST(value AS INTEGER) END"
_ADD, _RAISE = (
    f"INSERT INTO entries VALUES (:key, '{TALLY_VERSION}', CAST({new.format(0)} AS BLOB), :until)"
    " ON CONFLICT (key) DO UPDATE SET version = excluded.version, expires = :until,"
    f" value = CAST({new.format(_OLD)} AS BLOB)"
    for new in ("{} + :number", "max({}, :number)")
)
_GET = "SELECT version, value FROM entries WHERE key = ? AND (expires IS NULL OR expires > ?)"
_UNINDEX = "DELETE FROM members WHERE name = ? AND member = ?"
_OLD_SHARES = "FROM members WHERE name = ? AND score <= ?"
_OLD_EVENTS = (
    "FROM log WHERE at <= ? AND position IN (SELECT position FROM log ORDER BY position LIMIT ?)"
)
_TRIMMED = "log-trimmed"  # an index whose one score is the last position that retention took
_MARK_TRIMMED = (
    "INSERT INTO members VALUES (?, '', ?) ON CONFLICT (name, member)"
    " DO UPDATE SET score = max(score, excluded.score)"
)
_POLL = 0.05  # how soon a change by another process is noticed
_TIDY_ROWS = 2000  # in one transaction, so that calls are not kept waiting

Work = Callable[[], Any]


def _among(columns: str, keys: Sequence[str]) -> str:
    """A query that takes the time, and then the keys."""
    return (
        f"SELECT key, {columns} FROM entries WHERE (expires IS NULL OR expires > ?)"
        f" AND key IN ({','.join('?' * len(keys))})"
    )


class SqliteStore(Store):
    """Statements run on the event loop, where they take microseconds; only the sync does not."""

    def __init__(self, path: Path, retention: float) -> None:
        super().__init__(retention)
        self.name = f"SQLite at {path}"
        self._path = path
        self._batcher: Batcher[Work] = Batcher(self._transact, self._count_error)
        self._watched: dict[str, str | None] = {}
        self._poller: asyncio.Task[None] | None = None

    async def open(self) -> list[str]:
        try:
            if not self._path.exists():
                self._path.touch(mode=0o600)
            if (found := self._format()) > FORMAT:
                raise NewerFormat(str(self._path), found)
            self._writer = self._connect()
            await self._when_free(lambda: self._writer.execute("PRAGMA journal_mode = WAL"))
            self._writer.execute("PRAGMA synchronous = FULL")
            self._writer.execute("PRAGMA secure_delete = FAST")
            if found < FORMAT:
                self._writer.executescript(_TABLES)
            self._writer.execute("PRAGMA busy_timeout = 0")
            self._reader = self._connect()
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"cannot open {self.name}: {error}") from None
        self._poller = asyncio.create_task(self._poll())
        return []

    async def open_to_read(self) -> None:
        """Creates nothing and changes nothing."""
        try:
            if (found := self._format()) > FORMAT:
                raise NewerFormat(str(self._path), found)
            self._reader = self._writer = self._connect()
            self._reader.execute("PRAGMA query_only = ON")
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"cannot open {self.name}: {error}") from None

    def _format(self) -> int:
        # Changes no file: a writer would fold a leftover WAL in; a reader would leave a new one.
        mode = "ro" if Path(f"{self._path}-wal").exists() else "rw"
        uri = f"{self._path.absolute().as_uri()}?mode={mode}"
        with contextlib.closing(sqlite3.connect(uri, TIMEOUT, uri=True)) as connection:
            return int(connection.execute("PRAGMA user_version").fetchone()[0])

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self._path, TIMEOUT, isolation_level=None, check_same_thread=False)

    async def close(self) -> None:
        if self._poller:
            self._poller.cancel()
        await self._batcher.idle()
        self._reader.close()
        self._writer.close()

    def now(self) -> float:
        return time.time()

    def _select(self, sql: str, params: Sequence[Any] = ()) -> list[Any]:
        try:
            return self._reader.execute(sql, params).fetchall()
        except sqlite3.Error as error:
            self._count_error()
            raise StoreError(f"SQLite: {error}") from None

    async def read(self, keys: Sequence[str]) -> list[Entry | None]:
        rows = self._select(_among("version, value", keys), (self.now(), *keys))
        found = {key: Entry(version, value) for key, version, value in rows}
        return [found.get(key) for key in keys]

    async def commit(self, ops: Sequence[Op]) -> str:
        ops, version = self._prepared(ops), new_token()
        await self._batcher.submit(lambda: self._apply(ops, version))
        self._wake([op.key for op in ops if type(op) is Put and op.wake])
        return version

    def commit_soon(self, ops: Sequence[Op]) -> "asyncio.Future[Any]":
        ops, version = self._prepared(ops), new_token()
        return self._batcher.submit(lambda: self._apply(ops, version), lazy=True)

    async def _transact(self, batch: list[Work]) -> list[Any]:
        """One transaction, and so one sync, for all that queued up."""
        try:
            await self._when_free(lambda: self._writer.execute("BEGIN IMMEDIATE"))
            results = [work() for work in batch]
            await self._sync()
        except sqlite3.Error as error:
            raise StoreError(f"SQLite: {error}") from None
        finally:
            with contextlib.suppress(sqlite3.Error):
                self._writer.rollback()
        return results

    async def _sync(self) -> None:
        await asyncio.get_running_loop().run_in_executor(None, self._writer.commit)

    async def _when_free(self, work: Work) -> None:
        """Waits for another process's lock without blocking the loop."""
        deadline = time.monotonic() + TIMEOUT
        while True:
            try:
                work()
                return
            except sqlite3.OperationalError as error:
                busy = error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY
                if not busy or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.001)

    def _apply(self, ops: Sequence[Op], version: str) -> Conflict | None:
        execute, now = self._writer.cursor().execute, self.now()
        expected = [op.key for op in ops if type(op) is Expect]
        versions = dict(execute(_among("version", expected), (now, *expected))) if expected else {}
        for op in ops:
            if type(op) is Expect:
                if versions.get(op.key) != op.version:
                    return Conflict(op.key)
            elif type(op) is Charge and not self._fits(op, now):
                return Conflict(op.key)
        for op in ops:
            if type(op) is Put:
                execute(_PUT, (op.key, version, op.value, None if op.ttl is None else now + op.ttl))
            elif type(op) is Delete:
                execute("DELETE FROM entries WHERE key = ?", op)
            elif type(op) is Add or type(op) is Raise:
                tally = {"key": op.key, "number": op[1], "now": now, "until": now + op.ttl}
                execute(_ADD if type(op) is Add else _RAISE, tally)
            elif type(op) is Charge:
                self._charge(op, now)
            elif type(op) is Index and op.score is None:
                execute(_UNINDEX, op[:2])
            elif type(op) is Index:
                execute("INSERT OR REPLACE INTO members VALUES (?, ?, ?)", op)
            elif type(op) is Append:
                execute("INSERT INTO log VALUES (NULL, ?, ?, ?)", (now, op.tag, op.value))
        return None

    def _fits(self, op: Charge, now: float) -> bool:
        return op.ceiling is None or self._total(op, now) + op.amount <= op.ceiling + ROUNDING

    def _total(self, op: Charge, now: float) -> float:
        row = self._writer.execute(_GET, (op.key, now)).fetchone()
        total = float(row[1]) if row else 0.0
        if op.window:
            old = self._writer.execute(f"SELECT member {_OLD_SHARES}", (op.key, op.at - op.window))
            total -= sum(share_amount(member) for (member,) in old)
        return max(0.0, total)

    def _charge(self, op: Charge, now: float) -> None:
        execute, total, amount = self._writer.execute, self._total(op, now), op.amount
        if op.window:
            execute(f"DELETE {_OLD_SHARES}", (op.key, op.at - op.window))
            if amount >= 0:
                execute(
                    "INSERT OR REPLACE INTO members VALUES (?, ?, ?)", (op.key, op.member, op.at)
                )
            elif not execute(_UNINDEX, (op.key, op.member)).rowcount:
                amount = 0  # it has left the window already
        value = repr(max(0.0, total + amount)).encode()
        execute(_PUT, (op.key, TALLY_VERSION, value, op.ttl and now + op.ttl))

    async def members(
        self,
        index: str,
        *,
        above: float = -math.inf,
        up_to: float | None = None,
        offset: int = 0,
        limit: int = 1000,
    ) -> list[tuple[str, float]]:
        return self._select(
            "SELECT member, score FROM members WHERE name = ? AND score > ? AND score <= ?"
            " ORDER BY score, member LIMIT ? OFFSET ?",
            (index, above, math.inf if up_to is None else up_to, limit, offset),
        )

    async def log(
        self,
        *,
        tag: str | None = None,
        beyond: str | None = None,
        newest_first: bool = False,
        limit: int = 1000,
    ) -> list[Logged]:
        side, order, start = ("<", "DESC", 2**62) if newest_first else (">", "ASC", 0)
        wanted = "substr(tag, 1, 1) != ?" if tag is None else "tag = ?"
        rows = self._select(
            # The cast is for a value that was edited by hand, which must still be read as bytes.
            f"SELECT position, CAST(value AS BLOB) FROM log WHERE position {side} ?"
            f" AND {wanted} ORDER BY position {order} LIMIT ?",
            (start if beyond is None else int(beyond), ASIDE if tag is None else tag, limit),
        )
        return [Logged(str(position), value) for position, value in rows]

    def _log_ends(self) -> tuple[int, int]:
        ((first, last),) = self._select(
            "SELECT (SELECT min(position) FROM log), (SELECT max(position) FROM log)"
        )
        return (first, last) if first else (1, 0)

    async def log_before(self, at: float) -> str | None:
        def is_late_enough(position: int) -> bool:
            rows = self._select("SELECT at FROM log WHERE position >= ? LIMIT 1", (position,))
            return not rows or rows[0][0] >= at

        first, last = self._log_ends()
        return str(first - 1 + bisect.bisect(range(first, last + 1), False, key=is_late_enough))

    async def log_size(self) -> int | None:
        first, last = self._log_ends()
        return last - first + 1

    async def log_has_hole(self, beyond: str | None, up_to: str | None = None) -> bool:
        # Positions are handed out without gaps.
        ((missing,),) = self._select(
            "SELECT high - low"
            " - (SELECT count(*) FROM log WHERE position > low AND position <= high)"
            " FROM (SELECT coalesce(?, max(seq), 0) AS high"
            " FROM sqlite_sequence WHERE name = 'log'),"
            " (SELECT max(?, coalesce(max(score), 0)) AS low FROM members WHERE name = ?)",
            (up_to and int(up_to), int(beyond or 0), _TRIMMED),
        )
        return bool(missing > 0)

    def copier(self) -> SqliteCopier:
        async def write(change: Change) -> None:
            await self._batcher.submit(lambda: change(self._writer))

        return SqliteCopier(self._connect, write, _TRIMMED)

    async def tidy(self) -> None:
        while await self._batcher.submit(self._delete_expired):
            pass

    def _delete_expired(self) -> bool:
        expired, bounds = (
            "SELECT key FROM entries WHERE expires <= ? LIMIT ?",
            (self.now(), _TIDY_ROWS),
        )
        # A total's shares go with it.
        self._writer.execute(f"DELETE FROM members WHERE name IN ({expired})", bounds)
        entries = self._writer.execute(f"DELETE FROM entries WHERE key IN ({expired})", bounds)
        old = (self.now() - self.retention, _TIDY_ROWS)
        (last,) = self._writer.execute(f"SELECT max(position) {_OLD_EVENTS}", old).fetchone()
        if last:
            self._writer.execute(_MARK_TRIMMED, (_TRIMMED, last))
        events = self._writer.execute(f"DELETE {_OLD_EVENTS}", old)
        return _TIDY_ROWS in (entries.rowcount, events.rowcount)

    async def _watch(self, key: str, version: str | None, timeout: float) -> bool:
        current = version_of((await self.read([key]))[0])
        if self._watched.get(key, current) != current:
            self._wake([key])
        self._watched[key] = current
        return current != version

    async def _poll(self) -> None:
        seen = None
        while True:
            await asyncio.sleep(_POLL)
            self._watched = {k: v for k, v in self._watched.items() if k in self._waiters}
            if not self._watched:
                continue
            with contextlib.suppress(StoreError):
                before, seen = seen, self._select("PRAGMA data_version")
                keys = list(self._watched) if before != seen else []
                for start in range(0, len(keys), 500):
                    page = keys[start : start + 500]
                    entries = zip(page, await self.read(page), strict=True)
                    self._wake([k for k, e in entries if version_of(e) != self._watched[k]])
