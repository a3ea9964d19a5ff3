"""Which places a source means: `user`, `system`, or `TOOL.path`."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from checkvalve.core.origins import FieldPath, Place

_SPEAKERS = ("user", "system")
_FORMS = "'user', 'system' or 'TOOL.path'"


def check(sources: Any) -> list[str]:
    """Raises ValueError."""
    if not (isinstance(sources, list) and sources and all(type(s) is str for s in sources)):
        raise ValueError(f"came_from() takes a list of sources, each {_FORMS}")
    for source in sources:
        if not all(source.split(".")) or source != source.strip():
            raise ValueError(f"the source {source!r} is not {_FORMS}")
        if re.search(r"\[[\d*]*\]", source):
            raise ValueError(f"the source {source!r} needs no brackets: a path goes through lists")
        if not source.strip("*?."):
            raise ValueError(f"the source {source!r} means any field, which outsiders can fill too")
        if source not in _SPEAKERS and source.lower().removesuffix("s") in _SPEAKERS:
            raise ValueError(f"the source {source!r} is not {_FORMS}")
    return sources


def counts(place: Place, sources: Sequence[str]) -> bool:
    if place.by in _SPEAKERS:
        return place.by in sources
    if place.by != "result" or place.is_part or place.is_echo or not place.tool:
        return False
    return any(_names(source, place) for source in sources if source not in _SPEAKERS)


def _names(source: str, place: Place) -> bool:
    globs = source.split(".")
    # A tool's name may have dots of its own.
    return any(
        fnmatchcase(place.tool, ".".join(globs[:length])) and _fits(globs[length:], place.path)
        for length in {1, place.tool.count(".") + 1}
    )


def _fits(globs: Sequence[str], path: FieldPath) -> bool:
    """`*` stays within one name, and `**` is any number. A list needs no step, but may have `*`."""

    def onward(reached: set[int]) -> set[int]:
        for at, glob in enumerate(globs):
            reached |= {at + 1} if at in reached and glob == "**" else set()
        return reached

    reached = onward({0})  # how many of the globs the path so far may have used up
    for name in path:
        stays = {at for at in reached if name is None or "**" in globs[at : at + 1]}
        ahead = (at for at in reached if at < len(globs))
        moves = (
            at + 1
            for at in ahead
            if (globs[at] == "*" if name is None else fnmatchcase(name, globs[at]))
        )
        reached = onward(stays.union(moves))
    return len(globs) in reached
