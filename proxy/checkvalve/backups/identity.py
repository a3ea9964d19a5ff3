"""Which store this is, and what a home folder remembers of it."""

import logging
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from checkvalve.core import codec
from checkvalve.core.errors import CheckvalveError
from checkvalve.core.ids import digest
from checkvalve.home import Home
from checkvalve.store.base import Put, Raise, Store, version_of
from checkvalve.store.sqlite import SqliteStore

log = logging.getLogger(__name__)

KEY, MARK = "store-identity", "store-mark"
FOR_EVER = 100 * 365 * 86400.0

EMPTIED, REPLACED, PUT_BACK = "emptied", "replaced", "put back"
RESTORING, MOVING_IN, MOVED = "restoring", "moving in", "moved"
_WAYS_ON = "run `checkvalve restore FILE`, or `checkvalve store accept` to go on with it as it is"
PROBLEMS = {
    EMPTIED: f"the store was emptied; {_WAYS_ON}",
    REPLACED: f"the store was replaced by another; {_WAYS_ON}",
    PUT_BACK: f"the store has lost its latest changes, as an earlier copy would; {_WAYS_ON}",
    RESTORING: "the store is being restored; if that was cut short, run it again",
    MOVING_IN: "`checkvalve restore --move` is filling the store; if that was cut short, "
    "run it again",
    MOVED: "the store was closed by `checkvalve backup --final`; use the one that it moved to, "
    "or open this one again with `checkvalve store accept`",
}


class Identity(Struct):
    id: str
    accepted_at: int = 0  # when an operator took it on, in microseconds like a mark
    problem: str = ""
    lost_until: int = 0  # with a problem: the mark that the store should have had

    def put(self) -> Put:
        return Put(KEY, codec.encode(self))


class Found(NamedTuple):
    identity: Identity | None  # None in a new store, and in one that only an older version has used
    version: str | None
    mark: int


class Seen(NamedTuple):
    id: str
    mark: int


async def find(store: Store) -> Found:
    entry, mark = await store.read([KEY, MARK])
    identity = codec.decode(entry.value, Identity) if entry else None
    return Found(identity, version_of(entry), int(mark.value) if mark else 0)


def raise_mark(mark: int) -> Raise:
    return Raise(MARK, mark, FOR_EVER)


def problem_of(found: Found, seen: Seen | None) -> str:
    """Why one who has seen that must not trust this store."""
    identity = found.identity
    if identity and identity.problem:
        return identity.problem
    if seen is None:
        return ""
    if identity is None:
        return EMPTIED
    if identity.id != seen.id:
        return "" if identity.accepted_at > seen.mark else REPLACED
    return PUT_BACK if found.mark < seen.mark else ""


def when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))


class Witness:
    """One line in a file, shared by the processes of a home folder.

    It is written after the store has confirmed a change, so it is never ahead of the store. That
    is why it needs no sync: a power cut only makes it older.
    """

    def __init__(self, home: Home, store: Store) -> None:
        self.database = home.database if isinstance(store, SqliteStore) else None
        name = "sqlite" if self.database else f"redis-{digest(store.name)[:16]}"
        self.path = home.path / f"{name}.witness"
        self.is_behind = False  # the last update failed
        self._file: int | None = None
        # A version that kept no witness may have served here. Opening the store fills the file.
        if self.database and _is_empty(self.database) and home.ca.exists() and not self.read():
            try:
                self._write(Seen("none", 0))
            except OSError as error:
                raise CheckvalveError(f"cannot write {self.path}: {error.strerror}") from None

    def read(self) -> Seen | None:
        try:
            content = self.path.read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise CheckvalveError(f"cannot read {self.path}: {error.strerror}") from None
        if not content.strip(b"\0"):  # a power cut can leave a new file's size without its bytes
            return None
        if not (line := re.fullmatch(rb"(\w+) +([0-9]+)\s*", content)):
            raise CheckvalveError(f"{self.path} is damaged; delete it if the store is sound")
        return Seen(line[1].decode(), int(line[2]))

    def update(self, seen: Seen) -> None:
        """The store has the change already, so a full disk must not make it look refused."""
        try:
            self._write(seen)
        except OSError as error:
            if not self.is_behind:
                log.warning(
                    f"cannot write {self.path}: {error.strerror}; until that is mended, a store "
                    "that loses changes may go unnoticed after a restart"
                )
            self.is_behind = True
        else:
            self.is_behind = False

    def _write(self, seen: Seen) -> None:
        if self._file is None:
            self._file = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600)
        os.pwrite(self._file, b"%-32b %020d\n" % (seen.id.encode(), seen.mark), 0)

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None


def _is_empty(path: Path) -> bool:
    return path.exists() and not path.stat().st_size
