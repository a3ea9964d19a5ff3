"""The store for several replicas. Every commit is one run of commit.lua."""

import asyncio
import contextlib
import hashlib
import math
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

from redis.exceptions import RedisError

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
from checkvalve.store.redis_copier import RedisCopier
from checkvalve.store.redis_link import Command, Link
from checkvalve.store.redis_url import connect

PREFIX = "{checkvalve}:"  # of the default namespace
_CHANNEL = "checkvalve:changes"
_SCRIPT = resources.files(__package__).joinpath("commit.lua").read_bytes()
_SHA = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()
_VERSION_SIZE = 16
_PING_EVERY = 5.0

Encoded = tuple[str, str, Any, Any]  # as commit.lua takes it: key, kind, and two values


class RedisStore(Store):
    """The commands of one loop turn are written together, on one connection."""

    def __init__(self, url: str, retention: float, namespace: str | None = None) -> None:
        super().__init__(retention)
        # The braces are a hash tag: a cluster keeps all of a namespace on one shard, so that one
        # script may touch any of its keys.
        self._prefix = f"{{checkvalve:{namespace}}}:" if namespace else PREFIX
        self._channel = f"{_CHANNEL}:{namespace}" if namespace else _CHANNEL
        self._log = self._prefix + "log"
        self._watched = self._prefix + "watched"
        self._format = self._prefix + "format"
        self._target, name = connect(url, self._prefix)
        self.name = f"namespace {namespace} of {name}" if namespace else name
        self._link = Link(self._target, self._prefix, _SCRIPT, self._lost_connection)
        self._batcher: Batcher[Command] = Batcher(self._link.exchange, self._count_error)
        self._listener: asyncio.Task[None] | None = None

    async def open(self) -> list[str]:
        try:
            found = int(await self._batcher.submit(("GET", self._format)) or 0)
            if found > FORMAT:
                raise NewerFormat(self.name, found)
            await self._batcher.submit(("SET", self._format, FORMAT, "NX"))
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
            found = int(await self._batcher.submit(("GET", self._format)) or 0)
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
        log = f"{self._prefix}t:{name}:log"
        ops: list[Op] = [Expect(key, None), Put(key, b"", 1, wake=True), Delete(key)]
        ops += [Index(name, "", 0), Index(name, "", None), Append(b"", name)]
        for command in (
            self._script(ops, new_token(), log),
            ("DEL", log, f"{self._prefix}t:{name}"),
        ):
            await self._batcher.submit(command)

    async def _warnings(self) -> list[str]:
        warnings = []
        try:
            await self._batcher.submit(("PUBLISH", self._channel, ""))
        except StoreError:
            warnings.append(
                f"Redis refused the channel {self._channel}, so waiting calls wake late"
            )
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
        await self._link.close()

    def now(self) -> float:
        return self._link.now()

    def _lost_connection(self) -> None:
        if self.signer:
            self.signer.restart()

    async def read(self, keys: Sequence[str]) -> list[Entry | None]:
        if not keys:
            return []
        values = await self._batcher.submit(("MGET", *[self._prefix + "k:" + key for key in keys]))
        return [
            None if value is None else Entry(value[:_VERSION_SIZE].decode(), value[_VERSION_SIZE:])
            for value in values
        ]

    async def commit(self, ops: Sequence[Op]) -> str:
        ops, version = self._prepared(ops), new_token()
        if failed := await self._batcher.submit(self._script(ops, version, self._log)):
            raise Conflict(str(ops[failed - 1][0]))
        return version

    def commit_soon(self, ops: Sequence[Op]) -> "asyncio.Future[Any]":
        return self._batcher.submit(
            self._script(self._prepared(ops), new_token(), self._log), lazy=True
        )

    def _script(self, ops: Sequence[Op], version: str, log: str) -> Command:
        keys, shares = [log, self._watched], []
        args: list[Any] = [version, _millis(self.retention), self._channel]
        for op in ops:
            key, kind, first, second = _ENCODERS[type(op)](*op)
            keys.append(self._prefix + key)
            args += (kind, first, second)
            if kind == "charge":
                shares.append(f"{self._prefix}i:{op[0]!s}")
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
            (
                "ZRANGEBYSCORE",
                f"{self._prefix}i:{index}",
                *bounds,
                "WITHSCORES",
                "LIMIT",
                offset,
                limit,
            )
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
        stream = self._log if tag is None else f"{self._prefix}t:{tag}"
        while True:
            start = first if beyond is None else f"({beyond}"
            rows = page = await self._batcher.submit((command, stream, start, last, "COUNT", limit))
            if tag is None:
                rows = [row for row in page if row[1][0] == b"v"]
            else:
                lookups = [self._batcher.submit(("XRANGE", self._log, at, at)) for at, _ in page]
                rows = [row for found in await asyncio.gather(*lookups) for row in found]
            if rows or not page:
                return [Logged(position.decode(), fields[1]) for position, fields in rows]
            beyond = page[-1][0].decode()  # none of these is an event that the log still has

    async def log_before(self, at: float) -> str | None:
        return f"{max(0, int(at * 1000) - 1)}-0"

    async def log_size(self) -> int | None:
        return int(await self._batcher.submit(("XLEN", self._log)))

    async def log_has_hole(self, beyond: str | None, up_to: str | None = None) -> bool:
        try:
            flat = await self._batcher.submit(("XINFO", "STREAM", self._log))
        except StoreError:
            return False  # there is no log yet, or an ACL refuses the command
        # Redis 7 has this. XDEL moves it, and XTRIM does not.
        deleted = dict(zip(flat[::2], flat[1::2], strict=True)).get(b"max-deleted-entry-id", b"0-0")
        return position_order(deleted.decode()) > position_order(beyond or "0-0")

    def copier(self) -> RedisCopier:
        return RedisCopier(self, self._batcher.submit, self._prefix)

    async def tidy(self) -> None:
        oldest = max(0, int((self.now() - self.retention) * 1000))
        while await self._batcher.submit(("XTRIM", self._log, "MINID", "~", oldest)):
            pass  # in steps, so that Redis is never busy for long
        await self._batcher.submit(("XTRIM", self._log, "MINID", oldest))
        await self._batcher.submit(("ZREMRANGEBYSCORE", self._watched, "-inf", self.now()))

    async def _watch(self, key: str, version: str | None, timeout: float) -> bool:
        # Only watched keys are published, so that replicas do not hear of every call.
        until = self.now() + timeout + TIMEOUT
        _, entries = await asyncio.gather(
            self._batcher.submit(("ZADD", self._watched, "GT", until, f"{self._prefix}k:{key}")),
            self.read([key]),
        )
        return version_of(entries[0]) != version

    async def _listen(self) -> None:
        while True:
            with contextlib.suppress(RedisError, OSError):
                async with (await self._target.primary()).pubsub() as subscription:
                    async with asyncio.timeout(TIMEOUT):
                        await subscription.subscribe(self._channel)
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
                self._wake([message["data"].decode().removeprefix(self._prefix + "k:")])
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
