"""Finds the URLs in a value: all that a mail or chat client would let a person click, or fetch."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from checkvalve.policy.origins.matching import FILE_ENDINGS, scalars

# A link runs on to the next space, quote or tag, or to the middle of Markdown's `[text](target)`.
# It does not end at a bracket, as `https://good.example)@bad.example` leads to the second host.
_REST = r"""(?:[^\s<>"`\]]|\](?!\())"""
_START = re.compile(
    r"""(?:(?:https?|s?ftp|wss?|file):[/\\]|\b(?:mailto|javascript):|(?<=[("'=<])//(?=\w))"""
    r"|(?<![a-z0-9+.-])[a-z][a-z0-9+.-]{0,30}://"
    r"|(?P<address>(?<![\w.+-])[\w.+-]++@[\w.-]++(?![/?#:]\w))"
    r"|(?<![^\W_])(?<![^\W_][._-])(?P<host>[^\W_][\w-]*+(?:\.[\w-]++)*+)(?=(?P<goes_on>[/?#:]\w)?)",
    re.IGNORECASE,
)
_SCHEME = re.compile(r"(?:https?|ftp)$", re.IGNORECASE)
_NOT_ASCII = re.compile(r"[^\0-\x7f]")
_TO_THE_END = re.compile(f"{_REST}*+")
_PUNCTUATION = ".,;:!?)]}'*_~…”’»。，"


@cache
def _top_level_domains() -> frozenset[str]:
    from publicsuffix2 import PublicSuffixList  # type: ignore[import-untyped]

    return frozenset(rule.rpartition(".")[2] for rule in PublicSuffixList().tlds)


def _is_host(name: str, *, goes_on: bool) -> bool:
    *labels, ending = name.lower().rstrip("_").split(".")
    if not labels:
        return False
    if ending.isdecimal():
        return goes_on and len(labels) == 3
    if labels[0] == "www" or (goes_on and len(ending) > 1):
        return True
    endings = {ending}
    if not ending.isascii():  # in some scripts, the next word follows with no space
        endings = {_NOT_ASCII.split(ending)[0], f"xn--{ending[:64].encode('punycode').decode()}"}
    return bool((endings - FILE_ENDINGS) & _top_level_domains())


def _in_text(text: str) -> Iterator[str]:
    at = 0
    while found := _START.search(text, at):
        at, host = found.end(), found["host"]
        if host and text.startswith(":/", at) and (scheme := _SCHEME.search(host[-5:])):
            at -= len(scheme[0])  # a link that follows a word with no space
            continue
        if found["address"] or (host and not _is_host(host, goes_on=bool(found["goes_on"]))):
            continue
        if not host or text.startswith(("/", "?", "#", ":"), at):
            at = rest.end() if (rest := _TO_THE_END.match(text, at)) else at
        link = text[found.start() : at]
        bare = link.rstrip(_PUNCTUATION)
        closes = bare.count("(") > bare.count(")") and link.startswith(")", len(bare))
        yield bare + ")" * closes


def links(value: Any) -> list[str]:
    texts = (text for text in scalars(value) if isinstance(text, str))
    return list(dict.fromkeys(link for text in texts for link in _in_text(text)))
