"""What a host and port are to the proxy: guarded, its own, or unknown; and which may be passed."""

import asyncio
import ipaddress
import socket
import time
from collections.abc import Collection
from typing import Any
from urllib.parse import urlsplit

from checkvalve.core.address import CONFINED_SOURCE, DEFAULT_PORTS, BaseUrl, authority, plain_host
from checkvalve.core.errors import UsageError
from checkvalve.core.proxies import Proxies
from checkvalve.core.verdicts import Refusal, Verdict

_FRESH = 1.0  # a burst of connections shares one look-up of the guarded hosts


class Destinations:
    def __init__(self, config: dict[str, Any]) -> None:
        self._guarded = [BaseUrl.parse(url) for url in config["guarded"]]
        self._own: dict[int, str] = {port: name for name, port in config["ports"].items()}
        self._block: bool = config["unknown_hosts"] == "block"
        self._is_transparent: bool = config["transparent"]
        self._addresses = _GuardedAddresses(self._guarded, config["upstreams"])
        self._redis: list[tuple[str, int]] = config["redis"]

    def checks_addresses(self, client: str) -> bool:
        """Where the network leaves no other way out, a guarded host's address must not be one."""
        return self._is_transparent or client == CONFINED_SOURCE

    def is_guarded(self, host: str, port: int) -> bool:
        return any(url.covers(host, port) for url in self._guarded)

    async def own_port(self, host: str, port: int) -> str | None:
        """Which of Checkvalve's listeners an address is, by whatever name."""
        if port in self._own and any(map(_is_local, await _resolve(host, port))):
            return self._own[port]
        return None

    async def clear(self, host: str, port: int, client: str, *, is_chained: bool = False) -> str:
        """For an unknown host: what to connect to, or a Refusal is raised.

        Where addresses were checked, it is one of them, as a name may resolve anew.
        """
        where = authority(host, port)
        if self._block:
            reason = f"No policy names {where}, and such hosts are blocked."
            raise Refusal(Verdict.BLOCKED, reason)
        remote = not _is_loopback(client)
        redis = [name for name, its_port in self._redis if its_port == port]
        if not (remote or redis or self.checks_addresses(client) or port in self._own):
            return host
        if host in redis:
            raise _store_refusal()
        if not (addresses := await _resolve(host, port)):
            if is_chained:  # in many companies, only the proxy can look up outside names
                return host
            raise Refusal(Verdict.UNAVAILABLE, f"The host of {where} was not found.")
        if port in self._own and any(map(_is_local, addresses)):
            raise own_port_refusal()
        for name in redis:
            if _is_same_machine(addresses, await _resolve(name, port)):
                raise _store_refusal()
        if remote and any(map(_is_loopback, addresses)):
            reason = f"{where} is on Checkvalve's own loopback, and the caller is not."
            raise Refusal(Verdict.BLOCKED, reason)
        if self.checks_addresses(client) and (url := await self._addresses.owner(addresses, port)):
            reason = f"{where} is an address of {url.host}, which is only served under that name."
            raise Refusal(Verdict.BLOCKED, reason)
        return addresses[0]


def redis_nodes(url: str | None) -> list[tuple[str, int]]:
    """Those that `--redis` names, which the store has accepted by now."""
    scheme, _, rest = (url or "").partition("://")
    if not url or scheme == "unix":
        return []
    usual = 26379 if scheme.endswith("+sentinel") else 6379
    nodes = urlsplit(f"//{rest.rpartition('@')[2]}").netloc.split(",")
    parts = (urlsplit(f"//{node}") for node in nodes)
    return [(node.hostname or "localhost", node.port or usual) for node in parts]


async def refuse_own_proxy(proxies: Proxies, ports: Collection[int]) -> None:
    for proxy in proxies.by_scheme.values():
        if proxy.port in ports and any(map(_is_local, await _resolve(proxy.host, proxy.port))):
            raise UsageError(f"the upstream proxy {proxy} is Checkvalve itself")


def _store_refusal() -> Refusal:
    return Refusal(Verdict.BLOCKED, "That is Checkvalve's own store.")


def _is_same_machine(some: Collection[str], others: Collection[str]) -> bool:
    """A server on this machine may listen on all of its addresses."""
    is_shared = not set(map(plain_host, some)).isdisjoint(map(plain_host, others))
    return is_shared or (any(map(_is_local, some)) and any(map(_is_local, others)))


def own_port_refusal() -> Refusal:
    return Refusal(Verdict.BLOCKED, "That port is Checkvalve's own.")


class _GuardedAddresses:
    """Every address that a guarded host has been seen at. An old one often still serves it."""

    def __init__(self, guarded: list[BaseUrl], upstreams: list[str]) -> None:
        self._seen: dict[BaseUrl, set[str]] = {url: set() for url in guarded if "*" not in url.host}
        self._upstreams = upstreams  # without those that --upstream replaced, which may not resolve
        self._looking = asyncio.Lock()
        self._looked_at = -_FRESH

    async def owner(self, addresses: list[str], port: int) -> BaseUrl | None:
        async with self._looking:
            if time.monotonic() - self._looked_at >= _FRESH:
                await asyncio.gather(*map(self._look_up, self._seen))
                self._looked_at = time.monotonic()
        on_port = [url for url in self._seen if url.port in (None, port)]
        for url in on_port:
            is_its_port = port == (url.port or DEFAULT_PORTS[url.scheme])
            if self._seen[url].intersection(map(plain_host, addresses)) or (
                is_its_port and _is_same_machine(addresses, self._seen[url])
            ):
                return url
        for url in () if all(map(_is_loopback, addresses)) else on_port:
            if not self._seen[url] and url.origin in self._upstreams:
                reason = f"{url.host} was not found, so this address cannot be told from its own."
                raise Refusal(Verdict.UNAVAILABLE, reason)
        return None

    async def _look_up(self, url: BaseUrl) -> None:
        self._seen[url].update(map(plain_host, await _resolve(url.host, url.port)))


async def _resolve(host: str, port: int | None) -> list[str]:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [str(address[0]) for *_, address in found]


def _is_loopback(address: str) -> bool:
    """Also as 0.0.0.0, or mapped into IPv6."""
    plain = plain_host(address)
    return plain == "localhost" or ipaddress.ip_address(plain).is_loopback


def _is_local(address: str) -> bool:
    """Only an address of this machine can be bound to."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True
