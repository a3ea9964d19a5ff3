"""Finds policy files and packs, without compiling them."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from checkvalve.core.errors import CheckvalveError, UsageError

SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class Source:
    file: str
    content: bytes

    @property
    def hash(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


def packs() -> dict[str, Path]:
    package = Path(__file__).parent.parent
    # The wheel carries the repository's policies/ folder as checkvalve/packs/.
    folder = package / "packs" if (package / "packs").is_dir() else package.parents[1] / "policies"
    return {path.stem: path for path in sorted(folder.glob("*.yaml")) if _is_policy(path)}


def pack_file(name: str) -> Path:
    if name not in packs():
        raise UsageError(f"there is no pack {name!r}; the packs are: {', '.join(packs())}")
    return packs()[name]


def read_sources(paths: Iterable[str], pack_names: Iterable[str] = ()) -> list[Source]:
    files = [pack_file(name) for name in pack_names]
    for path in map(Path, paths):
        files += _in_folder(path) if path.is_dir() else [path]
    try:
        unique = {file.resolve(): file for file in files}
        return [Source(str(file), file.read_bytes()) for file in unique.values()]
    except OSError as error:
        raise CheckvalveError(f"cannot read {error.filename}: {error.strerror}") from None


def _in_folder(folder: Path) -> list[Path]:
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if _is_policy(file) and not any(p.startswith(".") for p in file.relative_to(folder).parts)
    ]
    if not files:
        raise CheckvalveError(f"{folder} holds no policy (*.yaml or *.yml)")
    return files


def is_test_file(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES and file.stem.lower().endswith(".test")


def _is_policy(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES and not is_test_file(file)
