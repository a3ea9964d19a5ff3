"""Regular expressions with the results of Python's `re`, whose own time can grow without bound.

RE2 takes linear time, and is used wherever it is sure to agree. Any other search has a time limit.
"""

import re
from functools import lru_cache
from typing import Any

import re2
import regex

from checkvalve.core.errors import TooLarge

_SECONDS = 0.02
_SECONDS_PER_CHARACTER = 1e-6
_READ_OTHERWISE = re.compile(r"\{,|\[:|\\B")
_KNOWS_UNICODE = re.compile(r"\\[wWdDsSb]|\(\?[a-z]*i")
_MORE_SPACES = "\v\x1c\x1d\x1e\x1f"
_SURROGATE = re.compile("[\ud800-\udfff]")


@lru_cache(maxsize=4096)
def _compiled(pattern: str) -> tuple[Any, bool]:
    """For RE2, if it reads the pattern alike; and whether the two agree only on plain ASCII."""
    options = re2.Options()
    options.log_errors = False
    try:
        linear = None if _READ_OTHERWISE.search(pattern) else re2.compile(pattern, options)
    except (re2.error, UnicodeError):
        linear = None
    return linear, bool(_KNOWS_UNICODE.search(pattern))


def search(pattern: str, text: str) -> Any:
    """The match, or None. Raises TooLarge."""
    linear, needs_ascii = _compiled(pattern)
    if needs_ascii:
        agrees = text.isascii() and not any(space in text for space in _MORE_SPACES)
    else:
        agrees = text.isascii() or not _SURROGATE.search(text)
    # Python's `$` also matches before a last line break.
    if linear and agrees and not (text.endswith("\n") and "$" in pattern):
        return linear.search(text)
    seconds = _SECONDS + _SECONDS_PER_CHARACTER * min(len(text), 10**5)
    try:
        return regex.search(pattern, text, timeout=seconds, concurrent=True)
    except TimeoutError:
        raise TooLarge(
            f"The pattern `{pattern[:200]}` has used up its {seconds * 1000:.0f} ms on this text. "
            "One with no look-around, back-reference, \\w, \\d or \\s needs no such limit."
        ) from None
