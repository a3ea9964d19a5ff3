"""What a reply says about the next request: when to make it, and where the next page is."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from werkzeug.http import parse_date

from checkvalve.core.http import Reply
from checkvalve.core.values import dig
from checkvalve.masking.names import bare

_NUMBER = re.compile(r"[0-9]{1,12}(\.[0-9]{1,9})?")
_USUAL_WAIT = 60.0
_UNIX_TIME = 1e9  # a larger reset is a time, and a smaller one is seconds
_NEXT_LINK = re.compile(r'<([^<>]*+)>[^<]*?rel="?(?:\w+ )*next\b', re.IGNORECASE)
_HAS_MORE = ("hasmore", "hasnext", "hasnextpage", "more", "istruncated")
_NEXT = re.compile(r"(odata)?next(page)?(url|uri|link|cursor|token|offset)?")
_PARAMETERS = {"nextcursor": "cursor", "nextpage": "page", "nextoffset": "offset"}
_PARAMETERS |= {"nextpagetoken": "pageToken"}


def time_in(header: str) -> float | None:
    """The Unix time of an HTTP date, or None if it is no date."""
    try:
        date = parse_date(header)
    except OverflowError:
        return None
    return date.timestamp() if date else None


def retry_after(reply: Reply, now: float) -> float | None:
    """The seconds to wait, or None if the reply is no rate limit. Some APIs send one as 403."""
    headers = reply.headers
    if reply.status not in (403, 429, 503):
        return None
    if _NUMBER.fullmatch(given := headers.get("Retry-After", "").strip()):
        return float(given)
    if (at := time_in(given)) is not None:
        return max(0.0, at - now)
    for prefix in ("X-RateLimit", "RateLimit", "X-Rate-Limit"):
        if headers.get(f"{prefix}-Remaining") == "0":
            if not _NUMBER.fullmatch(reset := headers.get(f"{prefix}-Reset", "")):
                return _USUAL_WAIT
            return max(1.0, float(reset) - (now if float(reset) > _UNIX_TIME else 0))
    says_so = reply.status == 403 and re.search(rb"(?i)rate.?limit", reply.body[:2000])
    return _USUAL_WAIT if says_so else None


def _fields(value: Any, depth: int = 5) -> Iterator[tuple[str, Any]]:
    """Those around the items, and not those of any item."""
    for name, item in value.items() if isinstance(value, dict) and depth else ():
        yield name, item
        yield from _fields(item, depth - 1)


def next_page(reply: Reply, body: Any) -> str | None:
    """None on the last page. Else a URL, or `&name=value` to add; empty if it does not say how."""
    if link := _NEXT_LINK.search(", ".join(reply.headers.getall("Link", ()))[:8000]):
        return link[1]
    if page := reply.headers.get("X-Next-Page"):
        return f"&page={quote(page, safe='', errors='replace')}"
    fields, has_more = list(_fields(body)), False
    # One record is no list, whatever it has: a subscription may well have a field `next`.
    if not any(isinstance(value, list) for _, value in fields):
        return None
    for name, value in ((bare(name), value) for name, value in fields):
        if value and _NEXT.fullmatch(name):
            value = value.get("href") if isinstance(value, dict) else value  # noqa: PLW2901
            if isinstance(value, str) and value.startswith(("http://", "https://", "/", "?")):
                return value
            if name in _PARAMETERS and isinstance(value, str | int):
                return f"&{_PARAMETERS[name]}={quote(str(value), safe='', errors='replace')}"
            has_more = True
        has_more |= value is True and name in _HAS_MORE
    if has_more and dig(body, "object") == "list" and isinstance(data := body.get("data"), list):
        if not isinstance(last := dig(data[-1:], "0.id"), str):
            return ""
        return f"&starting_after={quote(last, safe='', errors='replace')}"
    counts = {bare(name): value for name, value in fields if type(value) is int}
    is_early = counts.get("page", counts.get("currentpage", 1)) < counts.get("totalpages", 0)
    return "" if has_more or is_early else None
