"""The backup file: a line that names its format and its key, then frames, each after its length.

A frame is encrypted, and bound to its file and its place in it. The first is the header and the
last has no rows, so a file that was edited, spliced or cut off does not open.
"""

import contextlib
import itertools
import os
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from checkvalve.core.errors import CheckvalveError, StoreError
from checkvalve.core.ids import new_token
from checkvalve.store.base import FORMAT
from checkvalve.store.copying import Row
from checkvalve.store.vault import Vault

_FIRST_LINE = re.compile(rb"checkvalve backup ([0-9]+) (\w+) (\w+)\n")
_LENGTH_SIZE = 8


class Header(Struct):
    store: str
    began_at: float
    is_final: bool  # the store was closed first, so nothing has happened in it since


@contextlib.contextmanager
def writing(path: Path, vault: Vault, header: Header) -> Iterator[Callable[[Sequence[Row]], None]]:
    """Gives a function that adds rows. The file appears whole or not at all."""
    name, numbers = new_token(), itertools.count()
    try:
        if path.exists() and not _is_backup(path):
            raise CheckvalveError(f"{path} is there already, and is no backup; name another file")
        with (
            tempfile.TemporaryDirectory(dir=path.parent, prefix=".backup") as folder,
            open(Path(folder, "part"), "wb") as file,
        ):
            os.fchmod(file.fileno(), 0o600)

            def frame(content: object) -> None:
                packed = zlib.compress(msgspec.msgpack.encode(content), 1)
                sealed = vault.seal(f"backup:{name}:{next(numbers)}", None, packed)
                file.write(len(sealed).to_bytes(_LENGTH_SIZE) + sealed)

            file.write(f"checkvalve backup {FORMAT} {name} {vault.name('backup')}\n".encode())
            frame(header)
            yield lambda rows: frame(rows) if rows else None
            frame([])
            file.flush()
            os.fsync(file.fileno())
            os.replace(file.name, path)
        _sync_folder(path.parent)
    except OSError as error:
        raise CheckvalveError(f"cannot write {path}: {error.strerror}") from None


def _sync_folder(folder: Path) -> None:
    """Else a power cut could take the new name back. Not every file system can do it."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _is_backup(path: Path) -> bool:
    """An empty file, as `mktemp` leaves, may be written over too. A pipe or a device may not."""
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        line = file.readline(200)
    return not line or bool(_FIRST_LINE.fullmatch(line))


class Archive:
    """Reads the whole file once as it opens, so that a damaged one changes nothing."""

    def __init__(self, path: Path, vault: Vault) -> None:
        self._path, self._vault = path, vault
        self.header = msgspec.msgpack.decode(next(self._frames()), type=Header)
        for _ in self.pages():
            pass

    def pages(self) -> Iterator[list[Row]]:
        for frame in itertools.islice(self._frames(), 1, None):
            if not (rows := msgspec.msgpack.decode(frame, type=list[Row])):
                return
            yield rows

    def _frames(self) -> Iterator[bytes]:
        path = self._path
        try:
            with open(path, "rb") as file:
                name, size = self._check(file.readline(200)), os.fstat(file.fileno()).st_size
                for number in itertools.count():
                    sealed = file.read(min(size, int.from_bytes(file.read(_LENGTH_SIZE))))
                    yield zlib.decompress(self._vault.open(f"backup:{name}:{number}", sealed)[1])
        except StoreError:
            raise CheckvalveError(f"{path} is damaged or cut off; use another backup") from None
        except OSError as error:
            raise CheckvalveError(f"cannot read {path}: {error.strerror}") from None

    def _check(self, first_line: bytes) -> str:
        """Gives the name that the frames are bound to."""
        path = self._path
        if first_line.startswith((b"SQLite format", b"REDIS")):
            raise CheckvalveError(
                f"{path} is a copy of a store, and no file of `checkvalve backup`. Put it in "
                "place with the servers stopped, and then run `checkvalve store accept`"
            )
        if not (found := _FIRST_LINE.fullmatch(first_line)):
            raise CheckvalveError(f"{path} is no file of `checkvalve backup`")
        if int(found[1]) > FORMAT:
            raise CheckvalveError(f"{path} was written by a newer version; upgrade Checkvalve")
        if found[3].decode() != self._vault.name("backup"):
            raise CheckvalveError(
                f"{path} was written with another secret key; set CHECKVALVE_SECRET_KEY to that "
                "of its servers, or put their secret.key in CHECKVALVE_HOME"
            )
        return found[2].decode()
