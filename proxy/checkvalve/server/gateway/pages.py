"""Knows the requests of a web page, which could otherwise use this machine's Checkvalve.

A browser says where a request comes from, in `Origin` or `Sec-Fetch-Site`. The exception is a page
whose own name has been pointed at this machine, and its `Host` gives that one away.
"""

import ipaddress

from aiohttp import web

from checkvalve.core.address import BaseUrl, is_loopback, plain_host
from checkvalve.core.verdicts import Refusal, Verdict

_LOCAL_NAMES = (".localhost", ".internal")


def _site(url: str) -> str | None:
    try:
        return BaseUrl.parse(url).site
    except ValueError:
        return None


def _is_private_name(host: str) -> bool:
    """No page on the web can have it."""
    try:
        name = plain_host(BaseUrl.parse(f"http://{host}").host)
        return "." not in name or name.endswith(_LOCAL_NAMES) or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


def check(incoming: web.BaseRequest, origin: str) -> None:
    """`origin` is the upstream that the proxy port was asked for; empty for the gateway itself."""
    headers, host = incoming.headers, incoming.headers.get("Host", "localhost")
    is_known = bool(origin) or _is_private_name(host)
    # Some clients that are no browsers name the server itself, as for a WebSocket.
    own = _site(origin or f"http://{host}") if is_known else None
    harmless = ("none", "same-origin") if origin else ("none",)
    local = incoming.transport and incoming.transport.get_extra_info("sockname")
    if "Origin" in headers and (own is None or _site(headers["Origin"]) != own):
        sign = "its Origin header"
    elif headers.get("Sec-Fetch-Site", "none") not in harmless:
        sign = "its Sec-Fetch-Site header"
    elif not is_known and local and is_loopback(local[0]):
        sign = "its Host header, which is no name of this machine"
    else:
        return
    raise Refusal(
        Verdict.BLOCKED,
        f"It looks like a web page's request, by {sign}. Checkvalve serves those only under "
        "--require-auth, with an agent's token.",
    )
