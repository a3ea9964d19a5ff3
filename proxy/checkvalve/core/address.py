"""Hosts and paths in the one spelling that policies are matched against."""

import contextlib
import ipaddress
import re
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from urllib.parse import unquote, urlsplit

DEFAULT_PORTS = {"http": 80, "https": 443}
# A confined command's connections come from here, which tells the proxy that it is one.
CONFINED_SOURCE = "127.67.86.1"
_THIS_MACHINE = {"127.0.0.1", "::1", "0.0.0.0", "::"}
_HOST = re.compile(r"[a-z0-9_*.:-]+")

Segments = tuple[str, ...]


@lru_cache(maxsize=1024)
def plain_host(host: str) -> str:
    """One spelling for a host: no capitals, final dot, Unicode or odd way to write an address."""
    host = host.strip("[]").rstrip(".").lower()
    if not host.isascii():
        with contextlib.suppress(UnicodeError):
            host = host.encode("idna").decode().rstrip(".")
    with contextlib.suppress(OSError, ValueError):
        if ":" in host:
            address = ipaddress.IPv6Address(host)
            host = str(address.ipv4_mapped or address)
        else:
            host = socket.inet_ntoa(socket.inet_aton(host))
    return "localhost" if host in _THIS_MACHINE else host


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def authority(host: str, port: int | None) -> str:
    name = f"[{host}]" if ":" in host else host
    return name if port is None else f"{name}:{port}"


@lru_cache(maxsize=8)  # each step of a call asks for the same path
def plain_segments(path: str) -> Segments:
    """A path without empty or dot segments and without escapes."""
    if "%" not in path and "." not in path:
        return tuple(filter(None, path.split("/")))
    return _without_dots(unquote(part, errors="surrogateescape") for part in path.split("/"))


def loose_segments(path: str) -> Segments:
    """A path as lenient servers read it: `%2F` and `\\` part segments, and `;x` is dropped."""
    parts = re.split(r"[/\\]", unquote(path, errors="surrogateescape"))
    return _without_dots(part.partition(";")[0] for part in parts)


def literal_segments(path: str) -> Segments:
    """A path as servers read it that take `..` for a name."""
    parts = (unquote(part, errors="surrogateescape") for part in path.split("/"))
    return tuple(part for part in parts if part not in ("", "."))


def _without_dots(parts: Iterable[str]) -> Segments:
    kept: list[str] = []
    for part in parts:
        if part == "..":
            del kept[-1:]
        elif part not in ("", "."):
            kept.append(part)
    return tuple(kept)


@dataclass(frozen=True)
class BaseUrl:
    """Where an API lives. `*` in the host stands for one or more labels."""

    scheme: str
    host: str
    port: int | None
    path: str = ""
    slash: bool = field(default=False, compare=False)  # it was written with one at the end

    @staticmethod
    @lru_cache(maxsize=1024)
    def parse(url: str) -> "BaseUrl":
        parts = urlsplit(url)
        if parts.scheme not in DEFAULT_PORTS or not parts.hostname:
            raise ValueError("a base URL starts with http:// or https:// and names a host")
        if parts.query or parts.fragment or "@" in parts.netloc:
            raise ValueError("a base URL has no user, query or fragment")
        if not _HOST.fullmatch(plain_host(parts.hostname)):
            raise ValueError("the host has characters that no host name has")
        port = None if parts.port == DEFAULT_PORTS[parts.scheme] else parts.port
        path = parts.path.rstrip("/")
        return BaseUrl(parts.scheme, parts.hostname, port, path, path != parts.path)

    @property
    def as_written(self) -> str:
        return self.path + "/" if self.slash or not self.path else self.path

    @cached_property
    def origin(self) -> str:
        return f"{self.scheme}://{authority(self.host, self.port)}"

    @cached_property
    def site(self) -> str:
        """The host and port, equal for every way to write them."""
        return authority(plain_host(self.host), self.port)

    @cached_property
    def segments(self) -> Segments:
        return plain_segments(self.path)

    @cached_property
    def _host_pattern(self) -> re.Pattern[str]:
        return re.compile(".+".join(map(re.escape, plain_host(self.host).split("*"))))

    def covers(self, host: str, port: int | None) -> bool:
        """A URL that names no port covers its whole host, so that `http://` is no way round."""
        return self.port in (None, port) and bool(self._host_pattern.fullmatch(plain_host(host)))

    def below(self, segments: Segments) -> Segments | None:
        """The rest of a path under this URL, or None if it lies elsewhere."""
        size = len(self.segments)
        if size and [s.lower() for s in segments[:size]] != [s.lower() for s in self.segments]:
            return None
        return segments[size:]

    def __str__(self) -> str:
        return self.origin + self.path
