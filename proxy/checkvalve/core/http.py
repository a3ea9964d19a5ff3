"""HTTP messages, as the agent and the upstream wrote them."""

from collections.abc import AsyncIterable, Iterable
from dataclasses import dataclass

from multidict import CIMultiDict

Headers = CIMultiDict[str]

VERDICT_HEADER = "Checkvalve-Verdict"
CALL_HEADER = "Checkvalve-Call"

_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"}
    | {"proxy-authenticate", "proxy-authorization", "proxy-connection"}
)


@dataclass(frozen=True, slots=True)
class Bounds:
    """How much of a body is inspected or stored."""

    size: int = 16 * 1024 * 1024
    depth: int = 100
    values: int = 100_000  # in a request's JSON or form
    holds: int = 10_000  # of one agent, at a time
    held_size: int = 64 * 1024 * 1024


@dataclass(slots=True)
class Request:
    method: str
    origin: str
    target: str  # path and query, escaped as they were sent
    headers: Headers
    body: bytes | AsyncIterable[bytes] = b""
    certificate: tuple[str, str] | None = None  # the files of a client certificate and its key
    is_harmless: bool = False  # it changes nothing, and so may be sent twice

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    @property
    def query(self) -> str:
        return self.target.partition("?")[2]


@dataclass(slots=True)
class Reply:
    status: int
    headers: Headers
    body: bytes = b""
    reason: str | None = None


def end_to_end(headers: Iterable[tuple[str, str]]) -> Headers:
    """The headers that are meant for the other end: not hop-by-hop, and not Checkvalve's own."""
    kept = Headers()
    for name, value in headers:
        lower = name.lower()
        if lower not in _HOP_BY_HOP and not lower.startswith("checkvalve-"):
            kept.add(name, value)
    return kept


def media_type(headers: Headers) -> str:
    return headers.get("Content-Type", "").partition(";")[0].strip().lower()
