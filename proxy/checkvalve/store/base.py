"""What the engine may ask of a store."""

import asyncio
import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from checkvalve.core.errors import CheckvalveError
from checkvalve.store.copying import Copier
from checkvalve.store.signing import Signer

FORMAT = 1
# A store that is silent for this long counts as down. Well below a lease, so that a
# slow store shows as an outage and not as a lost owner.
TIMEOUT = 4.0
ROUNDING = 1e-9  # sums of prices are not exact
TALLY_VERSION = "0" * 16
ASIDE = "#"  # starts the tag of a log entry that is no event, and is found by its tag alone


class Entry(NamedTuple):
    version: str  # random for each commit, so a key that was deleted and put again differs
    value: bytes


class Logged(NamedTuple):
    position: str
    value: bytes


class Expect(NamedTuple):
    """The commit fails unless the key has this version; None means that it is absent."""

    key: str
    version: str | None


class Put(NamedTuple):
    key: str
    value: bytes
    ttl: float | None = None  # frees space only: no decision may rest on a key having expired
    wake: bool = False  # tell those who `wait` for the key


class Delete(NamedTuple):
    key: str


class Add(NamedTuple):
    """Adds to the whole number at a key, which starts at 0."""

    key: str
    amount: int
    ttl: float


class Raise(NamedTuple):
    """Sets the whole number at a key, unless it is higher already."""

    key: str
    number: int
    ttl: float


class Charge(NamedTuple):
    """Adds a share to the total at a key. The commit fails if that would pass the ceiling.

    With a window, shares count for that long. They are the members of the index of the same name,
    and those that are too old leave the total at the next charge.
    """

    key: str
    payer: str
    amount: float  # negative to take that payer's share back
    at: float
    window: float | None
    ceiling: float | None
    ttl: float | None

    @property
    def member(self) -> str:
        return f"{float(abs(self.amount))!r} {self.payer}"

    def refund(self) -> "Charge":
        return self._replace(amount=-self.amount, ceiling=None)


def share_amount(member: str) -> float:
    return float(member.partition(" ")[0])


class Index(NamedTuple):
    """Files a member under a score, or with None removes it."""

    name: str
    member: str
    score: float | None


class Append(NamedTuple):
    """Adds to the one log. The entry can also be found by its tag."""

    value: bytes
    tag: str
    bookmark: tuple[str, bytes] | None = None  # a key and value to keep for as long as the entry


Op = Expect | Put | Delete | Add | Raise | Charge | Index | Append


class Conflict(Exception):
    """An Expect or a ceiling did not hold, and nothing was changed."""

    def __init__(self, key: str) -> None:
        super().__init__(key)
        self.key = key


class NewerFormat(CheckvalveError):
    def __init__(self, where: str, found: int) -> None:
        super().__init__(
            f"{where} has store format {found}, and this version of Checkvalve knows {FORMAT}; "
            "it was left untouched. Upgrade Checkvalve."
        )


def position_order(position: str) -> tuple[int, ...]:
    """Positions in the log sort by this."""
    return tuple(map(int, position.split("-")))


def version_of(entry: Entry | None) -> str | None:
    return entry.version if entry else None


def unchanged(keys: Sequence[str], entries: Sequence[Entry | None]) -> list[Op]:
    """Expects each key to be as it was read."""
    return [Expect(key, version_of(entry)) for key, entry in zip(keys, entries, strict=True)]


class Store(ABC):
    """Every method that reaches the store raises StoreError when it cannot."""

    name: str  # for people; holds no password

    def __init__(self, retention: float) -> None:
        self.retention = retention  # of the log
        self.signer: Signer | None = None
        self.errors = 0  # so far, including those that no caller heard of
        self._waiters: dict[str, set[asyncio.Future[None]]] = {}

    @abstractmethod
    async def open(self) -> list[str]:
        """Connects, checks the format, and returns warnings for the operator."""

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    def now(self) -> float:
        """Unix time by the store's clock, which all replicas share."""

    @abstractmethod
    async def read(self, keys: Sequence[str]) -> list[Entry | None]:
        """All as of one moment."""

    @abstractmethod
    async def commit(self, ops: Sequence[Op]) -> str:
        """All or nothing, durably. Returns the version of what it put, or raises Conflict."""

    def commit_soon(self, ops: Sequence[Op]) -> "asyncio.Future[Any]":
        """For a commit with no expectation that nobody waits for. It may go with the next one."""
        return asyncio.ensure_future(self.commit(ops))

    @abstractmethod
    async def members(
        self,
        index: str,
        *,
        above: float = -math.inf,
        up_to: float | None = None,
        offset: int = 0,
        limit: int = 1000,
    ) -> list[tuple[str, float]]:
        """Members with their scores, the lowest first."""

    @abstractmethod
    async def log(
        self,
        *,
        tag: str | None = None,
        beyond: str | None = None,
        newest_first: bool = False,
        limit: int = 1000,
    ) -> list[Logged]:
        """A page of the log. `beyond` is the last position of the page before."""

    async def log_before(self, at: float) -> str | None:
        """A `beyond` from which the log has all that was appended at that time or later."""
        return None

    async def log_size(self) -> int | None:
        """About how many entries the log has, if that is cheap to say."""
        return None

    async def log_has_hole(self, beyond: str | None, up_to: str | None = None) -> bool:
        """Whether a later entry was deleted, and not by `tidy`. It need not look past `up_to`."""
        return False

    def copier(self) -> Copier:
        """For backups. A store that only stands in front of another has none."""
        raise NotImplementedError

    @abstractmethod
    async def tidy(self) -> None:
        """Frees what has expired."""

    @abstractmethod
    async def _watch(self, key: str, version: str | None, timeout: float) -> bool:
        """Arranges for `_wake(key)` on a change, and says whether there has been one already."""

    def _count_error(self) -> None:
        self.errors += 1

    def _prepared(self, ops: Sequence[Op]) -> list[Op]:
        """With entries signed, which must be in the order in which they will be applied."""
        prepared: list[Op] = []
        for op in ops:
            if type(op) is not Append:
                prepared.append(op)
                continue
            prepared.append(Append(self.signer.sign(op.value), op.tag) if self.signer else op)
            if op.bookmark:
                prepared.append(Put(*op.bookmark, self.retention))
        return prepared

    async def wait(self, key: str, version: str | None, timeout: float) -> None:
        """Returns once the key has another version, at the timeout, or now and then early."""
        woken = asyncio.get_running_loop().create_future()
        waiters = self._waiters.setdefault(key, set())
        waiters.add(woken)
        try:
            if not await self._watch(key, version, timeout):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(timeout):
                        await woken
        finally:
            waiters.discard(woken)
            if not waiters:
                del self._waiters[key]

    def wake_all(self) -> None:
        self._wake(self._waiters)

    def _wake(self, keys: Iterable[str]) -> None:
        for key in keys:
            for woken in self._waiters.get(key, ()):
                if not woken.done():
                    woken.set_result(None)
