"""The one connection that carries a store's commands to the Redis primary.

Redis replicates after it has answered, so a failover can forget a commit. A batch with a commit
therefore ends with WAIT, on the same connection, and fails unless the replicas confirm it.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from hiredis import pack_command  # redis-py's own wrapper takes ten times as long
from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import (
    AskError,
    ClusterDownError,
    MovedError,
    NoScriptError,
    RedisError,
    ResponseError,
    TryAgainError,
)

from checkvalve.core.errors import StoreError
from checkvalve.store.base import TIMEOUT

_REPLICA_WAIT_MS = 2000
_SECOND_CHANCE = 0.5  # for a Redis that has already been silent for a whole TIMEOUT
_MUST_LAST = {"EVALSHA", "XADD", "DEL"}  # commits, and what a restore writes

Command = tuple[Any, ...]


class Target(ABC):
    """Where the primary is: at one address, behind Sentinel, or in a cluster."""

    def __init__(self, replicas: int | None) -> None:
        self.replicas = replicas  # how many must confirm a commit; None for all that are up

    @abstractmethod
    async def primary(self) -> Redis: ...

    @abstractmethod
    async def close(self) -> None: ...

    async def replicas_needed(self, primary: AbstractConnection) -> int:
        """Any may be promoted, and for a moment the others still confirm for the old primary."""
        if self.replicas is not None:
            return self.replicas
        return max(1, await self._replicas_up(primary))

    async def _replicas_up(self, primary: AbstractConnection) -> int:
        return 0

    def follow(self, move: MovedError) -> None:
        raise RedisError("this Redis is a node of a cluster; write redis+cluster://HOST,HOST")


class _NoneRan(RedisError):
    """The node sent every command of a batch elsewhere, so it is safe to send them there."""


class Link:
    def __init__(
        self, target: Target, prefix: str, script: bytes, on_loss: Callable[[], None]
    ) -> None:
        self._no_key = prefix + "nothing"
        self._target = target
        self._script = script
        self._on_loss = on_loss
        self._pool: ConnectionPool
        self._connection: AbstractConnection | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._silent = False
        self._has_scanned = False  # on this connection
        self._replicas = 0  # lowered only on a new connection, which finds the primary anew
        self._first_offset: int | None = None  # of replication, on this connection
        self._clock_offset = 0.0

    def now(self) -> float:
        return time.time() + self._clock_offset

    async def close(self) -> None:
        if self._connecting:
            self._connecting.cancel()
            await asyncio.wait([self._connecting])
        await self._target.close()

    async def exchange(self, commands: list[Command]) -> list[Any]:
        """A result or a StoreError for each command. If it raises, any of them may have run."""
        try:
            async with asyncio.timeout(TIMEOUT):
                try:
                    return await self._converse(commands)
                except _NoneRan:
                    await self._hang_up()
                    return await self._converse(commands)
        except (RedisError, OSError) as error:
            self._silent = isinstance(error, TimeoutError)
            self._on_loss()
            await self._hang_up()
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
        async with asyncio.timeout(TIMEOUT):
            pool = (await self._target.primary()).connection_pool
            connection = await pool.get_connection()  # type: ignore[no-untyped-call]
            try:
                self._replicas = await self._target.replicas_needed(connection)
                self._first_offset = None
                await connection.send_command("SCRIPT", "LOAD", self._script)
                await connection.read_response()
            except BaseException:
                await _discard(connection, pool)
                raise
        self._connection, self._pool = connection, pool

    async def _hang_up(self) -> None:
        connection, self._connection, self._has_scanned = self._connection, None, False
        if connection:
            await _discard(connection, self._pool)

    async def _converse(self, commands: list[Command]) -> list[Any]:
        connection = self._connection or await self._reconnect()
        extras: list[Command] = [("TIME",)]
        verbs = {command[0] for command in commands}
        if "SCAN" in verbs:
            self._check_cursors(commands)
            # SCAN names no key, so a node that has lost the namespace would just list too few.
            extras.append(("GET", self._no_key))
        needed = self._replicas if verbs & _MUST_LAST else 0
        if needed:
            extras.append(("WAIT", needed, _REPLICA_WAIT_MS))
        if self._target.replicas is None:
            extras.append(("ROLE",))
        asked_at = time.time()
        await connection.send_packed_command(
            b"".join(map(pack_command, [*commands, *extras])), False
        )
        results = await self._results(connection, len(commands))
        seconds, micros = await connection.read_response()
        self._set_clock(int(seconds) + int(micros) / 1e6, asked_at)
        if "SCAN" in verbs:
            (answer,) = await self._results(connection, 1, may_resend=False)
            if isinstance(answer, StoreError):
                raise RedisError(str(answer))
        if needed and (confirmed := await connection.read_response()) < needed:
            raise RedisError(
                f"too few Redis replicas confirmed the write: {confirmed} of {needed} "
                "(see wait_replicas)"
            )
        if self._target.replicas is None:
            self._count_replicas(await connection.read_response())
        return results

    def _check_cursors(self, commands: list[Command]) -> None:
        """On another node, or after a restart, a cursor would skip keys."""
        if not self._has_scanned and any(c[0] == "SCAN" and int(c[1]) for c in commands):
            raise RedisError("the connection to Redis changed while its keys were being listed")
        self._has_scanned = True

    async def _results(
        self, connection: AbstractConnection, count: int, *, may_resend: bool = True
    ) -> list[Any]:
        results: list[Any] = []
        moves: list[MovedError] = []
        for _ in range(count):
            try:
                results.append(await connection.read_response())
            except MovedError as move:
                moves.append(move)
            except (AskError, TryAgainError):
                # The keys are split between two shards, and neither can run a commit.
                results.append(StoreError("Redis Cluster is moving the namespace to another shard"))
            except ResponseError as error:
                if isinstance(error, NoScriptError | ClusterDownError) or "read only" in str(error):
                    raise  # a new connection loads the script, and finds the new primary
                results.append(StoreError(f"Redis: {error}"))
        if moves:
            self._target.follow(moves[-1])
            # What did run cannot be confirmed any more, and must not run again.
            raise (_NoneRan if may_resend and not results else RedisError)(
                "the namespace has moved to another node"
            )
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


async def _discard(connection: AbstractConnection, pool: ConnectionPool) -> None:
    await connection.disconnect(nowait=True)
    await pool.release(connection)
