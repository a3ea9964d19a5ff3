"""Request patterns such as `POST /charges/{id}/capture`, and an index to find them by path."""

import fnmatch
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, TypeVar
from urllib.parse import unquote

from checkvalve.core.address import Segments
from checkvalve.core.call import Operation
from checkvalve.policy.schemas.patterns import search

READ_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})
_METHODS = READ_METHODS | {"POST", "PUT", "PATCH", "DELETE", "ANY", "QUERY", "TRACE"}
_METHODS |= {"COPY", "MOVE", "MKCOL", "LOCK", "UNLOCK", "PROPFIND", "PROPPATCH", "PURGE", "REPORT"}
PROTOCOLS = ("mcp", "graphql", "aws", "tool")
PARAMETER = re.compile(r"(?<!\$)\{([A-Za-z_][A-Za-z0-9_-]*)(\.\.\.)?\}")

_SHORT = 64

T = TypeVar("T")


def split_request(text: str) -> tuple[str, str]:
    """`post /a` as ("POST", "/a"), `MCP x` as ("mcp", "x"). Raises ValueError with the cause."""
    method, target = [*text.split(None, 1), "", ""][:2]
    if method.lower() in PROTOCOLS:
        if not re.fullmatch(r"[\w*?./:-]+", target.strip(), re.ASCII):
            raise ValueError(f"{method} takes one name, in which * and ? are wildcards")
        if method.lower() == "aws" and target.count(":") != 1:
            raise ValueError("write aws SERVICE:Operation")
        return method.lower(), target.strip()
    if method.upper() not in _METHODS:
        raise ValueError(f"{method!r} is not an HTTP method, mcp, graphql, aws or tool")
    if not target.startswith("/"):
        raise ValueError("the path must start with /")
    return method.upper(), target.strip()


@dataclass(frozen=True)
class Pattern:
    """Fixed parts of a path match without regard to case, as many servers route.

    For a protocol, `method` is its name and the one segment is the operation's.
    """

    method: str
    segments: Segments

    @staticmethod
    def parse(method: str, path: str) -> "Pattern":
        if method in PROTOCOLS:
            return Pattern(method, (path,))
        segments = tuple(unquote(segment) for segment in path.split("/") if segment)
        names = [name for name, _ in PARAMETER.findall(path)]
        if "?" in path:
            raise ValueError("a pattern has no query; test that with `when`")
        if re.search(r"[{}\s]", PARAMETER.sub("", path)):
            raise ValueError("write each parameter as {name}, and no spaces")
        if len(names) != len(set(names)):
            raise ValueError("a parameter is named twice")
        if sum("...}" in segment for segment in segments) > 1:
            raise ValueError("only one parameter can take the rest of the path")
        if any("...}" in s and not PARAMETER.fullmatch(s) for s in segments):
            raise ValueError("{name...} must be a whole segment")
        return Pattern(method, segments)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in PARAMETER.findall("/".join(self.segments)))

    @cached_property
    def rest_at(self) -> int | None:
        return next((i for i, segment in enumerate(self.segments) if "...}" in segment), None)

    @cached_property
    def _matchers(self) -> list[re.Pattern[str]]:
        return [re.compile(_segment_regex(s), re.IGNORECASE | re.DOTALL) for s in self.segments]

    def __str__(self) -> str:
        return f"{self.method} {'' if self.method in PROTOCOLS else '/'}{'/'.join(self.segments)}"

    def match(self, method: str, segments: Segments) -> dict[str, str] | None:
        if self.method not in ("ANY", method):
            return None
        if (start := self.rest_at) is not None:
            end = start + len(segments) - len(self.segments) + 1
            if end < start:
                return None
            segments = (*segments[:start], "/".join(segments[start:end]), *segments[end:])
        if len(segments) != len(self.segments):
            return None
        values: list[str] = []
        for matcher, segment in zip(self._matchers, segments, strict=True):
            # With several wildcards in one segment, `re` would try every way to split a long one.
            if (
                len(segment) > _SHORT
                and matcher.pattern.count(".+") + matcher.pattern.count(".*") > 1
            ):
                found = search(f"(?is)^{matcher.pattern}$", segment)
            else:
                found = matcher.fullmatch(segment)
            if not found:
                return None
            values += found.groups()
        return dict(zip(self.names, values, strict=True))


def _segment_regex(segment: str) -> str:
    if "...}" in segment:
        return "(.*)"
    fixed_parts = PARAMETER.split(segment)[::3]
    return "(.+)".join(".*".join(map(re.escape, part.split("*"))) for part in fixed_parts)


@dataclass
class _Node(Generic[T]):
    fixed: dict[str, "_Node[T]"] = field(default_factory=dict)
    variable: "_Node[T] | None" = None
    ending: list[tuple[int, Pattern, T]] = field(default_factory=list)
    open_ended: list[tuple[int, Pattern, T]] = field(default_factory=list)


class Router(Generic[T]):
    """Finds the patterns that fit a path, at a cost that does not grow with their number."""

    def __init__(self, aliases: Mapping[str, str] | None = None) -> None:
        self._aliases = [
            (tuple(sent.lower().split("/")[1:]), tuple(named.split("/")[1:]))
            for sent, named in (aliases or {}).items()
        ]
        self._root: _Node[T] = _Node()
        self._named: dict[tuple[str, str], list[tuple[int, T]]] = {}
        self._globs: list[tuple[int, str, re.Pattern[str], T]] = []
        self._count = 0

    def add(self, pattern: Pattern, target: T) -> None:
        self._count += 1
        if pattern.method in PROTOCOLS:
            protocol, name = pattern.method, _name(pattern.method, pattern.segments[0])
            if "*" in name or "?" in name:
                self._globs.append(
                    (self._count, protocol, re.compile(fnmatch.translate(name)), target)
                )
            else:
                self._named.setdefault((protocol, name), []).append((self._count, target))
            return
        node = self._root
        for segment in pattern.segments[: pattern.rest_at]:
            if "{" in segment or "*" in segment:
                node.variable = node = node.variable or _Node()
            else:
                node = node.fixed.setdefault(segment.lower(), _Node())
        entries = node.ending if pattern.rest_at is None else node.open_ended
        entries.append((self._count, pattern, target))

    def find(
        self, method: str, segments: Segments | None, operation: Operation | None = None
    ) -> list[tuple[T, dict[str, str]]]:
        """Each target that matches the path or the operation, in the order of adding."""
        found = [] if segments is None else self._by_path(method, segments)
        if operation and operation.name:
            protocol, name = operation.protocol, _name(operation.protocol, operation.name)
            found += [(at, target, {}) for at, target in self._named.get((protocol, name), ())]
            found += [
                (at, target, {})
                for at, kind, glob, target in self._globs
                if kind == protocol and glob.match(name)
            ]
        if len(found) > 1:
            found.sort(key=lambda entry: entry[0])
        return [(target, params) for _, target, params in found]

    def _by_path(self, method: str, segments: Segments) -> list[tuple[int, T, dict[str, str]]]:
        for sent, named in self._aliases:
            if tuple(map(str.lower, segments[: len(sent)])) == sent:
                segments = (*named, *segments[len(sent) :])
                break
        nodes = [self._root]
        entries = list(self._root.open_ended)
        for segment in segments:
            name = segment.lower()
            nodes = [n for node in nodes for n in (node.fixed.get(name), node.variable) if n]
            for node in nodes:
                entries += node.open_ended
        for node in nodes:
            entries += node.ending
        return [
            (at, target, params)
            for at, pattern, target in entries
            if (params := pattern.match(method, segments)) is not None
        ]


def _name(protocol: str, name: str) -> str:
    return name.lower() if protocol == "aws" else name  # as in IAM policies
