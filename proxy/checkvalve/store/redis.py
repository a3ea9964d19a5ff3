"""The store for several replicas. Every commit is one run of commit.lua."""

import asyncio
import contextlib
import hashlib
import math
import time
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

from hiredis import pack_command  # redis-py's own wrapper takes ten times as long
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import NoScriptError, RedisError, ResponseError

from checkvalve.core.errors import StoreError
from checkvalve.core.ids import new_token
from checkvalve.store.base import (
    ASIDE,
    FORMAT,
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
    position_order,
    version_of,
)
from checkvalve.store.batching import Batcher
from checkvalve.store.redis_url import connect

PREFIX = "{checkvalve}:"  # one hash tag, so that a script may touch any of them
_LOG = PREFIX + "log"
_WATCHED = PREFIX + "watched"
_FORMAT = PREFIX + "format"
_CHANNEL = "checkvalve:changes"
_SCRIPT = resources.files(__package__).joinpath("commit.lua").read_bytes()
_SHA = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()
_VERSION_SIZE = 16
_REPLICA_WAIT_MS = 2000
_PING_EVERY = 5.0
_SECOND_CHANCE = 0.5  # for a Redis that has already been silent for a whole TIMEOUT

Command = tuple[Any, ...]
Encoded = tuple[str, str, Any, Any]  # as commit.lua takes it: key, kind, and two values


class RedisStore(Store):
    """The commands of one loop turn are written together, on one connection."""

    def __init__(self, url: str, retention: float) -> None:
        super().__init__(retention)
        self._target = connect(url)
        self.name = self._target.name
        self._batcher: Batcher[Command] = Batcher(self._exchange)
        self._connection: AbstractConnection | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._silent = False
        self._replicas = 0  # lowered only on a new connection, which finds the primary anew
        self._first_offset: int | None = None  # of replication, on this connection
        self._clock_offset = 0.0
        self._listener: asyncio.Task[None] | None = None

    async def open(self) -> list[str]:
        try:
            found = int(await self._batcher.submit(("GET", _FORMAT)) or 0)
            if found > FORMAT:
                raise NewerFormat(self.name, found)
            await self._batcher.submit(("SET", _FORMAT, FORMAT, "NX"))
            await self._rehearse()
            await self.tidy()  # needs Redis 6.2, which is better learnt now
        except BaseException as error:
            await self.close()
            if isinstance(error, StoreError):
                raise StoreError(f"cannot use {self.name}: {error}") from None
            raise
        self._listener = asyncio.create_task(self._listen())
        return await self._warnings()

    async def open_to_read(self) -> None:
        """Creates nothing and changes nothing."""
        try:
            found = int(await self._batcher.submit(("GET", _FORMAT)) or 0)
        except StoreError as error:
            await self.close()
            raise StoreError(f"cannot use {self.name}: {error}") from None
        if found != FORMAT:
            await self.close()
            if found > FORMAT:
                raise NewerFormat(self.name, found)
            raise StoreError(f"no Checkvalve server has used {self.name}")

    async def _rehearse(self) -> None:
        """Redis does not roll back, so a command that its ACL refuses would leave half a commit."""
        name, key = "rehearsal", f"rehearsal:{new_token()}"
        log = f"{PREFIX}t:{name}:log"
        ops: list[Op] = [Expect(key, None), Put(key, b"", 1, wake=True), Delete(key)]
        ops += [Index(name, "", 0), Index(name, "", None), Append(b"", name)]
        for command in (self._script(ops, new_token(), log), ("DEL", log, f"{PREFIX}t:{name}")):
            await self._batcher.submit(command)

    async def _warnings(self) -> list[str]:
        warnings = []
        try:
            await self._batcher.submit(("PUBLISH", _CHANNEL, ""))
        except StoreError:
            warnings.append(f"Redis refused the channel {_CHANNEL}, so waiting calls wake late")
        try:
            info = (await self._batcher.submit(("INFO",))).decode(errors="replace")
        except StoreError:
            return [*warnings, "Redis refused INFO, so its persistence and eviction are unchecked"]
        if "aof_enabled:1" not in info:
            warnings.append("Redis has no AOF: a restart forgets sent writes. Set appendonly yes")
        if "maxmemory_policy:noeviction" not in info:
            warnings.append("Redis may evict records. Set maxmemory-policy noeviction")
        return warnings

    async def close(self) -> None:
        if self._listener:
            self._listener.cancel()
            await asyncio.wait([self._listener])
        await self._batcher.idle()
        if self._connecting:
            self._connecting.cancel()
            await asyncio.wait([self._connecting])
        await self._target.client.connection_pool.disconnect()
        for sentinel in self._target.sentinel.sentinels if self._target.sentinel else ():
            await sentinel.aclose()

    def now(self) -> float:
        return time.time() + self._clock_offset

    async def _exchange(self, commands: list[Command]) -> list[Any]:
        connection = self._connection
        try:
            async with asyncio.timeout(TIMEOUT):
                connection = connection or await self._reconnect()
                return await self._converse(connection, commands)
        except (RedisError, OSError) as error:
            self._silent = isinstance(error, TimeoutError)
            if self.signer:
                self.signer.restart()
            if connection:
                self._connection = None
                await self._discard(connection)
            raise StoreError(str(error) or "Redis did not answer in time") from None

    async def _reconnect(self) -> AbstractConnection:
        """An attempt outlives those who wait for it, so a hung Redis holds up each call briefly."""
        if self._connecting is None or self._connecting.done():
            self._connecting = asyncio.create_task(self._connect())
            self._connecting.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.wait([self._connecting], timeout=_SECOND_CHANCE if self._silent else None)
        if not self._connecting.done():
            raise TimeoutError
        self._connecting.result()
        assert self._connection
        return self._connection

    async def _connect(self) -> None:
        pool = self._target.client.connection_pool
        async with asyncio.timeout(TIMEOUT):
            connection = await pool.get_connection()  # type: ignore[no-untyped-call]
            try:
                self._replicas, self._first_offset = await self._target.replicas_needed(), None
                await connection.send_command("SCRIPT", "LOAD", _SCRIPT)
                await connection.read_response()
            except BaseException:
                await self._discard(connection)
                raise
        self._connection = connection

    async def _discard(self, connection: AbstractConnection) -> None:
        await connection.disconnect(nowait=True)
        await self._target.client.connection_pool.release(connection)

    async def _converse(self, connection: AbstractConnection, commands: list[Command]) -> list[Any]:
        extras: list[Command] = [("TIME",)]
        needed = self._replicas if any(c[0] == "EVALSHA" for c in commands) else 0
        if needed:
            extras.append(("WAIT", needed, _REPLICA_WAIT_MS))
        if self._target.replicas is None:
            extras.append(("ROLE",))
        asked_at = time.time()
        await connection.send_packed_command(
            b"".join(map(pack_command, [*commands, *extras])), False
        )
        results: list[Any] = []
        for _ in commands:
            try:
                results.append(await connection.read_response())
            except ResponseError as error:
                if isinstance(error, NoScriptError) or "read only" in str(error):
                    raise  # a new connection loads the script, and finds the new primary
                results.append(StoreError(f"Redis: {error}"))
        seconds, micros = await connection.read_response()
        self._set_clock(int(seconds) + int(micros) / 1e6, asked_at)
        if needed and await connection.read_response() < needed:
            raise RedisError("too few Redis replicas confirmed the write")
        if self._target.replicas is None:
            self._count_replicas(await connection.read_response())
        return results

    def _count_replicas(self, role: list[Any]) -> None:
        """Takes in those that came back. A hung one is listed too, but has not moved."""
        if role[0] != b"master":
            raise RedisError("this Redis is no longer the primary")
        if self._first_offset is None:
            self._first_offset = role[1]
        moving = sum(int(offset) > self._first_offset for _, _, offset in role[2])
        self._replicas = max(self._replicas, moving)

    def _set_clock(self, reported: float, asked_at: float) -> None:
        """Moves only as far as the answer proves: one that was read late must not hide a pause."""
        self._clock_offset = min(
            max(self._clock_offset, reported - time.time()), reported - asked_at
        )

    async def read(self, keys: Sequence[str]) -> list[Entry | None]:
        if not keys:
            return []
        values = await self._batcher.submit(("MGET", *[PREFIX + "k:" + key for key in keys]))
        return [
            None if value is None else Entry(value[:_VERSION_SIZE].decode(), value[_VERSION_SIZE:])
            for value in values
        ]

    async def commit(self, ops: Sequence[Op]) -> str:
        ops, version = self._prepared(ops), new_token()
        if failed := await self._batcher.submit(self._script(ops, version, _LOG)):
            raise Conflict(str(ops[failed - 1][0]))
        return version

    def commit_soon(self, ops: Sequence[Op]) -> "asyncio.Future[Any]":
        return self._batcher.submit(self._script(self._prepared(ops), new_token(), _LOG), lazy=True)

    def _script(self, ops: Sequence[Op], version: str, log: str) -> Command:
        keys, shares = [log, _WATCHED], []
        args: list[Any] = [version, _millis(self.retention), _CHANNEL]
        for op in ops:
            key, kind, first, second = _ENCODERS[type(op)](*op)
            keys.append(PREFIX + key)
            args += (kind, first, second)
            if kind == "charge":
                shares.append(f"{PREFIX}i:{op[0]!s}")
        return ("EVALSHA", _SHA, len(keys) + len(shares), *keys, *shares, *args)

    async def members(
        self,
        index: str,
        *,
        above: float = -math.inf,
        up_to: float | None = None,
        offset: int = 0,
        limit: int = 1000,
    ) -> list[tuple[str, float]]:
        bounds = f"({above}", "+inf" if up_to is None else up_to
        flat = await self._batcher.submit(
            ("ZRANGEBYSCORE", f"{PREFIX}i:{index}", *bounds, "WITHSCORES", "LIMIT", offset, limit)
        )
        return [(flat[at].decode(), float(flat[at + 1])) for at in range(0, len(flat), 2)]

    async def log(
        self,
        *,
        tag: str | None = None,
        beyond: str | None = None,
        newest_first: bool = False,
        limit: int = 1000,
    ) -> list[Logged]:
        command, first, last = ("XREVRANGE", "+", "-") if newest_first else ("XRANGE", "-", "+")
        stream = _LOG if tag is None else f"{PREFIX}t:{tag}"
        while True:
            start = first if beyond is None else f"({beyond}"
            rows = page = await self._batcher.submit((command, stream, start, last, "COUNT", limit))
            if tag is None:
                rows = [row for row in page if row[1][0] == b"v"]
            else:
                lookups = [self._batcher.submit(("XRANGE", _LOG, at, at)) for at, _ in page]
                rows = [row for found in await asyncio.gather(*lookups) for row in found]
            if rows or not page:
                return [Logged(position.decode(), fields[1]) for position, fields in rows]
            beyond = page[-1][0].decode()  # none of these is an event that the log still has

    async def log_before(self, at: float) -> str | None:
        return f"{max(0, int(at * 1000) - 1)}-0"

    async def log_size(self) -> int | None:
        return int(await self._batcher.submit(("XLEN", _LOG)))

    async def log_has_hole(self, beyond: str | None, up_to: str | None = None) -> bool:
        try:
            flat = await self._batcher.submit(("XINFO", "STREAM", _LOG))
        except StoreError:
            return False  # there is no log yet, or an ACL refuses the command
        # Redis 7 has this. XDEL moves it, and XTRIM does not.
        deleted = dict(zip(flat[::2], flat[1::2], strict=True)).get(b"max-deleted-entry-id", b"0-0")
        return position_order(deleted.decode()) > position_order(beyond or "0-0")

    async def tidy(self) -> None:
        oldest = max(0, int((self.now() - self.retention) * 1000))
        while await self._batcher.submit(("XTRIM", _LOG, "MINID", "~", oldest)):
            pass  # in steps, so that Redis is never busy for long
        await self._batcher.submit(("XTRIM", _LOG, "MINID", oldest))
        await self._batcher.submit(("ZREMRANGEBYSCORE", _WATCHED, "-inf", self.now()))

    async def _watch(self, key: str, version: str | None, timeout: float) -> bool:
        # Only watched keys are published, so that replicas do not hear of every call.
        until = self.now() + timeout + TIMEOUT
        _, entries = await asyncio.gather(
            self._batcher.submit(("ZADD", _WATCHED, "GT", until, f"{PREFIX}k:{key}")),
            self.read([key]),
        )
        return version_of(entries[0]) != version

    async def _listen(self) -> None:
        while True:
            with contextlib.suppress(RedisError, OSError):
                async with self._target.client.pubsub() as subscription:
                    async with asyncio.timeout(TIMEOUT):
                        await subscription.subscribe(_CHANNEL)
                    await self._relay(subscription)
            await asyncio.sleep(0.5)

    async def _relay(self, subscription: Any) -> None:
        """Returns when the connection has gone quiet even to a ping."""
        pinged = False
        while True:
            message = await subscription.get_message(timeout=_PING_EVERY)
            if message is None:
                if pinged:
                    return
                await subscription.ping()
            elif message["type"] == "subscribe":
                self.wake_all()  # changes may have been missed before this
            elif message["type"] == "message":
                self._wake([message["data"].decode().removeprefix(PREFIX + "k:")])
            pinged = message is None


def _millis(seconds: float) -> int:
    return math.ceil(seconds * 1000) if seconds > 0 else 1


def _encode_put(key: str, value: bytes, ttl: float | None, wake: bool) -> Encoded:
    return f"k:{key}", "put+wake" if wake else "put", value, "" if ttl is None else _millis(ttl)


def _encode_charge(*fields: Any) -> Encoded:
    op = Charge(*fields)
    numbers = (op.amount, op.at, op.window, op.ceiling, op.ttl and _millis(op.ttl))
    return (
        f"k:{op.key}",
        "charge",
        op.member,
        ",".join("" if n is None else repr(n) for n in numbers),
    )


def _encode_index(name: str, member: str, score: float | None) -> Encoded:
    return f"i:{name}", "unindex" if score is None else "index", member, score or 0


def _encode_append(value: bytes, tag: str, _bookmark: object) -> Encoded:
    return f"t:{tag}", "append", value, "aside" if tag.startswith(ASIDE) else "v"


_ENCODERS: dict[type, Callable[..., Encoded]] = {
    Expect: lambda key, version: (f"k:{key}", "expect", version or "", ""),
    Put: _encode_put,
    Delete: lambda key: (f"k:{key}", "delete", "", ""),
    Add: lambda key, amount, ttl: (f"k:{key}", "add", amount, _millis(ttl)),
    Raise: lambda key, number, ttl: (f"k:{key}", "raise", number, _millis(ttl)),
    Charge: _encode_charge,
    Index: _encode_index,
    Append: _encode_append,
}
