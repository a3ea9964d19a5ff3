"""The store as a server uses it: it takes a commit only while it is the store that it was."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from typing import Any

from checkvalve.backups.identity import (
    KEY,
    PROBLEMS,
    Found,
    Identity,
    Seen,
    Witness,
    find,
    problem_of,
    raise_mark,
)
from checkvalve.core.errors import StoreChanged
from checkvalve.core.ids import new_token
from checkvalve.engine.state.ledger import micros
from checkvalve.home import Home
from checkvalve.store.base import Append, Conflict, Entry, Expect, Logged, Op, Store
from checkvalve.store.vault import Vault

log = logging.getLogger(__name__)

CHECK_EVERY = 1.0
_FILE_GONE = "the store's file was emptied or replaced under this server; restart the server"


class FencedStore(Store):
    """A refused commit is an outage to the engine: nothing is sent, and plain reads pass.

    Every commit expects the identity, which stops it at once in an emptied store. An earlier copy
    has the same identity, and a commit would raise its mark and hide it. But a copy comes with a
    restart or a failover, so after any error the mark is checked before the next commit.
    """

    def __init__(self, inner: Store, home: Home) -> None:
        super().__init__(inner.retention)
        self.name, self._inner = inner.name, inner
        self.problem = ""  # for people
        self._witness = Witness(home, inner)
        self._seen: Seen | None = None
        self._version: str | None = None  # of the identity
        self._checked_errors = 0  # how many the inner store had counted at the last check
        self._checking: asyncio.Task[None] | None = None
        self._inode: int | None = None

    async def open(self) -> list[str]:
        self._seen = self._witness.read()
        warnings = await self._inner.open()
        self._inode = self._current_inode()
        return warnings

    async def start(self, vault: Vault) -> None:
        await vault.check_against(self._inner)
        self.signer = self._inner.signer
        await self.check()

    async def close(self) -> None:
        if self._checking:
            self._checking.cancel()
            await asyncio.wait([self._checking])
        await self._inner.close()
        self._witness.close()

    async def check(self) -> None:
        """Compares the store with the witness. Those who ask together share one look."""
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self._check())
            self._checking.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(self._checking)

    async def _check(self) -> None:
        if self._current_inode() != self._inode or self.problem == _FILE_GONE:
            self._report(_FILE_GONE)  # SQLite would go on with a file that nobody else can see
            return
        while True:
            # Taken first, as a commit that ends later is not in the read.
            seen, errors = self._seen, self._inner.errors
            found = await find(self._inner)
            with contextlib.suppress(Conflict):
                await self._act_on(found, seen)
                self._checked_errors = errors
                return

    async def _act_on(self, found: Found, seen: Seen | None) -> None:
        identity, version, mark = found
        as_read = Expect(KEY, version)
        if problem := problem_of(found, seen):
            self._report(PROBLEMS.get(problem, problem))
            if seen and not (identity and identity.problem):  # other replicas may not know
                doubted = Identity(new_token(), 0, problem, seen.mark)
                await self._inner.commit([as_read, doubted.put()])
            return
        if identity is None:
            identity = Identity(new_token())
            version = await self._inner.commit([as_read, identity.put()])
        elif seen is None or seen.id != identity.id or mark > seen.mark:
            # What was only read may not have reached Redis's replicas. A commit waits for them.
            await self._inner.commit([as_read, raise_mark(mark)])
        if seen and seen.id != identity.id and self.signer:
            self.signer.seal = 0  # the log's chain goes on from where this store has it
        self._version = version
        self._remember(Seen(identity.id, mark))
        if self._witness.is_behind and self._seen:
            self._witness.update(self._seen)
        self._report("")

    def _current_inode(self) -> int | None:
        with contextlib.suppress(FileNotFoundError):
            if self._witness.database and (stat := self._witness.database.stat()).st_size:
                return stat.st_ino
        return None

    def _remember(self, seen: Seen) -> None:
        if self._seen is None or self._seen.id != seen.id or self._seen.mark < seen.mark:
            self._seen = seen
            self._witness.update(seen)

    def _report(self, problem: str) -> None:
        if problem != self.problem and self._version:  # at the start, it is among the warnings
            log.warning(f"writes are refused: {problem}" if problem else "writes are taken again")
        self.problem = problem

    @property
    def _is_in_doubt(self) -> bool:
        return bool(self.problem) or self._inner.errors != self._checked_errors

    def _refusal(self) -> StoreChanged:
        return StoreChanged(self.problem or "the store was restored a moment ago")

    async def commit(self, ops: Sequence[Op]) -> str:
        version = self._version
        if self._is_in_doubt:
            await self.check()
            # The operations rest on what was read before, perhaps from the store as it was.
            if self.problem or version != self._version:
                raise self._refusal()
        assert self._seen
        store_id, mark = self._seen.id, 0
        fenced: list[Op] = [Expect(KEY, version), *ops]
        if Append in map(type, ops):
            mark = max(micros(self.now()), self._seen.mark + 1)
            fenced.append(raise_mark(mark))
        try:
            made = await self._inner.commit(fenced)
        except Conflict as conflict:
            if conflict.key != KEY:
                raise
            await self.check()
            raise self._refusal() from None
        if mark and store_id == self._seen.id:
            self._remember(Seen(store_id, mark))
        return made

    def commit_soon(self, ops: Sequence[Op]) -> "asyncio.Future[Any]":
        """These only note deliveries, so one that lands in the wrong store does no harm."""
        if self._is_in_doubt:
            return super().commit_soon(ops)
        return self._inner.commit_soon(ops)

    def now(self) -> float:
        return self._inner.now()

    async def read(self, keys: Sequence[str]) -> list[Entry | None]:
        return await self._inner.read(keys)

    async def members(self, index: str, **page: Any) -> list[tuple[str, float]]:
        return await self._inner.members(index, **page)

    async def log(self, **page: Any) -> list[Logged]:
        return await self._inner.log(**page)

    async def log_before(self, at: float) -> str | None:
        return await self._inner.log_before(at)

    async def log_size(self) -> int | None:
        return await self._inner.log_size()

    async def log_has_hole(self, beyond: str | None, up_to: str | None = None) -> bool:
        return await self._inner.log_has_hole(beyond, up_to)

    async def tidy(self) -> None:
        await self._inner.tidy()

    async def wait(self, key: str, version: str | None, timeout: float) -> None:
        await self._inner.wait(key, version, timeout)

    def wake_all(self) -> None:
        self._inner.wake_all()

    async def _watch(self, key: str, version: str | None, timeout: float) -> bool:
        raise NotImplementedError  # the inner store's `wait` has its own
