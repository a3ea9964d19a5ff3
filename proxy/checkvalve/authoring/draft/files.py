"""Puts new policy files into a folder: all of them or none, and never over another."""

import os
from collections.abc import Iterable
from pathlib import Path

from checkvalve.authoring.draft.model import Draft
from checkvalve.authoring.draft.tests import tests_text
from checkvalve.authoring.draft.text import policy_text
from checkvalve.core.errors import CheckvalveError
from checkvalve.policy.sources import pack_file

Files = dict[str, bytes]


def pack_files(name: str) -> Files:
    policy = pack_file(name)
    both = (policy, policy.with_suffix(".test.yaml"))
    return {file.name: file.read_bytes() for file in both if file.exists()}


def draft_files(drafts: Iterable[Draft]) -> Files:
    files = {}
    for draft in drafts:
        files[f"{draft.api}.yaml"] = policy_text(draft).encode()
        files[f"{draft.api}.test.yaml"] = tests_text(draft).encode()
    return files


def write_new(folder: Path, files: Files) -> list[Path]:
    for target in (folder / name for name in files):
        if os.path.lexists(target):
            raise CheckvalveError(f"{target} exists and was left alone; choose another --out")
    written: list[Path] = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            with (folder / name).open("xb") as file:
                written.append(folder / name)
                file.write(content)
    except OSError as error:
        for target in written:
            target.unlink()
        raise CheckvalveError(
            f"cannot write {error.filename or folder}: {error.strerror}"
        ) from None
    return written
