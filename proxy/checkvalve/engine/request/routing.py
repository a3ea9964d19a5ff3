"""Which API a request is for, and where it goes."""

from dataclasses import dataclass, replace

from checkvalve.core.address import BaseUrl, plain_segments
from checkvalve.core.http import Request
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.policy.model import Api, Policy


@dataclass(frozen=True, slots=True)
class Route:
    api: Api
    base: BaseUrl  # with no wildcard


class Unguarded(Refusal):
    """The proxy port passes calls to such a host by default, so they never come here."""


def find_route(policy: Policy, request: Request) -> Route:
    """Also points the request at the upstream. A request with no origin is `/API/…`."""
    if not request.target.startswith("/") or "#" in request.target:
        raise Refusal(Verdict.INVALID, "The request's target must be a path, with no #.")
    if not request.origin:
        return _by_name(policy, request)
    try:
        asked = BaseUrl.parse(request.origin)
        named = BaseUrl.parse(f"{asked.scheme}://{request.headers.get('Host', asked.site)}")
    except ValueError:
        raise Refusal(Verdict.INVALID, "The request's host is malformed.") from None
    if named.site != asked.site:
        raise Refusal(Verdict.INVALID, "The Host header is not the host that was connected to.")
    return _by_origin(policy, request, asked)


def _by_name(policy: Policy, request: Request) -> Route:
    name = request.path.lstrip("/").partition("/")[0]
    if not (api := policy.apis.get(name)):
        known = ", ".join(f"/{name}/" for name in policy.apis)
        raise Refusal(Verdict.BLOCKED, f"No policy guards this path; the APIs are at {known}.")
    if not (base := api.default_base):
        reason = f"The hosts of {name} are all wildcards, so it is only served by the proxy port."
        raise Refusal(Verdict.BLOCKED, reason)
    _point(request, base, request.target.lstrip("/").removeprefix(name))
    if base.below(plain_segments(request.path)) is None:
        raise Refusal(Verdict.INVALID, "The path leads out of the API's base URL.")
    # Another API may have a longer base URL on this host, and then it is that one's call.
    return _by_origin(policy, request, base) if len(policy.guarded) > 1 else Route(api, base)


def _point(request: Request, base: BaseUrl, rest: str) -> None:
    path, mark, query = rest.partition("?")
    request.origin = base.origin
    # The base URL itself is asked for as it was written: servers redirect on a slash too many.
    request.target = (base.as_written if path in ("", "/") else base.path + path) + mark + query
    request.headers.popall("Host", None)


def _by_origin(policy: Policy, request: Request, asked: BaseUrl) -> Route:
    on_host = [(url, api) for url, api in policy.guarded if url.covers(asked.host, asked.port)]
    if not on_host:
        raise Unguarded(Verdict.BLOCKED, f"No policy guards {asked.origin}.")
    exact = [(u, api) for u, api in on_host if (u.scheme, u.port) == (asked.scheme, asked.port)]
    if not exact:
        raise Refusal(Verdict.BLOCKED, f"This API is only served at {on_host[0][0].origin}.")
    segments = plain_segments(request.path)
    # A path below no base URL is an unmatched call of the host's most general API.
    url, api = next((pair for pair in exact if pair[0].below(segments) is not None), exact[-1])
    if url not in api.upstreams:
        if "*" in url.host:  # the host says something, such as a bucket, that would be lost
            raise Refusal(Verdict.BLOCKED, f"This API is now at {api.upstreams[0]}; call it there.")
        if not f"{request.path}/".startswith(f"{url.path}/"):
            raise Refusal(Verdict.BLOCKED, f"This API is only served below {url}.")
        _point(request, api.upstreams[0], request.target.removeprefix(url.path))
        return Route(api, api.upstreams[0])
    base = replace(url, host=asked.host.rstrip(".")) if "*" in url.host else url
    request.origin = base.origin
    return Route(api, base)
