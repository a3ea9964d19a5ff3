"""Tells the fixed parts of a path from the values in it.

A name or a key must not end up in a policy, so a part counts as a value unless it looks fixed.
"""

import re

from checkvalve.authoring.draft.naming import (
    DESTRUCTIVE_WORDS,
    identifier,
    is_plural,
    singular,
    unused,
    words,
)
from checkvalve.core.address import Segments

_PREFIX = re.compile(r"api|rest|v[0-9]{1,2}((alpha|beta)[0-9]?)?|[0-9]\.[0-9]|20\d\d-\d\d(-\d\d)?")
_WORD = r"[A-Za-z][a-z]{0,19}(?:[A-Z][a-z]{1,19}){0,5}"
_WORDS = re.compile(rf"_?{_WORD}(?:[_.-]{_WORD}){{0,5}}[0-9]?")
_ID = re.compile(r"[0-9]+|[0-9a-fA-F-]{16,}|[a-z]{1,8}_\w*[0-9]\w*|[A-Z]+-?[0-9][A-Z0-9]*")
_PEOPLE = {"user", "member", "customer", "profile", "account", "people", "person", "owner", "org"}
_COMMON = """
    accept activate add all api apply approve assign attach auth authorize balance batch branch
    bulk by capture cart chat check checkout close comment commit complete config confirm
    content copy count create current decline default deploy detach download edit enable execute
    expire export file finalize get git health history hook import info invite issue item json
    key label latest list lock login logout me message metadata move new oauth open order
    password pause post preview profile protection publish pull query read ref reject release
    rename reopen replace restart restore resume retry reverse run search self send set ship
    start state status stop submit summary sync tag token trigger unlock update upload user
    validate verify xml
"""
_API_WORDS = DESTRUCTIVE_WORDS | set(_COMMON.split())


def looks_fixed(text: str) -> bool:
    """Like a name that a programmer gave, and not like an id, a key or an address."""
    return len(text) <= 48 and bool(_WORDS.fullmatch(text))


def _is_api_word(text: str) -> bool:
    return looks_fixed(text) and all(
        singular(w) in _API_WORDS or w in _API_WORDS for w in words(text)
    )


def template(segments: Segments) -> str:
    """`/orders/17/cancel` as `/orders/{order_id}/cancel`."""
    parts: list[str] = []
    names: list[str] = []
    for at, segment in enumerate(segments):
        if _is_fixed(segment, segments[:at], parts):
            parts.append(segment)
            continue
        noun = singular(parts[-1]) if parts and "{" not in parts[-1] else ""
        names.append(unused(identifier(f"{noun} id", "id"), names))
        ending = re.search(r"[:.](\w+)$", segment)  # 17.json, or 17:cancel
        parts.append(f"{{{names[-1]}}}{ending[0] if ending and _is_api_word(ending[1]) else ''}")
    return "/" + "/".join(parts)


def _is_fixed(segment: str, before: Segments, parts: list[str]) -> bool:
    if all(map(_PREFIX.fullmatch, before)):
        return bool(_PREFIX.fullmatch(segment)) or looks_fixed(segment)
    if re.fullmatch("v[0-9]", segment) or _is_api_word(segment):
        return True
    if not looks_fixed(segment):
        return False
    if "{" in parts[-1]:
        is_owned = len(parts) > 1 and parts[-2] == "repos"  # /repos/{owner}/{name}
        return not is_owned and (is_plural(segment) or bool(_ID.fullmatch(before[-1])))
    return is_plural(segment) and not is_plural(parts[-1]) and parts[-1] not in _PEOPLE
