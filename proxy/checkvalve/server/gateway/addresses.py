"""The gateway's name for each of an upstream's addresses, and the way back.

Below an API's base URL that is `/API/…`. Any other address on a guarded host gets a signed link, so
that a client can follow the upstream there, and cannot go there of its own accord.
"""

import hmac
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from checkvalve.core.address import BaseUrl
from checkvalve.policy.model import Policy
from checkvalve.store.vault import Vault

_LINK = re.compile(r"/_checkvalve/link/([0-9a-f]{16})/(https?)/([^/?]+)(.*)", re.DOTALL)
_DISCOVERY = r"/\.well-known/(?:oauth-[\w-]+|openid-configuration)"
METADATA = re.compile(_DISCOVERY)
# RFC 8414 and RFC 9728 put the name before a URL's path; OpenID puts it after.
_BEFORE, _AFTER = (
    re.compile(f"({_DISCOVERY})(/.*)?"),
    re.compile(f"(/_checkvalve/.*)({_DISCOVERY})"),
)


@dataclass(frozen=True)
class Addresses:
    policy: Policy
    vault: Vault
    gateway: str  # its origin, as this client names it

    def outward(self, url: str) -> str:
        """Any URL that is not a guarded one stays as it is."""
        try:
            parts = urlsplit(url)
            asked = BaseUrl.parse(f"{parts.scheme}://{parts.netloc}")
        except ValueError:
            return url
        # A server behind a proxy that ends TLS often names itself with http://.
        known = [b for b, _ in self.policy.guarded if b.covers(asked.host, asked.port)]
        if not (known := [base for base in known if base.port == asked.port]):
            return url
        rest = url[len(f"{parts.scheme}://{parts.netloc}{parts.path}") :]
        for name, api in self.policy.apis.items():
            base = api.default_base
            if base and base.site == asked.site and f"{parts.path}/".startswith(f"{base.path}/"):
                below = parts.path.removeprefix(base.path)
                # `/API` and `/API/` both stand for the base URL as it was written.
                if below not in ("", "/") or (parts.path or "/") == base.as_written:
                    return f"{self.gateway}/{name}{below}{rest}"
        place = f"{known[0].scheme}/{parts.netloc}{parts.path}"
        return f"{self.gateway}/_checkvalve/link/{self._signature(place)}/{place}{rest}"

    def _signature(self, place: str) -> str:
        return self.vault.name("link", place.rstrip("/"))[:16]

    def inward(self, path: str) -> tuple[str, str] | None:
        """The upstream's origin and path."""
        if found := _LINK.fullmatch(path):
            signature, scheme, host, rest = found.groups()
            is_ours = hmac.compare_digest(signature, self._signature(f"{scheme}/{host}{rest}"))
            return (f"{scheme}://{host}", rest or "/") if is_ours else None
        name, slash, rest = path.lstrip("/").partition("/")
        if (api := self.policy.apis.get(name)) and (base := api.default_base):
            return base.origin, base.path + slash + rest if rest else base.as_written
        return None

    def beyond_the_apis(self, path: str) -> tuple[str, str] | None:
        """The same for a path that is not `/API/…`: a link, or where clients look for metadata."""
        if found := _BEFORE.fullmatch(path):
            document, of = found.groups()
            if not of and len(self.policy.apis) == 1:
                place = self.inward(next(iter(self.policy.apis)))
                return place and (place[0], document)
            place = self.inward(of or "")
            return place and (place[0], document + place[1].rstrip("/"))
        if (found := _AFTER.fullmatch(path)) and (place := self.inward(found[1])):
            return place[0], place[1].rstrip("/") + found[2]
        return self.inward(path) if path.startswith("/_checkvalve/") else None
