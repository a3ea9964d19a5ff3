"""Hands one call's conversation to `came_from`. The runtime gives a function only its arguments."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from checkvalve.core.origins import Origins
from checkvalve.policy import cel_text
from checkvalve.policy.origins import sources as named

IN_SCOPE = "origins"  # no expression can name it
ONLY_IN = "came_from() is only for rules, vars and keys"
_CALLED = re.compile(r"\bcame_from\s*\(")
# A list of plain texts that ends a call of the function.
_SOURCES = re.compile(r"""\s*\[((?:\s*(?:'[^'\\]*'|"[^"\\]*")\s*,?)*+)\s*\]\s*""")
_TEXT = re.compile(r"""'([^']*)'|"([^"]*)\"""")

_asked: ContextVar[tuple[Origins, list[Exception]]] = ContextVar("origins")


def came_from(value: Any, sources: list[Any]) -> bool:
    origins, errors = _asked.get()
    named.check(sources)
    try:
        return origins.came_from(value, sources)
    except Exception as error:  # the runtime would keep only its message
        errors.append(error)
        raise


@contextlib.contextmanager
def answered_by(origins: Origins) -> Iterator[None]:
    errors: list[Exception] = []
    token = _asked.set((origins, errors))
    try:
        yield
    finally:
        _asked.reset(token)
        if errors:
            raise errors[0]


def is_asked_in(source: str) -> bool:
    """Not where that is the name of a variable, or of another API's resource."""
    is_named = "came_from" in source and "came_from" in cel_text.reads(source, ["came_from"])
    return is_named and bool(_CALLED.search(cel_text.only_code(source)))


def written_sources(source: str) -> Iterable[list[str]]:
    """Each list of sources that an expression spells out. Others are known only for a call."""
    for arguments in cel_text.arguments_of("came_from", source):
        if listed := _SOURCES.fullmatch(arguments[-1]):
            yield [one or other for one, other in _TEXT.findall(listed[1])]
