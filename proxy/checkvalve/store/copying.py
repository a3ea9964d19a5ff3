"""What a backup asks of a store, beyond what calls do: to list its contents, and to refill it."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Sequence

from msgspec import Struct

PAGE = 200  # rows at a time; a stored reply can have megabytes


class Value(Struct, array_like=True, tag="v"):
    key: str
    value: bytes
    expires: float | None


class Member(Struct, array_like=True, tag="m"):
    index: str
    member: str
    score: float


class LogRow(Struct, array_like=True, tag="l"):
    position: str
    at: float
    tag: str
    value: bytes


Row = Value | Member | LogRow


class Copier(ABC):
    @abstractmethod
    def values(self, prefix: str = "") -> AsyncIterator[Sequence[Value]]:
        """Pages of the keys that start so. One that is there throughout comes at least once."""

    @abstractmethod
    def everything(self) -> AsyncIterator[Sequence[Row]]:
        """Pages of values, then of members, then of the log in its order.

        While servers write, the pages need not be of one moment.
        """

    @abstractmethod
    async def clear(self, keep: Collection[str]) -> None:
        """Deletes every index, the log, and every value but those with these keys."""

    @abstractmethod
    def position(self, row: LogRow, after: str | None) -> str:
        """Where a row goes in this store's log: where it was, if it is from this kind of store."""

    @abstractmethod
    async def extend_log(self, rows: Sequence[LogRow]) -> None:
        """Adds rows as they are, unsigned and at their own positions."""
