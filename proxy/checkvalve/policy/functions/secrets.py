"""The two forms of `secrets`.

`secrets()` is a fact about the request, so it is compiled to a name among the call's inputs. It is
then worked out only for the calls that need it, and logged, explained and replayed like the others.
"""

import re
from contextvars import ContextVar
from typing import Any

from checkvalve.masking.scanner import Scanner
from checkvalve.policy import cel_text

KINDS = "secret_kinds"
NOT_HERE = "secrets() is not known here; use it in a rule or under vars"

_CALLED = re.compile(r"(?<![\w.])secrets\s*\(")

# The runtime's functions are shared by all policies, and each policy has its own credentials.
scanner_in_use: ContextVar[Scanner] = ContextVar("scanner_in_use")


def is_called(source: str) -> bool:
    return "secrets" in source and bool(_CALLED.search(cel_text.only_code(source)))


def with_fact(source: str) -> str:
    for found in reversed(list(_CALLED.finditer(cel_text.only_code(source)))):
        if (rest := source[found.end() :].lstrip()).startswith(")"):
            source = source[: found.start()] + KINDS + rest[1:]
    return source


def kinds_in(value: Any) -> list[str]:
    return scanner_in_use.get().kinds(value)
