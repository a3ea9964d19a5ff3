"""`--upstream-proxy`: through which proxy, if any, a host is reached."""

import base64
import contextlib
import ipaddress
import urllib.request
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

from checkvalve.core.address import authority
from checkvalve.core.errors import UsageError


class Proxy(NamedTuple):
    host: str
    port: int
    login: str  # for Proxy-Authorization; empty for none

    @property
    def headers(self) -> dict[str, str]:
        return {"Proxy-Authorization": self.login} if self.login else {}

    def __repr__(self) -> str:
        return authority(self.host, self.port)


class Proxies:
    def __init__(self, setting: str | None = None) -> None:
        """Takes a URL, `env`, or None for no proxy."""
        self.by_scheme: dict[str, Proxy] = {}
        self._except = ""
        if setting == "env":
            found = urllib.request.getproxies_environment()
            self._except = found.get("no", "")
            for scheme in ("http", "https"):
                if (name := scheme if scheme in found else "all") in found:
                    self.by_scheme[scheme] = _parse(f"{name.upper()}_PROXY", found[name])
        elif setting:
            self.by_scheme = dict.fromkeys(("http", "https"), _parse("--upstream-proxy", setting))

    def to(self, scheme: str, host: str, port: int | None) -> Proxy | None:
        proxy = self.by_scheme.get(scheme)
        return None if proxy and self._except and self._is_direct(host, port) else proxy

    def _is_direct(self, host: str, port: int | None) -> bool:
        for entry in self._except.split(","):  # urllib knows names, and no address ranges
            with contextlib.suppress(ValueError):
                if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                    return True
        names = {"no": self._except.replace("*.", ".")}
        return bool(urllib.request.proxy_bypass_environment(authority(host, port), names))  # type: ignore[attr-defined]


def _parse(source: str, text: str) -> Proxy:
    """The message leaves the URL out, as it may hold a password."""
    scheme, _, rest = text.strip().partition("://") if "://" in text else ("http", "", text.strip())
    user, _, place = rest.rpartition("@")
    with contextlib.suppress(ValueError):
        url = urlsplit(f"//{place}")
        is_plain = url.path in ("", "/") and place.isascii() and " " not in place
        if scheme.lower() == "http" and url.hostname and is_plain:
            pair = unquote_to_bytes(user if ":" in user else f"{user}:")
            login = f"Basic {base64.b64encode(pair).decode()}" if user else ""
            return Proxy(url.hostname, url.port or 80, login)
    raise UsageError(
        f"{source} must be http://[USER:PASSWORD@]HOST:PORT; https:// and SOCKS proxies cannot be "
        "used"
    )


def unfollowed_variables() -> list[str]:
    found = urllib.request.getproxies_environment()
    return [f"{scheme.upper()}_PROXY" for scheme in ("https", "http", "all") if scheme in found]
